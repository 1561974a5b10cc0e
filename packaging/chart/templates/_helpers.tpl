{{- define "dvfsd.selector" -}}
app.kubernetes.io/name: dvfsd
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "dvfsd.labels" -}}
{{ include "dvfsd.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "dvfsd.image" -}}
{{- $repository := required "Set image.repository to where you pushed dvfsd's image." .Values.image.repository -}}
image: {{ print $repository ":" (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* Not empty if the configuration lets dvfsd set any GPU's clocks. It is read as leniently as dvfsd reads it. */}}
{{- define "dvfsd.controls" -}}
{{- if regexMatch `"mode":" *control *"` (toJson .Values.config | lower) }}true{{ end }}
{{- end }}

{{/* Takes the capabilities to add. Root owns the journal and the lock, which a host install shares. */}}
{{- define "dvfsd.securityContext" -}}
securityContext:
  runAsUser: 0
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  seccompProfile:
    type: RuntimeDefault
  capabilities:
    drop: [ALL]
    add: {{ toJson . }}
{{- end }}

{{/*
The Operator pauses both labels. It also waits for the pods that select the first, which only newer ones set.
*/}}
{{- define "dvfsd.operatorLabel" -}}
{{- $label := "nvidia.com/gpu.deploy.device-plugin" }}
{{- range (lookup "v1" "Node" "" "").items }}
{{- if hasKey (.metadata.labels | default dict) "nvidia.com/gpu.deploy.client" }}
{{- $label = "nvidia.com/gpu.deploy.client" }}
{{- end }}
{{- end }}
{{- $label }}
{{- end }}
