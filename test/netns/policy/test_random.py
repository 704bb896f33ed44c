"""Random pods, labels, policies and edits: packets, `weft explain` and the oracle must agree.

WEFT_SEEDS=N runs more seeds.
"""

import collections
import contextlib
import dataclasses
import errno
import functools
import ipaddress
import json
import os
import random
import select
import socket
import struct
import subprocess
import time
from pathlib import Path

import pytest

import policy_oracle as oracle
from policy_tools import PATIENT, alone, block, cilium_policy, cluster_policy, explain, settle
from traffic import TYPES, serve
from weftlab import manifests

WEFT = Path(__file__).parents[3] / "build/weft"
SEEDS = range(1, 1 + int(os.environ.get("WEFT_SEEDS", "2")))
ROUNDS, PROBES, OFFLINE_PROBES = 12, 150, 4
NAMESPACES = ["red", "blue"]
PORTS = [80, 81, 90]
NAMED_PORTS = [[], ["web=80/TCP"], ["web=81/TCP", "dns=90/UDP"], ["web=80/UDP"], ["web=90/SCTP"]]
SCTP = 132


class World:
    def __init__(self, lab, seed):
        self.lab = lab
        self.random = random.Random(seed)
        self.pods, self.servers, self.policies = {}, {}, {}
        for host in (*lab.nodes, "outside"):
            serve(lab, host, *PORTS)
        for namespace in NAMESPACES:
            lab.apply(manifests.new("Namespace", namespace))
            self.relabel("Namespace", namespace)
        for index in range(6):
            self.start_pod(f"{NAMESPACES[index % 2]}/p{index}")
        for _ in range(3):
            self.write_policy()

    def some(self, make, least, most):
        return [make() for _ in range(self.random.randint(least, most))]

    def labels(self):
        return {key: self.random.choice(["a", "b", None]) for key in "kt"}

    def relabel(self, kind, name):
        self.lab.patch(kind, name, {"metadata": {"labels": self.labels()}})

    def start_pod(self, name):
        if name in self.pods:
            self.servers[name].close()
            self.lab.delete_pod(self.pods[name])
        identity = {"id": name[-2:]}
        labels = {key: value for key, value in self.labels().items() if value} | identity
        node, ports = self.random.choice(self.lab.nodes), self.random.choice(NAMED_PORTS)
        self.pods[name] = self.lab.add_pod(name, node, labels=labels, ports=ports)
        self.servers[name] = serve(self.lab, self.pods[name], *PORTS)
        ports = [(port + 1000, port, protocol) for port in PORTS for protocol in ("TCP", "UDP")]
        self.lab.apply(manifests.service(name, identity, ports, ipFamilyPolicy="PreferDualStack"))

    def selector(self):
        key, values = self.random.choice("kt"), self.random.sample("ab", self.random.randint(1, 2))
        terms = [
            *({"key": key, "operator": name, "values": values} for name in ("In", "NotIn")),
            *({"key": key, "operator": name} for name in ("Exists", "DoesNotExist")),
        ]
        expression = {"matchExpressions": [self.random.choice(terms)]}
        label = {"matchLabels": {self.random.choice("kt"): values[0]}}
        return self.random.choice([{}, {}, label, expression, expression, label | expression])

    def block(self):
        family = self.random.choice([4, 6])
        hosts = [*self.pods.values(), *self.lab.nodes, "outside"]
        one = alone(self.lab.address(self.random.choice(hosts), family))
        pod = alone(self.random.choice(list(self.pods.values())).address(family))
        everything = ("0.0.0.0/0", "::/0")[family == 6]
        pod_range = str(ipaddress.ip_network(pod).supernet(self.random.choice([1, 8, 16])))
        choices = [everything], [one], [everything, one], [everything, pod_range], [pod_range, pod]
        return block(*self.random.choice(choices))

    def peer(self):
        pods, namespaces = {"podSelector": self.selector()}, {"namespaceSelector": self.selector()}
        return self.random.choice([pods, namespaces, pods | namespaces, self.block(), self.block()])

    def port(self):
        choice = self.random.choice
        numbers = [{}, {"port": choice(PORTS)}, {"port": 81, "endPort": choice([89, 90])}]
        protocol = choice([{}, *({"protocol": name} for name in ("TCP", "UDP", "SCTP"))])
        return protocol | choice([*numbers, {"port": "web"}, {"port": choice(["web", "dns"])}])

    def without_some_empty_lists(self, item):
        return {k: v for k, v in item.items() if v != [] or self.random.random() < 0.5}

    def rules(self, side):
        def rule():
            lists = {side: self.some(self.peer, 0, 3), "ports": self.some(self.port, 0, 2)}
            return self.without_some_empty_lists(lists)

        return self.some(rule, 0, 2)

    def pod_set(self):
        both = {"namespaceSelector": self.selector(), "podSelector": self.selector()}
        return self.random.choice([{"namespaces": self.selector()}, {"pods": both}])

    def cluster_rules(self, side):
        choice = self.random.choice

        def peer():
            others = [{"nodes": self.selector()}, {"networks": [self.block()["ipBlock"]["cidr"]]}]
            return choice([self.pod_set(), self.pod_set(), *others * (side == "to")])

        def protocol():
            port = choice([{"number": choice(PORTS)}, {"range": {"start": 81, "end": 90}}])
            numbered = {choice(["tcp", "udp", "sctp"]): {"destinationPort": port}}
            return choice([numbered, numbered, {"destinationNamedPort": "web"}])

        def rule():
            made = {"action": choice(["Accept", "Deny", "Pass"]), side: self.some(peer, 1, 2)}
            return made | choice([{}, {"protocols": self.some(protocol, 1, 3)}])

        return self.some(rule, 0, 3)

    def endpoint_selector(self):
        choice = self.random.choice
        source = choice(["", "k8s:", "any:"])
        others = [
            {f"{source}io.kubernetes.pod.namespace": choice(NAMESPACES)},
            {f"{source}io.cilium.k8s.namespace.labels.k": choice("ab"), f"{source}t": "a"},
            {f"reserved:{choice(['host', 'remote-node', 'world'])}": ""},
        ]
        return choice([self.selector(), {"matchLabels": choice(others)}])

    def cilium_item(self, side):
        choice = self.random.choice

        def service():
            namespace, _, name = choice(list(self.pods)).partition("/")
            return {"k8sService": {"namespace": namespace, "serviceName": name}}

        def port():
            numbers = [{"port": str(choice([0, *PORTS]))}, {"port": "81", "endPort": 90}]
            protocol = choice([{}, {"protocol": choice(["TCP", "UDP", "SCTP", "ANY"])}])
            return choice([*numbers, {"port": "web"}]) | protocol

        entities = ["all", "cluster", "host", "remote-node", "world", "world-ipv6", "none"]
        peers = [
            *[{f"{side}Endpoints": self.some(self.endpoint_selector, 0, 3)}] * 2,
            *[{f"{side}Entities": self.some(lambda: choice(entities), 0, 3)}] * 2,
            {f"{side}CIDR": [self.block()["ipBlock"]["cidr"]]},
            {f"{side}CIDRSet": [self.block()["ipBlock"]]},
            {f"{side}Nodes": [self.selector()]},
            {"toServices": self.some(service, 1, 3)} if side == "to" else {},
            {},
        ]
        return choice(peers) | choice([{}, {"toPorts": [{"ports": self.some(port, 1, 2)}]}])

    def cilium_spec(self):
        spec = {"endpointSelector": self.selector(), "enableDefaultDeny": {}}
        for direction, side in (("ingress", "from"), ("egress", "to")):
            item = functools.partial(self.cilium_item, side)
            spec[direction] = self.some(item, 0, 3)
            spec[f"{direction}Deny"] = self.some(item, 0, 1)
            if self.random.random() < 0.5:
                spec["enableDefaultDeny"][direction] = self.random.random() < 0.3
        return spec

    def write_policy(self):
        index = self.random.randrange(10)
        if index >= 7:
            name = f"{NAMESPACES[index % 2]}/z{index}" if index < 9 else "z"
            policy = cilium_policy(name, **self.cilium_spec())
            policy["specs"] = self.some(self.cilium_spec, 0, 1)
        elif index < 4:
            types = self.random.choice([[], ["Ingress"], ["Egress"], ["Ingress", "Egress"]])
            spec = {"policyTypes": types, "ingress": self.rules("from"), "egress": self.rules("to")}
            policy = manifests.network_policy(
                f"{NAMESPACES[index % 2]}/n{index}",
                podSelector=self.selector(),
                **self.without_some_empty_lists(spec),
            )
        else:
            policy = cluster_policy(
                f"c{index}",
                self.random.choice(["Admin", "Baseline"]),
                self.random.randrange(100) * 10 + index,
                self.pod_set(),
                ingress=self.cluster_rules("from"),
                egress=self.cluster_rules("to"),
            )
        self.policies[index] = policy
        self.lab.apply(policy)

    def edit(self):
        choice = self.random.choice
        kind = choice(["write"] * 6 + ["delete", "label", "label", "label", "replace", "restart"])
        if kind == "delete" and self.policies:
            self.lab.delete(self.policies.pop(choice(sorted(self.policies))))
        elif kind == "label":
            kinds = ("Pod", list(self.pods)), ("Namespace", NAMESPACES), ("Node", self.lab.nodes)
            what, names = choice(kinds)
            self.relabel(what, choice(names))
        elif kind == "replace":
            self.start_pod(choice(list(self.pods)))
        elif kind == "restart":
            node = choice(self.lab.nodes)
            self.lab.kill_agent(node)
            self.write_policy()
            self.lab.start_agent(node)
        else:
            self.write_policy()

    def hosts(self, family):
        lab = self.lab
        found = {"outside": oracle.Host(lab.address("outside", family))}
        for node in lab.nodes:
            found[node] = oracle.Host(lab.address(node, family), node=lab.get("Node", node))
        for name, pod in self.pods.items():
            namespace = lab.get("Namespace", name.partition("/")[0])
            found[name] = oracle.Host(pod.address(family), lab.get("Pod", name), namespace)
        return found

    def probes(self):
        choice, hosts = self.random.choice, {family: self.hosts(family) for family in (4, 6)}
        while True:
            family, protocol = choice([4, 6]), choice(["TCP", "TCP", "UDP", "UDP", "SCTP"])
            names = choice([*self.pods, *self.lab.nodes]), choice(list(hosts[family]))
            source, target = (hosts[family][name] for name in names)
            port = choice(PORTS)
            by_service = target.pod and protocol != "SCTP" and self.random.random() < 0.3
            if (source is target and not by_service) or not (source.pod or target.pod):
                continue
            yield Probe(
                *names,
                family,
                self.lab.cluster_ip(names[1], family) if by_service else target.address,
                port + 1000 * bool(by_service),
                protocol,
                oracle.allows(list(self.policies.values()), source, target, protocol, port),
                names[0] if source.pod else source.address,
            )


