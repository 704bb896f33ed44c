"""Pod subnets. node1 and node2 have a second NIC and the label; node3 has neither."""

import pytest

from traffic import Stream, blocked, http_get, reaches, resolve, serve, transfer
from weftlab import manifests, plan, wait_for

LABEL = {"example.com/pods": "apps"}
NETWORK = {"name": "apps", "nodeSelector": LABEL, "subnet": plan.POD_SUBNET[0]}
SETTINGS = {"vnet.podNetworks": [{**NETWORK, "subnetIPv6": plan.POD_SUBNET[1]}]}
PORT = 8080

pytestmark = pytest.mark.lab(
    control="api", ipam="vnet", dual_stack=True, nodes=3, vnet_addresses=6, settings=SETTINGS
)


def pool(lab, node):
    return lab.agent_request(node, "GET", "/v1/ipam")[1]


def offers(lab, node, nic):
    wanted = {a for family in (4, 6) for a in plan.vnet_pod_addresses(node, family, 6, nic)}
    return wanted <= {block["cidr"].split("/")[0] for block in pool(lab, node)["blocks"]}


def label(lab, node, value):
    lab.patch("Node", node, {"metadata": {"labels": dict.fromkeys(LABEL, value)}})


def rules(lab, node, family):
    return [rule for rule in lab.ip(node, f"-{family} rule") if 1190 <= rule["priority"] <= 1193]


def second_address(node, family):
    return plan.pick(plan.pod_nic_addresses(node), family, node)


@pytest.fixture(scope="module")
def pods(lab):
    lab.add_host("internet", plan.INTERNET)
    for node in ("node1", "node2"):
        lab.add_pod_nic(node)
        label(lab, node, "apps")
    for node in ("node1", "node2"):
        wait_for(lambda node=node: offers(lab, node, "eth1"), "the second NIC's addresses")
    made = [
        lab.add_pod("shop/client", "node1"),
        lab.add_pod("shop/web", "node2", labels={"app": "web"}),
        lab.add_pod("shop/plain", "node3"),
    ]
    for host in (*made, *lab.nodes, "outside", "internet"):
        serve(lab, host, PORT)
    return made


def test_only_selected_nodes_use_the_pod_subnet(pods, family):
    subnets = [str(plan.subnet_of(pod.address(family))) for pod in pods]
    pod_subnet, node_subnet = (
        plan.pick(s, family, "") for s in (plan.POD_SUBNET, plan.NODE_SUBNET)
    )
    assert subnets == [pod_subnet, pod_subnet, node_subnet]


def test_everyone_sees_own_addresses(lab, pods, family, protocol):
    """The fabric drops what leaves by a NIC that lacks its source, and rp_filter is strict."""
    client, *others = pods
    for other in (*others, *lab.nodes, "outside"):
        for source, target in ((client, other), (other, client)):
            reply = reaches(lab, source, lab.address(target, family), PORT, protocol)
            assert (reply.backend, reply.source) == (str(target), lab.address(source, family))
    transfer(lab, client, others[0].address(family), PORT, 1 << 20)


def test_the_pod_subnets_nsg_blocks_pods_but_not_their_node(lab, pods, family):
    """An NSG acts on the NICs of its subnet, whatever address a packet has."""
    ports = '{ "node1-eth1", "node2-eth1" }'
    denials = "\n".join(f"{side} {ports} tcp dport {PORT} drop" for side in ("iifname", "oifname"))
    table = (
        f"table inet pods {{\nchain nsg {{\ntype filter hook forward priority 0\n{denials}\n}}\n}}"
    )
    lab.run("fabric", "nft", "-f", "-", input=table + "\n")
    lab.defer(lambda: lab.run("fabric", "nft", "delete table inet pods"))
    for source, target in ((pods[0], "outside"), (pods[0], "internet"), ("outside", pods[0])):
        blocked(lab, source, lab.address(target, family), PORT)
        assert reaches(lab, source, lab.address(target, family), PORT, "udp")
    for source, target in (("node1", "outside"), ("node1", "internet"), ("outside", "node1")):
        assert reaches(lab, source, lab.address(target, family), PORT)


def test_the_host_answers_by_the_nic_that_was_asked(lab, pods, family):
    for source in (*pods, "outside", "node2", "node3"):
        assert reaches(lab, source, second_address("node1", family), PORT).backend == "node1"


def test_masquerade_uses_the_pod_nic_except_to_imds(lab, pods, family):
    reply = reaches(lab, pods[0], lab.address("internet", family), PORT)
    assert reply.source == second_address("node1", family)
    assert resolve(lab, pods[0], plan.WIRESERVER, "example.com") == [plan.OUTSIDE[0]]
    request = ("/metadata/instance/network?api-version=2021-01-01", {"Metadata": "true"})
    wait_for(lambda: http_get(lab, pods[0], plan.IMDS, 80, *request)[0] == 200, "IMDS to answer")


