"""Services and source NAT at the level of packets: sizes, fragments, SCTP and ports."""

import contextlib
import errno
import itertools
import os
import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
from scapy.layers.inet import IP, UDP, fragment
from scapy.layers.inet6 import IPv6, IPv6ExtHdrFragment, fragment6
from scapy.layers.sctp import SCTP, SCTPChunkInit, SCTPChunkInitAck

from service_helpers import PORT, TARGET, balance, expose, listed, node_port
from traffic import OK, Stream, blocked, probe, reaches, send_raw, serve, transfer
from weftlab import manifests, plan, wait_for

NODE_PORTS = range(30000, 32768)
AZURE_HOST_PORT = 65330
IP_MTU, IPV6_MTU = 14, 24
RESET_ON_CLOSE = socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)

pytestmark = pytest.mark.lab(control="files", dual_stack=True)

_ports = itertools.count(21000)


@pytest.fixture(scope="module")
def pods(lab):
    made = {"client": lab.add_pod("net/client", "node1")}
    with lab.scope():
        for name, node in (("near", "node1"), ("far", "node2")):
            made[name] = lab.add_pod(f"net/{name}", node, labels={"role": "server"})
            serve(lab, made[name], TARGET, TARGET + 1)
        yield made


def drops(lab, node, reason):
    return lab.metrics(node).value("weft_dropped_packets_total", reason=reason)


def header(source, destination):
    return (IPv6 if plan.family_of(source) == 6 else IP)(src=source, dst=destination)


def forget_path_mtus(lab, *hosts):
    for host in (*lab.nodes, "outside", *hosts):
        for family in lab.families:
            lab.configure(host, ["route flush cache"], family)
    for node, peer in itertools.permutations(lab.nodes):
        entry = "pinned", "/sys/fs/bpf/weft/weft_path_mtu", "key", *lab.address(peer).split(".")
        lab.run(node, "bpftool", "map", "delete", *entry, check=False)


# ---- Path MTU ----

PATHS = ["ClusterIP", "host", "off-cluster", "NodePort", "NodePort-hop", "balancer", "masquerade"]


@pytest.mark.parametrize("path", PATHS)
def test_senders_learn_a_narrow_path(lab, pods, family, path):
    """Inside the tunnel IPv6 needs its minimum of 1280 bytes, so its path is that much wider."""
    tunnelled = path in ("ClusterIP", "host", "NodePort-hop")
    name, client = f"net/mtu-{path.lower()}-{family}", pods["client"]
    backend = "outside" if path == "off-cluster" else pods["far"]
    serve(lab, "outside", TARGET)
    expose(lab, name, [backend], type="LoadBalancer")
    call = {
        "ClusterIP": lambda: (client, lab.cluster_ip(name, family), PORT),
        "host": lambda: ("node1", lab.cluster_ip(name, family), PORT),
        "off-cluster": lambda: (client, lab.cluster_ip(name, family), PORT),
        "NodePort": lambda: ("outside", lab.address("node2", family), node_port(lab, name)),
        "NodePort-hop": lambda: ("outside", lab.address("node1", family), node_port(lab, name)),
        "balancer": lambda: ("outside", balance(lab, name, "node2").address(family), PORT),
        "masquerade": lambda: (client, lab.address("outside", family), TARGET),
    }[path]()

    forget_path_mtus(lab, *pods.values())
    lab.defer(lambda: forget_path_mtus(lab, *pods.values()))
    lab.defer(lambda: lab.fabric.set_mtu(None))
    lab.fabric.set_mtu(1330 if tunnelled and family == 6 else 1280)
    transfer(lab, *call, 10 << 20, timeout=30)


def test_an_outside_client_learns_the_tunnels_mtu(lab, pods, family):
    """A datagram that fills the uplink cannot be forwarded to a backend on another node."""
    name = f"net/hop-{family}"
    expose(lab, name, [pods["far"]], type="NodePort")
    lab.defer(lambda: forget_path_mtus(lab, pods["far"]))
    stream = Stream(
        lab, "outside", lab.address("node1", family), node_port(lab, name, "udp"), "udp"
    )
    size = 1500 - (28 if family == 4 else 48)
    wait_for(lambda: stream.exchange(1, size), "a full-size datagram to come back")
    option = (socket.IPPROTO_IP, IP_MTU) if family == 4 else (socket.IPPROTO_IPV6, IPV6_MTU)
    assert stream.socket.getsockopt(*option) == (1450 if lab.options.ipam == "overlay" else 1500)


