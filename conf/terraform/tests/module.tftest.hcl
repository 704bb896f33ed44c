# The real providers check these plans against their schemas. Only Azure's answers are mocked.

mock_provider "helm" {}

mock_provider "azurerm" {
  mock_resource "azurerm_virtual_network" {
    defaults = { id = "/subscriptions/0/resourceGroups/g/providers/Microsoft.Network/virtualNetworks/v" }
  }
  mock_resource "azurerm_subnet" {
    defaults = { id = "/subscriptions/0/resourceGroups/g/providers/Microsoft.Network/virtualNetworks/v/subnets/s" }
  }
  mock_resource "azurerm_route_table" {
    defaults = { id = "/subscriptions/0/resourceGroups/g/providers/Microsoft.Network/routeTables/t" }
  }
  mock_resource "azurerm_user_assigned_identity" {
    defaults = {
      id           = "/subscriptions/0/resourceGroups/g/providers/Microsoft.ManagedIdentity/userAssignedIdentities/i"
      principal_id = "00000000-0000-0000-0000-000000000001"
      tenant_id    = "00000000-0000-0000-0000-00000000000a"
      client_id    = "00000000-0000-0000-0000-00000000000b"
    }
  }
  mock_resource "azurerm_role_definition" {
    defaults = { role_definition_resource_id = "/subscriptions/0/providers/Microsoft.Authorization/roleDefinitions/r" }
  }
  mock_data "azurerm_resources" {
    defaults = { resources = [{ id = "/aks-vnet", name = "", type = "", location = "", resource_group_name = "", tags = {} }] }
  }
  mock_resource "azurerm_kubernetes_cluster" {
    defaults = {
      id                     = "/subscriptions/0/resourceGroups/g/providers/Microsoft.ContainerService/managedClusters/c"
      node_resource_group_id = "/subscriptions/0/resourceGroups/nodes"
      oidc_issuer_url        = "https://issuer.test/"
      kube_config = [{
        host = "https://api.test", cluster_ca_certificate = "Y2E=", client_certificate = "Y2VydA==", client_key = "a2V5", username = "", password = ""
      }]
    }
  }
}

variables {
  name                = "weft"
  resource_group_name = "g"
  location            = "westeurope"
  image               = { repository = "registry.test/weft" }
}

run "one_variable_sets_the_range_whatever_the_values_say" {
  command = plan
  variables {
    pod_cidr = "100.64.0.0/16"
    values   = ["podCIDRs: [10.1.0.0/16]"]
  }
  assert {
    condition     = yamldecode(reverse(output.values)[0]).podCIDRs == ["100.64.0.0/16"]
    error_message = "The release has another range."
  }
  assert {
    condition     = length(output.network_ids) == 0 && output.kubernetes.client_key == "key"
    error_message = "Expected no network, and a client certificate."
  }
}

run "the_mtu_reaches_the_release" {
  command = plan
  variables { mtu = 3900 }
  assert {
    condition     = contains(output.values, yamlencode({ mtu = 3900 }))
    error_message = "The release has no MTU."
  }
}

run "an_mtu_that_no_nic_carries_is_refused" {
  command = plan
  variables { mtu = 9001 }
  expect_failures = [var.mtu]
}

run "a_created_network_is_output_and_used_by_pools" {
  command = plan
  variables {
    private               = true
    entra_admin_group_ids = ["00000000-0000-0000-0000-000000000002"]
    pools                 = { work = { vm_size = "Standard_D8s_v5", max_count = 5 } }
    network = {
      subnets = { nodes = { cidr = "10.224.0.0/16" }, api_server = { cidr = "10.225.0.0/28" } }
      egress  = { next_hop = "10.1.0.4" }
    }
  }
  assert {
    condition     = keys(output.network_ids) == ["api_server_subnet", "nodes_subnet", "route_table", "vnet"]
    error_message = "An id is missing."
  }
  assert {
    condition     = azurerm_kubernetes_cluster_node_pool.this["work"].vnet_subnet_id == output.network_ids.nodes_subnet
    error_message = "The pool is in another subnet."
  }
  assert {
    condition     = output.kubernetes.client_key == null && output.kubernetes.exec.command == "kubelogin"
    error_message = "An Entra-only cluster has no client certificate."
  }
}

