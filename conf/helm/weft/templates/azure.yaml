{{- if and .Values.azure.enabled (not .Values.uninstall) }}
{{- $azure := .Values.azure }}
{{- if ne (dig "ipam" "overlay" .Values.config) "vnet" }}
{{- fail "azure.enabled needs config.ipam=vnet" }}
{{- end }}
{{- if and (ne $azure.identity "managed") (not (and $azure.tenantID $azure.clientID)) }}
{{- fail "azure.tenantID and azure.clientID are needed unless azure.identity is managed" }}
{{- end }}
{{- $own := dict "cloud" $azure.cloud "tenantID" $azure.tenantID "clientID" $azure.clientID }}
{{- if eq $azure.identity "workload" }}
{{- $_ := set $own "federatedTokenFile" "/run/azure/token" }}
{{- else if eq $azure.identity "secret" }}
{{- $_ := set $own "clientSecretFile" "/run/azure/clientSecret" }}
{{- end }}
{{- $config := dict "azure" $own "podCIDRs" .Values.podCIDRs "apiServer" .Values.apiServer }}
{{- $_ := set $config "spareAddresses" $azure.spareAddresses }}
{{- $_ := set $config "batchSize" $azure.batchSize }}
{{- $_ := set $config "metrics" (dict "address" (printf ":%d" (int $azure.metricsPort))) }}
{{- with dig "vnet" "podNetworks" list .Values.config }}
{{- $_ := set $config "vnet" (dict "podNetworks" .) }}
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: weft-azure
  namespace: {{ .Release.Namespace }}
  labels: {{- include "weft.selector" "azure" | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: weft-azure
  labels: {{- include "weft.selector" "azure" | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch, patch]
  - apiGroups: [""]
    resources: [pods]
    # A pod whose address Azure has taken for good is deleted, so that it is recreated.
    verbs: [list, watch, delete]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: weft-azure
  namespace: {{ .Release.Namespace }}
  labels: {{- include "weft.selector" "azure" | nindent 4 }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    # Agents agree to give addresses back in their Leases.
    verbs: [create, list, watch]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [weft-azure]
    verbs: [get, update]
{{- range list "ClusterRole" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ . }}Binding
metadata:
  name: weft-azure
  {{- if eq . "Role" }}
  namespace: {{ $.Release.Namespace }}
  {{- end }}
  labels: {{- include "weft.selector" "azure" | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ . }}, name: weft-azure}
subjects: [{kind: ServiceAccount, name: weft-azure, namespace: {{ $.Release.Namespace }}}]
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: weft-azure
  namespace: {{ .Release.Namespace }}
  labels: {{- include "weft.selector" "azure" | nindent 4 }}
spec:
  replicas: {{ $azure.replicas }}
  selector:
    matchLabels: {{- include "weft.selector" "azure" | nindent 6 }}
  # The port keeps replicas on different nodes, so there may be no room for one more.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    metadata:
      labels: {{- include "weft.selector" "azure" | nindent 8 }}
      annotations:
        weft.io/config: {{ mergeOverwrite $config $azure.config | toJson | quote }}
        kubernetes.azure.com/set-kube-service-host-fqdn: "true"
    spec:
      # No node is Ready until this has run. It still leaves a node that has stopped answering.
      hostNetwork: true
      dnsPolicy: Default
      priorityClassName: system-cluster-critical
      nodeSelector: {{ toJson $azure.nodeSelector }}
      tolerations:
        - {key: node.kubernetes.io/not-ready, operator: Exists}
        - {key: node.kubernetes.io/network-unavailable, operator: Exists}
        - {key: node.cloudprovider.kubernetes.io/uninitialized, operator: Exists}
        - {key: node-role.kubernetes.io/control-plane, operator: Exists}
        - {key: CriticalAddonsOnly, operator: Exists}
      {{- include "weft.pullSecrets" . | nindent 6 }}
      serviceAccountName: weft-azure
      containers:
        - name: controller
          {{- include "weft.image" . | nindent 10 }}
          command: [weft-azure, --config=/etc/weft/config.json]
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            {{- with .Values.proxy.https }}
            - name: HTTPS_PROXY
              value: {{ include "weft.literal" . }}
            - name: NO_PROXY
              value: {{ join "," $.Values.proxy.noProxy | include "weft.literal" }}
            {{- end }}
          ports: [{name: metrics, containerPort: {{ $azure.metricsPort }}}]
          livenessProbe:
            httpGet: {port: metrics, path: /livez}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {port: metrics, path: /readyz}
            timeoutSeconds: 5
          resources: {{ toJson $azure.resources }}
          {{- include "weft.unprivileged" . | nindent 10 }}
          volumeMounts:
            - {name: config, mountPath: /etc/weft, readOnly: true}
            {{- if ne $azure.identity "managed" }}
            - {name: identity, mountPath: /run/azure, readOnly: true}
            {{- end }}
      volumes:
        - name: config
          downwardAPI:
            items:
              - path: config.json
                fieldRef: {fieldPath: "metadata.annotations['weft.io/config']"}
        {{- if eq $azure.identity "workload" }}
        # Declared here, since the webhook that would inject it needs the pod network.
        - name: identity
          projected:
            sources:
              - serviceAccountToken: {path: token, audience: {{ quote $azure.audience }}}
        {{- else if eq $azure.identity "secret" }}
        - name: identity
          secret: {secretName: {{ required "azure.identity=secret needs azure.secretName" $azure.secretName | quote }}}
        {{- end }}
{{- end }}
