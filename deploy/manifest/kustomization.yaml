apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [gpu-node-agent.yaml]
images:
  # Set newName to where you pushed the image.
  - {name: gpu-node-agent, newName: gpu-node-agent}
configMapGenerator:
  # Its name gets a hash, so a change rolls the pods. List workloads' manifests here too.
  - {name: gpu-node-agent, namespace: kube-system, files: [config.yaml]}
