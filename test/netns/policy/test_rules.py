"""What policies mean for real packets, and the cases that other dataplanes have got wrong."""

import socket
import types

import pytest
from scapy.layers.inet import ICMP, IP, UDP, fragment
from scapy.layers.inet6 import IPv6, IPv6ExtHdrFragment, fragment6

from policy_tools import (
    EVERY_POD,
    PATIENT,
    alone,
    block,
    check,
    cluster_policy,
    enforce,
    pods,
    settle,
)
from traffic import Capture, ping, probe, send_raw, serve, transfer
from weftlab import manifests
from weftlab.manifests import network_policy

pytestmark = pytest.mark.lab(control="files", dual_stack=True)

BOTH = ["Ingress", "Egress"]


@pytest.fixture(scope="module")
def shop(lab):
    """`web` and `near` are on node1, `far` and `db` on node2. Each has a Service, on 80 and 81."""
    made = {}
    for name, node in ("web", "node1"), ("near", "node1"), ("far", "node2"), ("db", "node2"):
        named = f"main={8081 if name == 'db' else 8080}/TCP"
        made[name] = lab.add_pod(f"shop/{name}", node, labels={"app": name}, ports=[named])
        ports = [(port, 8000 + port, kind) for port in (80, 81) for kind in ("TCP", "UDP")]
        spec = {"ipFamilyPolicy": "PreferDualStack", "type": "NodePort"}
        lab.apply(manifests.service(f"shop/{name}", {"app": name}, ports, **spec))
    for host in *made.values(), *lab.nodes, "outside":
        serve(lab, host, 8080, 8081)
    return types.SimpleNamespace(**made)


def test_a_named_port_is_resolved_for_each_destination(lab, shop, family):
    rule = {"ports": [{"port": "main"}]}
    enforce(lab, network_policy("shop/out", **pods(app="web"), egress=[rule]))
    far, db, outside = (lab.address(host, family) for host in (shop.far, shop.db, "outside"))
    check(
        lab,
        allowed=[(shop.web, far, 8080), (shop.web, db, 8081)],
        denied=[(shop.web, far, 8081), (shop.web, db, 8080), (shop.web, outside, 8080)],
    )


def test_policy_sees_the_backend_behind_a_service(lab, shop, family):
    service = lab.cluster_ip("shop/far", family)
    rules = [{"to": [pods(app="db")], "ports": [{"port": 8080}]}, {"to": [block(alone(service))]}]
    enforce(lab, network_policy("shop/out", **pods(app="web"), egress=rules))
    db = lab.cluster_ip("shop/db", family)
    check(lab, [(shop.web, db, 80)], denied=[(shop.web, db, 81), (shop.web, service, 80)])


def test_a_block_holds_pods_and_nodes_like_any_address(lab, shop, family):
    at = {str(h): lab.address(h, family) for h in (*vars(shop).values(), *lab.nodes, "outside")}
    del at["shop/web"]
    excepted = at.pop("shop/db")
    rules = [{"to": [block("0.0.0.0/0" if family == 4 else "::/0", alone(excepted))]}]
    enforce(lab, network_policy("shop/out", **pods(app="web"), egress=rules))
    other_family = shop.far.address(10 - family)
    check(
        lab,
        allowed=[(shop.web, address, 8080) for address in at.values()],
        denied=[(shop.web, excepted, 8080), (shop.web, other_family, 8080)],
    )
    rules.append({"to": [pods(app="db")]})
    enforce(lab, network_policy("shop/out", **pods(app="web"), egress=rules))
    check(lab, allowed=[(shop.web, excepted, 8080)])


def test_only_its_own_node_gets_into_an_isolated_pod(lab, shop, family):
    extra = "192.0.2.77" if family == 4 else "2001:db8::77"
    lab.run("node1", "ip", "address", "add", extra, "dev", "lo")
    lab.defer(lambda: lab.run("node1", "ip", "address", "del", alone(extra), "dev", "lo"))
    deny = {"action": "Deny", "from": [EVERY_POD]}
    enforce(
        lab, network_policy("shop/shut", policyTypes=BOTH), cluster_policy("no", ingress=[deny])
    )
    web = shop.web.address(family)
    assert probe(lab, "node1", web, 8080, source=extra, timeout=PATIENT).source == extra
    node_port = lab.address("node1", family), lab.node_port("shop/web")
    check(
        lab,
        allowed=[("node1", web, 8080), ("node1", web, 8080, "udp")],
        denied=[("node2", web, 8080), ("outside", *node_port)],
    )


