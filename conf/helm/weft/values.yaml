# Not a setting. The chart tells by it whether `--reuse-values` has brought in release 0.1.0's values.
valuesFormat: 2

image:
  # A chart that `make push` published knows its image. Any other needs the repository.
  repository: ""
  # With neither, the image is the one published with the chart, or else the chart's appVersion.
  # A digest takes precedence over a tag.
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent

# Names of Secrets, used for every image.
imagePullSecrets: []

# The API server's own HOST[:PORT]. Without kube-proxy nothing serves the `kubernetes` Service
# until Weft does. AKS tells the pod the address, so this may stay empty there.
apiServer: ""

# The pod range: one prefix, or one of each family. On AKS it must equal the cluster's pod CIDR.
# With config.ipam set to vnet: every subnet that pods' addresses come from.
podCIDRs: [10.244.0.0/16]

# "wireguard" encrypts pods' traffic between nodes. To change it on a running cluster, follow
# docs/guides/encryption.md.
encryption: "off"

# The largest packet between nodes, or 0 for the uplink's MTU. 3900 turns on jumbo frames: see
# docs/guides/jumbo-frames.md.
mtu: 0

# Any other setting of the agent, as in docs/reference/configuration.md: {policy: {reject: true}}.
config: {}

# For the agent's requests to the API server. Azure's link-local services are never proxied.
proxy:
  https: ""
  noProxy: []

agent:
  # The kernel charges the BPF tables to this container, and the connection table grows with the
  # node's cores. See docs/reference/chart.md before setting a memory limit.
  resources:
    requests: {cpu: 50m, memory: 192Mi}
  # Nodes that are upgraded at once.
  maxSurge: 10%
  # How long a new agent must be ready before the old one is removed. A restarting kubelet
  # takes any running pod for ready for a moment, so keep this at several seconds.
  minReadySeconds: 10
  nodeSelector: {kubernetes.io/os: linux}
  affinity: {}
  tolerations: [{operator: Exists}]
  priorityClassName: system-node-critical
  podAnnotations: {}
  podLabels: {}
  # Installs the CLI on each node as /opt/weft/weft.
  installCLI: true
  # Mounts the node's /var/log/weft, for flow logs.
  mountLogs: false

# weft-api-relay, which watches the API server on the agents' behalf. It pays from about 100 nodes.
# See docs/reference/api-relay.md.
apiRelay:
  enabled: false
  # Each needs a node of its own.
  replicas: 2
  port: 9762
  metricsPort: 9763
  # Agents believe the replicas, so keep them on nodes that you trust.
  nodeSelector: {kubernetes.io/os: linux}
  tolerations: []
  # How long a new replica must be ready before the next one is replaced.
  minReadySeconds: 70
  resources:
    requests: {cpu: 250m, memory: 512Mi}

# Lets people who are not administrators read flows and status with `kubectl weft`.
readers:
  enabled: false
  # Made by the chart. Run nothing else in it.
  namespace: weft-readers
  # As in a RoleBinding: [{kind: Group, name: developers}].
  subjects: []

# weft-azure, which adds VNet addresses to the nodes' NICs. See docs/guides/weft-azure.md.
azure:
  enabled: false
  # workload, managed or secret. With managed, pods cannot reach the instance metadata service,
  # except in the namespaces that you list in config.policy.imdsExemptNamespaces.
  identity: workload
  tenantID: ""
  clientID: ""
  # With identity: secret, a Secret whose key clientSecret holds it.
  secretName: ""
  # public, usgovernment or china.
  cloud: public
  # Of the workload identity's federated credential.
  audience: api://AzureADTokenExchange
  spareAddresses: 16
  batchSize: 16
  # Any other setting, as `weft-azure --print-config` lists them.
  config: {}
  # Each needs a node of its own.
  replicas: 2
  metricsPort: 9761
  nodeSelector: {kubernetes.io/os: linux}
  resources:
    requests: {cpu: 10m, memory: 64Mi}

# Defines the Cilium kinds that Weft reads, for a cluster that never had Cilium. A definition that
# exists is left alone, and none is ever removed.
ciliumCRDs: false

podMonitor:
  enabled: false
  # Azure's managed Prometheus reads azmonitoring.coreos.com/v1.
  apiVersion: monitoring.coreos.com/v1
  interval: 30s
  labels: {}

test:
  # Whether `helm test` insists on traffic between two nodes.
  acrossNodes: true
  tolerations: []

ingress:
  enabled: false
  image:
    repository: traefik
    # Empty means the release of Traefik that the chart is written for.
    tag: ""
    digest: ""
    pullPolicy: IfNotPresent
  # Of both the IngressClass and the GatewayClass.
  className: weft
  defaultClass: false
  # Also serves Ingresses of this ingress-nginx class, with their annotations.
  nginxClassName: ""
  # "auto" serves the Gateway API if every CRD that Traefik needs exists when the release is
  # installed or upgraded.
  gatewayAPI: auto
  replicas: 2
  resources:
    requests: {cpu: 100m, memory: 128Mi}
  nodeSelector: {kubernetes.io/os: linux}
  tolerations: []
  extraArgs: []
  service:
    type: LoadBalancer
    # Local keeps the client's address.
    externalTrafficPolicy: Local
    annotations: {}
    loadBalancerSourceRanges: []

# Replaces the agent with a DaemonSet that removes Weft from every node. Pods lose their network.
uninstall: false
