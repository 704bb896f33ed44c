"""Keys through the API server: joining, restarts, reboots and rotation."""

import json
import time

import pytest

from encrypted import ON, Tap, deploy, devices, rotate, state, steady, wait_until_complete
from overlay import PORT, connected, dropped, problems, send
from traffic import blocked, reaches, serve
from weftlab import LabError, manifests, wait_for, wireguard

LEASES = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases"

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["overlay", "vnet"])
def lab(request, module_lab):
    made = module_lab(control="api", ipam=request.param, dual_stack=True, settings=ON)
    wait_until_complete(made)
    return made


@pytest.fixture(scope="module")
def pods(lab):
    with lab.scope():
        yield deploy(lab)


def lease(lab, node):
    return lab.api.request("GET", f"{LEASES}/weft-key-{node}")


def key(lab, node):
    return state(lab, node)["publicKey"]


def wait_for_rotation(lab, node, old):
    def finished():
        now = state(lab, node)
        return now["publicKey"] != old and not now["rotating"]

    wait_for(finished, f"{node} to retire its key", 60)


def test_the_private_key_is_in_no_object_file_or_log(lab):
    (device,) = devices(lab, "node1")
    private, public = lab.run("node1", "wg", "show", device, "dump").stdout.split()[:2]
    assert public == key(lab, "node1")
    assert public in lease(lab, "node1")["metadata"]["annotations"].values()
    status = lab.agent_request("node1", "GET", "/v1/status")[1]
    assert private not in json.dumps([lease(lab, "node1"), status, lab.agent_log("node1")])
    found = lab.run("node1", "grep", "-rlF", "-D", "skip", "--", private, "/run/weft", check=False)
    assert (found.returncode, found.stdout) == (1, "")


def test_a_restart_and_a_handover_lose_no_packet_and_write_nothing(lab, pods):
    tap = Tap(lab, "node1")
    before = lease(lab, "node1")
    with steady(lab, pods) as streams:
        lab.kill_agent("node1")
        streams[0].advance()
        lab.start_agent("node1")
        streams[0].advance()
        # Another size causes a handover, as an upgrade does.
        lab.restart_agent("node1", {"tables.encrypted": 4096})
    assert lease(lab, "node1") == before
    assert tap.cleartext() == set()


def test_both_ends_rotate_at_once_and_then_again_with_no_packet_lost(lab, pods):
    tap = Tap(lab, "node1")
    with steady(lab, pods):
        for nodes in (["node1", "node2"], ["node1"]):
            old = {node: key(lab, node) for node in nodes}
            for node in nodes:
                rotate(lab, node)
            for node in nodes:
                wait_for_rotation(lab, node, old[node])
    (device,) = devices(lab, "node2")
    peers = ("wg", "show", device, "peers")
    wait_for(lambda: lab.run("node2", *peers).stdout.split() == [key(lab, "node1")], "one peer")
    assert tap.cleartext() == set()


def test_the_old_key_stays_for_a_node_whose_agent_is_down_even_over_a_restart(lab, pods):
    old = key(lab, "node1")
    with steady(lab, pods):
        lab.kill_agent("node2")
        rotate(lab, "node1")
        wait_for(lambda: key(lab, "node1") != old, "a new key")
        new = key(lab, "node1")
        lab.restart_agent("node1")
        time.sleep(5)
        assert (key(lab, "node1"), len(devices(lab, "node1"))) == (new, 2)
        lab.start_agent("node2")
        wait_for_rotation(lab, "node1", old)


def test_a_key_is_replaced_when_it_is_old(lab, pods):
    old = key(lab, "node2")
    lab.restart_agent("node2", {"wireguard.rotationInterval": "8s"})
    wait_for(lambda: key(lab, "node2") != old, "a new key", 30)
    lab.restart_agent("node2")
    wait_for_rotation(lab, "node2", old)
    connected(lab, pods.a, pods.far)


def test_a_node_that_joins_unheard_of_gets_and_sends_no_cleartext(lab, pods):
    lab.stop_agent("node1")
    node = lab.add_node()
    tap = Tap(lab, "node1", node)
    new = lab.add_pod("net/new", node)
    serve(lab, new, PORT)
    for address in new.addresses:
        blocked(lab, pods.a, address, PORT, "udp")
    for address in pods.a.addresses:
        blocked(lab, new, address, PORT, "udp")
    lab.start_agent("node1")
    connected(lab, pods.a, new)
    connected(lab, new, pods.a)
    assert tap.cleartext() == set()


def test_without_a_key_traffic_is_dropped_by_name_and_status_names_the_node(lab, pods):
    tap = Tap(lab, "node1")
    lab.stop_agent("node2")
    lab.api.request("DELETE", f"{LEASES}/weft-key-node2")
    wait_for(lambda: "node node2 has published no key" in problems(lab, "node1"), "the problem")
    assert not state(lab, "node1")["complete"]
    for host, target in ((pods.a, pods.far), (pods.a, "node2"), ("node1", pods.far)):
        with dropped(lab, "node1", "NO_ENCRYPTION_KEY"):
            send(lab, host, lab.address(target), PORT, b"secret\n")
    reaches(lab, "node1", lab.address("outside"), PORT)
    lab.start_agent("node2")
    connected(lab, pods.a, pods.far)
    assert tap.cleartext() == set()


def test_a_node_that_copies_anothers_key_takes_nothing_from_it(lab, pods):
    addresses = [{"type": "InternalIP", "address": "10.224.0.99"}]
    lab.apply(manifests.new("Node", "copier", status={"addresses": addresses}))
    metadata = lease(lab, "node2")["metadata"]
    copy = manifests.new("Lease", "kube-system/weft-key-copier", metadata["labels"])
    copy["metadata"]["annotations"] = metadata["annotations"]
    lab.apply({**copy, "spec": {"holderIdentity": "copier"}})
    for node in lab.nodes:
        wait_for(lambda n=node: "copier has published another node's key" in problems(lab, n))
    connected(lab, pods.a, pods.far)


def test_a_kernel_without_wireguard_is_refused_and_sends_no_cleartext(make_lab):
    plain = make_lab(control="files")
    pods = deploy(plain)
    under = [*wireguard.stand_in(), "WEFT_NO_WIREGUARD=1"]
    check = plain.run("node1", *under, *plain.agents.command("node1", ON), "--check", check=False)
    assert check.returncode and "this kernel has no WireGuard" in check.stderr
    connected(plain, pods.a, pods.far)

    plain.stop_agent("node1")
    tap = Tap(plain, "node1")
    with pytest.raises(LabError, match="this kernel has no WireGuard"):
        plain.start_agent("node1", ON, under=under)
    blocked(plain, pods.a, pods.far.address(4), PORT, "udp")
    assert tap.seen() == set()
    plain.stop_agent("node1")
    plain.start_agent("node1")
    connected(plain, pods.a, pods.far)
