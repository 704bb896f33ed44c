"""Jumbo frames: `mtu: 3900`. The fabric drops, in silence, whatever exceeds the receiver's MTU."""

import socket

import pytest

from egress_tools import apply_everywhere, by, egress_policy, gateway
from encrypted import ON, wait_until_complete
from overlay import PORT, mtu, populate, problems
from service_helpers import expose, node_port
from traffic import Stream, reaches, serve, transfer
from weftlab import plan, wait_for

JUMBO = {"mtu": 3900}
RAISED = (3900, "weft-mtu-was:1500")
TIMESTAMPS = 12
IP_MTU_DISCOVER, PMTUDISC_DONT = 10, 0
slow = pytest.mark.slow


def start(make_lab, ipam="overlay", **settings):
    lab = make_lab(control="files", dual_stack=True, ipam=ipam, settings=settings)
    for host in (*lab.nodes, "outside"):
        lab.fabric.cut_segments(host)
    return lab


def confirms(lab, node, count):
    def counted():
        return lab.metrics(node).value("weft_jumbo_nodes") == count

    wait_for(counted, f"{node} to send jumbo frames to {count} nodes", 60)


def packet_size(lab, client, address, port=PORT):
    """The size of the IP packets that a new connection sends."""
    with Stream(lab, client, address, port) as stream:
        assert stream.exchange(10)
        segment = stream.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG)
    return segment + TIMESTAMPS + (60 if ":" in address else 40)


def settles_at(lab, client, server, size):
    """Until both nodes agree, a full packet would make its sender keep a smaller MTU."""
    for family in lab.families:
        address = lab.address(server, family)
        wait_for(
            lambda to=address: packet_size(lab, client, to) == size, f"{size} to {address}", 15
        )
        if size > 1500:
            back = lab.address(client, family)
            wait_for(lambda to=back: packet_size(lab, server, to) == size, f"{size} to {back}", 15)
        transfer(lab, client, address, PORT, 1 << 20)


def datagrams_cross(lab, client, server):
    """A datagram may be spent in each direction on finding the path's MTU."""
    for family in lab.families:
        for size in (2500, 6000):
            reaches(lab, client, lab.address(server, family), PORT, "udp", size=size)


def size_and_alias(lab, node, nic):
    link = lab.ip(node, f"link show {nic}")[0]
    return link["mtu"], link.get("ifalias")


def too_big(lab):
    drops = "weft_dropped_packets_total"
    return sum(lab.metrics(node).value(drops, reason="PACKET_TOO_BIG") for node in lab.nodes)


@pytest.mark.parametrize(
    ("ipam", "settings", "size"),
    [
        ("overlay", {}, 3850),
        ("vnet", {}, 3900),
        pytest.param("overlay", ON, 3790, marks=slow),
        pytest.param("vnet", ON, 3790, marks=slow),
    ],
)
def test_packets_are_large_between_nodes_and_ordinary_beyond(make_lab, ipam, settings, size):
    lab = start(make_lab, ipam, **JUMBO, **settings)
    if settings:
        wait_until_complete(lab)
    pods = populate(lab)
    expose(lab, "net/far", [pods.far], [(80, PORT, "TCP")], type="NodePort")
    assert (mtu(lab, "node1"), mtu(lab, pods.a)) == (3900, size)
    settles_at(lab, pods.a, pods.far, size)
    settles_at(lab, "node1", pods.far, size)
    settles_at(lab, "node1", "node2", 3900)

    # Both directions carry full packets, so these would stall if either end sent too much.
    for client in (pods.a, "node1"):
        settles_at(lab, client, "outside", 1500)
    for family in lab.families:
        front = lab.address("node1", family), node_port(lab, "net/far", "tcp")
        reaches(lab, "outside", *front)
        transfer(lab, "outside", *front, 1 << 20)

    for server in (pods.far, "outside"):
        datagrams_cross(lab, pods.a, server)
        datagrams_cross(lab, "node1", server)
    assert [problems(lab, node) for node in lab.nodes] == ["", ""]

    lab.stop_agent("node1")
    settles_at(lab, pods.a, pods.far, size)
    lab.run("node1", "weft", "uninstall", "--disconnect-pods")
    assert size_and_alias(lab, "node1", "eth0") == (1500, None)


