{{- if .Values.admissionPolicy -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "agent.metadata" . | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes, nodes/status]}
  matchConditions:
    # In any namespace, so that moving the agent with kustomize does not turn the policy off.
    - name: is-the-agent
      expression: request.userInfo.username.matches('^system:serviceaccount:[^:]+:{{ include "agent.name" . }}$')
  validations:
    - expression: >-
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]) == [object.metadata.name]
      message: gpu-node-agent may change only the Node that its pod runs on
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "agent.metadata" . | nindent 2 }}
spec:
  policyName: {{ include "agent.name" . }}
  validationActions: [Deny]
{{- end }}
