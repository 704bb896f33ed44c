"""The clusters whose dataplanes are compared, each with the same client, servers and Services."""

import contextlib
import json
import os
import socket
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from weftlab import Lab, LabError, fabric, manifests, plan, wait_for
from weftlab.options import PROXY_MODES

from . import fleet
from .session import (
    LOAD,
    Session,
    cpu_ns,
    on_one_core,
    say,
    softirq_threads,
    start_server,
    wait_until_served,
)
from .wire import Wire

SERVER_PORT = 8080
NODE_PORT = 30080
IDLE_SERVICES = 20
SWEEP_INTERVAL_S = 5

Sample = dict[str, int]


@dataclass
class Route:
    """A client and the address of its server."""

    lab: Lab
    client: str
    address: str
    port: int
    server_pid: int
    wire: Wire | None = None

    def _command(self, workload: str, duration_ms: int, apart: bool = False) -> list[str]:
        """Also moves the server: to the client's core, or to another."""
        *others, own = sorted(os.sched_getaffinity(0))
        if apart and not others:
            raise LabError("client and server cannot be apart on a machine with one core")
        core = others[-1] if apart else own
        os.sched_setaffinity(self.server_pid, {core})
        pids = ",".join(map(str, (self.server_pid, *softirq_threads(frozenset((own, core))))))
        wire = self.wire.map_id if self.wire else "-"
        words = (LOAD, workload, self.address, self.port, duration_ms, pids, wire)
        return [*on_one_core(), *map(str, words)]

    def run(self, workload: str, duration_ms: int, apart: bool = False) -> Sample:
        argv = self._command(workload, duration_ms, apart)
        result: Sample = json.loads(self.lab.run(self.client, *argv).stdout)
        return result

    @contextlib.contextmanager
    def many_flows(self, duration_ms: int) -> Iterator[Callable[[], Sample]]:
        """Opens the connections, and gives a function that takes a sample on them."""
        argv = self._command("flows", duration_ms)
        with self.lab.spawn(
            self.client, *argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        ) as it:

            def sample() -> Sample:
                assert it.stdin and it.stdout
                print(file=it.stdin, flush=True)
                if not (line := it.stdout.readline()):
                    raise LabError(f"the flows of lab {self.lab.name} failed")
                result: Sample = json.loads(line)
                return result

            sample()
            yield sample


@dataclass
class Cluster:
    lab: Lab
    across: Route
    within: Route
    agents_at_rest: float = 0  # their share of a core

    def agents_cpu_ns(self) -> int:
        return sum(cpu_ns(self.lab, node) for node in self.lab.nodes)

    def watch_agents_rest(self) -> None:
        time.sleep(1)
        before, began = self.agents_cpu_ns(), time.monotonic_ns()
        time.sleep(SWEEP_INTERVAL_S)
        self.agents_at_rest = (self.agents_cpu_ns() - before) / (time.monotonic_ns() - began)


def _host_network(lab: Lab) -> Cluster:
    far, near = (start_server(lab, node, SERVER_PORT) for node in ("node2", "node1"))
    across = Route(lab, "node1", lab.address("node2"), SERVER_PORT, far)
    return Cluster(lab, across, Route(lab, "node1", "127.0.0.1", SERVER_PORT, near))


def _pod_network(lab: Lab) -> Cluster:
    client = lab.add_pod("bench/client", "node1", {"app": "client"})
    routes = []
    for name, node in (("bench/far", "node2"), ("bench/near", "node1")):
        server = lab.add_pod(name, node, {"app": "server", "name": node})
        lab.apply(manifests.service(name, {"name": node}, [(80, SERVER_PORT)]))
        pid = start_server(lab, server, SERVER_PORT)
        routes.append(Route(lab, client.name, lab.cluster_ip(name), 80, pid))
    port = {"port": 80, "targetPort": SERVER_PORT, "protocol": "UDP", "nodePort": NODE_PORT}
    lab.apply(manifests.service("bench/packets", {"name": "node2"}, [port], type="NodePort"))
    return Cluster(lab, across=routes[0], within=routes[1])


def _enforce_policy(lab: Lab) -> None:
    """Isolates the client and the servers in both directions, and makes sure that it holds."""
    # A NodePort's remote backend sees the first node as the source.
    node_port = {"from": [{"ipBlock": {"cidr": plan.VNET[0]}}], "ports": [{"protocol": "UDP"}]}
    lab.apply(
        [
            fleet.policy("bench/client", "client", "server", SERVER_PORT),
            fleet.policy("bench/server", "server", "client", SERVER_PORT),
            manifests.network_policy("bench/node-port", ingress=[node_port]),
        ]
    )

    def other_ports_are_silent() -> bool:
        with lab.socket("bench/client") as probe:
            probe.settimeout(0.2)
            try:
                probe.connect((lab.address("bench/far"), SERVER_PORT + 1))
            except OSError as error:
                return isinstance(error, TimeoutError)
        return False

    wait_for(other_ports_are_silent, "the policies to be in force")


