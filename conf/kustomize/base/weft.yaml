---
# Source: weft/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: weft
  namespace: kube-system
  labels:
    app.kubernetes.io/name: weft
    app.kubernetes.io/component: agent
---
# Source: weft/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: weft
  labels:
    app.kubernetes.io/name: weft
    app.kubernetes.io/component: agent
rules:
  - apiGroups: [""]
    resources: [namespaces, nodes, pods]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [services]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies, servicecidrs]
    verbs: [list, watch]
  - apiGroups: [policy.networking.k8s.io]
    resources: [clusternetworkpolicies]
    verbs: [list, watch]
  - apiGroups: [cilium.io]
    resources: [ciliumegressgatewaypolicies]
    verbs: [list, watch]
  - apiGroups: [cilium.io]
    resources: [ciliumcidrgroups, ciliumclusterwidenetworkpolicies, ciliumnetworkpolicies]
    verbs: [list, watch]
  # To warn that these are not enforced.
  - apiGroups: [crd.projectcalico.org]
    resources: [globalnetworkpolicies, networkpolicies]
    verbs: [list]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
---
# Source: weft/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: weft
  labels:
    app.kubernetes.io/name: weft
    app.kubernetes.io/component: agent
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: weft}
subjects: [{kind: ServiceAccount, name: weft, namespace: kube-system}]
---
# Source: weft/templates/rbac.yaml
# Nodes claim their address blocks with Leases. The policy weft-leases keeps each to its own.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: weft
  namespace: kube-system
  labels:
    app.kubernetes.io/name: weft
    app.kubernetes.io/component: agent
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list, watch, create, update, delete]
---
# Source: weft/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: weft
  namespace: kube-system
  labels:
    app.kubernetes.io/name: weft
    app.kubernetes.io/component: agent
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: weft}
subjects: [{kind: ServiceAccount, name: weft, namespace: kube-system}]

---
# Source: weft/templates/agent.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: weft
  namespace: kube-system
  labels:
    app.kubernetes.io/name: weft
    app.kubernetes.io/component: agent
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: weft
      app.kubernetes.io/component: agent
  # The old agent serves until the new one has passed its check: see `weft supervise`. For
  # the same reason the pod declares no ports, since the scheduler would not put two on a node.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: "10%", maxUnavailable: 0}
  minReadySeconds: 10
  template:
    metadata:
      labels:
        app.kubernetes.io/component: agent
        app.kubernetes.io/name: weft
      # The settings travel in the pod, so an old agent never restarts on its successor's.
      annotations:
        kubectl.kubernetes.io/default-container: agent
        kubernetes.azure.com/set-kube-service-host-fqdn: "true"
        weft.io/config: '{"podCIDRs":["10.244.0.0/16"]}'
    spec:
      hostNetwork: true
      dnsPolicy: Default
      priorityClassName: "system-node-critical"
      nodeSelector: {"kubernetes.io/os":"linux"}
      tolerations: [{"operator":"Exists"}]
      enableServiceLinks: false
      serviceAccountName: weft
      terminationGracePeriodSeconds: 20
      initContainers:
        - name: prepare-node
          image: "weft:0.1.0"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          command:
            - weft
            - prepare-node
            - --root=/host
            - --keep-plugin
          resources:
            requests: {cpu: 10m, memory: 32Mi}
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: opt, mountPath: /host/opt}
            - {name: run, mountPath: /host/run/weft}
            - {name: sys-fs, mountPath: /host/sys/fs, mountPropagation: Bidirectional}
      containers:
        - name: agent
          image: "weft:0.1.0"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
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
          # During an upgrade, two pods probe the port of whichever agent runs. So the new pod's
          # other probes begin only once that agent is its own.
          startupProbe:
            exec: {command: [weft, probe, started, /var/lib/weft-pod]}
            timeoutSeconds: 5
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet:
              port: 9760
              path: /livez
            timeoutSeconds: 5
            periodSeconds: 10
            failureThreshold: 6
          # The threshold outlasts a change of agents.
          readinessProbe:
            httpGet:
              port: 9760
              path: /readyz
            timeoutSeconds: 5
            periodSeconds: 2
            failureThreshold: 15
          resources: {"requests":{"cpu":"50m","memory":"192Mi"}}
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
        # Keeps load balancers' probes answered while the agent's container is down.
        - name: health
          image: "weft:0.1.0"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          command: [weft, serve-health, --linger=15]
          resources:
            requests: {cpu: 1m, memory: 8Mi}
            limits: {memory: 64Mi}
          # Only processes of one user can share a port.
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
            seLinuxOptions: {type: spc_t}
          volumeMounts:
            - {name: run, mountPath: /run/weft, readOnly: true}
        # The node runs what is in this folder as root, so no container that listens may write it.
        - name: plugin
          image: "weft:0.1.0"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          command: [weft, keep-plugin, /var/lib/weft-pod, /host/opt/cni/bin]
          resources:
            requests: {cpu: 1m, memory: 8Mi}
            limits: {memory: 64Mi}
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
            seLinuxOptions: {type: spc_t}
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

