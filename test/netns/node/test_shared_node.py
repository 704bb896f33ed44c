"""Other software's netfilter rules, pods that route for others, and what no pod can reach."""

import ipaddress
import json
import shutil
import socket

import pytest

from overlay import PORT, dropped, populate, problems, send
from policy_tools import explain
from sandboxes import RECORDS
from tables import PINS
from traffic import REFUSED, Capture, Stream, blocked, http_get, probe, reaches, serve, transfer
from weftlab import manifests, plan, wait_for

LINK_LOCAL = {4: "169.254.20.10", 6: "fe80::1"}
ADDED = {4: "198.51.100.7", 6: "2001:db8:51::7"}
OFFICE = {4: "192.168.7.0/24", 6: "fd00:7::/64"}
LAPTOP = {4: "192.168.7.5", 6: "fd00:7::5"}
BRANCH = {4: "192.168.8.5", 6: "fd00:8::5"}
BRANCH_RANGES = ["192.168.8.0/24", "fd00:8::/64"]
UNALLOCATED = {4: "10.96.200.200", 6: "fd00:96::c8c8"}

SETTINGS = {
    "viaHost": f"198.51.100.0/24,2001:db8:51::/64,{plan.OUTSIDE[0]}/32,{plan.OUTSIDE[1]}/128",
    "vnet.ranges": plan.NODE_SUBNET[0],
    "gateways": [
        {"namespace": "vpn", "podLabels": {"app": "vpn"}, "ranges": list(OFFICE.values())},
        {
            "namespace": "vpn",
            "podLabels": {"app": "branch"},
            "ranges": BRANCH_RANGES,
            "routed": True,
        },
    ],
}


@pytest.fixture(scope="module", params=["overlay", "vnet"])
def lab(request, module_lab):
    lab = module_lab(control="files", dual_stack=True, ipam=request.param, settings=SETTINGS)
    populate(lab)
    return lab


def nft(lab, rules):
    lab.defer(lambda: lab.run("node1", "nft", "flush ruleset"))
    lab.run("node1", "nft", "-f", "-", input=rules)


def redirect(lab, address, target, port=PORT):
    """What an identity agent or a DNS cache does on its node."""
    ip = "ip" if plan.family_of(address) == 4 else "ip6"
    nft(
        lab,
        f"""flush ruleset
        table {ip} agent {{ chain catch {{
            type nat hook prerouting priority dstnat
            {ip} daddr {address} meta l4proto {{ tcp, udp }} dnat to {plan.with_port(target, port)}
        }}; }}
        """,
    )


@pytest.mark.parametrize("target", ["node1", "net/near", "net/far", "node2", "outside"])
def test_a_foreign_dnat_rule_catches_pods(lab, target, family):
    seen_as = lab.address("node1" if target == "outside" else "net/a", family)
    for address in LINK_LOCAL[family], ADDED[family]:
        redirect(lab, address, lab.address(target, family))
        for protocol in "tcp", "udp":
            with Stream(lab, "net/a", address, 80, protocol) as stream:
                with lab.netns("net/a"):
                    stream.peer += (0, socket.if_nametoindex("eth0")) if family == 6 else ()
                reply = stream.exchange(20)
            assert (reply.backend, reply.source) == (target, seen_as), (address, protocol)


def test_what_no_rule_catches_is_masqueraded(lab, family):
    outside = lab.address("outside", family)
    chain = "type filter hook forward priority 0; ct state established counter;"
    nft(lab, f"table inet watch {{ chain count {{ {chain} }}; }}")
    assert reaches(lab, "net/a", outside, PORT).source == lab.address("node1", family)
    assert "packets 0 " not in lab.run("node1", "nft", "list ruleset").stdout
    transfer(lab, "net/a", outside, PORT, 1 << 20)
    path = "/metadata/instance/network?api-version=2021-02-01"
    assert http_get(lab, "net/a", plan.IMDS, 80, path, {"Metadata": "true"}, 20)[0] == 200


def test_a_foreign_rule_leads_past_no_block_or_policy(lab, family):
    redirect(lab, LINK_LOCAL[4], plan.WIRESERVER, 80)
    with dropped(lab, "node1", "WIRESERVER_BLOCKED"):
        assert not probe(lab, "net/a", LINK_LOCAL[4], 80, timeout=0.1)

    def allow(*addresses):
        peers = [{"ipBlock": {"cidr": str(ipaddress.ip_network(each))}} for each in addresses]
        lab.apply(
            manifests.network_policy("net/out", policyTypes=["Egress"], egress=[{"to": peers}])
        )

    original, target = ADDED[family], lab.address("net/far", family)
    redirect(lab, original, target)
    for only in original, target:
        allow(original, target)
        reaches(lab, "net/a", original, 80)
        allow(only)
        with dropped(lab, "node1", "POLICY_DENIED"):
            blocked(lab, "net/a", original, 80, timeout=0.2)
    lab.delete(manifests.network_policy("net/out"))
    reaches(lab, "net/a", original, 80)


