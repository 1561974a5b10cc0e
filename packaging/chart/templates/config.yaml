apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "dvfsd.name" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "dvfsd.labels" . | nindent 4 }}
data:
  config.yaml: |
    {{- toYaml .Values.config | nindent 4 }}