---
# Source: weft/templates/admission.yaml
# Every agent has the same role. These policies narrow it by the node that its token names.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: weft-leases
  labels:
    app.kubernetes.io/name: weft
    app.kubernetes.io/component: agent
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: [coordination.k8s.io]
        apiVersions: ["*"]
        resources: [leases]
        operations: [CREATE, UPDATE, DELETE]
  matchConditions:
    - {name: agent, expression: "request.userInfo.username == 'system:serviceaccount:kube-system:weft'"}
  variables:
    # The first three repeat the agent's settings. Overlays of kustomize patch them by position.
    - name: podCIDRs
      expression: '["10.244.0.0/16"]'
    - name: blockSizeIPv4
      expression: "24"
    - name: blockSizeIPv6
      expression: "120"
    - name: node
      expression: "request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([''])[0]"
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
# Source: weft/templates/admission.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: weft-events
  labels:
    app.kubernetes.io/name: weft
    app.kubernetes.io/component: agent
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: ["*"], resources: [events], operations: [CREATE, UPDATE]}
  matchConditions:
    - {name: agent, expression: "request.userInfo.username == 'system:serviceaccount:kube-system:weft'"}
  variables:
    - name: node
      expression: "request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([''])[0]"
  validations:
    - message: an agent may write only Events whose source is weftd on its own node
      reason: Forbidden
      expression: |-
        [object, oldObject].all(event, event == null ||
          event.?source.?component.orValue('') == 'weftd' &&
          event.?source.?host == optional.of(variables.node))
---
# Source: weft/templates/admission.yaml
# A Node's podCIDRs outrank any claim, and Kubernetes lets a kubelet set them while they are empty.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: weft-pod-cidrs
  labels:
    app.kubernetes.io/name: weft
    app.kubernetes.io/component: agent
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
---
# Source: weft/templates/rollout-guard.yaml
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
  annotations: {helm.sh/resource-policy: keep}
  labels:
    app.kubernetes.io/name: weft
    app.kubernetes.io/component: agent
spec:
  failurePolicy: Ignore
  # A policy has no clock, so it reads a Lease that is renewed every two seconds.
  paramKind: {apiVersion: coordination.k8s.io/v1, kind: Lease}
  matchConstraints:
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: "kube-system"}
    objectSelector:
      matchLabels:
        app.kubernetes.io/name: weft
        app.kubernetes.io/component: agent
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
# Source: weft/templates/rollout-guard.yaml
# `weftd --check` refuses these changes too, but a node that joined meanwhile would have no agent to
# compare with. A policy cannot parse JSON or YAML, so it searches the text.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: weft-settings
  labels:
    app.kubernetes.io/name: weft
    app.kubernetes.io/component: agent
spec:
  failurePolicy: Ignore
  matchConstraints:
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: "kube-system"}
    objectSelector:
      matchLabels:
        app.kubernetes.io/name: weft
        app.kubernetes.io/component: agent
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
# Source: weft/templates/admission.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: weft-leases
  labels:
    app.kubernetes.io/name: weft
    app.kubernetes.io/component: agent
spec: {policyName: weft-leases, validationActions: [Deny]}
---
# Source: weft/templates/admission.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: weft-events
  labels:
    app.kubernetes.io/name: weft
    app.kubernetes.io/component: agent
spec: {policyName: weft-events, validationActions: [Deny]}
---
# Source: weft/templates/admission.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: weft-pod-cidrs
  labels:
    app.kubernetes.io/name: weft
    app.kubernetes.io/component: agent
spec: {policyName: weft-pod-cidrs, validationActions: [Deny]}

---
# Source: weft/templates/rollout-guard.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: weft-rollout
  annotations: {helm.sh/resource-policy: keep}
  labels:
    app.kubernetes.io/name: weft
    app.kubernetes.io/component: agent
spec:
  policyName: weft-rollout
  validationActions: [Deny]
  paramRef: {namespace: kube-system, name: kube-controller-manager, parameterNotFoundAction: Allow}
---
# Source: weft/templates/rollout-guard.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: weft-settings
  labels:
    app.kubernetes.io/name: weft
    app.kubernetes.io/component: agent
spec: {policyName: weft-settings, validationActions: [Deny]}
