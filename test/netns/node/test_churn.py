"""Nodes that join, leave and change, and uplinks of other sizes and numbers."""

import socket

import pytest

from overlay import PORT, connected, dropped, mtu, populate, problems
from traffic import Stream, probe, reaches, serve, transfer
from weftlab import manifests, plan, wait_for

pytestmark = pytest.mark.lab(control="files", dual_stack=True)


@pytest.fixture(scope="module")
def pods(lab):
    return populate(lab)


@pytest.fixture
def fresh(make_lab):
    lab = make_lab(control="files", dual_stack=True)
    return lab, populate(lab)


def listed(lab, node="node1"):
    return {item["name"]: item for item in lab.weft(node, "nodes")["nodes"]}


def join_and_leave(lab, client):
    node = lab.add_node()
    pod = lab.add_pod("net/new", node)
    serve(lab, pod, PORT)
    connected(lab, client, pod)
    connected(lab, "node1", pod)
    connected(lab, pod, "node2")
    assert listed(lab)[node]["addresses"] == lab.addresses(node)
    assert len(listed(lab)[node]["blocks"]) == 2

    lab.remove_node(node)
    wait_for(lambda: node not in listed(lab), "the node to go")
    for address in pod.addresses:
        with dropped(lab, "node1", "STALE_OR_UNROUTABLE_IP"):
            assert not probe(lab, client, address, PORT, timeout=0.2)


def test_a_node_joins_leaves_and_is_replaced(lab, pods):
    stream = Stream(lab, pods.a, pods.far.address(), PORT, "udp").start(timeout=10)
    join_and_leave(lab, pods.a)
    join_and_leave(lab, pods.a)
    assert all(stream.stop())


def test_blocks_claimed_by_lease_are_routed(make_lab):
    lab = make_lab(control="api", dual_stack=True)
    assert "podCIDRs" not in lab.get("Node", "node1").get("spec", {})
    join_and_leave(lab, populate(lab).a)


def test_a_node_that_left_while_the_agent_was_down_is_pruned(lab, pods):
    node = lab.add_node()
    pod = lab.add_pod("net/new", node)
    serve(lab, pod, PORT)
    connected(lab, pods.a, pod)
    lab.stop_agent("node1")
    lab.remove_node(node)
    lab.start_agent("node1")
    with dropped(lab, "node1", "STALE_OR_UNROUTABLE_IP"):
        assert not probe(lab, pods.a, pod.address(), PORT, timeout=0.2)


def test_a_node_changes_address_under_open_connections(fresh):
    lab, pods = fresh
    streams = [Stream(lab, pods.a, address, PORT) for address in pods.far.addresses]
    assert all(stream.exchange(10) for stream in streams)

    lab.readdress_node("node2", "10.224.0.99", "fd00:224::99")
    assert all(stream.exchange(30) for stream in streams)
    for family in lab.families:
        new = lab.address("node2", family)
        assert reaches(lab, pods.a, new, PORT).source == pods.a.address(family)
        assert reaches(lab, "node2", pods.a.address(family), PORT).source == new
        assert reaches(lab, pods.far, lab.address("outside", family), PORT).source == new
    assert listed(lab)["node2"]["addresses"] == ["10.224.0.99", "fd00:224::99"]


def test_a_new_next_hop_is_followed_by_open_connections(fresh):
    lab, pods = fresh
    stream = Stream(lab, pods.a, pods.far.address(), PORT, "udp")
    assert stream.exchange(10)
    for mac, answered in [("12:34:56:00:00:01", False), (plan.GATEWAY_MAC, True)]:
        entry = f"{lab.address('node2')} dev eth0 lladdr {mac} nud permanent"
        lab.configure("node1", [f"neighbour replace {entry}"])
        wait_for(lambda wanted=answered: bool(stream.exchange(0.3)) == wanted, f"frames to {mac}")


def test_a_block_outside_the_pod_range_is_routed_too(lab, pods):
    def routed():
        return "172.20.0.0/24" in [
            route["dst"] for route in lab.ip("node1", "route show dev weft0")
        ]

    status = {"addresses": [{"type": "InternalIP", "address": "10.224.0.77"}]}
    node = manifests.new("Node", "odd", spec={"podCIDRs": ["172.20.0.0/24"]}, status=status)
    lab.apply(node)
    wait_for(routed, "the route")
    lab.delete(node)
    wait_for(lambda: not routed(), "the route to go")


def test_a_node_with_an_absurd_block_harms_nobody(lab, pods):
    status = {"addresses": [{"type": "InternalIP", "address": "10.224.0.77"}]}
    lab.apply(manifests.new("Node", "odd", spec={"podCIDRs": ["0.0.0.0/0"]}, status=status))
    wait_for(lambda: "node odd: 0.0.0.0/0 overlaps" in problems(lab, "node1"), "a report")
    assert "overlaps" in lab.run("node1", "weft", "nodes").stdout
    connected(lab, pods.a, "outside")
    connected(lab, "node1", "outside")


