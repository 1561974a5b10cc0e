{{- if not (or .Values.gpuOperator.enabled .Values.nodeSelector) }}
{{- fail "Without the GPU Operator, set nodeSelector to a label of your GPU nodes." }}
{{- end }}
{{- if not (regexMatch `^(0\.0\.0\.0|\[::\]):[1-9][0-9]*$` .Values.config.listen) }}
{{- fail "Write config.listen as 0.0.0.0:PORT or [::]:PORT, or the kubelet's probes fail and it kills the pod." }}
{{- end }}
{{- /* A daemon that only observes may not set clocks, not even to undo what an earlier pod left. */}}
{{- $restoreFirst := not (or .Values.privileged (include "dvfsd.controls" .)) }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "dvfsd.name" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "dvfsd.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "dvfsd.selector" . | nindent 6 }}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 0 # A node's new pod cannot start until the old one has restored the cards and freed the lock.
      maxUnavailable: 10%
  template:
    metadata:
      labels: {{- merge (include "dvfsd.selector" . | fromYaml) (.Values.podLabels | default dict) (include "dvfsd.labels" . | fromYaml) | toYaml | nindent 8 }}
      annotations: {{- toYaml .Values.podAnnotations | nindent 8 }}
    spec:
      serviceAccountName: {{ include "dvfsd.name" . | quote }}
      hostPID: true # To learn which pod each of a GPU's processes is in.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60 # The daemon gets 20 s to stop, and `dvfsd restore` the rest.
      {{- with .Values.runtimeClassName }}
      runtimeClassName: {{ . }}
      {{- end }}
      priorityClassName: {{ .Values.priorityClassName | default (print .Release.Namespace "-" (include "dvfsd.name" .)) | quote }}
      {{- with .Values.affinity }}
      affinity: {{- toYaml . | nindent 8 }}
      {{- end }}
      imagePullSecrets: {{- toYaml .Values.imagePullSecrets | nindent 8 }}
      tolerations: {{- toYaml .Values.tolerations | nindent 8 }}
      nodeSelector:
        {{- if .Values.gpuOperator.enabled }}
        {{- with .Values.gpuOperator.nodeLabel }}
        {{ . }}: "true"
        {{- else }}
        {{ include "dvfsd.operatorLabel" . }}: "true"
        {{- end }}
        {{- end }}
        {{- range $key, $value := .Values.nodeSelector }}
        {{ $key | quote }}: {{ $value | quote }}
        {{- end }}
      {{- if or .Values.gpuOperator.enabled $restoreFirst }}
      initContainers:
      {{- end }}
      {{- if .Values.gpuOperator.enabled }}
        # The Operator lets its clients back before the new driver is loaded, and a container gets the driver's
        # library only when it starts.
        - name: wait-for-driver
          {{- include "dvfsd.image" . | nindent 10 }}
          command:
            - sh
            - -c
            - trap exit TERM; until [ -e /run/nvidia/validations/toolkit-ready ]; do sleep 2; done
          {{- include "dvfsd.securityContext" list | nindent 10 }}
          resources: {{- toYaml .Values.resources | nindent 12 }}
          volumeMounts:
            - {name: validations, mountPath: /run/nvidia/validations, readOnly: true}
      {{- end }}
      {{- if $restoreFirst }}
        # With an empty journal this opens no driver. A card that does not answer must not keep the daemon from
        # the others, and the daemon reports it.
        - name: restore
          {{- include "dvfsd.image" . | nindent 10 }}
          command: [sh, -c, dvfsd restore || true]
          env: {{- include "dvfsd.gpuEnv" . | nindent 12 }}
          {{- include "dvfsd.securityContext" (list "SYS_ADMIN") | nindent 10 }}
          resources: {{- toYaml .Values.resources | nindent 12 }}
          volumeMounts:
            - {name: runtime, mountPath: /run/dvfsd}
      {{- end }}
      containers:
        - name: dvfsd
          {{- include "dvfsd.image" . | nindent 10 }}
          env:
            - name: DVFSD_NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            {{- include "dvfsd.gpuEnv" . | nindent 12 }}
          {{- if .Values.privileged }}
          securityContext: {privileged: true, runAsUser: 0, readOnlyRootFilesystem: true}
          {{- else }}
          {{- $capabilities := include "dvfsd.controls" . | empty | ternary list (list "SYS_ADMIN") }}
          {{- include "dvfsd.securityContext" $capabilities | nindent 10 }}
          {{- end }}
          resources: {{- toYaml .Values.resources | nindent 12 }}
          ports:
            - name: metrics
              containerPort: {{ .Values.config.listen | splitList ":" | last }}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 120 # A kill must not cut short the restoring of what an earlier run left.
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          volumeMounts:
            - {name: config, mountPath: /etc/dvfsd, readOnly: true}
            - {name: runtime, mountPath: /run/dvfsd}
            - {name: state, mountPath: {{ .Values.config.state_dir | quote }}}
            - {name: scratch, mountPath: /tmp} # A long report sorts on disk.
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ include "dvfsd.name" . | quote }}}
        - name: scratch
          emptyDir: {}
        - name: runtime
          hostPath: {path: /run/dvfsd, type: DirectoryOrCreate}
        - name: state
          hostPath: {path: {{ .Values.config.state_dir | quote }}, type: DirectoryOrCreate}
        {{- if .Values.gpuOperator.enabled }}
        - name: validations
          hostPath: {path: /run/nvidia/validations, type: DirectoryOrCreate}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
