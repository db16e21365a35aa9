{{/*
Refuses the misspelt and misplaced keys that the proxy refuses and a schema can't tell from those that it ignores.
The rules are those of src/config/reader.rs and misplaced.rs. The templates below write a line for each mistake.
*/}}
{{- define "mcp-sidecar.checkConfig" -}}
{{- $lists := .Files.Get "files/config-keys.json" | fromJson }}
{{- $mistakes := print (include "mcp-sidecar.checkTopLevel" (list . $lists)) (include "mcp-sidecar.checkServers" (list . $lists)) }}
{{- if $mistakes }}
{{- fail (print "The proxy would refuse this config:" $mistakes) }}
{{- end }}
{{- end }}

{{- define "mcp-sidecar.checkTopLevel" -}}
{{- $root := index . 0 }}
{{- $lists := index . 1 }}
{{- $config := $root.Values.config | default dict }}
{{- $hasServers := include "mcp-sidecar.servers" $root | fromJson }}
{{- range $key, $value := $config }}
{{- $word := include "mcp-sidecar.normalize" $key }}
{{- $inner := include "mcp-sidecar.normalized" $value | fromJson | keys }}
{{- $isBlank := regexMatch `^("[^"]*":|null|\[\]|[{},])*$` (toJson $value) }}
{{- if eq $word "sidecar" }}
{{- include "mcp-sidecar.checkRepeats" (list $key $value) }}
{{- else if or $isBlank (include "mcp-sidecar.isServer" $value) }}
{{- else if include "mcp-sidecar.closest" (list $key (list "sidecar")) }}
{{- if regexMatch (printf "(?i) (%s) " (join "|" $lists.settings)) (printf " %s " (join " " $inner)) }}
- unknown key `{{ $key }}`; did you mean `sidecar`?
{{- end }}
{{- else if hasKey $lists.sections $word }}
{{- /* Other programs have such keys too, so one counts only if all that is in it is the proxy's. */}}
{{- if has $word (list "hooks" "profiles") }}
{{- $inner = list }}
{{- if kindIs (eq $word "hooks" | ternary "slice" "map") $value }}
{{- range $value }}
{{- $inner = include "mcp-sidecar.normalized" . | fromJson | keys | concat $inner }}
{{- end }}
{{- end }}
{{- end }}
{{- if regexMatch (printf "(?i)^((%s) )+$" (get $lists.sections $word | join "|")) (print (join " " $inner) " ") }}
- `{{ $key }}` would do nothing here; the proxy's own settings go under `sidecar`
{{- end }}
{{- else if and (not $hasServers) (ne $word "mcpservers") (include "mcp-sidecar.closest" (list $key (list "mcpServers"))) }}
- unknown key `{{ $key }}`; did you mean `mcpServers`?
{{- end }}
{{- end }}
{{- $sections := dict }}
{{- range $key, $value := $config }}
{{- if eq (include "mcp-sidecar.normalize" $key) "sidecar" }}
{{- $_ := set $sections $key $value }}
{{- end }}
{{- end }}
{{- include "mcp-sidecar.checkRepeats" (list "config" $sections) }}
{{- end }}

{{/* Takes a list of a path and an object. Helm merges files of values by exact key, so two spellings can meet. */}}
{{- define "mcp-sidecar.checkRepeats" -}}
{{- $seen := dict }}
{{- range $key, $value := last . }}
{{- $word := include "mcp-sidecar.normalize" $key }}
{{- if kindIs "invalid" $value }}
{{- else if hasKey $seen $word }}
- {{ first $ }}: `{{ get $seen $word }}` is given twice, also as `{{ $key }}`; keep one
{{- else }}
{{- $_ := set $seen $word $key }}
{{- end }}
{{- end }}
{{- end }}

