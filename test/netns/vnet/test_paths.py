"""ipam: vnet, with pods in the node's subnet: what each end sees, and what the pool holds."""

import pytest
from scapy.layers.inet import IP, TCP, UDP
from scapy.layers.inet6 import IPv6

from traffic import Capture, blocked, http_get, ping, probe, reaches, send_raw, serve, transfer
from weftlab import manifests, plan, wait_for

pytestmark = pytest.mark.lab(control="files", ipam="vnet", dual_stack=True, vnet_addresses=6)

PORT = 8080
NETWORK = "/metadata/instance/network?api-version=2021-01-01"


@pytest.fixture(scope="module")
def pods(lab):
    lab.add_host("internet", plan.INTERNET)
    made = [
        lab.add_pod("shop/client", "node1", labels={"app": "client"}),
        lab.add_pod("shop/web", "node2", labels={"app": "web"}),
    ]
    for host in (*made, "outside", "internet", "node1", "node2"):
        serve(lab, host, PORT)
    return made


def test_the_pool_is_the_secondary_addresses(lab, pods):
    pool = lab.weft("node1", "ipam")
    secondary = [a for family in (4, 6) for a in plan.vnet_pod_addresses("node1", family, 6)]
    assert (pool["mode"], pool["source"], pool["problems"]) == ("vnet", "imds", [])
    assert sorted(block["cidr"].split("/")[0] for block in pool["blocks"]) == sorted(secondary)
    assert set(pods[0].addresses) < set(secondary)


def test_an_address_that_the_host_takes_leaves_the_pool(lab):
    def offered():
        return f"{address}/32" in [block["cidr"] for block in lab.weft("node1", "ipam")["blocks"]]

    address = plan.vnet_pod_addresses("node1", 4, 6)[-1]
    lab.configure("node1", [f"address add {address}/16 dev eth0"])
    wait_for(lambda: not offered(), "the pool to shrink")
    lab.configure("node1", [f"address del {address}/16 dev eth0"])
    wait_for(offered, "the pool to grow")


def test_everyone_in_the_vnet_sees_own_addresses(lab, pods, family, protocol):
    client, web = pods
    for other in (web, "outside", "node1", "node2"):
        for source, target in ((client, other), (other, client)):
            reply = reaches(lab, source, lab.address(target, family), PORT, protocol)
            assert (reply.backend, reply.source) == (str(target), lab.address(source, family))


@pytest.mark.parametrize(("nic", "pod"), [(62780, 62780), (196608, 65536)])
def test_a_pod_makes_no_batches_that_the_nic_would_refuse(lab, nic, pod):
    lab.defer(lambda: lab.configure("node1", ["link set eth0 gso_max_size 65536"]))
    lab.configure("node1", [f"link set eth0 gso_max_size {nic}"])
    sender = lab.add_pod("shop/sender", "node1")
    shown = lab.run(sender, "ip", "-details", "link", "show", "eth0").stdout
    assert f"gso_max_size {pod} " in shown


def test_packets_are_plain_and_have_the_full_mtu(lab, pods, family):
    client, web = pods
    layer, headers = (IP, 28) if family == 4 else (IPv6, 48)
    assert lab.ip(client, "link show eth0")[0]["mtu"] == 1500
    assert "weft0" not in [link["ifname"] for link in lab.ip("node1", "link")]
    with Capture(lab, "fabric", "node1-eth0") as capture:
        assert probe(lab, client, web.address(family), PORT, "udp", size=1500 - headers)
        packet = capture.wait(lambda p: UDP in p and p[UDP].dport == PORT)
    assert (packet[layer].src, packet[layer].dst) == (client.address(family), web.address(family))
    assert len(packet[layer]) == 1500
    transfer(lab, client, web.address(family), PORT, 1 << 20)


def test_traffic_beyond_the_ranges_is_masqueraded(lab, pods, family, protocol):
    reply = reaches(lab, pods[0], lab.address("internet", family), PORT, protocol)
    assert reply.source == lab.address("node1", family)


