module "ranges" {
  source = "../ranges"
  ranges = merge(
    { pod_cidr = var.pod_cidr, service_cidr = var.service_cidr },
    { for i, cidr in var.vnet_cidrs : "VNet range ${i + 1}" => cidr },
  )
}

locals {
  entra_only = length(var.entra_admin_group_ids) > 0

  # "Ubuntu" follows the Kubernetes version, and is 24.04 or later from 1.35. "Ubuntu2404" would
  # block the upgrade to 1.39, so it is only for the versions that would otherwise get 22.04.
  default_os_sku = can(regex("^1\\.3[2-4](\\.|$)", var.kubernetes_version)) ? "Ubuntu2404" : "Ubuntu"

  # A private cluster links its DNS zone to the VNet.
  managed_parts = concat(["nodes_subnet", "api_server_subnet", "route_table"], var.private ? ["vnet"] : [])
  network_ids   = { for part, id in var.network_ids : part => id if contains(local.managed_parts, part) }
}

# Unlike a system-assigned identity, this one can hold its roles before the cluster exists.
resource "azurerm_user_assigned_identity" "cluster" {
  name                = var.name
  resource_group_name = var.resource_group_name
  location            = var.location
  tags                = var.tags
}

resource "azurerm_role_assignment" "network" {
  for_each             = merge(local.network_ids, var.pod_subnet_ids)
  scope                = each.value
  role_definition_name = "Network Contributor"
  principal_id         = azurerm_user_assigned_identity.cluster.principal_id
  principal_type       = "ServicePrincipal"
}

resource "azurerm_kubernetes_cluster" "this" {
  name                      = var.name
  dns_prefix                = var.name
  resource_group_name       = var.resource_group_name
  location                  = var.location
  kubernetes_version        = var.kubernetes_version
  sku_tier                  = var.sku_tier
  private_cluster_enabled   = var.private
  local_account_disabled    = local.entra_only
  oidc_issuer_enabled       = true
  workload_identity_enabled = true
  tags                      = var.tags

  identity {
    type         = "UserAssigned"
    identity_ids = [azurerm_user_assigned_identity.cluster.id]
  }

  default_node_pool {
    name                        = "system"
    temporary_name_for_rotation = "systemnext"
    vm_size                     = var.system_pool.vm_size
    node_count                  = var.system_pool.node_count
    max_pods                    = var.system_pool.max_pods
    os_sku                      = coalesce(var.system_pool.os_sku, local.default_os_sku)
    zones                       = var.system_pool.zones
    vnet_subnet_id              = lookup(var.network_ids, "nodes_subnet", null)

    # The default of AKS. Left out, it would show as a change in every plan.
    upgrade_settings {
      max_surge = "10%"
    }
  }

  network_profile {
    network_plugin = "none"
    pod_cidr       = module.ranges.ranges.pod_cidr
    service_cidr   = module.ranges.ranges.service_cidr
    dns_service_ip = cidrhost(var.service_cidr, 10)
    outbound_type  = contains(keys(var.network_ids), "route_table") ? "userDefinedRouting" : "loadBalancer"
  }

  dynamic "api_server_access_profile" {
    for_each = [for part, id in var.network_ids : id if part == "api_server_subnet"]
    content {
      virtual_network_integration_enabled = true
      subnet_id                           = api_server_access_profile.value
    }
  }

  dynamic "azure_active_directory_role_based_access_control" {
    for_each = local.entra_only ? [1] : []
    content {
      azure_rbac_enabled     = true
      admin_group_object_ids = var.entra_admin_group_ids
    }
  }

  lifecycle {
    # If AKS does not report the range back, the provider would replace the cluster.
    ignore_changes = [network_profile[0].pod_cidr]
  }

  depends_on = [azurerm_role_assignment.network]
}

resource "azurerm_role_assignment" "pull" {
  count                = length(var.registry_ids)
  scope                = var.registry_ids[count.index]
  role_definition_name = "AcrPull"
  principal_id         = azurerm_kubernetes_cluster.this.kubelet_identity[0].object_id
  principal_type       = "ServicePrincipal"
}

# A registry with ABAC permissions honours only this role, and one without them only AcrPull.
resource "azurerm_role_assignment" "read_repositories" {
  count                = length(var.registry_ids)
  scope                = var.registry_ids[count.index]
  role_definition_name = "Container Registry Repository Reader"
  principal_id         = azurerm_kubernetes_cluster.this.kubelet_identity[0].object_id
  principal_type       = "ServicePrincipal"
}

data "azurerm_resources" "aks_vnet" {
  count               = length(var.network_ids) == 0 ? 1 : 0
  resource_group_name = azurerm_kubernetes_cluster.this.node_resource_group
  type                = "Microsoft.Network/virtualNetworks"
}

resource "terraform_data" "first_pod_cidr" {
  input = var.pod_cidr

  lifecycle {
    ignore_changes = [input]
  }
}
