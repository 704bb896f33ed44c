"""Scenarios of TCP and UDP sockets. Each draws its own routes and steps, and notes what it sees."""

import dataclasses
import os
import socket
import struct

from compare_cluster import NODES, SERVER_PODS
from compare_flows import (
    CLOSED,
    KINDS,
    SERVICE_KINDS,
    Exchange,
    Flow,
    Route,
    Target,
    calls_another_nodes_port,
    carry,
    draw_route,
    is_routable,
    opened,
    outcome_of,
    ready,
)
from load_tools import Traffic
from service_helpers import DRAINING, READY, STOPPED
from traffic import OK

SO_NO_CHECK, UDP_SEGMENT = 11, 103
BACKENDS = (*SERVER_PODS, *NODES, "control")


def draw_plain_route(run, **options):
    """A pod's call to another node's NodePort is decided on a different node by each dataplane.

    With `Local` that changes every later step, so only `call` takes such a route.
    """
    while calls_another_nodes_port(route := draw_route(run, **options)) and route.policy == "Local":
        pass
    return route


def call(run):
    """One exchange on any route, and then a second on the same socket."""
    route = draw_route(run, local=0.4)
    if route.client in NODES and route.kind in ("NodePort", "hostPort") and run.choose(0, 0, 1):
        route = dataclasses.replace(route, entry="loopback")
    connected = run.choose(True, False)
    flow = Flow(opened(run, route), connected=connected)
    for _ in range(2):
        flow.step("connected" if connected else "unconnected")


def bind(run):
    """A client that chooses its address, its port or its link, or uses a dual-stack socket."""
    route = draw_route(run, local=0)
    target = opened(run, route)
    own = run.address(route.client, route.family)
    ports = {
        "any port": 0,
        "a fixed port": next(run.ports),
        "a privileged port": 600 + run.number,
        "a free NodePort": next(run.node_ports),
    }
    if route.client != route.backend and route.kind != "direct":
        ports["the port that it calls"] = target.frontend(route)[1]
    for name in run.random.sample(sorted(ports), 3):
        address, connected = run.choose("", own), run.choose(True, False)
        mapped = route.family == 4 and not address and run.choose(True, False)
        to_link = route.client not in NODES and run.choose(True, False)
        flow = Flow(target, bind=(address, ports[name]), connected=connected, mapped=mapped)
        if to_link:
            flow.socket.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"eth0")
        seen = flow.exchange()
        if seen.backend and name == "a privileged port":
            seen = dataclasses.replace(seen, detail=flow.source[1] < 1024)
        traits = {"own address": address, "mapped": mapped, "eth0": to_link, "connected": connected}
        run.note(", ".join([f"bound to {name}", *filter(traits.get, traits)]), route, seen)
        flow.close()


def sizes(run):
    """Bulk TCP, and datagrams about the MTU and far above it."""
    route = draw_route(run, local=0)
    flow = Flow(opened(run, route), connected=run.choose(True, False))
    if route.protocol == "udp" and route.family == 4 and run.choose(True, False):
        flow.socket.setsockopt(socket.SOL_SOCKET, SO_NO_CHECK, 1)
    choices = [1, 1372, 1402, 1422, 1423, 1452, 1472, 1473, 3000, 20000, 65000]
    choices += [0] if route.protocol == "udp" else [1 << 20]
    for size in run.random.sample(choices, 4):
        # A datagram may be spent in each direction, and at each hop, on finding the path's MTU.
        for _ in range(5 if route.protocol == "udp" and size > 1300 else 1):
            if (seen := flow.exchange(size)).outcome == OK:
                break
        run.note(f"{size} bytes", route, seen)


