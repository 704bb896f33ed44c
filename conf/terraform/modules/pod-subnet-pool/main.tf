# A node pool whose machines have a second NIC, in a pod subnet. Only a preview API has the field,
# and azurerm has no argument for it. See docs/guides/vnet-addresses.md.

variable "cluster_id" {
  description = "The cluster's resource id."
  type        = string
}

variable "name" {
  description = "The pool's name, which also names its pod network."
  type        = string
}

variable "vm_size" {
  description = "A size that allows two NICs."
  type        = string
  default     = "Standard_D4s_v5"
}

variable "node_count" {
  description = "How many nodes the pool has."
  type        = number
  default     = 2
}

variable "node_subnet_id" {
  description = "The subnet of the nodes' primary NICs."
  type        = string
}

variable "pod_subnet" {
  description = "Another subnet of the same VNet, which the cluster's identity may join."
  type        = object({ id = string, cidr = string })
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

resource "azapi_resource" "pool" {
  type      = "Microsoft.ContainerService/managedClusters/agentPools@${module.preview.api_version}"
  parent_id = var.cluster_id
  name      = var.name

  # The provider's own list of API versions lags behind the previews.
  schema_validation_enabled = false

  body = {
    properties = {
      mode         = "User"
      osType       = "Linux"
      vmSize       = var.vm_size
      count        = var.node_count
      vnetSubnetID = var.node_subnet_id

      networkProfile = {
        secondaryNetworkInterfaces = [{ type = "Standard", vnetSubnetId = var.pod_subnet.id }]
      }
    }
  }
}

output "pod_network" {
  description = "The entry for Weft's vnet.podNetworks."
  value = {
    name         = var.name
    nodeSelector = { "kubernetes.azure.com/agentpool" = var.name }
    subnet       = var.pod_subnet.cidr
    subnetID     = var.pod_subnet.id
  }
}
