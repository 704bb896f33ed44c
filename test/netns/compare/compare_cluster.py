"""The cluster in which the differential test's scenarios run, whichever dataplane it has."""

import contextlib
import dataclasses
import errno
import random
import socket
import threading

from service_helpers import service, slices
from traffic import TYPES, reaches, serve
from weftlab import plan, wait_for

NODES = ("node1", "node2")
CLIENT_PODS = {"pod1": "node1", "pod1b": "node1", "pod2": "node2"}
SERVER_PODS = {"web1": "node1", "web2": "node2"}
BALANCER, EXTERNAL = plan.frontend_addresses(1), plan.frontend_addresses(2)
OUTSIDE_RANGES = ("10.225.16.0/20", "fd00:225::1:0/112")

# Each scenario has ports of its own, so that many can run at once.
MOST_SCENARIOS = 400
PORTS_EACH, NODE_PORTS_EACH = 16, 6
FIRST_PORT, FIRST_NODE_PORT, FIRST_MARKER_PORT = 2000, 30000, 12000


class Cluster:
    """Hosts are known by names that mean the same in every lab."""

    def __init__(self, lab):
        self.lab = lab
        self.hosts = {name: name for name in (*NODES, "outside", "control")}
        for name, node in (CLIENT_PODS | SERVER_PODS).items():
            self.hosts[name] = lab.add_pod(f"compare/{name}", node)
        self.owners = {a: name for name, host in self.hosts.items() for a in lab.addresses(host)}
        for node in NODES:
            for link in lab.ip(node, "address"):
                self.owners |= {entry["local"]: node for entry in link["addr_info"]}
        for host in self.hosts.values():
            self.unlimit_icmp(host)
        lab.fabric.deliver("node1", *BALANCER, *EXTERNAL)
        lab.fabric.assign("outside", *OUTSIDE_RANGES)

        self.runtime_lock, self.marker_lock = threading.Lock(), threading.Lock()
        self.markers = 0
        self.marker = serve(lab, self.hosts["web1"], FIRST_MARKER_PORT, protocols=["udp"])
        for name in ("pod1", "pod1b", "pod2", "web2"):
            for address in self.hosts["web1"].addresses:
                reaches(lab, self.hosts[name], address, FIRST_MARKER_PORT, "udp")

    def unlimit_icmp(self, host):
        self.lab.sysctl(host, {"ipv4/icmp_ratemask": 0, "ipv6/icmp/ratemask": ""})

    def settle(self):
        """Returns once every node has acted on all that was applied before the call.

        Changes are watched in order, so a marker Service that works shows that they were seen.
        A second marker shows that the batch which held the first has been finished.
        """
        started = self.markers
        with self.marker_lock:
            while self.markers < started + 2:
                self.markers += 1
                self._pass_marker(FIRST_MARKER_PORT + self.markers)

    def _pass_marker(self, port):
        lab, name, ports = self.lab, "compare/marker", [(port, FIRST_MARKER_PORT, "UDP")]
        lab.apply([service(name, ports), *slices(lab, name, [self.hosts["web1"]], ports)])
        for address in lab.get("Service", name)["spec"]["clusterIPs"]:
            for client in ("pod1", "pod2"):
                reaches(lab, self.hosts[client], address, port, "udp", timeout=0.2)


@dataclasses.dataclass(frozen=True)
class Note:
    """One step of a scenario, and what was seen in it."""

    step: str
    route: object
    seen: object


class Run(contextlib.ExitStack):
    """One scenario in one cluster: its random choices, its ports, what it made and what it saw.

    No choice may depend on what was seen, so that both clusters are given the same steps.
    """

    def __init__(self, cluster, number, seed):
        super().__init__()
        self.cluster, self.lab, self.number = cluster, cluster.lab, number
        self.hosts = dict(cluster.hosts)
        self.owners = dict(cluster.owners)
        self.random = random.Random(seed)
        self.notes = []
        self.ports = self._share(FIRST_PORT, PORTS_EACH)
        self.node_ports = self._share(FIRST_NODE_PORT, NODE_PORTS_EACH)

    def _share(self, first, each):
        return iter(range(first + self.number * each, first + (self.number + 1) * each))

    def choose(self, *choices):
        return self.random.choice(choices)

    def note(self, step, route, seen):
        self.notes.append(Note(f"{len(self.notes) + 1}. {step}", route, seen))

    def address(self, name, family):
        return self.lab.address(self.hosts[name], family)

    def owner(self, address):
        address = address.removeprefix("::ffff:").partition("%")[0]
        return self.owners.get(address, address)

    def socket(self, name, family, kind, protocol=0):
        made = self.enter_context(self.lab.socket(self.hosts[name], family, kind, protocol))
        made.setblocking(False)
        return made

    def listen(self, name, family, protocol, address, port):
        if protocol == "sctp":
            listener = self.socket(name, family, socket.SOCK_RAW, socket.IPPROTO_SCTP)
            listener.bind((address, 0))
            return listener
        listener = self.socket(name, family, TYPES[protocol])
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((address, port))
        if protocol == "tcp":
            listener.listen()
        return listener

    def add_pod(self, name, node, ports):
        with self.cluster.runtime_lock:
            pod = self.lab.add_pod(f"compare/{name}-{self.number}", node, ports=ports)
        self.hosts[name] = pod
        self.owners |= dict.fromkeys(pod.addresses, name)
        self.callback(self.delete_pod, name)
        self.cluster.unlimit_icmp(pod)
        for address in pod.addresses:
            wait_for(lambda a=address: self._is_refused("pod1", a), f"a way to {pod}")

    def _is_refused(self, name, address):
        with self.socket(name, plan.family_of(address), socket.SOCK_STREAM) as stream:
            stream.settimeout(0.5)
            return stream.connect_ex((address, 1)) == errno.ECONNREFUSED

    def delete_pod(self, name):
        if pod := self.hosts.pop(name, None):
            with self.cluster.runtime_lock:
                self.lab.delete_pod(pod)

    def add_outside_address(self, family):
        """An address of `outside` that no other scenario uses."""
        high, low = divmod(self.number + 1, 256)
        address = f"10.225.{16 + high}.{low}" if family == 4 else f"fd00:225::1:{self.number + 1}"
        self.lab.configure("outside", [f"address add {address} dev lo"])
        self.owners[address] = "outside"
        return address
