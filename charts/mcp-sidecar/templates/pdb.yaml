{{- if and (eq .Values.mode "gateway") .Values.gateway.podDisruptionBudget.enabled }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "mcp-sidecar.metadata" (dict "root" .) | nindent 2 }}
spec:
  maxUnavailable: {{ .Values.gateway.podDisruptionBudget.maxUnavailable }}
  {{- /* A required server that is down makes every pod unready, which must not block a node's drain. */}}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "mcp-sidecar.selectorLabels" . | nindent 6 }}
{{- end }}
