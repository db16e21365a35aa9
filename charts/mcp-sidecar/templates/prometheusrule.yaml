{{- $alerts := .Values.monitoring.alerts }}
{{- if $alerts.enabled }}
{{- /* Each release watches its own job, or two releases would both raise every alert. */}}
{{- $job := $alerts.job | default (printf "%s/%s" .Release.Namespace (include "mcp-sidecar.fullname" .)) }}
{{- $group := first (.Files.Get "files/alerts.yaml" | fromYaml).groups }}
{{- $rules := list }}
{{- range $group.rules }}
{{- if not (has .alert $alerts.disabled) }}
{{- $expr := replace `job="mcp-sidecar"` (printf "job=%q" $job) .expr }}
{{- $rules = append $rules (mergeOverwrite . (dict "expr" $expr "labels" $alerts.alertLabels)) }}
{{- end }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "mcp-sidecar.metadata" (dict "root" . "labels" $alerts.labels) | nindent 2 }}
spec:
  groups:
    {{- set $group "rules" $rules | list | toYaml | nindent 4 }}
{{- end }}
