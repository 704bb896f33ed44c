output "ids" {
  description = "The ids of vnet, of NAME_subnet for each subnet, and of route_table if there is one."
  value = merge(
    { vnet = azurerm_virtual_network.this.id },
    { for name, subnet in azurerm_subnet.this : "${name}_subnet" => subnet.id },
    { for table in azurerm_route_table.egress : "route_table" => table.id },
  )

  # AKS checks the routes, and needs the rules, while it creates the cluster.
  depends_on = [
    azurerm_subnet_network_security_group_association.this,
    azurerm_subnet_route_table_association.egress,
  ]
}

output "cidrs" {
  description = "The subnets' ranges, by name."
  value       = module.ranges.ranges
}
