"""Traffic of every kind on a lab of two nodes, for tests that must not disturb any of it."""

import contextlib
import dataclasses
import itertools
import socket
import threading

from service_helpers import PORT, TARGET, expose, node_port, wait_for_frontend
from traffic import Stream, probe, reaches, serve
from weftlab import manifests, plan, wait_for

HOST_PORT = 7070
CLOSED_PORT = 7002
STICKY_PORTS = range(81, 87)
PROTOCOLS = ("tcp", "udp")

# Long enough that only a lost packet, and not a busy machine, fails an exchange.
PATIENCE = 15
PAUSE = 0.002

# Idle datagram flows must outlast a slow test. `outside` stays beyond the pods' own addresses.
SETTINGS = {
    "connections.datagramTimeout": "1h",
    "connections.datagramStreamTimeout": "1h",
    "vnet.ranges": plan.NODE_SUBNET[0],
}


@dataclasses.dataclass(frozen=True)
class Path:
    kind: str
    client: object
    address: str
    port: int
    protocol: str

    def __str__(self):
        target = plan.with_port(self.address, self.port)
        return f"{self.kind} from {self.client} to {target}/{self.protocol}"

    @property
    def target(self):
        return self.client, self.address, self.port, self.protocol


def _seen_as(reply):
    return reply.outcome, reply.backend, reply.source, reply.source_port


def _block(address):
    return f"{address}/{32 if plan.family_of(address) == 4 else 128}"


