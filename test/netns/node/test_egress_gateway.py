"""CiliumEgressGatewayPolicy. Pods are on node1, and node2 and node3 are the gateways."""

import time
import types

import pytest

from egress_tools import (
    FAILOVER_S,
    apply_everywhere,
    by,
    cut_off,
    egress_policy,
    fail_over,
    gateway,
    gateway_states,
    is_silent,
    leaves_from,
    spread_pods,
)
from flow_tools import wait_for_flow
from overlay import PORT, TUNNEL_PORT, connected, dropped, problems, send, tunnelled
from overlay import datagram as ip_datagram
from service_helpers import service, slices
from traffic import REFUSED, Capture, Stream, ping, probe, reaches, serve, transfer
from weftlab import manifests, plan, wait_for

SELECTED = {"app": "billing"}
SPARE_ADDRESS = "10.224.0.200"


@pytest.fixture(scope="module", params=["overlay", pytest.param("vnet", marks=pytest.mark.slow)])
def lab(request, module_lab):
    return module_lab(control="files", nodes=3, dual_stack=True, ipam=request.param)


@pytest.fixture(scope="module")
def hosts(lab):
    with lab.scope():
        made = types.SimpleNamespace(
            pod=lab.add_pod("shop/billing", "node1", SELECTED),
            other=lab.add_pod("shop/other", "node1"),
            far=lab.add_pod("shop/far", "node2", SELECTED),
        )
        apply_everywhere(lab, egress_policy("billing", SELECTED, gateway("node2")))
        for host in (made.far, "node3", "control"):
            serve(lab, host, PORT)
        made.server = serve(lab, "outside", PORT)
        connected(lab, made.other, made.far)
        for family in lab.families:
            by(lab, made.pod, "node2", family)
        yield made


def directly(lab, pod, server="outside", family=4):
    source = lab.address(pod if lab.options.ipam == "vnet" else pod.node, family)
    return leaves_from(lab, pod, lab.address(server, family), PORT, source)


def new_pod(lab, name, *gateways, **spec):
    """A pod with a policy of its own."""
    apply_everywhere(lab, egress_policy(name, {"app": name}, *gateways, **spec))
    return lab.add_pod(f"shop/{name}", "node1", {"app": name})


def loaded_features(lab, node):
    return lab.agent_request(node, "GET", "/v1/status")[1]["modules"]["datapath"]["loadedFeatures"]


def explain(lab, pod, address):
    return lab.weft("node1", "explain", "--from", pod.name, "--to", address, "--port", PORT)


def test_only_selected_pods_leave_from_the_gateway(lab, hosts, family, protocol):
    by(lab, hosts.pod, "node2", family, protocol)
    by(lab, hosts.far, "node2", family, protocol)
    directly(lab, hosts.other, family=family)


def test_the_gateways_flow_record_has_the_new_address(lab, hosts):
    port = by(lab, hosts.pod, "node2").local_port
    flow = wait_for_flow(lab, "node2", "--from-ip", hosts.pod.address(), "--from-port", port)
    assert flow["IP"]["source_xlated"] == lab.address("node2")


def test_streams_pings_fragments_and_errors_pass(lab, hosts, family):
    outside = lab.address("outside", family)
    transfer(lab, hosts.pod, outside, PORT, 1 << 20)
    assert ping(lab, hosts.pod, outside)
    assert probe(lab, hosts.pod, outside, PORT + 1, "udp").outcome == REFUSED
    reply = reaches(lab, hosts.pod, outside, PORT, "udp", size=4000)
    assert reply.source == lab.address("node2", family)


def test_the_server_is_told_a_segment_size_that_fits_the_tunnel(lab, hosts, family):
    with Capture(lab, "outside") as capture:
        by(lab, hosts.pod, "node2", family)
        syn = capture.wait(lambda packet: packet.haslayer("TCP") and packet["TCP"].flags == "S")
    assert dict(syn["TCP"].options)["MSS"] == {4: 1410, 6: 1390}[family]


def test_the_cluster_and_the_platform_are_reached_directly(lab, hosts, family):
    reply = reaches(lab, hosts.pod, hosts.far.address(family), PORT)
    assert reply.source == hosts.pod.address(family)
    reply = reaches(lab, hosts.pod, lab.address("node3", family), PORT)
    assert reply.source == hosts.pod.address(family)
    with Capture(lab, "node1") as capture:
        send(lab, hosts.pod, plan.WIRESERVER, 53, b"query")
        capture.wait(lambda packet: packet.haslayer("IP") and packet["IP"].dst == plan.WIRESERVER)


