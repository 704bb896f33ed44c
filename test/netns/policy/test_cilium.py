"""Cilium's policies from a real API server, with real packets."""

import json
import select
import socket
import struct
import subprocess
from pathlib import Path

import pytest

from policy_tools import PATIENT, alone, check, cilium_policy, policy_status
from traffic import blocked, reaches, serve
from weftlab import manifests, plan, programs, wait_for

pytestmark = pytest.mark.lab(control="api", cilium_crds=True)

ROOT = Path(__file__).parents[3]
ECHO, TIMESTAMP = 8, 13


def ports(*numbers, **more):
    return [{"ports": [{"port": str(number), "protocol": "TCP"} for number in numbers], **more}]


def icmp_is_answered(lab, source, target, kind, timeout):
    """The identifier is 0, with which an echo has no ports to tell it from other types."""
    with lab.socket(source, 4, socket.SOCK_RAW, socket.IPPROTO_ICMP) as raw:
        raw.sendto(struct.pack("!BBH16x", kind, 0, 0xFFFF - (kind << 8)), (target.address(), 0))
        return bool(select.select([raw], [], [], timeout)[0])


def test_the_api_server_groups_and_services_follow_their_objects(lab):
    client = lab.add_pod("refs/client", "node1", labels={"app": "client"})
    web = lab.add_pod("refs/web", "node2", labels={"app": "web"})
    outside = lab.address("outside")
    serve(lab, "outside", 80)
    serve(lab, web, 80)
    items = [
        {"toEntities": ["kube-apiserver"]},
        {"toCIDRSet": [{"cidrGroupRef": "partners"}]},
        {"toServices": [{"k8sService": {"serviceName": "web"}}], "toPorts": ports(80)},
    ]
    subject = {"matchLabels": {"k8s:app": "client"}}
    lab.apply(cilium_policy("refs/out", endpointSelector=subject, egress=items))
    blocked(lab, client, outside, 80)
    check(lab, denied=[(client, web.address(), 80)])
    with lab.socket(client, 4, socket.SOCK_STREAM) as connection:
        connection.settimeout(PATIENT)
        connection.connect((plan.CONTROL[0], plan.API_PORT))

    group = manifests.new("CiliumCIDRGroup", "partners", spec={"externalCIDRs": [alone(outside)]})
    lab.apply([group, manifests.service("refs/web", {"app": "web"})])
    reaches(lab, client, outside, 80)
    reaches(lab, client, web.address(), 80)
    lab.delete(group)
    blocked(lab, client, outside, 80)


def test_a_service_account_selects_pods(lab):
    client, web = lab.add_pod("sa/client", "node1"), lab.add_pod("sa/web", "node2")
    serve(lab, web, 80, 81)
    items = [
        {
            "fromEndpoints": [{"matchLabels": {"io.cilium.k8s.policy.serviceaccount": account}}],
            "toPorts": ports(port),
        }
        for account, port in (("default", 80), ("robot", 81))
    ]
    lab.apply(cilium_policy("sa/in", ingress=items))
    blocked(lab, client, web.address(), 81)
    reaches(lab, client, web.address(), 80)


@pytest.mark.parametrize(("allowed", "other"), [(ECHO, TIMESTAMP), (TIMESTAMP, ECHO)])
def test_one_icmp_type_does_not_open_another(lab, allowed, other):
    client, web = lab.add_pod("icmp/client", "node1"), lab.add_pod("icmp/web", "node2")
    assert icmp_is_answered(lab, client, web, other, PATIENT)
    lab.apply(cilium_policy("icmp/in", ingress=[{"icmps": [{"fields": [{"type": allowed}]}]}]))
    wait_for(lambda: not icmp_is_answered(lab, client, web, other, 0.3), "the policy")
    assert icmp_is_answered(lab, client, web, allowed, PATIENT)
    assert not icmp_is_answered(lab, client, web, other, 0.3)


def test_a_deny_stops_even_the_pods_own_node_and_flows_name_it(lab):
    web = lab.add_pod("own/web", "node1")
    serve(lab, web, 80, 81)
    item = {"fromEntities": ["host"], "toPorts": ports(81)}
    lab.apply(cilium_policy("own/no-host", ingressDeny=[item]))
    blocked(lab, "node1", web.address(), 81)
    check(lab, allowed=[("node1", web.address(), 80)], denied=[("node2", web.address(), 80)])
    named = {"kind": "CiliumNetworkPolicy", "namespace": "own", "name": "no-host", "rule": 0}
    wait_for(
        lambda: any(row["flow"].get("ingress_denied_by") == [named] for row in lab.flows("node1")),
        "a flow that names the policy",
    )


