"""Seeded random scenarios, played on both Weft and kube-proxy. See docs/reference/kube-proxy.md."""

import collections
import contextlib
import itertools
import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

import compare_packets as packets
import compare_sockets as sockets
from compare_allowed import RULES, explain
from compare_cluster import MOST_SCENARIOS, Cluster, Run
from weftlab import plan, programs

# Scenarios take these in turn. Those with the most routes and steps to choose from come twice.
PLAYS = (
    *(sockets.call, sockets.bind, sockets.sizes, sockets.segments, sockets.close),
    *(sockets.refuse, sockets.unallocated, sockets.change, sockets.replace_host_port),
    *(sockets.choice, sockets.share_port, sockets.share_backend, sockets.host_listens),
    *(sockets.shadow, sockets.sustain, packets.other_protocol, packets.sctp, packets.reorder),
    *(sockets.edit, sockets.headers, packets.ping_address, sockets.call, sockets.change),
)
SEED = int(os.environ.get("WEFT_SEED", 1))
SCENARIOS = int(os.environ.get("WEFT_SCENARIOS", 2 * len(PLAYS)))
ONLY = os.environ.get("WEFT_ONLY", "").split()
AT_ONCE = 48


def play(cluster, number):
    """A scenario depends only on the seed, its number and the address mode."""
    seed = f"{SEED} {number} {cluster.lab.options.ipam}"
    with Run(cluster, number % MOST_SCENARIOS, seed) as run:
        PLAYS[number % len(PLAYS)](run)
        return run.notes


def name_of(number):
    return PLAYS[number % len(PLAYS)].__name__


def describe(number, pairs):
    lines = [f"scenario {number}, {name_of(number)}:"]
    for theirs, ours in pairs:
        lines.append(f"  {(theirs or ours).step}: {(theirs or ours).route}")
        if rules_for(theirs, ours) is None:
            lines.append(f"     ! kube-proxy: {theirs and theirs.seen}")
            lines.append(f"     ! Weft:       {ours and ours.seen}")
        else:
            lines[-1] += f": {ours.seen}"
    return "\n".join(lines)


def rules_for(theirs, ours):
    is_same_step = theirs and ours and (theirs.step, theirs.route) == (ours.step, ours.route)
    return explain(theirs, ours.seen) if is_same_step else None


@pytest.mark.parametrize("first", range(0, SCENARIOS, MOST_SCENARIOS))
@pytest.mark.parametrize("mode", os.environ.get("WEFT_MODES", "overlay vnet").split())
def test_weft_does_what_kube_proxy_does(make_lab, mode, first):
    numbers = range(first, min(first + MOST_SCENARIOS, SCENARIOS))
    numbers = [n for n in numbers if not ONLY or str(n) in ONLY or name_of(n) in ONLY]
    options = {"control": "api", "dual_stack": True, "ipam": mode}
    settings = {"vnet.ranges": plan.NODE_SUBNET[0]} if mode == "vnet" else {}
    kube_proxy = {"dataplane": "nftables", "pod_dad": False}
    weft = {"settings": settings, "vnet_addresses": 100}
    with contextlib.ExitStack() as stack:
        running = []
        for dataplane in (kube_proxy, weft):
            cluster, pool = Cluster(make_lab(**options, **dataplane)), ThreadPoolExecutor(AT_ONCE)
            stack.callback(cluster.marker.close)
            stack.callback(pool.shutdown, cancel_futures=True)
            running.append(pool.map(play, itertools.repeat(cluster), numbers))
        results = list(zip(numbers, *running, strict=True))

    allowed, reports, steps = collections.Counter(), [], 0
    for number, theirs, ours in results:
        pairs = list(itertools.zip_longest(theirs, ours))
        verdicts = [rules_for(*pair) for pair in pairs]
        allowed.update(name for names in verdicts for name in names or [])
        steps += len(pairs)
        if None in verdicts:
            reports.append(describe(number, pairs))
    print(f"seed {SEED}: {len(results)} scenarios, {steps} steps, allowed: {dict(allowed)}")
    if reports:
        pytest.fail("\n".join([f"{len(reports)} scenarios differ", *reports]), pytrace=False)


def test_the_docs_list_the_allowed_differences():
    page = (programs.ROOT / "docs/reference/kube-proxy.md").read_text()
    assert re.findall(r"^\| \*\*(.+?)\*\*", page, re.MULTILINE) == list(RULES)
