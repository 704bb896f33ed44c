"""The agent's responsiveness and memory while it writes, checks and deletes 550,000 rule entries.

Every policy selects one pod, so each edit replaces the whole of one rule set.
"""

import contextlib
import socket
import time

from weftlab import Lab, manifests, wait_for
from weftlab.manifests import Object

from .results import Section
from .session import Session, cpu_ns, memory_mib, say

NODE = "node1"
POLICIES = 2000
BULK = "/apis/networking.k8s.io/v1/namespaces/bulk/networkpolicies"
PORT = 9000
PATIENCE_S = 300
REPAIR_INTERVAL_S = 5

# An edit needs room for both versions of the rule set.
SETTINGS = {"tables.rules": 1 << 21, "repairInterval": f"{REPAIR_INTERVAL_S}s"}

# A range takes 18 entries, a port takes one, and so do fragments: 275 in all.
PORTS = [{"port": 1024 * n + 1, "endPort": 1024 * n + 1022} for n in range(1, 16)]
PORTS += [{"port": port} for port in (22, 53, 80, 443)]


def _policy(number: int) -> Object:
    peer = {"ipBlock": {"cidr": f"198.18.{number // 256}.{number % 256}/32"}}
    return manifests.network_policy(f"bulk/p{number}", ingress=[{"from": [peer], "ports": PORTS}])


def _rule_entries(lab: Lab) -> int:
    return int(lab.agent_request(NODE, "GET", "/v1/status")[1]["modules"]["policy"]["rules"])


def _wait_until_idle(lab: Lab, seconds: float) -> None:
    """Until the agent has used under 2% of a core for this long."""

    def is_idle() -> bool:
        before = cpu_ns(lab, NODE)
        time.sleep(seconds)
        return cpu_ns(lab, NODE) - before < 0.02 * seconds * 1e9

    wait_for(is_idle, "the agent to come to rest", PATIENCE_S)


def _deny_delay_ms(lab: Lab, sender: socket.socket, listener: socket.socket) -> float:
    """From the start of the API request to the last datagram that gets through."""
    began = last_arrival = time.monotonic()
    lab.api.create(manifests.network_policy("other/deny"))
    while time.monotonic() - last_arrival < 1 and time.monotonic() - began < PATIENCE_S:
        sender.send(b"x")
        with contextlib.suppress(TimeoutError):
            listener.recv(1)
            last_arrival = time.monotonic()
        time.sleep(0.005)
    return (last_arrival - began) * 1000


def _measure(lab: Lab, section: Section) -> None:
    def note_stall(phase: str) -> None:
        stall_s = lab.metrics(NODE).value("weft_loop_longest_stall_seconds")
        section.add(f"Longest stall so far, after {phase}", "ms", [stall_s * 1000], at_most=20)

    def note_memory(when: str) -> None:
        section.add(f"RSS {when}", "MiB", [memory_mib(lab.agent_pid(NODE), "VmRSS")])

    client, server = (lab.add_pod(f"other/{name}", NODE) for name in ("client", "server"))
    note_memory("before")
    say(f"creating {POLICIES:,} policies")
    lab.apply(manifests.new("Namespace", "bulk"))
    for number in range(POLICIES - 1):
        lab.api.create(_policy(number))
    lab.add_pod("bulk/selected", NODE)
    _wait_until_idle(lab, 2)
    note_stall("the first write")

    lab.api.create(_policy(POLICIES - 1))
    began = time.monotonic()
    lab.add_pod("other/late", NODE)
    section.add("Creating another namespace's pod", "ms", [(time.monotonic() - began) * 1000])
    _wait_until_idle(lab, REPAIR_INTERVAL_S + 1)
    section.add("Rule entries", "", [_rule_entries(lab)])
    note_stall("an edit and a repair")
    note_memory("with the policies")

    say("deleting them")
    with (
        lab.socket(server, 4, socket.SOCK_DGRAM) as listener,
        lab.socket(client, 4, socket.SOCK_DGRAM) as sender,
    ):
        listener.bind(("", PORT))
        listener.settimeout(0.05)
        sender.connect((server.address(), PORT))
        sender.send(b"x")
        listener.recv(1)
        while lab.api.request("DELETE", f"{BULK}?limit=500")["items"]:
            pass
        delay_ms = _deny_delay_ms(lab, sender, listener)
    section.add("A new deny after the bulk delete", "ms", [delay_ms], at_most=1000)
    wait_for(lambda: _rule_entries(lab) < POLICIES, "the rules to be deleted", PATIENCE_S)
    _wait_until_idle(lab, REPAIR_INTERVAL_S)
    note_stall("the bulk delete")
    note_memory("after")


def run(session: Session) -> Section:
    section = Section("policy-scale", f"{POLICIES:,} policies on one pod, from a real API server")
    with session.lab("policy", nodes=1, settings=SETTINGS) as lab:
        _measure(lab, section)
    return section
