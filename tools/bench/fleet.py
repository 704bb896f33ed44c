"""Made-up cluster objects in bulk."""

import ipaddress
from collections.abc import Iterable, Iterator
from itertools import islice

from weftlab import Lab, manifests
from weftlab.hosts import write_json
from weftlab.manifests import Object

OBJECTS_PER_FILE = 2000
PODS_PER_NODE = 30
PODS_PER_SERVICE = 15
APPS_PER_NAMESPACE = 50
POD_RANGE = "10.0.0.0/11"


def _address(first: str, offset: int) -> str:
    return str(ipaddress.ip_address(first) + offset)


def cluster_ip(number: int) -> str:
    return _address("10.96.64.0", number)


def service(name: str, number: int, port: int) -> Object:
    address = cluster_ip(number)
    return manifests.service(name, None, [(80, port)], clusterIP=address, clusterIPs=[address])


def endpoints(name: str, addresses: Iterable[str | Object], port: int) -> Object:
    return manifests.endpoint_slice(name, name, list(addresses), [(80, port)])


def idle_services(namespace: str, count: int) -> Iterator[Object]:
    """Services of two endpoints each, which nothing calls."""
    for number in range(count):
        name = f"{namespace}/idle{number}"
        yield service(name, number, 8080)
        yield endpoints(name, (_address("10.230.0.1", 2 * number + i) for i in (0, 1)), 8080)


def policy(name: str, app: str, peer: str, port: int) -> Object:
    """Lets an app and a peer call each other on one port."""
    peers, ports = [{"podSelector": {"matchLabels": {"app": peer}}}], [{"port": port}]
    return manifests.network_policy(
        name,
        podSelector={"matchLabels": {"app": app}},
        policyTypes=["Ingress", "Egress"],
        ingress=[{"from": peers, "ports": ports}],
        egress=[{"to": peers, "ports": ports}],
    )


def namespace_of(app: int) -> str:
    return f"team{app // APPS_PER_NAMESPACE}"


def pod(number: int, nodes: int, app: int | None = None) -> Object:
    """A pod of `large_cluster`, with its usual app label or another."""
    own, node = number // PODS_PER_SERVICE, number % nodes
    address = _address("10.0.0.2", node * 256 + number // nodes)
    labels = {
        "app": f"app{own if app is None else app}",
        "pod-template-hash": f"{own * 2654435761 % 16**10:010x}",
        "tier": ("web", "api", "data")[own % 3],
        "version": f"v{own % 7}",
    }
    item = manifests.new(
        "Pod",
        f"{namespace_of(own)}/app{own}-{number}",
        labels,
        spec={
            "nodeName": f"worker{node}",
            "containers": [{"name": "main", "ports": [{"name": "http", "containerPort": 8080}]}],
        },
        status={"phase": "Running", "podIP": address, "podIPs": [{"ip": address}]},
    )
    item["metadata"]["uid"] = f"00000000-0000-4000-8000-{number:012x}"
    return item


def large_cluster(nodes: int) -> Iterator[Object]:
    """For each node 30 pods, two Services of 15 endpoints and one policy."""
    for node in range(nodes):
        block = f"{_address('10.0.0.0', node * 256)}/24"
        address = {"type": "InternalIP", "address": _address("10.228.0.4", node)}
        spec, status = {"podCIDR": block, "podCIDRs": [block]}, {"addresses": [address]}
        yield manifests.new("Node", f"worker{node}", spec=spec, status=status)
    for app in range(nodes * PODS_PER_NODE // PODS_PER_SERVICE):
        name = f"{namespace_of(app)}/app{app}"
        if app % APPS_PER_NAMESPACE == 0:
            yield manifests.new("Namespace", namespace_of(app))
        first = app * PODS_PER_SERVICE
        pods = [pod(number, nodes) for number in range(first, first + PODS_PER_SERVICE)]
        yield from pods
        yield service(name, app, 8080)
        yield endpoints(name, (item["status"]["podIP"] for item in pods), 8080)
        if app % 2 == 0:
            yield policy(name, f"app{app}", f"app{app + 1}", 8080)


def write_file(lab: Lab, name: str, items: list[Object]) -> None:
    content = {"apiVersion": "v1", "kind": "List", "items": items}
    write_json(lab.manifest_folder / f"{name}.json", content, scratch=lab.directory)


def write_files(
    lab: Lab, stem: str, items: Iterable[Object], per_file: int = OBJECTS_PER_FILE
) -> None:
    """Puts objects in the manifest folder, many to a file."""
    remaining = iter(items)
    for number, batch in enumerate(iter(lambda: list(islice(remaining, per_file)), [])):
        write_file(lab, f"{stem}{number}", batch)
