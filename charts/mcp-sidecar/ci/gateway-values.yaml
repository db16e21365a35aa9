# The gateway shape with every option on, together with common-values.yaml.
mode: gateway
config:
  sidecar:
    auth:
      keys:
        - key: ${file:/secrets/tokens/client}
workspaces:
  volume:
    persistentVolumeClaim: {claimName: workspaces}
gateway:
  service:
    annotations: {example.com/owner: platform}
  opsService:
    annotations: {example.com/owner: platform}
  autoscaling:
    enabled: true
  podDisruptionBudget:
    enabled: true
  networkPolicy:
    enabled: true
    egress:
      - ports: [{port: 53, protocol: UDP}, {port: 443}]