def segments(run):
    """One send of several datagrams, as QUIC stacks make."""
    route = draw_route(run, protocols=["udp"], local=0)
    flow = Flow(opened(run, route), connected=False)
    if flow.step("first").outcome != OK:
        return
    count, size = run.random.randint(2, 40), run.choose(100, 1200)
    control = [(socket.IPPROTO_UDP, UDP_SEGMENT, struct.pack("H", size))]
    ways = {"to": (flow.socket, flow.far, flow.peer), "from": (flow.far, flow.socket, flow.source)}
    for name, (sender, receiver, peer) in ways.items():
        data, received = os.urandom(count * size), []
        try:
            sender.sendmsg([data], control, 0, peer)
            while len(received) < count:
                received.append(ready([receiver])[0].recv(1 << 16))
        except OSError as error:
            run.note(f"{count} segments {name} the backend", route, outcome_of(error))
        else:
            run.note(f"{count} segments {name} the backend", route, b"".join(received) == data)


def end_of_stream(stream):
    try:
        return CLOSED if not ready([stream])[0].recv(1) else "DATA"
    except OSError as error:
        return outcome_of(error)


def close(run):
    """Connections that end by a half-close or a reset from either side, and their port's reuse."""
    route = draw_route(run, protocols=["tcp"], local=0)
    target, port = opened(run, route), next(run.ports)
    for _ in range(3):
        how, side = run.choose("half-close", "reset"), run.choose("client", "backend")
        flow = Flow(target, bind=("", port))
        if flow.step("connect from the same port").outcome != OK:
            return
        first, second = (flow.socket, flow.far) if side == "client" else (flow.far, flow.socket)
        if how == "reset":
            first.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            first.close()
            run.note(f"reset by the {side}", route, end_of_stream(second))
        else:
            first.shutdown(socket.SHUT_WR)
            run.note(f"half-close by the {side}", route, end_of_stream(second))
            run.note("data for the closed side", route, carry(second, first, run.choose(1, 99999)))
            second.shutdown(socket.SHUT_WR)
            run.note("the other half", route, end_of_stream(first))
        flow.close()


def refuse(run):
    """A Service with no backend, a backend with no listener, and a port that the Service lacks."""
    route = draw_plain_route(run)
    is_service = route.kind in SERVICE_KINDS
    fault = run.choose("no listener", *["no backend", "another port"] * is_service)
    target = Target(run, route).create()
    if fault == "no backend":
        target.apply([])
    elif fault == "no listener":
        target.listeners.pop(route.backend).close()
    run.cluster.settle()
    if fault == "another port":
        route = dataclasses.replace(route, kind="ClusterIP")
        route = route if is_routable(run, route) else dataclasses.replace(route, kind="NodePort")
        target.port, target.node_port = next(run.ports), next(run.node_ports)
    Flow(target, route).step(fault)


def unallocated(run):
    """An address of the Service range that no Service has."""
    route = draw_route(run, kinds=["ClusterIP"], local=0)
    target = Target(run, route)
    # The API server keeps the bottom of each range for Services that ask for an address.
    target.cluster_ips = ["10.96.0.9", "fd00:96::9"]
    Flow(target).step("no such Service")


def change(run):
    """Backends come, drain and go, and the Service with them, under old flows and new ones."""
    route = draw_route(run, kinds=SERVICE_KINDS, local=0)
    target, backend = opened(run, route), route.backend
    connected = run.choose(True, False)
    old = Flow(target, connected=connected)
    old.step("before")
    holder = backend
    for _ in range(3):
        event = run.choose("replace", "replace", "add", "drain", "stop", "empty", "make anew")
        other = run.choose(*(name for name in BACKENDS if name != backend))
        if event == "add" and holder != backend:
            event = "replace"
        if event == "make anew":
            target.delete()
            run.cluster.settle()
        endpoints = {
            "add": BACKENDS,
            "drain": [(backend, DRAINING), (other, READY)],
            "stop": [(backend, STOPPED), (other, DRAINING)],
            "empty": [],
        }
        target.apply(endpoints.get(event, [other]))
        run.cluster.settle()
        old.step(f"{event} {other}: the old {'connected ' * connected}flow")
        if event == "add":
            # From here on the old flow would move to a backend chosen at random.
            return
        Flow(target).step(f"{event} {other}: a new flow")
        backend, holder = other, None if event in ("drain", "empty") else other