@slow
def test_a_peer_outside_the_cluster_is_held_to_the_ordinary_size(make_lab):
    """It has jumbo frames of its own, but a gateway on the way might not."""
    lab = start(make_lab, **JUMBO)
    lab.configure("outside", ["link set eth0 mtu 3900"])
    pods = populate(lab)
    lab.fabric.set_mtu(1500, icmp=False)
    for family in lab.families:
        assert packet_size(lab, "outside", lab.address("node1", family)) == 1500
        for client in (pods.a, "node1"):
            transfer(lab, client, lab.address("outside", family), PORT, 1 << 20)

    # A sender that allows fragments is told too, since the network need not make any.
    lab.fabric.set_mtu(None)
    lab.configure("outside", ["link set eth0 mtu 1500"])
    with Stream(lab, pods.near, lab.address("outside"), PORT, "udp") as stream:
        stream.socket.setsockopt(socket.IPPROTO_IP, IP_MTU_DISCOVER, PMTUDISC_DONT)
        wait_for(lambda: stream.exchange(0.5, size=2500), "a datagram that allows fragments")


@slow
@pytest.mark.parametrize("ipam", ["overlay", "vnet"])
def test_a_network_that_does_not_carry_them_is_refused(make_lab, ipam):
    lab = start(make_lab, ipam)
    ordinary = 1450 if ipam == "overlay" else 1500
    lab.fabric.set_mtu(1500, icmp=False)
    for node in lab.nodes:
        lab.restart_agent(node, JUMBO)
    pods = populate(lab)
    settles_at(lab, pods.a, pods.far, ordinary)
    settles_at(lab, "node1", "node2", 1500)
    datagrams_cross(lab, pods.a, pods.far)

    refusal = "the network does not carry packets of 3900 bytes to 1 of 1 nodes"
    wait_for(lambda: refusal in problems(lab, "node1"), "the refusal", 60)
    assert mtu(lab, lab.add_pod("net/refused", "node1")) == ordinary

    lab.fabric.set_mtu(None)
    confirms(lab, "node1", 1)
    assert problems(lab, "node1") == ""
    assert mtu(lab, lab.add_pod("net/later", "node1")) == ordinary + 2400


@slow
@pytest.mark.parametrize(
    ("ipam", "settings", "ordinary"),
    [("overlay", {}, 1450), ("vnet", {}, 1500), ("overlay", ON, 1390)],
)
def test_they_are_turned_on_and_off_under_traffic(make_lab, ipam, settings, ordinary):
    lab = start(make_lab, ipam, **settings)
    if settings:
        wait_until_complete(lab)
    lab.configure("node1", ["link set eth0 alias mine"])
    old = populate(lab)
    streams = [Stream(lab, old.a, address, PORT) for address in old.far.addresses]

    def all_carry_on():
        for stream in streams:
            assert stream.exchange(10, size=50000)

    all_carry_on()
    lab.restart_agent("node1", JUMBO)
    near = lab.add_pod("net/new-near", "node1")
    assert (mtu(lab, old.a), mtu(lab, near)) == (ordinary, ordinary + 2400)
    settles_at(lab, near, old.far, ordinary)
    datagrams_cross(lab, lab.add_pod("net/early", "node1"), old.far)
    all_carry_on()

    lab.restart_agent("node2", JUMBO)
    far = lab.add_pod("net/new-far", "node2")
    for pod in (near, far):
        serve(lab, pod, PORT)
    settles_at(lab, near, far, ordinary + 2400)
    settles_at(lab, near, old.far, ordinary)
    streams += [Stream(lab, near, address, PORT) for address in far.addresses]
    all_carry_on()

    # A restart forgets nothing.
    before = too_big(lab)
    lab.restart_agent("node1", JUMBO)
    all_carry_on()
    assert too_big(lab) == before

    for node in ("node2", "node1"):
        lab.restart_agent(node)
        all_carry_on()
        wait_for(lambda it=node: all_carry_on() or mtu(lab, it) == 1500, "the former MTU", 60)
        all_carry_on()
    assert lab.ip("node1", "link show eth0")[0]["ifalias"] == "mine"
    assert mtu(lab, lab.add_pod("net/last", "node1")) == ordinary


