# What every environment shares. Each states only how it differs.

variable "environment" {
  type = string
}

variable "registry" {
  type = object({ id = string, login_server = string })
}

variable "sku_tier" {
  type    = string
  default = "Free"
}

variable "max_workers" {
  type    = number
  default = 3
}

variable "values" {
  description = "Helm values on top of the shared ones."
  type        = any
  default     = {}
}

resource "azurerm_resource_group" "this" {
  name     = "weft-${var.environment}"
  location = "westeurope"
}

module "aks" {
  source              = "../../.."
  name                = "weft-${var.environment}"
  resource_group_name = azurerm_resource_group.this.name
  location            = azurerm_resource_group.this.location
  registry_ids        = [var.registry.id]
  image               = { repository = "${var.registry.login_server}/weft" }
  network             = {}
  ingress             = true
  sku_tier            = var.sku_tier
  pools               = { work = { vm_size = "Standard_D8s_v5", max_count = var.max_workers } }
  values              = [yamlencode({ config = { log = { format = "json" } } }), yamlencode(var.values)]
}

output "kubernetes" {
  value     = module.aks.kubernetes
  sensitive = true
}
