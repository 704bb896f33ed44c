"""What weft-azure and the agent do together: give addresses back, and recover lost ones."""

import signal
import types

import pytest

from traffic import reaches, serve
from weft_azure import PATIENCE, PROBLEM, add_pod, bind, note, reported, run_agent, start, stocked
from weftlab import azure, manifests, plan, wait_for

pytestmark = pytest.mark.lab(nodes=2, ipam="vnet", vnet_addresses=0, install=False)

REQUEST, REQUEST_ID = "weft.io/release", "weft.io/release-id"
LEASES = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases"
LABEL = "weft.io/block"
FAST = {"vnet.refreshInterval": "250ms"}
SMALL = {"spareAddresses": 1, "batchSize": 4, "releaseDelay": "1s"}
INSTANCE, VM = "node1", "node2"
both_kinds = pytest.mark.parametrize("node", [INSTANCE, VM], ids=["instance", "vm"])


@pytest.fixture
def node():
    return INSTANCE


@pytest.fixture
def cloud(lab, node):
    keys = lab.get("Node", node)["metadata"].get("annotations", {})
    lab.patch("Node", node, {"metadata": {"annotations": dict.fromkeys(keys)}})
    lab.api.request("DELETE", f"{LEASES}?labelSelector={LABEL}")
    for name in ("imds", "ipam"):
        lab.path(node, f"/run/weft/{name}.json").unlink(missing_ok=True)
    emulator = azure.Azure(lab)
    emulator.register(INSTANCE)
    emulator.register(VM, standalone=True)
    return emulator


def on_nic(machine):
    return set(machine.assigned.values())


def offered(lab, node):
    blocks = lab.agent_request(node, "GET", "/v1/ipam")[1]["blocks"]
    return {block["cidr"].partition("/")[0] for block in blocks}


def requested(lab, node, count):
    wait_for(lambda: len(note(lab, node, REQUEST).split()) == count, "the request", PATIENCE)
    return set(note(lab, node, REQUEST).split())


def write_lease(lab, node, holder, annotations):
    metadata = {"name": f"weft-vnet-{node}", "labels": {LABEL: ""}, "annotations": annotations}
    lab.api.request("DELETE", f"{LEASES}?labelSelector={LABEL}")
    lab.api.request("POST", LEASES, {"metadata": metadata, "spec": {"holderIdentity": holder}})


def report_missing(lab, node, address, nic):
    write_lease(lab, node, node, {"weft.io/missing": address, "weft.io/missing-from": nic})


def read_twice(cloud):
    def listings():
        return sum("/networkInterfaces?" in call.path for call in list(cloud.calls))

    count = listings()
    wait_for(lambda: listings() >= count + 2, "two more syncs", PATIENCE)


def start_both(lab, node, **settings):
    run_agent(lab, node, **FAST)
    unit = start(lab, **SMALL | settings)
    lab.agents.wait_until_ready(node)
    return unit


def restart_with_a_surplus(lab, unit):
    lab.stop_daemon(INSTANCE, unit, signal.SIGTERM)
    return start(lab, **SMALL)


@both_kinds
def test_a_surplus_goes_back_but_no_address_in_use(lab, node, cloud):
    machine = cloud.machines[node]
    unit = start_both(lab, node, batchSize=8)
    wait_for(lambda: len(offered(lab, node)) == 8, "the agent's pool", PATIENCE)

    # The last two addresses would go first. Only the agent knows that one of them is in use.
    pods = [lab.add_pod(f"shop/pod-{n}", node, publish=n != 6) for n in range(8)]
    *others, hidden, published = pods
    for pod in others:
        lab.delete_pod(pod)
    restart_with_a_surplus(lab, unit)
    wait_for(lambda: len(on_nic(machine)) <= 5, "the surplus to go", PATIENCE)
    lab.pods.publish(hidden)
    lab.patch("Node", node, {"status": {"nodeInfo": {"bootID": "read-again"}}})
    stocked(lab, node, 4)
    for pod in (hidden, published):
        serve(lab, pod, 80)
        reaches(lab, "outside", pod.address(), 80)
    wait_for(lambda: offered(lab, node) == on_nic(machine), "the agent's pool", PATIENCE)

    # Azure hands the same addresses out again, and then the agent must use them.
    bind(lab, node, 3)
    wait_for(lambda: len(offered(lab, node)) == 8, "the pool to grow again", PATIENCE)


def test_nothing_is_taken_without_an_answer_to_this_request(lab, node, cloud):
    machine = cloud.machines[node]
    start(lab, **SMALL, resyncInterval="1s")
    with lab.scope():
        bind(lab, node, 4)
        stocked(lab, node, 8)
    addresses = " ".join(requested(lab, node, 4))

    def answer(holder, request_id):
        write_lease(lab, node, holder, {REQUEST: addresses, REQUEST_ID: str(request_id)})

    request_id = int(note(lab, node, REQUEST_ID))
    for wrong in ((), (node, request_id - 1), (VM, request_id)):
        if wrong:
            answer(*wrong)
        read_twice(cloud)
        assert len(on_nic(machine)) == 8
    answer(node, request_id)
    stocked(lab, node, 4)


