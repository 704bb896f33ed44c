# Fails the plan if IPv4 ranges overlap one another, or a range that AKS keeps for itself.

variable "ranges" {
  description = "Prefixes, by the names that an error should call them."
  type        = map(string)

  validation {
    condition     = alltrue([for cidr in var.ranges : can(cidrnetmask(cidr))])
    error_message = "Not IPv4 prefixes: ${join(", ", [for name, cidr in var.ranges : "${name} (${cidr})" if !can(cidrnetmask(cidr))])}."
  }
}

locals {
  reserved = ["169.254.0.0/16", "172.30.0.0/16", "172.31.0.0/16", "192.0.2.0/24"]
  ranges = [
    for name, cidr in merge(var.ranges, { for i, cidr in local.reserved : "AKS's reserved range ${i + 1}" => cidr }) :
    { label = "${name} (${cidr})", address = split("/", cidr)[0], length = tonumber(split("/", cidr)[1]) }
  ]

  # Two prefixes overlap if they are equal when cut to the shorter length.
  overlaps = flatten([
    for i, a in local.ranges : [
      for b in slice(local.ranges, 0, i) : "${a.label} overlaps ${b.label}"
      if cidrhost("${a.address}/${min(a.length, b.length)}", 0) == cidrhost("${b.address}/${min(a.length, b.length)}", 0)
    ]
  ])
}

output "ranges" {
  description = "The same ranges, once checked."
  value       = var.ranges

  precondition {
    condition     = length(local.overlaps) == 0
    error_message = "${join("; ", local.overlaps)}."
  }
}
