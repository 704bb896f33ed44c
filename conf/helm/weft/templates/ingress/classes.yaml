{{- if and .Values.ingress.enabled (not .Values.uninstall) }}
apiVersion: networking.k8s.io/v1
kind: IngressClass
metadata:
  name: {{ quote .Values.ingress.className }}
  labels: {{- include "weft.selector" "ingress" | nindent 4 }}
  {{- if .Values.ingress.defaultClass }}
  annotations: {ingressclass.kubernetes.io/is-default-class: "true"}
  {{- end }}
spec:
  controller: traefik.io/ingress-controller
{{- if include "weft.gatewayAPI" . }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: GatewayClass
metadata:
  name: {{ quote .Values.ingress.className }}
  labels: {{- include "weft.selector" "ingress" | nindent 4 }}
spec:
  controllerName: traefik.io/gateway-controller
{{- end }}
{{- end }}
