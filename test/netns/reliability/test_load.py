"""The connection tracker under load: nothing is lost, however many flows come.

See docs/internals/load.md.

Clients are on node1 or call its NodePorts, and backends are on node2, so both tables are used.
"""

import itertools
import time

import pytest

from load_tools import (
    CLIENTS,
    DATAPLANE,
    FAMILIES,
    FULL_LENGTH,
    MODES,
    PORT,
    SECONDS,
    SILENT_CLIENTS,
    SLOWDOWN,
    Losses,
    Traffic,
    add_outside_clients,
    assert_offered,
    expose,
    finish,
    lab_options,
    start_clients,
    start_server,
    total,
    warm_up,
)
from traffic import Stream, serve
from weftlab import wait_for

UDP_RATE = 15000 // SLOWDOWN
SYN_RATE = 20000 // SLOWDOWN
TCP_RATE = 5000 // SLOWDOWN
REAL_RATE = 200

# One server port leaves a sender, or source NAT, 64,000 tuples. This many overflow any table.
SPREAD = 16
SOCKETS_PER_PROCESS = 15000

answers = pytest.mark.parametrize("unanswered", [0, 1], ids=["answered", "unanswered"])


@pytest.fixture(params=MODES)
def cluster(request, make_lab):
    lab = make_lab(**lab_options(request.param))
    add_outside_clients(lab)
    with lab.scope():
        yield lab


@pytest.fixture(params=FAMILIES)
def families(request):
    """With `dual`, each family carries half of the load."""
    return {"ipv4": [4], "ipv6": [6], "dual": [4, 6]}[request.param]


def from_outside(lab, families, port, sources=CLIENTS):
    return [
        ("outside", {"address": lab.address("node1", f), "port": port, "sources": sources[f]})
        for f in families
    ]


def assert_no_datagram_is_lost(lab, routes, servers, unanswered):
    losses = Losses(lab)
    clients = finish(start_clients(lab, "udp", routes, UDP_RATE, unanswered=unanswered))
    # Nothing tells the sender of an unanswered datagram that its last one has left the queues.
    time.sleep(unanswered)
    served = total(server.stop() for server in servers)
    hosts = [*(host for host, _ in routes), *(server.host for server in servers)]
    assert not losses.explain(hosts, clients=clients, servers=served)
    assert served["arrived"] == clients["sent"]
    assert unanswered or clients["answered"] == clients["sent"]
    assert_offered(clients, UDP_RATE)


@answers
@pytest.mark.parametrize("senders", [1, 20], ids=["one_pod", "twenty_pods"])
def test_udp_flows_from_pods(cluster, families, senders, unanswered):
    """A third each go to a pod, to a ClusterIP and, masqueraded, to `outside`."""
    lab = cluster
    direct, backend = (lab.add_pod(f"load/{name}", "node2") for name in ("direct", "backend"))
    servers = [
        start_server(lab, host, "udp", ports=SPREAD, unanswered=unanswered)
        for host in (direct, backend, "outside")
    ]
    expose(lab, "load/web", backend, "udp", ports=SPREAD)
    targets = [(f, lab.address(host, f)) for host in (direct, "outside") for f in families]
    targets += [(f, lab.cluster_ip("load/web", f)) for f in families]
    pods = [lab.add_pod(f"load/client{number}", "node1") for number in range(senders)]
    warm_up(lab, pods, [direct, backend, "outside"])

    pairs = zip(itertools.cycle(pods), itertools.cycle(targets))
    routes = [
        (pod, {"sources": pod.address(f), "address": address, "port": PORT, "ports": SPREAD})
        for pod, (f, address) in itertools.islice(pairs, max(senders, len(targets)))
    ]
    assert_no_datagram_is_lost(lab, routes, servers, unanswered)


@answers
@pytest.mark.parametrize("backends", [1, SPREAD], ids=["one_backend", "many_backends"])
def test_udp_flows_from_outside(cluster, families, backends, unanswered):
    """With one backend the node runs out of source ports, and with many its table fills."""
    lab = cluster
    pod = lab.add_pod("load/backend", "node2")
    server = start_server(lab, pod, "udp", ports=backends, unanswered=unanswered)
    port = expose(lab, "load/web", pod, "udp", backends)
    assert_no_datagram_is_lost(lab, from_outside(lab, families, port), [server], unanswered)


@pytest.mark.parametrize(
    ("backends", "silent"),
    [(1, False), (SPREAD, False), (SPREAD, True)],
    ids=["one_backend", "many_backends", "silent_backends"],
)
def test_syn_flood_spares_real_clients(cluster, families, backends, silent):
    lab = cluster
    flooded, other = (lab.add_pod(f"load/{name}", "node2") for name in ("flooded", "other"))
    for pod in (flooded, other):
        start_server(lab, pod, "tcp", ports=backends)
    if silent:
        chain = "chain in { type filter hook input priority 0; meta l4proto tcp drop; }"
        lab.run(flooded, "nft", f"table inet silent {{ {chain}; }}")
    flooded_port = expose(lab, "load/flooded", flooded, "tcp", backends)
    ports = {"other": expose(lab, "load/other", other, "tcp")}
    ports |= {} if silent else {"same": flooded_port}

    losses = Losses(lab)
    routes = from_outside(lab, families, flooded_port, SILENT_CLIENTS)
    flood = start_clients(lab, "syn", routes, SYN_RATE)
    running = {
        name: start_clients(lab, "tcp", from_outside(lab, families, port), REAL_RATE, flows=10**6)
        for name, port in ports.items()
    }
    syns = finish(flood)
    real = {name: total(client.stop() for client in clients) for name, clients in running.items()}
    losses.explain([flooded, other, "outside"], flood=syns, **real)
    for clients in real.values():
        # The short form's 400 clients are too few to tell one in a thousand from none.
        slow = clients["sent"] // 1000 if FULL_LENGTH else 2
        assert clients["firstSyn"] >= clients["sent"] - slow
        assert clients["answered"] >= 0.999 * clients["sent"]
        assert clients["sent"] >= REAL_RATE * SECONDS // 4
    assert_offered(syns, SYN_RATE)


