"""The host's connected UDP sockets, which follow their frontend from backend to backend."""

import itertools
import socket

import pytest

from service_helpers import (
    PORT,
    TARGET,
    balance,
    client_and_servers,
    expose,
    new_name,
    node_port,
    slices,
    wait_for_backends,
)
from traffic import REFUSED, TIMEOUT, serve
from weftlab import plan, programs, wait_for

pytestmark = pytest.mark.lab(control="files", dual_stack=True)

LOOPBACK = {4: "127.0.0.1", 6: "::1"}

_numbers = itertools.count(1)


@pytest.fixture(scope="module")
def hosts(lab):
    with client_and_servers(lab) as made:
        for host in ("node1", "node2", "outside"):
            serve(lab, host, TARGET)
            made[host] = host
        yield made


@pytest.fixture
def name():
    return new_name()


@pytest.fixture
def external():
    """External IPs that the last test's Service cannot still hold."""
    number = next(_numbers)
    return {4: f"192.0.2.{number}", 6: f"2001:db8::{number}"}


class Client:
    """A socket on node1 that connects once, and checks that it only ever sees its frontend."""

    def __init__(self, lab, address, port, mapped=False):
        family = 6 if mapped else plan.family_of(address)
        self.frontend = f"::ffff:{address}" if mapped else address, port
        self.socket = lab.socket("node1", family, socket.SOCK_DGRAM)
        lab.defer(self.socket.close)
        self.socket.settimeout(10)
        self.socket.connect(self.frontend)

    def ask(self, request=b"x", by_name=False):
        """Returns the backend that answered, or why none did."""
        try:
            if by_name:
                self.socket.sendto(request, self.frontend)
            else:
                self.socket.send(request)
            data, peer = self.socket.recvfrom(1 << 16)
        except ConnectionRefusedError:
            return REFUSED
        except TimeoutError:
            return TIMEOUT
        greeting, _, echo = data.partition(b"\n")
        assert echo == request
        assert peer[:2] == self.socket.getpeername()[:2] == self.frontend
        return greeting.split()[0].decode()


def clients_of(lab, frontends):
    """IPv4 frontends also get an IPv6 socket, such as Java makes."""
    return [
        Client(lab, address, port, mapped)
        for address, port in frontends
        for mapped in ([False, True] if plan.family_of(address) == 4 else [False])
    ]


def move(lab, name, backends):
    lab.apply(slices(lab, name, backends))
    wait_for_backends(lab, name, backends)


@pytest.mark.parametrize("first", ["a1", "b1", "node1", "node2", None])
def test_sockets_follow_every_frontend_to_every_kind_of_backend(lab, hosts, name, external, first):
    expose(lab, name, [hosts["b2"]], type="LoadBalancer", externalIPs=list(external.values()))
    balancer = balance(lab, name)
    move(lab, name, [hosts[first]] if first else [])
    frontends = []
    for family in lab.families:
        addresses = lab.cluster_ip(name, family), balancer.address(family), external[family]
        frontends += [(address, PORT) for address in addresses]
        frontends.append((lab.address("node1", family), node_port(lab, name, "udp")))
    clients = clients_of(lab, frontends)

    for step in (first, "a2", "b2", "node1", None, "node2", "outside", "a1"):
        move(lab, name, [hosts[step]] if step else [])
        wanted = str(hosts[step]) if step else REFUSED
        for client in clients:
            assert client.ask() == client.ask(by_name=True) == wanted, (step, client.frontend)


def test_only_the_sockets_of_the_changed_service_move(lab, hosts, name, family):
    expose(lab, name, [hosts["b1"]])
    expose(lab, f"{name}-calm", [hosts["b1"]])
    moving = Client(lab, lab.cluster_ip(name, family), PORT)
    others = [
        Client(lab, lab.cluster_ip(f"{name}-calm", family), PORT),
        Client(lab, hosts["b1"].address(family), TARGET),
    ]
    assert {each.ask() for each in (moving, *others)} == {"shop/b1"}
    move(lab, name, [hosts["b2"]])
    assert [each.ask() for each in (moving, *others)] == ["shop/b2", "shop/b1", "shop/b1"]


def test_a_moved_socket_stays_while_its_new_backend_serves(lab, hosts, name):
    expose(lab, name, [hosts["b1"]])
    clients = [Client(lab, lab.cluster_ip(name), PORT) for _ in range(20)]
    move(lab, name, [hosts["b2"]])
    assert {client.ask() for client in clients} == {"shop/b2"}
    move(lab, name, [hosts[key] for key in ("a1", "a2", "b1", "b2")])
    assert {client.ask() for client in clients} == {"shop/b2"}


def test_a_socket_moves_while_the_agent_is_down(lab, hosts, name):
    expose(lab, name, [hosts["b1"]])
    clients = clients_of(lab, [(lab.cluster_ip(name, family), PORT) for family in lab.families])
    assert {client.ask() for client in clients} == {"shop/b1"}
    move(lab, name, [hosts["a1"]])
    lab.kill_agent("node1")
    assert {client.ask() for client in clients} == {"shop/a1"}


