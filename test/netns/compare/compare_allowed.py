"""The allowed differences from kube-proxy. docs/reference/kube-proxy.md has a row for each.

A rule is given one step and what kube-proxy did in it. It yields what Weft may do instead.
"""

import re
from dataclasses import replace

from compare_cluster import CLIENT_PODS, NODES, SERVER_PODS
from compare_flows import Exchange, calls_another_nodes_port, node_of
from traffic import OK, TIMEOUT

PORTLESS = ("gre", "esp", "experimental")


def another_nodes_port(step, route, seen):
    if not calls_another_nodes_port(route):
        return
    if seen.source == route.entry:
        yield replace(seen, source=node_of(route.client))
    if seen.outcome == TIMEOUT and route.policy == "Local":
        yield Exchange(OK, route.backend, node_of(route.client), True)


def pod_address(step, route, seen):
    stays_inside = seen.backend not in (route.client, "control", "outside")
    if route.client in CLIENT_PODS and seen.source in NODES and stays_inside:
        yield replace(seen, source=route.client)


def node_address_to_remote_pod(step, route, seen):
    is_remote = route.backend in SERVER_PODS and node_of(route.backend) != route.client
    if route.client not in NODES or route.kind != "direct" or not is_remote or seen.outcome == OK:
        return
    if "sustained" in step:
        yield Exchange(OK)
    elif "own address" in step:
        yield Exchange(OK, route.backend, route.client, True, "privileged" in step or None)


def host_port_on_ipv6_loopback(step, route, seen):
    if (route.kind, route.entry, route.family) == ("hostPort", "loopback", 6) and not seen.backend:
        yield Exchange(OK, route.backend, route.client, True)


def host_datagram_refused(step, route, seen):
    if route.client in NODES and route.protocol not in PORTLESS and seen.outcome == "EPERM":
        yield from (replace(seen, outcome=outcome) for outcome in ("ECONNREFUSED", TIMEOUT))


def last_backend_gone(step, route, seen):
    if route.protocol == "udp" and re.search("empty .*: the old", step) and seen.outcome == OK:
        yield Exchange("ECONNREFUSED" if "connected" in step else TIMEOUT)
    if "with no pod: the old connected" in step and seen.outcome == TIMEOUT:
        yield Exchange("ECONNREFUSED")


def service_changed(step, route, seen):
    is_outside = route.client == "outside" or (route.kind == "NodePort" and route.client in NODES)
    events = ["deleted", "another port"]
    events += ["source ranges"] * (route.kind == "LoadBalancer")
    events += ["Local"] * (route.kind == "ClusterIP" or is_outside)
    if route.protocol == "udp" and any(f"{event}: the old" in step for event in events):
        yield from (Exchange(outcome) for outcome in ("ECONNREFUSED", TIMEOUT))


def unallocated_address(step, route, seen):
    if "no such Service" in step and seen.outcome in (TIMEOUT, "EPERM"):
        yield Exchange("ECONNREFUSED")


def host_comes_first(step, route, seen):
    if route.protocol not in PORTLESS:
        return
    if route.client in NODES and seen.outcome == "EPERM":
        yield Exchange(OK, "outside", route.client)
    if route.client in CLIENT_PODS and f"after {node_of(route.client)}" in step:
        yield Exchange(TIMEOUT)


RULES = {
    "Another node's NodePort": another_nodes_port,
    "A pod's address": pod_address,
    "A node's own address": node_address_to_remote_pod,
    "A hostPort at ::1": host_port_on_ipv6_loopback,
    "The host's datagram is refused": host_datagram_refused,
    "The last UDP backend goes": last_backend_gone,
    "A Service excludes a UDP flow": service_changed,
    "An unallocated ClusterIP": unallocated_address,
    "A protocol without ports": host_comes_first,
}


def explain(note, weft):
    """The names of the rules that lead from kube-proxy's result to Weft's, or None."""
    reachable = [(note.seen, [])]
    for name, rule in RULES.items() if isinstance(note.seen, Exchange) else []:
        for seen, used in list(reachable):
            reachable += [(new, [*used, name]) for new in rule(note.step, note.route, seen)]
    return next((used for seen, used in reachable if seen == weft), None)
