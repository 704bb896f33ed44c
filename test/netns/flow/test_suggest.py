"""Suggested policies allow exactly the traffic that was seen."""

import itertools

import pytest
import yaml

from flow_tools import offline, pod_end, record, wait_until_known
from traffic import blocked, probe_all, reaches, serve
from weftlab import manifests, wait_for

pytestmark = pytest.mark.lab(control="api", dual_stack=True)

PODS = {
    "shop/web": ("node1", {"app": "web", "pod-template-hash": "a"}),
    "shop/canary": ("node2", {"app": "web", "track": "no"}),
    "shop/cart": ("node1", {"app": "cart", "version": "1.0"}),
    "shop/bare": ("node2", {}),
    "data/db": ("node2", {"app": "web"}),
}
PORTS = [(80, "tcp"), (80, "udp"), (81, "tcp")]
SEEN = {
    ("outside", "shop/web", 80, "tcp"),
    ("shop/web", "shop/cart", 80, "tcp"),
    ("shop/web", "shop/cart", 80, "udp"),
    ("shop/canary", "shop/cart", 81, "tcp"),
    ("shop/cart", "data/db", 81, "tcp"),
    ("shop/bare", "data/db", 80, "udp"),
    ("shop/cart", "outside", 80, "tcp"),
}


def test_applied_suggestions_allow_exactly_what_was_seen(lab):
    pods = {name: lab.add_pod(name, node, labels) for name, (node, labels) in PODS.items()}
    for host in (*pods, "outside"):
        serve(lab, host, 80, 81)
    selector = {"pod-template-hash": "a"}
    ports = [(8080, 80), (8080, 80, "UDP"), 81]
    spec = {"type": "NodePort", "ipFamilyPolicy": "PreferDualStack"}
    lab.apply(manifests.service("shop/web", selector, ports, **spec))
    wait_until_known(lab, *pods.values())

    def target(source, destination, port, protocol, family):
        if source == "outside":
            node_port = lab.node_port("shop/web", PORTS.index((port, protocol)))
            return source, lab.address("node1", family), node_port, protocol
        return source, lab.address(destination, family), port, protocol

    # Let out by the client's node and dropped by the server's: this one must stay denied.
    rule = {"from": [{"podSelector": {"matchLabels": {"app": "none"}}}]}
    earlier = manifests.network_policy("data/earlier", podSelector={}, ingress=[rule])
    lab.apply(earlier)
    wait_for(lambda: lab.weft("node2", "status")["modules"]["policy"]["selectedPods"], "policy")
    blocked(lab, "shop/web", pods["data/db"].address(), 80)
    lab.delete(earlier)
    for connection, family in itertools.product(SEEN, lab.families):
        reaches(lab, *target(*connection, family))

    lines = [line for node in lab.nodes for line in lab.flows(node, "--all")]
    text = offline("policy", "suggest", lines=lines).stdout
    lab.kubectl("apply", "--validate=strict", "-f", "-", input=text)
    assert len(list(yaml.safe_load_all(text))) == len(PODS)

    pairs = [*itertools.permutations(pods, 2), *((pod, "outside") for pod in pods)]
    every = [(*pair, *port) for pair in [*pairs, ("outside", "shop/web")] for port in PORTS]

    def exact(family):
        replies = probe_all(lab, [target(*connection, family) for connection in every])
        assert set(itertools.compress(every, replies)) == SEEN
        return True

    for family in lab.families:
        wait_for(lambda f=family: exact(f), "only the seen traffic to pass")

    successor = lab.add_pod("shop/web-next", "node2", {"app": "web", "pod-template-hash": "b"})
    reaches(lab, successor, pods["shop/cart"].address(), 80)


def suggest(lines, *options):
    text = offline("policy", "suggest", *options, lines=lines).stdout
    return {item["metadata"]["name"]: item for item in yaml.safe_load_all(text)}


def test_only_pods_whose_node_reported_get_a_policy():
    web, dns = pod_end("shop/web", app="web"), pod_end("kube-system/dns", app="dns")
    remote = record(web, pod_end("shop/db", app="db"), trace_observation_point="TO_OVERLAY")
    lines = [remote, record(web, dns, ports=(40001, 53))]
    assert list(suggest(lines)) == ["web-observed"]
    assert list(suggest(lines, "-n", "kube-system")) == ["dns-observed"]
    assert "no traffic" in offline("policy", "suggest", check=False).stderr


def test_a_pod_that_one_node_could_not_name_is_still_selected_by_label():
    web, db = pod_end("shop/web", app="web"), pod_end("shop/db", app="db")
    lines = [
        record({}, db, node_name="node2", traffic_direction="INGRESS"),
        record(web, db, trace_observation_point="TO_OVERLAY"),
    ]
    [rule] = suggest(lines)["db-observed"]["spec"]["ingress"]
    assert rule["from"] == [{"podSelector": {"matchLabels": {"app": "web"}}}]


def test_odd_text_cannot_add_to_the_yaml():
    value = 'x"\n  hostile: {#\u2028'
    source = pod_end("shop/We b: {", app=value)
    line = record(source, {}, destination_names=["a\u2028      - {}\n"])
    [policy] = suggest([line]).values()
    assert policy["metadata"]["name"] == "e-b----observed"
    assert list(policy["spec"]["podSelector"]["matchLabels"]) == ["app"]
    assert policy["spec"]["egress"][0]["to"] == [{"ipBlock": {"cidr": "10.0.0.2/32"}}]
