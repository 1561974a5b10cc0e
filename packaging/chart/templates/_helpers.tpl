{{- define "dvfsd.name" -}}
{{ .Values.fullnameOverride | default .Release.Name }}
{{- end }}

{{- define "dvfsd.selector" -}}
app.kubernetes.io/name: {{ .Values.nameOverride | default "dvfsd" | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* The chart's own labels win over a user's, since it selects its pods by them. */}}
{{- define "dvfsd.labels" -}}
{{- $own := include "dvfsd.selector" . | fromYaml }}
{{- $_ := set $own "app.kubernetes.io/version" .Chart.AppVersion }}
{{- $_ := set $own "app.kubernetes.io/managed-by" .Release.Service }}
{{- merge $own (.Values.commonLabels | default dict) | toYaml }}
{{- end }}

{{- define "dvfsd.image" -}}
{{- $repository := required "Set image.repository to where you pushed dvfsd's image." .Values.image.repository -}}
{{- $version := print ":" (.Values.image.tag | default .Chart.AppVersion) -}}
{{- with .Values.image.digest }}{{ $version = print "@" . }}{{ end -}}
image: {{ print $repository $version | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* The toolkit gives a container NVML and every GPU's device node, and takes no GPU from a job. */}}
{{- define "dvfsd.gpuEnv" -}}
- {name: NVIDIA_VISIBLE_DEVICES, value: all}
- {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
{{- with .Values.extraEnv }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* Not empty if the configuration lets dvfsd set any GPU's clocks. It is read as leniently as dvfsd reads it. */}}
{{- define "dvfsd.controls" -}}
{{- if regexMatch `"mode":" *control *"` (toJson .Values.config | lower) }}true{{ end }}
{{- end }}

{{/* Takes a slowdown budget, and gives it as a share. None is above 1, so 2 stands for unlimited. */}}
{{- define "dvfsd.share" -}}
{{- $text := toString . | nospace }}
{{- if eq $text "unlimited" }}2{{ else if hasSuffix "%" $text }}{{ divf (trimSuffix "%" $text) 100 }}{{ else }}{{ $text }}{{ end }}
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
