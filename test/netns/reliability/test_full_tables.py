"""The tables of endpoints, Services, policy and host sockets, overfilled."""

import contextlib
import json
import socket

import pytest

from overlay import PORT, problems
from policy_tools import EVERY_POD, check, cluster_policy, enforce, settle
from sandboxes import Sandbox, output
from service_helpers import expose, service, slices
from tables import PINS, dump
from traffic import Stream, probe, reaches, serve
from weftlab import manifests, wait_for

PORTS = [(80, PORT, "TCP"), (80, PORT, "UDP")]


def test_a_full_endpoint_table_fails_add_and_recovers(make_lab):
    lab = make_lab(control="files", nodes=1, dual_stack=True, settings={"tables.endpoints": 3})
    first, second = Sandbox(lab).add(), Sandbox(lab)
    refused = second.call("ADD")
    assert refused.returncode
    assert "endpoints" in refused.stdout
    assert len(dump(lab, "node1", "endpoints")) == 2
    assert output(first.check()) is None
    first.delete()
    second.add()


def test_a_full_affinity_table_still_serves(make_lab):
    lab = make_lab(control="files", nodes=1, settings={"tables.affinity": 2})
    web = lab.add_pod("net/web", "node1")
    serve(lab, web, PORT)
    expose(lab, "net/web", [web], PORTS, sessionAffinity="ClientIP")
    for number in range(5):
        reaches(lab, lab.add_pod(f"net/c{number}", "node1"), lab.cluster_ip("net/web"), 80)
    assert 0 < len(dump(lab, "node1", "affinity")) <= 2


def test_source_ranges_that_do_not_fit_admit_nobody_else(make_lab):
    lab = make_lab(control="files", nodes=1, settings={"tables.sources": 2})
    web = lab.add_pod("net/web", "node1")
    serve(lab, web, PORT)
    ranges = [f"192.168.{number}.0/24" for number in range(5)]
    expose(lab, "net/web", [web], PORTS, type="LoadBalancer", loadBalancerSourceRanges=ranges[:1])
    balancer = lab.load_balancer("net/web")
    balancer.use("node1")
    lab.patch("Service", "net/web", {"spec": {"loadBalancerSourceRanges": ranges}})
    wait_for(lambda: "tables.sources" in str(lab.weft("node1", "status")["problems"]), "a report")
    assert not probe(lab, "outside", balancer.address(), 80, timeout=0.3)

    lab.patch("Service", "net/web", {"spec": {"loadBalancerSourceRanges": ["10.225.0.0/16"]}})
    reaches(lab, "outside", balancer.address(), 80)


def test_a_full_frontend_table_is_reported_and_recovers(make_lab):
    lab = make_lab(control="files", nodes=1, settings={"tables.frontends": 16})
    client, web = lab.add_pod("net/client", "node1"), lab.add_pod("net/web", "node1")
    serve(lab, web, PORT)
    expose(lab, "net/first", [web], PORTS)
    wide = [(port, PORT) for port in range(100, 130)]
    lab.apply([service("net/wide", wide), *slices(lab, "net/wide", [web], wide)])
    wait_for(lambda: "tables.frontends is full" in problems(lab, "node1"), "a report")
    assert probe(lab, client, lab.cluster_ip("net/first"), 80, timeout=20)

    lab.apply([service("net/late", PORTS), *slices(lab, "net/late", [web], PORTS)])
    wait_for(lambda: "net/late" in problems(lab, "node1"), "a report")
    assert not probe(lab, client, lab.cluster_ip("net/late"), 80, timeout=0.3)
    lab.delete(service("net/wide"))
    reaches(lab, client, lab.cluster_ip("net/late"), 80)
    wait_for(lambda: not problems(lab, "node1"), "the problem to clear")


def overfill(lab, table, peer, server, fillers):
    """Denies port 80 of a peer, which the server is not yet, and then adds more Nodes than fit."""
    client = lab.add_pod("net/client", "node1")
    serve(lab, server, 80, 81)
    ports = [{"tcp": {"destinationPort": {"number": 80}}}]
    rule = {"action": "Deny", "to": [peer], "protocols": ports}
    enforce(lab, cluster_policy("guard", egress=[rule]))
    guarded, other = ((client, lab.address(server), port) for port in (80, 81))
    check(lab, allowed=[guarded])
    lab.apply(fillers)
    wait_for(lambda: f"tables.{table}" in problems(lab, "node1"), "a report")
    return guarded, other


