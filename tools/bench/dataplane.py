"""Work per CPU-second of the dataplanes, and their latency."""

import contextlib
import ctypes
import functools
import itertools
import json
import os
import statistics
import time
from collections.abc import Callable, Mapping

from weftlab import Lab, LabError
from weftlab.fabric import VNET_MTU

from .clusters import (
    HOST,
    ROUTED_PEERS,
    TUNNELLED_PEERS,
    WEFT_OVERLAY,
    WEFT_VNET,
    Cluster,
    Clusters,
    Sample,
    Variant,
)
from .report import OF_HOST, OF_LOOPBACK
from .results import Section, paired
from .session import Session, bpf_objects, say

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
    WEFT_OVERLAY.name: {"requests": 0.86, "connections": 0.75},
    WEFT_VNET.name: {"requests": 0.89, "connections": 0.78, "stream": 0.90},
    f"Weft{ONE_NODE}": {"requests": 0.88, "connections": 0.78, "stream": 0.78},
}
# As multiples of the best kube-proxy.
VNET_TARGET = 1.25
TUNNEL_TARGET = 1.7
JUMBO_TARGET = 3

WEFT = [WEFT_OVERLAY, WEFT_VNET]
EVERY = [HOST, *WEFT, *ROUTED_PEERS, *TUNNELLED_PEERS]
RIVALS = (
    (WEFT_VNET, ROUTED_PEERS, "plain routes"),
    (WEFT_OVERLAY, TUNNELLED_PEERS, "kernel VXLAN"),
    (WEFT_OVERLAY, ROUTED_PEERS, "plain routes"),
)

# By then the agents have swept away, and reported, every closed connection.
SWEPT_S = 15


def work_rates(session: Session, trials: Trials, settle_s: float = 1) -> Rates:
    """Work per CPU-second, where a cluster's agents count too.

    They are charged what they use at rest for as long as a sample runs, and everything above that
    from the first round until they have settled, shared out by work done and agents involved.
    """
    at_rest = {name: cluster.agents_at_rest for name, (cluster, _) in trials.items()}
    before = {name: cluster.agents_cpu_ns() for name, (cluster, _) in trials.items()}
    began = time.monotonic_ns()
    samples = session.shuffled_rounds({name: trial for name, (_, trial) in trials.items()})
    time.sleep(settle_s)
    elapsed = time.monotonic_ns() - began
    rates = {}
    for name, (cluster, _) in trials.items():
        # Work on one node involves one of the two agents.
        shares = {
            key: 0.5 if key.endswith(ONE_NODE) else 1 for key in trials if trials[key][0] is cluster
        }
        work = sum(
            shares[key] * (it["work"] + it["warmUp"]) for key in shares for it in samples[key]
        )
        extra_ns = max(cluster.agents_cpu_ns() - before[name] - at_rest[name] * elapsed, 0)
        resting, busy_ns = shares[name] * at_rest[name], shares[name] * extra_ns / work
        rates[name] = [
            1e9 / (entry["cpuNs"] * (1 + resting) / entry["work"] + busy_ns)
            for entry in samples[name]
        ]
    return rates


def best(rates: Rates, peers: list[Variant]) -> list[float]:
    return max((rates[peer.name] for peer in peers), key=statistics.median)


def add_multiples(section: Section, rates: Rates, *targets: float | None) -> None:
    """The targets are in the order of RIVALS."""
    for (variant, peers, kind), target in itertools.zip_longest(RIVALS, targets):
        ratios = paired(rates[variant.name], best(rates, peers))
        label = f"{variant.name} / best kube-proxy, {kind}"
        section.add(label, "times", ratios, target)


def compare(workload: str, session: Session, clusters: Clusters) -> Section:
    title, unit, scale = WORKLOADS[workload]
    running = clusters.get(EVERY)
    routes = {name: (cluster, cluster.across) for name, cluster in running.items()}
    local = {"loopback": HOST, f"Weft{ONE_NODE}": WEFT_OVERLAY}
    local |= {peer.dataplane + ONE_NODE: peer for peer in ROUTED_PEERS}
    routes |= {name: (running[it.name], running[it.name].within) for name, it in local.items()}
    say(f"measuring {title.lower()}")
    trials = {
        name: (cluster, functools.partial(route.run, workload, session.duration_ms))
        for name, (cluster, route) in routes.items()
    }
    rates = work_rates(session, trials, SWEPT_S if workload == "connections" else 1)

    section = Section(workload, f"{title}, through a ClusterIP")
    for name, samples in rates.items():
        if name in (HOST.name, "loopback"):
            section.add(name, unit, [sample / scale for sample in samples])
        else:
            base, share = ("loopback", OF_LOOPBACK) if name in local else (HOST.name, OF_HOST)
            section.add(
                name, share, paired(samples, rates[base]), TARGETS.get(name, {}).get(workload)
            )
    add_multiples(section, rates, VNET_TARGET, TUNNEL_TARGET if workload == "stream" else None)
    return section


