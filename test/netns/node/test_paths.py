"""Every path between pods, hosts and the outside, in both families."""

import errno
import json
import socket

import pytest

from overlay import PORT, TUNNEL_PORT, connected, mtu, populate
from traffic import REFUSED, Capture, Stream, blocked, ping, probe, reaches, transfer
from weftlab import manifests, plan, wait_for

pytestmark = pytest.mark.lab(control="files", dual_stack=True)

INSIDE = [
    ("net/a", "net/near"),
    ("net/a", "net/far"),
    ("net/a", "node1"),
    ("net/a", "node2"),
    ("node1", "net/a"),
    ("node2", "net/a"),
    ("node1", "node2"),
]
PATHS = [*INSIDE, ("net/a", "outside"), ("outside", "node1")]

IP_MTU_DISCOVER, IP_RECVERR, IPV6_MTU_DISCOVER, IPV6_RECVERR, PMTUDISC_DO = 10, 11, 23, 25, 2


@pytest.fixture(scope="module", autouse=True)
def pods(lab):
    return populate(lab)


@pytest.mark.parametrize(("client", "server"), INSIDE)
def test_both_addresses_are_kept_inside_the_cluster(lab, client, server, family, protocol):
    address = lab.address(server, family)
    reply = reaches(lab, client, address, PORT, protocol)
    assert (reply.backend, reply.destination) == (server, address)
    assert (reply.source, reply.source_port) == (lab.address(client, family), reply.local_port)


def test_the_outside_sees_the_node(lab, pods, family, protocol):
    reply = reaches(lab, pods.far, lab.address("outside", family), PORT, protocol)
    assert reply.source == lab.address("node2", family)


def test_pods_and_host_with_one_source_port_do_not_collide(lab, pods, family, protocol):
    outside = lab.address("outside", family)
    streams = [
        Stream(lab, host, outside, PORT, protocol, source_port=20000)
        for host in ("node1", pods.a, pods.near)
    ]
    replies = [stream.exchange(10) for stream in streams * 2]
    assert all(replies)
    assert len({reply.source_port for reply in replies}) == 3


def test_a_range_can_be_exempt_from_masquerade(lab, pods, family):
    exempt = {4: "10.225.0.0/16", 6: "fd00:225::/64"}[family]
    lab.fabric.assign("node1", pods.a.address(family))
    lab.defer(lambda: lab.fabric.unassign("node1", pods.a.address(family)))
    lab.restart_agent("node1", {"masquerade.except": exempt})
    reply = reaches(lab, pods.a, lab.address("outside", family), PORT)
    assert reply.source == pods.a.address(family)


@pytest.mark.parametrize(("client", "server"), PATHS)
def test_ping_works_whole_and_in_fragments(lab, client, server, family):
    for size in (56, 4000):
        wait_for(lambda size=size: ping(lab, client, lab.address(server, family), size), "a pong")


@pytest.mark.parametrize(("client", "server"), PATHS)
def test_a_closed_port_refuses(lab, client, server, family, protocol):
    blocked(lab, client, lab.address(server, family), 9, protocol, REFUSED)


def hop(lab, host, address, ttl):
    """Who answers a datagram with this hop limit, and whether that is the destination."""
    family = plan.family_of(address)
    level, limit, errors, offender = {
        4: (socket.IPPROTO_IP, socket.IP_TTL, IP_RECVERR, slice(20, 24)),
        6: (socket.IPPROTO_IPV6, socket.IPV6_UNICAST_HOPS, IPV6_RECVERR, slice(24, 40)),
    }[family]
    with lab.socket(host, family, socket.SOCK_DGRAM) as tracer:
        tracer.setsockopt(level, limit, ttl)
        tracer.setsockopt(level, errors, 1)
        tracer.settimeout(1)
        tracer.sendto(b"trace", (address, 33434 + ttl))
        try:
            tracer.recv(1)
        except TimeoutError:
            return None
        except OSError as error:
            report = tracer.recvmsg(64, 256, socket.MSG_ERRQUEUE)[1][0][2]
            arrived = error.errno == errno.ECONNREFUSED
            return socket.inet_ntop(tracer.family, report[offender]), arrived
    raise AssertionError("a closed port answered")


@pytest.mark.parametrize(
    ("client", "route"),
    [
        ("net/a", ["node1", "net/near"]),
        ("net/a", ["node1", "node2", "net/far"]),
        ("net/a", ["node1", "node2"]),
        ("node1", ["node2", "net/far"]),
        ("net/a", ["node1", "fabric", "outside"]),
    ],
)
def test_traceroute_shows_each_hop(lab, client, route, family):
    address = lab.address(route[-1], family)
    for ttl, name in enumerate(route, 1):
        who, arrived = wait_for(lambda ttl=ttl: hop(lab, client, address, ttl), f"hop {ttl}")
        assert arrived == (name == route[-1])
        if name != "fabric":
            assert who == lab.address(name, family)


