# A pool of egress gateways in a subnet of its own. A database in the VNet can admit that subnet, and
# one on the internet the NAT gateway's address. Both stay the same when a gateway is replaced.
# See docs/guides/egress-gateway.md for the policy.

provider "azurerm" {
  features {}
}

provider "helm" {
  kubernetes = module.aks.kubernetes
}

variable "registry" {
  description = "The Azure container registry that `make push` published to."
  type        = object({ id = string, login_server = string })
}

resource "azurerm_resource_group" "this" {
  name     = "weft"
  location = "westeurope"
}

module "aks" {
  source              = "../.."
  name                = "weft"
  resource_group_name = azurerm_resource_group.this.name
  location            = azurerm_resource_group.this.location
  registry_ids        = [var.registry.id]
  image               = { repository = "${var.registry.login_server}/weft" }
  values              = [yamlencode({ ciliumCRDs = true })]

  network = {
    subnets = {
      nodes  = { cidr = "10.224.0.0/16" }
      egress = { cidr = "10.225.0.0/27" }
    }
  }
}

resource "azurerm_public_ip" "egress" {
  name                = "weft-egress"
  resource_group_name = azurerm_resource_group.this.name
  location            = azurerm_resource_group.this.location
  allocation_method   = "Static"
  sku                 = "Standard"
}

resource "azurerm_nat_gateway" "egress" {
  name                = "weft-egress"
  resource_group_name = azurerm_resource_group.this.name
  location            = azurerm_resource_group.this.location
}

resource "azurerm_nat_gateway_public_ip_association" "egress" {
  nat_gateway_id       = azurerm_nat_gateway.egress.id
  public_ip_address_id = azurerm_public_ip.egress.id
}

resource "azurerm_subnet_nat_gateway_association" "egress" {
  subnet_id      = module.aks.network_ids.egress_subnet
  nat_gateway_id = azurerm_nat_gateway.egress.id
}

# The module names the cluster's identity after the cluster, and grants it only the nodes' subnet.
data "azurerm_user_assigned_identity" "cluster" {
  name                = "weft"
  resource_group_name = azurerm_resource_group.this.name
  depends_on          = [module.aks]
}

resource "azurerm_role_assignment" "egress_subnet" {
  scope                = module.aks.network_ids.egress_subnet
  role_definition_name = "Network Contributor"
  principal_id         = data.azurerm_user_assigned_identity.cluster.principal_id
  principal_type       = "ServicePrincipal"

  # The identity is read again whenever the module changes, but stays the same.
  lifecycle {
    ignore_changes = [principal_id]
  }
}

# Any pod on these nodes leaves from the same address, so the taint keeps others away.
resource "azurerm_kubernetes_cluster_node_pool" "egress" {
  name                  = "egress"
  kubernetes_cluster_id = module.aks.cluster_id
  vnet_subnet_id        = module.aks.network_ids.egress_subnet
  vm_size               = "Standard_D2s_v5"
  node_count            = 2
  node_labels           = { egress-gateway = "true" }
  node_taints           = ["egress-gateway=true:NoSchedule"]

  upgrade_settings {
    max_surge = "1"
  }

  depends_on = [
    azurerm_nat_gateway_public_ip_association.egress,
    azurerm_role_assignment.egress_subnet,
    azurerm_subnet_nat_gateway_association.egress,
  ]
}

output "egress_address" {
  description = "What the internet sees of the pods that use the gateways."
  value       = azurerm_public_ip.egress.ip_address
}
