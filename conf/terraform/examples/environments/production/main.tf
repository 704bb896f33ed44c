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

module "aks" {
  source      = "../base"
  environment = "production"
  registry    = var.registry
  sku_tier    = "Standard"
  max_workers = 20
  values      = { ingress = { replicas = 3 } }
}
