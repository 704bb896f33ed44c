output "cluster_id" {
  description = "The cluster's resource id."
  value       = module.cluster.id
}

output "network_ids" {
  description = "The ids of vnet, NAME_subnet and route_table. Empty if AKS made the network."
  value       = local.network_ids
}

output "aks_network_ids" {
  description = "The ids of vnet and nodes_subnet if AKS made the network, and otherwise empty."
  value       = module.cluster.aks_network_ids
}

output "node_resource_group_id" {
  description = "Where AKS keeps the nodes, and the VNet if it made one."
  value       = module.cluster.node_resource_group_id
}

output "oidc_issuer_url" {
  description = "For federated credentials."
  value       = module.cluster.oidc_issuer_url
}

output "azure_identity" {
  description = "The tenant_id, client_id and principal_id of weft-azure. Null in the overlay."
  value       = one(module.identity[*].identity)
}

output "kubernetes" {
  description = "The Helm provider's kubernetes argument."
  value       = module.cluster.kubernetes
  sensitive   = true
}

output "values" {
  description = "The values of the release, known once it is ready."
  value       = module.release.values
}
