# The sidecar shape with every option on, together with common-values.yaml.
sidecar:
  replicas: 3
  appShutdownSeconds: 20
  containers:
    - name: agent
      image: example/agent:1.0
      env:
        - {name: MODEL, value: small}
      securityContext:
        readOnlyRootFilesystem: false
      volumeMounts:
        - {name: scratch, mountPath: /scratch}
strategy:
  type: Recreate
state:
  volume:
    persistentVolumeClaim: {claimName: state}
