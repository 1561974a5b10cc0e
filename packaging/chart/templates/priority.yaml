{{- if not .Values.priorityClassName }}
# The built-in critical classes would end a user's job to make room, and some clusters ration them.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: {{ .Release.Namespace }}-{{ include "dvfsd.name" . }}
  labels: {{- include "dvfsd.labels" . | nindent 4 }}
value: 1000000000 # The highest that is not kept for the system.
preemptionPolicy: Never
description: Keeps dvfsd on a node for as long as its jobs are, and displaces none of them.
{{- end }}
