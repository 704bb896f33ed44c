"""With VNet addresses, pods share a subnet with machines that the host must reach in clear."""

import contextlib
import ipaddress
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from encrypted import ON, Tap, devices, state, wait_until_complete
from overlay import PORT, connected, dropped, send
from traffic import blocked, ping, probe, probe_all, reaches, serve
from weftlab import plan, wait_for

DNS_PORT = 53

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def lab(module_lab):
    made = module_lab(control="api", ipam="vnet", dual_stack=True, settings=ON)
    wait_until_complete(made)
    return made


def add_machine(lab, name, number):
    addresses = [str(ipaddress.ip_network(subnet)[0xC900 + number]) for subnet in plan.NODE_SUBNET]
    lab.add_host(name, addresses)
    serve(lab, name, PORT)
    return addresses


def call_in_every_way(lab, addresses):
    ways = [(PORT, "tcp"), (443, "tcp"), (DNS_PORT, "udp"), (PORT, "udp")]
    for _ in range(2):
        calls = [("node1", address, *way) for address in addresses for way in ways]
        assert not any(probe_all(lab, calls, timeout=1.5))
        assert not any(ping(lab, "node1", address, timeout=0.3) for address in addresses)


def heard(receiver):
    with contextlib.suppress(TimeoutError):
        return receiver.recv(100)


def cut_from_api(lab):
    rule = f"priority 5 from {lab.address('node1')} to {lab.address('control')} prohibit"
    lab.configure("fabric", [f"rule add {rule}"])
    lab.restart_agent("node1", wait=False)
    return lambda: lab.configure("fabric", [f"rule del {rule}"])


def kill_agent(lab):
    lab.kill_agent("node1")
    return lambda: lab.start_agent("node1")


@pytest.mark.parametrize(("outage", "number"), [(kill_agent, 1), (cut_from_api, 2)])
def test_a_host_sends_nothing_to_a_pod_that_it_has_not_heard_of(lab, outage, number):
    known = add_machine(lab, f"known{number}", number)
    for address in known:
        reaches(lab, "node1", address, PORT)
    caller = add_machine(lab, f"caller{number}", 10 + number)
    serve(lab, "node1", PORT)
    serve(lab, "node2", PORT)
    recover = outage(lab)
    node = lab.add_node()
    new = lab.add_pod(f"net/new{number}", node)
    serve(lab, new, PORT)
    tap = Tap(lab, "node1")
    call_in_every_way(lab, new.addresses)
    assert tap.cleartext() == set()

    # Machines that the host knows, or that call it, do not depend on the agent.
    for family, address in zip(lab.families, known, strict=True):
        assert probe(lab, "node1", address, PORT, timeout=5)
        assert probe(lab, f"caller{number}", lab.address("node1", family), PORT, timeout=5)
    assert all(probe(lab, "node1", address, PORT, timeout=5) for address in caller)
    connected(lab, "node1", "node2")

    tap = Tap(lab, "node1")
    recover()
    connected(lab, "node1", new)
    assert tap.cleartext() == set()


def test_a_host_reaches_a_new_machine_and_one_that_never_answers(lab):
    for address in add_machine(lab, "registry", 20):
        assert probe(lab, "node1", address, PORT, timeout=10)

    address = add_machine(lab, "logs", 21)[0]
    with lab.socket("logs", 4, socket.SOCK_DGRAM) as logs:
        logs.bind(("", PORT + 1))
        logs.settimeout(0.2)
        wait_for(lambda: send(lab, "node1", address, PORT + 1, b"first") or heard(logs), "a line")
        for number in range(30):
            send(lab, "node1", address, PORT + 1, bytes([number]))
            assert wait_for(lambda n=number: heard(logs) == bytes([n]), "each later line", 5)
            time.sleep(0.2)


def test_the_pods_of_a_deleted_node_get_nothing_in_clear(lab):
    node = lab.add_node()
    pod = lab.add_pod("net/orphan", node)
    serve(lab, pod, PORT)
    connected(lab, "node1", pod)
    tap = Tap(lab, "node1")
    lab.kubectl("delete", "node", node)
    blocked(lab, "node1", pod.address(), PORT)
    call_in_every_way(lab, pod.addresses)
    assert tap.cleartext() == set()


def test_a_pod_gets_no_address_that_its_node_has_not_published(lab):
    lab.stop_agent("node2")
    lab.kubectl("-n", "kube-system", "delete", "lease", "weft-key-node2")
    lab.run("node2", "ip", "link", "delete", "weft-wg0")
    with lab.socket("node2", 4, socket.SOCK_DGRAM) as squatter:
        squatter.bind(("", 8473))
        lab.start_agent("node2", wait=False)
        wait_for(lambda: "something else uses UDP port" in lab.agent_log("node2"), "the failure")
        with ThreadPoolExecutor() as pool:
            adding = pool.submit(lab.add_pod, "net/early", "node2")
            time.sleep(3)
            assert not adding.done()
            squatter.close()
            pod = adding.result()
    assert pod.address() in lab.kubectl("-n", "kube-system", "get", "leases", "-o", "json")


def test_a_node_finds_an_api_server_that_is_among_the_pods_addresses(make_lab):
    settings = {**ON, "podCIDRs": f"{plan.NODE_SUBNET[0]},10.226.0.0/24"}
    lab = make_lab(control="api", ipam="vnet", nodes=1, install=False, settings=settings)
    lab.control.stop_api_server()
    lab.configure(
        "fabric", [f"rule add priority 5 from {plan.CONTROL[0]} to {plan.NODE_SUBNET[0]} blackhole"]
    )
    lab.start_agent("node1", wait=False)
    wait_for(lambda: devices(lab, "node1"), "the device", 60)
    with dropped(lab, "node1", "NO_ENCRYPTION_KEY"):
        send(lab, "node1", "10.226.0.9", PORT, b"secret")
    lab.control.start_api_server()
    lab.configure("fabric", ["rule del priority 5"])
    wait_until_complete(lab)


def test_a_node_that_joins_causes_no_plan_of_the_whole_cluster(lab):
    wait_until_complete(lab)
    plans = state(lab, "node1")["plans"]
    pod = lab.add_pod("net/late", lab.add_node())
    serve(lab, pod, PORT)
    connected(lab, "node1", pod)
    assert state(lab, "node1")["plans"] == plans