def test_what_needs_a_proxy_allows_nothing_and_is_reported(lab):
    client, web = lab.add_pod("l7/client", "node1"), lab.add_pod("l7/web", "node1")
    serve(lab, web, 80, 81)
    entries = ports(80, rules={"http": [{"method": "GET"}]}) + ports(81)
    lab.apply(cilium_policy("l7/http", ingress=[{"toPorts": entries}]))
    blocked(lab, client, web.address(), 80)
    reaches(lab, client, web.address(), 81)

    def event():
        events = lab.api.request("GET", "/api/v1/namespaces/l7/events")["items"]
        return next((item for item in events if item["reason"] == "RuleNotEnforced"), None)

    said = "ingress[0]: rules.http needs a proxy"
    assert said in wait_for(event, "an Event about the policy")["message"]
    assert said in lab.run("node1", "weft", "status", check=False).stdout
    assert lab.metrics("node1").value("weft_policy_partly_enforced") == 1

    environment = lab.control.client_environment()
    done = lab.run("control", ROOT / "build/weft", "policy", "check", env=environment, check=False)
    assert done.returncode == 1
    assert f"DIFFERS  CiliumNetworkPolicy l7/http\n         {said}" in done.stdout


def test_policy_cilium_audit_drops_nothing(lab):
    client, web = lab.add_pod("dry/client", "node2"), lab.add_pod("dry/web", "node1")
    serve(lab, web, 80)
    lab.defer(lambda: lab.restart_agent("node1"))
    lab.stop_agent("node1")
    lab.apply(cilium_policy("dry/none", ingressDeny=[{"fromEntities": ["all"]}]))
    lab.start_agent("node1", {"policy.cilium": "audit"})
    assert policy_status(lab)["selectedPods"] == 1
    reaches(lab, client, web.address(), 80)
    wait_for(lambda: lab.flows("node1", "--verdict", "AUDIT"), "a report")
    assert (
        "1 Cilium policies are dry runs" in lab.run("node1", "weft", "status", check=False).stdout
    )


def test_the_chart_keeps_definitions_and_makes_leftovers_dry_runs(lab):
    def rendered(*values):
        chart = ROOT / "conf/helm/weft"
        settings = ",".join(["image.repository=weft", "ciliumCRDs=true", *values])
        text = lab.helm(
            "template", "weft", chart, "--dry-run=server", "--take-ownership", "--set", settings
        )
        return {(item["kind"], item["metadata"]["name"]): item for item in manifests.read(text)}

    def mode(objects):
        annotations = objects["DaemonSet", "weft"]["spec"]["template"]["metadata"]["annotations"]
        return json.loads(annotations["weft.io/config"]).get("policy", {}).get("cilium")

    lab.apply(cilium_policy("leftover", endpointSelector={"matchLabels": {"a": "b"}}, ingress=[{}]))
    fresh = rendered()
    assert mode(fresh) is None
    assert not [name for kind, name in fresh if kind == "CustomResourceDefinition"]

    rules = fresh["ClusterRole", "weft"]["rules"]
    old_rules = [rule for rule in rules if "ciliumcidrgroups" not in rule.get("resources", [])]
    lab.apply(manifests.new("ClusterRole", "weft", rules=old_rules))
    upgraded = rendered()
    assert mode(upgraded) == "audit"
    lab.apply(upgraded["ClusterRole", "weft"])
    assert mode(rendered()) == "audit"
    assert mode(rendered("config.policy.cilium=enforce")) == "enforce"


def test_the_chart_defines_the_kinds_that_a_cluster_lacks():
    chart, values = ROOT / "conf/helm/weft", "image.repository=weft,ciliumCRDs=true"
    command = [programs.find("helm"), "template", "weft", chart, "--set", values]
    text = subprocess.check_output([*command, "-a", "cilium.io/v2/CiliumCIDRGroup"], text=True)
    made = [item for item in manifests.read(text) if item["kind"] == "CustomResourceDefinition"]
    kinds = {item["spec"]["names"]["kind"] for item in made}
    assert {"CiliumNetworkPolicy", "CiliumClusterwideNetworkPolicy"} <= kinds
    assert "CiliumCIDRGroup" not in kinds
    assert all(i["metadata"]["annotations"]["helm.sh/resource-policy"] == "keep" for i in made)


@pytest.mark.slow
def test_policies_work_once_their_definitions_appear(make_lab):
    lab = make_lab(control="api", nodes=1)
    client, outside = lab.add_pod("shop/client", "node1"), lab.address("outside")
    serve(lab, "outside", 80)
    reaches(lab, client, outside, 80)
    lab.install_cilium_crds()
    lab.apply(cilium_policy("closed", egress=[{}]))
    blocked(lab, client, outside, 80)