def add_gateway(lab, name, node, app="vpn", addresses=LAPTOP):
    """The pod holds the addresses itself, in place of a machine at the far end of its VPN."""
    pod = lab.add_pod(name, node, labels={"app": app})
    lab.configure(pod, [f"address add {address} dev lo" for address in addresses.values()])
    serve(lab, pod, PORT)
    return pod


def test_a_gateway_sends_from_its_range(lab, family, protocol):
    gateway, laptop = add_gateway(lab, "vpn/one", "node1"), LAPTOP[family]
    across = laptop if lab.options.ipam == "overlay" else gateway.address(family)
    expected = {
        "net/near": laptop,
        "node1": laptop,
        "net/far": across,
        "node2": across,
        "outside": lab.address("node1", family),
    }
    for host, source in expected.items():
        reply = reaches(lab, gateway, lab.address(host, family), PORT, protocol, source=laptop)
        assert (reply.backend, reply.source) == (host, source)
        if source == laptop:
            reply = reaches(lab, host, laptop, PORT, protocol, backend=gateway)
            assert reply.source == lab.address(host, family)


def test_explain_applies_a_gateways_rules_to_its_range(lab):
    def verdict(source, destination):
        ends = "--from", source, "--to", destination, "--port", str(PORT), "-o", "json"
        answer = json.loads(lab.run("node1", "weft", "explain", *ends, check=False).stdout)
        return answer.get("reason", answer["verdict"])

    def verdicts():
        return verdict(LAPTOP[4], "net/near"), verdict("net/near", LAPTOP[4])

    wait_for(lambda: verdicts() == ("INVALID_SOURCE_IP", "STALE_OR_UNROUTABLE_IP"), "no gateway")
    add_gateway(lab, "vpn/one", "node1")
    wait_for(lambda: verdicts() == ("FORWARDED", "FORWARDED"), "the gateway")
    across = "FORWARDED" if lab.options.ipam == "overlay" else "STALE_OR_UNROUTABLE_IP"
    assert verdict("net/far", LAPTOP[4]) == across
    lab.apply(manifests.network_policy("vpn/closed", policyTypes=["Egress"]))
    wait_for(lambda: verdicts() == ("POLICY_DENIED", "FORWARDED"), "its egress rules")
    lab.apply(manifests.network_policy("vpn/closed", policyTypes=["Ingress"]))
    wait_for(lambda: verdicts() == ("FORWARDED", "POLICY_DENIED"), "its ingress rules")
    blocked(lab, "net/near", LAPTOP[4], PORT)


def test_a_machine_behind_a_gateway_is_reached_over_a_narrower_link(lab, family):
    gateway = lab.add_pod("vpn/one", "node1", labels={"app": "vpn"})
    inside = {4: "192.168.7.1", 6: "fd00:7::1"}[family]
    length = ipaddress.ip_network(OFFICE[family]).prefixlen
    lab.create_host("laptop")
    lab.defer(lambda: lab.remove_host("laptop"))
    lab.sysctl(gateway, {"ipv4/ip_forward": 1, "ipv6/conf/all/forwarding": 1})
    link = f"link add vpn mtu 1300 type veth peer name vpn netns {lab.pause_pid('laptop')}"
    flags = f"dev vpn {'nodad' if family == 6 else ''}"
    lab.configure(gateway, [link, f"address add {inside}/{length} {flags}", "link set vpn up"])
    lab.configure(
        "laptop",
        [
            f"address add {LAPTOP[family]}/{length} {flags}",
            "link set vpn up",
            f"route add default via {inside}",
        ],
    )

    # The laptop's own MTU is the usual one, so the far pod must learn the link's from the gateway.
    far = lab.address("net/far", family)
    reaches(lab, "laptop", far, PORT)
    transfer(lab, "laptop", far, PORT, 1 << 18)
    assert (
        "mtu 1300"
        in lab.run(
            "net/far", "ip", "route", "get", probe(lab, "laptop", far, PORT, timeout=20).source
        ).stdout
    )


def test_the_range_follows_its_pod_and_policy_holds(lab, family):
    near, laptop = lab.address("net/near", family), LAPTOP[family]
    impostor = add_gateway(lab, "net/impostor", "node1")
    first = add_gateway(lab, "vpn/one", "node2")
    second = add_gateway(lab, "vpn/two", "node1")
    reaches(lab, first, near, PORT, source=laptop)
    for pod in impostor, second:
        with dropped(lab, "node1", "INVALID_SOURCE_IP"):
            assert not probe(lab, pod, near, PORT, source=laptop, timeout=0.1)
    lab.delete_pod(first)
    assert reaches(lab, second, near, PORT, source=laptop).source == laptop

    for namespace, direction in ("vpn", "Egress"), ("net", "Ingress"):
        policy = manifests.network_policy(f"{namespace}/closed", policyTypes=[direction])
        lab.apply(policy)
        with dropped(lab, "node1", "POLICY_DENIED"):
            blocked(lab, second, near, PORT, source=laptop, timeout=0.2)
        lab.delete(policy)
        reaches(lab, second, near, PORT, source=laptop)


