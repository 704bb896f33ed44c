# The version of the AKS API for fields that no stable version has. AKS retires a preview version
# about a year after its date.

variable "api_version" {
  description = "A preview version of the AKS API."
  type        = string
  default     = "2026-08-02-preview"
  nullable    = false
}

locals {
  # Microsoft advises a newer version after six to nine months.
  replace_by = timeadd("${substr(var.api_version, 0, 10)}T00:00:00Z", "${270 * 24}h")
}

# A warning, since Azure may accept the version for much longer.
check "age" {
  assert {
    condition     = !endswith(var.api_version, "-preview") || timecmp(plantimestamp(), local.replace_by) < 0
    error_message = "AKS may soon retire API version ${var.api_version}. Set api_version to a newer one from: az provider show --namespace Microsoft.ContainerService"
  }
}

output "api_version" {
  description = "The version to use."
  value       = var.api_version
}
