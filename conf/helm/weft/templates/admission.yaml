{{- if not .Values.uninstall }}
{{- $agent := printf "request.userInfo.username == 'system:serviceaccount:%s:weft'" .Release.Namespace }}
{{- $node := "request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([''])[0]" }}
{{- $overlay := ne (dig "ipam" "overlay" .Values.config) "vnet" }}
# Every agent has the same role. These policies narrow it by the node that its token names.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: weft-leases
  labels: {{- include "weft.selector" "agent" | nindent 4 }}
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: [coordination.k8s.io]
        apiVersions: ["*"]
        resources: [leases]
        operations: [CREATE, UPDATE, DELETE]
  matchConditions:
    - {name: agent, expression: {{ quote $agent }}}
  variables:
    # The first three repeat the agent's settings. Overlays of kustomize patch them by position.
    - name: podCIDRs
      expression: {{ ternary .Values.podCIDRs list $overlay | toJson | squote }}
    - name: blockSizeIPv4
      expression: {{ dig "blockSize" "ipv4" 24 .Values.config | quote }}
    - name: blockSizeIPv6
      expression: {{ dig "blockSize" "ipv6" 120 .Values.config | quote }}
    - name: node
      expression: {{ quote $node }}
    - name: vnetLease
      expression: "'weft-vnet-' + variables.node"
    - name: keyLease
      expression: "'weft-key-' + variables.node"
    - name: range
      expression: cidr(object.metadata.annotations['weft.io/range'])
    - name: blockSize
      expression: |-
        [variables.range.prefixLength(),
         variables.range.ip().family() == 4 ? variables.blockSizeIPv4 : variables.blockSizeIPv6].max()
  validations:
    - message: the agent's token names no node, so it must be replaced by one that is bound to its pod
      reason: Forbidden
      expression: variables.node != ''
    - message: an agent may write only its own node's claims on addresses, and its own key
      reason: Forbidden
      expression: |-
        [object, oldObject].all(lease, lease == null ||
          (lease.metadata.name.matches('^weft-v[46]-(0|[1-9][0-9]*)$') ||
            lease.metadata.name in [variables.vnetLease, variables.keyLease]) &&
          lease.spec.?holderIdentity.orValue('') == variables.node)
    # Otherwise a claim could outlive its Node, or be hidden from the agents that it keeps waiting.
    - message: a claim needs its Node as its only owner, the label weft.io/block, no label of an API server, and no finalizer
      reason: Forbidden
      expression: |-
        object == null ||
        object.metadata.?ownerReferences.orValue([]).map(o, [o.apiVersion, o.kind, o.name]) ==
          [['v1', 'Node', variables.node]] &&
        object.metadata.?labels[?'weft.io/block'].hasValue() &&
        !object.metadata.labels.exists(key, key.startsWith('apiserver.kubernetes.io/')) &&
        !has(object.metadata.finalizers)
    # Otherwise a claim could name any addresses at all, and would stop other nodes from claiming.
    - message: a claim must have format 1, and the podCIDRs and blockSize that this policy lists
      reason: Forbidden
      expression: |-
        object == null || object.metadata.name in [variables.vnetLease, variables.keyLease] ||
        ['version', 'range', 'block-size'].all(key, object.metadata.?annotations[?('weft.io/' + key)].hasValue()) &&
        object.metadata.annotations['weft.io/version'] == '1' &&
        variables.podCIDRs.exists(text, cidr(text).masked() == variables.range) &&
        object.metadata.annotations['weft.io/block-size'] == string(variables.blockSize)
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: weft-events
  labels: {{- include "weft.selector" "agent" | nindent 4 }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: ["*"], resources: [events], operations: [CREATE, UPDATE]}
  matchConditions:
    - {name: agent, expression: {{ quote $agent }}}
  variables:
    - name: node
      expression: {{ quote $node }}
  validations:
    - message: an agent may write only Events whose source is weftd on its own node
      reason: Forbidden
      expression: |-
        [object, oldObject].all(event, event == null ||
          event.?source.?component.orValue('') == 'weftd' &&
          event.?source.?host == optional.of(variables.node))
---
# A Node's podCIDRs outrank any claim, and Kubernetes lets a kubelet set them while they are empty.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: weft-pod-cidrs
  labels: {{- include "weft.selector" "agent" | nindent 4 }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: ["*"], resources: [nodes], operations: [CREATE, UPDATE]}
  matchConditions:
    - {name: kubelet, expression: "request.userInfo.username.startsWith('system:node:')"}
  validations:
    - message: a node may not choose its own podCIDRs
      reason: Forbidden
      expression: |-
        !has(object.spec.podCIDRs) || oldObject != null && has(oldObject.spec.podCIDRs)
{{- range list "weft-leases" "weft-events" "weft-pod-cidrs" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ . }}
  labels: {{- include "weft.selector" "agent" | nindent 4 }}
spec: {policyName: {{ . }}, validationActions: [Deny]}
{{- end }}
{{- end }}