def test_a_range_that_the_vnet_routes_keeps_its_addresses(lab, family):
    lab.fabric.assign("node1", *BRANCH_RANGES)
    lab.defer(lambda: lab.fabric.unassign("node1", *BRANCH_RANGES))
    gateway, far = (
        add_gateway(lab, "vpn/branch", "node1", "branch", BRANCH),
        lab.address("net/far", family),
    )
    assert reaches(lab, gateway, far, PORT, source=BRANCH[family]).source == BRANCH[family]
    assert reaches(lab, "net/far", BRANCH[family], PORT).source == far


def test_a_gateway_outlasts_a_restart_and_loses_a_range_that_is_withdrawn(lab):
    gateway, host = add_gateway(lab, "vpn/one", "node1"), lab.address("node1")
    reaches(lab, gateway, host, PORT, source=LAPTOP[4])
    lab.configure("node1", [f"route del {OFFICE[4]}"])
    reaches(lab, gateway, host, PORT, source=LAPTOP[4])
    with Stream(lab, gateway, lab.address("net/far"), PORT, "udp", LAPTOP[4]) as stream:
        stream.start(timeout=10)
        lab.restart_agent("node1")
        stream.advance()
        assert all(stream.stop())

    greedy = {**SETTINGS["gateways"][0], "ranges": ["10.0.0.0/8"]}
    lab.restart_agent("node1", {"gateways": [greedy]})
    assert "10.0.0.0/8 is not given to its gateway" in problems(lab, "node1")
    assert lab.ip("node1", f"route show {OFFICE[4]}") == []
    lab.configure(gateway, ["address add 10.1.2.3 dev lo"])
    for source in LAPTOP[4], "10.1.2.3":
        with dropped(lab, "node1", "INVALID_SOURCE_IP"):
            assert not probe(lab, gateway, host, PORT, source=source, timeout=0.1)


def test_an_unallocated_service_address_is_refused(lab, family):
    ranges = {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "ServiceCIDR",
        "metadata": {"name": "kubernetes"},
        "spec": {"cidrs": list(plan.SERVICE_RANGES)},
    }
    address = UNALLOCATED[family]
    lab.apply(ranges)
    blocked(lab, "net/a", address, 80, outcome=REFUSED, timeout=0.2)
    with Capture(lab, "fabric", "node1-eth0") as wire:
        for client in "net/a", "node1":
            for protocol in "tcp", "udp":
                with dropped(lab, "node1", "SERVICE_NOT_FOUND"):
                    assert probe(lab, client, address, 81, protocol, 20).outcome == REFUSED
    assert [p for p in wire.packets() if getattr(p.payload, "dst", None) == address] == []
    assert explain(lab, "node1", "net/a", address, 80)["reason"] == "SERVICE_NOT_FOUND"
    lab.delete(ranges)
    blocked(lab, "net/a", address, 80, timeout=0.2)


def test_multicast_is_counted_and_a_pods_routine_chatter_is_not(lab):
    def count():
        return lab.metrics("node1").value(
            "weft_dropped_packets_total", reason="MULTICAST_UNSUPPORTED"
        )

    before = count()
    pod = lab.add_pod("net/chatty", "node1")
    with Capture(lab, pod) as link:
        lab.sysctl(pod, {"ipv6/conf/eth0/accept_dad": 1})
        joins = ["address add ff05::5 dev eth0 autojoin", "address add 239.1.1.1 dev eth0 autojoin"]
        lab.configure(pod, ["address add fe80::99/64 dev eth0", *joins])
        link.wait(lambda packet: packet.haslayer("ICMPv6ND_NS") and packet.payload.src == "::")
        link.wait(lambda packet: packet.haslayer("ICMPv6MLReport2"))
        link.wait(lambda packet: getattr(packet.payload, "proto", None) == socket.IPPROTO_IGMP)
    for group in "224.0.0.251", "ff05::fb":
        send(lab, pod, group, 5353, b"anyone?")
    wait_for(lambda: count() >= before + 2, "both drops")
    assert count() == before + 2


def test_a_range_of_one_address_is_not_adopted_as_the_pods_own(lab):
    single = {"gateways": [{**SETTINGS["gateways"][0], "ranges": ["10.1.2.3/32"]}]}
    gateway = lab.add_pod("vpn/one", "node1", labels={"app": "vpn"})
    lab.restart_agent("node1", single)
    wait_for(lambda: lab.ip("node1", "route show 10.1.2.3"), "the host's route")
    lab.kill_agent("node1")
    shutil.rmtree(lab.path("node1", RECORDS))
    lab.run("node1", "rm", f"{PINS}/weft_endpoints")
    lab.start_agent("node1", single)
    reaches(lab, gateway, lab.address("net/near"), PORT)
