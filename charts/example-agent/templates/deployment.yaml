{{- $mcp := index .Subcharts "mcp-sidecar" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}
spec:
  selector:
    matchLabels:
      app: {{ .Release.Name }}
  template:
    metadata:
      labels:
        app: {{ .Release.Name }}
        {{- include "mcp-sidecar.podLabels" $mcp | nindent 8 }}
    spec:
      terminationGracePeriodSeconds: {{ include "mcp-sidecar.gracePeriod" $mcp }}
      securityContext:
        {{- include "mcp-sidecar.podSecurityContext" $mcp | nindent 8 }}
      initContainers:
        {{- include "mcp-sidecar.container" $mcp | nindent 8 }}
      containers:
        - name: agent
          image: {{ .Values.image }}
          env:
            {{- include "mcp-sidecar.appEnv" $mcp | nindent 12 }}
          volumeMounts:
            {{- include "mcp-sidecar.appVolumeMounts" $mcp | nindent 12 }}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
      volumes:
        {{- include "mcp-sidecar.volumes" $mcp | nindent 8 }}