def test_replies_pass_and_open_nothing_else(lab, shop, family, protocol):
    enforce(
        lab,
        network_policy("shop/shut", policyTypes=BOTH),
        network_policy("shop/out", **pods(app="web"), egress=[{}]),
        network_policy("shop/in", **pods(app="far"), ingress=[{}]),
    )
    far, web = shop.far.address(family), shop.web.address(family)
    check(lab, [(shop.web, far, 8080, protocol)], denied=[(shop.far, web, 8080, protocol)])
    assert ping(lab, shop.web, far, timeout=PATIENT)
    assert not ping(lab, shop.far, web, timeout=0.3)


def test_a_pod_reaches_itself_by_its_service_unless_a_rule_denies(lab, shop, family, protocol):
    by_service = shop.web, lab.cluster_ip("shop/web", family), 80, protocol
    enforce(lab, network_policy("shop/shut", policyTypes=BOTH))
    check(lab, allowed=[by_service])
    enforce(lab, cluster_policy("no", ingress=[{"action": "Deny", "from": [EVERY_POD]}]))
    check(lab, [(shop.web, shop.web.address(family), 8080, protocol)], denied=[by_service])


def test_tiers_and_priorities_decide_in_order(lab, shop):
    def rule(action, app):
        return {"action": action, "from": [{"pods": {"namespaceSelector": {}, **pods(app=app)}}]}

    def call(pod):
        return pod, shop.web.address(), 8080

    enforce(
        lab,
        cluster_policy("a-later", priority=2, ingress=[{"action": "Deny", "from": [EVERY_POD]}]),
        cluster_policy("b-first", priority=1, ingress=[rule("Accept", "db"), rule("Pass", "far")]),
    )
    check(lab, allowed=[call(shop.db), call(shop.far)], denied=[call(shop.near)])
    enforce(lab, cluster_policy("floor", "Baseline", ingress=[rule("Deny", "far")]))
    check(lab, allowed=[call(shop.db)], denied=[call(shop.far)])
    peers = [pods(app="far"), pods(app="near")]
    enforce(lab, network_policy("shop/in", ingress=[{"from": peers}]))
    check(lab, allowed=[call(shop.db), call(shop.far)], denied=[call(shop.near)])


def test_a_nodes_peer_selects_by_label(lab, shop, family):
    second = {"nodes": {"matchLabels": {"kubernetes.io/hostname": "node2"}}}
    enforce(lab, cluster_policy("no", egress=[{"action": "Deny", "to": [second]}]))
    one, two = (lab.address(node, family) for node in lab.nodes)
    check(
        lab,
        allowed=[(shop.web, one, 8080), (shop.web, shop.far.address(family), 8080)],
        denied=[(shop.web, two, 8080), (shop.far, two, 8080)],
    )


def test_a_new_pod_is_under_policy_before_its_status_is_known(lab, shop):
    enforce(
        lab,
        network_policy("shop/out", **pods(app="new"), egress=[{"ports": [{"port": 8080}]}]),
        network_policy("shop/in", **pods(app="web"), ingress=[{"from": [pods(app="new")]}]),
        network_policy("shop/in2", **pods(app="db"), ingress=[{"from": [pods(app="new")]}]),
    )
    arrivals = Capture(lab, shop.far)
    new = lab.add_pod("shop/new", "node1", labels={"app": "new"}, publish=False)
    denied = [(new, shop.far.address(), 8081), (new, shop.db.address(), 8080)]
    check(lab, denied=denied)
    check(lab, allowed=[(new, shop.web.address(), 8080), (new, shop.far.address(), 8080)])
    assert {p.dport for p in arrivals.packets() if IP in p and p[IP].src == new.address()} == {8080}
    lab.publish_pod(new)
    settle(lab)
    check(lab, allowed=[(new, shop.db.address(), 8080)])


