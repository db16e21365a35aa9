{{- define "mcp-sidecar.name" -}}
{{ .Values.nameOverride | default .Chart.Name | trunc 63 | trimSuffix "-" }}
{{- end }}

{{/* In a parent chart the name always has a suffix, so that it can't be one of the parent's. */}}
{{- define "mcp-sidecar.fullname" -}}
{{- $name := include "mcp-sidecar.name" . }}
{{- $isNamed := and .Chart.IsRoot (contains $name .Release.Name) }}
{{- $fullname := ternary .Release.Name (printf "%s-%s" .Release.Name $name) $isNamed }}
{{- .Values.fullnameOverride | default $fullname | trunc 63 | trimSuffix "-" }}
{{- end }}

{{/* A Service's name has at most 63 characters. */}}
{{- define "mcp-sidecar.opsName" -}}
{{ include "mcp-sidecar.fullname" . | trunc 59 | trimSuffix "-" }}-ops
{{- end }}

{{- define "mcp-sidecar.secretName" -}}
{{ .Values.existingSecret | default (include "mcp-sidecar.fullname" .) }}
{{- end }}

{{/* What both listeners speak. */}}
{{- define "mcp-sidecar.scheme" -}}
{{ if (include "mcp-sidecar.settings" . | fromJson).tls }}https{{ else }}http{{ end }}
{{- end }}

{{- define "mcp-sidecar.selectorLabels" -}}
app.kubernetes.io/name: {{ include "mcp-sidecar.name" . | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "mcp-sidecar.labels" -}}
{{ include "mcp-sidecar.selectorLabels" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end }}

{{/* An object's metadata. Takes a dict of `root` and, optionally, `name` or `suffix`, `labels` and `annotations`. */}}
{{- define "mcp-sidecar.metadata" -}}
name: {{ .name | default (print (include "mcp-sidecar.fullname" .root) (.suffix | default "")) }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- include "mcp-sidecar.labels" .root | fromYaml | merge (dict) (.labels | default dict) | toYaml | nindent 2 }}
{{- with .annotations }}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
