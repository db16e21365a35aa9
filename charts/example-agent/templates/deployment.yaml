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
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile: {type: RuntimeDefault}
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
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      volumes:
        {{- include "mcp-sidecar.volumes" $mcp | nindent 8 }}
