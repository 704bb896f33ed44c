"""Floods, a full connection table, and time without an agent. Limits and clocks are shortened."""

import contextlib
import socket
import struct

import pytest

from overlay import PORT, connected, dropped, populate, problems
from policy_tools import enforce
from service_helpers import expose, node_port
from tables import dump
from traffic import TIMEOUT, Stream, probe, reaches, serve
from weftlab import manifests, plan, wait_for

FLOWS = 512
SILENT_PORT = 7001
FULL = "CT_MAP_INSERTION_FAILED"
QUOTA = "CONNECTION_QUOTA_EXCEEDED"
SETTINGS = {
    "tables.connections": 2 * FLOWS,
    "connections.tcpOpeningTimeout": "2s",
    "connections.tcpClosedTimeout": "1s",
    "connections.datagramTimeout": "2s",
    "connections.sweepInterval": "200ms",
}
PORTS = [(80, PORT, "TCP"), (80, PORT, "UDP")]
SILENT_PORTS = [(80, SILENT_PORT, "TCP"), (80, SILENT_PORT, "UDP")]

pytestmark = pytest.mark.lab(control="files", dual_stack=True, settings=SETTINGS)


@pytest.fixture(scope="module")
def pods(lab):
    made = populate(lab)
    rules = "table inet quiet { chain in { type filter hook input priority 0; "
    rules += f"meta l4proto {{ tcp, udp }} th dport {SILENT_PORT} drop; }}; }}"
    for host in (made.far, "outside"):
        lab.run(host, "nft", rules)
    expose(lab, "net/web", [made.far], PORTS, type="NodePort")
    expose(lab, "net/silent", [made.far], SILENT_PORTS, type="NodePort")
    return made


def flood(lab, host, address, port, protocol, count, answered=False):
    """First packets of as many flows, none of which the sender follows up."""
    from scapy.utils import checksum

    family = plan.family_of(address)
    number = socket.getprotobyname(protocol)
    with lab.socket(host, family, socket.SOCK_RAW, number) as raw:
        ends = (socket.inet_pton(raw.family, end) for end in (lab.address(host, family), address))
        pseudo = b"".join(ends) + struct.pack("!HH", number, 20)
        for source in range(10000, 10000 + count):
            if protocol == "tcp":
                head, tail = struct.pack("!HHIIBBH", source, port, 1, 0, 0x50, 2, 1024), bytes(2)
            else:
                head, tail = struct.pack("!HHH", source, port, 20), bytes(12)
            check = checksum(pseudo + head + bytes(2) + tail) or 0xFFFF
            raw.sendto(head + struct.pack("!H", check) + tail, (address, 0))
            # An answer that came after its flow was evicted would make the server a sender too.
            if answered:
                raw.settimeout(20)
                raw.recv(1)


def flooded(lab, node="node1"):
    ports = {SILENT_PORT, node_port(lab, "net/silent"), node_port(lab, "net/silent", "udp")}
    return sum(int.from_bytes(key[34:36]) in ports for key in dump(lab, node, "conns"))


def steady(lab, pods, family):
    """Connections that are open before a flood, once the last test's has expired."""
    wait_for(lambda: not any(flooded(lab, node) for node in lab.nodes), "a quiet table")
    nodeport = lab.address("node1", family), node_port(lab, "net/web")
    targets = [
        (pods.a, pods.far.address(family), PORT),
        (pods.near, lab.cluster_ip("net/web", family), 80),
        (pods.near, lab.address("outside", family), PORT),
        ("outside", *nodeport),
    ]
    for target in targets:
        reaches(lab, *target)
    return [Stream(lab, *target).start(timeout=20) for target in targets]


@contextlib.contextmanager
def evicting(lab):
    """The block makes node1 evict flows, and refuse none."""

    def read():
        metrics = lab.metrics("node1")
        refused = (metrics.value("weft_dropped_packets_total", reason=why) for why in (FULL, QUOTA))
        return metrics.value("weft_conntrack_evictions_total"), sum(refused)

    evicted, refused = read()
    yield
    assert read()[0] > evicted
    assert read()[1] == refused


def assert_unharmed(streams):
    for stream in streams:
        stream.advance()
        assert all(stream.stop()), stream.peer


@pytest.mark.parametrize(
    ("victim", "family", "protocol"),
    [("net/far", 4, "tcp"), ("net/far", 6, "udp"), ("outside", 4, "udp")],
)
def test_a_pods_flood_spares_the_others(lab, pods, victim, family, protocol):
    streams = steady(lab, pods, family)
    with evicting(lab):
        flood(lab, pods.a, lab.address(victim, family), SILENT_PORT, protocol, 4 * FLOWS)
    # UDP, because a retransmission would hide a refusal.
    for server in (pods.far, "outside", "node2"):
        assert probe(lab, pods.near, lab.address(server, family), PORT, "udp", timeout=20)
    assert_unharmed(streams)