@slow
def test_an_uplink_that_refuses_keeps_its_size(make_lab):
    lab = start(make_lab)
    # The alias leaves no room for the former MTU, which makes the request fail.
    lab.configure("node1", [f"link set eth0 alias {'x' * 250}"])
    lab.restart_agent("node1", JUMBO)
    assert "eth0 refused an MTU of 3900" in problems(lab, "node1")
    assert (mtu(lab, "node1"), mtu(lab, lab.add_pod("net/a", "node1"))) == (1500, 1450)


@slow
@pytest.mark.parametrize("ipam", ["overlay", "vnet"])
def test_an_egress_gateway_passes_on_packets_of_the_ordinary_size(make_lab, ipam):
    lab = start(make_lab, ipam, **JUMBO)
    pod = lab.add_pod("shop/billing", "node1", {"app": "billing"})
    serve(lab, "outside", PORT)
    apply_everywhere(lab, egress_policy("billing", {"app": "billing"}, gateway("node2")))
    for node in lab.nodes:
        confirms(lab, node, 1)
    for family in lab.families:
        by(lab, pod, "node2", family)
    settles_at(lab, pod, "outside", 1500)
    datagrams_cross(lab, pod, "outside")


@slow
def test_a_pod_subnets_nic_carries_them(make_lab):
    network = {"name": "apps", "nodeSelector": {"pods": "apps"}, "subnet": plan.POD_SUBNET[0]}
    lab = make_lab(control="api", ipam="vnet", settings={**JUMBO, "vnet.podNetworks": [network]})
    for node in lab.nodes:
        lab.add_pod_nic(node)
        lab.fabric.cut_segments(node, "eth1")
        lab.patch("Node", node, {"metadata": {"labels": network["nodeSelector"]}})
        wait_for(lambda it=node: size_and_alias(lab, it, "eth1") == RAISED, "eth1 to be raised", 60)
    client, server = lab.add_pod("net/client", "node1"), lab.add_pod("net/server", "node2")
    assert str(plan.subnet_of(client.address(4))) == plan.POD_SUBNET[0]
    for host in (client, server, "outside"):
        serve(lab, host, PORT)
    settles_at(lab, client, server, 3900)
    settles_at(lab, client, "outside", 1500)


@slow
@pytest.mark.parametrize("ignored", [{}, {"ignoredLinks": "eth1"}])
def test_a_link_that_stops_being_an_uplink_gets_its_mtu_back(make_lab, ignored):
    lab = start(make_lab, "vnet")
    lab.add_pod_nic("node1")
    lab.restart_agent("node1", {**JUMBO, "uplinks": "eth0,eth1"})
    assert size_and_alias(lab, "node1", "eth1") == RAISED
    lab.restart_agent("node1", {**JUMBO, "uplinks": "eth0", **ignored})
    wait_for(lambda: size_and_alias(lab, "node1", "eth1") == (1500, None), "the former MTU", 60)
    assert size_and_alias(lab, "node1", "eth0") == RAISED


@slow
def test_a_bandwidth_limit_passes_the_packets_of_a_pod_from_before_they_were_turned_off(make_lab):
    lab = start(make_lab, **JUMBO)
    limit = {"kubernetes.io/egress-bandwidth": "1M"}
    client = lab.add_pod("net/client", "node1", annotations=limit)
    server = lab.add_pod("net/server", "node1")
    serve(lab, server, PORT)
    lab.restart_agent("node1", {"mtu": 0})
    assert mtu(lab, lab.add_pod("net/later", "node1")) == 1450
    assert packet_size(lab, client, server.address(4)) == 3850
    transfer(lab, client, server.address(4), PORT, 20000)