def test_a_full_route_table_is_reported_and_recovers(make_lab):
    lab = make_lab(control="files", settings={"tables.routes": 64})
    pods = populate(lab)
    crowd = [
        manifests.new(
            "Node",
            f"crowd{number}",
            spec={"podCIDRs": [f"10.244.{number}.0/24"]},
            status={"addresses": [{"type": "InternalIP", "address": f"10.224.9.{number}"}]},
        )
        for number in range(100, 140)
    ]
    lab.apply(crowd)
    wait_for(lambda: "weft_routes lacks some" in problems(lab, "node1"), "a report")
    connected(lab, pods.a, pods.far)

    lab.delete(crowd)
    wait_for(lambda: not problems(lab, "node1"), "the table to recover")
    pod = lab.add_pod("net/new", lab.add_node())
    serve(lab, pod, PORT)
    connected(lab, pods.a, pod)
    assert lab.metrics("node1").value("weft_repairs_total") == 0


def test_the_mtu_does_not_creep(lab, pods):
    lab.configure("node1", ["link add small mtu 1280 up type veth peer name small-end"])
    lab.defer(lambda: lab.configure("node1", ["link del small"]))
    lab.configure("node1", ["link set small-end up", "address add 192.168.9.1/24 dev small"])
    for number in range(10):
        lab.restart_agent("node1")
        assert mtu(lab, lab.add_pod(f"net/p{number}", "node1")) == 1450
    assert (mtu(lab, "node1"), mtu(lab, "node1", "weft0")) == (1500, 1450)


def test_the_mtu_follows_the_uplink(make_lab):
    lab = make_lab(control="files", dual_stack=True, mtu=9000)
    pods = populate(lab)
    assert mtu(lab, pods.a) == 8950
    transfer(lab, pods.a, pods.far.address(), PORT, 2 << 20)

    for node in lab.nodes:
        lab.configure(node, ["link set eth0 mtu 1500"])
        wait_for(lambda node=node: mtu(lab, node, "weft0") == 1450, "the tunnel's MTU")
    assert mtu(lab, lab.add_pod("net/later", "node1")) == 1450
    for address in pods.far.addresses:
        transfer(lab, pods.a, address, PORT, 2 << 20)


@pytest.mark.parametrize("size", [4 << 20, pytest.param(100 << 20, marks=pytest.mark.slow)])
@pytest.mark.parametrize("icmp", [True, False], ids=["icmp", "black-hole"])
def test_a_fabric_narrower_than_the_uplink(make_lab, icmp, size):
    lab = make_lab(control="files", dual_stack=True, settings={} if icmp else {"mtu": 1400})
    lab.fabric.set_mtu(1400, icmp=icmp)
    pods = populate(lab)
    assert mtu(lab, pods.a) == (1450 if icmp else 1350)
    for family in lab.families:
        transfer(lab, pods.a, pods.far.address(family), PORT, size)
        transfer(lab, "node1", pods.far.address(family), PORT, size // 10)
        transfer(lab, pods.a, lab.address("outside", family), PORT, size // 10)


def test_a_second_nic_with_a_default_route_masquerades_to_its_own_address(fresh):
    lab, pods = fresh
    lab.fabric.connect("node1", ["10.228.0.11"], nic="eth1")
    lab.configure("node1", ["route add default via 10.228.0.1 dev eth1 metric 200"])
    lab.configure("node1", ["route add 10.225.0.0/16 via 10.228.0.1 dev eth1"])
    wait_for(lambda: "eth1" in lab.run("node1", "weft", "status").stdout, "a second uplink")
    assert reaches(lab, pods.a, lab.address("outside"), PORT).source == "10.228.0.11"
    connected(lab, pods.a, pods.far)


def test_the_tunnel_port_can_change(lab, pods):
    for node in lab.nodes:
        lab.restart_agent(node, {"tunnel.port": 4789})
    assert lab.ip("node1", "-d link show weft0")[0]["linkinfo"]["info_data"]["port"] == 4789
    connected(lab, pods.a, pods.far)
    connected(lab, "node1", pods.far)


def test_a_tunnel_port_in_use_is_reported_and_retried(lab, pods):
    holder = lab.socket("node1", 4, socket.SOCK_DGRAM)
    holder.bind(("", 4790))
    lab.stop_agent("node1")
    lab.start_agent("node1", {"tunnel.port": 4790}, wait=False)
    wait_for(lambda: "something else uses UDP port 4790" in lab.agent_log("node1"), "the cause")
    assert lab.run("node1", "weft", "status", check=False).returncode == 1
    holder.close()
    lab.run("node1", "weft", "status", "--wait", "30s")
