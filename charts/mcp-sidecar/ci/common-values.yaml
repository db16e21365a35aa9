# Every option that the shapes share, but for those in store-values.yaml.
image:
  repository: example/mcp-sidecar
  digest: sha256:0000000000000000000000000000000000000000000000000000000000000000
config:
  mcpServers:
    demo:
      command: ${self}
      args: [demo-server]
      required: true
      env:
        FROM_ENV: ${REGION}
        FROM_SECRET: ${API_TOKEN}
        FROM_FILE: ${file:/secrets/tokens/server}
  sidecar:
    drainTimeout: 1m30s
    maxBytesInFlight: 67108864
    auditLog: stderr
secretFiles: [tokens]
stateKey: {existingSecret: tokens, key: state}
env:
  - {name: REGION, value: north}
envFrom:
  - secretRef: {name: variables}
tmp:
  volume:
    emptyDir: {sizeLimit: 1Gi}
workspaces:
  enabled: true
extraVolumes:
  - {name: scratch, emptyDir: {}}
extraVolumeMounts:
  - {name: scratch, mountPath: /scratch}
podLabels: {team: agents}
podAnnotations: {example.com/owner: platform}
podSpec:
  serviceAccountName: agent
  imagePullSecrets: [{name: pull}]
  nodeSelector: {kubernetes.io/os: linux}
  tolerations: [{key: agents, operator: Exists}]
monitoring:
  podMonitor:
    enabled: true
    labels: {release: prometheus}
  alerts:
    enabled: true
    labels: {release: prometheus}
    alertLabels: {team: agents}
    disabled: [McpSidecarUnreachable]
  dashboard:
    enabled: true
    annotations: {grafana_folder: Agents}
