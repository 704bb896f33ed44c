"""weft-azure against the real API server, the real agent and the lab's ARM."""

import itertools
import json
import signal
import time

import pytest

from packaging_tools import render
from traffic import blocked, reaches, serve
from weft_azure import (
    COUNT,
    PATIENCE,
    PROBLEM,
    SECRET,
    add_pod,
    bind,
    command,
    metric,
    note,
    reported,
    run_agent,
    start,
    stocked,
)
from weftlab import azure, plan, programs, wait_for
from weftlab.azure_network import SUBNETS

pytestmark = pytest.mark.lab(nodes=2, ipam="vnet", vnet_addresses=0, install=False)


@pytest.fixture
def cloud(lab):
    """node1 is a scale-set instance. node2 is a VM with a NIC of its own."""
    for node in lab.nodes:
        lab.patch("Node", node, {"metadata": {"annotations": {COUNT: None, PROBLEM: None}}})
    emulator = azure.Azure(lab)
    emulator.register("node1")
    emulator.register("node2", standalone=True)
    return emulator


@pytest.mark.parametrize("count", [20, pytest.param(200, marks=pytest.mark.slow)])
def test_an_empty_node_fills_up_under_throttling_and_a_competing_writer(make_lab, count):
    lab = make_lab(nodes=1, ipam="vnet", vnet_addresses=0, install=False)
    cloud = azure.Azure(lab)
    machine = cloud.register("node1")
    cloud.write_burst, cloud.write_refill_seconds = 1, 3
    joined = []

    def join_a_pool(nic):
        joined.append({"id": f"pool-{len(joined)}"})
        nic["ipConfigurations"][0]["properties"]["loadBalancerBackendAddressPools"].append(
            joined[-1]
        )
        nic["fieldFromTheFuture"] = {"kept": [1.5, None]}

    def come_between_read_and_write(call):
        if call.method == "PUT" and len(cloud.writes()) % 4 == 0:
            cloud.edit("node1", join_a_pool)
        if call.method == "PUT" and len(cloud.writes()) == 1:
            machine.paid_until = time.monotonic() + cloud.write_refill_seconds

    cloud.hook = come_between_read_and_write
    run_agent(lab, "node1")
    start(lab, batchSize=8 if count < 100 else 32)
    lab.agents.wait_until_ready("node1")
    pods = [add_pod(lab, f"shop/pod-{number}", "node1") for number in range(count)]

    assert len({pod.address() for pod in pods}) == count
    assert {pod.address() for pod in pods} <= set(machine.assigned.values())
    serve(lab, pods[-1], 80)
    assert reaches(lab, "outside", pods[-1].address(), 80).source == plan.OUTSIDE[0]
    nic = machine.nics["eth0"]
    assert nic["ipConfigurations"][0]["properties"]["loadBalancerBackendAddressPools"][1:] == joined
    assert nic["fieldFromTheFuture"] == {"kept": [1.5, None]}
    assert {200, 412, 429} == {call.status for call in cloud.writes()}
    for refused, following in itertools.pairwise(cloud.writes()):
        assert refused.status != 429 or following.status != 429, "Retry-After was not obeyed"


def test_both_kinds_of_vm_grow_in_batches(lab, cloud):
    start(lab)
    with lab.scope():
        for node in lab.nodes:
            stocked(lab, node, 8)
            bind(lab, node, 5)
        for node in lab.nodes:
            stocked(lab, node, 16)
    assert [call.status for call in cloud.writes()] == [200] * 4
    assert all("If-Match" in call.headers for call in cloud.writes())

    reads = metric(lab, "weft_azure_reconciles_total", result="Succeeded")
    lab.patch("Node", "node1", {"status": {"nodeInfo": {"bootID": "rebooted"}}})
    wait_for(
        lambda: metric(lab, "weft_azure_reconciles_total", result="Succeeded") > reads, "a read"
    )
    assert len(cloud.writes()) == 4
    wait_for(lambda: metric(lab, "weft_azure_addresses") == 32, "the same addresses")


def test_the_pool_is_rebuilt_after_a_reimage(lab, cloud):
    machine = cloud.machines["node1"]
    start(lab)
    stocked(lab, "node1", 8)
    cloud.edit("node1", lambda nic: nic.update(ipConfigurations=nic["ipConfigurations"][:1]))
    assert not machine.assigned
    lab.patch("Node", "node1", {"status": {"nodeInfo": {"bootID": "reimaged"}}})
    wait_for(lambda: len(machine.assigned) == 8, "the new pool", PATIENCE)