def _check_node_port(lab: Lab) -> None:
    with lab.socket("bench/far", 4, socket.SOCK_DGRAM) as server:
        server.bind(("", SERVER_PORT))
        server.settimeout(0.2)

        def arrives() -> bool:
            with lab.socket("outside", 4, socket.SOCK_DGRAM) as client:
                client.sendto(b"x", (lab.address("node1"), NODE_PORT))
            with contextlib.suppress(TimeoutError):
                return bool(server.recv(1))
            return False

        wait_for(arrives, f"the NodePort of lab {lab.name}")


def _await_jumbo_frames(lab: Lab) -> None:
    def confirmed() -> bool:
        return all(lab.metrics(node).value("weft_jumbo_nodes") for node in lab.nodes)

    if int(lab.options.settings.get("mtu", 0)) > lab.options.mtu:
        wait_for(confirmed, "the nodes to confirm jumbo frames")


def _populate(lab: Lab, services: int, policies: int) -> Cluster:
    dataplane = lab.options.dataplane
    if dataplane == "none":
        cluster = _host_network(lab)
    elif dataplane == "weft":
        fleet.write_files(lab, "services", fleet.idle_services("bench", services))
        # One in ten selects the client or a server.
        apps = ("client", "server", *(f"other{number}" for number in range(18)))
        extra = (
            fleet.policy(f"bench/extra{n}", apps[n % len(apps)], f"peer{n}", 10000 + n)
            for n in range(policies)
        )
        fleet.write_files(lab, "policies", extra)
        cluster = _pod_network(lab)
        _enforce_policy(lab)
    else:
        lab.apply(list(fleet.idle_services("bench", services)))
        cluster = _pod_network(lab)
        # The reference plugin leaves this above the NIC's, which has the node cut every packet.
        lab.configure("bench/client", [f"link set eth0 gso_max_size {fabric.GSO_MAX_SIZE}"])
    cluster.across.wire = Wire(lab)
    for route in (cluster.across, cluster.within):
        wait_until_served(lab, route.client, route.address, route.port)
    if dataplane != "none":
        _check_node_port(lab)
    if dataplane == "weft":
        if not lab.flows("node1", "--last", 1):
            raise LabError("Weft must be measured with flows on, but it recorded none")
        _await_jumbo_frames(lab)
        cluster.watch_agents_rest()
    if dataplane in PROXY_MODES:
        # The rules stay. Without their writers the machine is quieter, to the peer's advantage.
        for node in lab.nodes:
            lab.kube_proxy.stop(node)
            if lab.options.ipam == "overlay":
                lab.kube_proxy.stop_tracking_tunnel(node)
            # Attempts made before the rules existed left entries that would swallow later ones.
            lab.run(node, "conntrack", "--flush")
        lab.control.stop()
    return cluster


@dataclass(frozen=True)
class Variant:
    name: str
    dataplane: str
    ipam: str = "overlay"
    services: int = IDLE_SERVICES
    policies: int = 0
    xdp: bool = False
    mtu: int = 1500


HOST = Variant("host network", "none")
WEFT_OVERLAY = Variant("Weft, overlay", "weft")
WEFT_VNET = Variant("Weft, vnet", "weft", "vnet")
ROUTED_PEERS = [Variant(f"{mode}, plain routes", mode, "vnet") for mode in PROXY_MODES]
TUNNELLED_PEERS = [Variant(f"{mode}, kernel VXLAN", mode) for mode in PROXY_MODES]


class Clusters(contextlib.ExitStack):
    """Starts each variant when it is first asked for, and keeps it until closed."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        self.running: dict[Variant, Cluster] = {}

    def close(self) -> None:
        self.running.clear()
        super().close()

    def get(self, variants: Iterable[Variant]) -> dict[str, Cluster]:
        wanted = list(variants)
        labs: dict[Variant, Lab] = {}
        for variant in (entry for entry in wanted if entry not in self.running):
            settings = {"xdp": "native"} if variant.xdp else {}
            # Weft raises its NICs' MTU itself.
            raises = variant.dataplane == "weft" and variant.mtu > 1500
            labs[variant] = lab = self.session.lab(
                str(len(self.running) + len(labs)),
                control="api" if variant.dataplane in PROXY_MODES else "files",
                dataplane=variant.dataplane,
                ipam=variant.ipam,
                mtu=1500 if raises else variant.mtu,
                settings={**settings, "mtu": str(variant.mtu)} if raises else settings,
            )
            lab.prepare_programs()
            self.callback(lab.down)
        pool = ThreadPoolExecutor(3)
        try:
            self.running |= zip(labs, pool.map(self._start, labs, labs.values()), strict=True)
        finally:
            pool.shutdown(cancel_futures=True)
        return {variant.name: self.running[variant] for variant in wanted}

    @staticmethod
    def _start(variant: Variant, lab: Lab) -> Cluster:
        say(f"starting {variant.name}")
        lab.up()
        return _populate(lab, variant.services, variant.policies)