@pytest.mark.parametrize(("family", "protocol"), [(4, "udp"), (6, "tcp")])
def test_a_flood_from_outside_spares_the_cluster(lab, pods, family, protocol):
    streams = steady(lab, pods, family)
    port = node_port(lab, "net/silent", protocol)
    with evicting(lab):
        flood(lab, "outside", lab.address("node1", family), port, protocol, 4 * FLOWS)
    for client in (pods.a, pods.near):
        assert probe(lab, client, lab.cluster_ip("net/web", family), 80, "udp", timeout=20)
    assert probe(lab, "outside", lab.address("node1", family), PORT, "udp", timeout=20)
    assert_unharmed(streams)


@pytest.mark.parametrize("sender", ["net/a", "outside"])
@pytest.mark.parametrize(("port", "protocol"), [(9, "tcp"), (PORT, "udp")])
def test_an_answered_flood_makes_room_and_is_reported(make_lab, sender, port, protocol):
    lab = make_lab(control="files", nodes=1, settings={"tables.connections": 600})
    client, _, web = (lab.add_pod(f"net/{name}", "node1") for name in ("near", "a", "web"))
    serve(lab, web, PORT)
    expose(lab, "net/web", [web], [(80, port, protocol.upper())], type="NodePort")
    target = lab.address("node1"), node_port(lab, "net/web", protocol)

    with evicting(lab):
        flood(lab, sender, *target, protocol, 400, answered=True)
    assert probe(lab, client, web.address(), PORT, timeout=20)
    # A connection that was refused is finished, and losing one of those is no problem.
    assert (f"most recently from {lab.address(sender)}" in problems(lab, "node1")) == (port == PORT)
    assert ("evicted" in lab.run("node1", "weft", "doctor", check=False).stdout) or port != PORT


def test_a_pod_that_holds_all_it_can_leaves_room_and_frees_it_when_deleted(make_lab):
    lab = make_lab(control="files", settings={**SETTINGS, "tables.connections": 128})
    pods = populate(lab)
    enforce(lab, manifests.network_policy("net/closed", podSelector={"matchLabels": {"shut": "y"}}))
    shut = lab.add_pod("net/shut", "node1", {"shut": "y"})
    server = serve(lab, shut, PORT)

    held = [Stream(lab, pods.a, lab.address("node1"), PORT) for _ in range(56)]
    assert all(stream.exchange(30) for stream in held)
    with dropped(lab, "node1", QUOTA):
        assert not probe(lab, pods.a, lab.address("node1"), PORT, timeout=0.2)
    assert "connections table holds 56 established" in problems(lab, "node1")
    assert "refused in the last minute" in problems(lab, "node1")
    assert not probe(lab, pods.a, shut.address(), PORT, "udp", timeout=0.2)
    assert all(stream.exchange(20) for stream in held)
    for client in (pods.near, "node1"):
        assert probe(lab, client, pods.far.address(), PORT, timeout=20)
    assert probe(lab, "node1", pods.a.address(), PORT, timeout=20)

    lab.delete_pod(pods.a)
    wait_for(lambda: not dump(lab, "node1", "conns"), "its entries to go")
    assert "connections table holds" not in problems(lab, "node1")
    assert server.seen == []


def test_flows_open_and_expire_with_the_agent_down(lab, pods):
    streams = steady(lab, pods, 4)
    lab.kill_agent("node1")

    def opened():
        flood(lab, pods.a, pods.far.address(), SILENT_PORT, "udp", 100)
        return flooded(lab)

    for _ in range(2):
        wait_for(opened, "new flows")
        wait_for(lambda: not flooded(lab), "the kernel's own sweep")
    connected(lab, pods.a, pods.far)
    assert probe(lab, pods.a, lab.cluster_ip("net/web"), 80, timeout=20)
    assert_unharmed(streams)


def test_an_idle_connection_outlasts_every_short_timeout(lab, pods):
    streams = steady(lab, pods, 4)
    assert_unharmed(streams)
    flood(lab, pods.near, pods.far.address(), SILENT_PORT, "tcp", 1)
    wait_for(lambda: not flooded(lab), "a younger, unanswered flow to expire")
    assert all(stream.exchange(20) for stream in streams)
    assert lab.agent_request("node1", "GET", "/v1/config")[1]["connections.tcpTimeout"] == "24h"


def test_a_connection_idle_past_its_timeout_is_reset_or_resumed_but_never_silent(make_lab):
    lab = make_lab(control="files", settings={**SETTINGS, "connections.tcpTimeout": "1s"})
    pods = populate(lab)
    expose(lab, "net/web", [pods.far], PORTS, type="NodePort")
    targets = [
        (pods.a, pods.far.address(), PORT),
        (pods.a, lab.cluster_ip("net/web"), 80),
        (pods.a, lab.address("outside"), PORT),
        ("outside", lab.address("node1"), node_port(lab, "net/web")),
    ]
    streams = [Stream(lab, *target) for target in targets]
    assert all(stream.exchange(20) for stream in streams)
    wait_for(lambda: not any(dump(lab, node, "conns") for node in lab.nodes), "them to expire")
    outcomes = [stream.exchange(10).outcome for stream in streams]
    assert outcomes[0] == "OK"
    assert TIMEOUT not in outcomes