def test_a_backends_refusal_comes_back_from_the_frontend(lab, pods, family):
    name = f"net/closed-{family}"
    expose(lab, name, [pods["far"]], [(PORT, 9, "UDP")], type="NodePort")
    calls = [(host, lab.cluster_ip(name, family), PORT) for host in (pods["client"], "node1")]
    calls += [("outside", lab.address(n, family), node_port(lab, name, "udp")) for n in lab.nodes]
    for call in calls:
        blocked(lab, *call, "udp", outcome="REFUSED")


# ---- Fragments ----


def guard(lab, pods):
    """Allows only the target port, and waits until that is in force."""
    rule = {"ports": [{"port": TARGET, "protocol": "UDP"}]}
    selector = {"matchLabels": {"role": "server"}}
    calls = [
        (lab, pods["client"], pods[key].address(), TARGET + 1, "udp") for key in ("near", "far")
    ]
    lab.defer(lambda: [reaches(*call) for call in calls])
    lab.apply(manifests.network_policy("net/guard", podSelector=selector, ingress=[rule]))
    for call in calls:
        blocked(*call)


def fragments(source, destination, source_port, port, payload):
    udp = UDP(sport=source_port, dport=port) / payload
    if plan.family_of(source) == 4:
        return fragment(IP(src=source, dst=destination, id=source_port) / udp, 1200)
    return fragment6(header(source, destination) / IPv6ExtHdrFragment(id=source_port) / udp, 1280)


def test_large_datagrams_cross_every_frontend_but_no_denied_port(lab, pods, family):
    ports = [(PORT, TARGET, "UDP")]
    guard(lab, pods)
    lab.defer(lambda: forget_path_mtus(lab, *pods.values()))
    for server in (pods["near"], pods["far"]):
        name = f"{server}-large-{family}"
        expose(lab, name, [server], ports, type="NodePort")
        expose(lab, f"{name}-no", [server], [(PORT, TARGET + 1, "UDP")])
        for call in (
            (pods["client"], server.address(family), TARGET),
            (pods["client"], lab.cluster_ip(name, family), PORT),
            ("node1", lab.cluster_ip(name, family), PORT),
            ("outside", lab.address("node1", family), node_port(lab, name, "udp")),
        ):
            reaches(lab, *call, "udp", backend=server, size=4000)
        for call in (
            (pods["client"], server.address(family), TARGET + 1),
            (pods["client"], lab.cluster_ip(f"{name}-no", family), PORT),
        ):
            assert not probe(lab, *call, "udp", timeout=0.3, size=4000)


def test_large_datagrams_are_masqueraded(lab, pods, family):
    serve(lab, "outside", TARGET)
    lab.defer(lambda: forget_path_mtus(lab, pods["client"]))
    reply = reaches(lab, pods["client"], lab.address("outside", family), TARGET, "udp", size=4000)
    assert reply.source == lab.address("node1", family)


def test_overtaking_fragments_reach_only_an_allowed_port(lab, pods, family):
    client = pods["client"]
    guard(lab, pods)

    def echoed(address, port, timeout):
        source_port, payload = next(_ports), os.urandom(4000)
        with lab.socket(client, family, socket.SOCK_DGRAM) as receiver:
            receiver.bind(("", source_port))
            receiver.settimeout(timeout)
            pieces = fragments(client.address(family), address, source_port, port, payload)
            for piece in reversed(pieces):
                send_raw(lab, client, piece)
            with contextlib.suppress(TimeoutError):
                return receiver.recv(8000).endswith(payload)
        return False

    for server in (pods["near"], pods["far"]):
        assert echoed(server.address(family), TARGET, 10)
        assert not echoed(server.address(family), TARGET + 1, 0.3)

    name = f"net/overtaken-{family}"
    expose(lab, name, [pods["far"]])
    assert echoed(lab.cluster_ip(name, family), PORT, 10)


