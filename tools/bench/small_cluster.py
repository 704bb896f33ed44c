"""CNI calls and memory on one node of a small cluster, with a real API server."""

import contextlib
import functools
import json
import re
import resource
import statistics
import sys
from pathlib import Path

from weftlab import Lab, cni, manifests

from . import fleet
from .results import Section, paired
from .session import MIB, Session, bpf_objects, memory_mib, say, start_server, wait_until_served

NODE = "node1"
BURST = 250
CALLS_PER_ROUND = 4
CONNECTIONS = 1000
PEER = "ptp with host-local"


class Sandboxes:
    """Pods under a policy, with namespaces that are ready for ADD."""

    def __init__(self, lab: Lab) -> None:
        self.lab = lab
        spec = {"nodeName": NODE, "containers": [{"name": "main", "image": "lab.test/pause:1"}]}
        self.names = [f"pod{number}" for number in range(BURST)]
        lab.apply(fleet.policy("cni/isolate", "member", "member", 80))
        lab.apply(
            [manifests.new("Pod", f"cni/{n}", {"app": "member"}, spec=spec) for n in self.names]
        )
        pods = lab.api.request("GET", "/api/v1/namespaces/cni/pods")["items"]
        self.uids = {pod["metadata"]["name"]: pod["metadata"]["uid"] for pod in pods}
        lab.configure(NODE, [f"netns add {name}" for name in self.names])

    def _environment(self, command: str, name: str) -> dict[str, str]:
        pod = f"K8S_POD_NAMESPACE=cni;K8S_POD_NAME={name};K8S_POD_UID={self.uids[name]}"
        return {
            "CNI_COMMAND": command,
            "CNI_CONTAINERID": name,
            "CNI_NETNS": f"/run/netns/{name}",
            "CNI_IFNAME": "eth0",
            "CNI_PATH": cni.BIN,
            "CNI_ARGS": f"IgnoreUnknown=1;{pod}",
        }

    def call(self, command: str, count: int, together: bool = False) -> list[float]:
        calls = [self._environment(command, name) for name in self.names[:count]]
        job = {"config": self.lab.runtime.plugins(NODE)[0], "together": together, "calls": calls}
        timer = sys.executable, "-I", "-S", Path(__file__).with_name("cni_timer.py")
        done = self.lab.run(NODE, *timer, input=json.dumps(job), timeout=600)
        return list(json.loads(done.stdout))

    def add_and_delete(self) -> dict[str, list[float]]:
        return {command: self.call(command, CALLS_PER_ROUND) for command in ("ADD", "DEL")}


def _time_calls(section: Section, session: Session, labs: dict[str, Lab]) -> None:
    sandboxes = {name: Sandboxes(lab) for name, lab in labs.items()}
    trials = {name: entry.add_and_delete for name, entry in sandboxes.items()}
    rounds = session.shuffled_rounds(trials, max(session.rounds // 3, 1))
    for command, target in (("ADD", 1 / 3), ("DEL", 1 / 4)):
        times = {name: [ms for entry in rounds[name] for ms in entry[command]] for name in labs}
        for name, samples in times.items():
            section.add(f"{command}, {name}", "ms", samples)
        ratios = paired(times["Weft"], times[PEER])
        section.add(f"{command}, Weft / {PEER}", "times", ratios, at_most=target)

    burst = {name: functools.partial(it.call, "ADD", BURST, True) for name, it in sandboxes.items()}
    times = {name: samples[0] for name, samples in session.shuffled_rounds(burst, 1).items()}
    for name, samples in times.items():
        percentiles = statistics.quantiles(samples, n=100)
        for part, ms in (("p50", percentiles[49]), ("p99", percentiles[98]), ("all", max(samples))):
            section.add(f"{BURST} ADDs at once, {name}, {part}", "ms", [ms])
    ratios = [max(times["Weft"]) / max(times[PEER])]
    section.add(f"{BURST} ADDs at once, Weft / {PEER}", "times", ratios, at_most=1)


def _mapped_maps_mib(pid: int | None) -> float:
    """The part of the RSS that is BPF maps. The ring of events is mapped twice."""
    smaps = Path(f"/proc/{pid}/smaps").read_text()
    return (
        sum(map(int, re.findall(r"bpf-map\n.*?^Rss: *(\d+)", smaps, re.DOTALL | re.MULTILINE)))
        / 1024
    )


def _memory_under_load(lab: Lab) -> tuple[float, float]:
    """The RSS of the node's agent or kube-proxy, and its BPF maps, with connections open."""
    lab.apply(list(fleet.idle_services("bench", 20)))
    with lab.scope(), contextlib.ExitStack() as stack:
        client = lab.add_pod("bench/client", NODE)
        server = lab.add_pod("bench/server", "node2", {"app": "server"})
        lab.apply(manifests.service("bench/server", {"app": "server"}, [80, 81]))
        address = lab.cluster_ip("bench/server")
        start_server(lab, server, 80)
        wait_until_served(lab, client, address, 80)
        listener = stack.enter_context(lab.socket(server))
        listener.bind(("", 81))
        listener.listen(CONNECTIONS)
        for _ in range(CONNECTIONS):
            stack.enter_context(lab.socket(client)).connect((address, 81))
        pid = lab.agent_pid(NODE) or lab.daemon_pid(NODE, "kube-proxy")
        maps = sum(int(info["memlock"]) for info in bpf_objects(pid, "map_id"))
        rss = memory_mib(pid, "VmRSS") - _mapped_maps_mib(pid)
    return rss, maps / MIB


def run(session: Session) -> Section:
    section = Section("small-cluster", "Memory and CNI calls in a small cluster")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    say("starting two small clusters")
    with session.lab("weft") as weft, session.lab("peer", dataplane="iptables") as peer:
        (rss, maps), (peer_rss, _) = _memory_under_load(weft), _memory_under_load(peer)
        section.add(f"Weft's RSS without maps, {CONNECTIONS:,} connections", "MiB", [rss])
        section.add("Weft's BPF maps", "MiB", [maps])
        section.add("kube-proxy's RSS", "MiB", [peer_rss])
        section.add("Weft's RSS and maps", "MiB", [rss + maps], at_most=36)
        ratio = (rss + maps) / peer_rss
        section.add("Weft's RSS and maps / kube-proxy's RSS", "times", [ratio], at_most=0.75)
        say("timing CNI calls")
        _time_calls(section, session, {"Weft": weft, PEER: peer})
    return section