def test_a_socket_may_connect_before_its_service_exists(lab, hosts, name, external):
    frontends = [(external[family], PORT) for family in lab.families]
    frontends += [(lab.address("node1", family), 31555) for family in lab.families]
    clients = clients_of(lab, frontends)
    for client in clients[:3]:
        client.socket.send(b"lost")
    assert {client.ask() for client in clients[3:]} == {REFUSED}

    ports = [(PORT, TARGET, "UDP")]
    expose(lab, name, [hosts["b2"]], ports, type="NodePort", externalIPs=list(external.values()))
    (port,) = lab.get("Service", name)["spec"]["ports"]
    lab.patch("Service", name, {"spec": {"ports": [{**port, "nodePort": 31555}]}})
    lab.apply(slices(lab, name, [hosts["b1"]], ports))
    wait_for_backends(lab, name, [hosts["b1"]])
    for client in clients:
        client.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        assert client.ask() == "shop/b1", client.frontend


def test_a_socket_on_loopback_sends_what_is_too_large_for_the_path(lab, hosts, name, family):
    expose(lab, name, [hosts["b1"]], type="NodePort")
    move(lab, name, [])
    client = Client(lab, lab.address("node1", family), node_port(lab, name, "udp"))
    lab.defer(lambda: lab.run("node1", "ip", f"-{family}", "route", "flush", "cache"))
    move(lab, name, [hosts["b1"]])
    if lab.options.ipam == "vnet":
        with pytest.raises(OSError, match="Message too long"):
            client.ask(bytes(4000))
        client.socket.connect(client.frontend)
    for size in (1440, 4000, 30000):
        assert client.ask(bytes(size)) == "shop/b1"


def test_sockets_follow_a_host_port_from_pod_to_pod(lab, hosts):
    """The first sockets are older than any pod, and send datagrams that no veth would carry."""
    ports = [{"containerPort": TARGET, "hostPort": 7125, "protocol": "UDP"}]
    addresses = [*LOOPBACK.values(), *(lab.address("node1", family) for family in lab.families)]
    frontends = [(address, 7125) for address in addresses]
    clients = clients_of(lab, frontends)

    for pod_name in ("shop/stats1", "shop/stats2", "shop/stats3"):
        for client in clients:
            assert client.ask() == REFUSED, (pod_name, client.frontend)
        pod = lab.add_pod(pod_name, "node1", ports=ports)
        server = serve(lab, pod, TARGET)
        clients += clients_of(lab, frontends)
        for client in clients:
            assert client.ask() == client.ask(bytes(8000)) == pod_name, client.frontend
        server.close()
        lab.delete_pod(pod)


def test_a_socket_follows_its_cluster_ip_onto_the_host(lab, hosts, name, family):
    """This is what happens when NodeLocal DNSCache starts."""
    expose(lab, name, [hosts["b1"]])
    address = lab.cluster_ip(name, family)
    client = Client(lab, address, PORT)
    assert client.ask() == "shop/b1"
    lab.configure("node1", [f"address add {address} dev lo"])
    lab.defer(lambda: lab.configure("node1", [f"address flush dev lo to {address}"]))
    serve(lab, "node1", PORT, address=address, name="cache")
    wait_for(lambda: client.ask() == "cache", "the cache to answer")


def test_a_moved_socket_hears_that_its_backend_refuses(lab, hosts, name, family):
    expose(lab, name, [hosts["b1"]])
    client = Client(lab, lab.cluster_ip(name, family), PORT)
    assert client.ask() == "shop/b1"
    move(lab, name, [hosts["client"]])
    assert client.ask() == REFUSED


def test_the_programs_on_loopback_are_put_back(lab, hosts):
    lab.run("node1", "tc", "qdisc", "del", "dev", "lo", "clsact")
    show = "tc", "filter", "show", "dev", "lo", "egress"
    wait_for(lambda: "weft_to_uplink" in lab.run("node1", *show).stdout, "the filter")


def test_sockets_that_the_previous_release_connected_work_and_move(make_lab, name):
    lab = make_lab(control="files", dual_stack=True, install=False, nodes=1)
    lab.agents.install_plugin("node1", programs.PREVIOUS_RELEASE)
    lab.start_agent("node1", build=programs.PREVIOUS_RELEASE)
    old, new = (lab.add_pod(f"shop/{each}", "node1") for each in ("old", "new"))
    for pod in (old, new):
        serve(lab, pod, TARGET)
    expose(lab, name, [old])
    clients = clients_of(lab, [(lab.cluster_ip(name, family), PORT) for family in lab.families])
    assert {client.ask() for client in clients} == {"shop/old"}

    lab.restart_agent("node1")
    assert {client.ask() for client in clients} == {"shop/old"}
    move(lab, name, [new])
    assert {client.ask() for client in clients} == {"shop/new"}
