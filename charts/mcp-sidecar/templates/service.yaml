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
  {{- /* The ops port stays off this Service, which may be a public load balancer. */}}
  ports:
    - {name: mcp, port: {{ $service.port }}, targetPort: mcp, appProtocol: {{ include "mcp-sidecar.scheme" . }}}
  {{- include "mcp-sidecar.affinity" . | nindent 2 }}
{{- if (.Values.gateway.opsService).enabled }}
---
apiVersion: v1
kind: Service
metadata:
  {{- $name := include "mcp-sidecar.opsName" . }}
  {{- include "mcp-sidecar.metadata" (dict "root" . "name" $name "annotations" .Values.gateway.opsService.annotations) | nindent 2 }}
spec:
  type: ClusterIP
  selector:
    {{- include "mcp-sidecar.selectorLabels" . | nindent 4 }}
  ports:
    - {name: ops, port: {{ .Values.ports.ops }}, targetPort: mcp-ops, appProtocol: {{ include "mcp-sidecar.scheme" . }}}
  {{- include "mcp-sidecar.affinity" . | nindent 2 }}
{{- end }}
{{- end }}

{{/* With a store, any replica passes a request on to the right one. */}}
{{- define "mcp-sidecar.affinity" -}}
{{- $service := .Values.gateway.service }}
{{- $affinity := $service.sessionAffinity | default (empty (include "mcp-sidecar.hasStore" .) | ternary "ClientIP" "None") -}}
sessionAffinity: {{ $affinity }}
{{- if eq $affinity "ClientIP" }}
sessionAffinityConfig:
  clientIP: {timeoutSeconds: {{ $service.sessionAffinitySeconds }}}
{{- end }}
{{- end }}