@pytest.mark.parametrize("closer", ["server", "client"], ids=lambda end: f"{end}_closes")
def test_short_tcp_connections(cluster, families, closer):
    lab = cluster
    pod = lab.add_pod("load/backend", "node2")
    server = start_server(lab, pod, "tcp", closer=closer)
    routes = from_outside(lab, families, expose(lab, "load/web", pod, "tcp"))

    losses = Losses(lab)
    clients = finish(start_clients(lab, "tcp", routes, TCP_RATE, closer=closer))
    served = server.stop()
    assert not losses.explain([pod, "outside"], clients=clients, server=served)
    assert clients["sent"] == served["arrived"] == clients["answered"]
    # A small table cannot remember every tuple that the server holds in TIME_WAIT.
    if FULL_LENGTH or closer == "client":
        assert clients["firstSyn"] == clients["sent"]
    assert_offered(clients, TCP_RATE)


def table(lab, node, what):
    return int(lab.metrics(node).value(f"weft_table_{what}", table="connections"))


def hold_connections(lab, families, client, server, count):
    """Opens connections until there are `count`, or no more can be had."""
    processes = max(-(-count // SOCKETS_PER_PROCESS), len(families))
    routes = []
    for port, family in zip(range(PORT + 1, PORT + 1 + processes), itertools.cycle(families)):
        start_server(lab, server, "tcp", port, closer="none")
        ends = {"sources": client.address(family), "address": server.address(family)}
        routes.append((client, {**ends, "port": port}))
    options = {"flows": count // processes + 1, "seconds": 120, "closer": "none"}
    options |= {"source_port": 10000, "source_ports": SOCKETS_PER_PROCESS + 1}
    return finish(start_clients(lab, "tcp", routes, 10000, **options))


def test_a_pod_that_holds_all_it_can_leaves_room(cluster, families):
    lab = cluster
    holder, client = (lab.add_pod(f"load/{name}", "node1") for name in ("holder", "client"))
    held, web = (lab.add_pod(f"load/{name}", "node2") for name in ("held", "web"))
    for pod in (holder, held, client, web):
        start_server(lab, pod, "tcp", closer="none")
    port = expose(lab, "load/web", web, "tcp")
    warm_up(lab, [holder, client], [held, web])
    serve(lab, held, 80)
    older = [Stream(lab, holder, held.address(family), 80) for family in families]
    assert all(stream.exchange(20) for stream in older)

    losses = Losses(lab)
    capacity = table(lab, "node1", "capacity") if DATAPLANE == "weft" else 1 << 15
    holding = hold_connections(lab, families, holder, held, capacity // 2)

    routes = from_outside(lab, families, port)
    calls = [
        (client, web),
        (web, client),
        *((pod.node, pod) for pod in (holder, held, client, web)),
    ]
    for (host, pod), family in itertools.product(calls, families):
        ends = {"sources": lab.address(host, family), "address": pod.address(family)}
        routes.append((host, {**ends, "port": PORT}))
    others = finish(start_clients(lab, "tcp", routes, 200, flows=10, closer="none"))
    losses.explain([holder, held, client, web], holder=holding, others=others)
    assert holding["answered"] >= capacity // 8
    assert others["firstSyn"] == others["answered"] == 10 * len(routes)
    assert all(stream.exchange(20) for stream in older)

    # The processes outlive their pods' links, so no FIN or reset ends these connections.
    for pod in (holder, held):
        lab.delete_pod(pod)
    for node in lab.nodes if DATAPLANE == "weft" else []:
        wait_for(lambda n=node: table(lab, n, "entries") < capacity // 16, "the entries to go", 60)


@pytest.mark.parametrize("rfc1337", [0, 1], ids=["default", "rfc1337"])
def test_time_wait_at_a_server_costs_no_second_syn(cluster, families, rfc1337):
    """The server still holds each tuple when the next pod calls from the same port.

    The pods come straight after each other, and again once closed connections have expired.
    """
    lab = cluster
    lab.sysctl("outside", {"ipv4/tcp_rfc1337": rfc1337})
    start_server(lab, "outside", "tcp", closer="server")
    pods = [lab.add_pod(f"load/client{number}", "node1") for number in range(6)]
    warm_up(lab, pods, ["outside"])
    options = {"port": PORT, "flows": 50, "rate": 1000, "closer": "server"}

    losses, reports = Losses(lab), []
    for turn in range(max(SECONDS // 8, 2)):
        time.sleep(7 if turn else 0)
        for pod, family in itertools.product(pods[turn % 2 :: 2], families):
            ends = {"sources": pod.address(family), "address": lab.address("outside", family)}
            reports.append(Traffic(lab, pod, "tcp", **ends, **options).report())
    clients = total(reports)
    del clients["rate"]
    assert not losses.explain([*pods, "outside"], clients=clients)
    assert clients["sent"] == clients["firstSyn"] == clients["answered"] == 50 * len(reports)
