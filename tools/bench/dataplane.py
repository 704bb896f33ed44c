"""Work per CPU-second of the dataplanes, with both ends of the traffic on one core."""

import ctypes
import functools
import json
import os
import socket
import statistics
import struct
import time
from collections.abc import Callable, Iterator, Mapping

from weftlab import Lab, LabError, fabric, plan

from .clusters import (
    HOST,
    NODE_PORT,
    ROUTED_PEERS,
    TUNNELLED_PEERS,
    WEFT_OVERLAY,
    WEFT_VNET,
    Cluster,
    Clusters,
    Variant,
)
from .report import OF_HOST, OF_LOOPBACK
from .results import Section, paired
from .session import LOAD, Session, bpf_objects, on_one_core, say

Sample = dict[str, int]
Trials = Mapping[str, tuple[Cluster, Callable[[], Sample]]]
Rates = dict[str, list[float]]

# For each workload: its title, the unit of the host's own figure, and what to divide that by.
WORKLOADS = {
    "requests": ("Request/response", "per CPU-second", 1.0),
    "connections": ("New connections", "per CPU-second", 1.0),
    "stream": ("Stream", "Gbit per CPU-second", 1e9 / 8),
}
ONE_NODE = ", one node"
TARGETS = {
    WEFT_OVERLAY.name: {"requests": 0.78, "connections": 0.70, "stream": 0.70},
    WEFT_VNET.name: {"requests": 0.82, "connections": 0.74, "stream": 0.82},
    f"Weft{ONE_NODE}": {"requests": 0.88, "connections": 0.78, "stream": 0.78},
}

# By then the agents have swept away, and reported, every closed connection.
SWEPT_S = 15
FLOWS = 256


def _rates(session: Session, trials: Trials, settle_s: float = 1) -> Rates:
    """Work per CPU-second, where a cluster's agents count too.

    They are charged what they use at rest for as long as a sample runs, and everything above that
    from the first round until they have settled, shared out by work done.
    """
    at_rest = {name: cluster.agents_at_rest for name, (cluster, _) in trials.items()}
    before = {name: cluster.agents_cpu_ns() for name, (cluster, _) in trials.items()}
    began = time.monotonic_ns()
    samples = session.shuffled_rounds({name: trial for name, (_, trial) in trials.items()})
    time.sleep(settle_s)
    elapsed = time.monotonic_ns() - began
    rates = {}
    for name, (cluster, _) in trials.items():
        sharers = [other for other in trials if trials[other][0] is cluster]
        work = sum(entry["work"] + entry["warmUp"] for key in sharers for entry in samples[key])
        extra_ns = max(cluster.agents_cpu_ns() - before[name] - at_rest[name] * elapsed, 0)
        rates[name] = [
            1e9 / (entry["cpuNs"] * (1 + at_rest[name]) / entry["work"] + extra_ns / work)
            for entry in samples[name]
        ]
    return rates


def _best(rates: Rates, peers: list[Variant]) -> list[float]:
    return max((rates[peer.name] for peer in peers), key=statistics.median)


def compare(workload: str, session: Session, clusters: Clusters) -> Section:
    weft = [WEFT_OVERLAY, WEFT_VNET]
    title, unit, scale = WORKLOADS[workload]
    running = clusters.get([HOST, *weft, *ROUTED_PEERS, *TUNNELLED_PEERS])
    routes = {name: (cluster, cluster.across) for name, cluster in running.items()}
    local = {"loopback": HOST, f"Weft{ONE_NODE}": weft[0]}
    local |= {peer.dataplane + ONE_NODE: peer for peer in ROUTED_PEERS}
    routes |= {name: (running[it.name], running[it.name].within) for name, it in local.items()}
    say(f"measuring {title.lower()}")
    trials = {
        name: (cluster, functools.partial(route.run, workload, session.duration_ms))
        for name, (cluster, route) in routes.items()
    }
    rates = _rates(session, trials, SWEPT_S if workload == "connections" else 1)

    section = Section(workload, f"{title}, through a ClusterIP")
    for name, samples in rates.items():
        if name in (HOST.name, "loopback"):
            section.add(name, unit, [sample / scale for sample in samples])
        else:
            base, share = ("loopback", OF_LOOPBACK) if name in local else (HOST.name, OF_HOST)
            section.add(
                name, share, paired(samples, rates[base]), TARGETS.get(name, {}).get(workload)
            )
    for variant in weft:
        ratios = paired(rates[variant.name], _best(rates, ROUTED_PEERS))
        section.add(f"{variant.name} / best kube-proxy, plain routes", "times", ratios, 1.15)
    ratios = paired(rates[WEFT_OVERLAY.name], _best(rates, TUNNELLED_PEERS))
    section.add(f"{WEFT_OVERLAY.name} / best kube-proxy, kernel VXLAN", "times", ratios, 1.4)
    return section


def many_services(session: Session, clusters: Clusters) -> Section:
    few = Variant("10 Services, 10 policies", "weft", services=10, policies=10)
    many = Variant("10,000 Services, 5,000 policies", "weft", services=10000, policies=5000)
    trials = {
        name: (cluster, functools.partial(cluster.across.run, "connections", session.duration_ms))
        for name, cluster in clusters.get([few, many]).items()
    }
    rates = _rates(session, trials)
    section = Section("many-services", "New connections as Services and policies grow")
    for name, samples in rates.items():
        section.add(name, "per CPU-second", samples)
    section.add("many / few", "times", paired(rates[many.name], rates[few.name]), 0.95)
    return section


