groups:
  - name: gpu-node-agent
    rules:
      - alert: AcceleratorUnhealthy
        expr: gpu_node_agent_condition{type="AcceleratorUnhealthy", status="True"} == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.node }} has an unhealthy accelerator: {{ $labels.reason }}"
      - alert: NodeNotReadyForWorkloads
        expr: max by (node) (gpu_node_agent_condition{type="WorkloadsReady", status!="True"}) == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} has not been ready for 30 minutes; `gpu-node-agent status` says why"
      - alert: GpuNodeAgentCannotWrite
        expr: sum by (node) (rate(gpu_node_agent_api_writes_total{result="error"}[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.node }} cannot write its Node, so its conditions may be stale"
