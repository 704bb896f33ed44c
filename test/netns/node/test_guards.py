"""What the dataplane refuses. Each test also shows that the honest form of its packet arrives."""

import pytest

from overlay import GATEWAY_MAC, PORT, TUNNEL_PORT, datagram, dropped, populate, send, tunnelled
from traffic import Capture, http_get, probe, reaches, resolve, send_raw
from weftlab import manifests, plan, wait_for

pytestmark = pytest.mark.lab(control="files", dual_stack=True)


@pytest.fixture(scope="module", autouse=True)
def pods(lab):
    return populate(lab)


def arrives(capture, payload):
    capture.wait(lambda packet: payload in bytes(packet), 30)


def assert_nothing_unwanted(capture):
    assert [packet for packet in capture.packets() if b"unwanted" in bytes(packet)] == []


def send_frame(lab, pod, packet):
    from scapy.layers.l2 import Ether

    mac = lab.ip(pod, "link show eth0")[0]["address"]
    send_raw(lab, pod, Ether(src=mac, dst=GATEWAY_MAC) / packet)


@pytest.mark.parametrize("victim", ["net/near", "net/far", "node1", "outside"])
def test_a_pod_cannot_forge_its_source(lab, pods, victim, family):
    target = lab.address(victim, family)
    unassigned = {4: "10.244.1.250", 6: "fd00:244:0:1::fa"}[family]
    others = [lab.address(host, family) for host in pods.servers if host != "net/a"]
    with Capture(lab, victim, pods.a.veth if victim == "node1" else "eth0") as capture:
        seen = pods.servers[victim].seen
        seen.clear()
        for source in [*others, unassigned]:
            with dropped(lab, "node1", "INVALID_SOURCE_IP"):
                send_frame(lab, pods.a, datagram(source, target))
        send_frame(lab, pods.a, datagram(pods.a.address(family), target, payload=b"honest\n"))
        arrives(capture, b"honest")
        wait_for(lambda: seen, "the honest datagram")
    sender = "node1" if victim == "outside" else pods.a
    assert [source for _, source, _ in seen] == [lab.address(sender, family)]


def injection(pods, family):
    return tunnelled(datagram(pods.near.address(family), pods.far.address(family)))


@pytest.mark.parametrize("underlay", [4, 6])
@pytest.mark.parametrize("node", ["node1", "node2"])
def test_a_pod_cannot_inject_through_the_tunnel_port(lab, pods, node, underlay, family):
    inner = injection(pods, family)
    if node == "node1":
        inner = tunnelled(datagram(pods.far.address(family), pods.near.address(family)))
    victim = pods.near if node == "node1" else pods.far
    with Capture(lab, victim) as capture:
        before = sum(lab.metrics(each).value("weft_dropped_packets_total") for each in lab.nodes)
        send(lab, pods.a, lab.address(node, underlay), TUNNEL_PORT, inner)
        wait_for(
            lambda: (
                sum(lab.metrics(each).value("weft_dropped_packets_total") for each in lab.nodes)
                > before
            ),
            "a drop",
        )
        reaches(lab, pods.a, victim.address(family), PORT, "udp")
    assert_nothing_unwanted(capture)


def test_nor_by_an_address_of_the_node_that_the_cluster_does_not_know(lab, pods, family):
    extra = "10.224.0.200"
    lab.fabric.assign("node2", extra)
    lab.defer(lambda: lab.fabric.unassign("node2", extra))
    lab.run("node2", "ip", "address", "add", f"{extra}/16", "dev", "eth0")
    lab.defer(lambda: lab.run("node2", "ip", "address", "del", f"{extra}/16", "dev", "eth0"))
    assert reaches(lab, pods.a, extra, PORT, "udp").source == lab.address("node1")

    with Capture(lab, pods.far) as capture, dropped(lab, "node1", "TUNNEL_PORT_BLOCKED"):
        send(lab, pods.a, extra, TUNNEL_PORT, injection(pods, family))
    assert_nothing_unwanted(capture)


@pytest.mark.parametrize("client", ["net/a", "outside"])
def test_nor_through_a_service_that_leads_to_the_tunnel_port(lab, pods, client, family):
    ports = [(1, TUNNEL_PORT, "UDP"), (2, PORT, "UDP")]
    service = manifests.service("net/relay", None, ports, type="NodePort")
    backends = manifests.endpoint_slice("net/relay", "relay", [lab.address("node2")], ports)
    lab.apply([service, backends])
    node1 = lab.address("node1")
    reaches(lab, client, node1, lab.node_port("net/relay", 1), "udp", backend="node2")

    with Capture(lab, pods.far) as capture:
        send(lab, client, node1, lab.node_port("net/relay", 0), injection(pods, family))
        reaches(lab, client, node1, lab.node_port("net/relay", 1), "udp")
        reaches(lab, pods.a, pods.far.address(family), PORT, "udp")
    assert_nothing_unwanted(capture)


