{{/*
Reads `config` as the proxy does: letter case and separators in a key don't count, and a null is no value.
A template can return only text, so these return JSON.
*/}}

{{- define "mcp-sidecar.normalize" -}}
{{ regexReplaceAll "[^a-zA-Z0-9]" (toString .) "" | lower }}
{{- end }}

{{/* An object with its own keys normalized and its nulls left out. Any other value gives an empty one. */}}
{{- define "mcp-sidecar.normalized" -}}
{{- $result := dict }}
{{- if kindIs "map" . }}
{{- range $key, $value := . }}
{{- if not (kindIs "invalid" $value) }}
{{- $_ := set $result (include "mcp-sidecar.normalize" $key) $value }}
{{- end }}
{{- end }}
{{- end }}
{{- toJson $result }}
{{- end }}

{{/* The section `sidecar`, normalized. */}}
{{- define "mcp-sidecar.settings" -}}
{{ include "mcp-sidecar.normalized" (include "mcp-sidecar.normalized" .Values.config | fromJson).sidecar }}
{{- end }}

{{/* Takes a list of an object, a path of keys and a value. Sets it there, unless some spelling of that path has one. */}}
{{- define "mcp-sidecar.setDefault" -}}
{{- $object := index . 0 }}
{{- $path := index . 1 }}
{{- $key := first $path }}
{{- range $given, $_ := $object }}
{{- if eq (include "mcp-sidecar.normalize" $given) (lower (first $path)) }}
{{- $key = $given }}
{{- end }}
{{- end }}
{{- if kindIs "invalid" (index $object $key) }}
{{- $_ := set $object $key (empty (rest $path) | ternary (index . 2) dict) }}
{{- end }}
{{- if rest $path }}
{{- include "mcp-sidecar.setDefault" (list (get $object $key) (rest $path) (index . 2)) }}
{{- end }}
{{- end }}

{{/* Whether an entry has a command or a URL, which some clients nest in `transport`. */}}
{{- define "mcp-sidecar.isServer" -}}
{{- $entry := include "mcp-sidecar.normalized" . | fromJson }}
{{- $transport := include "mcp-sidecar.normalized" $entry.transport | fromJson }}
{{- if pick (merge $entry $transport) "command" "url" "serverurl" "httpurl" }}true{{ end }}
{{- end }}

{{/* The servers' entries by name, from the first section that has any, or else from the top level. */}}
{{- define "mcp-sidecar.servers" -}}
{{- $root := include "mcp-sidecar.normalized" .Values.config | fromJson }}
{{- $servers := $root.mcpservers }}
{{- $nested := (include "mcp-sidecar.normalized" $root.mcp | fromJson).servers }}
{{- range $section := list $root.servers $root.contextservers $nested $root.mcp }}
{{- if and (kindIs "invalid" $servers) (kindIs "map" $section) }}
{{- range $section }}
{{- if include "mcp-sidecar.isServer" . }}
{{- $servers = $section }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- if kindIs "invalid" $servers }}
{{- $servers = dict }}
{{- range $name, $entry := .Values.config }}
{{- if include "mcp-sidecar.isServer" $entry }}
{{- $_ := set $servers $name $entry }}
{{- end }}
{{- end }}
{{- end }}
{{- toJson $servers }}
{{- end }}

{{/* A duration, such as "90", "1m30s" or "2 minutes", in seconds. */}}
{{- define "mcp-sidecar.seconds" -}}
{{- $units := dict "^(s.*)?$" 1 "^(ms.*|millis)$" 0.001 "^(m|min.*)$" 60 "^h" 3600 "^d" 86400 "^w" 604800 "^(M|mo.*)$" 2630016 "^y" 31557600 }}
{{- $number := `^[0-9.]+([eE][+-]?[0-9]+)?` }}
{{- $total := 0 }}
{{- range $part := regexFindAll (print (trimPrefix "^" $number) `[^0-9.]*`) (nospace .) -1 }}
{{- range $unit, $seconds := $units }}
{{- if regexMatch $unit (regexReplaceAll $number $part "") }}
{{- $total = regexFind $number $part | mulf $seconds | addf $total }}
{{- end }}
{{- end }}
{{- end }}
{{- $total }}
{{- end }}
