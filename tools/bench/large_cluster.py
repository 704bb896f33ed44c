"""One agent's costs in the largest cluster that Kubernetes supports, and in a tenth of it."""

import time
from collections.abc import Callable

from weftlab import Lab
from weftlab.manifests import Object

from . import fleet
from .results import Section
from .session import Session, awaiting, cpu_ns, memory_mib, say, start_server

NODE = "node1"
OWN_BLOCK = "10.31.255.0/24"
SIZES = (500, 5000)
CHANGES = 10
PORT = 8080
SERVICE, SERVICE_NUMBER = "team0/changing", 20000
BACKENDS = {"a": ("outside", "10.225.0.4"), "b": ("standby", "10.225.0.5")}


def _slice(tag: str) -> Object:
    return fleet.endpoints(SERVICE, [BACKENDS[tag][1]], PORT)


def _costs_ms(lab: Lab, change: Callable[[int], None]) -> list[float]:
    """The agent's CPU time for each change."""
    costs = []
    for number in range(CHANGES):
        before = cpu_ns(lab, NODE)
        change(number)
        costs.append((cpu_ns(lab, NODE) - before) / 1e6)
    return costs


def _measure(lab: Lab, nodes: int) -> dict[str, list[float]]:
    lab.add_host("standby", [BACKENDS["b"][1]])
    for tag, (host, _) in BACKENDS.items():
        start_server(lab, host, PORT, tag)
    lab.patch("Node", NODE, {"spec": {"podCIDR": OWN_BLOCK, "podCIDRs": [OWN_BLOCK]}})
    # A change costs a stat() of every file, so both sizes have as many.
    per_file = fleet.OBJECTS_PER_FILE * nodes // SIZES[-1]
    fleet.write_files(lab, "cluster", fleet.large_cluster(nodes), per_file)
    fleet.write_file(lab, "service", [fleet.service(SERVICE, SERVICE_NUMBER, PORT)])
    fleet.write_file(lab, "slice", [_slice("a")])
    began = time.monotonic()
    lab.start_agent(NODE)
    start_s = time.monotonic() - began
    # With a local pod under policy, other nodes' pods matter to this one.
    lab.add_pod("team0/local", NODE, {"app": "app0"})

    def move_endpoint(number: int) -> None:
        tag = "ba"[number % 2]
        with awaiting(lab, NODE, fleet.cluster_ip(SERVICE_NUMBER), 80, tag) as answered:
            fleet.write_file(lab, "slice", [_slice(tag)])
            answered()

    def relabel_pod(number: int) -> None:
        """In and out of the local pod's allowed peers. A folder is read well within the pause."""
        pod = fleet.pod(nodes * fleet.PODS_PER_NODE, nodes, app=1 + number % 2)
        pod["metadata"]["namespace"] = "team0"
        fleet.write_file(lab, "pod", [pod])
        time.sleep(0.3)

    return {
        "Start to ready": [start_s * 1000],
        "CPU for one endpoint change": _costs_ms(lab, move_endpoint),
        "CPU for one pod change": _costs_ms(lab, relabel_pod),
        "Peak RSS": [memory_mib(lab.agent_pid(NODE), "VmHWM")],
    }


def run(session: Session) -> Section:
    title = "From a manifest folder: 30 pods, two Services and a policy for each node"
    section, results = Section("large-cluster", title), {}
    settings = {"podCIDRs": fleet.POD_RANGE}
    for nodes in SIZES:
        say(f"loading a cluster of {nodes:,} nodes")
        with session.lab(
            "large", control="files", nodes=1, install=False, settings=settings
        ) as lab:
            results[nodes] = _measure(lab, nodes)
    for measure in results[SIZES[0]]:
        is_memory = measure == "Peak RSS"
        for nodes in SIZES:
            limit = 100 if is_memory and nodes == SIZES[-1] else None
            unit = "MiB" if is_memory else "ms"
            section.add(f"{measure}, {nodes:,} nodes", unit, results[nodes][measure], at_most=limit)
        small, large = section.figures[-2:]
        section.add(f"{measure}, ten times the size", "times", [large.value / small.value])
    return section