run "two_networks_are_refused" {
  command = plan
  variables {
    network          = {}
    existing_network = { cidrs = [], ids = {} }
  }
  expect_failures = [var.existing_network]
}

run "the_cluster_alone" {
  command = plan
  module { source = "./modules/cluster" }
  variables {
    pod_cidr = "100.64.0.0/16"
    network_ids = {
      nodes_subnet      = "/subscriptions/0/resourceGroups/g/providers/Microsoft.Network/virtualNetworks/v/subnets/n"
      api_server_subnet = "/subscriptions/0/resourceGroups/g/providers/Microsoft.Network/virtualNetworks/v/subnets/a"
      route_table       = "/subscriptions/0/resourceGroups/g/providers/Microsoft.Network/routeTables/t"
      vnet              = "/subscriptions/0/resourceGroups/g/providers/Microsoft.Network/virtualNetworks/v"
    }
  }
  assert {
    condition = alltrue([
      for profile in azurerm_kubernetes_cluster.this.network_profile :
      profile.network_plugin == "none" && profile.pod_cidr == "100.64.0.0/16" && profile.outbound_type == "userDefinedRouting"
    ])
    error_message = "The network profile is wrong."
  }
  assert {
    condition     = endswith(azurerm_kubernetes_cluster.this.api_server_access_profile[0].subnet_id, "/a")
    error_message = "The API server is in another subnet."
  }
  assert {
    condition     = keys(azurerm_role_assignment.network) == ["api_server_subnet", "nodes_subnet", "route_table"]
    error_message = "A public cluster needs its subnets and routes, and not the whole VNet."
  }
}

run "the_network_alone" {
  command = plan
  module { source = "./modules/network" }
  variables {
    subnets = {
      nodes = {
        cidr              = "10.224.0.0/16"
        service_endpoints = ["Microsoft.Storage"]
        security_group    = { id = "/subscriptions/0/resourceGroups/g/providers/Microsoft.Network/networkSecurityGroups/n" }
      }
      api_server = { cidr = "10.225.0.0/28" }
      database   = { cidr = "10.225.1.0/24", delegation = "Microsoft.DBforPostgreSQL/flexibleServers" }
    }
  }
  assert {
    condition = { for name, subnet in azurerm_subnet.this : name => join("", subnet.delegation[*].service_delegation[0].name) } == {
      nodes      = ""
      api_server = "Microsoft.ContainerService/managedClusters"
      database   = "Microsoft.DBforPostgreSQL/flexibleServers"
    }
    error_message = "The delegations are wrong."
  }
  assert {
    condition     = keys(azurerm_subnet_network_security_group_association.this) == ["nodes"]
    error_message = "The security group is on another subnet."
  }
}

run "a_subnet_outside_the_vnet_is_refused" {
  command = plan
  module { source = "./modules/network" }
  variables { subnets = { nodes = { cidr = "10.240.0.0/16" } } }
  expect_failures = [var.subnets]
}

run "a_small_api_server_subnet_is_refused" {
  command = plan
  module { source = "./modules/network" }
  variables { subnets = { nodes = { cidr = "10.224.0.0/16" }, api_server = { cidr = "10.225.0.0/29" } } }
  expect_failures = [var.subnets]
}

run "neighbouring_ranges_pass" {
  command = plan
  module { source = "./modules/ranges" }
  variables { ranges = { a = "10.224.0.0/12", b = "10.240.0.0/16", c = "172.29.0.0/16" } }
}

run "a_range_inside_another_is_refused" {
  command = plan
  module { source = "./modules/ranges" }
  variables { ranges = { a = "10.224.0.0/12", b = "10.239.255.0/24" } }
  expect_failures = [output.ranges]
}

run "a_range_that_covers_a_reserved_one_is_refused" {
  command = plan
  module { source = "./modules/ranges" }
  variables { ranges = { a = "172.16.0.0/12" } }
  expect_failures = [output.ranges]
}

run "the_overlay_has_no_identity_whatever_the_values_say" {
  command = plan
  variables { values = ["config: {ipam: vnet, policy: {reject: true}}"] }
  assert {
    condition     = output.azure_identity == null && yamldecode(reverse(output.values)[0]).config == { ipam = "overlay" }
    error_message = "Expected the overlay, with no cloud credentials."
  }
}

