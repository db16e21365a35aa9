{{/*
What a pod needs to run the proxy. The chart's own Deployment is made of these, and a parent chart
calls them with this chart's context: `include "mcp-sidecar.container" (index .Subcharts "mcp-sidecar")`.
*/}}

{{/* An item of `initContainers`; in a gateway, of `containers`. */}}
{{- define "mcp-sidecar.container" -}}
{{- $isGateway := eq .Values.mode "gateway" -}}
- name: mcp-sidecar
  {{- with .Values.image }}
  image: "{{ .repository }}{{ if .digest }}@{{ .digest }}{{ else }}:{{ .tag | default $.Chart.AppVersion }}{{ end }}"
  imagePullPolicy: {{ .pullPolicy }}
  {{- end }}
  {{- if not $isGateway }}
  restartPolicy: Always
  {{- end }}
  args: [serve]
  {{- /* Variables rather than flags, so that commands run by `kubectl exec` find the same config and state. */}}
  env:
    - name: MCP_SIDECAR_CONFIG
      value: /etc/mcp-sidecar/proxy-config.json
    - name: MCP_SIDECAR_STATE_DIR
      value: /var/lib/mcp-sidecar
    - name: MCP_SIDECAR_LISTEN
      value: "{{ ternary .Values.bindAddress "127.0.0.1" $isGateway }}:{{ .Values.ports.mcp }}"
    - name: MCP_SIDECAR_OPS_LISTEN
      value: "{{ .Values.bindAddress }}:{{ .Values.ports.ops }}"
    - name: MCP_SIDECAR_LOG_FORMAT
      value: {{ .Values.logFormat }}
    - name: MCP_SIDECAR_SESSION_KEY
      valueFrom:
        secretKeyRef: {name: {{ include "mcp-sidecar.secretName" . | quote }}, key: session-key}
    {{- if .Values.adminApi }}
    - name: MCP_SIDECAR_ADMIN_TOKEN
      valueFrom:
        secretKeyRef: {name: {{ include "mcp-sidecar.secretName" . | quote }}, key: admin-token}
    {{- end }}
    {{- range include "mcp-sidecar.optionalEnv" . | fromYamlArray }}
    {{- if not (include "mcp-sidecar.setsVariable" (list $ .name)) }}
    {{- list . | toYaml | nindent 4 }}
    {{- end }}
    {{- end }}
    {{- with .Values.env }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  {{- with .Values.envFrom }}
  envFrom:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  ports:
    {{- if $isGateway }}
    - {name: mcp, containerPort: {{ .Values.ports.mcp }}}
    {{- end }}
    - {name: mcp-ops, containerPort: {{ .Values.ports.ops }}}
  {{- /* A sidecar's startup probe is what holds the app back. A gateway has only traffic to hold back. */}}
  {{- $paths := dict "startup" (ternary "/healthz" "/readyz" $isGateway) "readiness" "/readyz" "liveness" "/healthz" }}
  {{- range $probe, $timings := .Values.probes }}
  {{- $request := dict "path" (get $paths $probe) "port" "mcp-ops" }}
  {{- if eq (include "mcp-sidecar.scheme" $) "https" }}
  {{- $_ := set $request "scheme" "HTTPS" }}
  {{- end }}
  {{ $probe }}Probe:
    {{- dict "httpGet" $request | merge (dict) $timings | toYaml | nindent 4 }}
  {{- end }}
  {{- if and $isGateway .Values.gateway.preStopSeconds }}
  lifecycle:
    preStop:
      sleep: {seconds: {{ .Values.gateway.preStopSeconds }}}
  {{- end }}
  {{- /* Shows a config error in `kubectl describe pod`. */}}
  terminationMessagePolicy: FallbackToLogsOnError
  resources:
    {{- toYaml .Values.resources | nindent 4 }}
  securityContext:
    {{- toYaml .Values.securityContext | nindent 4 }}
  {{- /* Whole folders: the kubelet never updates a file that is mounted by `subPath`. */}}
  volumeMounts:
    - {name: mcp-sidecar-config, mountPath: /etc/mcp-sidecar, readOnly: true}
    - {name: mcp-sidecar-state, mountPath: /var/lib/mcp-sidecar}
    - {name: mcp-sidecar-tmp, mountPath: /tmp}
    {{- range $index, $name := .Values.secretFiles }}
    - {name: mcp-sidecar-secret-{{ $index }}, mountPath: /secrets/{{ $name }}, readOnly: true}
    {{- end }}
    {{- with concat (include "mcp-sidecar.appVolumeMounts" . | fromYamlArray) .Values.extraVolumeMounts }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}

{{/* The proxy's variables that give way to one of the same name in `env`. */}}
{{- define "mcp-sidecar.optionalEnv" -}}
- {name: HOME, value: /tmp}
{{- /* `helm upgrade --reuse-values` may leave out the defaults of values.yaml. */}}
{{- $sources := dict "MCP_SIDECAR_STORE" .Values.store "MCP_SIDECAR_STATE_KEY" .Values.stateKey "MCP_SIDECAR_PREVIOUS_STATE_KEY" .Values.previousStateKey }}
{{- range $name, $source := $sources }}
{{- if ($source).existingSecret }}
- name: {{ $name }}
  valueFrom:
    secretKeyRef: {name: {{ quote $source.existingSecret }}, key: {{ $source.key | default (eq $name "MCP_SIDECAR_STORE" | ternary "url" "key") | quote }}}
{{- end }}
{{- end }}
{{- if include "mcp-sidecar.hasStore" . }}
{{- /* The config's path would name the state otherwise, and that is the same in every release. */}}
{{- if not (include "mcp-sidecar.settings" . | fromJson).statename }}
- {name: MCP_SIDECAR_STATE_NAME, value: "{{ .Release.Namespace }}/{{ include "mcp-sidecar.fullname" . }}"}
{{- end }}
{{- if eq .Values.mode "gateway" }}
- name: MCP_SIDECAR_ADVERTISE
  valueFrom:
    fieldRef: {fieldPath: status.podIP}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes a list of the chart's context and a variable's name. */}}
{{- define "mcp-sidecar.setsVariable" -}}
{{ range (first .).Values.env }}{{ if eq .name (last $) }}true{{ end }}{{ end }}
{{- end }}

