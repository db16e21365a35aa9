{{- $policy := .Values.gateway.networkPolicy }}
{{- if and (eq .Values.mode "gateway") $policy.enabled }}
{{- $replicas := dict "podSelector" (dict "matchLabels" (include "mcp-sidecar.selectorLabels" . | fromYaml)) }}
{{- $hasHops := include "mcp-sidecar.hasStore" . }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "mcp-sidecar.metadata" (dict "root" .) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "mcp-sidecar.selectorLabels" . | nindent 6 }}
  policyTypes: [Ingress{{ if $policy.egress }}, Egress{{ end }}]
  {{- /* A rule with no peers would admit everyone, so it is left out. */}}
  ingress:
    {{- range $port, $peers := dict "mcp" $policy.clients "ops" $policy.scrapers }}
    {{- if $peers }}
    - ports:
        - port: {{ get $.Values.ports $port }}
      from:
        {{- toYaml $peers | nindent 8 }}
    {{- end }}
    {{- end }}
    {{- if $hasHops }}
    - ports:
        - port: {{ .Values.ports.mcp }}
      from:
        {{- list $replicas | toYaml | nindent 8 }}
    {{- end }}
  {{- with $policy.egress }}
  egress:
    {{- toYaml . | nindent 4 }}
    {{- if $hasHops }}
    - ports:
        - port: {{ $.Values.ports.mcp }}
      to:
        {{- list $replicas | toYaml | nindent 8 }}
    {{- end }}
  {{- end }}
{{- end }}
