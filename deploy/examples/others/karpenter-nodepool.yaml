apiVersion: karpenter.sh/v1
kind: NodePool
metadata: {name: gpu}
spec:
  template:
    metadata:
      # Every label that pods select, so that the pool can scale from zero.
      labels: {capability: gpu}
    spec:
      nodeClassRef: {group: karpenter.k8s.aws, kind: EC2NodeClass, name: default}
      requirements:
        - {key: karpenter.k8s.aws/instance-gpu-manufacturer, operator: In, values: [nvidia]}
      taints:
        - {key: nvidia.com/gpu, value: present, effect: NoSchedule}
      startupTaints:
        - {key: readiness.k8s.io/gpu-node-agent, effect: NoSchedule}
