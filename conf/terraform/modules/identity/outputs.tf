output "identity" {
  description = "For the release's azure_identity. It is known once the identity is trusted and has its role."
  value = {
    tenant_id    = azurerm_user_assigned_identity.this.tenant_id
    client_id    = azurerm_user_assigned_identity.this.client_id
    principal_id = azurerm_user_assigned_identity.this.principal_id
  }
  depends_on = [azurerm_federated_identity_credential.this, azurerm_role_assignment.this]
}
