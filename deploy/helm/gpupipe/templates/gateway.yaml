{{- $id := list . "gateway" }}
{{- $gateway := .Values.gateway }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "gpupipe.metadata" $id | nindent 2 }}
data:
  gpupipe.toml: |
    {{- tpl ($gateway.config | default (.Files.Get "files/gateway.toml")) . | nindent 4 }}
{{- if not (or (eq .Values.tenantLabel "namespace") (hasKey .Values.podLabels .Values.tenantLabel)) }}
{{- fail "tenantLabel must be `namespace`, or a key of podLabels" }}
{{- end }}
{{- if and .Values.kafka.brokers (or .Values.tlsSecret .Values.tokenSecret) }}
{{- fail "tlsSecret and tokenSecret are for agents that send directly; with Kafka, use kafka.secret and kafka.keys" }}
{{- end }}
---
apiVersion: v1
kind: Service
metadata: {{- include "gpupipe.metadata" $id | nindent 2 }}
spec:
  clusterIP: None
  # Keep a restarting gateway in DNS, so that agents do not move its nodes to another gateway. The
  # restarting gateway holds those nodes' open aggregation windows.
  publishNotReadyAddresses: true
  selector: {{- include "gpupipe.selector" $id | nindent 4 }}
  ports:
    - {name: otlp, port: 4317, appProtocol: grpc}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "gpupipe.metadata" $id | nindent 2 }}
spec:
  serviceName: {{ include "gpupipe.name" $id }}
  replicas: {{ $gateway.replicas }}
  podManagementPolicy: Parallel
  minReadySeconds: 5
  selector:
    matchLabels: {{- include "gpupipe.selector" $id | nindent 6 }}
  template:
    metadata:
      labels: {{- include "gpupipe.selector" $id | nindent 8 }}
      annotations:
        # Restarts the pods when the memory limit changes. The rest of the config is reloaded live.
        gpupipe/memory-limit: {{ quote $gateway.memoryLimit }}
        {{- with $gateway.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      {{- include "gpupipe.pod" $id | nindent 6 }}
      {{- if not $gateway.affinity }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {{- include "gpupipe.selector" $id | nindent 20 }}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - {{- include "gpupipe.container" $id | nindent 10 }}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          ports:
            - {name: admin, containerPort: 8888}
            - {name: otlp, containerPort: 4317}
          env:
            # The `state_dir` of a config that sets none.
            - {name: STATE_DIRECTORY, value: /var/lib/gpupipe}
            {{- with $gateway.env }}{{ toYaml . | nindent 12 }}{{ end }}
          volumeMounts:
            - {name: config, mountPath: /etc/gpupipe, readOnly: true}
            - {name: state, mountPath: /var/lib/gpupipe}
            {{- if .Values.backend.secret }}
            - {name: backend, mountPath: /etc/backend, readOnly: true}
            {{- end }}
            {{- if .Values.kafka.secret }}
            - {name: kafka, mountPath: /etc/kafka, readOnly: true}
            {{- end }}
            {{- with $gateway.volumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - {{- include "gpupipe.configVolume" $id | nindent 10 }}
        {{- if not $gateway.persistence.enabled }}
        - {name: state, emptyDir: {}}
        {{- end }}
        {{- with .Values.backend.secret }}
        - {name: backend, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- with .Values.kafka.secret }}
        - {name: kafka, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- with $gateway.volumes }}{{ toYaml . | nindent 8 }}{{ end }}
  {{- if $gateway.persistence.enabled }}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: {{ quote $gateway.persistence.size }}}}
        {{- with $gateway.persistence.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
  {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "gpupipe.metadata" $id | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "gpupipe.selector" $id | nindent 6 }}
