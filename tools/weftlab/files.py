"""The control plane of `--control files`: a folder of manifests, one object to a file.

It does the part of Kubernetes that Weft depends on: it gives objects UIDs, Services their
addresses and node ports, and Services with a selector their EndpointSlices.
"""

import copy
import ipaddress
import itertools
import json
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from . import manifests, plan
from .errors import LabError, NotFound
from .hosts import Hosts, write_json
from .manifests import Object
from .options import Options

MANAGED_BY = {"endpointslice.kubernetes.io/managed-by": "weft-lab"}
FIRST_NODE_PORT = 30100


def _is_namespaced(kind: str) -> bool:
    cluster_wide = ("CiliumEgressGatewayPolicy", "Namespace", "Node", "ServiceCIDR")
    return kind not in cluster_wide and not kind.startswith("Cluster")


def _full_name(kind: str, name: str) -> str:
    return f"default/{name}" if _is_namespaced(kind) and "/" not in name else name


class Files:
    def __init__(self, hosts: Hosts, options: Options) -> None:
        self.hosts = hosts
        self.options = options
        self.folder = hosts.directory / "manifests"

    def _path(self, kind: str, name: str) -> Path:
        words = ["lab", kind, *_full_name(kind, name).split("/")]
        return self.folder / ("_".join(quote(word, safe="") for word in words) + ".json")

    def _find(self, kind: str, name: str) -> Object | None:
        try:
            item: Object = json.loads(self._path(kind, name).read_text())
        except FileNotFoundError:
            return None
        return item

    def _write(self, item: Object) -> None:
        name = manifests.name_of(item)
        if item != self._find(item["kind"], name):
            write_json(self._path(item["kind"], name), item, scratch=self.hosts.directory)

    def _all(self, kind: str) -> list[Object]:
        paths = sorted(self.folder.glob(f"lab_{kind}_*.json"))
        return [json.loads(path.read_text()) for path in paths]

    def get(self, kind: str, name: str) -> Object:
        if item := self._find(kind, name):
            return item
        raise NotFound(f"no {kind} {name}")

    def exists(self, item: Object) -> bool:
        return self._path(item["kind"], manifests.name_of(item)).exists()

    def apply(self, items: list[Object]) -> None:
        with self.hosts.locked("files"):
            allocator = Allocator(self.options, self._all("Service") + items)
            for item in copy.deepcopy(items):
                self._store(item, allocator)
            self._update_slices()

    def _store(self, item: Object, allocator: "Allocator") -> None:
        kind, metadata = item["kind"], item["metadata"]
        if _is_namespaced(kind):
            namespace = metadata.setdefault("namespace", "default")
            if not self._find("Namespace", namespace):
                self._store(manifests.new("Namespace", namespace), allocator)
        old = self._find(kind, manifests.name_of(item)) or {}
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        for key, value in (("uid", str(uuid.uuid4())), ("creationTimestamp", now)):
            metadata.setdefault(key, old.get("metadata", {}).get(key, value))
        if "status" in old:
            item.setdefault("status", old["status"])
        if kind == "Namespace":
            metadata.setdefault("labels", {})["kubernetes.io/metadata.name"] = metadata["name"]
        if kind == "Service":
            allocator.complete(item.setdefault("spec", {}), old.get("spec", {}))
        self._write(item)

    def patch(self, kind: str, name: str, patch: Object) -> None:
        with self.hosts.locked("files"):
            self._write(manifests.merge(self.get(kind, name), patch))
            self._update_slices()

    def delete(self, items: list[Object]) -> None:
        with self.hosts.locked("files"):
            for item in items:
                self._path(item["kind"], manifests.name_of(item)).unlink(missing_ok=True)
            self._update_slices()

    def terminate_pod(self, name: str) -> None:
        self.patch("Pod", name, {"metadata": {"deletionTimestamp": "2100-01-01T00:00:00Z"}})

    def _update_slices(self) -> None:
        services = [item for item in self._all("Service") if item["spec"].get("selector")]
        pods = self._all("Pod") if services else []
        zones = {
            node["metadata"]["name"]: _labels(node).get("topology.kubernetes.io/zone")
            for node in self._all("Node")
        }
        wanted = [item for service in services for item in _slices(service, pods, zones)]
        for item in wanted:
            self._write(item)
        names = {manifests.name_of(item) for item in wanted}
        for item in self._all("EndpointSlice"):
            name = manifests.name_of(item)
            if MANAGED_BY.items() <= _labels(item).items() and name not in names:
                self._path("EndpointSlice", name).unlink()