def edit(run):
    """The Service itself changes, or goes, under an open flow."""
    route = draw_route(run, kinds=SERVICE_KINDS, local=0)
    target = opened(run, route)
    old = Flow(target)
    old.step("before")
    event = run.choose("Local", "source ranges", "affinity", "another port", "deleted")
    if event == "source ranges":
        target.spec = {"loadBalancerSourceRanges": ["192.0.2.0/24", "2001:db8::/64"]}
    elif event == "affinity":
        target.spec = {"sessionAffinity": "ClientIP"}
    elif event == "another port":
        target.port, target.node_port = next(run.ports), next(run.node_ports)
    if event == "deleted":
        target.delete()
    else:
        target.apply([route.backend], "Local" if event == "Local" else "Cluster")
    run.cluster.settle()
    old.step(f"{event}: the old connected flow")


def headers(run):
    """Traffic classes and IP options reach the backend as they were sent."""
    route = draw_route(run, protocols=["udp"], local=0)
    flow, traffic_class = Flow(opened(run, route)), run.choose(0x02, 0x03, 0xB8, 0x29)
    has_options = run.choose(True, False)
    listener = flow.target.listeners[route.backend]
    if route.family == 4:
        flow.socket.setsockopt(socket.IPPROTO_IP, socket.IP_TOS, traffic_class)
        flow.socket.setsockopt(socket.IPPROTO_IP, socket.IP_OPTIONS, b"\1\1\1\0" * has_options)
        listener.setsockopt(socket.IPPROTO_IP, socket.IP_RECVTOS, 1)
    else:
        padding = bytes([0, 0, 1, 4, 0, 0, 0, 0])
        flow.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_TCLASS, traffic_class)
        flow.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_DSTOPTS, padding * has_options)
        listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_RECVTCLASS, 1)
    if flow.step(f"class {traffic_class}, options {has_options}").outcome == OK:
        flow.socket.send(b"x")
        _, [(_, _, received)], _, _ = ready([listener])[0].recvmsg(1, 64)
        run.note("the class that arrived", route, received[0])


def replace_host_port(run):
    """A pod with a hostPort is replaced, while a UDP client goes on sending from one socket."""
    route = draw_route(run, kinds=["hostPort"], protocols=["udp"])
    target = opened(run, route)
    connected = run.choose(True, False)
    old = Flow(target, connected=connected)
    old.step("before")
    target.listeners.pop(route.backend).close()
    run.delete_pod(route.backend)
    if run.choose(True, False):
        old.step(f"with no pod: the old {'connected ' * connected}flow")
    target.map_host_port("successor")
    old.step("the old flow")
    Flow(target).step("a new flow")


def choice(run):
    """Which of several backends a client reaches, by traffic policy, affinity and source range."""
    route = draw_plain_route(run, kinds=SERVICE_KINDS, local=0.5)
    affinity = run.choose("None", "ClientIP")
    target = Target(run, route)
    target.spec = {"sessionAffinity": affinity}
    ranges = run.choose([], [], ["10.225.0.0/16", "fd00:225::/64"], ["192.0.2.0/24"])
    target.spec |= {"loadBalancerSourceRanges": ranges} if ranges else {}
    names = run.random.sample(BACKENDS, 3)
    target.apply([(name, run.choose(READY, READY, READY, DRAINING, STOPPED)) for name in names])
    run.cluster.settle()

    # Sixty calls miss one of three backends once in ten billion times.
    reached = set()
    for _ in range(60):
        flow = Flow(target)
        seen = flow.exchange()
        flow.close()
        if seen.outcome != OK:
            break
        reached.add(seen.backend)
    detail = len(reached) if affinity == "ClientIP" else tuple(sorted(reached))
    step = f"among {' '.join(names)}, affinity {affinity}, ranges {ranges}"
    run.note(step, route, Exchange(seen.outcome, detail=detail))


