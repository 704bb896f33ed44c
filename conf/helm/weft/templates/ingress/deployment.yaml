{{- if and .Values.ingress.enabled (not .Values.uninstall) }}
{{- $service := printf "%s/weft-ingress" .Release.Namespace }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: weft-ingress
  namespace: {{ .Release.Namespace }}
  labels: {{- include "weft.selector" "ingress" | nindent 4 }}
spec:
  replicas: {{ .Values.ingress.replicas }}
  selector:
    matchLabels: {{- include "weft.selector" "ingress" | nindent 6 }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels: {{- include "weft.selector" "ingress" | nindent 8 }}
    spec:
      {{- include "weft.pullSecrets" . | nindent 6 }}
      serviceAccountName: weft-ingress
      nodeSelector: {{ toJson .Values.ingress.nodeSelector }}
      tolerations: {{ toJson .Values.ingress.tolerations }}
      terminationGracePeriodSeconds: 60
      # A Gateway's listeners must name the very ports that Traefik has bound.
      securityContext:
        sysctls: [{name: net.ipv4.ip_unprivileged_port_start, value: "0"}]
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "weft.selector" "ingress" | nindent 14 }}
      containers:
        - name: traefik
          {{- include "weft.ingressImage" . | nindent 10 }}
          {{- include "weft.unprivileged" . | nindent 10 }}
          args:
            - --global.checkNewVersion=false
            - --entryPoints.web.address=:80
            - --entryPoints.web.asDefault=true
            - --entryPoints.websecure.address=:443
            - --entryPoints.websecure.asDefault=true
            - --entryPoints.websecure.http.tls=true
            {{- /* Azure's load balancer takes two probes, 5 s apart, to stop sending. */}}
            - --entryPoints.web.transport.lifeCycle.requestAcceptGraceTimeout=15s
            - --entryPoints.websecure.transport.lifeCycle.requestAcceptGraceTimeout=15s
            - --entryPoints.traefik.address=:8080
            - --entryPoints.metrics.address=:9100
            - --metrics.prometheus.entryPoint=metrics
            - --ping=true
            - --providers.kubernetesIngress.ingressClass={{ .Values.ingress.className }}
            - --providers.kubernetesIngress.ingressEndpoint.publishedService={{ $service }}
            {{- with .Values.ingress.nginxClassName }}
            - --providers.kubernetesIngressNGINX.ingressClass={{ . }}
            - --providers.kubernetesIngressNGINX.ingressClassByName=true
            {{- end }}
            {{- if include "weft.gatewayAPI" . }}
            - --providers.kubernetesGateway.statusAddress.service.name=weft-ingress
            - --providers.kubernetesGateway.statusAddress.service.namespace={{ .Release.Namespace }}
            - --providers.kubernetesGateway.labelSelector=app.kubernetes.io/name=weft
            {{- end }}
            {{- range .Values.ingress.extraArgs }}
            - {{ include "weft.literal" . }}
            {{- end }}
          ports:
            - {name: http, containerPort: 80}
            - {name: https, containerPort: 443}
            - {name: metrics, containerPort: 9100}
          readinessProbe: {httpGet: {path: /ping, port: 8080}, periodSeconds: 2, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /ping, port: 8080}, timeoutSeconds: 5, failureThreshold: 6}
          resources: {{ toJson .Values.ingress.resources }}
---
apiVersion: v1
kind: Service
metadata:
  name: weft-ingress
  namespace: {{ .Release.Namespace }}
  labels: {{- include "weft.selector" "ingress" | nindent 4 }}
  {{- with .Values.ingress.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ .Values.ingress.service.type }}
  externalTrafficPolicy: {{ .Values.ingress.service.externalTrafficPolicy }}
  ipFamilyPolicy: {{ include "weft.ipFamilyPolicy" . }}
  {{- with .Values.ingress.service.loadBalancerSourceRanges }}
  loadBalancerSourceRanges: {{ toJson . }}
  {{- end }}
  selector: {{- include "weft.selector" "ingress" | nindent 4 }}
  ports:
    - {name: http, port: 80, targetPort: http}
    - {name: https, port: 443, targetPort: https}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: weft-ingress
  namespace: {{ .Release.Namespace }}
  labels: {{- include "weft.selector" "ingress" | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "weft.selector" "ingress" | nindent 6 }}
{{- end }}