class Workload:
    """Each node has a client, a server and a stranger, whom policy keeps from the servers."""

    def __init__(self, lab):
        self.lab = lab
        self.failures, self.rounds = [], {}
        self.clients, self.webs, self.strangers = {}, {}, {}
        self.servers = {"outside": serve(lab, "outside", TARGET)}
        self.closed_server = serve(lab, "outside", CLOSED_PORT)
        lab.apply(self._policies())
        for node in lab.nodes:
            self._add_pods(node)
        self.paths, self.denied = [], []
        for near, far in itertools.permutations(lab.nodes):
            self._add_paths(near, far)
        for path in self.paths:
            reaches(lab, *path.target)
        self.sticky = self._make_affinities()

    def _policies(self):
        lab = self.lab
        hosts = [address for host in ("outside", *lab.nodes) for address in lab.addresses(host)]
        peers = [{"ipBlock": {"cidr": _block(address)}} for address in hosts]
        peers.append({"podSelector": {"matchLabels": {"app": "client"}}})
        ports = [{"port": TARGET, "protocol": name.upper()} for name in PROTOCOLS]
        web, client = ({"matchLabels": {"app": app}} for app in ("web", "client"))
        return [
            manifests.network_policy("shop/web", podSelector=web, ingress=[{"from": peers}]),
            manifests.network_policy(
                "shop/client", podSelector=client, policyTypes=["Egress"], egress=[{"ports": ports}]
            ),
        ]

    def _add_pods(self, node):
        def add(app, **options):
            return self.lab.add_pod(f"shop/{app}-{node}", node, {"app": app}, **options)

        ports = [
            {"containerPort": TARGET, "hostPort": HOST_PORT, "protocol": name.upper()}
            for name in PROTOCOLS
        ]
        self.clients[node], self.strangers[node] = add("client"), add("stranger")
        self.webs[node] = web = add("web", ports=ports)
        self.servers[web.name] = serve(self.lab, web, TARGET)

    def _expose(self, near, far):
        """A Service of the far node's server, whose balancer admits only the near client."""
        lab, name = self.lab, f"shop/on-{far}"
        ranges = [_block(address) for address in self.clients[near].addresses]
        expose(lab, name, [self.webs[far]], type="LoadBalancer", loadBalancerSourceRanges=ranges)
        number = plan.node_number(far)
        balancer = {4: f"10.227.9.{number}", 6: f"fd00:227::9:{number}"}
        ingress = [{"ip": balancer[family]} for family in lab.families]
        lab.patch("Service", name, {"status": {"loadBalancer": {"ingress": ingress}}})
        wait_for_frontend(lab, name, balancer[4])
        return name, balancer

    def _add_paths(self, near, far):
        lab, client = self.lab, self.clients[near]
        name, balancer = self._expose(near, far)
        for family, protocol in itertools.product(lab.families, PROTOCOLS):
            service, node = lab.cluster_ip(name, family), lab.address(near, family)
            self.paths += [
                Path(*row, protocol)
                for row in (
                    ("local pod", client, self.webs[near].address(family), TARGET),
                    ("remote pod", client, self.webs[far].address(family), TARGET),
                    ("ClusterIP", client, service, PORT),
                    ("source range", client, balancer[family], PORT),
                    ("NodePort", "outside", node, node_port(lab, name, protocol)),
                    ("hostPort", "outside", node, HOST_PORT),
                    ("masquerade", client, lab.address("outside", family), TARGET),
                    ("host to Service", near, service, PORT),
                )
            ]
        for family in lab.families:
            self.denied += [
                Path(*row, "udp")
                for row in (
                    ("ingress", self.strangers[near], self.webs[near].address(family), TARGET),
                    ("ingress", self.strangers[near], self.webs[far].address(family), TARGET),
                    ("egress", client, lab.address("outside", family), CLOSED_PORT),
                    ("source range", self.clients[far], balancer[family], PORT),
                )
            ]

    def _make_affinities(self):
        """Binds every client to the first backend, then adds one, so that lost affinity shows."""
        lab, name = self.lab, "shop/sticky"
        ports = [(port, TARGET, "TCP") for port in STICKY_PORTS]
        first, second = self.webs.values()
        expose(lab, name, [first], ports, sessionAffinity="ClientIP")
        paths = [
            Path("affinity", client, lab.cluster_ip(name, family), port, "tcp")
            for client in (*self.clients.values(), *lab.nodes)
            for family in lab.families
            for port in STICKY_PORTS
        ]
        for path in paths:
            reaches(lab, *path.target, backend=first)
        expose(lab, name, [first, second], ports, sessionAffinity="ClientIP")
        return dict.fromkeys(paths, first.name)

    def check_affinities(self):
        replies = {path: probe(self.lab, *path.target, timeout=PATIENCE) for path in self.sticky}
        moved = [str(path) for path in replies if replies[path].backend != self.sticky[path]]
        assert not moved, moved

    def open(self):
        """Connects on every path. Returns each path with its stream and its first reply."""
        opened = []
        for path in self.paths:
            stream = Stream(self.lab, *path.target)
            first = stream.exchange(PATIENCE)
            assert first, f"{path}: {first}"
            opened.append((path, stream, first))
        return opened

    def _push(self, path, stream, first):
        """Sends from the server, which gets through only if the connection is still tracked."""
        server, peer = self.servers[first.backend], (first.source, first.source_port)
        if path.protocol == "tcp":
            (end,) = (end for end in list(server.connections) if _peer_of(end) == peer)
            end.sendall(b"pushed\n")
        else:
            wanted = stream.socket.family, socket.SOCK_DGRAM
            (end,) = (end for end, _ in server.listeners if (end.family, end.type) == wanted)
            end.sendto(b"pushed\n", peer)
        stream.socket.settimeout(PATIENCE)
        try:
            assert stream.socket.recv(64) == b"pushed\n", str(path)
        except OSError as error:
            raise AssertionError(f"idle {path}: {error!r}") from None

    @contextlib.contextmanager
    def idle(self):
        """Keeps connections idle during the block, and then checks that they still work."""
        opened = self.open()
        yield
        for path, stream, first in opened:
            self._push(path, stream, first)
            assert _seen_as(stream.exchange(PATIENCE)) == _seen_as(first), f"idle {path}"
            stream.close()

    def _exchange(self, path, stream, first):
        if _seen_as(reply := stream.exchange(PATIENCE)) != _seen_as(first):
            self.failures.append(f"open {path}: {reply}, after {first}")

    def _connect(self, path):
        if not (reply := probe(self.lab, *path.target, timeout=PATIENCE)):
            self.failures.append(f"new {path}: {reply}")

    def _knock(self, path, stream):
        """Sends on a denied path, after checking that the last datagram got no answer."""
        with contextlib.suppress(BlockingIOError):
            self.failures.append(f"denied {path} was answered: {stream.socket.recv(256)}")
        stream.socket.sendto(b"knock\n", stream.peer)

    def _repeat(self, action, items, done):
        try:
            while not done.is_set():
                for item in items:
                    if not self.failures:
                        action(*item)
                    done.wait(PAUSE)
                self.rounds[threading.current_thread()] += 1
        except Exception as error:
            self.failures.append(repr(error))

    @contextlib.contextmanager
    def busy(self):
        """Open, new and denied connections, all through the block. Not one exchange may fail."""
        opened = self.open()
        knocks = [(path, Stream(self.lab, *path.target)) for path in self.denied]
        for _, stream in knocks:
            stream.socket.setblocking(False)
        jobs = [(self._exchange, [o for o in opened if o[0].protocol == p]) for p in PROTOCOLS]
        jobs += [(self._connect, [(path,) for path in self.paths]), (self._knock, knocks)]
        done = threading.Event()
        self.rounds = {threading.Thread(target=self._repeat, args=(*j, done)): 0 for j in jobs}
        self.failures.clear()
        for thread in self.rounds:
            thread.start()
        try:
            yield
            self.advance()
        finally:
            done.set()
            for thread in self.rounds:
                thread.join()
            for _, stream, *_ in opened + knocks:
                stream.close()
        assert not self.failures, self.failures
        assert not self.closed_server.seen, self.closed_server.seen

    def advance(self):
        """Waits until every busy path has been used again, from start to end."""
        goal = {thread: rounds + 2 for thread, rounds in self.rounds.items()}
        wait_for(
            lambda: self.failures or all(self.rounds[thread] >= goal[thread] for thread in goal),
            "another round of traffic",
            120,
        )
        assert not self.failures, self.failures

    @contextlib.contextmanager
    def undisturbed(self):
        with self.idle(), self.busy():
            yield
        self.check_affinities()


def _peer_of(connection):
    with contextlib.suppress(OSError):
        return connection.getpeername()[:2]
    return None