def share_port(run):
    """Pods and their node call one address from the same port. Each must get its own replies."""
    first = draw_route(run, clients=["pod1"], local=0)
    clients = ["pod1", "pod1b", "node1", run.choose("pod2", "node2", "outside")]
    routes = [dataclasses.replace(first, client=client) for client in clients]
    target, port = opened(run, first), next(run.ports)
    flows = [
        Flow(target, route, bind=("", port), connected=run.choose(True, False))
        for route in routes
        if is_routable(run, route)
    ]
    for step in ("first", "again"):
        for flow in run.random.sample(flows, len(flows)):
            flow.step(step)


def share_backend(run):
    """One client port calls a backend by two Services and by its own address."""
    first = draw_route(run, kinds=SERVICE_KINDS, local=0)
    target = Target(run, first).create()
    second = dataclasses.replace(first, kind=run.choose(*SERVICE_KINDS))
    twin = Target(run, second, target.target_port, target.listeners).create()
    run.cluster.settle()
    calls = [(target, first), (twin, second), (target, dataclasses.replace(first, kind="direct"))]
    calls = [(called, route) for called, route in calls if is_routable(run, route)]

    local, one_socket = ("", next(run.ports)), first.protocol == "udp" and run.choose(True, False)
    flows = [Flow(*calls[0], bind=local, connected=not one_socket)]
    for called in calls[1:]:
        options = {"reuse": flows[0].socket, "connected": False} if one_socket else {"bind": local}
        flows.append(Flow(*called, **options))
    for step in ("first", "again"):
        for flow in run.random.sample(flows, len(flows)):
            flow.step(f"{step}, from {'one socket' if one_socket else 'its own socket'}")


def host_listens(run):
    """A node's process listens on a port that a pod's masqueraded flow has, or is about to take."""
    protocol, family, port = run.choose("tcp", "udp"), run.choose(4, 6), next(run.ports)
    outward = Route("pod1", "direct", "node1", "control", "Cluster", protocol, family)
    inward = Route(
        run.choose("outside", "pod1b", "node2"), "direct", "", "node1", "Cluster", protocol, family
    )
    masqueraded = Flow(Target(run, outward).create(), bind=("", port))
    if run.choose(True, False):
        masqueraded.step("before the listener")
    flows = [masqueraded, Flow(Target(run, inward, port).create())]
    for _ in range(2):
        for flow in run.random.sample(flows, 2):
            flow.step("with the listener")


def shadow(run):
    """A node's process listens on the number of a NodePort or hostPort, which takes its calls."""
    route = draw_route(run, kinds=["NodePort", "hostPort"], local=0)
    target = opened(run, route)
    address, port = target.frontend(route)
    target.listeners["the process"] = run.listen(
        route.entry, route.family, route.protocol, address, port
    )
    Flow(target).step("while both have the port")
    if route.kind == "hostPort":
        target.listeners.pop(route.backend).close()
        run.delete_pod(route.backend)
    else:
        target.delete()
        run.cluster.settle()
    Flow(target).step("once only the process has it")


def sustain(run):
    """Two thousand new flows in a second."""
    route = draw_route(run, kinds=KINDS, local=0)
    if route.backend in NODES:
        route = dataclasses.replace(route, backend="control")
    target = opened(run, route)
    target.listeners.pop(route.backend).close()
    closer = run.choose("client", "server") if route.protocol == "tcp" else "client"
    options = {"closer": closer, "port": target.target_port}
    server = Traffic(run.lab, run.hosts[route.backend], f"serve-{route.protocol}", **options)
    run.callback(server.stop)
    server.report()

    options["address"], options["port"] = target.frontend(route)
    options |= {
        "sources": run.address(route.client, route.family),
        "source_port": 20000,
        "source_ports": 2000,
    }
    options |= {"rate": 2000, "flows": 2000, "window": 64}
    counts = Traffic(run.lab, run.hosts[route.client], route.protocol, **options).report()
    is_whole = (
        counts["answered"] == counts["firstSyn" if route.protocol == "tcp" else "sent"] == 2000
    )
    seen = Exchange(OK) if is_whole else Exchange("LOSS", detail=counts)
    run.note(f"sustained from its own address, {closer} closes", route, seen)
