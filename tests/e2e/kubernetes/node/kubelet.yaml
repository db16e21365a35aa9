apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
# Volumes follow their ConfigMaps and Secrets this often. The default is a minute.
syncFrequency: 2s

# Only the test is in the node's network.
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
resolvConf: ""
makeIPTablesUtilChains: false

# The host's cgroups, kernel settings and files are read-only. The feature gate has the kubelet put up with that.
featureGates: {KubeletInUserNamespace: true}
cgroupsPerQOS: false
enforceNodeAllocatable: []
oomScoreAdj: 0
volumePluginDir: /var/lib/kubelet/volume-plugins

# The host's swap, memory and disks must not decide the test.
failSwapOn: false
evictionHard: {memory.available: 1Mi}
imageGCHighThresholdPercent: 100
localStorageCapacityIsolation: false
