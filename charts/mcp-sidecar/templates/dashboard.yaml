{{- $dashboard := .Values.monitoring.dashboard }}
{{- if $dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "mcp-sidecar.metadata" (merge (dict "root" . "suffix" "-dashboard") $dashboard) | nindent 2 }}
data:
  mcp-sidecar.json: |
    {{- .Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
