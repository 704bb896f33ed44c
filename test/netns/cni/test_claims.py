"""Blocks claimed by Lease, and ADD's dealings with the API server, against the real one."""

import ipaddress
import json

import pytest

from claims import block_of, claim, delete, lease_for, leases, wait_for_event
from sandboxes import (
    Sandbox,
    ask,
    assert_error,
    at_once,
    blocks,
    endpoints,
    frozen,
    output,
    pod_object,
)
from traffic import Stream, ping, probe, reaches, serve
from weftlab import LabError, manifests, wait_for

RANGES = {4: "10.244.0.0/27", 6: "fd00:244::/56"}
SETTINGS = {"podCIDRs": ",".join(RANGES.values()), "blockSize.ipv4": "29", "blockSize.ipv6": "125"}

# Two nodes share four IPv4 blocks of six addresses.
pytestmark = pytest.mark.lab(control="api", dual_stack=True, settings=SETTINGS)


def test_each_node_owns_a_lease_of_each_family(lab):
    for node in lab.nodes:
        owner = {"kind": "Node", "name": node, "uid": lab.get("Node", node)["metadata"]["uid"]}
        held = leases(lab, node)
        assert [item["metadata"]["name"][:8] for item in held] == ["weft-v4-", "weft-v6-"]
        assert [block_of(item) for item in held] == blocks(lab, node)
        for item in held:
            assert owner.items() <= item["metadata"]["ownerReferences"][0].items()


def test_a_pod_has_no_address_outside_its_nodes_blocks(lab):
    def owner_of(address):
        ends = "--from", address, "--to", web.name, "--port", "80", "-o", "json"
        answer = lab.run("node1", "weft", "explain", *ends, check=False).stdout
        return json.loads(answer)["source"].get("pod") if answer else None

    web = lab.add_pod("shop/web", "node1", {"app": "web"})
    client = lab.add_pod("shop/client", "node2")
    serve(lab, web, 8080)
    rule = {"from": [{"podSelector": {"matchLabels": {"app": "trusted"}}}]}
    lab.apply(manifests.network_policy("shop/in", ingress=[rule]))
    lab.apply(manifests.new("Node", "liar"))
    lab.apply(pod_object("shop/forged", "liar", {"app": "trusted"}, client.address()))
    lab.apply(pod_object("shop/last", "elsewhere", address="192.0.2.9"))
    wait_for(lambda: owner_of("192.0.2.9"), "the Pods")
    assert owner_of(client.address()) == client.name
    assert not probe(lab, client, web.address(), 8080, timeout=0.5)


def test_a_vanished_lease_is_claimed_again_without_harm(lab):
    web, client = lab.add_pod("shop/web", "node2"), lab.add_pod("shop/client", "node1")
    serve(lab, web, 8080)
    reaches(lab, client, web.address(), 8080)
    stream = Stream(lab, client, web.address(), 8080)
    for address in web.addresses:
        delete(lab, lease_for(lab, "node2", address))
    wait_for(lambda: all(lease_for(lab, "node2", a) for a in web.addresses), "the claims")
    assert stream.exchange(timeout=20)


def test_pods_are_disconnected_when_another_node_wins_their_block(lab):
    pod = lab.add_pod("shop/loser", "node2")
    lease = lease_for(lab, "node2", pod.address())
    with frozen(lab, "node2"):
        delete(lab, lease)
        rival = claim(lab, lease, lease["metadata"]["name"], "elsewhere")

    assert pod.address() in wait_for_event(lab, "AddressLost", "loser")
    assert not ping(lab, pod, lab.address("node2"), timeout=0.3)
    lab.restart_agent("node2")
    assert [entry["state"] for entry in endpoints(lab, "node2")] == ["disconnected"]
    assert "shop/loser" in lab.run("node2", "weft", "doctor", check=False).stdout
    fresh = lab.add_pod("shop/fresh", "node2")
    assert ipaddress.ip_address(fresh.address()) not in ipaddress.ip_network(block_of(lease))

    lab.delete_pod(pod)
    assert [entry["name"] for entry in endpoints(lab, "node2")] == ["fresh"]
    delete(lab, rival)


def test_a_mismatched_block_size_is_refused(lab):
    before = len(leases(lab))
    lab.stop_agent("node2")
    lab.start_agent("node2", settings={"blockSize.ipv4": "30"}, wait=False)
    assert "into /29 blocks, but this agent is set to" in wait_for_event(
        lab, "PodRangeMismatch", "node2"
    )
    assert_error(Sandbox(lab, "node2").call("ADD"), 11, "no IPv4 address block", "/30")
    assert len(leases(lab)) == before


