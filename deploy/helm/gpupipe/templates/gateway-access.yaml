{{- $id := list . "gateway" }}
{{- $gateway := .Values.gateway }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "gpupipe.metadata" $id | nindent 2 }}
automountServiceAccountToken: {{ $gateway.queueMetrics }}
{{- if $gateway.queueMetrics }}
---
{{ include "gpupipe.clusterRole" (list . "gateway" (dict "" "pods, nodes" "batch" "jobs")) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "gpupipe.metadata" $id | nindent 2 }}
rules:
  # Kubernetes cannot limit `create` to one resource name, so this rule covers all leases.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ include "gpupipe.name" (list . "queue") }}]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "gpupipe.metadata" $id | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ include "gpupipe.name" $id }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "gpupipe.name" $id }}, namespace: {{ quote .Release.Namespace }}}
{{- end }}
{{- if $gateway.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "gpupipe.metadata" $id | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "gpupipe.selector" $id | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: admin}]
    - ports: [{port: otlp}]
      from:
        - podSelector:
            matchLabels: {{- include "gpupipe.selector" (list . "agent") | nindent 14 }}
        {{- with $gateway.networkPolicy.from }}{{ toYaml . | nindent 8 }}{{ end }}
{{- end }}
