{{- if and (.Values.apiRelay).enabled (not .Values.uninstall) }}
{{- $relay := .Values.apiRelay }}
{{- $namespace := dig "namespace" .Release.Namespace .Values.config }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: weft-api-relay
  namespace: {{ .Release.Namespace }}
  labels: {{- include "weft.selector" "api-relay" | nindent 4 }}
---
# Each replica lists its address and its certificate here. Agents trust whoever may write it.
apiVersion: v1
kind: ConfigMap
metadata:
  name: weft-api-relay
  namespace: {{ quote $namespace }}
  labels: {{- include "weft.selector" "api-relay" | nindent 4 }}
{{- range $role, $account := dict "weft-api-relay" "weft-api-relay" "weft-api-relay-client" "weft" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $role }}
  namespace: {{ quote $namespace }}
  labels: {{- include "weft.selector" "api-relay" | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [weft-api-relay]
    {{- if eq $account "weft" }}
    verbs: [get]
    {{- else }}
    verbs: [patch]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [list, watch]
    {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $role }}
  namespace: {{ quote $namespace }}
  labels: {{- include "weft.selector" "api-relay" | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $role }}}
subjects: [{kind: ServiceAccount, name: {{ $account }}, namespace: {{ $.Release.Namespace }}}]
{{- end }}
{{- range $binding, $role := dict "weft-api-relay" "weft" "weft-api-relay-reviews" "system:auth-delegator" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $binding }}
  labels: {{- include "weft.selector" "api-relay" | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ quote $role }}}
subjects: [{kind: ServiceAccount, name: weft-api-relay, namespace: {{ $.Release.Namespace }}}]
{{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: weft-api-relay
  namespace: {{ .Release.Namespace }}
  labels: {{- include "weft.selector" "api-relay" | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "weft.selector" "api-relay" | nindent 6 }}
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: weft-api-relay
  namespace: {{ .Release.Namespace }}
  labels: {{- include "weft.selector" "api-relay" | nindent 4 }}
spec:
  replicas: {{ $relay.replicas }}
  selector:
    matchLabels: {{- include "weft.selector" "api-relay" | nindent 6 }}
  # The ports keep replicas on different nodes, so there may be no room for one more.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  # Agents can resume at a replica only from versions that it has seen itself.
  minReadySeconds: {{ $relay.minReadySeconds }}
  template:
    metadata:
      labels: {{- include "weft.selector" "api-relay" | nindent 8 }}
      annotations:
        kubernetes.azure.com/set-kube-service-host-fqdn: "true"
    spec:
      # It needs neither the pod network nor Services.
      hostNetwork: true
      dnsPolicy: Default
      priorityClassName: system-cluster-critical
      nodeSelector: {{ toJson $relay.nodeSelector }}
      affinity:
        nodeAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              preference:
                matchExpressions: [{key: kubernetes.azure.com/mode, operator: In, values: [system]}]
      tolerations:
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoSchedule}
        - {key: node.kubernetes.io/network-unavailable, operator: Exists}
        - {key: node.cloudprovider.kubernetes.io/uninitialized, operator: Exists}
        - {key: node-role.kubernetes.io/control-plane, operator: Exists}
        - {key: CriticalAddonsOnly, operator: Exists}
        {{- range $relay.tolerations }}
        - {{ toJson . }}
        {{- end }}
      {{- include "weft.pullSecrets" . | nindent 6 }}
      serviceAccountName: weft-api-relay
      containers:
        - name: relay
          {{- include "weft.image" . | nindent 10 }}
          command:
            - weft-api-relay
            - --set=nodeName=$(NODE_NAME)
            - --set=address=$(NODE_IP)
            - --set=port={{ $relay.port }}
            - --set=metrics.address=:{{ $relay.metricsPort }}
            - {{ print "--set=namespace=" $namespace | include "weft.literal" }}
            - {{ print "--set=apiServer=" .Values.apiServer | include "weft.literal" }}
            - --set=log.format={{ dig "log" "format" "text" .Values.config }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: NODE_IP
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
            {{- with .Values.proxy.https }}
            - name: HTTPS_PROXY
              value: {{ include "weft.literal" . }}
            - name: NO_PROXY
              value: {{ join "," $.Values.proxy.noProxy | include "weft.literal" }}
            {{- end }}
          ports:
            - {name: agents, containerPort: {{ $relay.port }}}
            - {name: metrics, containerPort: {{ $relay.metricsPort }}}
          livenessProbe:
            httpGet: {port: metrics, path: /livez}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {port: metrics, path: /readyz}
            periodSeconds: 2
            timeoutSeconds: 5
          resources: {{ toJson $relay.resources }}
          {{- include "weft.unprivileged" . | nindent 10 }}
{{- end }}