def test_a_claim_that_is_refused_is_reported_and_tried_again(lab):
    def is_refused():
        try:
            delete(lab, claim(lab, lease, "weft-probe", "nobody"))
        except LabError:
            return True
        return False

    lease = leases(lab, "node1")[0]
    rules = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies"
    bindings = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicybindings"
    match = {
        "apiGroups": ["*"],
        "apiVersions": ["*"],
        "resources": ["leases"],
        "operations": ["CREATE"],
    }
    test = {"expression": "!object.metadata.name.startsWith('weft-')", "message": "no claims"}
    rule = {"matchConstraints": {"resourceRules": [match]}, "validations": [test]}
    lab.api.request("POST", rules, {"metadata": {"name": "refuse"}, "spec": rule})
    binding = {"policyName": "refuse", "validationActions": ["Deny"]}
    lab.api.request("POST", bindings, {"metadata": {"name": "refuse"}, "spec": binding})
    try:
        wait_for(is_refused, "the admission policy")
        delete(lab, lease)
        assert "no claims" in wait_for_event(lab, "BlockClaimFailed", "node1")
        status = lab.cni("node1", "STATUS", config={"cniVersion": "1.1.0", "name": "weft"})
        assert_error(status, 50, "no IPv4 address block", "no claims")
    finally:
        lab.api.request("DELETE", f"{bindings}/refuse")
    wait_for(lambda: len(blocks(lab)) == 2, "the claim", timeout=60)


def test_a_running_node_survives_the_deletion_of_its_node_object(lab):
    pod = lab.add_pod("shop/web", "node2")
    node = lab.get("Node", "node2")
    lab.api.request("DELETE", "/api/v1/nodes/node2")
    try:
        wait_for(lambda: not leases(lab, "node2"), "the garbage collector", timeout=90)
        assert_error(Sandbox(lab, "node2").call("ADD"), 11, "the Node node2 does not exist")
    finally:
        metadata = {key: node["metadata"][key] for key in ("name", "labels")}
        lab.api.request("POST", "/api/v1/nodes", {**node, "metadata": metadata})

    wait_for(lambda: all(lease_for(lab, "node2", a) for a in pod.addresses), "the claims")
    assert not {*lab.add_pod("shop/new", "node2").addresses} & {*pod.addresses}
    assert ping(lab, "node2", pod.address(), timeout=10)


def test_a_sandbox_has_the_labels_of_its_own_pod_only(lab):
    selector = {"matchLabels": {"app": "strict"}}
    lab.apply(manifests.network_policy("shop/deny", podSelector=selector, policyTypes=["Egress"]))
    lab.add_pod("shop/first", "node1", labels={"app": "strict"})
    wait_for(lambda: endpoints(lab)[-1]["egressPolicy"], "the policy")

    mirror = {"kubernetes.io/config.mirror": "config-hash"}
    lab.apply(pod_object("shop/mirrored", labels={"app": "strict"}, annotations=mirror))
    Sandbox(lab, pod="shop/mirrored", uid="config-hash").add()
    assert endpoints(lab)[-1]["egressPolicy"]

    # Neither a static pod with no mirror yet nor an earlier pod of the same name has those labels.
    for pod, uid in (("shop/static", None), ("shop/first", "an-earlier-uid")):
        Sandbox(lab, pod=pod, uid=uid).add()
        assert not endpoints(lab)[-1]["egressPolicy"]

    # A UID of the API server's that it no longer has is a deleted Pod's, which must not run free.
    deleted = "0b5c1f0e-6f0e-4a53-9d0a-3f6f2f1d7c11"
    for pod in ("shop/gone", "shop/first"):
        assert_error(Sandbox(lab, pod=pod, uid=deleted).call("ADD"), 11, "no Pod with UID", deleted)


def test_a_full_node_claims_further_blocks_until_the_range_is_exhausted(lab):
    wait_for(lambda: not endpoints(lab), "earlier sandboxes to go")
    client = lab.add_pod("shop/client", "node2")
    boxes = [Sandbox(lab) for _ in range(18)]
    at_once(Sandbox.add, boxes)
    assert len({address for box in boxes for address in box.addresses}) == 36
    assert len(blocks(lab)) == len(leases(lab, "node1")) == 6
    for address in (address for box in boxes[::3] for address in box.addresses):
        wait_for(lambda a=address: ping(lab, client, a, timeout=0.5), f"a route to {address}")

    assert_error(Sandbox(lab).call("ADD"), 11, "pool is full", f"{RANGES[4]} is exhausted")
    assert RANGES[4] in wait_for_event(lab, "PodRangeExhausted", "node1")


def test_with_the_api_server_down_del_succeeds_and_add_says_to_try_again(lab):
    leaving = Sandbox(lab, "node2").add()
    lab.control.stop_api_server()
    try:
        leaving.delete()
        assert leaving.address() not in ask(lab, "node2", "/v1/ipam")["allocated"]
        unknown = Sandbox(lab, "node2", pod="shop/unknown")
        assert_error(unknown.call("ADD"), 11, "API server")
        assert unknown.links() == ["lo"]
    finally:
        lab.control.start_api_server()
    assert output(unknown.call("ADD"))["ips"]


def test_a_node_with_pod_cidrs_uses_them_and_needs_no_lease(lab):
    cidrs = ["10.244.9.0/24", "fd00:244:0:9::/64"]
    wait_for(lambda: not endpoints(lab, "node2"), "earlier sandboxes to go")
    lab.patch("Node", "node2", {"spec": {"podCIDR": cidrs[0], "podCIDRs": cidrs}})
    wait_for(lambda: not leases(lab, "node2"), "the Leases to be given up", timeout=90)
    assert lab.add_pod("shop/web", "node2").addresses == ["10.244.9.1", "fd00:244:0:9::1"]
