# A cluster in a subnet that exists already.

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

variable "subnet" {
  description = "The nodes' subnet."
  type        = object({ resource_group_name = string, vnet_name = string, name = string })
}

data "azurerm_virtual_network" "this" {
  resource_group_name = var.subnet.resource_group_name
  name                = var.subnet.vnet_name
}

resource "azurerm_resource_group" "this" {
  name     = "weft"
  location = data.azurerm_virtual_network.this.location
}

module "aks" {
  source              = "../.."
  name                = "weft"
  resource_group_name = azurerm_resource_group.this.name
  location            = azurerm_resource_group.this.location
  registry_ids        = [var.registry.id]
  image               = { repository = "${var.registry.login_server}/weft" }
  pod_cidr            = "100.64.0.0/16"
  service_cidr        = "100.65.0.0/16"

  existing_network = {
    cidrs = [for cidr in data.azurerm_virtual_network.this.address_space : cidr if can(cidrnetmask(cidr))]
    ids   = { nodes_subnet = "${data.azurerm_virtual_network.this.id}/subnets/${var.subnet.name}" }
  }
}
