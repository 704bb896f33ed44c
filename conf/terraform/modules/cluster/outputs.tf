locals {
  credentials = azurerm_kubernetes_cluster.this.kube_config[0]

  # The application id that every AKS API server has in Entra.
  aks_server_id = "6dae42f8-4368-4678-94ff-3960e28e3630"
}

output "id" {
  description = "The cluster's resource id."
  value       = azurerm_kubernetes_cluster.this.id
}

output "pod_cidr" {
  description = "The range to give Weft. It is known once the nodes may pull the image."
  value       = module.ranges.ranges.pod_cidr
  depends_on  = [azurerm_kubernetes_cluster.this, azurerm_role_assignment.pull, azurerm_role_assignment.read_repositories]

  precondition {
    condition     = terraform_data.first_pod_cidr.input == var.pod_cidr
    error_message = "pod_cidr cannot change: running pods have their addresses from ${terraform_data.first_pod_cidr.input}."
  }
}

output "default_os_sku" {
  description = "The os_sku for a pool that names none."
  value       = local.default_os_sku
}

output "aks_network_ids" {
  description = "The ids of vnet and nodes_subnet if AKS made the network, and otherwise empty."
  value = merge([
    for vnet in flatten(data.azurerm_resources.aks_vnet[*].resources) :
    { vnet = vnet.id, nodes_subnet = "${vnet.id}/subnets/aks-subnet" }
  ]...)
}

output "node_resource_group_id" {
  description = "Where AKS keeps the nodes, and the VNet if it made one."
  value       = azurerm_kubernetes_cluster.this.node_resource_group_id
}

output "oidc_issuer_url" {
  description = "For federated credentials."
  value       = azurerm_kubernetes_cluster.this.oidc_issuer_url
}

output "kubernetes" {
  description = "The Helm provider's kubernetes argument. An Entra-only cluster needs kubelogin and az."
  sensitive   = true
  value = {
    host                   = local.credentials.host
    cluster_ca_certificate = base64decode(local.credentials.cluster_ca_certificate)
    client_certificate     = local.entra_only ? null : base64decode(local.credentials.client_certificate)
    client_key             = local.entra_only ? null : base64decode(local.credentials.client_key)
    exec = local.entra_only ? {
      api_version = "client.authentication.k8s.io/v1beta1"
      command     = "kubelogin"
      args        = ["get-token", "--login", "azurecli", "--server-id", local.aks_server_id]
    } : null
  }
}
