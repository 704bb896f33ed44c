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

variable "cidr" {
  description = "The VNet's IPv4 range."
  type        = string
  default     = "10.224.0.0/12"
}

variable "subnets" {
  description = "Subnets by name. \"nodes\" is required, and \"api_server\" is delegated to AKS."
  type = map(object({
    cidr              = string
    service_endpoints = optional(list(string), [])
    security_group    = optional(object({ id = string }))
    delegation        = optional(string)
  }))
  default  = { nodes = { cidr = "10.224.0.0/16" } }
  nullable = false

  validation {
    condition     = try(var.subnets.nodes.delegation == null, false)
    error_message = "There must be a subnet named nodes, and it cannot be delegated."
  }
  validation {
    condition     = try(tonumber(split("/", var.subnets.api_server.cidr)[1]) <= 28, true)
    error_message = "The api_server subnet must be a /28 or larger."
  }
  validation {
    condition = alltrue([
      for subnet in var.subnets : try(
        tonumber(split("/", subnet.cidr)[1]) >= tonumber(split("/", var.cidr)[1]) &&
        cidrhost("${split("/", subnet.cidr)[0]}/${split("/", var.cidr)[1]}", 0) == cidrhost(var.cidr, 0),
      false)
    ])
    error_message = "Every subnet must lie within ${var.cidr}."
  }
}

variable "egress" {
  description = "Routes the nodes' outbound traffic to a firewall at this address."
  type        = object({ next_hop = string })
  default     = null
}
