"""Routes, the Services that they lead to, and flows along them.

A scenario's thread holds both ends of each flow. The kernel carries a packet to its end during the
call that sends it, so silence means that it was dropped, even on a busy machine.
"""

import dataclasses
import errno
import os
import select
import socket
import time

from compare_cluster import BALANCER, CLIENT_PODS, EXTERNAL, NODES, SERVER_PODS
from service_helpers import READY, service, slices
from traffic import OK, TIMEOUT

# netfilter's refusal of a host's own SYN takes effect only when the SYN is repeated.
PATIENCE = 2.5
DAMAGED, CLOSED = "DAMAGED", "CLOSED"
SERVICE_KINDS = ("ClusterIP", "NodePort", "LoadBalancer", "ExternalIP")
KINDS = (*SERVICE_KINDS, "hostPort", "direct")
CLIENTS = ("pod1", "pod2", *NODES, "outside")


@dataclasses.dataclass(frozen=True)
class Route:
    client: str
    kind: str
    entry: str  # The node whose NodePort or hostPort is called, or "loopback".
    backend: str
    policy: str
    protocol: str
    family: int

    def __str__(self):
        at = f"@{self.entry}" if self.kind in ("NodePort", "hostPort") else ""
        policy = "(Local)" if self.policy == "Local" else ""
        path = f"{self.client} > {self.kind}{at}{policy} > {self.backend}"
        return f"{path} {self.protocol}{self.family}"


def node_of(name):
    return (CLIENT_PODS | SERVER_PODS).get(name, name if name in NODES else None)


def calls_another_nodes_port(route):
    is_pod = route.client in CLIENT_PODS
    return is_pod and route.kind == "NodePort" and route.entry != node_of(route.client)


def draw_route(run, kinds=KINDS, protocols=("tcp", "udp"), clients=CLIENTS, local=0.25):
    """Any route that the lab's network can carry."""
    while True:
        client, kind = run.choose(*clients), run.choose(*kinds)
        backend = run.choose("web1", "web2", "web1", "web2", *NODES, "control", client)
        is_local = kind in SERVICE_KINDS and run.random.random() < local
        route = Route(
            client=client,
            kind=kind,
            entry=run.choose(*NODES),
            backend="mapped" if kind == "hostPort" else backend,
            policy="Local" if is_local else "Cluster",
            protocol=run.choose(*protocols),
            family=run.choose(4, 6),
        )
        if route.backend != "outside" and is_routable(run, route):
            return route


def is_routable(run, route):
    if route.client != "outside":
        return True
    if route.kind == "direct":
        return route.backend not in SERVER_PODS or run.lab.options.ipam == "vnet"
    return route.kind != "ClusterIP"


class Target:
    """What a route's client calls, and a listener on every host that has been its backend."""

    def __init__(self, run, route, target_port=None, listeners=None):
        self.run, self.route = run, route
        self.target_port = target_port or next(run.ports)
        self.port = run.choose(self.target_port, next(run.ports))
        self.node_port, self.health_port = next(run.node_ports), next(run.node_ports)
        self.name = f"compare/s{self.node_port}"
        self.listeners = {} if listeners is None else listeners
        self.spec, self.cluster_ips = {}, []
        self.objects = []
        run.callback(self.delete)

    def listen(self, backend):
        route = self.route
        if backend not in self.listeners:
            local = self.run.address(backend, route.family), self.target_port
            self.listeners[backend] = self.run.listen(backend, route.family, route.protocol, *local)

    def create(self, **spec):
        """Makes the route work. A Service's nodes may not know of it until the cluster settles."""
        route = self.route
        if route.kind == "hostPort":
            self.map_host_port(route.backend)
        elif route.kind == "direct":
            self.listen(route.backend)
        else:
            self.spec = spec
            self.apply([route.backend])
        return self

    def map_host_port(self, backend):
        route = self.route
        port = {"containerPort": self.target_port, "hostPort": self.port}
        node = route.client if route.entry == "loopback" else route.entry
        self.run.add_pod(backend, node, [{**port, "protocol": route.protocol.upper()}])
        self.listen(backend)

    def apply(self, backends, policy=None):
        """A backend is a name, or a name and its endpoint's conditions."""
        run, policy = self.run, policy or self.route.policy
        pairs = [entry if isinstance(entry, tuple) else (entry, READY) for entry in backends]
        for name, _ in pairs:
            self.listen(name)
        ports = [{"name": "main", "protocol": self.route.protocol.upper(), "port": self.port}]
        ports[0] |= {"targetPort": self.target_port, "nodePort": self.node_port}
        spec = {"externalTrafficPolicy": policy, "internalTrafficPolicy": policy, **self.spec}
        spec |= {"healthCheckNodePort": self.health_port} if policy == "Local" else {}
        if self.cluster_ips:
            spec |= {"clusterIP": self.cluster_ips[0], "clusterIPs": self.cluster_ips}
        item = service(self.name, ports, type="LoadBalancer", externalIPs=list(EXTERNAL), **spec)
        item["status"] = {"loadBalancer": {"ingress": [{"ip": address} for address in BALANCER]}}
        endpoints = [(run.hosts[name], conditions) for name, conditions in pairs]
        self.objects = [item, *slices(run.lab, self.name, endpoints, ports)]
        run.lab.apply(self.objects)
        self.cluster_ips = run.lab.get("Service", self.name)["spec"]["clusterIPs"]

    def delete(self):
        self.run.lab.delete(self.objects)
        self.objects = []

    def frontend(self, route):
        run, index = self.run, route.family == 6
        if route.kind == "direct":
            return run.address(route.backend, route.family), self.target_port
        if route.kind in ("NodePort", "hostPort"):
            is_loopback = route.entry == "loopback"
            node = (
                ("127.0.0.1", "::1")[index]
                if is_loopback
                else run.address(route.entry, route.family)
            )
            return node, self.node_port if route.kind == "NodePort" else self.port
        addresses = {
            "ClusterIP": self.cluster_ips,
            "LoadBalancer": BALANCER,
            "ExternalIP": EXTERNAL,
        }
        return addresses[route.kind][index], self.port