def test_overtaking_fragments_of_a_reply_are_translated(lab, pods, family):
    name, client, server = f"net/reversed-{family}", pods["client"], pods["far"]
    port, payload = next(_ports), os.urandom(4000)
    expose(lab, name, [server], [(PORT, port, "UDP")])
    with (
        lab.socket(server, family, socket.SOCK_DGRAM) as listener,
        lab.socket(client, family, socket.SOCK_DGRAM) as caller,
    ):
        listener.bind(("", port))
        listener.settimeout(10)
        caller.settimeout(10)
        caller.connect((lab.cluster_ip(name, family), PORT))
        caller.send(b"?")
        address, source_port = listener.recvfrom(1)[1][:2]
        pieces = fragments(server.address(family), address, port, source_port, payload)
        for piece in reversed(pieces):
            send_raw(lab, server, piece)
        assert caller.recv(8000) == payload


# ---- SCTP, which needs no socket of that kind ----


def sctp_round_trip(lab, client, address, port, server):
    """Returns the source that the server saw. Each packet must reach a socket with a right CRC."""
    family, source_port = plan.family_of(address), next(_ports)

    def arrival(raw, chunk):
        while True:
            data, peer = raw.recvfrom(1 << 16)
            data = data[20:] if family == 4 else data
            if chunk in (packet := SCTP(data)):
                del packet.chksum
                assert bytes(packet) == data
                return packet, peer[0]

    with contextlib.ExitStack() as stack:
        at_client, at_server = (
            stack.enter_context(lab.socket(host, family, socket.SOCK_RAW, socket.IPPROTO_SCTP))
            for host in (client, server)
        )
        at_client.settimeout(10)
        at_server.settimeout(10)
        at_server.bind((lab.address(server, family), 0))

        init = SCTP(sport=source_port, dport=port) / SCTPChunkInit(init_tag=7)
        at_client.sendto(bytes(init), (address, 0))
        request, source = arrival(at_server, SCTPChunkInit)
        assert (request.sport, request.dport) == (source_port, TARGET)

        ack = SCTP(sport=TARGET, dport=source_port, tag=7) / SCTPChunkInitAck(init_tag=8)
        at_server.sendto(bytes(ack), (source, 0))
        reply, replier = arrival(at_client, SCTPChunkInitAck)
        assert (replier, reply.sport, reply.dport) == (address, port, source_port)
    return source


@pytest.mark.parametrize("server", ["near", "far", "node1", "node2"])
def test_sctp_reaches_another_port_from_every_client(lab, pods, server):
    name, client, server = f"net/sctp-{server}", pods["client"], pods.get(server, server)
    expose(lab, name, [server], [(PORT, TARGET, "SCTP")], type="LoadBalancer")
    balancer = balance(lab, name, "node1")
    assert not listed(lab, "node1", name).get("problem")

    for family in lab.families:
        cluster_ip = lab.cluster_ip(name, family), PORT
        at_node = lab.address("node1", family), node_port(lab, name, "sctp")
        assert sctp_round_trip(lab, client, *cluster_ip, server) == client.address(family)
        sctp_round_trip(lab, "outside", balancer.address(family), PORT, server)
        sctp_round_trip(lab, "outside", *at_node, server)
        sctp_round_trip(lab, "node1", *cluster_ip, server)
        sctp_round_trip(lab, "node1", *at_node, server)


def test_sctp_reaches_a_host_port_from_the_host(lab):
    ports = [{"containerPort": TARGET, "hostPort": 7132, "protocol": "SCTP"}]
    pod = lab.add_pod("net/sctp-ported", "node1", ports=ports)
    for address in ("127.0.0.1", "::1", lab.address("node1", 4), lab.address("node1", 6)):
        source = sctp_round_trip(lab, "node1", address, 7132, pod)
        assert source == lab.address("node1", plan.family_of(address))


# ---- Source NAT ----


def is_permitted(port):
    return port >= 1024 and port not in NODE_PORTS and port != AZURE_HOST_PORT


