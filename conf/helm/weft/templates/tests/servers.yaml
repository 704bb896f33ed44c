{{- if not .Values.uninstall }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: weft-test
  namespace: {{ .Release.Namespace }}
  annotations: {{- include "weft.testHook" 1 | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "weft.selector" "test-server" | nindent 6 }}
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "weft.selector" "test-allowed" | nindent 14 }}
{{- range $name, $headless := dict "weft-test" false "weft-test-pods" true }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace }}
  annotations: {{- include "weft.testHook" 1 | nindent 4 }}
spec:
  {{- if $headless }}
  clusterIP: None
  {{- end }}
  ipFamilyPolicy: {{ include "weft.ipFamilyPolicy" $ }}
  selector: {{- include "weft.selector" "test-server" | nindent 4 }}
  ports: [{port: 8080}]
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: weft-test-server
  namespace: {{ .Release.Namespace }}
  annotations: {{- include "weft.testHook" 2 | nindent 4 }}
spec:
  replicas: {{ ternary 2 1 .Values.test.acrossNodes }}
  selector:
    matchLabels: {{- include "weft.selector" "test-server" | nindent 6 }}
  template:
    metadata:
      labels: {{- include "weft.selector" "test-server" | nindent 8 }}
    spec:
      {{- include "weft.pullSecrets" . | nindent 6 }}
      automountServiceAccountToken: false
      nodeSelector: {{ toJson .Values.agent.nodeSelector }}
      tolerations: {{ toJson .Values.test.tolerations }}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {{- include "weft.selector" "test-server" | nindent 18 }}
      containers:
        - name: server
          {{- include "weft.image" . | nindent 10 }}
          {{- include "weft.unprivileged" . | nindent 10 }}
          command: [weft, probe, serve, --node=$(NODE_NAME)]
          env: [{name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}]
          readinessProbe: {tcpSocket: {port: 8080}, periodSeconds: 1}
{{- end }}
