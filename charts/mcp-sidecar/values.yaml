# sidecar:  a Deployment of your `containers`, with the proxy beside them on loopback.
# gateway:  a Deployment of the proxy alone, behind a Service. Needs `config.sidecar.auth`.
# embedded: no Deployment; a parent chart adds the proxy to its own pod with the named templates.
mode: sidecar

nameOverride: ""
fullnameOverride: ""

image:
  # No image is published: build the Dockerfile, push it, and name it here.
  repository: mcp-sidecar
  # Default: the chart's appVersion.
  tag: ""
  # Wins over the tag.
  digest: ""
  pullPolicy: IfNotPresent

# The proxy's config file. Running pods pick up an edit with no restart.
# It is stored in a ConfigMap, so refer to secrets with ${file:...} or ${VARIABLE}.
config: {}
#   mcpServers:
#     demo: {command: "${self}", args: [demo-server]}
#     docs:
#       url: https://docs.example.com/mcp
#       headers: {Authorization: "Bearer ${file:/secrets/docs/token}"}
#   sidecar:
#     # The pod's grace period is worked out from this.
#     drainTimeout: 25s
#     # With this, the probes, the PodMonitor and MCP_URL use HTTPS.
#     tls: {cert: /secrets/mcp-tls/tls.crt, key: /secrets/mcp-tls/tls.key}
# A ConfigMap of your own, with the key proxy-config.json, to use instead.
existingConfigMap: ""

# Names of Secrets, each mounted at /secrets/NAME. A rotated one is picked up with no restart.
secretFiles: []
# Variables for the proxy, such as RUST_LOG. Changing them needs a restart.
env: []
envFrom: []

# The chart makes a Secret with a random `session-key` and `admin-token`, and keeps them across upgrades.
# Name one of your own with those keys wherever Helm can't read the cluster: `helm template`, Argo CD.
existingSecret: ""
# Turns on the admin API, which the status page needs, behind `admin-token`.
adminApi: true

# A Secret of yours with a postgres:// URL. The state is then kept there, and a gateway's replicas act as one.
# It is named NAMESPACE/FULLNAME, unless `config.sidecar.stateName` says otherwise.
store:
  existingSecret: ""
  key: url
# A Secret of yours with the key that encrypts the state: 32 or more random characters.
stateKey:
  existingSecret: ""
  key: key
# The key that `stateKey` replaces, until `mcp-sidecar state rekey` has run.
previousStateKey:
  existingSecret: ""
  key: key

logFormat: json
# What the listeners that serve beyond the pod bind. On an IPv6 cluster: "[::]".
bindAddress: 0.0.0.0
ports:
  mcp: 7300
  ops: 7301

# Each `volume` is a volume source, such as {persistentVolumeClaim: {claimName: mine}}. Default: an emptyDir.
state:
  # Saved lists, sign-ins, pins, users' secrets, and servers and profiles added through the admin API.
  # With a `store`, those are kept there instead. Also the packages of npx and uvx servers.
  volume: {}
tmp:
  # /tmp, which is also HOME: npx and uvx keep their downloads here.
  volume: {}
workspaces:
  # Runs each stdio session in /workspaces/USER/THREAD, which your `containers` see too.
  enabled: false
  # A gateway that may run several replicas needs one that they share, such as a ReadWriteMany claim.
  volume: {}

extraVolumes: []
# For the proxy's container.
extraVolumeMounts: []

# The request is for the proxy with remote servers. Stdio servers run in its container, a process for each session.
# The proxy reads the memory limit, and keeps itself and its servers under it by closing sessions and delaying new ones.
resources:
  requests:
    cpu: 50m
    memory: 64Mi
  limits:
    memory: 4512Mi

# The proxy's, and the default for your `containers`. Alone it meets the Pod Security level `restricted`.
securityContext:
  runAsNonRoot: true
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities:
    drop: [ALL]
  seccompProfile:
    type: RuntimeDefault

# Timings only: the chart sets the paths and the port.
probes:
  startup: {periodSeconds: 1, timeoutSeconds: 3, failureThreshold: 300}
  readiness: {periodSeconds: 5, timeoutSeconds: 3, failureThreshold: 2}
  liveness: {periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}

sidecar:
  replicas: 1
  # Your containers, as in a pod spec. Each is given MCP_URL. This one is a placeholder.
  containers:
    - name: app
      image: busybox:1.37
      command: [sh, -c, "trap exit TERM; sleep infinity & wait"]
  # The time they get to stop. The proxy drains only after them, so it is added to the grace period.
  appShutdownSeconds: 30

gateway:
  # Ignored with autoscaling.
  replicas: 2
  # How long a terminating pod goes on accepting connections, while load balancers learn that it is leaving.
  preStopSeconds: 10
  service:
    type: ClusterIP
    port: 80
    annotations: {}
    # Default: `None` with a store, and otherwise `ClientIP`, which keeps a client where its sessions are.
    sessionAffinity: ""
    sessionAffinitySeconds: 10800
  # FULLNAME-ops, for the admin API and the status page. It is always a ClusterIP, on `ports.ops`.
  opsService:
    enabled: true
    annotations: {}
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 10
    # For each pod. Not a share of the request, which is sized for idling.
    targetCpu: 500m
    # Replaces the CPU target.
    metrics: []
    # A pod takes its sessions with it, so leave slowly.
    behavior:
      scaleDown:
        stabilizationWindowSeconds: 900
  podDisruptionBudget:
    enabled: false
    maxUnavailable: 1
  networkPolicy:
    enabled: false
    # The peers that may reach the MCP port and the ops port. An empty list admits nobody.
    # With a store, replicas may always reach each other. Callers of the admin API go in `scrapers`.
    clients:
      - podSelector: {}
    scrapers:
      - namespaceSelector:
          matchLabels:
            kubernetes.io/metadata.name: monitoring
    # Egress rules, DNS and the store included. With none, egress is not restricted.
    egress: []

# The Deployment's strategy. With a ReadWriteOnce volume, set `type: Recreate`.
strategy:
  type: RollingUpdate
  rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}

podLabels: {}
podAnnotations: {}
# More fields for the pod's spec: nodeSelector, tolerations, affinity, imagePullSecrets, serviceAccountName...
podSpec:
  automountServiceAccountToken: false
  enableServiceLinks: false
  # One user for all containers, so that they can share the workspaces.
  securityContext:
    runAsUser: 65532
    runAsGroup: 65532
    fsGroup: 65532
    fsGroupChangePolicy: OnRootMismatch
# OpenShift assigns the ids, so there each 65532 above is left out. `auto` looks for its API group, which
# `helm template` can't: set true for that.
openshift: auto

monitoring:
  # `labels` must match what your Prometheus selects, such as {release: kube-prometheus-stack}.
  podMonitor:
    enabled: false
    labels: {}
    interval: 30s
    # With `config.sidecar.tls`: how Prometheus checks the proxy, and its own certificate for `clientCa`.
    # Default: no check, since a certificate doesn't name the pod's address.
    tlsConfig: {}
  alerts:
    enabled: false
    labels: {}
    # Added to every alert, for routing.
    alertLabels: {}
    # Names of alerts to leave out.
    disabled: []
    # The `job` label of the proxy's series. Default: the PodMonitor's, NAMESPACE/FULLNAME.
    job: ""
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard:
    enabled: false
    labels:
      grafana_dashboard: "1"
    annotations: {}
