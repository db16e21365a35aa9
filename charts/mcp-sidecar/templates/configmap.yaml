{{- if not .Values.existingConfigMap }}
{{- $config := deepCopy .Values.config }}
{{- $auth := dig "sidecar" "auth" dict $config }}
{{- if and (eq .Values.mode "gateway") (not (or $auth.keys $auth.jwt $auth.anonymous)) }}
{{- fail "A gateway can be reached by other pods: set config.sidecar.auth.keys or config.sidecar.auth.jwt, or config.sidecar.auth.anonymous=true to let anyone call its tools." }}
{{- end }}
{{- if .Values.workspaces.enabled }}
{{- $config = merge $config (dict "sidecar" (dict "workspaces" (dict "root" "/workspaces"))) }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "mcp-sidecar.metadata" (dict "root" .) | nindent 2 }}
data:
  proxy-config.json: |
    {{- toPrettyJson $config | nindent 4 }}
{{- end }}