@pytest.mark.parametrize("kind", ["managed", "workload", "secret"])
def test_each_kind_of_identity_works_and_empty_settings_are_unset(lab, cloud, kind, tmp_path):
    (tmp_path / "assertion").write_text(azure.ASSERTION + "\n")
    env = {**SECRET, "AZURE_FEDERATED_TOKEN_FILE": str(tmp_path / "assertion")}
    env |= {"AZURE_FEDERATED_TOKEN_FILE": ""} if kind != "workload" else {}
    env |= {"AZURE_CLIENT_SECRET": ""} if kind != "secret" else {}
    done = lab.run("node1", *command(lab, {"azure.clientID": ""}), "--dry-run", env=env)
    assert sorted(done.stdout.splitlines()) == [
        f"{node}: 0 pods, 0 addresses; would add 8" for node in lab.nodes
    ]
    tokens = {call.headers["Authorization"] for call in cloud.calls if call.method == "GET"}
    assert [token.split(".")[0] for token in tokens] == [f"Bearer {kind}"]
    assert not cloud.writes() and not note(lab, "node1", COUNT)


def test_a_wrong_secret_is_named_but_not_shown(lab, cloud):
    env = {**SECRET, "AZURE_CLIENT_SECRET": "mistyped"}
    done = lab.run("node1", *command(lab, {}), "--dry-run", env=env, check=False)
    assert done.returncode == 1
    assert "AADSTS7000215" in done.stderr and "mistyped" not in done.stderr


def test_ipv6_for_pods_is_refused(lab, cloud):
    settings = {"podCIDRs": ",".join(plan.NODE_SUBNET)}
    done = lab.run("node1", *command(lab, settings), "--dry-run", env=SECRET, check=False)
    assert done.returncode == 1 and not cloud.calls
    assert f"{plan.NODE_SUBNET[1]}, but Azure gives a NIC only one IPv6 address" in done.stderr


def test_a_late_role_assignment_outlasts_the_first_token(lab, cloud):
    cloud.may_write, cloud.token_seconds = False, 4
    start(lab)
    reported(lab, "node1", "AzureAccessDenied", "AuthorizationFailed", nodes=2)
    wait_for(lambda: sum(call.method == "POST" for call in cloud.calls) > 2, "new tokens")
    cloud.may_write = True
    stocked(lab, "node1", 8)
    wait_for(lambda: not note(lab, "node1", PROBLEM), "the problem to clear")


def test_a_full_subnet_gives_what_it_has_and_says_so(lab, cloud):
    cloud.network.room_per_machine = 2
    start(lab)
    for node, machine in cloud.machines.items():
        stocked(lab, node, 2)
        assert len(machine.assigned) == 2
    reported(lab, "node1", "SubnetFull", "the subnet is full", nodes=2)
    cloud.network.room_per_machine = 100
    for node, machine in cloud.machines.items():
        wait_for(lambda node=node: not note(lab, node, PROBLEM), "the problem to clear", PATIENCE)
        assert len(machine.assigned) == int(note(lab, node, COUNT)) >= 4


def test_a_new_leader_does_not_count_what_a_failed_write_left(lab, cloud):
    machine = cloud.machines["node1"]
    configs = machine.nics["eth0"]["ipConfigurations"]
    properties = configs[0]["properties"] | {"primary": False}
    configs += [{"name": f"weft-{number}", "properties": properties} for number in range(8)]
    machine.state = "Failed"
    start(lab)
    wait_for(lambda: len(machine.assigned) == 8, "real addresses", PATIENCE)


def test_another_failure_after_a_full_subnet_takes_no_address_back(lab, cloud):
    cloud.network.room_per_machine = 4
    machine, end, given = cloud.machines["node1"], cloud._end, set()

    def end_badly_once(ended, operation):
        with cloud.lock:
            end(ended, operation)
            if ended is machine and machine.assigned and not given:
                given.update(machine.assigned)
                for config in machine.nics["eth0"]["ipConfigurations"]:
                    config["original"] = True
                cloud.network.room_per_machine = 100
                failure = {"status": "Failed", "error": {"code": "InternalExecutionError"}}
                cloud.operations[operation], machine.state = failure, "Failed"

    cloud._end = end_badly_once
    start(lab)
    wait_for(lambda: given, "the write that fits", PATIENCE)
    bind(lab, "node1", 5)
    wait_for(lambda: len(machine.assigned) > len(given), "more addresses", PATIENCE)
    configs = machine.nics["eth0"]["ipConfigurations"]
    assert {name for _, name in given} <= {it["name"] for it in configs if "original" in it}


@pytest.mark.slow
def test_a_nic_that_stays_busy_is_reported(lab, cloud):
    cloud.machines["node1"].state = "Updating"
    start(lab)
    reported(lab, "node1", "AzureRequestFailed", "another operation is under way")


