# docs/kubernetes.md explains the chart. Only backend.url is required.

image:
  # Build it from the Dockerfile, and push it where your nodes can pull it.
  repository: gpupipe
  # By default the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

backend:
  # Where the gateways send Prometheus remote write.
  url: ""
  # A Secret that they have under /etc/backend.
  secret: ""
  # More keys of the exporter, in TOML: auth = { bearer_token_file = "/etc/backend/token" }
  keys: ""

# With brokers, agents write to Kafka and gateways read from it. Otherwise they talk directly.
kafka:
  brokers: []
  topic: otlp_metrics
  # A Secret that both have under /etc/kafka.
  secret: ""
  # More keys of both, in TOML: tls = { ca_file = "/etc/kafka/ca.crt" }
  keys: ""

# A Secret whose key `token` the gateways ask of every sender.
tokenSecret: ""
# A Secret with tls.crt, tls.key and ca.crt, for the name of the gateways' Service in full.
tlsSecret: ""
clusterDomain: cluster.local

# Labels to add to allocations and queue metrics, and the pod labels that they are taken from.
podLabels: {}
# `namespace`, or one of those.
tenantLabel: namespace

agent:
  enabled: true
  interval: 10s
  # nvml, or amd.
  receiver: nvml
  # /var/lib/k0s/kubelet on k0s, and /var/snap/microk8s/common/var/lib/kubelet on MicroK8s.
  kubeletRoot: /var/lib/kubelet
  # The folder on each node for the queue. With none, it is lost with the pod.
  stateDir: /var/lib/gpupipe
  # Lets it read its node's pods, for podLabels, HAMi, DRA and MPS.
  apiAccess: true
  # For each pod's part of a shared GPU.
  hostPID: false
  # For XIDs from the kernel's log, and for MIG under NVIDIA's container runtime.
  privileged: false
  # `nvidia`, unless that is the nodes' default runtime.
  runtimeClassName: ""
  memoryLimit: 128MiB
  resources:
    requests: {cpu: 20m, memory: 64Mi}
    limits: {memory: 256Mi}
  # As in {nvidia.com/gpu.present: "true"}.
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists}
    - {key: amd.com/gpu, operator: Exists}
  affinity: {}
  priorityClassName: ""
  podAnnotations: {}
  env: []
  volumes: []
  volumeMounts: []
  # Replaces its whole config file.
  config: ""

gateway:
  replicas: 2
  # A rollup waits for `grace`, which must cover an agent's finding a gateway that has restarted.
  window: 1m
  grace: 1m
  # Each replica's limits.
  maxSeries: 2000000
  maxSeriesPerTenant: 50000
  # The cluster's GPU queue and capacity. It lets the gateways read every pod.
  queueMetrics: true
  interval: 15s
  persistence:
    enabled: true
    size: 2Gi
    storageClass: ""
  # Keep these two under the volume's size, and under resources.limits.memory.
  maxQueueSize: 1GiB
  memoryLimit: 2GiB
  resources:
    requests: {cpu: 200m, memory: 512Mi}
    limits: {memory: 2560Mi}
  # Only agents may send, and these peers of a NetworkPolicy, such as pods with a sidecar.
  networkPolicy:
    enabled: true
    from: []
  nodeSelector: {}
  tolerations: []
  # By default, replicas prefer different nodes.
  affinity: {}
  priorityClassName: ""
  podAnnotations: {}
  env: []
  volumes: []
  volumeMounts: []
  # Replaces its whole config file.
  config: ""
