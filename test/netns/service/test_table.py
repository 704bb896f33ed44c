"""One table of client, Service kind, backend, protocol and family, for Weft and for kube-proxy.

Every client but `outside` is on node1, and the load balancer and the external address lead there.
An answer is the host that the backend took for its client, or the way in which the call failed.
"""

import collections
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from service_helpers import TARGET, service, slices
from traffic import DENIED, REFUSED, TIMEOUT, Stream, serve
from weftlab import plan

Row = collections.namedtuple("Row", "client kind policy backend protocol family")

CLIENTS = ["pod", "host", "host-pod", "outside"]
KINDS = ["ClusterIP", "NodePort", "NodePort@node2", "LoadBalancer", "ExternalIP"]
POLICIES = ["Cluster", "Local"]
# Where each backend runs. `pod` is the client of that name, and so calls itself.
BACKENDS = {
    "local-pod": "node1",
    "remote-pod": "node2",
    "pod": "node1",
    "host-pod": "node1",
    "remote-host-pod": "node2",
    "off-cluster": None,
    "none": None,
}
HOST_PORT_KINDS = {"hostPort": 7000, "hostPort+hostIP": 7100}
HOST_PORT_BACKENDS = ["local-pod", "remote-pod", "pod"]
BALANCER, EXTERNAL = plan.frontend_addresses(1), plan.frontend_addresses(2)

ROWS = [
    Row(*row)
    for kinds, policies, backends in (
        (KINDS, POLICIES, BACKENDS),
        (HOST_PORT_KINDS, ["Cluster"], HOST_PORT_BACKENDS),
    )
    for row in itertools.product(CLIENTS, kinds, policies, backends, ("tcp", "udp"), (4, 6))
    if row[:2] != ("outside", "ClusterIP")
]

SETUPS = {
    "kube-proxy": {"control": "api", "dataplane": "nftables"},
    "weft": {"control": "api"},
    "weft-vnet": {"control": "files", "ipam": "vnet"},
    "weft-xdp": {"control": "files", "settings": {"xdp": "native"}},
    "weft-beside-kube-proxy": {"control": "api", "kube_proxy": "iptables"},
}
ON_HOST = ("host", "host-pod")


def kube_proxy_answer(row):
    place = BACKENDS[row.backend]
    entry = "node2" if row.kind == "NodePort@node2" else "node1"
    if row.kind in HOST_PORT_KINDS:
        return "outside" if row.client == "outside" else "node1"

    # A pod that calls another node is masqueraded on the way, and arrives as an outsider.
    external = row.client == "outside" or entry == "node2"
    client = "node1" if row.client in ON_HOST or (row.client == "pod" and external) else row.client
    if row.backend == "none":
        return REFUSED
    if row.policy == "Local" and (external or row.kind == "ClusterIP") and place != entry:
        return TIMEOUT
    if row.backend.endswith("host-pod") and place == entry:
        return client
    if row.policy == "Cluster" and row.kind != "ClusterIP":
        return entry
    if client == "pod" and row.backend not in ("local-pod", "remote-pod"):
        return "node1"
    return client


def weft_answer(row, vnet):
    """docs/reference/kube-proxy.md lists each departure from kube-proxy, with its reason."""
    if row.client != "pod":
        return kube_proxy_answer(row)
    if row.kind == "NodePort@node2":
        row = row._replace(kind="NodePort")
    answer = kube_proxy_answer(row)
    masqueraded = row.backend == "pod" or (row.backend == "off-cluster" and not vnet)
    return "pod" if answer == "node1" and not masqueraded else answer


def expected(row, setup):
    if setup == "kube-proxy":
        return kube_proxy_answer(row)
    return weft_answer(row, vnet=setup == "weft-vnet")


def port_of(row):
    if row.kind in HOST_PORT_KINDS:
        return HOST_PORT_KINDS[row.kind] + HOST_PORT_BACKENDS.index(row.backend)
    number = 10 * list(BACKENDS).index(row.backend) + POLICIES.index(row.policy)
    return number + (31000 if row.kind.startswith("NodePort") else 2000)


def service_name(backend, policy):
    return f"table/{backend}-{policy.lower()}"


def add_hosts(lab):
    hosts = {"host": "node1", "outside": "outside", "off-cluster": "control"}
    for name in ("host-pod", "remote-host-pod"):
        hosts[name] = lab.add_pod(f"table/{name}", BACKENDS[name], host_network=True)
    for index, name in enumerate(HOST_PORT_BACKENDS):
        node, ports = BACKENDS[name], []
        # An applied Pod may name each container port only once.
        for offset, address in enumerate([None, *lab.addresses(node)]):
            number = HOST_PORT_KINDS["hostPort+hostIP" if address else "hostPort"] + index
            port = {"containerPort": TARGET + offset, "hostPort": number}
            port |= {"hostIP": address} if address else {}
            ports += [{**port, "protocol": protocol} for protocol in ("TCP", "UDP")]
        hosts[name] = lab.add_pod(f"table/{name}", node, ports=ports)
    for name in BACKENDS.keys() - {"none"}:
        serve(lab, hosts[name], TARGET, TARGET + 1, TARGET + 2, name=name)
    return hosts


