{{- if or .Values.uninstall (dig "migration" "enabled" false .Values.config) }}
{{- $mounts := list (dict "name" "opt" "mountPath" "/host/opt") (dict "name" "run" "mountPath" "/host/run") (dict "name" "cni" "mountPath" "/host/etc/cni") }}
{{- $mounts = append $mounts (dict "name" "sys-fs" "mountPath" "/host/sys/fs" "mountPropagation" "Bidirectional") }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: weft-uninstall
  namespace: {{ .Release.Namespace }}
  labels: {{- include "weft.selector" "uninstall" | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "weft.selector" "uninstall" | nindent 6 }}
  template:
    metadata:
      labels: {{- include "weft.selector" "uninstall" | nindent 8 }}
    spec:
      {{- include "weft.nodePod" (dict "Values" .Values "network" "previous") | nindent 6 }}
      automountServiceAccountToken: false
      # The work is done in an init container, so that Ready means that the node is clean.
      initContainers:
        - name: uninstall
          {{- include "weft.image" . | nindent 10 }}
          command: [weft, uninstall, --root=/host, --disconnect-pods, --wait=120]
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          volumeMounts: {{ toJson $mounts }}
      containers:
        - name: done
          {{- include "weft.image" . | nindent 10 }}
          command: [weft, idle]
          {{- include "weft.unprivileged" . | nindent 10 }}
      volumes:
        - {name: opt, hostPath: {path: /opt}}
        - {name: run, hostPath: {path: /run}}
        - {name: cni, hostPath: {path: /etc/cni}}
        - {name: sys-fs, hostPath: {path: /sys/fs}}
{{- end }}
