"""Azure's load balancer, in the fabric.

With floating IP, a packet reaches a node still addressed to the frontend, and the reply must leave
by that node. Without, it is sent to the node's address and node port. The client's address is
kept, and a flow stays with its node when the pool changes. The fabric tracks connections only
while a balancer exists.
"""

import socket

from . import fabric, plan
from .agents import exchange
from .cluster import Cluster

PROBE_TIMEOUT = 5

# A flow's mark is its node's number. That plus this offset is the routing table to the node.
TABLE_OFFSET = 1000
RULE_PRIORITY = 100


class LoadBalancer:
    def __init__(self, cluster: Cluster, service: str, floating: bool = True) -> None:
        self.cluster = cluster
        self.service = service
        self.floating = floating
        self.spec = cluster.get("Service", service)["spec"]
        self.members = cluster.nodes
        self.number = self._claim_number()
        self.table = f"inet balancer{self.number}"
        self.frontends = {
            plan.family_of(address): address
            for address in plan.frontend_addresses(self.number)
            if f"IPv{plan.family_of(address)}" in self.spec["ipFamilies"]
        }
        self.closed = False
        cluster.defer(self.close)
        self._add_routes()
        self.use(*self.members)
        ingress = [{"ip": address} for address in self.frontends.values()]
        cluster.patch("Service", service, {"status": {"loadBalancer": {"ingress": ingress}}})

    def _claim_number(self) -> int:
        """Unique to each balancer, so that an earlier one's conntrack entries never match."""
        counter = self.cluster.directory / fabric.HOST / "balancers"
        number = int(counter.read_text()) + 1 if counter.exists() else 4
        counter.write_text(str(number))
        return number

    def address(self, family: int = 4) -> str:
        return self.frontends[family]

    def _add_routes(self) -> None:
        """Marks choose the node. The main table only lets every node send as the frontend."""
        for family, frontend in self.frontends.items():
            lines, hops = [], ""
            for node in self.members:
                mark, port = plan.node_number(node), fabric.port_name(node)
                table, hop = TABLE_OFFSET + mark, f"via {fabric.NEXT_HOP[family]} dev {port} onlink"
                hops += f" nexthop {hop}"
                route = f"{frontend} {hop} table {table} proto static"
                lines.append(f"route add {route} {self.cluster.fabric.route_limit()}")
                lines.append(f"rule add {self._mark_rule(frontend, node)}")
            if family == 4:
                lines.append(f"route add {frontend}{hops}")
            else:
                lines.append(
                    f"rule add priority {fabric.ALLOW_PRIORITY} from {frontend} table main"
                )
            self.cluster.configure(fabric.HOST, lines, family)

    @staticmethod
    def _mark_rule(frontend: str, node: str) -> str:
        mark = plan.node_number(node)
        return f"priority {RULE_PRIORITY} to {frontend} fwmark {mark} table {TABLE_OFFSET + mark}"

    def use(self, *pool: str) -> None:
        """Sends new flows to these nodes."""
        steer, translate, follow = [], [], []
        marks = ", ".join(f"{i} : {plan.node_number(node)}" for i, node in enumerate(pool))
        for family, frontend in self.frontends.items():
            ip = "ip" if family == 4 else "ip6"
            for port in self.spec["ports"] if pool else []:
                protocol = port.get("protocol", "TCP").lower()
                match = f"{ip} daddr {frontend} {protocol} dport {port['port']}"
                choice = f"numgen inc mod {len(pool)} map {{ {marks} }}"
                steer.append(f"{match} ct mark 0 ct mark set {choice}")
                translate += [
                    f"{match} ct mark {plan.node_number(node)} dnat {ip} to"
                    f" {plan.with_port(self.cluster.address(node, family), port['nodePort'])}"
                    for node in ([] if self.floating else pool)
                ]
            follow.append(f"{ip} daddr {frontend} meta mark set ct mark")
            steer += [follow[-1], f"{ip} daddr {frontend} ct mark 0 drop"]
            for node in self.members:
                match = f'iifname "{fabric.port_name(node)}" ct mark != {plan.node_number(node)}'
                steer.append(f"{ip} saddr {frontend} {match} drop")
        self._load(
            steer=["type filter hook prerouting priority mangle", *steer],
            translate=["type nat hook prerouting priority dstnat", *translate],
            errors=["type route hook output priority mangle", *follow],
        )

    def _load(self, **chains: list[str]) -> None:
        lines = [f"add table {self.table}", f"flush table {self.table}", f"table {self.table} {{"]
        for name, rules in chains.items():
            lines += [f"chain {name} {{", *rules, "}"]
        self.cluster.run(fabric.HOST, "nft", "-f", "-", input="\n".join([*lines, "}", ""]))

    def probe(self, shared: bool = False) -> list[str]:
        """Probes as Azure's cloud provider sets up, and pools the nodes that pass."""
        self.spec = self.cluster.get("Service", self.service)["spec"]
        http_port = self.spec.get("healthCheckNodePort") or (10256 if shared else None)
        tcp = [port for port in self.spec["ports"] if port.get("protocol", "TCP") == "TCP"]
        ports = [http_port] if http_port else [port["nodePort"] for port in tcp]
        healthy = [
            node
            for node in self.members
            if all(
                self._passes(node, family, port, bool(http_port))
                for family in self.frontends
                for port in ports
            )
        ]
        self.use(*healthy)
        return healthy

    def _passes(self, node: str, family: int, port: int, http: bool) -> bool:
        with self.cluster.socket(fabric.HOST, family) as stream:
            stream.settimeout(PROBE_TIMEOUT)
            link = fabric.port_name(node).encode()
            stream.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, link)
            stream.bind((plan.WIRESERVER if family == 4 else plan.GATEWAY_LINK_LOCAL, 0))
            try:
                stream.connect((self.cluster.address(node, family), port))
                return not http or exchange(stream, "GET", "/healthz")[0].status == 200
            except OSError:
                return False

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self.cluster.run(fabric.HOST, "nft", f"delete table {self.table}")
        for family, frontend in self.frontends.items():
            lines = [f"rule del {self._mark_rule(frontend, node)}" for node in self.members]
            lines.append(f"route flush table all exact {frontend}")
            if family == 6:
                lines.append(f"rule del priority {fabric.ALLOW_PRIORITY} from {frontend}")
            self.cluster.configure(fabric.HOST, lines, family)