def test_source_nat_avoids_node_ports_and_azures_port(lab, pods, family, protocol):
    serve(lab, "outside", TARGET)
    call = lab, pods["client"], lab.address("outside", family), TARGET, protocol
    for port in (30000, 31000, 32767, AZURE_HOST_PORT, *range(22000, 22100)):
        reply = probe(*call, timeout=10, source_port=port)
        assert reply.source == lab.address("node1", family)
        assert is_permitted(reply.source_port), port


def test_a_privileged_port_stays_privileged(lab, pods, family, protocol):
    serve(lab, "outside", TARGET)
    call = lab.address("outside", family), TARGET, protocol
    streams = [Stream(lab, pods[key], *call, source_port=700) for key in ("client", "near")]
    ports = {stream.exchange(10).source_port for stream in streams}
    assert len(ports) == 2
    assert max(ports) < 1024


@pytest.mark.parametrize("first", ["host", "pod"])
def test_the_host_and_a_pod_can_use_one_source_port(lab, pods, family, protocol, first):
    """Whichever comes second must not take the other's replies."""
    serve(lab, "outside", TARGET)
    call = lab.address("outside", family), TARGET, protocol
    hosts = ["node1", pods["client"]][:: 1 if first == "host" else -1]
    earlier = Stream(lab, hosts[0], *call, source_port=next(_ports))
    taken = earlier.exchange(10).source_port
    later = Stream(lab, hosts[1], *call, source_port=taken)
    assert later.exchange(10).source_port not in (None, taken)
    assert all(stream.exchange(10) for stream in (earlier, later, earlier))


def test_exhaustion_is_a_named_drop_and_closed_ports_are_reused(lab, pods):
    """The privileged ports are few enough to use up."""
    serve(lab, "outside", TARGET + 2, protocols=["tcp"])
    call, reason = (lab.address("outside"), TARGET + 2), "NO_MAPPING_FOR_NAT_MASQUERADE"
    before, held = drops(lab, "node1", reason), []

    def hold(host, port):
        held.append(stream := lab.socket(host))
        lab.defer(stream.close)
        stream.setsockopt(*RESET_ON_CLOSE)
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        stream.bind(("", port))
        stream.setblocking(False)
        assert stream.connect_ex(call) == errno.EINPROGRESS

    for port in range(1, 1024):
        hold(pods["client"], port)
        if port % 8 == 0:
            hold(pods["near"], port)
    assert drops(lab, "node1", reason) > before

    for stream in held:
        stream.close()
    reply = reaches(lab, pods["near"], *call, source_port=999)
    assert reply.source_port < 1024


@pytest.mark.slow
def test_a_hundred_thousand_short_connections_share_the_nodes_ports(lab, pods):
    server = serve(lab, "outside", TARGET, protocols=["tcp"])
    call = lab.address("outside"), TARGET
    long_lived = Stream(lab, pods["client"], *call).start(0.1, timeout=30)

    def connect(host, count):
        """The server closes first, as a web server does, so the client's ports are free at once."""
        for _ in range(count):
            with lab.socket(host) as stream:
                stream.settimeout(30)
                stream.connect((call[0], TARGET + 1))
                assert stream.recv(10) == b""

    def accept(listener, count):
        peers = set()
        for _ in range(count):
            connection, peer = listener.accept()
            connection.close()
            peers.add(peer)
        return peers

    shares = [(pods["client"], 50_000), (pods["near"], 50_000), ("node1", 10_000)]
    reason = "NO_MAPPING_FOR_NAT_MASQUERADE"
    before = drops(lab, "node1", reason)
    with lab.socket("outside") as listener, ThreadPoolExecutor(4) as pool:
        listener.bind(("", TARGET + 1))
        listener.listen(1024)
        listener.settimeout(60)
        peers = pool.submit(accept, listener, sum(count for _, count in shares))
        for client in [pool.submit(connect, *share) for share in shares]:
            client.result()

    assert {address for address, _ in peers.result()} == {lab.address("node1")}
    assert all(is_permitted(port) for _, port in peers.result())
    assert {reply.outcome for reply in long_lived.stop()} == {OK}
    assert len(server.seen) == 1
    assert drops(lab, "node1", reason) == before
