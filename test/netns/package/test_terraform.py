"""The Terraform module against the real providers' schemas. Nothing reaches Azure."""

import json
import shutil

import pytest

from packaging_tools import Tofu, render

pytestmark = [pytest.mark.slow, pytest.mark.lab(control="files", nodes=0, dataplane="none")]


@pytest.fixture(scope="module")
def tofu(lab, tmp_path_factory):
    return Tofu(lab, tmp_path_factory.mktemp("tofu"))


@pytest.fixture(scope="module")
def messages(tofu):
    """What `tofu test` says about the module's own tests."""
    tofu.init(".")
    output = tofu(".", "test", "-json", "-verbose", check=False).stdout
    return [json.loads(line) for line in output.splitlines()]


def plan_of(messages, run):
    (plan,) = (m["test_plan"] for m in messages if "test_plan" in m and m["@testrun"] == run)
    return plan


def output_of(messages, run, name):
    return plan_of(messages, run)["output_changes"][name]["after"]


def rendered(messages, run, folder):
    arguments = []
    for i, document in enumerate(output_of(messages, run, "values")):
        (folder / f"{i}.yaml").write_text(document)
        arguments += ["-f", folder / f"{i}.yaml"]
    return render(None, *arguments)


def config_of(workload):
    return json.loads(workload["spec"]["template"]["metadata"]["annotations"]["weft.io/config"])


def test_the_modules_own_tests_pass(tofu, messages):
    tofu(".", "fmt", "-check", "-recursive")
    assert [m["diagnostic"] for m in messages if "diagnostic" in m] == []
    assert messages[-1]["@message"] == "Success! 32 passed, 0 failed."


def test_the_chart_takes_the_overlays_values(messages, tmp_path):
    items = rendered(messages, "the_overlay_has_no_identity_whatever_the_values_say", tmp_path)
    agent = config_of(items["DaemonSet/weft"])
    assert (agent["ipam"], agent["podCIDRs"]) == ("overlay", ["10.244.0.0/16"])
    assert agent["policy"]["reject"] is True
    assert "Deployment/weft-azure" not in items


def test_the_chart_takes_the_values_of_vnet_mode(messages, tmp_path):
    items = rendered(messages, "vnet_addresses_in_a_created_network", tmp_path)
    agent, controller = map(config_of, (items["DaemonSet/weft"], items["Deployment/weft-azure"]))
    assert agent["ipam"] == "vnet"
    for config in (agent, controller):
        assert config["podCIDRs"] == ["10.226.0.0/20"]
        assert [network["name"] for network in config["vnet"]["podNetworks"]] == ["apps", "batch"]
    identity = output_of(messages, "vnet_addresses_in_a_created_network", "azure_identity")
    assert controller["azure"]["tenantID"] == identity["tenant_id"]
    assert controller["azure"]["clientID"] == identity["client_id"]


def test_the_identity_trusts_the_token_that_the_chart_projects(messages, tmp_path):
    run = "vnet_addresses_in_the_network_of_aks"
    plan = plan_of(messages, run)
    planned_values = {item["type"]: item["change"]["after"] for item in plan["resource_changes"]}
    trust = planned_values["azurerm_federated_identity_credential"]
    deployment = rendered(messages, run, tmp_path)["Deployment/weft-azure"]
    pod = deployment["spec"]["template"]["spec"]
    namespace = planned_values["helm_release"]["namespace"]
    assert trust["subject"] == f"system:serviceaccount:{namespace}:{pod['serviceAccountName']}"
    (volume,) = (volume for volume in pod["volumes"] if "projected" in volume)
    (source,) = volume["projected"]["sources"]
    assert trust["audience"] == [source["serviceAccountToken"]["audience"]]
    assert trust["issuer"] == "https://issuer.test/"


PULL_RUN = """
run "pull" {
  command = plan
  variables { registry_ids = ["%s"] }
}
"""


def test_nodes_may_pull_from_a_registry_with_or_without_abac(tofu):
    """A mock cannot compute the kubelet's identity, so a copy of the module has a fixed one."""
    copy = tofu.root.with_name("pull")
    shutil.copytree(tofu.root, copy, ignore=shutil.ignore_patterns(".terraform*"))
    kubelet = "00000000-0000-0000-0000-000000000003"
    registry = (
        "/subscriptions/0/resourceGroups/g/providers/Microsoft.ContainerRegistry/registries/r"
    )
    main, tests = copy / "modules/cluster/main.tf", copy / "tests/module.tftest.hcl"
    computed = "azurerm_kubernetes_cluster.this.kubelet_identity[0].object_id"
    main.write_text(main.read_text().replace(computed, f'"{kubelet}"'))
    tests.write_text(tests.read_text().split('\nrun "')[0] + PULL_RUN % registry)
    tofu.init(copy)
    output = tofu(copy, "test", "-json", "-verbose").stdout
    plan = plan_of(map(json.loads, output.splitlines()), "pull")
    planned = (item["change"]["after"] for item in plan["resource_changes"])
    grants = [item for item in planned if item.get("scope") == registry]
    assert {grant["role_definition_name"]: grant["principal_id"] for grant in grants} == {
        "AcrPull": kubelet,
        "Container Registry Repository Reader": kubelet,
    }


POD_SUBNET_POOL = """
module "apps" {
  source         = "./pool"
  name           = "apps"
  cluster_id     = module.aks.cluster_id
  node_subnet_id = module.aks.network_ids.nodes_subnet
  pod_subnet     = { id = module.aks.network_ids.pods_subnet, cidr = "10.228.0.0/20" }
}

module "aks" {
  source              = "./.."
  name                = "shop"
  resource_group_name = "shop"
  location            = "westeurope"
  image               = { repository = "weft" }
  ipam                = "vnet"
  pod_networks        = [module.apps.pod_network]
  network = { subnets = { nodes = { cidr = "10.224.0.0/16" }, pods = { cidr = "10.228.0.0/20" } } }
}
"""


def test_a_pod_subnet_pool_fits_the_module_without_a_cycle(tofu):
    """With no azapi provider to be had, a built-in resource holds the pool's arguments."""
    pool = shutil.copytree(tofu.root / "modules/pod-subnet-pool", tofu.root / "both/pool")
    shutil.copytree(tofu.root / "modules/preview-api", tofu.root / "both/preview-api")
    (pool / "versions.tf").unlink()
    head, rest = (pool / "main.tf").read_text().split('resource "azapi_resource" "pool" {\n')
    arguments, tail = rest.split("\n}\n", 1)
    stand_in = f'resource "terraform_data" "pool" {{\n  input = {{\n{arguments}\n  }}\n}}\n'
    (pool / "main.tf").write_text(head + stand_in + tail)
    (pool.parent / "main.tf").write_text(POD_SUBNET_POOL)
    tofu(".", "fmt", "-recursive", "both")
    tofu.init("both")
    assert "The configuration is valid." in tofu("both", "validate").stdout


@pytest.mark.parametrize(
    "example",
    [
        "minimal",
        "existing-vnet",
        "private",
        "egress-gateway",
        "environments/staging",
        "environments/production",
    ],
)
def test_an_example_is_valid(tofu, example):
    tofu.init(f"examples/{example}")
    assert "The configuration is valid." in tofu(f"examples/{example}", "validate").stdout
