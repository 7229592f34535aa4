image:
  repository: localhost/imgverify
  # Empty means the chart's version.
  tag: ""
  pullPolicy: IfNotPresent
# For imgverify's own image, such as [{name: regcred}].
imagePullSecrets: []

# The time between full scans.
interval: 6h
# The time between looks for new or damaged layers and failed containers. It needs the cache.
# Empty means a minute, unless the node is sound and nothing has happened.
lookInterval: ""
# containerd's socket on the node. Empty means that it is discovered.
socket: ""
# The cache's folder on the node. Empty means no cache, and then nothing at all is written.
cache: /var/cache/imgverify
# Read from the disk. With false, the page cache is trusted.
direct: true

# Get discarded or damaged layers from where the node would pull them.
fetch: false
# For fetch: the names of kubernetes.io/dockerconfigjson Secrets in the release's namespace.
pullSecrets: []
# Mend what can be mended without --force. The pod can then write to the host.
repair: false
# Put each finding on the pods that it affects. The pod can then create and patch Events.
events: false

# Both need the Prometheus Operator.
podMonitor:
  enabled: false
  labels: {}
alertRules:
  enabled: false
  labels: {}

# For /metrics and /healthz.
port: 9847
# Unset means the same as fetch, because a node's mirror may listen on its loopback address.
hostNetwork: null
# More arguments for watch, each one word, such as --limit-rate=20M.
extraArgs: []
# More environment variables, such as [{name: HTTPS_PROXY, value: ...}].
env: []
resources:
  requests: {cpu: 10m, memory: 64Mi}
  limits: {cpu: "1", memory: 1Gi}
nodeSelector: {kubernetes.io/os: linux}
tolerations: [{operator: Exists}]
# A node under disk or memory pressure admits and keeps only critical pods.
priorityClassName: system-node-critical
# None is for nodes whose / is no shared mount, where containerd refuses HostToContainer.
mountPropagation: HostToContainer
