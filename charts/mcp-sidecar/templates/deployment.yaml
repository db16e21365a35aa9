{{- if ne .Values.mode "embedded" }}
{{- $isGateway := eq .Values.mode "gateway" }}
{{- if $isGateway }}
{{- include "mcp-sidecar.checkWorkspaces" . }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "mcp-sidecar.metadata" (dict "root" .) | nindent 2 }}
spec:
  {{- if not (and $isGateway .Values.gateway.autoscaling.enabled) }}
  replicas: {{ (get .Values .Values.mode).replicas }}
  {{- end }}
  strategy:
    {{- ternary (pick .Values.strategy "type") .Values.strategy (eq .Values.strategy.type "Recreate") | toYaml | nindent 4 }}
  selector:
    matchLabels:
      {{- include "mcp-sidecar.selectorLabels" . | nindent 6 }}
  template:
    {{- /* No checksum of the config here: an edit is reloaded, and must not restart the pods. */}}
    metadata:
      labels:
        {{- include "mcp-sidecar.selectorLabels" . | nindent 8 }}
        {{- include "mcp-sidecar.podLabels" . | nindent 8 }}
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      terminationGracePeriodSeconds: {{ include "mcp-sidecar.gracePeriod" . }}
      securityContext:
        {{- include "mcp-sidecar.podSecurityContext" . | nindent 8 }}
      {{- with omit (.Values.podSpec | default dict) "securityContext" }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
      {{- if $isGateway }}
      {{- if not (hasKey .Values.podSpec "topologySpreadConstraints") }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "mcp-sidecar.selectorLabels" . | nindent 14 }}
      {{- end }}
      containers:
        {{- include "mcp-sidecar.container" . | nindent 8 }}
      {{- else }}
      initContainers:
        {{- include "mcp-sidecar.container" . | nindent 8 }}
      containers:
        {{- $env := include "mcp-sidecar.appEnv" . | fromYamlArray }}
        {{- $mounts := include "mcp-sidecar.appVolumeMounts" . | fromYamlArray }}
        {{- range $app := deepCopy .Values.sidecar.containers }}
        {{- $_ := set $app "env" (concat $env ($app.env | default list)) }}
        {{- with concat $mounts ($app.volumeMounts | default list) }}
        {{- $_ := set $app "volumeMounts" . }}
        {{- end }}
        {{- $_ := set $app "securityContext" (mergeOverwrite (deepCopy $.Values.securityContext) ($app.securityContext | default dict)) }}
        {{- list $app | toYaml | nindent 8 }}
        {{- end }}
      {{- end }}
      volumes:
        {{- include "mcp-sidecar.volumes" . | nindent 8 }}
{{- end }}
