"""Services as the host sees them: its own sockets, and the addresses that it holds."""

import contextlib
import socket
import sys

import pytest

from service_helpers import (
    PORT,
    TARGET,
    client_and_servers,
    expose,
    new_name,
    node_port,
    slices,
    wait_for_backends,
)
from traffic import Stream, probe, reaches, serve, transfer

pytestmark = pytest.mark.lab(control="files", dual_stack=True)

MANY_SOCKETS = """
import socket, sys
for _ in range(20000):
    with socket.socket(type=socket.SOCK_DGRAM) as passing:
        passing.connect((sys.argv[1], 80))
"""


@pytest.fixture(scope="module")
def pods(lab):
    with client_and_servers(lab) as made:
        yield made


@pytest.fixture
def name():
    return new_name()


def test_idle_host_sockets_are_not_forgotten_among_many_others(lab, pods, name):
    """Half of them are IPv6 sockets with an IPv4 peer, as Java's are."""
    expose(lab, name, [pods["b1"]])
    address = lab.cluster_ip(name)
    with contextlib.ExitStack() as stack:
        idle = []
        for _ in range(2):
            for family, peer in [(4, address), (6, f"::ffff:{address}")] * 75:
                idle.append(stack.enter_context(lab.socket("node1", family, socket.SOCK_DGRAM)))
                idle[-1].connect((peer, PORT))
            lab.run("node1", sys.executable, "-c", MANY_SOCKETS, address)

        lab.apply(slices(lab, name, [pods["b2"]]))
        wait_for_backends(lab, name, [pods["b2"]])
        for each in idle:
            each.settimeout(10)
            each.send(b"x")
            assert each.recv(1000).startswith(b"shop/b2 ")


def test_an_unconnected_host_socket_hears_from_the_cluster_ip(lab, pods, name, family):
    expose(lab, name, [pods["a1"]])
    frontend = lab.cluster_ip(name, family), PORT
    with lab.socket("node1", family, socket.SOCK_DGRAM) as client:
        client.settimeout(10)
        for backend in (pods["a1"], pods["b1"]):
            lab.apply(slices(lab, name, [backend]))
            wait_for_backends(lab, name, [backend])
            client.sendto(b"x", frontend)
            data, peer = client.recvfrom(1000)
            assert (data.split()[0].decode(), peer[:2]) == (str(backend), frontend)


def test_one_host_socket_tells_two_services_of_one_backend_apart(lab, pods, name):
    frontends = []
    for each in (f"{name}-a", f"{name}-b"):
        expose(lab, each, [pods["b1"]])
        frontends.append((lab.cluster_ip(each), PORT))
    with lab.socket("node1", 4, socket.SOCK_DGRAM) as client:
        client.settimeout(10)
        for index, frontend in enumerate(frontends):
            client.sendto(b"%d" % index, frontend)
        replies = [client.recvfrom(1000) for _ in frontends]
    assert {int(data[-1:]): peer for data, peer in replies} == dict(enumerate(frontends))


@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM], ids=["tcp", "udp"])
def test_a_dual_stack_host_socket_reaches_an_ipv4_service(lab, pods, name, kind):
    expose(lab, name, [pods["b1"]])
    frontend = f"::ffff:{lab.cluster_ip(name)}", PORT
    with lab.socket("node1", 6, kind) as client:
        client.settimeout(10)
        client.connect(frontend)
        client.send(b"x")
        assert client.recv(1000).startswith(b"shop/b1 ")
        assert client.getpeername()[:2] == frontend


def test_a_host_socket_outside_the_cgroup_still_reaches_services(lab, pods, name, family, protocol):
    """As an NFS client does, it keeps a privileged port and comes back to a new server."""
    kind = socket.SOCK_STREAM if protocol == "tcp" else socket.SOCK_DGRAM
    expose(lab, name, [])
    serve(lab, "outside", TARGET)
    for port, backend in enumerate((pods["a1"], pods["b1"], "outside"), 700):
        lab.apply(slices(lab, name, [backend]))
        wait_for_backends(lab, name, [backend])
        with lab.netns("node1"):
            client = socket.socket(socket.AF_INET if family == 4 else socket.AF_INET6, kind)
        with client:
            client.settimeout(10)
            client.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            client.bind(("", port + family * 10))
            client.connect((lab.cluster_ip(name, family), PORT))
            client.send(b"x")
            server, _, source_port = client.recv(1000).decode().split()[:3]
            assert (server, int(source_port)) == (str(backend), client.getsockname()[1])


