# Main, worker and GPU nodes with no registry. The main node keeps its control-plane taint and gets no worker label.
# Copy `docker save` or OCI archives to these paths on the nodes, and run pods with imagePullPolicy: Never.
config:
  pools:
    - name: gpu
      selector: capability=gpu
      role: dedicated
      images:
        - archive: /opt/images/gpu
    - name: apps
      selector: node-type=worker
      images:
        - archive: /opt/images/translate.tar
