"""What travels as one large packet: sent with GSO, or merged by a NIC's GRO."""

import itertools
import os
import socket
import struct

import pytest

from service_helpers import PORT, expose, node_port
from traffic import Capture, reaches, serve, transfer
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


def set_offloads(lab, nic, port):
    # A real NIC holds packets for a moment, and without that veth would merge none.
    hold = "echo 200000 >/sys/class/net/eth0/gro_flush_timeout"
    for node in lab.nodes:
        lab.run("fabric", "ethtool", "-K", fabric.port_name(node), *port.split())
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


def paths(lab, pods, family):
    """Each is a client, a server, and the address and port that the client calls."""
    client, near, far = pods
    direct = [(client, server) for server in (near, far, *lab.nodes, "outside")] + [("node1", far)]
    for one, other in direct:
        yield one, other, (lab.address(other, family), TARGET)
    for host in (client, "node1"):
        yield host, far, (lab.cluster_ip("quic/far", family), PORT)
    for node in lab.nodes:
        yield "outside", far, (lab.address(node, family), node_port(lab, "quic/far", "udp"))


@pytest.mark.parametrize("ipam", ["overlay", "vnet"])
def test_every_datagram_of_a_burst_arrives(make_lab, ipam):
    settings = {"vnet.ranges": plan.NODE_SUBNET[0]} if ipam == "vnet" else {}
    lab = make_lab(control="files", dual_stack=True, ipam=ipam, settings=settings)
    nodes = {"client": "node1", "near": "node1", "far": "node2"}
    pods = [lab.add_pod(f"quic/{name}", node) for name, node in nodes.items()]
    expose(lab, "quic/far", pods[2:], [(PORT, TARGET, "UDP")], type="NodePort")
    every_path = [path for family in lab.families for path in paths(lab, pods, family)]
    for name, features in OFFLOADS.items():
        set_offloads(lab, *features)
        for path, gro in itertools.product(every_path, (False, True)):
            try:
                bursts_cross(lab, *path, gro)
            except TimeoutError:
                pytest.fail(f"{name} datagrams were lost on {path}, with UDP_GRO {gro}")


def test_the_outer_checksums_of_tunnelled_segments_are_right(make_lab):
    from scapy.layers.inet import UDP, in4_chksum

    lab = make_lab(control="files", dual_stack=True)
    client, server = lab.add_pod("bulk/client", "node1"), lab.add_pod("bulk/server", "node2")
    serve(lab, server, TARGET)
    expose(lab, "bulk/server", [server], [(PORT, TARGET, "TCP")])
    set_offloads(lab, "tx off gro on", "tx off")
    for family in lab.families:
        reaches(lab, client, frontend := lab.cluster_ip("bulk/server", family), PORT)
        with Capture(lab, "fabric", fabric.port_name("node1")) as capture:
            transfer(lab, client, frontend, PORT, 200_000)
        tunnelled = [frame.payload for frame in capture.captured if UDP in frame]
        summed = [packet for packet in tunnelled if packet[UDP].chksum]
        assert len(summed) > 20
        for packet in summed:
            assert in4_chksum(socket.IPPROTO_UDP, packet, packet.original[20:]) == 0