def test_the_limit_of_a_nic_is_reported(lab, cloud):
    bind(lab, "node1", 1)
    start(lab, spareAddresses=255)
    stocked(lab, "node1", 255)
    reported(lab, "node1", "AddressLimitReached", "256 addresses")


def test_a_token_is_not_sent_to_another_host(lab, cloud):
    elsewhere = {"Azure-AsyncOperation": f"{azure.URL}0/operation", "Retry-After": "1"}
    cloud.hook = lambda call: (200, {}, elsewhere) if call.method == "PUT" else None
    start(lab)
    wait_for(lambda: "on another host" in note(lab, "node1", PROBLEM), "the refusal", PATIENCE)


def test_one_replica_leads_and_the_other_takes_over(lab, cloud):
    first = start(lab, leaseDuration="9s")
    stocked(lab, "node1", 8)
    start(lab, "node2", leaseDuration="9s")
    wait_for(lambda: metric(lab, "weft_azure_nodes", "node2") == 2, "the second replica")
    assert metric(lab, "weft_azure_leader") + metric(lab, "weft_azure_leader", "node2") <= 1
    lab.stop_daemon("node1", first, signal.SIGKILL)
    bind(lab, "node1", 5)
    stocked(lab, "node1", 16)
    assert metric(lab, "weft_azure_leader", "node2") == 1


def test_a_pod_subnets_security_group_blocks_pods_but_not_their_node(make_lab):
    lab = make_lab(ipam="vnet", dual_stack=True, vnet_addresses=0, install=False)
    lab.add_pod_nic("node1")
    cloud = azure.Azure(lab)
    for node in lab.nodes:
        cloud.register(node)
    network = {
        "name": "apps",
        "subnet": plan.POD_SUBNET[0],
        "subnetID": SUBNETS["eth1"].upper(),
        "securityGroupID": cloud.network.security_group("apps", deny_tcp=[22]),
    }
    settings = {"vnet.podNetworks": json.dumps([network]), "podCIDRs": plan.NODE_SUBNET[0]}
    run_agent(lab, "node1", **settings)
    start(lab, **settings)
    lab.agents.wait_until_ready("node1")
    pod = add_pod(lab, "shop/web", "node1")
    for host in (pod, "node1"):
        serve(lab, host, 22, 80)
    reaches(lab, "outside", pod.address(), 80)
    blocked(lab, "outside", pod.address(), 22)
    reaches(lab, "outside", lab.address("node1"), 22)
    assert {nic for nic, _ in cloud.machines["node1"].assigned} == {"eth1"}
    reported(lab, "node2", "PodNICMissing", "no NIC")
    assert not cloud.machines["node2"].assigned


@pytest.mark.parametrize("identity", ["workload", "managed", "secret"])
def test_the_charts_settings_and_role_are_enough(lab, cloud, identity):
    programs.install("kubelet")
    values = {"tenantID": azure.TENANT, "clientID": azure.CLIENT, "secretName": "azure"}
    items = render(
        {"config": {"ipam": "vnet"}, "azure": {"enabled": True, "identity": identity, **values}}
    )
    lab.apply([item for name, item in items.items() if name.endswith("/weft-azure")])
    pod = items["Deployment/weft-azure"]["spec"]["template"]
    config = lab.path("node1", "/run/weft-azure.json")
    config.write_text(pod["metadata"]["annotations"]["weft.io/config"])
    lab.path("node1", "/run/azure").mkdir(exist_ok=True)
    for name, text in {"token": azure.ASSERTION, "clientSecret": azure.SECRET}.items():
        lab.path("node1", f"/run/azure/{name}").write_text(text)
    account = "/api/v1/namespaces/kube-system/serviceaccounts/weft-azure/token"
    token = lab.api.request("POST", account, {"spec": {}})["status"]["token"]
    kubeconfig = lab.control.write_kubeconfig("weft-azure", {"token": token})

    program, *overrides = command(lab, {"kubeconfig": kubeconfig})
    lab.start_daemon("node1", identity, program, "--config=/run/weft-azure.json", *overrides)
    lab.defer(lambda: lab.stop_daemon("node1", identity, signal.SIGTERM))
    stocked(lab, "node1", 8)
    assert cloud.writes()[0].headers["Authorization"].startswith(f"Bearer {identity}.")
    for verb, resource in (("delete", "pods"), ("watch", "leases.coordination.k8s.io")):
        kubectl = (programs.find("kubectl"), "--kubeconfig", kubeconfig, "-n", "kube-system")
        lab.run("node1", *kubectl, "auth", "can-i", verb, resource)
