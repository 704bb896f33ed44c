# A DaemonSet deletes an old pod as soon as it is unready, even if the new one has never worked.
# A restart of the kubelet or of the node is enough for that. An old pod is Ready while either agent
# on its node is, so a good rollout never needs to delete an unready one.
#
# Once it is deleted, an API server stops following Leases for policies. So Helm keeps it while Weft
# may come back, and deletes it only after `uninstall=true`.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: weft-rollout
  {{- if not .Values.uninstall }}
  annotations: {helm.sh/resource-policy: keep}
  {{- end }}
  labels: {{- include "weft.selector" "agent" | nindent 4 }}
spec:
  failurePolicy: Ignore
  # A policy has no clock, so it reads a Lease that is renewed every two seconds.
  paramKind: {apiVersion: coordination.k8s.io/v1, kind: Lease}
  matchConstraints:
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ quote .Release.Namespace }}}
    objectSelector:
      matchLabels: {{- include "weft.selector" "agent" | nindent 8 }}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [DELETE]}
  matchConditions:
    # An account that the controllers share is not bound, since it also collects garbage.
    - name: controller
      expression: request.userInfo.username == 'system:serviceaccount:kube-system:daemon-set-controller'
    - name: running
      expression: has(oldObject.status.startTime) && oldObject.status.phase in ['Pending', 'Running']
    - name: not-crashing
      expression: |-
        !oldObject.status.?containerStatuses.orValue([]).exists(container,
          container.name == 'agent' && container.?state.?waiting.?reason.orValue('') == 'CrashLoopBackOff')
  variables:
    - name: readiness
      expression: oldObject.status.conditions.filter(condition, condition.type == 'Ready')[0]
    - name: changed
      expression: timestamp(variables.readiness.lastTransitionTime)
    - name: age
      expression: timestamp(params.spec.renewTime) - variables.changed
  validations:
    # A refusal pauses the whole rollout, so a dead node may cause one only for a while. The lower
    # bounds are for a clock that has stopped.
    - message: this agent has worked, and is kept for ten minutes in case it is ready again
      reason: Forbidden
      expression: |-
        variables.readiness.status == 'True' ||
        variables.age > duration('10m') || variables.age < duration('-1m') ||
        variables.changed <= timestamp(oldObject.status.startTime) + duration('2s')
    # The controller may be acting on what it saw a moment ago.
    - message: this agent has only just become ready
      reason: Forbidden
      expression: |-
        variables.readiness.status != 'True' ||
        variables.age > duration('3s') || variables.age < duration('-4s')
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: weft-rollout
  {{- if not .Values.uninstall }}
  annotations: {helm.sh/resource-policy: keep}
  {{- end }}
  labels: {{- include "weft.selector" "agent" | nindent 4 }}
spec:
  policyName: weft-rollout
  validationActions: [Deny]
  paramRef: {namespace: kube-system, name: kube-controller-manager, parameterNotFoundAction: Allow}
{{- if not .Values.uninstall }}
---
# `weftd --check` refuses these changes too, but a node that joined meanwhile would have no agent to
# compare with. A policy cannot parse JSON or YAML, so it searches the text.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: weft-settings
  labels: {{- include "weft.selector" "agent" | nindent 4 }}
spec:
  failurePolicy: Ignore
  matchConstraints:
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ quote .Release.Namespace }}}
    objectSelector:
      matchLabels: {{- include "weft.selector" "agent" | nindent 8 }}
    resourceRules:
      - {apiGroups: [apps], apiVersions: [v1], resources: [daemonsets], operations: [UPDATE]}
  # An install that does not work may be mended, since it has no network to split.
  matchConditions:
    - name: serving
      expression: oldObject.?status.?numberReady.orValue(0) > 0
  variables:
    - name: texts
      expression: |-
        [oldObject, object].map(set, set.spec.template.metadata.annotations['weft.io/config']
          .replace(' ', '').replace('"', '').replace("'", '').replace('\r', ''))
    - name: ports
      expression: |-
        variables.texts.map(text, text.find('tunnel([.]|:[{][^}]*|:\n)port:[0-9]+').find('[0-9]+$'))
          .map(port, port == '' ? '8472' : port)
    - name: stages
      expression: |-
        variables.texts.map(text, !text.matches('(?m)^[^#\\n]*encryption:wireguard') ? 'off' :
          text.matches('(?mi)^[^#\\n]*transition:(true|yes|on)') ? 'transition' : 'required')
  validations:
    - message: encryption cannot change in one rollout. Go by way of wireguard.transition, as docs/guides/encryption.md says
      expression: "!('off' in variables.stages && 'required' in variables.stages)"
    - message: tunnel.port cannot change in a rollout. See "Settings that every node must share" in docs/guides/upgrade.md
      expression: variables.ports[0] == variables.ports[1]
    - message: ipam cannot change in a rollout. See "Settings that every node must share" in docs/guides/upgrade.md
      expression: variables.texts[0].contains('ipam:vnet') == variables.texts[1].contains('ipam:vnet')
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: weft-settings
  labels: {{- include "weft.selector" "agent" | nindent 4 }}
spec: {policyName: weft-settings, validationActions: [Deny]}
{{- end }}
