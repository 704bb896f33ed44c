"""What the tests of nodes and the overlay share."""

import contextlib
import socket
import struct
import types

from traffic import reaches, serve
from weftlab import plan, wait_for

PORT = 7000
TUNNEL_PORT = 8472
TUNNEL_VNI = 0x7765
GATEWAY_MAC = "ee:77:65:66:74:01"


def populate(lab):
    """Pods a and near on node1 and far on node2. They, the nodes and the outside serve PORT."""
    pods = types.SimpleNamespace(
        a=lab.add_pod("net/a", "node1"),
        near=lab.add_pod("net/near", "node1"),
        far=lab.add_pod("net/far", "node2"),
    )
    hosts = [*vars(pods).values(), "node1", "node2", "outside"]
    pods.servers = {str(host): serve(lab, host, PORT) for host in hosts}
    connected(lab, pods.a, pods.far)
    return pods


def connected(lab, client, server):
    for family in lab.families:
        reaches(lab, client, lab.address(server, family), PORT, backend=server)


@contextlib.contextmanager
def counted(lab, node, metric, **labels):
    """Asserts that a counter rises during the block."""
    before = lab.metrics(node).value(metric, **labels)
    yield
    wait_for(lambda: lab.metrics(node).value(metric, **labels) > before, f"{metric} {labels}")


def dropped(lab, node, reason):
    return counted(lab, node, "weft_dropped_packets_total", reason=reason)


def repaired(lab, node, kind):
    return counted(lab, node, "weft_repairs_total", kind=kind)


@contextlib.contextmanager
def uplink_down(lab, node):
    """Afterwards, puts back the node's own address and routes, as its network manager would."""
    routes = [lab.ip(node, f"-{family} route show default")[0] for family in lab.families]
    restore = [f"address add {ipv6}/64 dev eth0 noprefixroute" for ipv6 in lab.addresses(node)[1:]]
    restore += [f"route add default via {route['gateway']} dev eth0" for route in routes]
    lab.configure(node, ["link set eth0 down"])
    yield
    lab.configure(node, ["link set eth0 up", *restore])


def problems(lab, node):
    _, status = lab.agent_request(node, "GET", "/v1/status")
    return "\n".join(problem["message"] for problem in status["problems"])


def mtu(lab, host, link="eth0"):
    return lab.ip(host, f"link show {link}")[0]["mtu"]


def datagram(source, destination, port=PORT, payload=b"unwanted\n"):
    from scapy.layers.inet import IP, UDP
    from scapy.layers.inet6 import IPv6

    layer = IP if plan.family_of(destination) == 4 else IPv6
    return layer(src=source, dst=destination) / UDP(sport=6999, dport=port) / payload


def tunnelled(packet):
    """The UDP payload that carries a packet through the overlay."""
    from scapy.layers.l2 import Ether

    frame = Ether(src="02:00:00:00:00:01", dst=GATEWAY_MAC) / packet
    return struct.pack("!II", 1 << 27, TUNNEL_VNI << 8) + bytes(frame)


def send(lab, host, address, port, payload):
    with lab.socket(host, plan.family_of(address), socket.SOCK_DGRAM) as sender:
        sender.sendto(payload, (address, port))
