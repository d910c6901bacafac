# docs/kubernetes.md explains the chart. Only backend.url is required.

image:
  # The gpupipe image. Build it from the Dockerfile, and push it where your nodes can pull it.
  repository: gpupipe
  # The image tag. The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

backend:
  # The URL to which the gateways send Prometheus remote write.
  url: ""
  # The name of a Secret to mount in the gateways at /etc/backend.
  secret: ""
  # Extra settings for the backend exporter, in TOML. For example:
  # auth = { bearer_token_file = "/etc/backend/token" }
  keys: ""

# If `brokers` is set, agents write to Kafka and gateways read from it. Otherwise agents send
# directly to the gateways.
kafka:
  brokers: []
  topic: otlp_metrics
  # The name of a Secret to mount in agents and gateways at /etc/kafka.
  secret: ""
  # Extra Kafka settings for agents and gateways, in TOML. For example:
  # tls = { ca_file = "/etc/kafka/ca.crt" }
  keys: ""

# The name of a Secret whose key `token` is the bearer token that gateways require of every sender.
tokenSecret: ""
# The name of a Secret with tls.crt, tls.key and ca.crt. The certificate must be valid for the fully
# qualified name of the gateways' Service.
tlsSecret: ""
clusterDomain: cluster.local

# Labels to add to allocation and queue metrics, as a map from metric label to pod label.
podLabels: {}
# The label that names a tenant: `namespace`, or a key of podLabels.
tenantLabel: namespace

agent:
  enabled: true
  interval: 10s
  # The receiver that reads the GPUs: nvml for NVIDIA, or amd.
  receiver: nvml
  # The kubelet's folder on each node. Use /var/lib/k0s/kubelet on k0s, and
  # /var/snap/microk8s/common/var/lib/kubelet on MicroK8s.
  kubeletRoot: /var/lib/kubelet
  # The folder on each node for the agent's queue and state. If empty, they are lost with the pod.
  stateDir: /var/lib/gpupipe
  # Lets the agent read its node's pods from the API server. Needed for podLabels, HAMi, DRA and
  # MPS.
  apiAccess: true
  # Lets the agent see the node's processes. Needed to measure each pod's part of a shared GPU.
  hostPID: false
  # Runs the agent privileged. Needed to read XID errors from the kernel log, and for MIG under
  # NVIDIA's container runtime.
  privileged: false
  # The agent's RuntimeClass. Set it to `nvidia`, unless that is the nodes' default runtime.
  runtimeClassName: ""
  memoryLimit: 128MiB
  resources:
    requests: {cpu: 20m, memory: 64Mi}
    limits: {memory: 256Mi}
  # Selects the nodes that run an agent. For example: {nvidia.com/gpu.present: "true"}.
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
  # If set, replaces the agent's whole config file.
  config: ""

gateway:
  replicas: 2
  # The length of a rollup's window, and how long after its end it goes out. A window waits longer
  # for a node that is behind.
  window: 1m
  grace: 1m
  # The series limits, which apply to each replica separately.
  maxSeries: 2000000
  maxSeriesPerTenant: 50000
  # Reports the cluster's GPU queue and capacity. This gives the gateways permission to read every
  # pod.
  queueMetrics: true
  interval: 15s
  # Each gateway's volume, for its queue, input log and snapshots. Kubernetes refuses a change to
  # these values in an upgrade; docs/kubernetes.md says how to enlarge the volumes.
  persistence:
    enabled: true
    size: 2Gi
    storageClass: ""
  # Keep maxQueueSize to half of persistence.size, and memoryLimit under resources.limits.memory.
  maxQueueSize: 1GiB
  memoryLimit: 2GiB
  resources:
    requests: {cpu: 200m, memory: 512Mi}
    limits: {memory: 2560Mi}
  # Allows only agents to send to the gateways. List other NetworkPolicy peers, such as pods with a
  # sidecar, under `from`.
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
  # If set, replaces the gateways' whole config file.
  config: ""