run "vnet_addresses_in_the_network_of_aks" {
  command = plan
  variables { ipam = "vnet" }
  assert {
    condition     = yamldecode(reverse(output.values)[0]) == { podCIDRs = ["10.224.0.0/16"], config = { ipam = "vnet" } }
    error_message = "Expected the range of the subnet that AKS makes."
  }
}

run "vnet_addresses_in_a_created_network" {
  command = plan
  variables {
    ipam    = "vnet"
    network = { subnets = { nodes = { cidr = "10.226.0.0/20" }, pods = { cidr = "10.228.0.0/20" } } }
    pod_networks = [
      for name in ["apps", "batch"] : {
        name         = name
        nodeSelector = { "kubernetes.azure.com/agentpool" = name }
        subnet       = "10.228.0.0/20"
        subnetID     = "/subscriptions/0/resourceGroups/g/providers/Microsoft.Network/virtualNetworks/v/subnets/pods"
      }
    ]
  }
  assert {
    condition     = yamldecode(reverse(output.values)[0]).podCIDRs == ["10.226.0.0/20"]
    error_message = "Expected the range of the nodes' subnet."
  }
  assert {
    condition     = keys(local.pod_subnet_ids) == ["10.228.0.0/20"] && length(output.aks_network_ids) == 0
    error_message = "Expected one grant for the shared subnet, and no network from AKS."
  }
}

run "vnet_addresses_in_an_existing_network" {
  command = plan
  variables {
    ipam             = "vnet"
    existing_network = { cidrs = ["10.8.0.0/16"], nodes_cidr = "10.8.16.0/20", ids = { nodes_subnet = "/subscriptions/0/resourceGroups/g/providers/Microsoft.Network/virtualNetworks/v/subnets/n" } }
  }
  assert {
    condition     = yamldecode(reverse(output.values)[0]).podCIDRs == ["10.8.16.0/20"]
    error_message = "Expected the range of the nodes' subnet."
  }
}

run "vnet_addresses_need_the_range_of_an_existing_subnet" {
  command = plan
  variables {
    ipam             = "vnet"
    existing_network = { cidrs = ["10.8.0.0/16"], ids = { nodes_subnet = "/subscriptions/0/resourceGroups/g/providers/Microsoft.Network/virtualNetworks/v/subnets/n" } }
  }
  expect_failures = [var.ipam]
}

run "an_unknown_ipam_is_refused" {
  command = plan
  variables { ipam = "VNet" }
  expect_failures = [var.ipam]
}

run "pod_networks_are_refused_in_the_overlay" {
  command = plan
  variables { pod_networks = [{ name = "a", nodeSelector = {}, subnet = "10.228.0.0/20", subnetID = "/subscriptions/0/resourceGroups/g/providers/Microsoft.Network/virtualNetworks/v/subnets/p" }] }
  expect_failures = [var.pod_networks]
}

run "the_identity_alone" {
  command = plan
  module { source = "./modules/identity" }
  variables {
    oidc_issuer_url        = "https://issuer.test/"
    node_resource_group_id = "/subscriptions/0/resourceGroups/nodes"
    subnet_ids             = { nodes = "/subscriptions/0/resourceGroups/g/providers/Microsoft.Network/virtualNetworks/v/subnets/n" }
  }
  assert {
    condition     = azurerm_federated_identity_credential.this.issuer == "https://issuer.test/"
    error_message = "The identity trusts another issuer."
  }
  assert {
    condition     = [for grant in azurerm_role_assignment.this : grant.scope] == [var.node_resource_group_id, var.subnet_ids.nodes]
    error_message = "Expected grants on the nodes and their subnet, and nowhere else."
  }
  assert {
    condition = [for action in azurerm_role_definition.this.permissions[0].actions : action if !can(regex("/(read|join[A-Za-z]*/action)$", action))] == [
      "Microsoft.Compute/virtualMachineScaleSets/virtualMachines/write",
      "Microsoft.Network/networkInterfaces/write",
    ]
    error_message = "The role may change something other than instances and NICs."
  }
  assert {
    condition = length(setsubtract(
      ["Microsoft.Compute/virtualMachines/read", "Microsoft.Network/networkInterfaces/read", "Microsoft.Network/locations/operations/read"],
      azurerm_role_definition.this.permissions[0].actions,
    )) == 0
    error_message = "The role cannot find a single VM's NIC, or follow a write to it."
  }
}