def _summary(key: str, title: str, rates: Rates, workload: str) -> Section:
    _, unit, scale = WORKLOADS[workload]
    section = Section(key, title)
    section.add(HOST.name, unit, [rate / scale for rate in rates[HOST.name]])
    for variant in WEFT:
        shares = paired(rates[variant.name], rates[HOST.name])
        section.add(f"{variant.name} / host network", "times", shares)
    add_multiples(section, rates)
    return section


def apart(workload: str, session: Session, clusters: Clusters) -> Section:
    title = f"{WORKLOADS[workload][0]}, with client and server on separate cores"
    trials = {
        name: (it, functools.partial(it.across.run, workload, session.duration_ms, apart=True))
        for name, it in clusters.get(EVERY).items()
    }
    say(f"measuring {title.lower()}")
    rates = work_rates(session, trials, SWEPT_S if workload == "connections" else 1)
    return _summary(f"{workload}-apart", title, rates, workload)


def jumbo(session: Session, clusters: Clusters) -> Section:
    overlay = Variant("Weft, overlay, MTU 3900", "weft", mtu=VNET_MTU)
    vnet = Variant("Weft, vnet, MTU 3900", "weft", "vnet", mtu=VNET_MTU)
    peer = Variant("nftables, kernel VXLAN, MTU 3900", "nftables", mtu=VNET_MTU)
    trials = {
        name: (it, functools.partial(it.across.run, "stream", session.duration_ms))
        for name, it in clusters.get([HOST, *WEFT, overlay, vnet, peer, *TUNNELLED_PEERS]).items()
    }
    say("measuring jumbo frames")
    rates = work_rates(session, trials)
    section = Section("jumbo", "Stream with jumbo frames, against an MTU of 1500 unless stated")
    for ours, label, theirs, target in (
        (overlay, HOST.name, rates[HOST.name], None),
        (overlay, WEFT_OVERLAY.name, rates[WEFT_OVERLAY.name], None),
        (vnet, WEFT_VNET.name, rates[WEFT_VNET.name], None),
        (overlay, "best kube-proxy, kernel VXLAN", best(rates, TUNNELLED_PEERS), JUMBO_TARGET),
        (overlay, peer.name, rates[peer.name], None),
    ):
        section.add(f"{ours.name} / {label}", "times", paired(rates[ours.name], theirs), target)
    return section


def many_flows(session: Session, clusters: Clusters) -> Section:
    running = clusters.get(EVERY)
    say("measuring many flows")
    with contextlib.ExitStack() as stack:
        trials = {
            name: (it, stack.enter_context(it.across.many_flows(session.duration_ms)))
            for name, it in running.items()
        }
        rates = work_rates(session, trials)
    return _summary("many-flows", "Requests on 1,000 connections at once", rates, "requests")


def latency(session: Session, clusters: Clusters) -> Section:
    trials = {
        name: functools.partial(it.across.run, "requests", session.duration_ms, apart=True)
        for name, it in clusters.get(EVERY).items()
    }
    say("measuring latency")
    times = {
        name: [sample["p99Ns"] / 1000 for sample in samples]
        for name, samples in session.shuffled_rounds(trials).items()
    }
    section = Section("latency", "The 99th percentile of a request's time, on separate cores")
    for name, samples in times.items():
        section.add(name, "µs", samples)
    for variant, peers, kind in RIVALS:
        theirs = min((times[peer.name] for peer in peers), key=statistics.median)
        ratios = paired(times[variant.name], theirs)
        section.add(f"{variant.name} / best kube-proxy, {kind}", "times", ratios)
    return section


def many_services(session: Session, clusters: Clusters) -> Section:
    few = Variant("10 Services, 10 policies", "weft", services=10, policies=10)
    many = Variant("10,000 Services, 5,000 policies", "weft", services=10000, policies=5000)
    trials = {
        name: (cluster, functools.partial(cluster.across.run, "connections", session.duration_ms))
        for name, cluster in clusters.get([few, many]).items()
    }
    rates = work_rates(session, trials)
    section = Section("many-services", "New connections as Services and policies grow")
    for name, samples in rates.items():
        section.add(name, "per CPU-second", samples)
    section.add("many / few", "times", paired(rates[many.name], rates[few.name]), 0.95)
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