def test_a_service_whose_backend_is_outside_takes_the_gateway(lab, hosts):
    ports = [(80, PORT, "TCP")]
    lab.apply([service("shop/db", ports), *slices(lab, "shop/db", ["outside"], ports)])
    leaves_from(lab, hosts.pod, lab.cluster_ip("shop/db"), 80, lab.address("node2"))


def test_a_new_pods_first_packet_takes_the_gateway(lab, hosts):
    """Its address is in no Pod's status, so the gateway cannot have heard of it."""
    pod = lab.add_pod("shop/new", "node1", SELECTED, publish=False)
    for family in lab.families:
        reply = probe(lab, pod, lab.address("outside", family), PORT, "udp", timeout=20)
        assert reply.source == lab.address("node2", family)


def test_excluded_ranges_and_narrower_policies(lab, hosts):
    control = f"{lab.address('control')}/32"
    pod = new_pod(lab, "wide", gateway("node2"), excludedCIDRs=[control])
    by(lab, pod, "node2")
    directly(lab, pod, "control")
    narrow = [f"{lab.address('outside')}/32"]
    lab.apply(egress_policy("narrow", {"app": "wide"}, gateway("node3"), to=narrow))
    by(lab, pod, "node3")
    by(lab, pod, "node2", family=6)


def test_without_a_gateway_nothing_leaves_and_the_drop_has_a_name(lab, hosts):
    pod, outside = new_pod(lab, "lost", gateway("node9")), lab.address("outside")
    hosts.server.seen.clear()
    with dropped(lab, "node1", "NO_EGRESS_GATEWAY"):
        assert is_silent(lab, pod, outside, PORT)
    assert hosts.server.seen == []
    flow = wait_for_flow(lab, "node1", "--drop-reason-desc", "NO_EGRESS_GATEWAY")
    assert flow["source"]["pod_name"] == "lost"
    assert "lost drops its traffic: no node is selected" in problems(lab, "node1")
    assert (
        lab.metrics("node1").value("weft_egress_gateways", policy="billing", state="answers") == 1
    )
    assert explain(lab, pod, outside)["reason"] == "NO_EGRESS_GATEWAY"


@pytest.mark.parametrize("node", ["node2", "node9"])
def test_network_policy_comes_first(lab, hosts, node):
    selector = {"matchLabels": {"app": "denied"}}
    lab.apply(manifests.network_policy("shop/none", podSelector=selector, policyTypes=["Egress"]))
    pod = new_pod(lab, "denied", gateway(node))
    with dropped(lab, "node1", "POLICY_DENIED"):
        assert is_silent(lab, pod, lab.address("outside"), PORT)
    assert explain(lab, pod, lab.address("outside"))["reason"] == "POLICY_DENIED"


def test_an_address_of_its_own_is_used_once_the_gateway_has_it(lab, hosts):
    outside = lab.address("outside")
    policy = {"to": ["0.0.0.0/0"]}
    pod = new_pod(lab, "fixed", gateway("node2", "node3", egressIP=SPARE_ADDRESS), **policy)
    hosts.server.seen.clear()
    assert is_silent(lab, pod, outside, PORT)
    assert f"no interface has the address {SPARE_ADDRESS}" in problems(lab, "node3")

    lab.fabric.deliver("node3", SPARE_ADDRESS)
    lab.configure("node3", [f"address add {SPARE_ADDRESS}/32 dev eth0"])
    lab.defer(lambda: lab.configure("node3", [f"address del {SPARE_ADDRESS}/32 dev eth0"]))
    leaves_from(lab, pod, outside, PORT, SPARE_ADDRESS)
    assert {source for _, source, _ in hosts.server.seen} == {SPARE_ADDRESS}
    route = explain(lab, pod, outside)["paths"][0]["egressGateway"]
    assert route == {"policy": "fixed", "node": "node3", "address": SPARE_ADDRESS}

    # The pod's open flow follows it to another policy of the same gateway.
    apply_everywhere(lab, egress_policy("plain", {"app": "plain"}, gateway("node3")))
    with Stream(lab, pod, outside, PORT, "udp") as stream:
        assert stream.exchange().source == SPARE_ADDRESS
        lab.patch("Pod", pod.name, {"metadata": {"labels": {"app": "plain"}}})
        wait_for(lambda: stream.exchange(0.3).source == lab.address("node3"), "the new address")


