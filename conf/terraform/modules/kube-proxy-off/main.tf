# Only a preview API has this switch, and azurerm has no argument for it. Give this module
# depends_on the one that installs Weft, so that Services never go unserved.

variable "cluster_id" {
  description = "The cluster's resource id."
  type        = string
}

variable "api_version" {
  description = "A preview version of the AKS API. Null takes the one in modules/preview-api."
  type        = string
  default     = null
}

module "preview" {
  source      = "../preview-api"
  api_version = var.api_version
}

resource "azapi_update_resource" "kube_proxy" {
  type        = "Microsoft.ContainerService/managedClusters@${module.preview.api_version}"
  resource_id = var.cluster_id
  body        = { properties = { networkProfile = { kubeProxyConfig = { enabled = false } } } }
}
