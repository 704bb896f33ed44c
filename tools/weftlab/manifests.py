"""Kubernetes objects as dictionaries: builders, a reader and a merge."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from . import plan
from .errors import LabError

Object = dict[str, Any]
Manifests = str | Object | Iterable[Object]
Port = int | tuple[int, int | str] | tuple[int, int | str, str] | Object

SERVICE_NAME_LABEL = "kubernetes.io/service-name"
API_VERSIONS = {
    **dict.fromkeys(("ConfigMap", "Namespace", "Node", "Pod", "Service", "ServiceAccount"), "v1"),
    **dict.fromkeys(("DaemonSet", "Deployment"), "apps/v1"),
    **dict.fromkeys(("ClusterRole", "ClusterRoleBinding"), "rbac.authorization.k8s.io/v1"),
    **dict.fromkeys(
        ("CiliumCIDRGroup", "CiliumClusterwideNetworkPolicy", "CiliumNetworkPolicy"), "cilium.io/v2"
    ),
    "CiliumEgressGatewayPolicy": "cilium.io/v2",
    "EndpointSlice": "discovery.k8s.io/v1",
    "Lease": "coordination.k8s.io/v1",
    "NetworkPolicy": "networking.k8s.io/v1",
}


def new(kind: str, name: str, labels: Mapping[str, str] | None = None, **fields: Any) -> Object:
    """An object named NAME or NAMESPACE/NAME."""
    namespace, _, short = name.rpartition("/")
    metadata: Object = {"name": short}
    if namespace:
        metadata["namespace"] = namespace
    if labels:
        metadata["labels"] = dict(labels)
    return {"apiVersion": API_VERSIONS[kind], "kind": kind, "metadata": metadata, **fields}


def name_of(item: Object) -> str:
    metadata = item["metadata"]
    return "/".join(filter(None, (metadata.get("namespace"), metadata["name"])))


def _service_port(port: Port) -> Object:
    if isinstance(port, dict):
        return port
    words: list[Any] = [port, port] if isinstance(port, int) else list(port)
    number, target, protocol = [*words, "TCP"][:3]
    name = f"{protocol.lower()}-{number}"
    return {"name": name, "port": number, "targetPort": target, "protocol": protocol}


def service(
    name: str, selector: Mapping[str, str] | None = None, ports: Sequence[Port] = (80,), **spec: Any
) -> Object:
    """A port is a number, (port, targetPort[, protocol]) or the API's own form."""
    if selector:
        spec["selector"] = dict(selector)
    return new("Service", name, spec={"ports": [_service_port(port) for port in ports], **spec})


def endpoint_slice(
    name: str, service: str, addresses: Sequence[str | Object], ports: Sequence[Port] = (80,)
) -> Object:
    """Takes the Service's own list of ports, and addresses or whole endpoints."""
    endpoints: list[Object] = [
        {"addresses": [entry], "conditions": {"ready": True}} if isinstance(entry, str) else entry
        for entry in addresses
    ]
    family = plan.family_of(endpoints[0]["addresses"][0]) if endpoints else 4
    return new(
        "EndpointSlice",
        name,
        {SERVICE_NAME_LABEL: service.rpartition("/")[2]},
        addressType=f"IPv{family}",
        endpoints=endpoints,
        ports=[
            {
                "name": port.get("name", ""),
                "port": port.get("targetPort", port["port"]),
                "protocol": port.get("protocol", "TCP"),
            }
            for port in map(_service_port, ports)
        ],
    )


def network_policy(name: str, **spec: Any) -> Object:
    return new("NetworkPolicy", name, spec={"podSelector": {}, **spec})


def _parse(text: str) -> list[Any]:
    import yaml  # Only here, so that a lab driven by dictionaries runs without it.

    try:
        return [document for document in yaml.safe_load_all(text) if document is not None]
    except (yaml.YAMLError, RecursionError) as error:
        raise LabError(f"not valid YAML or JSON: {error}") from None


def read(manifests: Manifests) -> list[Object]:
    """Flattens text, an object or several into a checked list of objects."""
    if isinstance(manifests, str):
        manifests = _parse(manifests)
    items = []
    for number, item in enumerate([manifests] if isinstance(manifests, dict) else manifests, 1):
        if not isinstance(item, dict) or not all(
            isinstance(item.get(key), str) for key in ("apiVersion", "kind")
        ):
            raise LabError(f"document {number} is not an object with an apiVersion and a kind")
        if item["kind"].endswith("List") and "items" in item:
            items += read(item["items"] or [])
        elif isinstance(item.get("metadata"), dict) and item["metadata"].get("name"):
            items.append(item)
        else:
            raise LabError(f"document {number}, a {item['kind']}, has no metadata.name")
    return items


def merge(base: Any, patch: Any) -> Any:
    """A JSON merge patch (RFC 7386)."""
    if not isinstance(patch, dict):
        return patch
    result = dict(base) if isinstance(base, dict) else {}
    for key, value in patch.items():
        if value is None:
            result.pop(key, None)
        else:
            result[key] = merge(result.get(key), value)
    return result
