locals {
  image = { for key, value in coalesce(var.image, { repository = null, tag = null, digest = null }) : key => value if value != null }

  azure        = [for identity in var.azure_identity[*] : { enabled = true, tenantID = identity.tenant_id, clientID = identity.client_id }]
  pod_networks = length(var.pod_networks) == 0 ? {} : { vnet = { podNetworks = var.pod_networks } }
}

resource "helm_release" "weft" {
  name       = "weft"
  namespace  = "kube-system"
  chart      = var.chart == null ? "${path.module}/../../../helm/weft" : "weft"
  repository = try(var.chart.repository, null)
  version    = try(var.chart.version, null)
  timeout    = var.timeout_seconds

  # The addresses come last, so that nothing can set them apart from the cluster's.
  values = concat(
    [yamlencode({ image = local.image, ingress = { enabled = var.ingress } })],
    [for azure in local.azure : yamlencode({ azure = azure })],
    var.mtu == 0 ? [] : [yamlencode({ mtu = var.mtu })],
    var.values,
    [yamlencode({ podCIDRs = [var.pod_cidr], config = merge({ ipam = var.ipam }, local.pod_networks) })],
  )
}

output "values" {
  description = "The values of the release, known once it is ready."
  value       = helm_release.weft.values
}
