"""Traffic between every two nodes of a cluster that Weft shares with the reference plugins."""

import collections
import contextlib
import itertools
import threading

import packaging_tools
from service_helpers import BOTH, PORT, TARGET, listed, node_port
from traffic import Stream, probe, reaches, serve
from weftlab import manifests, plan, wait_for
from weftlab.kubelet import BUSYBOX

LABEL = "weft.io/network"
SETTINGS = {"migration.enabled": "true", "tunnel.port": "8473"}
SERVICE = "default/web"
PROTOCOLS = ("tcp", "udp")

# Long enough that only a lost packet, and not a busy machine, fails an exchange.
PATIENCE = 10
PAUSE = 0.005

Pod = collections.namedtuple("Pod", "name host addresses")

# `source` is what the server must see, or None if it may be translated.
Path = collections.namedtuple("Path", "kind client address port protocol source")


def set_network(lab, node, network):
    lab.patch("Node", node, {"metadata": {"labels": {LABEL: network}}})


def _policies(lab):
    """Clients may reach only servers, and servers admit only clients and what a node translates."""
    hosts = [address for host in ("outside", *lab.nodes) for address in lab.addresses(host)]
    hosts += [block.partition("/")[0] for node in lab.nodes for block in plan.pod_blocks(node)]
    peers = [{"ipBlock": {"cidr": f"{host}/{128 if ':' in host else 32}"}} for host in hosts]
    web, client = ({"podSelector": {"matchLabels": {"app": app}}} for app in ("web", "client"))
    egress = {"policyTypes": ["Egress"], "egress": [{"to": [web]}]}
    return [
        manifests.network_policy("default/web", **web, ingress=[{"from": [client, *peers]}]),
        manifests.network_policy("default/client", **client, **egress),
    ]


