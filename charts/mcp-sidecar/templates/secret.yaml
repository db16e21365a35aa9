{{- if not .Values.existingSecret }}
{{- /* A new session key would end every legacy client's session, so an upgrade keeps what is there. */}}
{{- $live := lookup "v1" "Secret" .Release.Namespace (include "mcp-sidecar.secretName" .) }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "mcp-sidecar.metadata" (dict "root" .) | nindent 2 }}
type: Opaque
data:
  {{- range list "session-key" "admin-token" }}
  {{ . }}: {{ dig "data" . (randAlphaNum 48 | b64enc) $live | quote }}
  {{- end }}
{{- end }}
