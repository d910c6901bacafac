# A job that reports its own GPU, for clusters where no agent may run on the nodes. Both containers
# use one DRA claim, so the sidecar sees just that GPU. The sidecar needs no privilege and no role.
#
# The sidecar sends to the gateways installed by
# `helm install gpupipe -n gpupipe --set agent.enabled=false`. Allow its traffic with
# gateway.networkPolicy.from. Never run a sidecar beside an agent: each GPU would be reported twice.
apiVersion: v1
kind: ConfigMap
metadata:
  name: gpupipe-sidecar
data:
  gpupipe.toml: |
    [service]
    memory_limit = "64MiB"
    state_dir = "/var/lib/gpupipe/state"
    # The queue ends with the pod, so deliver it for most of the pod's grace period.
    shutdown_timeout = "25s"

    [receivers.nvml]
    kernel_log = ""
    owner = { namespace = "${POD_NAMESPACE:-}", pod = "${POD_NAME:-}", container = "main" }
    owner_ends_at_exit = true

    [exporters.gateways]
    type = "otlp"
    endpoint = "http://gpupipe-gateway.gpupipe.svc.cluster.local:4317"
    discover = {}
    shard_by = ["node"]

    [pipelines.main]
    receivers = ["nvml"]
    exporters = ["gateways"]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: one-gpu
spec:
  spec:
    devices:
      requests:
        - {name: gpu, exactly: {deviceClassName: gpu.nvidia.com}}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      resourceClaims:
        - {name: gpu, resourceClaimTemplateName: one-gpu}
      initContainers:
        # As a native sidecar, gpupipe starts first, stops last, and does not keep the job from
        # ending.
        - name: gpupipe
          restartPolicy: Always
          image: gpupipe:0.1.0
          args: [run, --config, /etc/gpupipe/gpupipe.toml]
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
          resources:
            claims: [{name: gpu}]
            requests: {cpu: 10m, memory: 32Mi}
            limits: {memory: 128Mi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: gpupipe, mountPath: /etc/gpupipe, readOnly: true}
            - {name: gpupipe-state, mountPath: /var/lib/gpupipe}
      containers:
        - name: main
          image: your-training-image:1
          resources:
            claims: [{name: gpu}]
      volumes:
        - {name: gpupipe, configMap: {name: gpupipe-sidecar}}
        - {name: gpupipe-state, emptyDir: {}}