run "public_ingress_behind_a_firewall_is_refused" {
  command = plan
  variables {
    network = { egress = { next_hop = "10.1.0.4" } }
    ingress = true
  }
  expect_failures = [var.ingress]
}

run "public_ingress_by_values_with_an_existing_route_table_is_refused" {
  command = plan
  variables {
    values = ["ingress: {enabled: true}", "ingress: {replicas: 3}", "config: {}"]
    existing_network = {
      cidrs = ["10.8.0.0/16"]
      ids = {
        nodes_subnet = "/subscriptions/0/resourceGroups/g/providers/Microsoft.Network/virtualNetworks/v/subnets/n"
        route_table  = "/subscriptions/0/resourceGroups/g/providers/Microsoft.Network/routeTables/t"
      }
    }
  }
  expect_failures = [var.ingress]
}

run "internal_ingress_behind_a_firewall_passes" {
  command = plan
  variables {
    network = { egress = { next_hop = "10.1.0.4" } }
    ingress = true
    values = [
      "ingress: {service: {annotations: {service.beta.kubernetes.io/azure-load-balancer-internal: 'true'}}}",
      "ingress: {service: {annotations: {other: text}, loadBalancerSourceRanges: [10.0.0.0/8]}}",
    ]
  }
}

run "ingress_that_values_turn_off_passes_behind_a_firewall" {
  command = plan
  variables {
    network = { egress = { next_hop = "10.1.0.4" } }
    ingress = true
    values  = ["ingress: {enabled: false}"]
  }
}

run "public_ingress_without_a_firewall_passes" {
  command = plan
  variables {
    network = {}
    ingress = true
  }
}

run "ubuntu_follows_the_kubernetes_version" {
  command = plan
  variables {
    pools = { a = { vm_size = "Standard_D8s_v5" }, b = { vm_size = "Standard_D8s_v5", os_sku = "AzureLinux" } }
  }
  assert {
    condition     = [for pool in azurerm_kubernetes_cluster_node_pool.this : pool.os_sku] == ["Ubuntu", "AzureLinux"]
    error_message = "A pool is pinned to a release, or lost its own choice."
  }
}

run "kubernetes_1_34_gets_ubuntu_24_04" {
  command = plan
  module { source = "./modules/cluster" }
  variables { kubernetes_version = "1.34.3" }
  assert {
    condition     = azurerm_kubernetes_cluster.this.default_node_pool[0].os_sku == "Ubuntu2404"
    error_message = "The nodes would run Ubuntu 22.04."
  }
}

run "an_old_preview_api_is_warned_of" {
  command = plan
  module { source = "./modules/preview-api" }
  variables { api_version = "2025-10-02-preview" }
  expect_failures = [check.age]
}

run "a_new_preview_api_passes" {
  command = plan
  module { source = "./modules/preview-api" }
  variables { api_version = "2200-01-02-preview" }
}

# These come last, since they leave a state.
run "the_network_of_aks_is_output" {
  variables { ipam = "vnet" }
  assert {
    condition     = output.aks_network_ids == { vnet = "/aks-vnet", nodes_subnet = "/aks-vnet/subnets/aks-subnet" }
    error_message = "The network that AKS made is not output."
  }
}

run "a_cluster_is_made" {
  module { source = "./modules/cluster" }
  variables {
    network_ids    = { nodes_subnet = "/subscriptions/0/resourceGroups/g/providers/Microsoft.Network/virtualNetworks/v/subnets/n" }
    pod_subnet_ids = { pods = "/subscriptions/0/resourceGroups/g/providers/Microsoft.Network/virtualNetworks/v/subnets/p" }
  }
  assert {
    condition     = output.pod_cidr == "10.244.0.0/16" && keys(azurerm_role_assignment.network) == ["nodes_subnet", "pods"]
    error_message = "Expected the default range, and grants on both subnets."
  }
}

run "a_changed_pod_cidr_is_refused" {
  command = plan
  module { source = "./modules/cluster" }
  variables {
    network_ids    = { nodes_subnet = "/subscriptions/0/resourceGroups/g/providers/Microsoft.Network/virtualNetworks/v/subnets/n" }
    pod_subnet_ids = { pods = "/subscriptions/0/resourceGroups/g/providers/Microsoft.Network/virtualNetworks/v/subnets/p" }
    pod_cidr       = "100.64.0.0/16"
  }
  expect_failures = [output.pod_cidr]
}
