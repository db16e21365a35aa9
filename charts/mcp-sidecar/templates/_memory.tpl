{{/* A Kubernetes quantity of bytes, in MiB. */}}
{{- define "mcp-sidecar.mebibytes" -}}
{{- $units := dict "" 1 "m" 1e-3 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 }}
{{- $unit := regexFind "[a-zA-Z]*$" (toString .) }}
{{- divf (mulf (trimSuffix $unit (toString .)) (get $units $unit | default 1e15)) 1048576 | int64 }}
{{- end }}

{{/*
How the stdio servers compare with the memory limit, as JSON:
  sessions, needed  How many sessions they may have, and the limit in MiB that would hold those.
  each, room        One session's MiB, and how many sessions the limit holds.
  isShort           Whether the limit is too low.
  fitted            The `maxSessions` that the chart sets, if any.
*/}}
{{- define "mcp-sidecar.memory" -}}
{{- $settings := include "mcp-sidecar.settings" . | fromJson }}
{{- $defaults := include "mcp-sidecar.normalized" $settings.defaults | fromJson }}
{{- /* A variable reads as 0, and so as the proxy's default. */}}
{{- $pool := int $settings.maxsessions | default 256 }}
{{- $sessions := 0 }}
{{- range include "mcp-sidecar.servers" . | fromJson }}
{{- $entry := include "mcp-sidecar.entry" . | fromJson | mergeOverwrite (deepCopy $defaults) }}
{{- $isOff := regexMatch `(?i)^\s*false\s*,|,\s*true\s*$` (print $entry.enabled "," $entry.disabled) }}
{{- if and $entry.command (not $isOff) }}
{{- /* A caller's variable gives each caller a process, whatever `isolation` says. */}}
{{- $isPerCaller := regexMatch `\$\{\s*(caller|header|secret):` (toJson $entry) }}
{{- $isShared := and (eq (include "mcp-sidecar.normalize" $entry.isolation) "shared") (not $isPerCaller) }}
{{- $sessions = add $sessions (ternary 1 (int $entry.maxsessions | default $pool) $isShared) }}
{{- end }}
{{- end }}
{{- $sessions = min $sessions $pool }}

{{- /* The proxy itself gets 512 MiB, and processes that are still ending may add a quarter. */}}
{{- $each := include "mcp-sidecar.mebibytes" (.Values.stdioSessionMemory | default "80Mi") | int }}
{{- $memory := dict "sessions" $sessions "each" $each "needed" (mulf $sessions $each 1.25 | ceil | add 512) }}
{{- with $limit := ((.Values.resources).limits).memory }}
{{- $room := divf (sub (include "mcp-sidecar.mebibytes" $limit) 512) $each 1.25 | floor | max 0 }}
{{- $_ := set $memory "room" $room }}
{{- $_ := set $memory "isShort" (gt $sessions $room) }}
{{- /* Whoever changes the limit in values.yaml has sized the pod, perhaps for smaller servers, and is only warned. */}}
{{- if and $memory.isShort $room (eq (toString $limit) "4512Mi") (not $settings.maxsessions) }}
{{- $_ := set $memory "fitted" $room }}
{{- end }}
{{- end }}
{{- toJson $memory }}
{{- end }}
