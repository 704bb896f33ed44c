"""What policy by DNS name costs a lookup, and other traffic, with few patterns and with many.

The pod to compare with is allowed by address, and the dataplane does not read its answers.
"""

import functools
import json
import subprocess
from collections.abc import Callable

from weftlab import Lab, manifests, programs, wait_for
from weftlab.manifests import Object

from .clusters import Route
from .results import Section, paired
from .session import Session, on_one_core, say, start_server, wait_until_served

LOOKUPS = programs.BUILD / "weft-lookups"
PORT = 8080
PLAIN, FEW, MANY = "plain", "few", "many"
PATTERNS = {FEW: 10, MANY: 10000}
RESOLVERS = {"coredns": "CoreDNS", "minimal": "a resolver that does nothing else"}

# The API's limit on the names of a peer, and on the peers of a rule.
LIST_MAX = 25

Sample = dict[str, int]


def _chunks(items: list[object]) -> list[list[object]]:
    return [items[start : start + LIST_MAX] for start in range(0, len(items), LIST_MAX)]


def _name_policy(client: str) -> Object:
    others = range(PATTERNS[client] - 1)
    names: list[object] = [f"*.z{n}.example.com" if n % 2 else f"h{n}.example.com" for n in others]
    peers: list[object] = [{"domainNames": part} for part in _chunks([*names, "n1.example.com"])]
    subject = {"namespaceSelector": {}, "podSelector": {"matchLabels": {"client": client}}}
    rules = [{"action": "Accept", "to": part} for part in _chunks(peers)]
    return {
        "apiVersion": "policy.networking.k8s.io/v1alpha2",
        "kind": "ClusterNetworkPolicy",
        "metadata": {"name": client},
        "spec": {"tier": "Admin", "priority": 1, "subject": {"pods": subject}, "egress": rules},
    }


def _start_resolvers(lab: Lab) -> dict[str, int]:
    corefile = lab.directory / "Corefile"
    corefile.write_text(
        f".:53 {{\n hosts /dev/null {{\n {lab.address('outside')} n1.example.com\n }}\n}}\n"
    )
    commands: dict[str, list[object]] = {
        "coredns": [programs.find("coredns"), "-conf", corefile],
        "minimal": [LOOKUPS, "resolve", 53, 3600],
    }
    pids = {}
    for name, argv in commands.items():
        pod = lab.add_pod(f"dns/{name}", "node2", {"app": name})
        lab.apply(manifests.service(f"dns/{name}", {"app": name}, [(53, 53, "UDP")]))
        child = lab.spawn(pod, *on_one_core(), *map(str, argv), stdout=subprocess.PIPE)
        assert child.stdout is not None
        child.stdout.readline()
        pids[name] = child.pid
    return pids


def _lookups(lab: Lab, client: str, resolver: str, pid: int, duration_ms: int) -> Sample:
    argv = (LOOKUPS, "lookups", lab.cluster_ip(f"dns/{resolver}"), duration_ms, pid)
    sample: Sample = json.loads(lab.run(f"bench/{client}", *on_one_core(), *argv).stdout)
    return sample


def _costs(session: Session, trial: Callable[[str], Sample]) -> dict[str, list[float]]:
    trials = {client: functools.partial(trial, client) for client in (PLAIN, FEW, MANY)}
    samples = session.shuffled_rounds(trials)
    return {name: [it["cpuNs"] / it["work"] / 1000 for it in samples[name]] for name in samples}


def _prepare(lab: Lab) -> dict[str, int]:
    pids = _start_resolvers(lab)
    outside = {"to": [{"ipBlock": {"cidr": f"{lab.address('outside')}/32"}}]}
    dns = {"ports": [{"port": 53, "protocol": "UDP"}]}
    only_plain = {"matchLabels": {"client": PLAIN}}
    lab.apply(
        [
            manifests.network_policy("bench/dns", policyTypes=["Egress"], egress=[dns]),
            manifests.network_policy("bench/plain", podSelector=only_plain, egress=[outside]),
            *map(_name_policy, PATTERNS),
        ]
    )
    pids["server"] = start_server(lab, "outside", PORT)
    for client in (PLAIN, FEW, MANY):
        pod = lab.add_pod(f"bench/{client}", "node1", {"client": client})
        wait_for(functools.partial(_lookups, lab, client, "coredns", pids["coredns"], 1), "DNS")
        wait_until_served(lab, pod, lab.address("outside"), PORT)
    return pids


def _measure(session: Session, lab: Lab, section: Section) -> None:
    pids = _prepare(lab)
    for resolver, title in RESOLVERS.items():
        trial = functools.partial(
            _lookups, lab, resolver=resolver, pid=pids[resolver], duration_ms=session.duration_ms
        )
        costs, limit = _costs(session, trial), 1.1 if resolver == "coredns" else None
        section.add(f"A lookup from {title}, by address", "CPU µs", costs[PLAIN])
        for client, count in PATTERNS.items():
            ratios = paired(costs[client], costs[PLAIN])
            section.add(f"The same with {count:,} patterns", "times", ratios, at_most=limit)

    def traffic(workload: str, client: str) -> Sample:
        route = Route(lab, f"bench/{client}", lab.address("outside"), PORT, pids["server"])
        return route.run(workload, session.duration_ms)

    for workload, limit in (("requests", 1.01), ("connections", None)):
        costs = _costs(session, functools.partial(traffic, workload))
        name = workload.title()
        ratios = paired(costs[FEW], costs[PLAIN])
        section.add(f"{name}, by name / by address", "times", ratios, at_most=limit)
        ratios = paired(costs[MANY], costs[FEW])
        section.add(f"{name}, 10,000 patterns / 10", "times", ratios, at_most=1.01)


def run(session: Session) -> Section:
    say("measuring policy by name")
    section = Section("names", "CPU cost of policy by DNS name")
    resolvers = ",".join(f"dns/{name}" for name in RESOLVERS)
    settings = {"policy.names.learnAlways": "false", "policy.names.resolvers": resolvers}
    with session.lab("names", control="files", settings=settings) as lab:
        _measure(session, lab, section)
    return section
