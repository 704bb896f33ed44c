"""Dry runs, rejection and the block on IMDS."""

import contextlib
import os
import socket
import time
import types

import pytest

from policy_tools import PATIENT, alone, check, cluster_policy, enforce, explain, pods, settle
from traffic import REFUSED, TIMEOUT, http_get, probe, serve
from weftlab import manifests, plan, wait_for
from weftlab.manifests import network_policy

pytestmark = pytest.mark.lab(control="files", dual_stack=True)

ANSWERS_A_SECOND = 2000
AUDIT = {"metadata": {"annotations": {"weft.io/audit": "true"}}}


@pytest.fixture(scope="module")
def shop(lab):
    places = {"web": "node1", "near": "node1", "far": "node2"}
    made = {n: lab.add_pod(f"shop/{n}", node, labels={"app": n}) for n, node in places.items()}
    for host in *made.values(), "outside":
        serve(lab, host, *range(8080, 8084))
    return types.SimpleNamespace(**made)


def configure(lab, settings):
    lab.restart_agent("node1", settings=settings)


def flow_to(lab, port, verdict):
    def find():
        flows = lab.flows("node1", "--to-port", str(port), "--verdict", verdict)
        return flows and flows[-1]["flow"]

    return wait_for(find, f"a flow that is {verdict}")


def names(flow, field):
    return [policy["name"] for policy in flow.get(field, [])]


def test_flows_name_the_policy_that_decided(lab, shop):
    rule = {"from": [pods(app="far")], "ports": [{"port": 8082}]}
    enforce(lab, network_policy("shop/in", ingress=[rule]), network_policy("shop/shut"))
    web = shop.web.address()
    check(lab, allowed=[(shop.far, web, 8082)], denied=[(shop.far, web, 8083)])
    assert names(flow_to(lab, 8082, "FORWARDED"), "ingress_allowed_by") == ["in"]
    assert names(flow_to(lab, 8083, "DROPPED"), "ingress_denied_by") == ["in", "shut"]


def test_a_dry_run_passes_and_is_reported_once_the_operator_allows_it(lab, shop):
    call = shop.far, shop.web.address(), 8080
    enforce(lab, manifests.merge(network_policy("shop/trial", **pods(app="web")), AUDIT))
    check(lab, denied=[call])
    assert "needs policy.auditAnnotations" in lab.agent_log("node1")

    configure(lab, {"policy.auditAnnotations": "true"})
    check(lab, allowed=[call])
    assert names(flow_to(lab, 8080, "AUDIT"), "ingress_denied_by") == ["trial"]
    answer = explain(lab, "node1", shop.far, shop.web, 8080)
    assert (answer["verdict"], answer["audit"]) == ("FORWARDED", True)

    enforce(lab, network_policy("shop/real", **pods(app="web")))
    check(lab, denied=[call])


@pytest.mark.parametrize("key", ["policy.auditAnnotations", "policy.auditAll"])
def test_audit_never_weakens_the_admin_tier_or_the_platform_blocks(lab, shop, key):
    configure(lab, {key: "true", "policy.blockIMDS": "true"})
    if key == "policy.auditAnnotations":
        lab.patch("Namespace", "shop", AUDIT)
        lab.defer(lambda: lab.patch("Namespace", "shop", {"metadata": {"annotations": None}}))
    outside = lab.address("outside")
    deny = {"action": "Deny", "to": [{"networks": [alone(outside)]}]}
    enforce(
        lab,
        network_policy("shop/shut", **pods(app="web"), policyTypes=["Ingress", "Egress"]),
        cluster_policy("guard", egress=[deny]),
    )
    check(
        lab,
        allowed=[(shop.web, shop.far.address(), 8081), (shop.far, shop.web.address(), 8081)],
        denied=[
            (shop.web, outside, 8081),
            (shop.web, plan.WIRESERVER, 80),
            (shop.web, plan.IMDS, 80),
        ],
    )
    assert flow_to(lab, 8081, "AUDIT")


def test_reject_answers_at_once_in_either_direction(lab, shop, family):
    configure(lab, {"policy.reject": "true"})
    enforce(lab, network_policy("shop/shut", **pods(app="web"), policyTypes=["Ingress", "Egress"]))
    web = shop.web.address(family)
    calls = [(shop.web, lab.address(host, family)) for host in (shop.far, "outside")]
    for source, address in *calls, (shop.near, web), (shop.far, web), ("node2", web):
        assert probe(lab, source, address, 8080, timeout=PATIENT).outcome == REFUSED, source
        reply = probe(lab, source, address, 8080, "udp", timeout=PATIENT)
        assert not reply and reply.outcome != TIMEOUT, source


def test_rejections_are_rate_limited(lab, shop):
    configure(lab, {"policy.reject": "true"})
    enforce(lab, network_policy("shop/shut", **pods(app="web"), policyTypes=["Egress"]))
    processors = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(processors)})
    lab.defer(lambda: os.sched_setaffinity(0, processors))
    answered, start = 0, time.monotonic()
    with (
        lab.socket(shop.web, 4, socket.SOCK_RAW, socket.IPPROTO_ICMP) as errors,
        lab.socket(shop.web, 4, socket.SOCK_DGRAM) as sender,
    ):
        for _ in range(20 * ANSWERS_A_SECOND):
            sender.sendto(b"x", (shop.far.address(), 2))
            with contextlib.suppress(BlockingIOError):
                answered += bool(errors.recv(256, socket.MSG_DONTWAIT))
    assert 0 < answered < ANSWERS_A_SECOND * (time.monotonic() - start + 2)


def test_imds_can_be_blocked_for_all_but_exempt_namespaces(lab, shop):
    def answers(host):
        path = "/metadata/instance/network?api-version=2021-02-01"
        return http_get(lab, host, plan.IMDS, 80, path, {"Metadata": "true"}, PATIENT)[0] == 200

    system = lab.add_pod("kube-system/addon", "node1")
    lab.apply(manifests.service("shop/detour"))
    lab.apply(manifests.endpoint_slice("shop/detour", "shop/detour", [plan.IMDS]))
    assert answers(shop.web)

    configure(lab, {"policy.blockIMDS": "true"})
    new = lab.add_pod("shop/new", "node1")
    settle(lab)
    detour = lab.cluster_ip("shop/detour")
    check(lab, denied=[(shop.web, plan.IMDS, 80), (new, plan.IMDS, 80), (new, detour, 80)])
    assert answers(system) and answers("node1")
    assert explain(lab, "node1", shop.web, plan.IMDS, 80)["reason"] == "IMDS_BLOCKED"
    assert explain(lab, "node1", system, plan.IMDS, 80)["verdict"] == "FORWARDED"