@dataclasses.dataclass(frozen=True)
class Probe:
    source: str
    target: str
    family: int
    address: str
    port: int
    protocol: str
    allowed: bool
    source_name: str


class Volley:
    """Sends every probe at once. TCP and UDP count when answered, and SCTP when it arrives."""

    def __init__(self, lab, stack):
        self.lab, self.stack = lab, stack
        self.poll = select.poll()
        self.sockets, self.listeners, self.by_tag = {}, {}, {}
        self.arrived = set()

    def open(self, host, family, kind, protocol=0):
        made = self.stack.enter_context(self.lab.socket(host, family, kind, protocol))
        made.setblocking(False)
        return made

    def watch(self, made, probe, event=select.POLLIN):
        self.sockets[made.fileno()] = made, probe
        self.poll.register(made, event)

    def send(self, probe, tag):
        if probe.protocol == "SCTP":
            self.send_sctp(probe, tag)
            return
        made = self.open(probe.source, probe.family, TYPES[probe.protocol.lower()])
        made.connect_ex((probe.address, probe.port))
        if probe.protocol == "UDP":
            made.send(b"hello\n")
        self.watch(made, probe, select.POLLIN if probe.protocol == "UDP" else select.POLLOUT)

    def send_sctp(self, probe, tag):
        """An INIT from a raw socket, since the kernel may have no SCTP. It ends with the tag."""
        place = probe.target, probe.family
        if place not in self.listeners:
            self.listeners[place] = self.open(*place, socket.SOCK_RAW, SCTP)
            self.watch(self.listeners[place], None)
        self.by_tag[tag] = probe
        init = struct.pack("!BBHIIHHI", 1, 0, 20, tag, 65535, 1, 1, tag)
        packet = struct.pack("!HHII", 20000 + tag, probe.port, 0, 0) + init
        with self.lab.socket(probe.source, probe.family, socket.SOCK_RAW, SCTP) as raw:
            try:
                raw.sendto(packet, (probe.address, 0))
            except OSError as error:
                # A raw IPv6 socket is told when a filter on its own host drops its packet.
                assert error.errno == errno.ENOBUFS and not probe.allowed, probe

    def collect(self, timeout_ms):
        events = self.poll.poll(timeout_ms)
        for number, event in events:
            made, probe = self.sockets[number]
            if probe:
                assert not event & select.POLLERR, f"refused: {probe}"
                self.poll.unregister(made)
            self.arrived.add(probe or self.by_tag[int.from_bytes(made.recv(256)[-4:], "big")])
        return events


