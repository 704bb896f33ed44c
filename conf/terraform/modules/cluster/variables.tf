variable "name" {
  description = "The cluster's name, and the stem of the other resources' names."
  type        = string
}

variable "resource_group_name" {
  description = "An existing resource group."
  type        = string
}

variable "location" {
  description = "The Azure region."
  type        = string
}

variable "tags" {
  description = "For every resource that takes tags."
  type        = map(string)
  default     = {}
}

variable "pod_cidr" {
  description = "The pod range, for both AKS and Weft. It cannot change later."
  type        = string
  default     = "10.244.0.0/16"
}

variable "service_cidr" {
  description = "The Service range. Cluster DNS takes its tenth address."
  type        = string
  default     = "10.0.0.0/16"

  validation {
    condition     = try(tonumber(split("/", var.service_cidr)[1]) > 12, false)
    error_message = "AKS needs a Service range smaller than a /12."
  }
}

variable "kubernetes_version" {
  description = "Null takes the default of AKS."
  type        = string
  default     = null
}

variable "sku_tier" {
  description = "Free, Standard or Premium."
  type        = string
  default     = "Free"
}

variable "system_pool" {
  description = "The first node pool."
  type = object({
    vm_size    = optional(string, "Standard_D4s_v5")
    node_count = optional(number, 2)
    max_pods   = optional(number, 250)
    os_sku     = optional(string) # Ubuntu 24.04 or later
    zones      = optional(list(string))
  })
  default = {}
}

variable "private" {
  description = "Gives the API server no public address. Terraform must then run inside the network."
  type        = bool
  default     = false
}

variable "entra_admin_group_ids" {
  description = "Makes the cluster Entra-only. Whoever applies must be in one of these groups."
  type        = list(string)
  default     = []
}

variable "registry_ids" {
  description = "Azure container registries that the nodes may pull from, with or without ABAC permissions."
  type        = list(string)
  default     = []
}

variable "network_ids" {
  description = "The ids of nodes_subnet and, if used, api_server_subnet and route_table. Empty leaves the network to AKS."
  type        = map(string)
  default     = {}

  validation {
    condition     = length(var.network_ids) == 0 || contains(keys(var.network_ids), "nodes_subnet")
    error_message = "A network of your own needs a nodes_subnet."
  }
}

variable "vnet_cidrs" {
  description = "The VNet's IPv4 ranges, which the pod and Service ranges must avoid. The default is what AKS makes."
  type        = list(string)
  default     = ["10.224.0.0/12"]
}

variable "pod_subnet_ids" {
  description = "Subnets for the nodes' second NICs, under keys known at plan time."
  type        = map(string)
  default     = {}
}
