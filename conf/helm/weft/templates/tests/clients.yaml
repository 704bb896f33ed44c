{{- if not .Values.uninstall }}
{{- /* The allowed client runs first, to show that silence towards the denied one is policy. */}}
{{- range $index, $role := list "allowed" "denied" }}
---
apiVersion: v1
kind: Pod
metadata:
  name: weft-test-{{ $role }}
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "weft.selector" (print "test-" $role) | nindent 4 }}
  annotations: {{- include "weft.testHook" (add 3 $index) | nindent 4 }}
spec:
  {{- include "weft.pullSecrets" $ | nindent 2 }}
  automountServiceAccountToken: false
  restartPolicy: Never
  nodeSelector: {{ toJson $.Values.agent.nodeSelector }}
  tolerations: {{ toJson $.Values.test.tolerations }}
  containers:
    - name: client
      {{- include "weft.image" $ | nindent 6 }}
      {{- include "weft.unprivileged" $ | nindent 6 }}
      command: [weft, probe, connect, weft-test-pods, weft-test]
      {{- if eq $role "denied" }}
      args: [--denied, --wait=10]
      {{- else if $.Values.test.acrossNodes }}
      args: [--beyond-node=$(NODE_NAME)]
      {{- end }}
      env: [{name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}]
{{- end }}
{{- end }}