def packets_that_pass(lab, probes, first_tag):
    with contextlib.ExitStack() as stack:
        volley = Volley(lab, stack)
        for tag, probe in enumerate(probes, first_tag):
            volley.send(probe, tag)
        deadline = time.monotonic() + PATIENT
        while time.monotonic() < deadline and {p for p in probes if p.allowed} - volley.arrived:
            volley.collect(100)
        while volley.collect(30):
            pass
        return volley.arrived


def explained_offline(lab, probe):
    where = ["--from", probe.source_name, "--to", probe.address]
    port = f"{probe.port}/{probe.protocol}"
    command = [WEFT, "explain", "-f", lab.manifest_folder, *where, "--port", port, "-o", "json"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert json.loads(done.stdout)["verdict"] == ["FORWARDED", "DROPPED"][done.returncode]
    return done.returncode == 0


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("ipam", ["overlay", "vnet"])
def test_packets_explain_and_the_oracle_agree(make_lab, ipam, seed):
    lab = make_lab(control="files", ipam=ipam, dual_stack=True)
    world, totals = World(lab, f"{ipam} {seed}"), collections.Counter()
    for number in range(ROUNDS):
        world.edit()
        world.edit()
        settle(lab)
        drawn = zip(range(PROBES), world.probes(), strict=False)
        probes = list(dict.fromkeys(probe for _, probe in drawn))
        context = f"round {number} of {json.dumps(list(world.policies.values()))}"

        for probe in probes:
            node, port = world.random.choice(lab.nodes), f"{probe.port}/{probe.protocol}"
            answer = explain(lab, node, probe.source_name, probe.address, port)
            assert (answer["verdict"] == "FORWARDED") == probe.allowed, (probe, answer, context)
        for probe in probes[:OFFLINE_PROBES]:
            assert explained_offline(lab, probe) == probe.allowed, (probe, context)
        passed = packets_that_pass(lab, probes, 1 + ((seed * ROUNDS + number) * PROBES) % 40000)
        assert [probe for probe in probes if (probe in passed) != probe.allowed] == [], context
        totals.update(probe.allowed for probe in probes)
    assert totals[True] and totals[False]


# ---- The same with rules by DNS name, and random lookups between the edits ----

NAME_ROUNDS, LOOKUPS = 6, 16
TRUSTED, UNTRUSTED = "169.254.10.10", "169.254.99.99"
NAMES = ["a.com", "a.a.com", "ab.a.com", "b.a.a.com", "b.com", "a.b.com"]
STANDARD = [*NAMES, "*.a.com", "*.a.a.com", "*.b.com", "A.com."]
CILIUM = [*NAMES, "*", "*.com", "*.a.com", "**.a.com", "a*.a.com", "*.*.com", "*a*.b.com"]


class NamedWorld(World):
    def __init__(self, lab, seed):
        self.learned = collections.defaultdict(lambda: collections.defaultdict(set))
        super().__init__(lab, seed)
        resolvers = TRUSTED, UNTRUSTED
        for node in lab.nodes:
            lab.configure(node, [f"address add {address}/32 dev lo" for address in resolvers])
        accept = {"action": "Accept", "to": [{"networks": list(map(alone, resolvers))}]}
        lab.apply(cluster_policy("dns", priority=0, egress=[accept]))

    def start_pod(self, name):
        self.learned.pop(name, None)
        super().start_pod(name)

    def cluster_rules(self, side):
        rules = super().cluster_rules(side)
        for _ in range(self.random.randint(0, 2) * (side == "to")):
            peers = [{"domainNames": self.random.sample(STANDARD, 2)}]
            peers += self.some(self.pod_set, 0, 1)
            port = {"tcp": {"destinationPort": {"number": self.random.choice(PORTS)}}}
            rule = {"action": "Accept", "to": peers}
            rule |= self.random.choice([{}, {"protocols": [port]}])
            rules.insert(self.random.randint(0, len(rules)), rule)
        return rules

    def cilium_spec(self):
        spec = super().cilium_spec()
        spec["egress"] += self.some(self.name_item, 0, 2)
        return spec

    def name_item(self):
        patterns = [{"matchPattern": pattern} for pattern in self.random.sample(CILIUM, 2)]
        ports = [{"ports": [{"port": str(self.random.choice(PORTS))}]}]
        return {"toFQDNs": patterns} | self.random.choice([{}, {"toPorts": ports}])

    def change_policies(self):
        """The last policy isolates some pods, so that names have something to decide."""
        self.edit()
        self.write_policy()
        name = f"{self.random.choice(NAMESPACES)}/names"
        policy = cilium_policy(name, endpointSelector=self.selector(), egress=[self.name_item()])
        self.policies[100 + NAMESPACES.index(name.partition("/")[0])] = policy
        self.lab.apply(policy)

    def look_up(self):
        choice = self.random.choice
        pod, name, family = self.pods[choice(list(self.pods))], choice(NAMES), choice([4, 6])
        host = choice([*self.pods.values(), *self.lab.nodes, *["outside"] * 6])
        address, resolver = self.lab.address(host, family), choice([TRUSTED] * 3 + [UNTRUSTED])
        data = socket.inet_pton(socket.AF_INET if family == 4 else socket.AF_INET6, address)
        kind = struct.pack("!HH", 1 if family == 4 else 28, 1)
        labels = b"".join(bytes([len(label)]) + label.encode() for label in name.split("."))
        question = labels + b"\0" + kind
        record = b"\xc0\x0c" + kind + struct.pack("!IH", 0, len(data)) + data
        with (
            self.lab.socket(pod.node, 4, socket.SOCK_DGRAM) as server,
            self.lab.socket(pod, 4, socket.SOCK_DGRAM) as client,
        ):
            server.bind((resolver, 53))
            server.settimeout(20)
            client.settimeout(20)
            client.sendto(struct.pack("!6H", 7, 0x100, 1, 0, 0, 0) + question, (resolver, 53))
            answer = struct.pack("!6H", 7, 0x8180, 1, 1, 0, 0) + question + record
            server.sendto(answer, server.recvfrom(512)[1])
            assert client.recv(512) == answer
        if resolver == TRUSTED:
            self.learned[pod.name][address].add(name)

    def hosts(self, family):
        found = super().hosts(family)
        return {
            name: dataclasses.replace(found[name], learned=self.learned[name]) for name in found
        }

    def allowed_by_name(self, probe):
        hosts = super().hosts(probe.family)
        ends = hosts[probe.source], hosts[probe.target]
        policies = list(self.policies.values())
        return probe.allowed and not oracle.allows(
            policies, *ends, probe.protocol, probe.port % 1000
        )


@pytest.mark.parametrize("seed", SEEDS[:-1] or SEEDS)
@pytest.mark.parametrize("ipam", ["overlay", pytest.param("vnet", marks=pytest.mark.slow)])
def test_packets_explain_and_the_oracle_agree_on_names(make_lab, ipam, seed):
    lab = make_lab(control="files", ipam=ipam, dual_stack=True)
    world, by_name = NamedWorld(lab, f"names {ipam} {seed}"), 0
    for number in range(NAME_ROUNDS):
        settle(lab)
        for _ in range(LOOKUPS):
            world.look_up()
        world.change_policies()
        settle(lab)
        drawn = (probe for probe in world.probes() if probe.source in world.pods)
        probes = list(dict.fromkeys(probe for _, probe in zip(range(PROBES), drawn, strict=False)))
        context = f"round {number} of {json.dumps(list(world.policies.values()))}"

        for probe in probes:
            node, port = world.pods[probe.source].node, f"{probe.port}/{probe.protocol}"
            answer = explain(lab, node, probe.source_name, probe.address, port)
            assert (answer["verdict"] == "FORWARDED") == probe.allowed, (probe, answer, context)
        passed = packets_that_pass(lab, probes, 1 + number * PROBES)
        assert [probe for probe in probes if (probe in passed) != probe.allowed] == [], context
        by_name += sum(map(world.allowed_by_name, (it for it in probes if it.target == "outside")))
    assert by_name
