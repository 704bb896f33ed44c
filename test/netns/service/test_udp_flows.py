"""UDP flows keep their backend for as long as it serves, from every kind of client."""

import socket

import pytest

from service_helpers import (
    DRAINING,
    PORT,
    READY,
    STOPPED,
    client_and_servers,
    expose,
    new_name,
    node_port,
    slices,
    wait_for_backends,
)
from traffic import backends

pytestmark = pytest.mark.lab(control="files", dual_stack=True)


@pytest.fixture(scope="module")
def pods(lab):
    with client_and_servers(lab) as made:
        yield made


def open_flows(lab, pods, name, family):
    """Each is a socket and what it calls: connected and not, in a pod, on a node and outside."""
    cluster_ip = lab.cluster_ip(name, family), PORT
    by_node = lab.address("node1", family), node_port(lab, name, "udp")
    calls = [(pods["client"], cluster_ip), ("node1", cluster_ip), ("outside", by_node)]
    flows = []
    for number, (host, peer) in enumerate(calls * 8):
        client = lab.socket(host, family, socket.SOCK_DGRAM)
        lab.defer(client.close)
        client.settimeout(10)
        if number % 2:
            client.connect(peer)
        flows.append((client, peer))
    return flows


def reached(flows):
    for client, peer in flows:
        client.sendto(b"x", peer)
    return {client.recv(1000).split()[0].decode() for client, _ in flows}


def test_a_udp_flow_keeps_its_backend_until_that_stops_serving(lab, pods, family):
    name, old, new = new_name(), pods["a1"], pods["b1"]
    expose(lab, name, [old], type="NodePort")
    flows = open_flows(lab, pods, name, family)
    steps = [
        ([old], [old], old),
        ([old, new], [old, new], old),
        ([(old, DRAINING), (pods["a2"], DRAINING), new], [new], old),
        ([(old, STOPPED), pods["b2"]], [pods["b2"]], pods["b2"]),
    ]
    for endpoints, chosen, kept in steps:
        lab.apply(slices(lab, name, endpoints))
        wait_for_backends(lab, name, chosen)
        assert reached(flows) == {str(kept)}


def test_a_udp_flow_outlasts_a_change_of_hints(lab, pods):
    name, old, new = new_name(), pods["a1"], pods["b1"]
    expose(lab, name, [old], type="NodePort")
    flows = open_flows(lab, pods, name, 4)
    assert reached(flows) == {str(old)}

    def hinted(pod, *nodes):
        return pod, READY, {"hints": {"forNodes": [{"name": node} for node in nodes]}}

    lab.apply(slices(lab, name, [hinted(old, "node3"), hinted(new, *lab.nodes)]))
    wait_for_backends(lab, name, [new])
    assert reached(flows) == {str(old)}


@pytest.mark.parametrize("order", [("a1", "b1"), ("b1", "a1")])
def test_affinity_leads_no_new_flow_to_a_draining_backend(lab, pods, order):
    """In one of the two orders, the draining backend's hash is the higher."""
    name, (old, new) = new_name(), (pods[key] for key in order)
    expose(lab, name, [old], sessionAffinity="ClientIP")
    call = lab, pods["client"], lab.cluster_ip(name), PORT, "udp"
    assert set(backends(*call, count=1)) == {str(old)}
    lab.apply(slices(lab, name, [(old, DRAINING), new]))
    wait_for_backends(lab, name, [new])
    assert set(backends(*call, count=5)) == {str(new)}