@pytest.mark.parametrize("node", ["node1", "node3"])
def test_an_open_flow_follows_a_policy_that_comes_and_goes(lab, hosts, node):
    with Stream(lab, hosts.other, lab.address("outside"), PORT, "udp") as stream:
        before = stream.exchange().source
        selectors = [
            {
                "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "shop"}},
                "podSelector": {"matchExpressions": [{"key": "app", "operator": "DoesNotExist"}]},
                "nodeSelector": {"matchLabels": {"kubernetes.io/hostname": "node1"}},
            }
        ]
        policy = egress_policy("late", {}, gateway(node, interface="eth0"), selectors=selectors)
        apply_everywhere(lab, policy)
        wait_for(lambda: stream.exchange(0.3).source == lab.address(node), "the gateway")
        lab.delete(policy)
        wait_for(lambda: stream.exchange(0.3).source == before, "the direct way")


def test_explain_shows_the_route(lab, hosts):
    argv = ["--from", hosts.pod.name, "--to", lab.address("outside"), "--port", PORT]
    route = f"route: by the egress gateway node2, from {lab.address('node2')} (billing)"
    assert route in lab.run("node1", "weft", "explain", *argv).stdout
    assert route in lab.run("node1", "weft", "explain", "-f", lab.manifest_folder, *argv).stdout
    for address in (hosts.far.address(), lab.address("node3"), plan.WIRESERVER):
        assert "egressGateway" not in explain(lab, hosts.pod, address)["paths"][0]


def test_a_host_that_is_no_node_cannot_use_the_gateway(lab, hosts):
    outside = lab.address("outside")
    with Capture(lab, "node2") as capture:
        by(lab, hosts.pod, "node2", protocol="udp")
        real = capture.wait(lambda p: p.haslayer("VXLAN") and p["VXLAN"]["IP"].dst == outside)
    payload = tunnelled(ip_datagram(hosts.pod.address(), outside))
    hosts.server.seen.clear()
    with dropped(lab, "node2", "TUNNEL_SOURCE_MISMATCH"):
        header = bytes(real["VXLAN"])[:8]
        send(lab, "control", lab.address("node2"), TUNNEL_PORT, header + payload[8:])
    assert hosts.server.seen == []


def test_only_a_dead_gateways_pods_move_and_open_connections_stay(lab, hosts):
    fail_over(lab)
    assert lab.metrics("node1").value("weft_egress_gateways_lost_total") > 0


@pytest.mark.slow
def test_new_connections_leave_a_dead_gateway_while_their_own_agent_is_down(lab, hosts, family):
    moving, staying = spread_pods(lab)
    outside = lab.address("outside", family)
    survivor = Stream(lab, staying, outside, PORT).start(timeout=30)
    lab.kill_agent("node1")
    for protocol in ("udp", "tcp", "udp"):
        assert probe(lab, moving, outside, PORT, protocol).source == lab.address("node2", family)
        time.sleep(1)
    with cut_off(lab, "node2"):
        for protocol in ("tcp", "udp"):
            reply = probe(lab, moving, outside, PORT, protocol, timeout=FAILOVER_S)
            assert reply.source == lab.address("node3", family)
    assert all(survivor.advance()) and all(survivor.stop())
    with cut_off(lab, "node3"):
        by(lab, moving, "node2", family)


@pytest.mark.slow
def test_one_entry_means_its_first_live_node(lab, hosts):
    pod = new_pod(lab, "pool", gateway("node3", "node2"))
    by(lab, pod, "node2")
    with cut_off(lab, "node2"):
        by(lab, pod, "node3")
        with cut_off(lab, "node3"):
            wait_for(lambda: "pool drops its traffic: none of" in problems(lab, "node1"))
            with dropped(lab, "node1", "NO_EGRESS_GATEWAY"):
                assert is_silent(lab, pod, lab.address("outside"), PORT)
    by(lab, pod, "node2")


@pytest.mark.slow
@pytest.mark.parametrize("field", ["interface", "egressIP"])
def test_a_gateway_can_send_by_its_second_nic(lab, hosts, field):
    address = plan.pod_nic_addresses("node3")[0]
    lab.fabric.connect("node3", [address], "eth1")
    lab.defer(lambda: lab.fabric.disconnect("node3", "eth1"))
    lab.configure("node3", [f"route add default via {plan.GATEWAY[0]} dev eth1 onlink metric 999"])
    named = {field: "eth1" if field == "interface" else address}
    pod = new_pod(lab, "second", gateway("node3", **named), to=["0.0.0.0/0"])
    leaves_from(lab, pod, lab.address("outside"), PORT, address)
    transfer(lab, pod, lab.address("outside"), PORT, 1 << 20)


