"""Faults of every kind under traffic. `make soak` sets the variables that choose the run."""

import os
import re
import shutil
import time
from pathlib import Path

import pytest

from chaos import Chaos
from overlay import PORT, problems
from service_helpers import listed, service
from tables import PINS, meaning
from traffic import probe
from weftlab import wait_for

SEED = int(os.environ.get("WEFT_SEED", "1"))
FAULTS = int(os.environ.get("WEFT_FAULTS", "14"))
RELAY = os.environ.get("WEFT_RELAY", "1") == "1"

# A run long enough to judge growth by.
SOAK = 100
GROWTH_KIB = 512
GROWTH_DESCRIPTORS = 4


def usage(lab, node):
    process = Path(f"/proc/{lab.agent_pid(node)}")
    kib = re.search(r"RssAnon:\s+(\d+)", (process / "status").read_text())[1]
    return int(kib), len(list((process / "fd").iterdir()))


def assert_tables_are_those_of_a_fresh_agent(lab, settings):
    def caught_up():
        """A last Service, which has reached a node only after all that came before it."""
        return all(listed(lab, node, "churn/last") for node in lab.nodes) and not any(
            problems(lab, node) for node in lab.nodes
        )

    def collected():
        """Unused sets and classes go within a few of the agent's one-second ticks."""
        first = {node: meaning(lab, node) for node in lab.nodes}
        time.sleep(4)
        return all(meaning(lab, node) == first[node] for node in lab.nodes) and first

    # With the controllers gone, nothing changes between the two readings.
    lab.stop_daemon("control", "kube-controller-manager")
    lab.apply(service("churn/last"))
    wait_for(caught_up, "every watch to be working", 120)
    survived = wait_for(collected, "the tables to stop changing", 120)
    for node in lab.nodes:
        lab.stop_agent(node)
        shutil.rmtree(lab.path(node, PINS))
        lab.start_agent(node, settings)
        assert meaning(lab, node) == survived[node], node


@pytest.mark.parametrize("encryption", ["off", pytest.param("wireguard", marks=pytest.mark.slow)])
def test_nothing_is_lost_leaked_or_let_through(make_lab, encryption):
    lab = make_lab(control="api", nodes=3, dual_stack=True, install=False, cilium_crds=True)
    # The check for cleartext between nodes cannot tell the TLS of a relay from a leak.
    relay = RELAY and encryption == "off"
    chaos = Chaos(lab, SEED, encryption, relay)
    samples, relayed = [], 0
    if FAULTS >= SOAK:
        # The flow history takes its memory as it fills, which would look like growth.
        for _ in range(10000):
            assert probe(lab, chaos.client, lab.address("node2"), PORT, "udp", timeout=60)
    # Encryption adds two kinds of fault.
    for number, fault in enumerate(chaos.faults(FAULTS + 2 * bool(chaos.tap)), 1):
        started = time.monotonic()
        print(f"seed {SEED}, fault {number}: {fault.__name__}", end="", flush=True)
        fault()
        chaos.check_traffic()
        samples.append(usage(lab, "node2"))
        relayed += lab.metrics("node2").value("weft_watch_via_relay", resource="pods")
        print(f", {time.monotonic() - started:.1f} s; node2's KiB and descriptors: {samples[-1]}")

    chaos.pause_streams()
    print(f"{sum(len(stream.replies) for stream in chaos.streams)} exchanges, none lost")
    chaos.check_addresses()
    print(f"after {relayed:.0f} of the faults, node2 was reading Pods from the relay")
    assert bool(relayed) == relay
    if FAULTS >= SOAK:
        kib, descriptors = zip(*samples, strict=True)
        half = FAULTS // 2
        assert max(kib[half:]) - max(kib[:half]) < GROWTH_KIB
        assert max(descriptors[half:]) - max(descriptors[:half]) <= GROWTH_DESCRIPTORS
    chaos.stopping.set()
    assert_tables_are_those_of_a_fresh_agent(lab, chaos.settings)