def test_agreed_addresses_stay_unused_across_a_restart_until_they_are_needed(lab, node, cloud):
    machine = cloud.machines[node]
    unit = start_both(lab, node, batchSize=8)
    wait_for(lambda: len(offered(lab, node)) == 8, "the agent's pool", PATIENCE)
    cloud.may_write = False
    unit = restart_with_a_surplus(lab, unit)
    agreed = requested(lab, node, 4)
    wait_for(lambda: note(lab, node, PROBLEM), "the attempt to remove them", PATIENCE)
    assert offered(lab, node) == on_nic(machine) - agreed

    # The new agent finds no request on its Node, as if it had read that from an old cache.
    lab.stop_daemon(INSTANCE, unit, signal.SIGTERM)
    lab.patch("Node", node, {"metadata": {"annotations": {REQUEST: None, REQUEST_ID: None}}})
    lab.restart_agent(node, FAST)
    assert offered(lab, node) == on_nic(machine) - agreed

    bind(lab, node, 4)
    start(lab, **SMALL)
    wait_for(lambda: len(offered(lab, node)) == 8, "the request to be withdrawn", PATIENCE)


def test_a_removed_address_is_not_used_while_imds_still_lists_it(lab, node, cloud, monkeypatch):
    machine = cloud.machines[node]
    unit = start_both(lab, node, batchSize=8)
    wait_for(lambda: len(offered(lab, node)) == 8, "the agent's pool", PATIENCE)
    before = on_nic(machine)
    with monkeypatch.context() as lagging:
        lagging.setattr(lab.fabric, "unassign", lambda *_, **__: None)
        restart_with_a_surplus(lab, unit)
        stocked(lab, node, 4)
    gone = before - on_nic(machine)
    lab.defer(lambda: lab.fabric.unassign(node, *gone))
    assert requested(lab, node, 4) == gone
    assert offered(lab, node) == on_nic(machine)


def test_a_removal_that_may_land_late_is_not_withdrawn(lab, node, cloud):
    machine = cloud.machines[node]
    unit = start_both(lab, node, batchSize=8)
    wait_for(lambda: len(offered(lab, node)) == 8, "the agent's pool", PATIENCE)
    cloud.hook = lambda call: azure.error(504, "GatewayTimeout") if call.method == "PUT" else None
    unit = restart_with_a_surplus(lab, unit)
    agreed = requested(lab, node, 4)
    wait_for(lambda: note(lab, node, PROBLEM), "the attempt to remove them", PATIENCE)
    lab.stop_daemon(INSTANCE, unit, signal.SIGTERM)
    cloud.hook = lambda _: None

    bind(lab, node, 4)
    old_id = note(lab, node, REQUEST_ID)
    start(lab, **SMALL | {"releaseDelay": "1h"})
    wait_for(lambda: note(lab, node, REQUEST_ID) != old_id, "the new leader's request", PATIENCE)
    assert set(note(lab, node, REQUEST).split()) == agreed
    stocked(lab, node, 12)
    wait_for(lambda: offered(lab, node) == on_nic(machine) - agreed, "other addresses", PATIENCE)


def test_a_node_cannot_give_away_the_addresses_of_another_nodes_machine(lab, node, cloud):
    provider = f"azure://{cloud.machines[node].id}"
    lab.apply(manifests.new("Node", "twin", spec={"providerID": provider}))
    bind(lab, node, 4)
    start(lab, **SMALL, resyncInterval="1s")
    stocked(lab, "twin", 8)
    reads = len(cloud.calls)
    wait_for(lambda: len(cloud.calls) >= reads + 8, "the delay to pass", PATIENCE)
    assert not note(lab, "twin", REQUEST)


def test_an_address_that_the_host_has_is_not_given_back(lab, node, cloud):
    machine = cloud.machines[node]
    unit = start_both(lab, node, batchSize=8)
    wait_for(lambda: len(offered(lab, node)) == 8, "the agent's pool", PATIENCE)
    address = machine.assigned["eth0", "weft-8"]
    lab.run(node, "ip", "address", "add", f"{address}/32", "dev", "eth0")
    lab.defer(lambda: lab.run(node, "ip", "address", "del", f"{address}/32", "dev", "eth0"))
    wait_for(lambda: address not in offered(lab, node), "the agent to notice", PATIENCE)
    restart_with_a_surplus(lab, unit)
    wait_for(lambda: len(on_nic(machine)) < 8, "the surplus to go", PATIENCE)
    assert address in on_nic(machine)


