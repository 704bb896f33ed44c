# An Entra-only cluster whose API server is in its VNet and nowhere else. Whatever runs Terraform
# needs a route to that VNet and its private DNS zone.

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

variable "admin_group_id" {
  description = "An Entra group that whoever applies this is in."
  type        = string
}

resource "azurerm_resource_group" "this" {
  name     = "weft"
  location = "westeurope"
}

module "aks" {
  source                = "../.."
  name                  = "weft"
  resource_group_name   = azurerm_resource_group.this.name
  location              = azurerm_resource_group.this.location
  registry_ids          = [var.registry.id]
  image                 = { repository = "${var.registry.login_server}/weft" }
  private               = true
  entra_admin_group_ids = [var.admin_group_id]

  network = {
    subnets = {
      nodes      = { cidr = "10.224.0.0/16", service_endpoints = ["Microsoft.Storage"] }
      api_server = { cidr = "10.225.0.0/28" }
    }
  }
}
