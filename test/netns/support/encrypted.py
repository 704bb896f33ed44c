"""What the tests of encryption share: a workload on every path, and a tap on the fabric."""

import contextlib
import ipaddress
import itertools
import socket
import struct
import time

from overlay import PORT, populate
from service_helpers import expose, node_port
from traffic import Capture, Stream, reaches
from weftlab import plan, wait_for
from weftlab.fabric import port_name

ON = {"encryption": "wireguard"}
TRANSITION = {**ON, "wireguard.transition": "true"}
WIREGUARD_PORTS = {8473, 8474}
POD_MTU = 1390
PORTS = [(80, PORT, "TCP"), (80, PORT, "UDP")]
CLUSTER = [
    ipaddress.ip_network(text) for text in (*plan.NODE_SUBNET, *plan.POD_SUBNET, *plan.POD_RANGES)
]


def state(lab, node):
    return lab.agent_request(node, "GET", "/v1/status")[1]["modules"]["encryption"]


def wait_until_complete(lab):
    def complete(node):
        now = state(lab, node)
        return now["complete"] and now["peers"]["encrypted"] == len(lab.nodes) - 1

    wait_for(lambda: all(map(complete, lab.nodes)), "every path to be encrypted", 60)


def devices(lab, node):
    return [link["ifname"] for link in lab.ip(node, "link") if "weft-wg" in link["ifname"]]


def rotate(lab, node):
    request = {"weft.io/rotate-key": str(int(time.time()))}
    lab.patch("Node", node, {"metadata": {"annotations": request}})


def deploy(lab):
    """The pods of populate(), and NodePort Services of the far pod and of node2's host."""
    pods = populate(lab)
    expose(lab, "net/pod", [pods.far], PORTS, type="NodePort")
    expose(lab, "net/host", ["node2"], PORTS, type="NodePort")
    return pods


def paths(lab, pods):
    """Every way in which a pod's or a Service's traffic goes between node1 and node2."""
    for family, protocol in itertools.product(lab.families, ("tcp", "udp")):
        far, node1 = pods.far.address(family), lab.address("node1", family)
        for target in [
            (pods.a, far, PORT),
            (pods.a, lab.address("node2", family), PORT),
            (pods.a, lab.cluster_ip("net/pod", family), 80),
            (pods.a, lab.cluster_ip("net/host", family), 80),
            ("node1", far, PORT),
            ("node1", lab.cluster_ip("net/pod", family), 80),
            ("outside", node1, node_port(lab, "net/pod", protocol)),
            ("outside", node1, node_port(lab, "net/host", protocol)),
        ]:
            yield *target, protocol


@contextlib.contextmanager
def steady(lab, pods, timeout=10):
    """Keeps a connection busy on every path. None may lose a single exchange, even of UDP."""
    streams = []
    for path in paths(lab, pods):
        reaches(lab, *path)
        streams.append(Stream(lab, *path).start(0.1, timeout))
    yield streams
    for stream in streams:
        stream.advance(2)
        stream.stopping.set()
    for stream in streams:
        lost = {at: reply.outcome for at, reply in enumerate(stream.stop()) if not reply}
        assert not lost, (stream.protocol, stream.peer, stream.greeting, len(stream.replies), lost)


def describe(frame):
    """Says what a frame between two addresses of the cluster is. None for any other."""
    if frame[12:14] == b"\x08\x00":
        ends, protocol, payload = (frame[26:30], frame[30:34]), frame[23], frame[34:]
    elif frame[12:14] == b"\x86\xdd":
        ends, protocol, payload = (frame[22:38], frame[38:54]), frame[20], frame[54:]
    else:
        return None
    addresses = [ipaddress.ip_address(end) for end in ends]
    if not all(any(a in network for network in CLUSTER) for a in addresses):
        return None
    if any(str(address) in plan.GATEWAY for address in addresses):
        return None
    fragment = int.from_bytes(frame[20:22]) if len(ends[0]) == 4 else 0
    ports = struct.unpack("!HH", payload[:4].ljust(4))
    if protocol == socket.IPPROTO_UDP and fragment & 0x1FFF:
        return "fragment"
    if protocol == socket.IPPROTO_UDP and set(ports) <= WIREGUARD_PORTS:
        return "fragment" if fragment & 0x2000 else "wireguard"
    if protocol == socket.IPPROTO_ICMP and payload[0] == 3 and len(payload) >= 32:
        # A host without the device refuses a WireGuard packet, and quotes only ciphertext.
        return None if int.from_bytes(payload[30:32]) in WIREGUARD_PORTS else f"ICMP {addresses}"
    return f"protocol {protocol} {addresses[0]} > {addresses[1]} {ports}"


class Tap:
    """Sorts what nodes put on the fabric for each other, from now on."""

    def __init__(self, lab, *nodes, nic="eth0"):
        self.captures = [Capture(lab, "fabric", port_name(node, nic)) for node in nodes]
        self.kinds = set()

    def seen(self):
        for capture in self.captures:
            with contextlib.suppress(BlockingIOError):
                while True:
                    self.kinds.add(describe(capture.socket.recv(128)))
        return self.kinds - {None}

    def cleartext(self):
        return self.seen() - {"wireguard", "fragment"}
