# AKS with Weft as its only network plugin. See docs/guides/terraform.md.

module "network" {
  source              = "./modules/network"
  count               = var.network == null ? 0 : 1
  name                = var.name
  resource_group_name = var.resource_group_name
  location            = var.location
  tags                = var.tags
  cidr                = var.network.cidr
  subnets             = var.network.subnets
  egress              = var.network.egress
}

locals {
  network_ids = merge(var.existing_network == null ? {} : var.existing_network.ids, module.network[*].ids...)
  vnet_cidrs  = var.existing_network != null ? var.existing_network.cidrs : [var.network == null ? "10.224.0.0/12" : var.network.cidr]

  # The last is the subnet that AKS makes.
  nodes_cidr = try(var.existing_network.nodes_cidr, module.network[0].cidrs.nodes, "10.224.0.0/16")

  # By range, since pools may share a subnet and Azure refuses the same grant twice.
  pod_subnet_ids = { for cidr, ids in { for network in var.pod_networks : network.subnet => network.subnetID... } : cidr => ids[0] }
}

# What the release will make of the ingress Service. Later documents win, as they do in Helm.
locals {
  ingress_values      = [for document in var.values : try(yamldecode(document).ingress, {})]
  ingress_enabled     = flatten([for ingress in local.ingress_values : try([ingress.enabled], [])])
  ingress_service     = merge({ type = "LoadBalancer" }, [for ingress in local.ingress_values : try(ingress.service, {})]...)
  ingress_annotations = merge([for ingress in local.ingress_values : try(ingress.service.annotations, {})]...)

  user_defined_routing = try(var.network.egress != null, false) || try(contains(keys(var.existing_network.ids), "route_table"), false)
}

module "cluster" {
  source                = "./modules/cluster"
  name                  = var.name
  resource_group_name   = var.resource_group_name
  location              = var.location
  tags                  = var.tags
  network_ids           = local.network_ids
  pod_subnet_ids        = local.pod_subnet_ids
  vnet_cidrs            = local.vnet_cidrs
  pod_cidr              = var.pod_cidr
  service_cidr          = var.service_cidr
  kubernetes_version    = var.kubernetes_version
  sku_tier              = var.sku_tier
  system_pool           = var.system_pool
  private               = var.private
  entra_admin_group_ids = var.entra_admin_group_ids
  registry_ids          = var.registry_ids
}

module "identity" {
  source                 = "./modules/identity"
  count                  = var.ipam == "vnet" ? 1 : 0
  name                   = var.name
  resource_group_name    = var.resource_group_name
  location               = var.location
  tags                   = var.tags
  oidc_issuer_url        = module.cluster.oidc_issuer_url
  node_resource_group_id = module.cluster.node_resource_group_id
  subnet_ids             = merge(local.pod_subnet_ids, { for part, id in local.network_ids : part => id if part == "nodes_subnet" })
}

module "release" {
  source         = "./modules/release"
  ipam           = var.ipam
  pod_cidr       = var.ipam == "vnet" ? local.nodes_cidr : module.cluster.pod_cidr
  pod_networks   = var.pod_networks
  azure_identity = one(module.identity[*].identity)
  image          = var.image
  chart          = var.chart
  ingress        = var.ingress
  mtu            = var.mtu
  values         = var.values
}

resource "azurerm_kubernetes_cluster_node_pool" "this" {
  for_each              = var.pools
  name                  = each.key
  kubernetes_cluster_id = module.cluster.id
  vnet_subnet_id        = lookup(local.network_ids, "nodes_subnet", null)
  vm_size               = each.value.vm_size
  auto_scaling_enabled  = each.value.max_count != null
  node_count            = each.value.max_count == null ? each.value.node_count : null
  min_count             = each.value.max_count == null ? null : each.value.node_count
  max_count             = each.value.max_count
  max_pods              = each.value.max_pods
  os_sku                = coalesce(each.value.os_sku, module.cluster.default_os_sku)
  zones                 = each.value.zones
  node_labels           = each.value.labels
  node_taints           = each.value.taints
  tags                  = var.tags

  upgrade_settings {
    max_surge = "10%"
  }

  # AKS may wait for a new pool's nodes to be Ready.
  depends_on = [module.release]
}