def test_a_node_that_does_not_fit_escapes_no_deny(make_lab):
    lab = make_lab(control="files", settings={"tables.peers": 8})
    labels = {"denied": "yes"}
    fillers = [manifests.new("Node", f"filler{number}") for number in range(9)]
    for number, node in enumerate(fillers, 1):
        node["metadata"]["labels"] = labels
        node["status"] = {"addresses": [{"type": "InternalIP", "address": f"192.0.2.{number}"}]}
    guarded, other = overfill(lab, "peers", {"nodes": {"matchLabels": labels}}, "node2", fillers)
    lab.patch("Node", "node2", {"metadata": {"labels": labels}})
    settle(lab)
    check(lab, allowed=[other], denied=[guarded])

    lab.patch("Node", "node2", {"metadata": {"labels": dict.fromkeys(labels)}})
    lab.delete(fillers[0])
    reaches(lab, *guarded)


def test_a_pod_range_that_does_not_fit_escapes_no_deny(make_lab):
    lab = make_lab(control="files", nodes=1, settings={"tables.prefixes": 8})
    fillers = [
        manifests.new("Node", f"filler{number}", spec={"podCIDRs": [f"192.0.2.{4 * number}/30"]})
        for number in range(9)
    ]
    guarded, other = overfill(lab, "prefixes", EVERY_POD, "outside", fillers)
    last = manifests.new("Node", "last", spec={"podCIDRs": [f"{lab.address('outside')}/30"]})
    enforce(lab, last)
    check(lab, allowed=[other], denied=[guarded])

    for node in [*fillers, last]:
        lab.delete(node)
    reaches(lab, *guarded)


@pytest.fixture(scope="module")
def host(module_lab):
    """A node whose socket table is small, a Service's address, and its only backend."""
    lab = module_lab(control="files", nodes=1, settings={"tables.sockets": 256})
    with lab.scope():
        web = lab.add_pod("net/web", "node1")
        serve(lab, web, PORT)
        expose(lab, "net/web", [web], PORTS)
        yield lab, (lab.cluster_ip("net/web"), 80), web


def test_an_evicted_socket_is_restored_by_its_next_datagram(host):
    lab, frontend, web = host

    def call(client):
        client.settimeout(20)
        client.sendto(b"x", frontend)
        return client.recvfrom(1000)[1]

    with lab.socket("node1", 4, socket.SOCK_DGRAM) as first:
        first.settimeout(20)
        first.sendto(b"x", frontend)
        keys = dump(lab, "node1", "sockets").keys()
        assert keys

        def evicted():
            for _ in range(300):
                with lab.socket("node1", 4, socket.SOCK_DGRAM) as passing:
                    assert call(passing) == frontend
            return keys.isdisjoint(dump(lab, "node1", "sockets"))

        wait_for(evicted, "the first socket's entries to go")
        assert first.recvfrom(1000)[1] == (web.address(), PORT)
        assert call(first) == frontend


def test_connected_sockets_beyond_their_table_are_translated_as_packets(host):
    lab, frontend, _ = host
    shown = lab.run("node1", "bpftool", "-j", "map", "show", "pinned", f"{PINS}/weft_connected")
    capacity = json.loads(shown.stdout)["max_entries"]

    def is_left_to_tc():
        with Stream(lab, "node1", *frontend, "udp") as stream:
            assert stream.exchange(20).backend == "net/web"
            assert stream.socket.getpeername() == frontend
            own = f":{stream.socket.getsockname()[1]}"
            return frontend[0] in lab.run("node1", "ss", "-Hun", "sport", "=", own).stdout

    with contextlib.ExitStack() as stack:
        first = stack.enter_context(Stream(lab, "node1", *frontend, "udp"))
        assert first.exchange(20)
        for _ in range(capacity):
            stack.enter_context(lab.socket("node1", 4, socket.SOCK_DGRAM)).connect(frontend)
        assert is_left_to_tc()
        assert first.exchange(20)
        assert first.socket.getpeername() == frontend
    assert not is_left_to_tc()