def add_services(lab, hosts):
    lab.fabric.deliver("node1", *BALANCER, *EXTERNAL)
    items = []
    for backend, policy in itertools.product(BACKENDS, POLICIES):
        name, row = service_name(backend, policy), Row("", "", policy, backend, "", 4)
        numbers = {"port": port_of(row), "nodePort": port_of(row._replace(kind="NodePort"))}
        ports = [
            {"name": protocol.lower(), "protocol": protocol, "targetPort": TARGET, **numbers}
            for protocol in ("TCP", "UDP")
        ]
        policies = {"externalTrafficPolicy": policy, "internalTrafficPolicy": policy}
        if policy == "Local":
            policies["healthCheckNodePort"] = numbers["nodePort"] + 500
        item = service(name, ports, type="LoadBalancer", externalIPs=list(EXTERNAL), **policies)
        item["status"] = {"loadBalancer": {"ingress": [{"ip": address} for address in BALANCER]}}
        items += [item, *slices(lab, name, [hosts[backend]] if backend in hosts else [], ports)]
    lab.apply(items)


def targets(lab, hosts):
    cluster_ips = {
        (backend, policy): lab.get("Service", service_name(backend, policy))["spec"]["clusterIPs"]
        for backend, policy in itertools.product(BACKENDS, POLICIES)
    }
    nodes = {node: lab.addresses(node) for node in lab.nodes}
    for row in ROWS:
        addresses = {
            "ClusterIP": cluster_ips[row.backend, row.policy],
            "NodePort": nodes["node1"],
            "NodePort@node2": nodes["node2"],
            "LoadBalancer": BALANCER,
            "ExternalIP": EXTERNAL,
        }.get(row.kind) or nodes[BACKENDS[row.backend]]
        yield row, (hosts[row.client], addresses[row.family == 6], port_of(row), row.protocol)


def owners_of_addresses(lab, hosts):
    """A node is known by the address of any of its links."""
    owners = {
        address: name for name in ("pod", "outside") for address in lab.addresses(hosts[name])
    }
    for node in lab.nodes:
        for link in lab.ip(node, "address"):
            owners |= {entry["local"]: node for entry in link["addr_info"]}
    return owners


def converse(lab, call, timeout):
    """Later exchanges take the paths for known connections, XDP among them."""
    with Stream(lab, *call) as stream:
        return stream.exchange(timeout) and stream.exchange(timeout) and stream.exchange(timeout)


def answer_of(row, reply, owners):
    if reply:
        assert reply.backend == row.backend, row
        return owners.get(reply.source, reply.source)
    return reply.outcome


def is_right(row, answer, setup):
    # netfilter fails the send() of a local UDP socket whose packet it drops or rejects.
    if "kube-proxy" in setup and answer == DENIED:
        return row.client in ON_HOST and expected(row, setup) in (REFUSED, TIMEOUT)
    return answer == expected(row, setup)


def wrong_rows(lab, setup):
    """Rows that must answer are tried until they do; those that must stay silent come last."""
    hosts = add_hosts(lab)
    add_services(lab, hosts)
    owners, calls = owners_of_addresses(lab, hosts), dict(targets(lab, hosts))

    def call(rows, timeout):
        with ThreadPoolExecutor(128) as pool:
            replies = list(pool.map(lambda row: converse(lab, calls[row], timeout), rows))
        answers = {row: answer_of(row, r, owners) for row, r in zip(rows, replies, strict=True)}
        return {row: answer for row, answer in answers.items() if not is_right(row, answer, setup)}

    silent = [row for row in ROWS if expected(row, setup) == TIMEOUT]
    wrong = dict.fromkeys(row for row in ROWS if expected(row, setup) != TIMEOUT)
    deadline = time.monotonic() + 30
    while (wrong := call(list(wrong), 2.5)) and time.monotonic() < deadline:
        time.sleep(0.2)
    return wrong | call(silent, 1)


@pytest.mark.parametrize("setup", SETUPS)
def test_every_client_reaches_every_backend(make_lab, setup):
    lab = make_lab(dual_stack=True, **{"ipam": "overlay", **SETUPS[setup]})
    for node in lab.nodes:
        lab.sysctl(node, {"ipv4/icmp_ratemask": 0, "ipv6/icmp/ratemask": 0})

    with lab.scope():
        wrong = wrong_rows(lab, setup)

    report = collections.defaultdict(list)
    for row, answer in wrong.items():
        report[" ".join(row[:4]), answer, expected(row, setup)].append(
            f"{row.protocol}{row.family}"
        )
    lines = [f"{k[0]} ({' '.join(how)}): {k[1]}, not {k[2]}" for k, how in report.items()]
    assert not wrong, "\n".join([f"{len(wrong)} of {len(ROWS)} rows are wrong:", *lines])
    if setup == "weft-xdp":
        assert all(lab.metrics(node).value("weft_xdp_packets_total") for node in lab.nodes)
