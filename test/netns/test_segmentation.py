"""UDP that travels as one large packet: sent with UDP_SEGMENT, or merged by a NIC's GRO."""

import os
import socket
import struct

import pytest

from service_helpers import PORT, expose, node_port
from weftlab import fabric, plan

UDP_SEGMENT, UDP_GRO = 103, 104
TARGET = 4433
SIZES = [1200] * 9 + [333]

# The features of the nodes' NICs, and of the fabric's ports, which stand for the wire.
OFFLOADS = {
    "whole": ("tx on gro off rx-udp-gro-forwarding off rx-gro-list off", "tx on"),
    "split": ("tx off gro off rx-udp-gro-forwarding off rx-gro-list off", "tx off"),
    "merged": ("tx on gro on rx-udp-gro-forwarding on rx-gro-list off", "tx off"),
    "listed": ("tx off gro on rx-udp-gro-forwarding off rx-gro-list on", "tx off"),
}


@pytest.fixture(scope="module", params=["overlay", "vnet"])
def cluster(request, module_lab):
    settings = {"vnet.ranges": plan.NODE_SUBNET[0]} if request.param == "vnet" else {}
    lab = module_lab(control="files", dual_stack=True, ipam=request.param, settings=settings)
    nodes = {"client": "node1", "near": "node1", "far": "node2"}
    pods = {name: lab.add_pod(f"quic/{name}", node) for name, node in nodes.items()}
    expose(lab, "quic/far", [pods["far"]], [(PORT, TARGET, "UDP")], type="NodePort")
    return lab, pods


@pytest.fixture(params=OFFLOADS)
def offloads(request, cluster):
    lab, _ = cluster
    nic, port = OFFLOADS[request.param]
    for node in lab.nodes:
        lab.run("fabric", "ethtool", "-K", fabric.port_name(node), *port.split())
        # A real NIC holds packets for a moment, and without that veth would merge none.
        hold = "echo 200000 >/sys/class/net/eth0/gro_flush_timeout"
        lab.run(node, "sh", "-ec", f"ethtool -K eth0 {nic}; {hold}")


def send_burst(sender, peer):
    datagrams = [os.urandom(size) for size in SIZES]
    segment = socket.SOL_UDP, UDP_SEGMENT, struct.pack("H", SIZES[0])
    sender.sendmsg([b"".join(datagrams)], [segment], 0, peer)
    return datagrams


def receive_burst(receiver, sent):
    """Returns the sender's address. A socket with UDP_GRO may get several datagrams at once."""
    missing = set(sent)
    while missing:
        data, control, _, peer = receiver.recvmsg(1 << 16, 64)
        size = struct.unpack("i", control[0][2])[0] if control else len(data)
        missing -= {data[start : start + size] for start in range(0, len(data), size)}
    return peer


def bursts_cross(lab, client, server, frontend, gro):
    """A flow's first burst arrives, and so do later ones, in both directions."""
    family = plan.family_of(frontend[0])
    with (
        lab.socket(client, family, socket.SOCK_DGRAM) as near,
        lab.socket(server, family, socket.SOCK_DGRAM) as far,
    ):
        far.bind(("", TARGET))
        for end in (near, far):
            end.setsockopt(socket.SOL_UDP, UDP_GRO, gro)
            end.settimeout(10)
        for _ in range(3):
            peer = receive_burst(far, send_burst(near, frontend))
            assert receive_burst(near, send_burst(far, peer))[:2] == frontend


@pytest.mark.usefixtures("offloads")
def test_every_datagram_of_a_burst_arrives(cluster, family):
    lab, pods = cluster
    client, near, far = pods.values()
    service = lab.cluster_ip("quic/far", family), PORT
    port = node_port(lab, "quic/far", "udp")
    direct = [(client, near), (client, far), (client, "node1"), (client, "node2")]
    direct += [(client, "outside"), ("node1", far)]
    paths = [(one, other, (lab.address(other, family), TARGET)) for one, other in direct]
    paths += [(host, far, service) for host in (client, "node1")]
    paths += [("outside", far, (lab.address(node, family), port)) for node in lab.nodes]
    for path in paths:
        for gro in (False, True):
            try:
                bursts_cross(lab, *path, gro)
            except TimeoutError:
                pytest.fail(f"datagrams were lost on {path}, with UDP_GRO {gro}")
