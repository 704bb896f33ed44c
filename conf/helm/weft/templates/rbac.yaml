{{- if not .Values.uninstall }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: weft
  namespace: {{ .Release.Namespace }}
  labels: {{- include "weft.selector" "agent" | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: weft
  labels: {{- include "weft.selector" "agent" | nindent 4 }}
  {{- $leftovers := dict }}
  {{- with include "weft.hasCiliumLeftovers" . }}{{ $_ := set $leftovers "weft.io/cilium-leftovers" . }}{{ end }}
  {{- with include "weft.hasEgressLeftovers" . }}{{ $_ := set $leftovers "weft.io/egress-leftovers" . }}{{ end }}
  {{- with $leftovers }}
  annotations: {{ toJson . }}
  {{- end }}
rules:
  - apiGroups: [""]
    resources: [namespaces, nodes, pods]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [services]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies, servicecidrs]
    verbs: [list, watch]
  - apiGroups: [policy.networking.k8s.io]
    resources: [clusternetworkpolicies]
    verbs: [list, watch]
  - apiGroups: [cilium.io]
    resources: [ciliumegressgatewaypolicies]
    verbs: [list, watch]
  - apiGroups: [cilium.io]
    resources: [ciliumcidrgroups, ciliumclusterwidenetworkpolicies, ciliumnetworkpolicies]
    verbs: [list, watch]
  # To warn that these are not enforced.
  - apiGroups: [crd.projectcalico.org]
    resources: [globalnetworkpolicies, networkpolicies]
    verbs: [list]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: weft
  labels: {{- include "weft.selector" "agent" | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: weft}
subjects: [{kind: ServiceAccount, name: weft, namespace: {{ .Release.Namespace }}}]
---
# Nodes claim their address blocks with Leases. The policy weft-leases keeps each to its own.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: weft
  namespace: {{ .Release.Namespace }}
  labels: {{- include "weft.selector" "agent" | nindent 4 }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list, watch, create, update, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: weft
  namespace: {{ .Release.Namespace }}
  labels: {{- include "weft.selector" "agent" | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: weft}
subjects: [{kind: ServiceAccount, name: weft, namespace: {{ .Release.Namespace }}}]
{{- end }}
