# k3s. The socket is found by itself. For RKE2, write rke2 in place of k3s.
runtime:
  dataDir: /var/lib/rancher/k3s/agent/containerd
config:
  # k3s's kubelet is out of the agent's sight, and evicts at 5% free.
  pull: {minFree: 8%}
