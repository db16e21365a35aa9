{{- if eq .Values.mode "gateway" }}
{{- $service := .Values.gateway.service }}
apiVersion: v1
kind: Service
metadata:
  {{- include "mcp-sidecar.metadata" (dict "root" . "annotations" $service.annotations) | nindent 2 }}
spec:
  type: {{ $service.type }}
  selector:
    {{- include "mcp-sidecar.selectorLabels" . | nindent 4 }}
  {{- /* The ops port stays off the Service, which may be a public load balancer. */}}
  ports:
    - {name: mcp, port: {{ $service.port }}, targetPort: mcp, appProtocol: {{ include "mcp-sidecar.scheme" . }}}
  sessionAffinity: {{ $service.sessionAffinity }}
  {{- if eq $service.sessionAffinity "ClientIP" }}
  sessionAffinityConfig:
    clientIP: {timeoutSeconds: {{ $service.sessionAffinitySeconds }}}
  {{- end }}
{{- end }}
