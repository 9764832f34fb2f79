{{- if not .Values.plainManifest -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "agent.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace }}
data:
  config.yaml: |
    {{- toYaml .Values.config | nindent 4 }}
  {{- with .Values.workloads }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}
