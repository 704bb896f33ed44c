variable "image" {
  description = "Where `make push` put Weft's image, which must be there before the apply. A published chart knows that already."
  type        = object({ repository = string, tag = optional(string), digest = optional(string) })
  default     = null
}

variable "chart" {
  description = "A published chart. Null takes the one that came with this module."
  type        = object({ repository = string, version = string })
  default     = null

  validation {
    condition     = var.chart != null || var.image != null
    error_message = "Set image, or a published chart."
  }
}

variable "mtu" {
  description = "The largest packet between nodes, or 0 for the NICs' own MTU. 3900 turns on jumbo frames: see docs/guides/jumbo-frames.md."
  type        = number
  default     = 0
}

variable "ingress" {
  description = "Adds Traefik to the release."
  type        = bool
  default     = false
}

variable "values" {
  description = "More Helm values, as YAML documents. Later ones win."
  type        = list(string)
  default     = []
}

variable "ipam" {
  description = "Where pods' addresses come from: overlay or vnet. See docs/guides/vnet-addresses.md."
  type        = string
  default     = "overlay"
  nullable    = false

  validation {
    condition     = contains(["overlay", "vnet"], var.ipam)
    error_message = "ipam must be overlay or vnet."
  }
}

variable "pod_networks" {
  description = "Pod subnets, as modules/pod-subnet-pool outputs them."
  type        = list(object({ name = string, nodeSelector = map(string), subnet = string, subnetID = string }))
  default     = []

  validation {
    condition     = length(var.pod_networks) == 0 || var.ipam == "vnet"
    error_message = "pod_networks needs ipam = \"vnet\"."
  }
}

variable "azure_identity" {
  description = "Runs weft-azure with this workload identity: see modules/identity."
  type        = object({ tenant_id = string, client_id = string })
  default     = null
}

variable "pod_cidr" {
  description = "The cluster's pod range. With ipam = vnet, the range of the nodes' subnet."
  type        = string
}

variable "timeout_seconds" {
  description = "How long to wait. A new grant on a registry can take ten minutes to work."
  type        = number
  default     = 1200
}
