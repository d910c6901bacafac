{{- if .Values.agent.enabled }}
{{- $id := list . "agent" }}
{{- $agent := .Values.agent }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "gpupipe.metadata" $id | nindent 2 }}
data:
  gpupipe.toml: |
    {{- tpl ($agent.config | default (.Files.Get "files/agent.toml")) . | nindent 4 }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "gpupipe.metadata" $id | nindent 2 }}
automountServiceAccountToken: {{ $agent.apiAccess }}
{{- if $agent.apiAccess }}
---
{{ include "gpupipe.clusterRole" (list . "agent" (dict "" "pods, nodes" "resource.k8s.io" "resourceslices")) }}
{{- else if .Values.podLabels }}
{{- fail "podLabels needs agent.apiAccess" }}
{{- end }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "gpupipe.metadata" $id | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "gpupipe.selector" $id | nindent 6 }}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%}
  template:
    metadata:
      labels: {{- include "gpupipe.selector" $id | nindent 8 }}
      annotations:
        # Restarts the pods when the memory limit changes. The rest of the config is reloaded live.
        gpupipe/memory-limit: {{ quote $agent.memoryLimit }}
        {{- with $agent.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      {{- include "gpupipe.pod" $id | nindent 6 }}
      hostPID: {{ $agent.hostPID }}
      # The agent runs as root, because only root may use the kubelet's socket.
      securityContext: {runAsUser: 0, runAsGroup: 0, seccompProfile: {type: RuntimeDefault}}
      containers:
        - {{- include "gpupipe.container" $id | nindent 10 }}
          securityContext:
            readOnlyRootFilesystem: true
            {{- if $agent.privileged }}
            privileged: true
            {{- else }}
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            {{- end }}
          ports:
            - {name: admin, containerPort: 8888}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            # The `state_dir` of a config that sets none.
            - {name: STATE_DIRECTORY, value: /var/lib/gpupipe}
            {{- if eq $agent.receiver "nvml" }}
            # These variables make NVIDIA's runtime mount the driver's library without allocating a
            # GPU.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
            {{- if $agent.privileged }}
            - {name: NVIDIA_MIG_MONITOR_DEVICES, value: all}
            {{- end }}
            {{- end }}
            {{- with $agent.env }}{{ toYaml . | nindent 12 }}{{ end }}
          volumeMounts:
            - {name: config, mountPath: /etc/gpupipe, readOnly: true}
            - {name: state, mountPath: /var/lib/gpupipe}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            {{- if .Values.kafka.secret }}
            - {name: kafka, mountPath: /etc/kafka, readOnly: true}
            {{- end }}
            {{- with $agent.volumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - {{- include "gpupipe.configVolume" $id | nindent 10 }}
        - name: state
          {{- with $agent.stateDir }}
          hostPath: {path: {{ printf "%s/%s.%s" . $.Release.Namespace $.Release.Name | quote }}, type: DirectoryOrCreate}
          {{- else }}
          emptyDir: {}
          {{- end }}
        # Mount the socket's folder, since a mounted socket stops working when the kubelet restarts.
        - name: pod-resources
          hostPath: {path: {{ printf "%s/pod-resources" $agent.kubeletRoot | quote }}, type: Directory}
        {{- with .Values.kafka.secret }}
        - {name: kafka, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- with $agent.volumes }}{{ toYaml . | nindent 8 }}{{ end }}
{{- end }}
