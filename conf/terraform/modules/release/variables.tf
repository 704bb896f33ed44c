variable "image" {
  description = "Where Weft's image is. A published chart knows that already."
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

variable "pod_cidr" {
  description = "The cluster's pod range."
  type        = string
}

variable "timeout_seconds" {
  description = "How long to wait. A new grant on a registry can take ten minutes to work."
  type        = number
  default     = 1200
}
