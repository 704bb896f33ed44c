module "ranges" {
  source = "../ranges"
  ranges = { for name, subnet in var.subnets : name => subnet.cidr }
}

locals {
  delegations = {
    for name, subnet in var.subnets :
    name => name == "api_server" ? "Microsoft.ContainerService/managedClusters" : subnet.delegation
  }
}

resource "azurerm_virtual_network" "this" {
  name                = var.name
  resource_group_name = var.resource_group_name
  location            = var.location
  address_space       = [var.cidr]
  tags                = var.tags
}

resource "azurerm_subnet" "this" {
  for_each             = var.subnets
  name                 = each.key
  resource_group_name  = var.resource_group_name
  virtual_network_name = azurerm_virtual_network.this.name
  address_prefixes     = [module.ranges.ranges[each.key]]
  service_endpoints    = each.value.service_endpoints

  dynamic "delegation" {
    for_each = compact([local.delegations[each.key]])
    content {
      name = "delegation"
      service_delegation {
        name    = delegation.value
        actions = ["Microsoft.Network/virtualNetworks/subnets/join/action"]
      }
    }
  }

  lifecycle {
    # Azure replaces the actions with the service's own.
    ignore_changes = [delegation[0].service_delegation[0].actions]
  }
}

resource "azurerm_subnet_network_security_group_association" "this" {
  for_each                  = { for name, subnet in var.subnets : name => subnet if subnet.security_group != null }
  subnet_id                 = azurerm_subnet.this[each.key].id
  network_security_group_id = each.value.security_group.id
}

resource "azurerm_route_table" "egress" {
  count               = var.egress == null ? 0 : 1
  name                = "${var.name}-egress"
  resource_group_name = var.resource_group_name
  location            = var.location
  tags                = var.tags

  route {
    name                   = "default"
    address_prefix         = "0.0.0.0/0"
    next_hop_type          = "VirtualAppliance"
    next_hop_in_ip_address = var.egress.next_hop
  }
}

resource "azurerm_subnet_route_table_association" "egress" {
  count          = length(azurerm_route_table.egress)
  subnet_id      = azurerm_subnet.this["nodes"].id
  route_table_id = azurerm_route_table.egress[0].id
}
