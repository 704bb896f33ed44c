"""Small packets from outside, through a NodePort, to a backend on another node."""

import contextlib
import functools
import json
import socket
import statistics
import struct
from collections.abc import Iterator

from weftlab import Lab, LabError, fabric, plan, programs

from .clusters import (
    HOST,
    NODE_PORT,
    ROUTED_PEERS,
    TUNNELLED_PEERS,
    WEFT_OVERLAY,
    WEFT_VNET,
    Clusters,
    Sample,
    Variant,
)
from .dataplane import best, work_rates
from .results import Section, paired
from .session import Session, on_one_core, say

FLOOD = programs.BUILD / "weft-flood"
FLOWS = 256
ATTEMPTS = 3
SENDER = "the sender alone"
TARGETS = {
    WEFT_OVERLAY: 1.5,
    WEFT_VNET: 1.5,
    Variant("Weft, overlay, XDP", "weft", xdp=True): 2.5,
    Variant("Weft, vnet, XDP", "weft", "vnet", xdp=True): 2.5,
}


def _frames(lab: Lab) -> Iterator[bytes]:
    """Small UDP packets from `outside` to node1's NodePort, one for each flow."""
    macs = bytes.fromhex((fabric.mac_address("node1") + plan.GATEWAY_MAC).replace(":", ""))
    ends = socket.inet_aton(lab.address("outside")) + socket.inet_aton(lab.address("node1"))
    for flow in range(FLOWS):
        header = struct.pack("!BBHHHBB", 0x45, 0, 50, 0, 0, 64, socket.IPPROTO_UDP)
        checksum = -sum(struct.unpack("!9H", header + ends)) % 0xFFFF
        udp = struct.pack("!4H", 20000 + flow, NODE_PORT, 30, 0) + bytes(22)
        yield macs + b"\x08\x00" + header + checksum.to_bytes(2, "big") + ends + udp


def _flood(lab: Lab, duration_ms: int, sink: str) -> Sample:
    links = ("flood0", "flood1", fabric.port_name("node1"))
    argv = (FLOOD, lab.directory / "frames", duration_ms, *links, sink)
    # A sample that lost packets would look cheap, so it is taken again.
    for _ in range(ATTEMPTS):
        sample: Sample = json.loads(lab.run(fabric.HOST, *on_one_core(), *argv).stdout)
        if sample["returned"] >= 0.99 * (sent := sample["work"] + sample["warmUp"]):
            return sample
        say(f"lab {lab.name} forwarded only {sample['returned']} of {sent} packets")
    raise LabError(f"lab {lab.name} keeps losing packets")


@contextlib.contextmanager
def _wired(lab: Lab) -> Iterator[None]:
    (lab.directory / "frames").write_bytes(b"".join(_frames(lab)))
    pair = "link add flood0 type veth peer name flood1"
    lab.configure(fabric.HOST, [pair, "link set flood0 up", "link set flood1 up"])
    yield
    lab.configure(fabric.HOST, ["link del flood0"])


def run(session: Session, clusters: Clusters) -> Section:
    peers = [*ROUTED_PEERS, *TUNNELLED_PEERS]
    running = clusters.get([HOST, *TARGETS, *peers])
    trials = {}
    with contextlib.ExitStack() as stack:
        for variant in (HOST, *TARGETS, *peers):
            lab = (cluster := running[variant.name]).lab
            if variant.xdp and "xdp" not in lab.ip("node1", "link show eth0")[0]:
                raise LabError("Weft did not attach its XDP program")
            assert cluster.across.wire
            stack.enter_context(cluster.across.wire.detached())
            stack.enter_context(_wired(lab))
            name, sink = (SENDER, "relay") if variant is HOST else (variant.name, "tc")
            flood = functools.partial(
                _flood, lab, session.duration_ms, "xdp" if variant.xdp else sink
            )
            trials[name] = (cluster, flood)
        rates = work_rates(session, trials)

    section = Section("node-port", "NodePort to a remote backend, 64-byte packets")
    for name, samples in rates.items():
        section.add(name, "per CPU-second", samples)
    sender_s = 1 / statistics.median(rates[SENDER])
    for variant, target in TARGETS.items():
        ours, theirs = rates[variant.name], best(rates, peers)
        label = f"{variant.name} / best kube-proxy"
        section.add(f"{label}, with the sender", "times", paired(ours, theirs), target)
        costs = ([1 / rate - sender_s for rate in each] for each in (theirs, ours))
        section.add(f"{label}, without", "times", paired(*costs))
    return section
