{{- if and .Values.podMonitor.enabled (not .Values.uninstall) }}
apiVersion: {{ quote .Values.podMonitor.apiVersion }}
kind: PodMonitor
metadata:
  name: weft
  namespace: {{ .Release.Namespace }}
  labels:
    {{- merge (include "weft.selector" "agent" | fromYaml) .Values.podMonitor.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "weft.selector" "agent" | nindent 6 }}
  podMetricsEndpoints:
    - interval: {{ .Values.podMonitor.interval }}
      # The pod declares no port, so the address is made here.
      relabelings:
        - {action: keep, sourceLabels: [__meta_kubernetes_pod_container_name], regex: agent}
        - sourceLabels: [__meta_kubernetes_pod_ip]
          targetLabel: __address__
          replacement: "${1}:{{ include "weft.metricsPort" . }}"
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
{{- end }}