class Allocator:
    """Fills in what the API server would in a Service's spec, keeping what it had before."""

    def __init__(self, options: Options, existing: list[Object]) -> None:
        self.dual_stack = options.dual_stack
        self.taken: set[Any] = set()
        for spec in (item.get("spec", {}) for item in existing if item["kind"] == "Service"):
            self.taken |= {spec.get("clusterIP"), spec.get("healthCheckNodePort")}
            self.taken |= {*spec.get("clusterIPs", [])}
            self.taken |= {port.get("nodePort") for port in spec.get("ports", [])}
        self.pools: dict[str, Iterator[Any]] = {"port": iter(range(FIRST_NODE_PORT, 32768))}
        for family, cidr in zip(("IPv4", "IPv6"), plan.SERVICE_RANGES, strict=True):
            self.pools[family] = map(str, itertools.islice(ipaddress.ip_network(cidr), 257, None))

    def _next(self, pool: str) -> Any:
        for value in self.pools[pool]:
            if value not in self.taken:
                return value
        raise LabError(f"the Services' {pool} range is full")

    def complete(self, spec: Object, old: Object) -> None:
        if spec.get("type") == "ExternalName":
            return
        self._addresses(spec, old)
        balanced = spec.get("type") == "LoadBalancer"
        if spec.get("type") == "NodePort" or (
            balanced and spec.get("allocateLoadBalancerNodePorts", True)
        ):
            had = {_port_key(port): port.get("nodePort") for port in old.get("ports", [])}
            for port in spec.get("ports", []):
                port["nodePort"] = (
                    port.get("nodePort") or had.get(_port_key(port)) or self._next("port")
                )
        if balanced and spec.get("externalTrafficPolicy") == "Local":
            key = "healthCheckNodePort"
            spec[key] = spec.get(key) or old.get(key) or self._next("port")

    def _addresses(self, spec: Object, old: Object) -> None:
        given = spec.get("clusterIPs") or ([spec["clusterIP"]] if spec.get("clusterIP") else [])
        families = spec.get("ipFamilies") or [f"IPv{plan.family_of(a)}" for a in given] or ["IPv4"]
        if self.dual_stack and spec.get("ipFamilyPolicy", "SingleStack") != "SingleStack":
            families = list(dict.fromkeys([*families, "IPv4", "IPv6"]))
        if given != ["None"]:
            known = {f"IPv{plan.family_of(a)}": a for a in old.get("clusterIPs", []) + given}
            given = [known.get(family) or self._next(family) for family in families]
        spec.update(clusterIP=given[0], clusterIPs=given, ipFamilies=families)


def _port_key(port: Object) -> tuple[Any, str]:
    return port.get("port"), port.get("protocol", "TCP")


def _labels(item: Object) -> Object:
    return item["metadata"].get("labels") or {}


def _target_ports(service: Object, pod: Object) -> Iterator[Object]:
    named = {
        (port.get("name"), port.get("protocol", "TCP")): port["containerPort"]
        for container in pod["spec"].get("containers", [])
        for port in container.get("ports", [])
    }
    for port in service["spec"].get("ports", []):
        target, protocol = port.get("targetPort", port["port"]), port.get("protocol", "TCP")
        if number := named.get((target, protocol)) if isinstance(target, str) else target:
            yield {"name": port.get("name", ""), "port": number, "protocol": protocol}


def _endpoint(service: Object, pod: Object, address: str, zone: str | None) -> Object:
    metadata = pod["metadata"]
    conditions = {entry["type"]: entry["status"] for entry in pod["status"].get("conditions", [])}
    serving, terminating = conditions.get("Ready") == "True", "deletionTimestamp" in metadata
    ready = service["spec"].get("publishNotReadyAddresses") or (serving and not terminating)
    return {
        "addresses": [address],
        "conditions": {"ready": ready, "serving": serving, "terminating": terminating},
        "nodeName": pod["spec"].get("nodeName"),
        "targetRef": {"kind": "Pod", **{key: metadata[key] for key in ("namespace", "name")}},
        **({"zone": zone} if zone else {}),
    }


def _slices(service: Object, pods: list[Object], zones: dict[str, Any]) -> Iterator[Object]:
    """One slice for each address family and set of target ports, as in Kubernetes."""
    spec, metadata = service["spec"], service["metadata"]
    groups: dict[tuple[str, str], list[Object]] = {}
    for pod in pods:
        if pod["metadata"]["namespace"] != metadata["namespace"]:
            continue
        if not spec["selector"].items() <= _labels(pod).items():
            continue
        ports = json.dumps(list(_target_ports(service, pod)))
        for entry in pod.get("status", {}).get("podIPs", []):
            family = f"IPv{plan.family_of(entry['ip'])}"
            if family in spec.get("ipFamilies", []):
                endpoint = _endpoint(service, pod, entry["ip"], zones.get(pod["spec"]["nodeName"]))
                groups.setdefault((family, ports), []).append(endpoint)
    for (family, ports), endpoints in groups.items():
        suffix = uuid.uuid5(uuid.NAMESPACE_OID, family + ports).hex[:6]
        yield manifests.new(
            "EndpointSlice",
            f"{manifests.name_of(service)}-{suffix}",
            {**_labels(service), manifests.SERVICE_NAME_LABEL: metadata["name"], **MANAGED_BY},
            addressType=family,
            endpoints=endpoints,
            ports=json.loads(ports),
        )
