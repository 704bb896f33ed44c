"""Joins a lab's two nodes by NICs like Azure's. wire.bpf.c says how."""

import contextlib
from collections.abc import Iterator

from weftlab import Lab, fabric, plan, programs

WIRE = programs.BUILD / "weft-wire"
NODES = ("node1", "node2")
FALLBACK = ("fallback", "fallback-end")


class Wire:
    def __init__(self, lab: Lab) -> None:
        self.lab = lab
        near, far = FALLBACK
        pair = f"link add {near} mtu 9000 type veth peer name {far} mtu 9000"
        lab.configure(fabric.HOST, [pair, f"link set {near} up", f"link set {far} up"])
        lab.run(fabric.HOST, "ethtool", "-K", near, "tx", "off", "tx-udp-segmentation", "off")
        for node in NODES:
            # A veth merges only what a peer without TSO sends.
            lab.fabric.cut_segments(node)
            lab.run(node, "ethtool", "-K", "eth0", "gro", "on")
        self._attach()

    def _attach(self) -> None:
        ends = [word for it in NODES for word in (fabric.port_name(it), fabric.mac_address(it))]
        self.map_id = int(
            self.lab.run(fabric.HOST, WIRE, *FALLBACK, plan.GATEWAY_MAC, *ends).stdout
        )

    @contextlib.contextmanager
    def detached(self) -> Iterator[None]:
        links = (FALLBACK[1], *map(fabric.port_name, NODES))
        lines = "".join(f"qdisc del dev {link} clsact\n" for link in links)
        self.lab.run(fabric.HOST, "tc", "-batch", "-", input=lines)
        yield
        self._attach()