@pytest.mark.parametrize("policy", ["Cluster", "Local"])
def test_services_reach_the_pod_subnet(lab, pods, family, policy):
    spec = {"externalTrafficPolicy": policy, "ipFamilyPolicy": "PreferDualStack"}
    name = f"shop/web-{policy.lower()}{family}"
    lab.apply(manifests.service(name, {"app": "web"}, [(80, PORT)], type="LoadBalancer", **spec))
    for source in (*pods, *lab.nodes):
        reaches(lab, source, lab.cluster_ip(name, family), 80, backend="shop/web")

    balancer = lab.load_balancer(name)
    for node in lab.nodes if policy == "Cluster" else ["node2"]:
        balancer.use(node)
        seen_as = lab.address(node if policy == "Cluster" else "outside", family)
        for target in (
            (lab.address(node, family), lab.node_port(name)),
            (balancer.address(family), 80),
        ):
            reply = reaches(lab, "outside", *target)
            assert (reply.backend, reply.source) == ("shop/web", seen_as)


def test_a_selected_node_without_the_nic_says_so_and_does_not_fall_back(lab, pods):
    def events():
        items = lab.api.request("GET", "/api/v1/events?fieldSelector=reason=PodNICMissing")["items"]
        return [event for event in items if event["involvedObject"]["name"] == "node3"]

    message = "the pod network apps selects this node, which has no NIC in 10.228.0.0/16"
    label(lab, "node3", "apps")
    try:
        assert wait_for(events, "the Event")[0]["message"] == message
        assert message in lab.run("node3", "weft", "doctor", check=False).stdout
        done = lab.cni("node3", "ADD", container_id="x", netns=lab.add_sandbox("node3", "x"))
        assert done.returncode != 0
        assert message in done.stdout
        assert reaches(lab, "outside", pods[2].address(), PORT)
    finally:
        label(lab, "node3", None)
    wait_for(lambda: offers(lab, "node3", "eth0"), "the first NIC's addresses")


def test_pods_keep_their_nic_when_the_label_goes(lab, pods, family):
    label(lab, "node1", None)
    try:
        wait_for(lambda: offers(lab, "node1", "eth0"), "the first NIC's addresses")
        late = lab.add_pod(f"shop/late{family}", "node1")
        assert late.address() in plan.vnet_pod_addresses("node1", 4)
        for source, target in ((late, pods[0]), (late, pods[1]), (pods[0], "outside")):
            reply = reaches(lab, source, lab.address(target, family), PORT)
            assert reply.source == source.address(family)
    finally:
        label(lab, "node1", "apps")
    wait_for(lambda: offers(lab, "node1", "eth1"), "the second NIC's addresses")


@pytest.mark.parametrize("damage", ["rules", "routes", "flap"])
def test_the_steering_is_repaired_at_once(lab, pods, family, damage):
    def routes():
        tables = [rule["table"] for rule in before if rule["table"] != "main"]
        return [
            r["dst"] for t in tables for r in lab.ip("node1", f"-{family} route show table {t}")
        ]

    lab.restart_agent("node1", {"repairInterval": "1h", "vnet.refreshInterval": "1h"})
    before = rules(lab, "node1", family)
    routes_before = routes()
    assert [rule["priority"] for rule in before[-3:]] == [1191, 1192, 1193]
    lines = {
        "rules": [f"rule del priority {rule['priority']}" for rule in before],
        "routes": [f"route del default table {rule['table']}" for rule in before[-2:]],
        "flap": ["link set eth1 down", "link set eth1 up"],
    }
    lab.sysctl("node1", {"ipv6/conf/eth1/keep_addr_on_down": 1})
    lab.configure("node1", lines[damage], family)
    wait_for(lambda: (rules(lab, "node1", family), routes()) == (before, routes_before), "repair")
    assert lab.metrics("node1").value("weft_repairs_total", kind="route") > 0
    assert reaches(lab, pods[0], lab.address("outside", family), PORT)


def test_a_restart_disturbs_nothing(lab, pods):
    stream = Stream(lab, pods[0], pods[1].address(), PORT, "udp")
    stream.start()
    lab.restart_agent("node1")
    stream.advance()
    assert all(stream.stop())
    assert lab.metrics("node1").value("weft_repairs_total") == 0


def test_the_rules_go_with_the_pod_network_and_with_weft(lab):
    node = lab.add_node()
    lab.add_pod_nic(node)
    label(lab, node, "apps")
    wait_for(lambda: rules(lab, node, 4) and rules(lab, node, 6), "the rules")
    lab.restart_agent(node, {"vnet.podNetworks": None})
    assert rules(lab, node, 4) + rules(lab, node, 6) == []

    lab.restart_agent(node)
    assert rules(lab, node, 4)
    lab.stop_agent(node)
    lab.run(node, "weft", "uninstall")
    assert rules(lab, node, 4) + rules(lab, node, 6) == []
    tables = {route.get("table") for route in lab.ip(node, "route show table all")}
    assert tables <= {None, "local"}
