{{- if not .Values.existingConfigMap }}
{{- include "mcp-sidecar.checkDuplicates" . }}
{{- $config := deepCopy (.Values.config | default dict) }}
{{- $settings := include "mcp-sidecar.settings" . | fromJson }}
{{- $auth := include "mcp-sidecar.normalized" $settings.auth | fromJson }}
{{- $isAnonymous := ne (include "mcp-sidecar.normalize" ($auth.anonymous | default false)) "false" }}
{{- if and (eq .Values.mode "gateway") (not (or $auth.keys $auth.jwt $isAnonymous)) }}
{{- fail "A gateway can be reached by other pods: set config.sidecar.auth.keys or config.sidecar.auth.jwt, or config.sidecar.auth.anonymous=true to let anyone call its tools." }}
{{- end }}
{{- /* The proxy refuses a file with no section of servers, and an empty one would hide another client's, or a misspelt one. */}}
{{- $others := omit (include "mcp-sidecar.normalized" $config | fromJson) "sidecar" "schema" }}
{{- if not (values $others | compact) }}
{{- include "mcp-sidecar.setDefault" (list $config (list "mcpServers") dict) }}
{{- end }}
{{- if .Values.workspaces.enabled }}
{{- include "mcp-sidecar.setDefault" (list $config (list "sidecar" "workspaces" "root") "/workspaces") }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "mcp-sidecar.metadata" (dict "root" .) | nindent 2 }}
data:
  proxy-config.json: |
    {{- toPrettyJson $config | nindent 4 }}
{{- end }}
