# See docs/configuration.md. All of it is optional.
pools: []
