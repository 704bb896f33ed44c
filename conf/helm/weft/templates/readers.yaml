{{- if and .Values.readers.enabled (not .Values.uninstall) }}
{{- $namespace := .Values.readers.namespace }}
{{- if eq $namespace .Release.Namespace }}
{{- fail "readers.namespace must not be the agent's: readers may exec into every pod in it" }}
{{- end }}
# To exec into the agent is to be root on its node. Readers get a pod with no power instead, which
# sees only the agent's read-only socket.
apiVersion: v1
kind: Namespace
metadata:
  name: {{ quote $namespace }}
  labels:
    {{- include "weft.selector" "reader" | nindent 4 }}
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: weft-reader
  namespace: {{ quote $namespace }}
  labels: {{- include "weft.selector" "reader" | nindent 4 }}
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: weft-reader
  namespace: {{ quote $namespace }}
  labels: {{- include "weft.selector" "reader" | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "weft.selector" "reader" | nindent 6 }}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 25%}
  template:
    metadata:
      labels: {{- include "weft.selector" "reader" | nindent 8 }}
    spec:
      {{- include "weft.pullSecrets" . | nindent 6 }}
      automountServiceAccountToken: false
      nodeSelector: {{ toJson .Values.agent.nodeSelector }}
      tolerations: {{ toJson .Values.agent.tolerations }}
      {{- with .Values.agent.affinity }}
      affinity: {{ toJson . }}
      {{- end }}
      containers:
        - name: reader
          {{- include "weft.image" . | nindent 10 }}
          {{- include "weft.unprivileged" . | nindent 10 }}
          command: [weft, idle, --while-exists=/run/weft]
          resources:
            requests: {cpu: 1m, memory: 8Mi}
            limits: {memory: 64Mi}
          volumeMounts: [{name: socket, mountPath: /run/weft, readOnly: true}]
      volumes: [{name: socket, hostPath: {path: /run/weft/reader, type: DirectoryOrCreate}}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: weft-reader
  namespace: {{ quote $namespace }}
  labels: {{- include "weft.selector" "reader" | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [pods/exec], verbs: [get, create]}
{{- with .Values.readers.subjects }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: weft-reader
  namespace: {{ quote $namespace }}
  labels: {{- include "weft.selector" "reader" | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: weft-reader}
subjects: {{ toJson . }}
{{- end }}
{{- end }}
