# shellcheck shell=bash
# Where the repository and the tools of hack/install are. Sourced by every script.
REPO=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
export REPO LAB_TOOLS=${LAB_TOOLS:-/var/tmp/gpu-node-agent-tools}
export PATH=$LAB_TOOLS/rust/bin:$LAB_TOOLS/k8s/bin:$LAB_TOOLS/etcd/usr/bin:$LAB_TOOLS/promtool/usr/bin:$PATH

need_root() {
  ((EUID == 0)) && return
  echo "${0##*/} needs root; run it with sudo" >&2
  exit 2
}
