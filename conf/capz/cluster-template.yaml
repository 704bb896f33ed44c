# AKS with Weft, for Cluster API with CAPZ and the Helm add-on provider.
# See docs/get-started/install.md. CAPZ's own kinds have no later version than v1beta1.
apiVersion: cluster.x-k8s.io/v1beta2
kind: Cluster
metadata:
  name: ${CLUSTER_NAME}
  labels:
    weft.io/cluster: ${CLUSTER_NAME}
spec:
  clusterNetwork:
    pods:
      cidrBlocks: ["${POD_CIDR:=10.244.0.0/16}"]
  controlPlaneRef:
    apiGroup: infrastructure.cluster.x-k8s.io
    kind: AzureASOManagedControlPlane
    name: ${CLUSTER_NAME}
  infrastructureRef:
    apiGroup: infrastructure.cluster.x-k8s.io
    kind: AzureASOManagedCluster
    name: ${CLUSTER_NAME}
---
apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
kind: AzureASOManagedCluster
metadata:
  name: ${CLUSTER_NAME}
spec:
  resources:
    - apiVersion: resources.azure.com/v1api20200601
      kind: ResourceGroup
      metadata:
        name: ${CLUSTER_NAME}
        annotations:
          serviceoperator.azure.com/credential-from: ${ASO_CREDENTIAL_SECRET_NAME}
      spec:
        location: ${AZURE_LOCATION}
---
apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
kind: AzureASOManagedControlPlane
metadata:
  name: ${CLUSTER_NAME}
spec:
  version: ${KUBERNETES_VERSION}
  resources:
    - apiVersion: containerservice.azure.com/v1api20240901
      kind: ManagedCluster
      metadata:
        name: ${CLUSTER_NAME}
        annotations:
          serviceoperator.azure.com/credential-from: ${ASO_CREDENTIAL_SECRET_NAME}
      spec:
        owner: {name: "${CLUSTER_NAME}"}
        location: ${AZURE_LOCATION}
        dnsPrefix: ${CLUSTER_NAME}
        identity: {type: SystemAssigned}
        servicePrincipalProfile: {clientId: msi}
        networkProfile:
          networkPlugin: none
          podCidr: "${POD_CIDR:=10.244.0.0/16}"
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: MachinePool
metadata:
  name: ${CLUSTER_NAME}-system
spec:
  clusterName: ${CLUSTER_NAME}
  replicas: ${WORKER_MACHINE_COUNT:=2}
  template:
    spec:
      clusterName: ${CLUSTER_NAME}
      version: ${KUBERNETES_VERSION}
      bootstrap: {dataSecretName: ""}
      infrastructureRef:
        apiGroup: infrastructure.cluster.x-k8s.io
        kind: AzureASOManagedMachinePool
        name: ${CLUSTER_NAME}-system
---
apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
kind: AzureASOManagedMachinePool
metadata:
  name: ${CLUSTER_NAME}-system
spec:
  resources:
    - apiVersion: containerservice.azure.com/v1api20240901
      kind: ManagedClustersAgentPool
      metadata:
        name: ${CLUSTER_NAME}-system
        annotations:
          serviceoperator.azure.com/credential-from: ${ASO_CREDENTIAL_SECRET_NAME}
      spec:
        owner: {name: "${CLUSTER_NAME}"}
        azureName: system
        mode: System
        type: VirtualMachineScaleSets
        vmSize: ${AZURE_NODE_MACHINE_TYPE:=Standard_D4s_v5}
        osSKU: AzureLinux
        maxPods: 250
---
apiVersion: addons.cluster.x-k8s.io/v1alpha1
kind: HelmChartProxy
metadata:
  name: ${CLUSTER_NAME}-weft
spec:
  clusterSelector:
    matchLabels:
      weft.io/cluster: ${CLUSTER_NAME}
  repoURL: oci://${WEFT_REGISTRY}/charts
  # A Secret in this namespace with Helm's registry settings. With no name, Helm does not sign in.
  credentials:
    secret:
      name: ${WEFT_REGISTRY_SECRET:=""}
    key: config.json
  chartName: weft
  version: ${WEFT_VERSION}
  releaseName: weft
  namespace: kube-system
  valuesTemplate: |
    podCIDRs:
    {{- range .Cluster.spec.clusterNetwork.pods.cidrBlocks }}
      - "{{ . }}"
    {{- end }}
