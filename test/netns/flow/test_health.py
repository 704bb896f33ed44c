"""The health of connections, against what the kernel counts in their two ends."""

import collections
import contextlib
import json
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest

from flow_tools import QUICK_ENDS, connect, flows, lose, offline, wait_until_known
from traffic import probe, reaches, serve
from weftlab import manifests, wait_for

SETTINGS = {**QUICK_ENDS, "flows.reportInterval": "1s"}
pytestmark = pytest.mark.lab(control="files", dual_stack=True, settings=SETTINGS)

TCPI_TOTAL_RETRANS = 100
NODE_PORT = 30080
SIZE = 1 << 20

Pods = collections.namedtuple("Pods", "client near far")


@pytest.fixture(scope="module")
def pods(lab):
    made = Pods(
        lab.add_pod("shop/client", "node1"),
        lab.add_pod("store/near", "node1"),
        lab.add_pod("store/far", "node2", labels={"app": "far"}),
    )
    ports = [{"port": 80, "nodePort": NODE_PORT}]
    spec = {"type": "NodePort", "ipFamilyPolicy": "RequireDualStack"}
    lab.apply(manifests.service("store/far", {"app": "far"}, ports, **spec))
    wait_until_known(lab, *made)
    with contextlib.closing(serve(lab, made.far, 80)):
        for family in (4, 6):
            reaches(lab, "outside", lab.address("node1", family), NODE_PORT)
    return made


def send(sender, receiver, size=SIZE):
    writer = threading.Thread(target=sender.sendall, args=(bytes(size),))
    writer.start()
    while size:
        size -= len(data := receiver.recv(size))
        assert data
    writer.join()


def retransmitted(end):
    info = end.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
    return struct.unpack_from("I", info, TCPI_TOTAL_RETRANS)[0]


def nstat(lab, host, name):
    return json.loads(lab.run(host, "nstat", "-asjz", name).stdout)["kernel"][name]


def metric(lab, name, **labels):
    return sum(lab.metrics(node).value(f"weft_tcp_{name}", **labels) for node in lab.nodes)


def report(lab, *filters):
    """What `weft top` makes of both nodes' records, by source and destination."""
    lines = [line for node in lab.nodes for line in lab.flows(node, "--all", *filters)]
    lines.sort(key=lambda line: line["flow"]["time"])
    rows = json.loads(offline("top", "-o", "json", lines=lines).stdout)["health"]
    return {(row["source"], row["destination"]): row["health"] for row in rows}


def newest(lab, node, client_end):
    port = client_end.getsockname()[1]
    return flows(lab, node, "--from-port", port)[-1]["connection"]


def test_retransmissions_match_the_senders_own_counts_while_the_connection_lasts(lab, pods):
    client, near, far = pods
    paths = [
        (ends, node)
        for family in (4, 6)
        for ends, node in [
            (connect(lab, client, near, near.address(family)), "node1"),
            (connect(lab, client, far, far.address(family)), "node2"),
            (connect(lab, client, far, lab.cluster_ip("store/far", family)), "node2"),
        ]
    ]
    before = nstat(lab, client, "TcpRetransSegs")
    lose(lab, "fabric", "forward", "numgen inc mod 23 0")
    lose(lab, near, "input", "numgen inc mod 13 0")
    lose(lab, client, "input", f"ip saddr {near.address()} numgen inc mod 13 0")
    with ThreadPoolExecutor(len(paths)) as pool:
        list(pool.map(lambda path: (send(*path[0]), send(*reversed(path[0]))), paths))

    def agrees():
        sent, replied = ([retransmitted(ends[end]) for ends, _ in paths] for end in (0, 1))
        assert all(sent) and sum(replied)
        assert [newest(lab, "node1", e[0]).get("retransmits") for e, _ in paths] == sent
        assert [newest(lab, n, e[0]).get("reply_retransmits", 0) for e, n in paths] == replied
        shop = {"source_namespace": "shop", "destination_namespace": "store"}
        assert metric(lab, "retransmits_total", sender="client", **shop) == sum(sent)
        assert metric(lab, "retransmits_total", sender="server", **shop) == sum(replied)
        assert nstat(lab, client, "TcpRetransSegs") - before == sum(sent)
        rows = report(lab, "--from-pod", "shop/client").values()
        assert sum(row["retransmits"] for row in rows) == sum(sent)
        assert sum(row["replyRetransmits"] for row in rows) == sum(replied)
        return True

    wait_for(agrees, "the counts to agree with the kernel's", 20)


