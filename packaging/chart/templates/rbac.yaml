apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "dvfsd.name" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "dvfsd.labels" . | nindent 4 }}
{{- if .Values.config.kubernetes.watch }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Namespace }}-{{ include "dvfsd.name" . }}
  labels: {{- include "dvfsd.labels" . | nindent 4 }}
rules:
  # Each daemon asks only for its own node's pods, but RBAC cannot hold it to those.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ .Release.Namespace }}-{{ include "dvfsd.name" . }}
  labels: {{- include "dvfsd.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ .Release.Namespace }}-{{ include "dvfsd.name" . }}
subjects:
  - kind: ServiceAccount
    name: {{ include "dvfsd.name" . | quote }}
    namespace: {{ .Release.Namespace | quote }}
{{- end }}