def _frames(lab: Lab) -> Iterator[bytes]:
    """Small UDP packets from `outside` to node1's NodePort, one for each flow."""
    macs = bytes.fromhex((fabric.mac_address("node1") + plan.GATEWAY_MAC).replace(":", ""))
    ends = socket.inet_aton(lab.address("outside")) + socket.inet_aton(lab.address("node1"))
    for flow in range(FLOWS):
        header = struct.pack("!BBHHHBB", 0x45, 0, 50, 0, 0, 64, socket.IPPROTO_UDP)
        checksum = -sum(struct.unpack("!9H", header + ends)) % 0xFFFF
        udp = struct.pack("!4H", 20000 + flow, NODE_PORT, 30, 0) + bytes(22)
        yield macs + b"\x08\x00" + header + checksum.to_bytes(2, "big") + ends + udp


def _flood(lab: Lab, duration_ms: int) -> Sample:
    port = fabric.port_name("node1")

    def forwarded() -> int:
        return int(lab.ip(fabric.HOST, "-s link show", port)[0]["stats64"]["rx"]["packets"])

    before = forwarded()
    argv = (LOAD, "frames", port, lab.directory / "frames", duration_ms)
    sample: Sample = json.loads(lab.run(fabric.HOST, *on_one_core(), *argv).stdout)
    sent, count = sample["work"] + sample["warmUp"], forwarded() - before
    if count < 0.99 * sent:
        raise LabError(f"lab {lab.name} forwarded only {count} of {sent} packets")
    return sample


def node_port(session: Session, clusters: Clusters) -> Section:
    """The fabric sends, and drops what the node passes on, so the node is most of the cost."""
    xdp = Variant("Weft, overlay, XDP", "weft", xdp=True)
    peers = [*ROUTED_PEERS, *TUNNELLED_PEERS]
    running = clusters.get([WEFT_OVERLAY, WEFT_VNET, xdp, *peers])
    port = fabric.port_name("node1")
    for lab in (cluster.lab for cluster in running.values()):
        (lab.directory / "frames").write_bytes(b"".join(_frames(lab)))
        # The fabric will not answer ARP either.
        known = f"dev eth0 lladdr {plan.GATEWAY_MAC} nud permanent"
        neighbours = lab.address("node2"), plan.GATEWAY[0]
        lab.configure("node1", [f"neighbour replace {address} {known}" for address in neighbours])
        lab.configure(fabric.HOST, [f"rule add priority 1 iif {port} blackhole"])
    if "xdp" not in running[xdp.name].lab.ip("node1", "link show eth0")[0]:
        raise LabError("Weft did not attach its XDP program")
    trials = {
        name: (cluster, functools.partial(_flood, cluster.lab, session.duration_ms))
        for name, cluster in running.items()
    }
    rates = _rates(session, trials)
    for lab in (cluster.lab for cluster in running.values()):
        lab.configure(fabric.HOST, ["rule del priority 1"])

    section = Section("node-port", "NodePort to a remote backend, 64-byte packets")
    for name, samples in rates.items():
        section.add(name, "per CPU-second", samples)
    for name, target in ((WEFT_OVERLAY.name, 1.5), (WEFT_VNET.name, 1.5), (xdp.name, 2.5)):
        ratios = paired(rates[name], _best(rates, peers))
        section.add(f"{name} / best kube-proxy", "times", ratios, target)
    return section


def _programs(lab: Lab) -> dict[str, tuple[int, int, int]]:
    """Runs, nanoseconds and verified instructions of node1's programs."""
    result = {}
    for info in bpf_objects(lab.agent_pid("node1"), "prog_id"):
        shown = lab.run("node1", "bpftool", "--json", "prog", "show", "id", info["prog_id"])
        counts = int(info["run_cnt"]), int(info["run_time_ns"]), int(info.get("verified_insns", 0))
        result[json.loads(shown.stdout)["name"]] = counts
    return result


def programs(session: Session, clusters: Clusters) -> Section:
    cluster = clusters.get([WEFT_OVERLAY])[WEFT_OVERLAY.name]
    section = Section("programs", "Weft's programs on the client's node")
    # The kernel times programs only while this descriptor is open.
    if (statistics_fd := ctypes.CDLL("libbpf.so.1").bpf_enable_stats(0)) < 0:
        raise LabError(f"cannot turn on BPF statistics: {os.strerror(-statistics_fd)}")
    try:
        after = _programs(cluster.lab)
        for name in ("requests", "connections"):
            cluster.across.run(name, 5 * session.duration_ms)
            before, after = after, _programs(cluster.lab)
            for program, (runs, ns, _) in sorted(after.items()):
                if (runs := runs - before[program][0]) > 100:
                    label = f"{program}, {WORKLOADS[name][0].lower()}"
                    section.add(label, "ns a run", [(ns - before[program][1]) / runs])
    finally:
        os.close(statistics_fd)
    for program, (_, _, instructions) in sorted(after.items()):
        section.add(f"{program}, verified", "instructions", [instructions])
    return section
