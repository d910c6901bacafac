{{/* The name of the agents' or the gateways' objects. Takes (list $ "agent"). */}}
{{- define "gpupipe.name" -}}
{{- $release := (index . 0).Release.Name -}}
{{- $base := contains "gpupipe" $release | ternary $release (print $release "-gpupipe") -}}
{{ $base | trunc 43 | trimSuffix "-" }}-{{ index . 1 }}
{{- end }}

{{- define "gpupipe.selector" -}}
app.kubernetes.io/name: gpupipe
app.kubernetes.io/instance: {{ (index . 0).Release.Name | quote }}
app.kubernetes.io/component: {{ index . 1 }}
{{- end }}

{{- define "gpupipe.metadata" -}}
name: {{ include "gpupipe.name" . }}
namespace: {{ (index . 0).Release.Namespace | quote }}
labels:
  {{- include "gpupipe.selector" . | nindent 2 }}
  app.kubernetes.io/managed-by: {{ (index . 0).Release.Service }}
{{- end }}

{{- define "gpupipe.gatewayHost" -}}
{{ include "gpupipe.name" (list . "gateway") }}.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}
{{- end }}

{{/* A ClusterRole and its binding. Takes (list $ "agent" rules). */}}
{{- define "gpupipe.clusterRole" -}}
{{- $account := include "gpupipe.name" . -}}
{{- $namespace := (index . 0).Release.Namespace -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $namespace }}-{{ $account }}
  labels: {{- include "gpupipe.selector" . | nindent 4 }}
rules:
  {{- range $group, $resources := index . 2 }}
  - {apiGroups: [{{ quote $group }}], resources: [{{ $resources }}], verbs: [list, watch]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $namespace }}-{{ $account }}
  labels: {{- include "gpupipe.selector" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ printf "%s-%s" $namespace $account }}}
subjects:
  - {kind: ServiceAccount, name: {{ $account }}, namespace: {{ quote $namespace }}}
{{- end }}

{{/* The pod spec fields that agents and gateways share. */}}
{{- define "gpupipe.pod" -}}
{{- $values := (index . 0).Values -}}
serviceAccountName: {{ include "gpupipe.name" . }}
enableServiceLinks: false
{{- with $values.image.pullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- range $key, $value := pick (get $values (index . 1)) "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" }}
{{- with $value }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}

{{/* The container fields that agents and gateways share. */}}
{{- define "gpupipe.container" -}}
{{- $root := index . 0 -}}
{{- $image := $root.Values.image -}}
name: gpupipe
image: {{ printf "%s:%s" $image.repository ($image.tag | default $root.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
args: [run, --config, /etc/gpupipe/gpupipe.toml]
resources: {{ toJson (get $root.Values (index . 1)).resources }}
# The admin server answers once the queues are open and the state is recovered, which can take a while.
startupProbe: {httpGet: {path: /healthz, port: admin}, periodSeconds: 2, timeoutSeconds: 5, failureThreshold: 150}
livenessProbe: {httpGet: {path: /healthz, port: admin}, timeoutSeconds: 5, failureThreshold: 6}
readinessProbe: {httpGet: {path: /readyz, port: admin}, periodSeconds: 5, timeoutSeconds: 5}
{{- end }}

{{/* One volume with the config file and its secrets. gpupipe reloads them when they change. */}}
{{- define "gpupipe.configVolume" -}}
{{- $values := (index . 0).Values -}}
name: config
projected:
  sources:
    - configMap: {name: {{ include "gpupipe.name" . }}}
    {{- with $values.tokenSecret }}
    - secret: {name: {{ quote . }}, items: [{key: token, path: token}]}
    {{- end }}
    {{- with $values.tlsSecret }}
    - secret:
        name: {{ quote . }}
        items:
          {{- range eq (index $ 1) "agent" | ternary (list "ca.crt") (list "tls.crt" "tls.key") }}
          - {key: {{ . }}, path: {{ . }}}
          {{- end }}
    {{- end }}
{{- end }}

{{- define "gpupipe.podLabels" -}}
{{- with .Values.podLabels -}}
{{- $pairs := list -}}
{{- range $name, $key := . }}{{ $pairs = printf "%q = %q" $name $key | append $pairs }}{{ end -}}
pod_labels = { {{ join ", " $pairs }} }
{{- end }}
{{- end }}

{{- define "gpupipe.kafka" -}}
type = "kafka"
brokers = {{ toJson .Values.kafka.brokers }}
topic = {{ quote .Values.kafka.topic }}
{{ .Values.kafka.keys }}
{{- end }}
