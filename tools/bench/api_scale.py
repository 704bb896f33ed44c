"""Start-up, change and memory with 10,000 Services in a real API server.

Each trial is a new node. Its own host network is the client, and the backends are off the cluster.
"""

import functools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from weftlab import Lab
from weftlab.manifests import Object
from weftlab.options import PROXY_MODES

from . import fleet
from .results import Section
from .session import Session, awaiting, memory_mib, say, start_server

SERVICES = 10000
PORT = 8080
BACKENDS = {"a": ("outside", "10.225.0.4"), "b": ("standby", "10.225.0.5")}
CHANGES = 3

# kube-proxy syncs at most once a second, which is not what is being measured.
CHANGE_GAP_S = 1.2

# Their names sort before and after all others, so a node that serves both has the whole list.
WATCHED = {"default/a": SERVICES, "default/z": SERVICES + 1}

# The other modes take a minute or more to start, and so get one trial each.
REPEATED = ("Weft", "iptables-legacy")

MEASURES = {
    "start": ("Start to serving", "ms", 1 / 4),
    "change": ("Endpoint change to traffic", "ms", 1 / 40),
    "memory": ("Peak RSS", "MiB", 1 / 5),
}


def _create_services(lab: Lab) -> None:
    items = list(fleet.idle_services("default", SERVICES - len(WATCHED)))
    for name, number in WATCHED.items():
        items += [fleet.service(name, number, PORT), _slice(name, "a")]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lab.api.create, items))


def _slice(name: str, tag: str) -> Object:
    return fleet.endpoints(name, [BACKENDS[tag][1]], PORT)


def _change_ms(lab: Lab, node: str, name: str, tag: str) -> float:
    time.sleep(CHANGE_GAP_S)
    with awaiting(lab, node, fleet.cluster_ip(WATCHED[name]), 80, tag) as answered:
        began = time.monotonic_ns()
        lab.patch("EndpointSlice", name, {"endpoints": _slice(name, tag)["endpoints"]})
        return (answered() - began) / 1e6


def _trial(lab: Lab, proxy: str) -> dict[str, float]:
    with lab.scope():
        node = lab.add_node()
        first, last = (fleet.cluster_ip(number) for number in WATCHED.values())
        with (
            awaiting(lab, node, first, 80, seconds=900) as first_served,
            awaiting(lab, node, last, 80, seconds=900) as last_served,
        ):
            began = time.monotonic_ns()
            if proxy == "Weft":
                lab.start_agent(node, wait=False)
            else:
                lab.kube_proxy.start(node, wait=False, mode=proxy)
            start_ms = (max(first_served(), last_served()) - began) / 1e6
        name = next(iter(WATCHED))
        changes = [_change_ms(lab, node, name, "ba"[number % 2]) for number in range(CHANGES)]
        memory = memory_mib(lab.agent_pid(node) or lab.daemon_pid(node, "kube-proxy"), "VmHWM")
    lab.patch("EndpointSlice", name, {"endpoints": _slice(name, "a")["endpoints"]})
    return {"start": start_ms, "change": statistics.median(changes), "memory": memory}


def run(session: Session) -> Section:
    # Newer API servers take five times as long to allocate this many addresses.
    flags = ["--emulated-version=1.32"]
    say(f"creating {SERVICES:,} Services")
    with session.lab("scale", nodes=0, install=False, api_server_flags=flags) as lab:
        lab.stop_daemon("control", "kube-controller-manager")
        lab.add_host("standby", [BACKENDS["b"][1]])
        for tag, (host, _) in BACKENDS.items():
            start_server(lab, host, PORT, tag)
        _create_services(lab)
        say("starting nodes")
        trials = {proxy: functools.partial(_trial, lab, proxy) for proxy in REPEATED}
        rounds = session.shuffled_rounds(trials, max(session.rounds // 7, 1))
        rounds |= {mode: [_trial(lab, mode)] for mode in PROXY_MODES if mode not in REPEATED}

    section = Section("api-scale", f"{SERVICES:,} Services in a real API server")
    for key, (title, unit, target) in MEASURES.items():
        samples = {proxy: [entry[key] for entry in entries] for proxy, entries in rounds.items()}
        for proxy, values in samples.items():
            section.add(f"{title}, {proxy}", unit, values)
        best = min(statistics.median(samples[mode]) for mode in PROXY_MODES)
        ratios = [value / best for value in samples["Weft"]]
        section.add(f"{title}, Weft / best kube-proxy", "times", ratios, at_most=target)
    return section
