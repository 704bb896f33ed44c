kind: List
items:
  - apiVersion: v1
    kind: Node
    metadata: {name: node1}
    spec: {podCIDRs: [10.244.1.0/24]}
    status: {addresses: [{type: InternalIP, address: 10.224.0.11}]}
  - kind: Pod
    metadata: {name: web, namespace: shop, labels: &web {app: web}}
    spec:
      nodeName: node1
      containers: [{ports: [{name: http, containerPort: 8080, hostPort: 80, hostIP: 0.0.0.0}]}]
    status: {phase: Running, podIPs: [{ip: 10.244.1.2}, {ip: "fd00::2"}]}
  - kind: Service
    metadata: {name: web, namespace: shop}
    spec: {clusterIP: 10.96.0.5, selector: *web, ports: [{port: 80, targetPort: http}]}
---
# The client exists only as a workload.
apiVersion: apps/v1
kind: Deployment
metadata: {name: client, namespace: shop}
spec:
  template:
    metadata:
      labels:
        app: client
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: web
  namespace: shop
spec:
  podSelector:
    matchLabels: {app: web}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - namespaceSelector: {}
          podSelector:
            matchExpressions: [{key: app, operator: In, values: [client]}]
        - ipBlock: {cidr: 10.0.0.0/8, except: [10.1.0.0/16]}
      ports: [{port: http}, {protocol: UDP, port: 53, endPort: 54}]
---
apiVersion: policy.networking.k8s.io/v1alpha2
kind: ClusterNetworkPolicy
metadata: {name: all}
spec:
  tier: Admin
  priority: 10
  subject: {namespaces: {}}
  egress:
    - action: Pass
      to: [{networks: [10.0.0.0/8]}, {nodes: {}}, {pods: {podSelector: {}}}]
      protocols: [{tcp: {destinationPort: {range: {start: 1, end: 9000}}}}]
