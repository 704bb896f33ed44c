# The workload identity with which weft-azure adds addresses to the nodes' NICs.

locals {
  scopes = merge(var.subnet_ids, { node_resource_group = var.node_resource_group_id })
}

resource "azurerm_user_assigned_identity" "this" {
  name                = "${var.name}-weft-azure"
  resource_group_name = var.resource_group_name
  location            = var.location
  tags                = var.tags
}

resource "azurerm_federated_identity_credential" "this" {
  name                      = "weft-azure"
  user_assigned_identity_id = azurerm_user_assigned_identity.this.id
  issuer                    = var.oidc_issuer_url
  subject                   = "system:serviceaccount:kube-system:weft-azure"
  audience                  = ["api://AzureADTokenExchange"]
}

# The built-in Virtual Machine Contributor could also run commands on the nodes, and delete them.
resource "azurerm_role_definition" "this" {
  # A role's name must be unique in the tenant.
  name              = "weft-azure ${var.name} ${substr(sha1(lower(var.node_resource_group_id)), 0, 8)}"
  description       = "Adds IP configurations to the nodes of ${var.name}."
  scope             = var.node_resource_group_id
  assignable_scopes = values(local.scopes)

  permissions {
    actions = [
      "Microsoft.Compute/locations/operations/read",
      "Microsoft.Compute/virtualMachineScaleSets/virtualMachines/networkInterfaces/read",
      "Microsoft.Compute/virtualMachineScaleSets/virtualMachines/read",
      "Microsoft.Compute/virtualMachineScaleSets/virtualMachines/write",
      # Node auto-provisioning makes single VMs, whose NICs are resources of their own.
      "Microsoft.Compute/virtualMachines/read",
      "Microsoft.Network/locations/operations/read",
      "Microsoft.Network/networkInterfaces/read",
      "Microsoft.Network/networkInterfaces/write",
      # A write repeats the whole NIC, so it must be allowed to join all that the NIC names.
      "Microsoft.Network/applicationSecurityGroups/joinIpConfiguration/action",
      "Microsoft.Network/loadBalancers/backendAddressPools/join/action",
      "Microsoft.Network/loadBalancers/inboundNatPools/join/action",
      "Microsoft.Network/networkSecurityGroups/join/action",
      "Microsoft.Network/virtualNetworks/subnets/join/action",
    ]
  }
}

resource "azurerm_role_assignment" "this" {
  for_each           = local.scopes
  scope              = each.value
  role_definition_id = azurerm_role_definition.this.role_definition_resource_id
  principal_id       = azurerm_user_assigned_identity.this.principal_id
  principal_type     = "ServicePrincipal"
}
