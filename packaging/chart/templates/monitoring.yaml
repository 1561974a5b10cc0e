{{- /* The files are links to monitoring/, which `helm package` replaces with their contents. */}}
{{- if .Values.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "dvfsd.name" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (dict) .Values.podMonitor.labels (include "dvfsd.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "dvfsd.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .Values.podMonitor.interval }}
      # The rules expect this job name, and one instance for each node, whichever pod serves it.
      relabelings:
        - {action: replace, targetLabel: job, replacement: dvfsd}
        - {action: replace, targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_node_name]}
        - {action: labeldrop, regex: pod|namespace|container|endpoint}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "dvfsd.name" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (dict) .Values.prometheusRule.labels (include "dvfsd.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  {{- $rules := .Files.Get "files/rules.yml" | fromYaml }}
  {{- $alerts := .Files.Get "files/alerts.yml" | fromYaml }}
  groups: {{- concat $rules.groups $alerts.groups | toYaml | nindent 4 }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "dvfsd.name" . }}-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (dict) .Values.dashboard.labels (include "dvfsd.labels" . | fromYaml) | toYaml | nindent 4 }}
data:
  dvfsd.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