def test_a_packet_of_the_pod_mtu_crosses_in_one_piece(lab, pods, family):
    from scapy.layers.inet import IP, UDP

    assert (mtu(lab, "node1"), mtu(lab, "node1", "weft0"), mtu(lab, pods.a)) == (1500, 1450, 1450)
    level, option, headers = (
        (0, IP_MTU_DISCOVER, 28) if family == 4 else (41, IPV6_MTU_DISCOVER, 48)
    )
    with (
        Capture(lab, "fabric", "node1-eth0") as wire,
        Stream(lab, pods.a, pods.far.address(family), PORT, "udp") as stream,
    ):
        stream.socket.setsockopt(level, option, PMTUDISC_DO)
        assert stream.exchange(10, size=1450 - headers)
        outer = wire.wait(lambda packet: IP in packet and packet[IP].len == 1500)
    assert (outer[IP].src, outer[IP].dst) == (lab.address("node1"), lab.address("node2"))
    assert (outer[UDP].dport, outer[IP].frag, outer[IP].flags.MF) == (TUNNEL_PORT, 0, False)


@pytest.mark.parametrize(("client", "server"), PATHS)
def test_bulk_data_arrives_intact(lab, client, server, family):
    transfer(lab, client, lab.address(server, family), PORT, 2 << 20)


def test_checksums_are_right_with_offloads_off(make_lab):
    lab = make_lab(control="files", dual_stack=True)
    pods = populate(lab)
    links = [(host, "eth0") for host in pods.servers]
    links += [("fabric", f"{host}-eth0") for host in ("node1", "node2", "outside")]
    links += [(pod.node, pod.veth) for pod in (pods.a, pods.near, pods.far)]
    links += [(node, "weft0") for node in lab.nodes]
    for host, link in links:
        off = [word for name in ("tx", "rx", "tso", "gso", "gro") for word in (name, "off")]
        lab.run(host, "ethtool", "-K", link, *off)
    lab.patch("Pod", "net/far", {"metadata": {"labels": {"app": "far"}}})
    ports = [(80, PORT), (80, PORT, "UDP")]
    lab.apply(manifests.service("net/far", {"app": "far"}, ports, ipFamilyPolicy="PreferDualStack"))

    for family in lab.families:
        targets = [(client, lab.address(server, family), PORT) for client, server in PATHS]
        targets += [(client, lab.cluster_ip("net/far", family), 80) for client in (pods.a, "node1")]
        for target in targets:
            reaches(lab, *target, "udp", size=1001)
            transfer(lab, *target, 256 << 10)
    for host in pods.servers:
        counters = json.loads(lab.run(host, "nstat", "-asjz", "*CsumErrors").stdout)["kernel"]
        assert set(counters.values()) == {0}, (host, counters)


def test_there_is_no_netfilter_rule(lab):
    for node in lab.nodes:
        assert lab.run(node, "nft", "list", "ruleset").stdout == ""
        for tables in ("ip_tables_names", "ip6_tables_names"):
            assert lab.run(node, "cat", f"/proc/net/{tables}", check=False).stdout == ""


@pytest.mark.parametrize("stop", ["stop_agent", "kill_agent"])
def test_no_packet_is_lost_while_agents_restart(lab, pods, stop):
    streams = [
        Stream(lab, client, lab.address(server, family), PORT, protocol).start(0.05, 10)
        for client, server in [("net/a", "net/far"), ("node2", "net/a"), ("net/a", "outside")]
        for family in lab.families
        for protocol in ("tcp", "udp")
    ]
    for node in lab.nodes:
        getattr(lab, stop)(node)
    streams[0].advance()
    assert probe(lab, pods.near, pods.far.address(), PORT, timeout=10)

    for node in lab.nodes:
        lab.start_agent(node)
    streams[0].advance()
    connected(lab, pods.far, pods.near)
    for stream in streams:
        assert all(stream.stop()), stream.peer
    for node in lab.nodes:
        assert lab.metrics(node).value("weft_repairs_total") == 0


def test_bpftool_shows_named_programs_and_readable_maps(lab, pods):
    def bpftool(*words):
        return json.loads(lab.run("node1", "bpftool", "-j", *words).stdout)

    programs = bpftool("net", "show")[0]["tc"]
    assert {program["devname"] for program in programs} >= {"eth0", "weft0", pods.a.veth}
    for program in programs:
        loaded = bpftool("prog", "show", "id", program["id"])
        assert loaded["name"].startswith("weft_")
        assert loaded["btf_id"]

    pins = {pin.name: pin for pin in lab.path("node1", "/sys/fs/bpf/weft").rglob("weft_*")}
    for name, field in [("routes", "tunnel"), ("endpoints", "ifindex"), ("conns", "packets")]:
        assert f"weft_{name}" in pins
        entries = bpftool("map", "dump", "pinned", f"/sys/fs/bpf/weft/weft_{name}")
        assert field in entries[0]["formatted"]["value"]