@pytest.mark.slow
def test_each_end_is_left_to_one_node_on_every_path(lab, pods, family):
    client, near, far = pods
    node1, node2 = (lab.address(node, family) for node in lab.nodes)
    first = 8000 + 10 * family
    paths = [
        (client, near, near.address(family), first),
        (client, far, far.address(family), first + 1),
        (client, "outside", lab.address("outside", family), first + 2),
        (client, "node1", node1, first + 3),
        (client, "node2", node2, first + 4),
        ("node1", near, near.address(family), first + 5),
    ]
    since = datetime.now(UTC).strftime("%FT%T.%fZ")
    for source, server, address, port in paths:
        for end in connect(lab, source, server, address, port, port):
            end.close()
    for end in connect(lab, "outside", far, node1, NODE_PORT):
        end.close()

    def settled():
        found = collections.defaultdict(list)
        for node in lab.nodes:
            for flow in flows(lab, node, "--protocol", "tcp"):
                if flow["event"] == "END" and flow["connection"]["start_time"] > since:
                    ends = flow["connection"].get("nearest_to", "").replace("BOTH", "CLIENT SERVER")
                    found[flow["l4"]["TCP"]["destination_port"]] += ends.split()
        for port in (80, *(path[-1] for path in paths)):
            assert sorted(found[port]) == ["CLIENT", "SERVER"], port
        return True

    wait_for(settled, "every connection to end")


def test_a_slow_reader_and_keep_alives_are_not_taken_for_loss(lab, pods):
    client, _, far = pods
    before = nstat(lab, far, "TcpExtTCPToZeroWindowAdv")
    counted = metric(lab, "zero_windows_total", sender="server")
    idle, _ = connect(lab, client, far, far.address(6))
    idle.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    idle.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
    writer, reader = connect(lab, client, far, far.address(), buffer=1 << 15)
    writer.setblocking(False)
    unread = 0
    for _ in range(2):
        probes = nstat(lab, client, "TcpExtTCPWinProbe")
        unread += writer.send(bytes(SIZE))
        wait_for(lambda p=probes: nstat(lab, client, "TcpExtTCPWinProbe") > p, "a window probe")
        while unread:
            unread -= len(reader.recv(unread))
    wait_for(lambda: nstat(lab, client, "TcpExtTCPKeepAlive"), "a keep-alive")
    closed = nstat(lab, far, "TcpExtTCPToZeroWindowAdv") - before
    assert closed >= 2

    def agrees():
        assert newest(lab, "node2", writer).get("reply_zero_windows") == closed
        assert metric(lab, "zero_windows_total", sender="server") - counted == closed
        assert newest(lab, "node1", writer).get("retransmits", 0) == retransmitted(writer)
        assert newest(lab, "node1", idle)["packets"] > 2
        assert "retransmits" not in newest(lab, "node1", idle)
        return True

    wait_for(agrees, "the counts to agree with the kernel's")


def test_failures_and_handshakes_are_counted_once(lab, pods):
    far = pods.far
    caller = lab.add_pod("desk/caller", "node1")
    wait_until_known(lab, caller)
    lose(lab, far, "input", "tcp dport 82")
    for family in (4, 6):
        for resetting in (0, 1, 1):
            ends = connect(lab, caller, far, far.address(family))
            ends[resetting].setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            ends[resetting].close()
        probe(lab, caller, far.address(family), 81)
        probe(lab, caller, far.address(family), 82, timeout=0.05)

    def agrees():
        desk = {"source_namespace": "desk"}
        assert metric(lab, "resets_total", sender="client", **desk) == 2
        assert metric(lab, "resets_total", sender="server", **desk) == 4
        assert metric(lab, "failed_connects_total", reason="REFUSED", **desk) == 2
        assert metric(lab, "failed_connects_total", reason="UNANSWERED", **desk) == 2
        assert metric(lab, "handshake_duration_seconds_count", **desk) == 6
        return True

    wait_for(agrees, "every failure to be reported", 20)
    assert nstat(lab, caller, "TcpEstabResets") == 6
    # The kernel does not count a connect that its caller abandons.
    assert nstat(lab, caller, "TcpAttemptFails") == 2
    [health] = report(lab, "--from-pod", "desk/caller", "--to-port", 80).values()
    assert (health["resets"], health["handshakes"]) == (6, 6)
    seconds = metric(lab, "handshake_duration_seconds_sum", source_namespace="desk")
    assert health["handshakeSeconds"] == pytest.approx(seconds / 6, abs=2e-6)
    for port in (81, 82):
        [health] = report(lab, "--from-pod", "desk/caller", "--to-port", port).values()
        assert health["failedConnects"] == 2