def test_an_address_belongs_to_the_pod_that_holds_it_now(lab, shop):
    enforce(lab, network_policy("shop/in", ingress=[{"from": [pods(app="trusted")]}]))
    heir = lab.add_pod("shop/heir", "node1")
    ended = manifests.new(
        "Pod",
        "shop/ended",
        {"app": "trusted"},
        spec={"nodeName": "node1"},
        status={"phase": "Succeeded", "podIPs": [{"ip": heir.address()}]},
    )
    older = manifests.merge(ended, {"metadata": {"name": "older"}, "status": {"phase": "Running"}})
    older["metadata"]["creationTimestamp"] = "2020-01-01T00:00:00Z"
    enforce(lab, ended, older)
    check(lab, denied=[(heir, shop.web.address(), 8080), (heir, shop.db.address(), 8080)])
    lab.patch("Pod", "shop/heir", {"metadata": {"labels": {"app": "trusted"}}})
    settle(lab)
    check(lab, allowed=[(heir, shop.web.address(), 8080), (heir, shop.db.address(), 8080)])


def test_only_icmp_errors_about_a_connection_reach_an_isolated_pod(lab, shop):
    outside = lab.address("outside")
    enforce(
        lab,
        network_policy("shop/out", **pods(app="web"), egress=[{"to": [block(alone(outside))]}]),
    )
    lab.fabric.set_mtu(1280)
    lab.defer(lambda: lab.fabric.set_mtu(None))
    arrivals = Capture(lab, shop.web)
    about_nothing = IP(src=shop.web.address(), dst=outside) / UDP(sport=1, dport=2)
    forged = IP(src=shop.near.address(), dst=shop.web.address()) / ICMP(type=3, code=3)
    send_raw(lab, shop.near, forged / about_nothing)
    transfer(lab, shop.web, outside, 8080, 1 << 20)
    assert {(p[ICMP].type, p[ICMP].code) for p in arrivals.packets() if ICMP in p} == {(3, 4)}


def test_fragments_follow_the_policy_of_their_port(lab, shop, family):
    rule = {"from": [pods(app="far")], "ports": [{"port": 8080, "protocol": "UDP"}]}
    enforce(lab, network_policy("shop/in", **pods(app="web"), ingress=[rule]))
    web, service = shop.web.address(family), lab.cluster_ip("shop/web", family)
    node_port = lab.address("node1", family), lab.node_port("shop/web", 1)
    for address, port in (web, 8080), (service, 80), node_port:
        assert probe(lab, shop.far, address, port, "udp", size=4000, timeout=PATIENT)
    for address, port in (web, 8081), (service, 81):
        assert not probe(lab, shop.far, address, port, "udp", size=4000, timeout=0.3)


@pytest.mark.parametrize("sender", ["near", "far"])
def test_reversed_fragments_arrive_only_on_an_allowed_port(lab, shop, family, sender):
    rule = {"from": [pods(app=sender)], "ports": [{"port": 9000, "protocol": "UDP"}]}
    enforce(lab, network_policy("shop/in", **pods(app="web"), ingress=[rule]))
    source = getattr(shop, sender)
    ends = {"src": source.address(family), "dst": shop.web.address(family)}
    with (
        lab.socket(shop.web, family, socket.SOCK_DGRAM) as allowed,
        lab.socket(shop.web, family, socket.SOCK_DGRAM) as denied,
    ):
        for listener, port in (denied, 9001), (allowed, 9000):
            listener.bind(("", port))
            datagram = UDP(sport=7000, dport=port) / bytes(4000)
            if family == 4:
                pieces = fragment(IP(**ends, id=port) / datagram, 1200)
            else:
                pieces = fragment6(IPv6(**ends) / IPv6ExtHdrFragment(id=port) / datagram, 1280)
            for piece in reversed(pieces):
                send_raw(lab, source, piece)
        allowed.settimeout(PATIENT)
        assert allowed.recv(8000) == bytes(4000)
        with pytest.raises(BlockingIOError):
            denied.recv(8000, socket.MSG_DONTWAIT)


def test_a_pod_range_block_admits_pods_of_every_node(lab, shop, family):
    rule = {"from": [block(lab.options.pod_ranges[family == 6], alone(shop.db.address(family)))]}
    enforce(lab, network_policy("shop/in", **pods(app="web"), ingress=[rule]))
    web = shop.web.address(family)
    stranger = "node2" if lab.options.ipam == "overlay" else "outside"
    check(
        lab,
        allowed=[(shop.near, web, 8080), (shop.far, web, 8080)],
        denied=[(shop.db, web, 8080), (stranger, web, 8080)],
    )