def test_the_ranges_are_configured_but_always_hold_the_subnet(lab, pods, family):
    client, web = pods
    lab.restart_agent("node1", {"vnet.ranges": "203.0.113.0/24,2001:db8::/32"})
    for target, seen_as in (("internet", client), ("outside", "node1"), (web, client)):
        reply = reaches(lab, client, lab.address(target, family), PORT)
        assert reply.source == lab.address(seen_as, family)


def test_imds_answers_a_pod_even_if_a_range_covers_it(lab, pods):
    lab.restart_agent("node1", {"vnet.ranges": "0.0.0.0/0"})
    assert reaches(lab, pods[0], plan.INTERNET[0], PORT).source == pods[0].address()
    wait_for(
        lambda: http_get(lab, pods[0], plan.IMDS, 80, NETWORK, {"Metadata": "true"})[0] == 200,
        "IMDS to answer",
    )


def test_a_packet_for_an_unused_address_is_dropped_not_bounced(lab, pods, family):
    def drops():
        return lab.metrics("node2").value(
            "weft_dropped_packets_total", reason="STALE_OR_UNROUTABLE_IP"
        )

    layer = IP if family == 4 else IPv6
    unused, before = plan.vnet_pod_addresses("node2", family, 6)[-1], drops()
    with Capture(lab, "fabric", "node2-eth0") as capture:
        for flags in ("S", "A"):
            header = layer(src=lab.address("outside", family), dst=unused)
            send_raw(lab, "outside", header / TCP(dport=9, flags=flags))
        wait_for(lambda: drops() == before + 2, "both drops")
        assert ping(lab, "outside", pods[1].address(family))
        assert len([p for p in capture.packets() if TCP in p and p[layer].dst == unused]) == 2


def test_a_service_keeps_a_pods_address_and_serves_node_ports(lab, pods, family, protocol):
    client, web = pods
    ports = [(80, PORT, protocol.upper())]
    spec = {"type": "NodePort", "ipFamilyPolicy": "PreferDualStack"}
    lab.apply(manifests.service("shop/web", {"app": "web"}, ports, **spec))
    for source in (client, "node1"):
        reply = reaches(lab, source, lab.cluster_ip("shop/web", family), 80, protocol)
        assert (reply.backend, reply.source) == (web.name, lab.address(source, family))
    node = lab.address("node1", family)
    reply = reaches(lab, "outside", node, lab.node_port("shop/web"), protocol)
    assert (reply.backend, reply.source) == (web.name, node)


def test_the_load_balancers_probes_reach_a_backend_on_another_node(lab, pods):
    """Those for IPv6 come from a link-local address."""
    spec = {"type": "LoadBalancer", "ipFamilyPolicy": "PreferDualStack"}
    lab.apply(manifests.service("shop/probed", {"app": "web"}, [(80, PORT)], **spec))
    balancer = lab.load_balancer("shop/probed")
    wait_for(lambda: balancer.probe() == lab.nodes, "the probes to pass")


def test_policy_tells_pods_from_their_neighbours_in_the_subnet(lab, pods, family):
    client, web = pods
    rule = {"from": [{"podSelector": {"matchLabels": {"app": "client"}}}]}
    lab.apply(manifests.network_policy("shop/only", podSelector={}, ingress=[rule]))
    for stranger in ("outside", "node1"):
        blocked(lab, stranger, web.address(family), PORT)
    assert probe(lab, client, web.address(family), PORT)
    assert probe(lab, "node2", web.address(family), PORT)


def test_flows_name_pods_at_both_nodes(lab, pods, family):
    client, web = pods
    port = reaches(lab, client, web.address(family), PORT).local_port

    def ends(node):
        return [
            (flow["source"]["pod_name"], flow["destination"]["pod_name"])
            for flow in (record.get("flow", record) for record in lab.flows(node, "--last", 100))
            if flow.get("l4", {}).get("TCP", {}).get("source_port") == port
        ]

    for node in ("node1", "node2"):
        assert wait_for(lambda node=node: ends(node), "the flow")[0] == ("client", "web")
