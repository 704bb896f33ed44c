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

variable "oidc_issuer_url" {
  description = "The cluster's issuer of service account tokens."
  type        = string
}

variable "node_resource_group_id" {
  description = "Where AKS keeps the nodes."
  type        = string
}

variable "subnet_ids" {
  description = "The subnets outside that group that pods' addresses come from, under keys known at plan time."
  type        = map(string)
  default     = {}
}
