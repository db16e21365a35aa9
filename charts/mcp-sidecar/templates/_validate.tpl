{{/* The checks that values.schema.json can't express. */}}

{{/* Refuses a setting that is given twice. Helm merges files of values by exact key, so two spellings can meet. */}}
{{- define "mcp-sidecar.checkDuplicates" -}}
{{- $sections := dict }}
{{- range $key, $section := .Values.config }}
{{- if eq (include "mcp-sidecar.normalize" $key) "sidecar" }}
{{- include "mcp-sidecar.checkUniqueKeys" $section }}
{{- $_ := set $sections $key $section }}
{{- end }}
{{- end }}
{{- include "mcp-sidecar.checkUniqueKeys" $sections }}
{{- end }}

{{- define "mcp-sidecar.checkUniqueKeys" -}}
{{- $seen := dict }}
{{- range $key, $value := . }}
{{- if not (kindIs "invalid" $value) }}
{{- $word := include "mcp-sidecar.normalize" $key }}
{{- if hasKey $seen $word }}
{{- fail (printf "In config, `%s` is given twice, also as `%s`. Keep one." (get $seen $word) $key) }}
{{- end }}
{{- $_ := set $seen $word $key }}
{{- end }}
{{- end }}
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