def test_a_role_that_cannot_list_addresses_still_adds_them(lab, node, cloud):
    cloud.may_list_addresses = False
    start(lab, **SMALL)
    with lab.scope():
        bind(lab, node, 4)
        stocked(lab, node, 8)
    reported(lab, node, "AzureAccessDenied", "networkInterfaces/read")
    bind(lab, node, 8)
    stocked(lab, node, 12)


def is_deleted(lab, pod):
    return "deletionTimestamp" in lab.get("Pod", pod.name)["metadata"]


def give_controller(lab, *pods):
    """Any owner will do, but the garbage collector must find it."""
    config = {"metadata": {"generateName": "owner-"}}
    made = lab.api.request("POST", "/api/v1/namespaces/shop/configmaps", config)["metadata"]
    owner = {"apiVersion": "v1", "kind": "ConfigMap", "controller": True}
    owner |= {"name": made["name"], "uid": made["uid"]}
    for pod in pods:
        lab.patch("Pod", pod.name, {"metadata": {"ownerReferences": [owner]}})


@pytest.mark.parametrize("state", ["Succeeded", "Failed"])
def test_a_list_that_lags_costs_no_pod_or_address(lab, node, cloud, state):
    machine = cloud.machines[node]
    unit = start_both(lab, node, releaseDelay="1h")
    pod = add_pod(lab, "shop/web", node)
    give_controller(lab, pod)
    lab.stop_daemon(INSTANCE, unit, signal.SIGTERM)
    lab.stop_daemon(node, "weftd", signal.SIGTERM)

    def lagging(call):
        if "/networkInterfaces?" not in call.path:
            return None
        reply = cloud.answer(call)
        del reply[1]["value"][0]["properties"]["ipConfigurations"][1:]
        return reply

    cloud.hook, machine.state = lagging, state
    if state == "Succeeded":
        report_missing(lab, node, pod.address(), lab.address(node))
    writes = len(cloud.writes())
    start(lab, **SMALL, resyncInterval="1s")
    read_twice(cloud)
    assert len(cloud.writes()) == writes and not is_deleted(lab, pod)
    run_agent(lab, node, **FAST)
    lab.agents.wait_until_ready(node)
    lab.delete_pod(pod)


def test_an_address_that_is_missed_on_another_nic_costs_no_pod(lab, node, cloud):
    pod = types.SimpleNamespace(name="shop/elsewhere")
    address = plan.vnet_pod_addresses(node, 4, 1, "eth1")[0]
    spec = {"nodeName": node, "containers": [{"name": "main", "image": "lab.test/pause:1"}]}
    lab.apply(manifests.new("Pod", pod.name, spec=spec))
    lab.patch("Pod", pod.name, {"status": {"podIP": address, "podIPs": [{"ip": address}]}})
    give_controller(lab, pod)
    report_missing(lab, node, address, plan.pick(plan.pod_nic_addresses(node), 4, node))
    start(lab, **SMALL, resyncInterval="1s")
    stocked(lab, node, 4)
    read_twice(cloud)
    assert not is_deleted(lab, pod)

    report_missing(lab, node, address, lab.address(node))
    wait_for(lambda: is_deleted(lab, pod), "the pod to be deleted", PATIENCE)


@both_kinds
def test_wiped_addresses_come_back_or_their_pods_are_recreated(lab, node, cloud):
    machine = cloud.machines[node]
    start_both(lab, node, releaseDelay="1h")
    kept, unlucky, bare = (add_pod(lab, f"shop/{name}", node) for name in ("a", "b", "c"))
    give_controller(lab, kept, unlucky)
    stocked(lab, node, 4)
    with cloud.lock:
        cloud.reapply_model(node)
        cloud.network.taken = {unlucky.address(), bare.address()}

    wait_for(lambda: is_deleted(lab, unlucky), "the pod to be deleted", PATIENCE)
    uid = lab.get("Pod", bare.name)["metadata"]["uid"]
    events = f"/api/v1/events?fieldSelector=reason=AddressLost,involvedObject.uid={uid}"
    wait_for(lambda: lab.api.request("GET", events)["items"], "the Event", PATIENCE)
    assert not is_deleted(lab, kept) and not is_deleted(lab, bare)
    assert list(machine.static_addresses().values()) == [kept.address()] * (node == VM)
    serve(lab, kept, 80)
    reaches(lab, "outside", kept.address(), 80)


def test_a_wiped_node_without_pods_is_restocked_at_once(lab, node, cloud):
    machine = cloud.machines[node]
    start_both(lab, node)
    stocked(lab, node, 4)
    cloud.reapply_model(node)
    wait_for(lambda: len(on_nic(machine)) == 4, "new addresses", PATIENCE)
