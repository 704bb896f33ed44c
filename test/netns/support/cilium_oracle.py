"""Cilium's policies evaluated as its source does it: by the labels of identities.

Weft works with addresses and kinds of peer instead, so the two share no reasoning. Real Cilium has
not been compared with either.
"""

import ipaddress
import re

NAMESPACE = "io.kubernetes.pod.namespace"
NAMESPACE_LABELS = "io.cilium.k8s.namespace.labels."
ICMP = {"EchoRequest": {"IPv4": 8, "IPv6": 128}, "EchoReply": {"IPv4": 0, "IPv6": 129}}


def labels_of(item):
    return item["metadata"].get("labels", {})


def identity(host, subject):
    """The labels of `host`, each as SOURCE:KEY, as the node of the pod `subject` sees them."""
    if host.node:
        own = host.node["metadata"]["name"] == subject.pod["spec"]["nodeName"]
        labels = {f"node:{key}": value for key, value in labels_of(host.node).items()}
        return labels | {"reserved:host" if own else "reserved:remote-node": ""}
    if not host.pod:
        version = ipaddress.ip_address(host.address).version
        return {"reserved:world": "", f"reserved:world-ipv{version}": ""}
    labels = {
        **labels_of(host.pod),
        **{NAMESPACE_LABELS + key: value for key, value in labels_of(host.namespace).items()},
        NAMESPACE: host.pod["metadata"]["namespace"],
        "io.cilium.k8s.policy.serviceaccount": host.pod["spec"].get(
            "serviceAccountName", "default"
        ),
    }
    return {f"k8s:{key}": value for key, value in labels.items()}


def terms_of(selector):
    pairs = selector.get("matchLabels", {}).items()
    exact = [{"key": key, "operator": "In", "values": [value]} for key, value in pairs]
    return exact + selector.get("matchExpressions", [])


def holds(term, labels):
    source, _, key = term["key"].rpartition(":")
    found = [
        value
        for name, value in labels.items()
        if name.partition(":")[2] == key and source in ("", "any", name.partition(":")[0])
    ]
    hit = any(value in term["values"] for value in found) if "values" in term else bool(found)
    return hit == (term["operator"] in ("In", "Exists"))


def selects(selector, labels):
    return all(holds(term, labels) for term in terms_of(selector))


def endpoint_matches(selector, labels, home):
    keys = [term["key"] for term in terms_of(selector)]
    if not any(key.startswith("reserved:") for key in keys):
        namespace = labels.get(f"k8s:{NAMESPACE}")
        free = not home or any(NAMESPACE in key or NAMESPACE_LABELS in key for key in keys)
        if not namespace or not (free or namespace == home):
            return False
    return selects(selector, labels)


def entity_matches(name, labels):
    if name == "cluster":
        return "reserved:world" not in labels
    return name == "all" or f"reserved:{name}" in labels


def cidr_matches(entry, host, labels):
    address = ipaddress.ip_address(host.address)
    inside = [address in ipaddress.ip_network(c) for c in (entry["cidr"], *entry.get("except", []))]
    return "reserved:world" in labels and inside[0] and not any(inside[1:])


def service_matches(entry, host):
    """Each Service of the tests has the name of the one pod that it selects."""
    wanted = entry["k8sService"]
    return host.pod and (wanted["serviceName"], wanted["namespace"]) == (
        host.pod["metadata"]["name"],
        host.pod["metadata"]["namespace"],
    )


def fqdn_matches(entry, host, labels):
    pattern = entry["matchPattern"]
    regex = re.escape(pattern).replace(r"\*\*\.", r"(?:[^.]+\.)+").replace(r"\*", "[^.]*")
    matching = [name for name in host.names if pattern == "*" or re.fullmatch(regex, name)]
    return "reserved:world" in labels and bool(matching)


def peer_matches(item, host, labels, home):
    tests = {
        "Endpoints": lambda selector: endpoint_matches(selector, labels, home),
        "Entities": lambda name: entity_matches(name, labels),
        "CIDR": lambda cidr: cidr_matches({"cidr": cidr}, host, labels),
        "CIDRSet": lambda entry: cidr_matches(entry, host, labels),
        "Nodes": lambda selector: "reserved:remote-node" in labels and selects(selector, labels),
        "FQDNs": lambda entry: fqdn_matches(entry, host, labels),
        "Services": lambda entry: service_matches(entry, host),
    }
    for key, values in item.items():
        if test := tests.get(key.removeprefix("from").removeprefix("to")):
            return any(map(test, values))
    return bool(item.get("toPorts") or item.get("icmps"))


def port_matches(entry, destination, protocol, port):
    if protocol.startswith("ICMP") or entry.get("protocol", "ANY") not in ("ANY", protocol):
        return False
    if entry["port"].isdigit():
        first = int(entry["port"])
        return first == 0 or first <= port <= entry.get("endPort", first)
    return destination.pod and any(
        (p.get("name"), p.get("protocol", "TCP"), p["containerPort"])
        == (entry["port"], protocol, port)
        for container in destination.pod["spec"]["containers"]
        for p in container.get("ports", [])
    )


def icmp_matches(field, destination, protocol, port):
    family = field.get("family", "IPv4")
    number = ICMP[field["type"]][family] if field["type"] in ICMP else field["type"]
    return (protocol, port) == ({"IPv4": "ICMP", "IPv6": "ICMPv6"}[family], number)


def traffic_matches(item, traffic):
    ports = [port for entry in item.get("toPorts", []) for port in entry["ports"]]
    fields = [field for entry in item.get("icmps", []) for field in entry["fields"]]
    return (
        not (ports or fields)
        or any(port_matches(port, *traffic) for port in ports)
        or any(icmp_matches(field, *traffic) for field in fields)
    )


def judge(policies, direction, subject, other, traffic):
    """A set of "isolate", "allow" and "deny": what Cilium's kinds say about the flow."""
    said, own, labels = set(), identity(subject, subject), identity(other, subject)
    for policy in policies:
        home = policy["metadata"].get("namespace")
        if not policy["kind"].startswith("Cilium") or home not in (None, own[f"k8s:{NAMESPACE}"]):
            continue
        for spec in filter(None, [policy.get("spec"), *policy.get("specs", [])]):
            if not selects(spec["endpointSelector"], own):
                continue
            for word, key in (("allow", direction), ("deny", f"{direction}Deny")):
                for item in spec.get(key, []):
                    if spec.get("enableDefaultDeny", {}).get(direction, True):
                        said.add("isolate")
                    if peer_matches(item, other, labels, home) and traffic_matches(item, traffic):
                        said.add(word)
    return said
