apiVersion: v2
name: gpu-node-agent
description: Takes a fresh GPU machine to ready for its workloads, and keeps that claim true
type: application
version: 0.1.0
appVersion: 0.1.0
