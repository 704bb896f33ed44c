{{- if and .Values.ingress.enabled (not .Values.uninstall) }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: weft-ingress
  namespace: {{ .Release.Namespace }}
  labels: {{- include "weft.selector" "ingress" | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: weft-ingress
  labels: {{- include "weft.selector" "ingress" | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [configmaps, namespaces, nodes, secrets, services]
    verbs: [get, list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [ingressclasses, ingresses]
    verbs: [get, list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [ingresses/status]
    verbs: [update]
  {{- if include "weft.gatewayAPI" . }}
  {{- $kinds := list "backendtlspolicies" "gatewayclasses" "gateways" "grpcroutes" "httproutes" "tlsroutes" }}
  - apiGroups: [gateway.networking.k8s.io]
    resources: {{ append $kinds "referencegrants" | toJson }}
    verbs: [get, list, watch]
  - apiGroups: [gateway.networking.k8s.io]
    resources:
      {{- range $kinds }}
      - {{ . }}/status
      {{- end }}
    verbs: [update]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: weft-ingress
  labels: {{- include "weft.selector" "ingress" | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: weft-ingress}
subjects: [{kind: ServiceAccount, name: weft-ingress, namespace: {{ .Release.Namespace }}}]
{{- end }}