{{- define "mcp-sidecar.checkServers" -}}
{{- $root := index . 0 }}
{{- $lists := index . 1 }}
{{- $config := include "mcp-sidecar.normalized" $root.Values.config | fromJson }}
{{- $defaults := include "mcp-sidecar.normalized" (include "mcp-sidecar.settings" $root | fromJson).defaults | fromJson }}
{{- /* The proxy doesn't judge an entry that is turned off, as one of these lists may have done. */}}
{{- $switches := pick (include "mcp-sidecar.normalized" $config.mcp | fromJson) "allowed" "excluded" }}
{{- range $lists.serverLists }}
{{- $switches = or $switches (get $config (lower .)) }}
{{- end }}
{{- range $name, $server := include "mcp-sidecar.servers" $root | fromJson }}
{{- $entry := include "mcp-sidecar.entry" $server | fromJson }}
{{- $isServer := include "mcp-sidecar.isServer" $server }}
{{- $isExtension := and (not $isServer) (hasKey $entry "settings") }}
{{- if and (not $switches) (not $isExtension) (mergeOverwrite (pick $defaults "enabled") $entry | include "mcp-sidecar.isOn") }}
{{- $keys := include "mcp-sidecar.flatEntry" $server | fromJson }}
{{- /* Codex and Cursor ask for OAuth with `auth`. */}}
{{- $isOAuth := or (eq (toString $entry.auth) "oauth") (include "mcp-sidecar.normalized" $entry.auth | fromJson).clientid }}
{{- $known := merge (dict "other" (concat $lists.server.other (empty $isOAuth | ternary list (list "auth")))) $lists.server }}
{{- include "mcp-sidecar.checkKeys" (list $name $keys $known) }}
{{- if not $isServer }}
- {{ $name }}: give a `command` to start or a `url` to reach
{{- end }}
{{- range $section := hasKey $entry "command" | ternary (list "sandbox") (list "oauth" "tls") }}
{{- $inner := include "mcp-sidecar.normalized" (get $entry $section) | fromJson }}
{{- /* An `oauth` that is off, or that holds Cline's own sign-in, is not read. */}}
{{- $isUnread := or (not (include "mcp-sidecar.isOn" (pick $inner "enabled"))) (pick $inner "tokens" "clientinformation" "codeverifier" "discoverystate") }}
{{- if and $inner (not (and (eq $section "oauth") $isUnread)) }}
{{- include "mcp-sidecar.checkKeys" (list (print $name "." $section) (get $entry $section) (get $lists $section)) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes a list of a path, an object, and the lists of its keys. */}}
{{- define "mcp-sidecar.checkKeys" -}}
{{- $path := index . 0 }}
{{- $lists := index . 2 }}
{{- $accepted := concat $lists.known $lists.other | join " " | lower | replace "_" "" | splitList " " }}
{{- $verbs := "allow|black|block|deny|denied|disable|enable|exclude|filter|forbid|hid|ignore|include|only|restrict|white" }}
{{- range $key, $_ := index . 1 }}
{{- $word := include "mcp-sidecar.normalize" $key }}
{{- if not (has $word $accepted) }}
{{- with include "mcp-sidecar.closest" (list $key $lists.known) }}
{{- if not (regexMatch "(?i)timeout|ttl|description|display_?name" .) }}
- {{ $path }}: unknown key `{{ $key }}`; did you mean `{{ . }}`?
{{- end }}
{{- else }}
{{- if regexMatch (regexMatch "tool|list" $word | ternary $verbs (printf "^(%s).{0,2}$" $verbs)) $word }}
- {{ $path }}: unknown key `{{ $key }}`; filter tools with `allowTools` or `denyTools`
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes a list of a key and known keys. Gives one that is an edit away, or two edits if it has over five letters. */}}
{{- define "mcp-sidecar.closest" -}}
{{- $word := include "mcp-sidecar.normalize" (first .) }}
{{- $known := dict }}
{{- $longest := 0 }}
{{- range last . }}
{{- $_ := set $known (lower . | replace "_" "") . }}
{{- $longest = max $longest (len .) }}
{{- end }}
{{- if le (len $word) (add $longest 2) }}
{{- $once := include "mcp-sidecar.edits" $word }}
{{- $twice := list }}
{{- range splitList "|" $once }}
{{- $twice = append $twice (include "mcp-sidecar.edits" .) }}
{{- end }}
{{- $lines := keys $known | sortAlpha | join "\n" }}
{{- $long := regexFindAll "(?m)^.{6,}$" $lines -1 | join "\n" }}
{{- $found := regexFind (printf "(?m)^(%s)$" $once | replace "~" ".?") $lines }}
{{- get $known (or $found (regexFind (printf "(?m)^(%s)$" (join "|" $twice) | replace "~" ".?") $long)) }}
{{- end }}
{{- end }}

{{/* A word after each insertion, change or removal, and swap, joined by `|`. A `~` stands for any letter or none. */}}
{{- define "mcp-sidecar.edits" -}}
{{- $word := . }}
{{- range $at := until (len $word) }}
{{- $before := substr 0 $at $word }}
{{- $rest := substr $at -1 $word }}
{{- printf "%s~%s|%s~%s|" $before $rest $before (substr 1 -1 $rest) }}
{{- if gt (len $rest) 1 }}
{{- printf "%s%s%s%s|" $before (substr 1 2 $rest) (substr 0 1 $rest) (substr 2 -1 $rest) }}
{{- end }}
{{- end }}
{{- $word }}~
{{- end }}

{{/* Refuses a gateway whose replicas would each have workspaces of their own. */}}
{{- define "mcp-sidecar.checkWorkspaces" -}}
{{- $root := (include "mcp-sidecar.normalized" (include "mcp-sidecar.settings" . | fromJson).workspaces | fromJson).root | default "" | toString }}
{{- /* The chart can't see a variable's value. */}}
{{- if or (not $root) (regexMatch "[${]" $root) }}
{{- $root = ternary "/workspaces" "" .Values.workspaces.enabled }}
{{- end }}
{{- $replicas := include "mcp-sidecar.maxReplicas" . | int }}
{{- if and $root (gt $replicas 1) }}
{{- /* The deepest mount that holds the root. */}}
{{- $mount := dict "mountPath" "" }}
{{- range (include "mcp-sidecar.container" . | fromYamlArray | first).volumeMounts }}
{{- if and (hasPrefix (print (clean .mountPath) "/") (print (clean $root) "/")) (gt (len .mountPath) (len $mount.mountPath)) }}
{{- $mount = . }}
{{- end }}
{{- end }}
{{- $kind := "no volume" }}
{{- range include "mcp-sidecar.volumes" . | fromYamlArray }}
{{- if eq .name ($mount.name | default "") }}
{{- $kind = empty $mount.subPathExpr | ternary (omit . "name" | keys | first | default "emptyDir") "a subPathExpr" }}
{{- end }}
{{- end }}
{{- if not (has $kind (list "persistentVolumeClaim" "nfs" "csi" "cephfs" "glusterfs" "azureFile")) }}
{{- $mend := "set workspaces.enabled=true and workspaces.volume.persistentVolumeClaim.claimName to a ReadWriteMany claim, and leave config.sidecar.workspaces.root unset" }}
{{- fail (printf "This gateway may run %d replicas, and each would have its own workspaces, since %s (%s) is not shared. Either %s; or run one replica, with gateway.replicas=1 and no autoscaling." $replicas $root $kind $mend) }}
{{- end }}
{{- end }}
{{- end }}
