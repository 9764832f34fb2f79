# Generated from deploy/chart by hack/generate. Change it through kustomization.yaml.
---
# Source: gpu-node-agent/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpu-node-agent
  labels:
    app.kubernetes.io/name: gpu-node-agent
    app.kubernetes.io/instance: "gpu-node-agent"
  namespace: kube-system
---
# Source: gpu-node-agent/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpu-node-agent
  labels:
    app.kubernetes.io/name: gpu-node-agent
    app.kubernetes.io/instance: "gpu-node-agent"
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
---
# Source: gpu-node-agent/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpu-node-agent
  labels:
    app.kubernetes.io/name: gpu-node-agent
    app.kubernetes.io/instance: "gpu-node-agent"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpu-node-agent}
subjects:
  - {kind: ServiceAccount, name: gpu-node-agent, namespace: kube-system}
---
# Source: gpu-node-agent/templates/rbac.yaml
# Events about a Node live in the default namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: gpu-node-agent-events, namespace: default}
rules:
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create, patch]}
---
# Source: gpu-node-agent/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: gpu-node-agent-events, namespace: default}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpu-node-agent-events}
subjects:
  - {kind: ServiceAccount, name: gpu-node-agent, namespace: kube-system}

---
# Source: gpu-node-agent/templates/daemonset.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpu-node-agent
  labels:
    app.kubernetes.io/name: gpu-node-agent
    app.kubernetes.io/instance: "gpu-node-agent"
  namespace: kube-system
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: gpu-node-agent
      app.kubernetes.io/instance: "gpu-node-agent"
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        app.kubernetes.io/name: gpu-node-agent
        app.kubernetes.io/instance: "gpu-node-agent"
    spec:
      serviceAccountName: gpu-node-agent
      priorityClassName: system-node-critical
      # It starts before the CNI, and reaches registries and cloud credentials as the kubelet does.
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      tolerations:
        - operator: Exists
      nodeSelector:
        kubernetes.io/os: linux
      containers:
        - name: agent
          image: "gpu-node-agent:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - run
            - --config=/etc/gpu-node-agent/config.yaml
            - --listen=$(POD_IP):20259
            - --log-format=text
            - --log-level=info
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - {name: GPU_NODE_AGENT_HOST_ROOT, value: /host}
            - {name: GPU_NODE_AGENT_PULL_SECRETS, value: /etc/pull-secrets}
          ports:
            - {name: metrics, containerPort: 20259}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 30
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
          resources:
            limits:
              memory: 512Mi
            requests:
              cpu: 10m
              memory: 32Mi
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            # Kubernetes has no lesser way to open /dev/kmsg, or a GPU that the pod has not been given.
            privileged: true
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: config, mountPath: /etc/gpu-node-agent, readOnly: true}
            - {name: scratch, mountPath: /tmp}
            - name: host-0
              mountPath: "/host"
              readOnly: true
              mountPropagation: HostToContainer
            - name: host-1
              mountPath: "/host/var/lib/containerd"
              readOnly: false
      volumes:
        - name: config
          configMap: {name: gpu-node-agent}
        # For a compressed archive, where containerd's root cannot be written.
        - {name: scratch, emptyDir: {}}
        - name: host-0
          hostPath: {path: "/", type: ""}
        - name: host-1
          hostPath: {path: "/var/lib/containerd", type: "DirectoryOrCreate"}

---
# Source: gpu-node-agent/templates/policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpu-node-agent
  labels:
    app.kubernetes.io/name: gpu-node-agent
    app.kubernetes.io/instance: "gpu-node-agent"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes, nodes/status]}
  matchConditions:
    # In any namespace, so that moving the agent with kustomize does not turn the policy off.
    - name: is-the-agent
      expression: request.userInfo.username.matches('^system:serviceaccount:[^:]+:gpu-node-agent$')
  validations:
    - expression: >-
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]) == [object.metadata.name]
      message: gpu-node-agent may change only the Node that its pod runs on
      reason: Forbidden
---
# Source: gpu-node-agent/templates/policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpu-node-agent
  labels:
    app.kubernetes.io/name: gpu-node-agent
    app.kubernetes.io/instance: "gpu-node-agent"
spec:
  policyName: gpu-node-agent
  validationActions: [Deny]
