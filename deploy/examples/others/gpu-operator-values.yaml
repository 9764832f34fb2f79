# Values for NVIDIA's gpu-operator chart: its pods must pass the gate, since the node is not ready without them.
daemonsets:
  tolerations: &tolerations
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
    - {key: readiness.k8s.io/gpu-node-agent, operator: Exists, effect: NoSchedule}
node-feature-discovery:
  worker:
    tolerations: *tolerations
