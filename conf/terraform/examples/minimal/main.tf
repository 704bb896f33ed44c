# A public cluster with ingress, on a network that AKS makes.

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
  ingress             = true
}
