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

variable "network" {
  description = "A VNet to create: see modules/network. With neither this nor existing_network, AKS makes its own."
  type = object({
    cidr = optional(string, "10.224.0.0/12")
    subnets = optional(map(object({
      cidr              = string
      service_endpoints = optional(list(string), [])
      security_group    = optional(object({ id = string }))
      delegation        = optional(string)
    })))
    egress = optional(object({ next_hop = string }))
  })
  default = null
}

variable "existing_network" {
  description = "A VNet's IPv4 ranges, and the ids of nodes_subnet and, if used, vnet, api_server_subnet and route_table. ipam = vnet also needs nodes_cidr."
  type        = object({ cidrs = list(string), ids = map(string), nodes_cidr = optional(string) })
  default     = null

  validation {
    condition     = var.existing_network == null || var.network == null
    error_message = "Set network or existing_network, not both."
  }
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
  validation {
    condition     = var.ipam != "vnet" || var.existing_network == null || can(cidrnetmask(var.existing_network.nodes_cidr))
    error_message = "With ipam = \"vnet\", existing_network needs nodes_cidr: the IPv4 range of nodes_subnet."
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

variable "pod_cidr" {
  description = "The overlay's range, for both AKS and Weft. With ipam = vnet only AKS gets it. It cannot change later."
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

  validation {
    condition     = var.mtu == 0 || (var.mtu >= 1280 && var.mtu <= 9000 && floor(var.mtu) == var.mtu)
    error_message = "Expected 0, or a whole number from 1280 to 9000. Every Azure NIC carries 3900, and only MANA carries more."
  }
}

variable "ingress" {
  description = "Adds Traefik to the release."
  type        = bool
  default     = false

  validation {
    condition = !alltrue([
      reverse(concat([var.ingress], local.ingress_enabled))[0],
      local.user_defined_routing,
      local.ingress_service.type == "LoadBalancer",
      !contains(keys(local.ingress_annotations), "service.beta.kubernetes.io/azure-load-balancer-internal"),
    ])
    error_message = "With user-defined routing a public load balancer cannot serve ingress: replies leave through the firewall, which drops them. In values, set the annotation service.beta.kubernetes.io/azure-load-balancer-internal under ingress.service.annotations: \"true\" for a private address, or \"false\" if the firewall has a DNAT rule for the public one."
  }
}

variable "values" {
  description = "More Helm values, as YAML documents. Later ones win."
  type        = list(string)
  default     = []
}

variable "pools" {
  description = "More node pools, by name."
  type = map(object({
    vm_size    = string
    node_count = optional(number, 1)
    max_count  = optional(number) # scales automatically from node_count up to this
    max_pods   = optional(number, 250)
    os_sku     = optional(string) # Ubuntu 24.04 or later
    zones      = optional(list(string))
    labels     = optional(map(string))
    taints     = optional(list(string))
  }))
  default = {}
}
