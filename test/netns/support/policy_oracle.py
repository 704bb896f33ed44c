"""NetworkPolicy and ClusterNetworkPolicy evaluated from the API's text, independently of Weft.

Objects are the API's own dictionaries. A Host is a pod, a node, or neither.
"""

import dataclasses
import ipaddress

import cilium_oracle


@dataclasses.dataclass
class Host:
    address: str
    pod: dict | None = None
    namespace: dict | None = None
    node: dict | None = None
    learned: dict | None = None  # of a source: the DNS names that it has for each address
    names: tuple = ()  # of a destination: those of the source


def selects(selector, item):
    labels = item["metadata"].get("labels", {})
    tests = {
        "In": lambda key, values: labels.get(key) in values,
        "NotIn": lambda key, values: labels.get(key) not in values,
        "Exists": lambda key, _: key in labels,
        "DoesNotExist": lambda key, _: key not in labels,
    }
    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        tests[term["operator"]](term["key"], term.get("values"))
        for term in selector.get("matchExpressions", [])
    )


def within(host, cidrs):
    return any(ipaddress.ip_address(host.address) in ipaddress.ip_network(c) for c in cidrs)


def names_port(host, name, protocol, port):
    return host.pod and any(
        (p.get("name"), p.get("protocol", "TCP"), p["containerPort"]) == (name, protocol, port)
        for container in host.pod["spec"]["containers"]
        for p in container.get("ports", [])
    )


def peer_matches(peer, host, home):
    if block := peer.get("ipBlock"):
        return within(host, [block["cidr"]]) and not within(host, block.get("except", []))
    if not host.pod or not selects(peer.get("podSelector", {}), host.pod):
        return False
    if "namespaceSelector" in peer:
        return selects(peer["namespaceSelector"], host.namespace)
    return host.pod["metadata"]["namespace"] == home


def port_matches(entry, destination, protocol, port):
    if entry.get("protocol", "TCP") != protocol:
        return False
    if isinstance(entry.get("port"), str):
        return names_port(destination, entry["port"], protocol, port)
    return "port" not in entry or entry["port"] <= port <= entry.get("endPort", entry["port"])


def network_policies(policies, direction, subject, other, traffic):
    """Whether NetworkPolicies allow the flow, or None if none isolates the pod."""
    verdict, home = None, subject.pod["metadata"]["namespace"]
    for policy in policies:
        spec = policy["spec"]
        if policy["metadata"].get("namespace") != home:
            continue
        types = spec.get("policyTypes") or ["Ingress"] + ["Egress"] * bool(spec.get("egress"))
        if direction.title() not in types or not selects(spec["podSelector"], subject.pod):
            continue
        verdict = False
        for rule in spec.get(direction, []):
            peers, ports = rule.get("from") or rule.get("to"), rule.get("ports")
            if (not peers or any(peer_matches(peer, other, home) for peer in peers)) and (
                not ports or any(port_matches(entry, *traffic) for entry in ports)
            ):
                return True
    return verdict


def has_domain_name(host, pattern):
    wanted = pattern.lower().removesuffix(".")
    if wanted.startswith("*."):
        return any(name.endswith(wanted[1:]) for name in host.names)
    return wanted in host.names


def cluster_peer_matches(peer, host):
    if "domainNames" in peer:
        return any(has_domain_name(host, pattern) for pattern in peer["domainNames"])
    if "networks" in peer:
        return within(host, peer["networks"])
    if "nodes" in peer:
        return host.node and selects(peer["nodes"], host.node)
    pods = peer.get("pods") or {"namespaceSelector": peer["namespaces"], "podSelector": {}}
    return peer_matches(pods, host, None)


def protocol_matches(entry, destination, protocol, port):
    if "destinationNamedPort" in entry:
        return names_port(destination, entry["destinationNamedPort"], protocol, port)
    if protocol.lower() not in entry:
        return False
    wanted = entry[protocol.lower()]["destinationPort"]
    if "number" in wanted:
        return wanted["number"] == port
    return wanted["range"]["start"] <= port <= wanted["range"]["end"]


def tier(name, policies, direction, subject, other, traffic):
    """True for Accept, False for Deny, and None for Pass or no match."""
    specs = [policy["spec"] for policy in policies if policy["spec"].get("tier") == name]
    for spec in sorted(specs, key=lambda spec: spec["priority"]):
        for rule in spec.get(direction, []) * bool(cluster_peer_matches(spec["subject"], subject)):
            peers, protocols = rule.get("from") or rule["to"], rule.get("protocols")
            if any(cluster_peer_matches(peer, other) for peer in peers) and (
                not protocols or any(protocol_matches(entry, *traffic) for entry in protocols)
            ):
                return {"Accept": True, "Deny": False, "Pass": None}[rule["action"]]
    return None


def admits(policies, direction, subject, other, traffic):
    cilium = cilium_oracle.judge(policies, direction, subject, other, traffic)
    standard = [policy for policy in policies if not policy["kind"].startswith("Cilium")]
    question = standard, direction, subject, other, traffic
    namespaced = network_policies(*question)
    if "allow" in cilium or "isolate" in cilium:
        namespaced = bool(namespaced) or "allow" in cilium
    # The API leaves open whether isolation applies to a pod that calls itself by a Service.
    if namespaced is False and subject.pod is other.pod:
        namespaced = True
    if "deny" in cilium:
        namespaced = False
    verdicts = tier("Admin", *question), namespaced, tier("Baseline", *question), True
    return next(verdict for verdict in verdicts if verdict is not None)


def allows(policies, source, destination, protocol, port):
    names = tuple((source.learned or {}).get(destination.address, ()))
    destination = dataclasses.replace(destination, names=names)
    traffic = destination, protocol, port
    if source.pod and not admits(policies, "egress", source, destination, traffic):
        return False
    if not destination.pod:
        return True
    if source.node and source.node["metadata"]["name"] == destination.pod["spec"]["nodeName"]:
        return "deny" not in cilium_oracle.judge(policies, "ingress", destination, source, traffic)
    return admits(policies, "ingress", destination, source, traffic)
