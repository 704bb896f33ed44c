"""The API server's load with and without the relay, and one agent in the largest cluster."""

import contextlib
import json
import resource
import statistics
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from weftlab import Lab, LabError, programs, wait_for
from weftlab.api_relay import NAME, ApiRelays
from weftlab.hosts import Argument
from weftlab.manifests import Object

from . import fleet
from .api_cluster import FLAGS, ApiCluster
from .results import Section
from .session import Session, cpu_ns, memory_mib, say

WATCHERS = programs.BUILD / "weft-watchers"
# As many replicas as the chart has by default.
RELAY_HOSTS = {"relay1": "10.225.0.5", "relay2": "10.225.0.6"}
NODE = "node1"
FEW, MANY = 10, 1000
LARGEST = 5000
ROLLOUTS = 9
SETTLING_S = 180
MB = 1e6


class Watchers:
    """A process of simulated agents."""

    def __init__(self, lab: Lab, count: int, version: str, tokens: Path | None) -> None:
        # Real agents have their own machines, so a crowd gets only the time that others leave.
        argv: list[Argument] = ["chrt", "--idle", 0] if count > FEW else []
        argv += [WATCHERS, lab.control.kubeconfig, count, version]
        argv += [tokens] if tokens else []
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process, self.count = lab.spawn("outside", *argv, **pipes), count
        wait_for(self._are_connected, f"{count} watchers to connect", 1800)

    def _are_connected(self) -> bool:
        time.sleep(0.5)
        return bool(self.report()["connected"] == self.count)

    def report(self) -> Object:
        assert self.process.stdin and self.process.stdout
        print(file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            raise LabError("weft-watchers has ended")
        report: Object = json.loads(line)
        return report

    def settled(self) -> Object:
        """A report from when all are connected and idle, with all arrivals since the last one."""
        report = self.report()
        deadline = time.monotonic() + SETTLING_S
        while time.monotonic() < deadline:
            time.sleep(0.5)
            later = self.report()
            if later["events"] == report["events"] and later["connected"] == self.count:
                return report
            report = {**later, "arrivals": report["arrivals"] + later["arrivals"]}
        raise LabError("the watchers did not settle")


@dataclass
class Costs:
    """A sample for each rollout, and each for one replaced pod."""

    server_bytes: list[float] = field(default_factory=list)
    server_cpu_ms: list[float] = field(default_factory=list)
    relay_cpu_ms: list[float] = field(default_factory=list)
    agent_bytes: list[float] = field(default_factory=list)
    repeats: int = 0


def _sent_bytes(lab: Lab) -> int:
    """The rollout's own requests stay on the server's host, and so are not counted."""
    return int(lab.ip("control", "-s link show eth0")[0]["stats64"]["tx"]["bytes"])


def _roll_out(cluster: ApiCluster, watchers: Watchers) -> Costs:
    def totals(report: Object) -> list[float]:
        lab = cluster.lab
        server = cpu_ns(lab, "control", "kube-apiserver")
        relay = sum(cpu_ns(lab, host, NAME) for host in RELAY_HOSTS)
        return [_sent_bytes(lab), server / 1e6, relay / 1e6, report["bytes"] / watchers.count]

    costs = Costs()
    columns = (costs.server_bytes, costs.server_cpu_ms, costs.relay_cpu_ms, costs.agent_bytes)
    while len(costs.server_bytes) < ROLLOUTS:
        first = watchers.settled()
        before = totals(first)
        cluster.roll_out(len(costs.server_bytes))
        last = watchers.settled()
        if last["events"] == first["events"] or (last["events"] - first["events"]) % watchers.count:
            # A stall sends some to the API server, which has events that the relay leaves out.
            costs.repeats += 1
            if costs.repeats > ROLLOUTS:
                raise LabError("the watchers did not all get the same events")
            continue
        for column, start, end in zip(columns, before, totals(last), strict=True):
            column.append((end - start) / fleet.PODS_PER_SERVICE)
    return costs


def _delays_ms(relayed: list[list[int]], direct: list[list[int]]) -> list[float]:
    first = {arrival[0]: arrival[1] for arrival in direct}
    return [(time_ns - first[version]) / 1e6 for version, time_ns in relayed]


@contextlib.contextmanager
def _cluster(session: Session, nodes: int, full_size: bool) -> Iterator[ApiCluster]:
    say(f"filling an API server with {nodes:,} nodes and {nodes * fleet.PODS_PER_NODE:,} pods")
    options = {"api_server_flags": FLAGS, "settings": {"podCIDRs": fleet.POD_RANGE}}
    with session.lab("relay", nodes=1, install=False, **options) as lab:
        for host, address in RELAY_HOSTS.items():
            lab.add_host(host, [address])
        lab.patch("Node", NODE, {"spec": {"podCIDR": "10.31.255.0/24"}})
        cluster = ApiCluster(lab, nodes)
        cluster.fill(full_size)
        yield cluster


def _first_list(lab: Lab, settings: dict[str, str], pods: int) -> float:
    """Starts the agent, and returns the bytes in which it gets all pods."""

    def has_all() -> bool:
        time.sleep(0.5)
        status = lab.agent_request(NODE, "GET", "/v1/status")[1]["modules"]["cluster"]
        if status["watches"]["pods"]["viaRelay"] != bool(settings):
            raise LabError("the agent does not use the relay")
        return bool(status["podScope"] == "cluster" and status["objects"]["pods"] >= pods)

    lab.restart_agent(NODE, settings)
    wait_for(has_all, "the agent to have all pods", 1800)
    return lab.metrics(NODE).value("weft_watch_received_bytes_total", resource="pods")


def _add_first_lists(section: Section, lab: Lab, relays: ApiRelays, pods: int) -> None:
    plain = len(lab.api.read("/api/v1/pods?resourceVersion=0"))
    direct = _first_list(lab, {}, pods)
    relayed = _first_list(lab, relays.agent_settings, pods)
    lab.stop_agent(NODE)
    section.add("First list, uncompressed, a pod", "bytes", [plain / pods])
    section.add("First list from the API server, a pod", "bytes", [direct / pods])
    section.add("First list from the relay, a pod", "bytes", [relayed / pods])
    section.add("First list, uncompressed / from the server", "times", [plain / direct], at_least=8)


def _add_rollouts(section: Section, direct: Costs, few: Costs, many: Costs) -> None:
    def ratio(ours: list[float], theirs: list[float]) -> list[float]:
        return [statistics.median(ours) / statistics.median(theirs)]

    ways = {f"{FEW} watchers": direct, f"relay, {FEW}": few, f"relay, {MANY:,}": many}
    for name, costs in ways.items():
        section.add(f"API server's bytes for a replaced pod, {name}", "bytes", costs.server_bytes)
        section.add(f"API server's CPU for a replaced pod, {name}", "ms", costs.server_cpu_ms)
    sizes = f"with the relay, {MANY:,} watchers / {FEW}"
    bytes_ratio = ratio(many.server_bytes, few.server_bytes)
    cpu_ratio = ratio(many.server_cpu_ms, few.server_cpu_ms)
    section.add(f"API server's bytes {sizes}", "times", bytes_ratio, at_most=1.2)
    section.add(f"API server's CPU {sizes}", "times", cpu_ratio, at_most=1.2)
    section.add("To each agent for a replaced pod, direct", "bytes", direct.agent_bytes)
    section.add("To each agent for a replaced pod, by the relay", "bytes", many.agent_bytes)
    saving = ratio(direct.agent_bytes, many.agent_bytes)
    section.add("To each agent, direct / by the relay", "times", saving, at_least=20)
    section.add(f"Relay's CPU for a replaced pod, {MANY:,} watchers", "ms", many.relay_cpu_ms)


def run(session: Session) -> Section:
    nodes = session.api_nodes
    pods = nodes * fleet.PODS_PER_NODE
    section = Section(
        "api-relay", f"The relay, with {nodes:,} nodes and {pods:,} pods of full size"
    )
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with _cluster(session, nodes, full_size=True) as cluster:
        lab, relays = cluster.lab, ApiRelays(cluster.lab)
        with lab.scope():
            direct = _roll_out(cluster, Watchers(lab, FEW, cluster.version(), None))
        for host in RELAY_HOSTS:
            relays.start(host)
        _add_first_lists(section, lab, relays, pods)
        tokens = lab.directory / "tokens"
        tokens.mkdir()
        for number in range(MANY):
            relays.write_token(tokens / str(number))
        with lab.scope():
            few = _roll_out(cluster, Watchers(lab, FEW, cluster.version(), tokens))
        say(f"connecting {MANY:,} watchers")
        watchers = Watchers(lab, MANY, cluster.version(), tokens)
        many = _roll_out(cluster, watchers)
        _add_rollouts(section, direct, few, many)

        # The relay serves watchers in the order of their coming, so this one waits longest.
        probes = [Watchers(lab, 1, cluster.version(), folder) for folder in (tokens, None)]
        timed = _roll_out(cluster, watchers)
        delays = _delays_ms(*(probe.settled()["arrivals"] for probe in probes))
        slowest = statistics.quantiles(delays, n=100)[-1]
        section.add("Delay that the relay adds", "ms", delays)
        section.add("Delay that the relay adds, 99th percentile", "ms", [slowest], at_most=100)
        repeats = sum(costs.repeats for costs in (direct, few, many, timed))
        section.add("Rollouts repeated because watchers' events differed", "rollouts", [repeats])
        peak = max(memory_mib(relays.pid(host), "VmHWM") for host in RELAY_HOSTS)
        section.add(f"A replica's peak RSS, {MANY:,} watchers in all", "MiB", [peak])
    return section


def run_largest(session: Session) -> Section:
    pods = LARGEST * fleet.PODS_PER_NODE
    section = Section(
        "api-largest", f"One agent behind the relay: {LARGEST:,} nodes, {pods:,} pods"
    )
    with _cluster(session, LARGEST, full_size=False) as cluster:
        lab, relays = cluster.lab, ApiRelays(cluster.lab)
        say("starting the relay, and then the agent")
        host = next(iter(RELAY_HOSTS))
        relays.start(host)
        size = _first_list(lab, relays.agent_settings, pods)
        # With a local pod under policy, other nodes' pods matter to this one.
        lab.add_pod("team0/local", NODE, {"app": "app0"})
        peaks = [memory_mib(pid, "VmHWM") for pid in (lab.agent_pid(NODE), relays.pid(host))]
        section.add("First list of Pods, on the wire", "MB", [size / MB], at_most=10)
        section.add("Agent's peak RSS", "MiB", peaks[:1], at_most=100)
        section.add("Agent's CPU so far", "ms", [cpu_ns(lab, NODE) / 1e6])
        section.add("Relay's peak RSS", "MiB", peaks[1:])
    return section
