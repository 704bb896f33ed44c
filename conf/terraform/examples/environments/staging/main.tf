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
  environment = "staging"
  registry    = var.registry
  values      = { config = { log = { level = "debug" } } }
}
