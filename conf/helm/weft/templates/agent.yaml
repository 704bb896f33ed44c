{{- if not .Values.uninstall }}
{{- $ipv6 := ne (regexFind ":" (join "," .Values.podCIDRs)) "" }}
{{- $families := ternary 2 1 (eq (include "weft.ipFamilyPolicy" .) "PreferDualStack") }}
{{- if and (ne (dig "ipam" "overlay" .Values.config) "vnet") (gt (len .Values.podCIDRs) $families) }}
{{- fail "podCIDRs takes at most one prefix of each family" }}
{{- end }}
{{- if and $ipv6 (eq (dig "ipam" "overlay" .Values.config) "vnet") }}
{{- fail "config.ipam=vnet takes no IPv6 prefix in podCIDRs: Azure gives a NIC only one IPv6 address, which is the node's" }}
{{- end }}
{{- include "weft.refuseChanges" . }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: weft
  namespace: {{ .Release.Namespace }}
  labels: {{- include "weft.selector" "agent" | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "weft.selector" "agent" | nindent 6 }}
  # The old agent serves until the new one has passed its check: see `weft supervise`. For
  # the same reason the pod declares no ports, since the scheduler would not put two on a node.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: {{ toJson .Values.agent.maxSurge }}, maxUnavailable: 0}
  minReadySeconds: {{ .Values.agent.minReadySeconds }}
  template:
    metadata:
      labels:
        {{- merge (include "weft.selector" "agent" | fromYaml) .Values.agent.podLabels | toYaml | nindent 8 }}
      # The settings travel in the pod, so an old agent never restarts on its successor's.
      annotations:
        {{- $own := dict "weft.io/config" (include "weft.config" .) }}
        {{- $_ := set $own "kubernetes.azure.com/set-kube-service-host-fqdn" "true" }}
        {{- $_ := set $own "kubectl.kubernetes.io/default-container" "agent" }}
        {{- merge $own .Values.agent.podAnnotations | toYaml | nindent 8 }}
    spec:
      {{- include "weft.nodePod" (dict "Values" .Values "network" "weft") | nindent 6 }}
      serviceAccountName: weft
      terminationGracePeriodSeconds: 20
      initContainers:
        - name: prepare-node
          {{- include "weft.image" . | nindent 10 }}
          command:
            - weft
            - prepare-node
            - --root=/host
            - --keep-plugin
            {{- if $ipv6 }}
            - --ipv6
            {{- end }}
            {{- if not .Values.agent.installCLI }}
            - --no-cli
            {{- end }}
          resources:
            requests: {cpu: 10m, memory: 32Mi}
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: opt, mountPath: /host/opt}
            - {name: run, mountPath: /host/run/weft}
            - {name: sys-fs, mountPath: /host/sys/fs, mountPropagation: Bidirectional}
      containers:
        - name: agent
          {{- include "weft.image" . | nindent 10 }}
          command:
            - weft
            - supervise
            - --pod=$(POD_NAMESPACE)/$(POD_NAME)
            - --pod-dir=/var/lib/weft-pod
            - --
            - weftd
          args: [--config=/etc/weft/config.json]
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            {{- with .Values.proxy.https }}
            - name: HTTPS_PROXY
              value: {{ include "weft.literal" . }}
            - name: NO_PROXY
              value: {{ concat (list "169.254.169.254" "168.63.129.16") $.Values.proxy.noProxy | join "," | include "weft.literal" }}
            {{- end }}
          # During an upgrade, two pods probe the port of whichever agent runs. So the new pod's
          # other probes begin only once that agent is its own.
          startupProbe:
            exec: {command: [weft, probe, started, /var/lib/weft-pod]}
            timeoutSeconds: 5
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            {{- include "weft.probe" (list . "/livez") | nindent 12 }}
            periodSeconds: 10
            failureThreshold: 6
          # The threshold outlasts a change of agents.
          readinessProbe:
            {{- include "weft.probe" (list . "/readyz") | nindent 12 }}
            periodSeconds: 2
            failureThreshold: 15
          resources: {{ toJson .Values.agent.resources }}
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [BPF, NET_ADMIN, NET_RAW, PERFMON]
            seccompProfile: {type: RuntimeDefault}
            # The runtime's profile forbids writing below /sys/fs/bpf.
            appArmorProfile: {type: Unconfined}
            seLinuxOptions: {type: spc_t}
          volumeMounts:
            - {name: config, mountPath: /etc/weft, readOnly: true}
            - {name: run, mountPath: /run/weft}
            - {name: pod, mountPath: /var/lib/weft-pod}
            - {name: cni-config, mountPath: /etc/cni/net.d}
            - {name: bpffs, mountPath: /sys/fs/bpf}
            - {name: cgroup, mountPath: /sys/fs/cgroup, readOnly: true}
            {{- if (.Values.apiRelay).enabled }}
            - {name: api-relay, mountPath: /run/api-relay, readOnly: true}
            {{- end }}
            {{- if .Values.agent.mountLogs }}
            - {name: logs, mountPath: /var/log/weft}
            {{- end }}
        # Keeps load balancers' probes answered while the agent's container is down.
        - name: health
          {{- include "weft.image" . | nindent 10 }}
          command: [weft, serve-health, --linger=15]
          {{- with .Values.proxy.https }}
          env:
            - name: HTTPS_PROXY
              value: {{ include "weft.literal" . }}
            - name: NO_PROXY
              value: {{ join "," $.Values.proxy.noProxy | include "weft.literal" }}
          {{- end }}
          resources:
            requests: {cpu: 1m, memory: 8Mi}
            limits: {memory: 64Mi}
          # Only processes of one user can share a port.
          {{- include "weft.plainRoot" . | nindent 10 }}
          volumeMounts:
            - {name: run, mountPath: /run/weft, readOnly: true}
        # The node runs what is in this folder as root, so no container that listens may write it.
        - name: plugin
          {{- include "weft.image" . | nindent 10 }}
          command: [weft, keep-plugin, /var/lib/weft-pod, /host/opt/cni/bin]
          resources:
            requests: {cpu: 1m, memory: 8Mi}
            limits: {memory: 64Mi}
          {{- include "weft.plainRoot" . | nindent 10 }}
          volumeMounts:
            - {name: pod, mountPath: /var/lib/weft-pod, readOnly: true}
            - {name: cni-bin, mountPath: /host/opt/cni/bin}
      volumes:
        - name: config
          downwardAPI:
            items:
              - path: config.json
                fieldRef: {fieldPath: "metadata.annotations['weft.io/config']"}
        - {name: run, hostPath: {path: /run/weft, type: DirectoryOrCreate}}
        - {name: pod, emptyDir: {}}
        - {name: cni-bin, hostPath: {path: /opt/cni/bin, type: DirectoryOrCreate}}
        - {name: cni-config, hostPath: {path: /etc/cni/net.d, type: DirectoryOrCreate}}
        - {name: opt, hostPath: {path: /opt, type: DirectoryOrCreate}}
        - {name: sys-fs, hostPath: {path: /sys/fs, type: Directory}}
        - {name: bpffs, hostPath: {path: /sys/fs/bpf, type: Directory}}
        - {name: cgroup, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        {{- if (.Values.apiRelay).enabled }}
        - name: api-relay
          projected:
            sources: [{serviceAccountToken: {path: token, audience: weft-api-relay}}]
        {{- end }}
        {{- if .Values.agent.mountLogs }}
        - {name: logs, hostPath: {path: /var/log/weft, type: DirectoryOrCreate}}
        {{- end }}
{{- end }}
