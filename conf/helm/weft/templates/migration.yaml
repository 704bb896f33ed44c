{{- $migrating := dig "migration" "enabled" false .Values.config }}
{{- if not .Values.uninstall }}
{{- /* Either change would start or stop agents on nodes that nobody has drained. */}}
{{- with lookup "apps/v1" "DaemonSet" .Release.Namespace "weft" }}
{{- if ne $migrating (hasKey (dig "spec" "template" "spec" "nodeSelector" dict .) "weft.io/network") }}
{{- range (lookup "v1" "Node" "" "").items }}
{{- $labels := dig "metadata" "labels" dict . }}
{{- if and (ne (get $labels "weft.io/network") "weft") (ne (get $labels "kubernetes.io/os") "windows") }}
{{- fail (printf "config.migration.enabled cannot change while the Node %s lacks the label weft.io/network=weft. See docs/guides/migrate.md" .metadata.name) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- if $migrating }}
{{- if not (dig "tunnel" "port" 0 .Values.config) }}
{{- fail "config.migration.enabled needs config.tunnel.port, set to a port that the old plugin does not use, such as 8473" }}
{{- end }}
# The other nodes change their routes as soon as the label changes, which would cut off its pods.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: weft-migration
  labels: {{- include "weft.selector" "agent" | nindent 4 }}
spec:
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes], operations: [UPDATE]}
  matchConditions:
    - name: switching
      expression: |-
        (object.metadata.?labels[?'weft.io/network'].orValue('') == 'weft') !=
        (oldObject.metadata.?labels[?'weft.io/network'].orValue('') == 'weft')
  variables:
    - name: network
      expression: string(object.metadata.?labels[?'weft.io/network'].orValue(''))
  validations:
    - message: drain the node before it changes networks
      expression: object.spec.?unschedulable.orValue(false) == true
    - message: set the Node's podCIDRs to the old plugin's blocks for it first
      expression: variables.network != 'weft' || has(object.spec.podCIDRs)
    - message: to switch back, set weft.io/network=previous, which also removes Weft from the node
      expression: variables.network in ['weft', 'previous']
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: weft-migration
  labels: {{- include "weft.selector" "agent" | nindent 4 }}
spec: {policyName: weft-migration, validationActions: [Deny]}
{{- end }}
{{- end }}