{{- define "mcp-sidecar.hasStore" -}}
{{- $inConfig := (include "mcp-sidecar.settings" . | fromJson).store }}
{{- if or (.Values.store).existingSecret $inConfig (include "mcp-sidecar.setsVariable" (list . "MCP_SIDECAR_STORE")) }}true{{ end }}
{{- end }}

{{/* Items of `volumes`. */}}
{{- define "mcp-sidecar.volumes" -}}
- name: mcp-sidecar-config
  configMap: {name: {{ .Values.existingConfigMap | default (include "mcp-sidecar.fullname" .) | quote }}}
{{- range $name := concat (list "state" "tmp") (ternary (list "workspaces") list .Values.workspaces.enabled) }}
- name: mcp-sidecar-{{ $name }}
  {{- (get $.Values $name).volume | default (dict "emptyDir" dict) | toYaml | nindent 2 }}
{{- end }}
{{- range $index, $name := .Values.secretFiles }}
- name: mcp-sidecar-secret-{{ $index }}
  secret: {secretName: {{ quote $name }}}
{{- end }}
{{- with .Values.extraVolumes }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* The pod's `securityContext`. OpenShift assigns ids and refuses others, so there the chart's own are left out. */}}
{{- define "mcp-sidecar.podSecurityContext" -}}
{{- $context := deepCopy ((.Values.podSpec).securityContext | default dict) }}
{{- $isDetected := .Capabilities.APIVersions.Has "security.openshift.io/v1" }}
{{- if kindIs "bool" .Values.openshift | ternary .Values.openshift $isDetected }}
{{- range list "runAsUser" "runAsGroup" "fsGroup" }}
{{- if eq (get $context . | int) 65532 }}
{{- $_ := unset $context . }}
{{- end }}
{{- end }}
{{- end }}
{{- toYaml $context }}
{{- end }}

{{/* The label by which the PodMonitor finds the pod. A parent's pod has `app.kubernetes.io` labels of its own. */}}
{{- define "mcp-sidecar.podLabels" -}}
mcp-sidecar/instance: {{ include "mcp-sidecar.fullname" . | quote }}
{{- end }}

{{/* Items of the app's `env`. */}}
{{- define "mcp-sidecar.appEnv" -}}
- name: MCP_URL
  value: {{ include "mcp-sidecar.scheme" . }}://127.0.0.1:{{ .Values.ports.mcp }}/mcp
{{- end }}

{{/* Items of the app's `volumeMounts`: none, unless workspaces are on. */}}
{{- define "mcp-sidecar.appVolumeMounts" -}}
{{- if .Values.workspaces.enabled -}}
- {name: mcp-sidecar-workspaces, mountPath: /workspaces}
{{- end }}
{{- end }}

{{/* `terminationGracePeriodSeconds`: what comes before SIGTERM, the drain, and 10 s to end the servers' processes. */}}
{{- define "mcp-sidecar.gracePeriod" -}}
{{- $before := ternary .Values.gateway.preStopSeconds .Values.sidecar.appShutdownSeconds (eq .Values.mode "gateway") }}
{{- $drain := dig "draintimeout" 25 (include "mcp-sidecar.settings" . | fromJson) | toString }}
{{- /* The chart can't see a variable's value, so it allows for the proxy's default. */}}
{{- $drain = regexMatch "[${]" $drain | ternary "25" $drain | include "mcp-sidecar.seconds" }}
{{- add $before (ceil $drain) 10 }}
{{- end }}

{{/* The most replicas that a gateway may run. */}}
{{- define "mcp-sidecar.maxReplicas" -}}
{{- with .Values.gateway }}{{ .autoscaling.enabled | ternary .autoscaling.maxReplicas .replicas }}{{ end }}
{{- end }}