def test_emptying_the_cgroup_setting_removes_the_socket_hooks(lab, pods, name):
    expose(lab, name, [pods["b1"]])
    lab.restart_agent("node1", {"services.cgroupDir": ""})
    stream = Stream(lab, "node1", lab.cluster_ip(name), PORT)
    assert stream.exchange(10).backend == "shop/b1"
    assert f"{lab.cluster_ip(name)}:{PORT}" in lab.run("node1", "ss", "-Htn").stdout


def test_without_the_socket_hooks_the_host_reaches_its_own_ports(lab, pods, name):
    ports = [{"containerPort": TARGET, "hostPort": 7000}]
    ported = lab.add_pod("shop/ported", "node1", ports=ports)
    serve(lab, ported, TARGET)
    serve(lab, "node1", TARGET)
    expose(lab, name, [pods["b2"]], type="NodePort")
    lab.restart_agent("node1", {"services.cgroupDir": ""})
    for address in ("127.0.0.1", "::1"):
        transfer(lab, "node1", address, 7000, 1 << 20)
    for backend in (pods["b1"], "node1"):
        lab.apply(slices(lab, name, [backend]))
        wait_for_backends(lab, name, [backend])
        for family in lab.families:
            transfer(lab, "node1", lab.address("node1", family), node_port(lab, name), 1 << 20)


def test_a_host_without_a_default_route_reaches_cluster_ips(lab, pods, name, family):
    expose(lab, name, [pods["b1"]])
    (route,) = lab.ip("node1", f"-{family} route show default")
    if lab.options.ipam == "vnet":
        to_backend = f"{pods['b1'].address(family)} via {route['gateway']} dev eth0"
        lab.configure("node1", [f"route add {to_backend}"])
        lab.defer(lambda: lab.configure("node1", [f"route del {to_backend}"]))
    lab.configure("node1", ["route del default"], family)
    lab.defer(
        lambda: lab.configure("node1", [f"route add default via {route['gateway']} dev eth0"])
    )
    assert probe(lab, "node1", lab.cluster_ip(name, family), PORT, timeout=10).backend == "shop/b1"


def test_a_cluster_ip_that_the_host_holds_is_delivered_there(lab, pods, name, family, protocol):
    expose(lab, name, [pods["b1"]])
    address = lab.cluster_ip(name, family)
    clients = pods["client"], "node1"

    with lab.scope():
        lab.configure("node1", [f"address add {address} dev lo"])
        lab.defer(lambda: lab.configure("node1", [f"address flush dev lo to {address}"]))
        serve(lab, "node1", PORT, address=address, name="cache")
        for client in clients:
            reaches(lab, client, address, PORT, protocol, backend="cache")
        assert probe(lab, pods["b2"], address, PORT, protocol, timeout=10).backend == "shop/b1"

    for client in clients:
        reaches(lab, client, address, PORT, protocol, backend=pods["b1"])


def test_the_addresses_that_ipvs_binds_are_still_translated(lab, pods, name):
    """Like NodeLocal DNSCache's link, it is down. The cache shows that the agent has looked."""
    for link in ("kube-ipvs0", "nodelocaldns"):
        expose(lab, f"{name}-{link}", [pods["b1"]])
        address = lab.cluster_ip(f"{name}-{link}")
        lab.configure("node1", [f"link add {link} type veth", f"address add {address} dev {link}"])
        lab.defer(lambda link=link: lab.configure("node1", [f"link del {link}"]))
    serve(lab, "node1", PORT, name="host")
    for client in (pods["client"], "node1"):
        reaches(lab, client, address, PORT, backend="host")
        reply = probe(lab, client, lab.cluster_ip(f"{name}-kube-ipvs0"), PORT, timeout=10)
        assert reply.backend == "shop/b1"
