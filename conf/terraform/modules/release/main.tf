locals {
  image = { for key, value in coalesce(var.image, { repository = null, tag = null, digest = null }) : key => value if value != null }
}

resource "helm_release" "weft" {
  name       = "weft"
  namespace  = "kube-system"
  chart      = var.chart == null ? "${path.module}/../../../helm/weft" : "weft"
  repository = try(var.chart.repository, null)
  version    = try(var.chart.version, null)
  timeout    = var.timeout_seconds

  # The pod range comes last, so that nothing can set it apart from the cluster's.
  values = concat(
    [yamlencode({ image = local.image, ingress = { enabled = var.ingress } })],
    var.values,
    [yamlencode({ podCIDRs = [var.pod_cidr] })],
  )
}

output "values" {
  description = "The values of the release, known once it is ready."
  value       = helm_release.weft.values
}
