"""The lab's network behaves as Azure's does. Other tests are only as good as this is."""

import json
import socket

import pytest
from scapy.layers.inet import IP, UDP
from scapy.layers.inet6 import IPv6

import traffic
from traffic import REFUSED, TIMEOUT, Capture, Stream, backends, http_get, probe, serve, transfer
from weftlab import manifests, plan

pytestmark = pytest.mark.lab(control="files", dataplane="none", dual_stack=True)

UNASSIGNED = {4: "10.224.7.7", 6: "fd00:224::7:7"}


def datagram(source, destination, port):
    header = IP if plan.family_of(source) == 4 else IPv6
    return header(src=source, dst=destination) / UDP(sport=4000, dport=port)


def test_probes_report_what_the_server_saw(lab, family, protocol):
    target = lab.address("node2", family)
    serve(lab, "node2", 80)
    reply = probe(lab, "node1", target, 80, protocol, size=4000)
    assert (reply.backend, reply.source) == ("node2", lab.address("node1", family))
    assert (reply.destination, reply.destination_port) == (target, 80)
    assert reply.source_port == reply.local_port


def test_probes_tell_refusal_from_silence(lab, family, protocol):
    assert probe(lab, "node1", lab.address("outside", family), 81, protocol).outcome == REFUSED
    assert probe(lab, "node1", UNASSIGNED[family], 81, protocol, timeout=0.2).outcome == TIMEOUT


def test_only_assigned_sources_pass(lab, family):
    outside, source = lab.address("outside", family), UNASSIGNED[family]
    with Capture(lab, "outside") as capture:
        traffic.send_raw(lab, "node1", datagram(source, outside, 1))
        lab.fabric.assign("node1", source)
        traffic.send_raw(lab, "node1", datagram(source, outside, 2))
        traffic.send_raw(lab, "node2", datagram(source, outside, 3))
        capture.wait(lambda packet: UDP in packet and packet[UDP].dport == 2)
        lab.fabric.unassign("node1", source)
        traffic.send_raw(lab, "node1", datagram(source, outside, 4))
    assert [packet[UDP].dport for packet in capture.packets() if UDP in packet] == [2]


def test_delivery_ignores_the_senders_next_hop(lab):
    lab.configure("node2", ["address add 10.250.0.1/32 dev lo"])
    lab.configure("node1", [f"route add 10.250.0.1 via {lab.address('node2')}"])
    server = serve(lab, "node2", 80)
    assert probe(lab, "node1", "10.250.0.1", 80, "udp", timeout=0.3).outcome == TIMEOUT
    assert server.seen == []
    assert lab.ip("node1", "neighbour show", lab.address("node2"))[0]["lladdr"] == plan.GATEWAY_MAC


def test_hosts_answer_ping_and_the_gateway_does_not(lab, family):
    assert traffic.ping(lab, "node1", lab.address("node2", family))
    assert not traffic.ping(lab, "node1", lab.address("fabric", family), timeout=0.2)


@pytest.mark.parametrize("icmp", [False, True])
def test_a_narrow_path_says_so_only_with_icmp(lab, family, icmp):
    outside = lab.address("outside", family)
    serve(lab, "outside", 80)
    lab.defer(lambda: lab.fabric.set_mtu(None))
    lab.fabric.set_mtu(1300, icmp)
    assert probe(lab, "node2", outside, 80)
    if icmp:
        transfer(lab, "node2", outside, 80, 1 << 20)
        assert lab.ip("node2", "route get", outside)[0]["metrics"][0]["mtu"] == 1300
    else:
        assert probe(lab, "node2", outside, 80, size=1400, timeout=0.3).outcome == TIMEOUT


def test_wireserver_serves_dns_and_its_two_ports(lab, family):
    names = traffic.resolve(lab, "node1", plan.WIRESERVER, "example.test", family)
    assert names == [lab.address("outside", family)]
    for port in (80, 32526):
        assert http_get(lab, "node1", plan.WIRESERVER, port) == (200, "wireserver\n")


def test_imds_lists_the_callers_nic(lab):
    path = "/metadata/instance/network?api-version=2021-01-01"
    lab.fabric.assign("node2", "10.224.2.9")
    lab.defer(lambda: lab.fabric.unassign("node2", "10.224.2.9"))
    assert http_get(lab, "node2", plan.IMDS, 80, path)[0] == 400
    (nic,) = json.loads(http_get(lab, "node2", plan.IMDS, 80, path, {"Metadata": "true"})[1])[
        "interface"
    ]
    listed = [entry["privateIpAddress"] for entry in nic["ipv4"]["ipAddress"]]
    assert listed == [lab.address("node2"), "10.224.2.9"]
    assert nic["macAddress"].lower() == lab.ip("node2", "link show eth0")[0]["address"].replace(
        ":", ""
    )


def test_nodes_join_move_and_leave(lab, family):
    node = lab.add_node()
    old, new = lab.address(node, family), UNASSIGNED[family]
    serve(lab, node, 80)
    assert probe(lab, "node1", old, 80).backend == node

    lab.readdress_node(node, new)
    assert probe(lab, "node1", new, 80).backend == node
    assert probe(lab, "node1", old, 80, timeout=0.2).outcome == TIMEOUT
    assert {"type": "InternalIP", "address": new} in lab.get("Node", node)["status"]["addresses"]

    lab.remove_node(node)
    assert probe(lab, "node1", new, 80, timeout=0.2).outcome == TIMEOUT
    assert lab.find("Node", node) is None


def test_a_socket_belongs_to_its_nodes_cgroup(lab):
    with lab.socket("node1", 4, socket.SOCK_DGRAM) as made:
        made.bind(("", 4321))
        listing = lab.run("node1", "ss", "-Hua", "--cgroup", "sport = 4321").stdout
    assert "cgroup:/pause" in listing


def balance(lab, floating, **spec):
    ports = [(80, 80), (80, 80, "UDP")]
    spec |= {"type": "LoadBalancer", "ipFamilyPolicy": "PreferDualStack"}
    lab.apply(manifests.service("shop/web", None, ports, **spec))
    balancer = lab.load_balancer("shop/web", floating)
    for node in lab.nodes if floating else []:
        lab.configure(node, [f"address add {balancer.address(f)} dev lo" for f in lab.families])
    return balancer


@pytest.mark.parametrize("floating", [True, False])
def test_balancer_spreads_flows_and_keeps_them(lab, family, protocol, floating):
    balancer = balance(lab, floating)
    frontend = balancer.address(family)
    port = 80 if floating else lab.node_port("shop/web", protocol == "udp")
    for node in lab.nodes:
        serve(lab, node, port)
    assert backends(lab, "outside", frontend, 80, protocol, 10) == {"node1": 5, "node2": 5}

    balancer.use("node1")
    stream = Stream(lab, "outside", frontend, 80, protocol)
    reply = stream.exchange()
    assert reply.source == lab.address("outside", family)
    assert reply.destination == (frontend if floating else lab.address("node1", family))

    balancer.use("node2")
    assert stream.exchange().backend == "node1"
    assert probe(lab, "outside", frontend, 80, protocol).backend == "node2"


def test_balancer_probes_from_the_platform_address(lab):
    balancer = balance(lab, floating=True)
    server = serve(lab, "node2", lab.node_port("shop/web"), 80)
    assert balancer.probe() == ["node2"]
    assert backends(lab, "outside", balancer.address(), 80, count=4) == {"node2": 4}
    sources = {source for _, source, _ in server.seen}
    assert sources == {plan.WIRESERVER, plan.GATEWAY_LINK_LOCAL, lab.address("outside")}