@pytest.mark.parametrize("victim", ["net/far", "node2"])
def test_a_tunnel_packet_counts_only_from_the_owner_of_its_source(lab, pods, victim, family):
    target, node2 = lab.address(victim, family), lab.address("node2")
    seen = pods.servers[victim].seen
    seen.clear()
    foreign_block = {4: "10.244.9.9", 6: "fd00:244:0:9::9"}[family]
    for sender, source in [
        ("outside", pods.a.address(family)),
        ("outside", lab.address("node1", family)),
        ("outside", lab.address("outside", family)),
        ("node1", foreign_block),
        ("node1", lab.address("outside", family)),
        ("node1", lab.address("node2", family)),
    ]:
        with dropped(lab, "node2", "TUNNEL_SOURCE_MISMATCH"):
            send(lab, sender, node2, TUNNEL_PORT, tunnelled(datagram(source, target)))

    # The tunnel device listens on IPv6 too, though no node tunnels over it.
    forged = tunnelled(datagram(pods.a.address(family), target))
    send(lab, "outside", lab.address("node2", 6), TUNNEL_PORT, forged)

    send(lab, "node1", node2, TUNNEL_PORT, tunnelled(datagram(pods.near.address(family), target)))
    wait_for(lambda: seen, "the owner's datagram")
    assert [source for _, source, _ in seen] == [pods.near.address(family)]


def test_the_outside_cannot_pose_as_a_pod_without_the_tunnel(lab, pods, family):
    source = pods.a.address(family)
    lab.fabric.assign("outside", source)
    lab.defer(lambda: lab.fabric.unassign("outside", source))
    seen = pods.servers["node2"].seen
    seen.clear()
    send_raw(lab, "outside", datagram(source, lab.address("node2", family)))
    reaches(lab, "outside", lab.address("node2", family), PORT, "udp")
    assert source not in [address for _, address, _ in seen]


@pytest.mark.parametrize("port", [80, 32526])
def test_pods_cannot_reach_the_wireserver(lab, pods, port):
    assert http_get(lab, "node1", plan.WIRESERVER, port, timeout=10) == (200, "wireserver\n")
    with dropped(lab, "node1", "WIRESERVER_BLOCKED"):
        assert not probe(lab, pods.a, plan.WIRESERVER, port, timeout=0.3)


@pytest.mark.parametrize("port", [80, 32526])
def test_nor_through_a_service(lab, pods, port):
    ports = [(8080, port), (53, 53, "UDP")]
    service = manifests.service("net/wire", None, ports, type="NodePort")
    lab.apply([service, manifests.endpoint_slice("net/wire", "wire", [plan.WIRESERVER], ports)])
    address, node_port = lab.cluster_ip("net/wire"), lab.node_port("net/wire")

    def programmed(node):
        return plan.WIRESERVER in (text := str(lab.weft(node, "services"))) and str(port) in text

    wait_for(lambda: all(map(programmed, lab.nodes)), "the Service")
    assert resolve(lab, pods.a, address, "example.com", timeout=10) == [plan.OUTSIDE[0]]
    for client, target in [
        (pods.a, (address, 8080)),
        (pods.a, (lab.address("node1"), node_port)),
        (pods.a, (lab.address("node2"), node_port)),
        ("outside", (lab.address("node1"), node_port)),
    ]:
        with dropped(lab, "node1", "WIRESERVER_BLOCKED"):
            assert not probe(lab, client, *target, timeout=0.3)


def test_the_wireserver_still_answers_dns(lab, pods, family):
    answers = resolve(lab, pods.a, plan.WIRESERVER, "example.com", family, timeout=10)
    assert answers == [lab.address("outside", family)]
    with lab.socket(pods.a) as stream:
        stream.settimeout(10)
        stream.connect((plan.WIRESERVER, 53))


def test_only_root_can_use_the_agent(lab):
    nobody = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
    script = "import socket; socket.socket(socket.AF_UNIX).connect('/run/weft/weftd.sock')"
    lab.run("node1", "/usr/bin/python3", "-c", script)
    refused = lab.run("node1", *nobody, "/usr/bin/python3", "-c", script, check=False)
    assert "PermissionError" in refused.stderr
