# Every API server permission that the kubelet receiver can use. Bind this role to the agent's
# service account. Each rule is optional: docs/owners.md says what is lost without it.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpupipe-agent
rules:
  - apiGroups: [""]
    resources: [pods, nodes]
    verbs: [list, watch]
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list, watch]