@pytest.mark.slow
def test_connections_outlast_an_outage_of_their_own_node(lab, hosts):
    streams = [Stream(lab, pod, lab.address("outside"), PORT) for pod in spread_pods(lab)]
    assert all(stream.exchange(10) for stream in streams)
    with cut_off(lab, "node1"):
        wait_for(lambda: set(gateway_states(lab, "node1", "both").values()) == {"silent"})
    assert all(stream.exchange(30) for stream in streams)


@pytest.mark.slow
def test_gateways_outlive_their_agents_and_a_handover(lab, hosts):
    outside = lab.address("outside")
    by(lab, hosts.pod, "node2")
    stream = Stream(lab, hosts.pod, outside, PORT).start(timeout=30)
    hosts.server.seen.clear()
    lab.kill_agent("node2")
    time.sleep(FAILOVER_S)
    assert gateway_states(lab, "node1", "billing") == {"node2": "answers"}
    lab.kill_agent("node1")
    assert probe(lab, hosts.pod, outside, PORT, timeout=10)
    for node in ("node1", "node2"):
        lab.start_agent(node, {"tables.exits": 64})
        assert probe(lab, hosts.pod, outside, PORT, timeout=10)
    assert all(stream.advance()) and all(stream.stop())
    assert {source for _, source, _ in hosts.server.seen} == {lab.address("node2")}
    lab.restart_agent("node1", {"egressGateway.enabled": False})
    directly(lab, hosts.pod)


@pytest.mark.slow
def test_a_pod_whose_ranges_do_not_fit_stays_inside(lab, hosts):
    lab.restart_agent("node1", {"tables.egress": 8})
    ranges = [f"192.0.2.{number}/32" for number in range(8)]
    pod = new_pod(lab, "many", gateway("node2"), to=[*ranges, f"{lab.address('outside')}/32"])
    with dropped(lab, "node1", "NO_EGRESS_GATEWAY"):
        assert is_silent(lab, pod, lab.address("outside"), PORT)
    assert "1 pods cannot reach the outside" in problems(lab, "node1")
    reaches(lab, pod, lab.address("node3"), PORT)
    by(lab, hosts.pod, "node2")
    lab.apply(egress_policy("many", {"app": "many"}, gateway("node2")))
    by(lab, pod, "node2")


@pytest.mark.slow
def test_the_first_policy_loads_the_code_for_gateways_and_a_restart_keeps_it(make_lab):
    lab = make_lab(control="files")
    outside, other = lab.address("outside"), lab.add_pod("shop/other", "node1")
    server = serve(lab, "outside", PORT)
    assert loaded_features(lab, "node1") == []
    stream = Stream(lab, other, outside, PORT, "udp").start(0.01, timeout=30)
    policy = egress_policy("first", SELECTED, gateway("node1"), to=[f"{outside}/32"])
    policy["spec"]["egressGateway"]["egressIP"] = SPARE_ADDRESS
    lab.fabric.deliver("node1", SPARE_ADDRESS)
    lab.configure("node1", [f"address add {SPARE_ADDRESS}/32 dev eth0"])
    lab.apply(policy)
    pod = lab.add_pod("shop/billing", "node1", SELECTED)
    assert probe(lab, pod, outside, PORT, "udp", timeout=20).source == SPARE_ADDRESS
    assert all(stream.advance()) and all(stream.stop())

    server.seen.clear()
    stream = Stream(lab, pod, outside, PORT, "udp").start(0.01, timeout=30)
    lab.restart_agent("node1")
    assert all(stream.advance()) and all(stream.stop())
    assert {source for _, source, _ in server.seen} == {SPARE_ADDRESS}
    assert loaded_features(lab, "node1") == ["egressGateway"]

    lab.delete(policy)
    directly(lab, pod)
    lab.restart_agent("node1")
    assert loaded_features(lab, "node1") == []


@pytest.mark.slow
def test_doctor_names_a_policy_without_a_gateway_and_uninstall_leaves_nothing(make_lab):
    lab = make_lab(control="files", ipam="vnet", nodes=1)
    new_pod(lab, "lost", gateway("node9"))
    assert "lost drops its traffic" in lab.run("node1", "weft", "doctor", check=False).stdout
    wait_for(lambda: "weft0" in lab.run("node1", "ip", "link").stdout, "the tunnel")
    lab.stop_agent("node1")
    lab.run("node1", "weft", "uninstall", "--disconnect-pods")
    assert "weft" not in lab.run("node1", "sh", "-c", "ip link; ls /sys/fs/bpf").stdout
    lab.agents.install_plugin("node1")
