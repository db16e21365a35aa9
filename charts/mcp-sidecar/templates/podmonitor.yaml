{{- $monitor := .Values.monitoring.podMonitor }}
{{- if $monitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "mcp-sidecar.metadata" (dict "root" . "labels" $monitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "mcp-sidecar.podLabels" . | nindent 6 }}
  podMetricsEndpoints:
    - port: mcp-ops
      path: /metrics
      interval: {{ $monitor.interval }}
      {{- if eq (include "mcp-sidecar.scheme" .) "https" }}
      scheme: https
      tlsConfig:
        {{- $monitor.tlsConfig | default (dict "insecureSkipVerify" true) | toYaml | nindent 8 }}
      {{- end }}
{{- end }}