def opened(run, route, **spec):
    target = Target(run, route).create(**spec)
    run.cluster.settle()
    return target


@dataclasses.dataclass(frozen=True)
class Exchange:
    """A request and its reply. The outcome is OK, TIMEOUT or the name of an errno."""

    outcome: str
    backend: str | None = None
    source: str | None = None
    # Whether the client saw the reply come from the address and port that it called.
    right_peer: bool | None = None
    detail: object = None

    def __str__(self):
        fields = dataclasses.asdict(self).items()
        return " ".join(f"{name}={value}" for name, value in fields if value is not None)


def outcome_of(error):
    return errno.errorcode[error.errno] if error.errno else TIMEOUT


def ready(readers, writers=(), timeout=PATIENCE):
    """The sockets that are ready, or have an error. Raises TimeoutError if there is none."""
    poll = select.poll()
    for sockets, event in ((readers, select.POLLIN), (writers, select.POLLOUT)):
        for entry in sockets:
            poll.register(entry, event)
    found = {number for number, _ in poll.poll(timeout * 1000)}
    if not found:
        raise TimeoutError
    return [entry for entry in (*readers, *writers) if entry.fileno() in found]


def carry(sender, receiver, size):
    """Sends bytes over a TCP connection, and says what became of them."""
    data, received, sent = os.urandom(size), b"", 0
    try:
        while len(received) < size:
            # Segments that were too big for the path are sent again on a timer.
            events = ready([receiver], [sender] * (sent < size), PATIENCE * (1 + 3 * (size > 1000)))
            if sender in events:
                sent += sender.send(data[sent:])
            if receiver in events:
                if not (chunk := receiver.recv(1 << 20)):
                    return CLOSED
                received += chunk
    except OSError as error:
        return outcome_of(error)
    return OK if received == data else DAMAGED


class Flow:
    """A client's socket and, once it has reached one, the backend's."""

    def __init__(self, target, route=None, bind=None, connected=True, mapped=False, reuse=None):
        self.run, self.target, self.route = target.run, target, route or target.route
        self.is_tcp = self.route.protocol == "tcp"
        self.must_connect = connected or self.is_tcp
        address, port = target.frontend(self.route)
        self.peer = f"::ffff:{address}" if mapped else address, port
        self.far = self.backend = self.source = None
        kind = socket.SOCK_STREAM if self.is_tcp else socket.SOCK_DGRAM
        family = 6 if mapped else self.route.family
        self.socket = reuse or self.run.socket(self.route.client, family, kind)
        if bind:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self.socket.bind(bind)

    def step(self, name, size=32):
        seen = self.exchange(size)
        self.run.note(name, self.route, seen)
        return seen

    def exchange(self, size=32):
        self.backend = self.backend if self.is_tcp else None
        try:
            outcome, peer = self._exchange_tcp(size) if self.is_tcp else self._exchange_udp(size)
        except OSError as error:
            outcome, peer = outcome_of(error), None
        if not self.backend:
            return Exchange(outcome)
        right_peer = peer[:2] == self.peer if peer else None
        return Exchange(outcome, self.backend, self.run.owner(self.source[0]), right_peer)

    def _listener_name(self, listener):
        return next(name for name, entry in self.target.listeners.items() if entry is listener)

    def _connect_tcp(self):
        self.must_connect = False
        try:
            self.socket.settimeout(PATIENCE)
            self.socket.connect(self.peer)
            self.socket.setblocking(False)
            listener = ready(self.target.listeners.values())[0]
        except OSError:
            # A repeated SYN must not be taken for a later flow's.
            self.socket.close()
            raise
        self.far, self.source = listener.accept()
        self.run.enter_context(self.far).setblocking(False)
        self.backend = self._listener_name(listener)

    def _exchange_tcp(self, size):
        if self.must_connect:
            self._connect_tcp()
        if not self.far:
            return "ENOTCONN", None
        outcome = carry(self.socket, self.far, size)
        if outcome == OK:
            outcome = carry(self.far, self.socket, size)
        elif outcome == TIMEOUT and (
            error := self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        ):
            outcome = errno.errorcode[error]
        return outcome, self.socket.getpeername() if outcome == OK else None

    def _exchange_udp(self, size):
        request = os.urandom(size)
        if self.must_connect:
            self.socket.connect(self.peer)
            self.must_connect = False
        if self._is_connected():
            self.socket.send(request)
        else:
            self.socket.sendto(request, self.peer)
        self.far, self.source = self._receive(request, self.target.listeners.values())
        self.backend = self._listener_name(self.far)
        self.far.sendto(request[::-1], self.source)
        return OK, self._receive(request[::-1], [])[1]

    def _is_connected(self):
        try:
            return bool(self.socket.getpeername())
        except OSError:
            return False

    def _receive(self, wanted, listeners):
        """Passes over other datagrams. An error that reaches the client's socket is raised."""
        deadline = time.monotonic() + PATIENCE
        while True:
            for entry in ready([*listeners, self.socket], (), max(deadline - time.monotonic(), 0)):
                data, sender = entry.recvfrom(1 << 16)
                if data == wanted and (entry is not self.socket or not listeners):
                    return entry, sender

    def close(self):
        self.socket.close()
        if self.far and self.is_tcp:
            self.far.close()