class MixedCluster:
    """Each node that is in service has a client, a server and a stranger."""

    def __init__(self, lab):
        self.lab = lab
        self.pods, self.switched = {}, set()
        self.paths, self.denied, self.streams = [], [], {}
        self.exchanges, self.failures, self.rounds = 0, [], 0
        self.lock = threading.Lock()
        spec = {"type": "NodePort", "ipFamilyPolicy": "PreferDualStack"}
        lab.apply([*_policies(lab), manifests.service(SERVICE, {"serves": "web"}, BOTH, **spec)])

    def _start_pod(self, app, node):
        lab, name = self.lab, f"default/{app}-{node}"
        if lab.options.control != "kubelet":
            pod = lab.add_pod(name, node, {"app": app})
            return Pod(name, pod, pod.addresses)
        containers = [{"name": "main", "image": BUSYBOX}]
        spec = {"nodeName": node, "terminationGracePeriodSeconds": 0, "containers": containers}
        lab.apply(manifests.new("Pod", name, {"app": app}, spec=spec))
        wait_for(lambda: lab.get("Pod", name)["status"]["phase"] == "Running", name, 120)
        item = lab.get("Pod", name)
        addresses = [entry["ip"] for entry in item["status"]["podIPs"]]
        return Pod(name, packaging_tools.sandbox(lab, item), addresses)

    def _direct_paths(self, near, far):
        client, web = self.pods[near]["client"], self.pods[far]["web"]
        for (source, address), protocol in itertools.product(
            zip(client.addresses, web.addresses, strict=True), PROTOCOLS
        ):
            yield Path(f"pod of {near} to {far}", client.host, address, TARGET, protocol, source)
            yield Path(f"{near} to pod of {far}", near, address, TARGET, protocol, None)

    def _service_paths(self, node):
        lab, client = self.lab, self.pods[node]["client"]
        for source, protocol in itertools.product(client.addresses, PROTOCOLS):
            family = plan.family_of(source)
            service, port = lab.cluster_ip(SERVICE, family), node_port(lab, SERVICE, protocol)
            address = lab.address(node, family)
            yield Path(f"ClusterIP, pod of {node}", client.host, service, PORT, protocol, source)
            yield Path(f"ClusterIP, {node}", node, service, PORT, protocol, None)
            yield Path(f"NodePort of {node}", "outside", address, port, protocol, None)

    def _denied_paths(self, near, far):
        """The reference plugins enforce nothing, so only a pod of Weft's is protected."""
        for weft_node, client, server in ((far, "stranger", "web"), (near, "client", "stranger")):
            for address in self.pods[far][server].addresses if weft_node in self.switched else []:
                kind = f"{client} of {near} to {server} of {far}"
                yield Path(kind, self.pods[near][client].host, address, TARGET, "udp", None)

    def _update_paths(self):
        pairs = list(itertools.product(self.pods, repeat=2))
        direct = [path for pair in pairs for path in self._direct_paths(*pair)]
        services = [path for node in self.pods for path in self._service_paths(node)]
        for path in (*direct, *services):
            if path not in self.paths:
                reaches(self.lab, *path[1:5])
        with self.lock:
            for path in set(self.streams) - set(direct):
                self.streams.pop(path).close()
            for path in set(direct) - set(self.streams):
                self.streams[path] = Stream(self.lab, *path[1:5])
            self.paths = direct + services
            self.denied = [path for pair in pairs for path in self._denied_paths(*pair)]

    def _wait_for_backend(self, web, present):
        def programmed():
            for node, address in itertools.product(self.lab.nodes, web.addresses):
                save = "ip6tables-save" if ":" in address else "iptables-save"
                tables = [self.lab.run(node, save, "-t", "nat").stdout]
                if node in self.switched:
                    tables.append(str(listed(self.lab, node, SERVICE)))
                for table in tables:
                    assert (plan.with_port(address, TARGET) in table) == present, node
            return True

        label = {"serves": "web" if present else None}
        self.lab.patch("Pod", web.name, {"metadata": {"labels": label}})
        wait_for(programmed, "the Service's backends", 60)

    def fill(self, node):
        """Starts a node's pods, and puts it in service."""
        pods = {app: self._start_pod(app, node) for app in ("web", "client", "stranger")}
        pods["servers"] = [
            serve(self.lab, pods[app].host, TARGET, name=node) for app in ("web", "stranger")
        ]
        self.pods[node] = pods
        for other in self.pods:
            for path in (*self._direct_paths(node, other), *self._direct_paths(other, node)):
                reaches(self.lab, *path[1:5])
        self._wait_for_backend(pods["web"], present=True)
        self._update_paths()

    def withdraw(self, node):
        """Takes a node and its pods out of service, as a load balancer and a rollout would."""
        pods = self.pods.pop(node)
        self._wait_for_backend(pods["web"], present=False)
        self._update_paths()
        for server in pods["servers"]:
            server.close()

    def _count(self, path, reply):
        self.exchanges += 1
        if not reply or path.source not in (None, reply.source):
            self.failures.append((path, reply))

    def use_every_path(self, pause=0):
        """Once each: a new connection, an open one, and a datagram that policy forbids."""
        with self.lock:
            for path in self.paths:
                if not self.failures:
                    self._count(path, probe(self.lab, *path[1:5], timeout=PATIENCE))
                if not self.failures and path in self.streams:
                    self._count(path, self.streams[path].exchange(PATIENCE))
                threading.Event().wait(pause)
            for path in self.denied:
                if reply := probe(self.lab, *path[1:5], timeout=0.02):
                    self.failures.append((path, reply))
            self.rounds += 1

    def check_backends(self):
        """Every way into the Service leads to the server of every node."""
        for path in (path for node in self.pods for path in self._service_paths(node)):
            seen = set()
            for _ in range(200):
                self._count(path, reply := probe(self.lab, *path[1:5], timeout=PATIENCE))
                assert not self.failures, self.failures
                seen.add(reply.backend)
                if seen == set(self.pods):
                    break
            assert seen == set(self.pods), path

    def settle(self):
        """Waits until every path has been used again, from start to end."""
        goal = self.rounds + 2
        wait_for(lambda: self.failures or self.rounds >= goal, "another round of traffic", 120)
        assert not self.failures, self.failures

    @contextlib.contextmanager
    def busy(self):
        def run():
            try:
                while not done.wait(0.05):
                    self.use_every_path(PAUSE)
            except Exception as error:
                self.failures.append(error)

        done, thread = threading.Event(), threading.Thread(target=run)
        thread.start()
        try:
            yield
            self.settle()
        finally:
            done.set()
            thread.join()
