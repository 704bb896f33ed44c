"""What other software removes from a node is put back, and counted. So is the XDP switch."""

import os
import subprocess

import pytest

from overlay import PORT, connected, populate, problems, repaired, uplink_down
from policy_tools import enforce
from policy_tools import pods as selecting
from service_helpers import expose
from tables import PINS, dump
from traffic import OK, TIMEOUT, Stream, reaches, serve
from weftlab import manifests, wait_for

# So long that only a notification can explain a repair.
pytestmark = pytest.mark.lab(control="files", dual_stack=True, settings={"repairInterval": "1h"})


@pytest.fixture(scope="module")
def pods(lab):
    return populate(lab)


def assert_whole(lab, pods):
    for server in (pods.near, pods.far, "node1", "node2", "outside"):
        connected(lab, pods.a, server)
    for server in (pods.a, pods.far):
        connected(lab, "node1", server)


@pytest.mark.parametrize(
    ("kind", "command"),
    [
        ("filter", "tc filter del dev eth0 ingress"),
        ("filter", "tc filter del dev eth0 egress"),
        ("filter", "tc qdisc del dev eth0 clsact"),
        ("filter", "tc qdisc del dev weft0 clsact"),
        ("filter", "tc qdisc del dev {veth} clsact"),
        ("filter", "tc filter del dev {veth} ingress"),
        ("route", "ip route del 10.244.0.0/16"),
        ("route", "ip route del fd00:244::/56"),
        ("route", "ip route replace 10.244.0.0/16 dev eth0"),
        ("route", "ip route flush dev {veth}"),
        ("route", "ip -6 route flush dev {veth}"),
        ("link", "ip link del weft0"),
        ("link", "ip link set weft0 down"),
        ("link", "ip link set weft0 mtu 1200"),
        ("link", "ip link set weft0 address 02:00:00:00:00:01"),
    ],
)
def test_damage_is_repaired_when_the_kernel_announces_it(lab, pods, kind, command):
    with repaired(lab, "node1", kind):
        lab.run("node1", *command.format(veth=pods.a.veth).split())
    assert_whole(lab, pods)


def test_the_node_survives_a_network_manager_that_resets_everything(lab, pods):
    streams = [Stream(lab, pods.a, address, PORT) for address in pods.far.addresses]
    assert all(stream.exchange(10) for stream in streams)
    pid, logged = lab.agent_pid("node1"), len(lab.agent_log("node1"))
    lab.sysctl("node1", {"ipv6/conf/eth0/accept_dad": 1})

    for family in lab.families:
        lab.configure("node1", ["route flush proto 119", "neighbour flush nud all"], family)
        assert len(lab.ip("node1", f"-{family} rule")) == {4: 3, 6: 2}[family]
    connected(lab, "outside", "node1")

    with uplink_down(lab, "node1"):
        wait_for(lambda: "none of the host's" in problems(lab, "node1"), "the loss to be seen")

    assert all(stream.exchange(30) for stream in streams)
    assert_whole(lab, pods)
    wait_for(lambda: not problems(lab, "node1"), "the problem to clear")
    assert lab.agent_pid("node1") == pid
    assert "no longer ready" not in lab.agent_log("node1")[logged:]


def test_translated_connections_outlast_an_uplink_that_loses_its_address(lab, pods):
    """A link that goes down loses its IPv6 address, and pods go on sending meanwhile."""
    # Two pods use one source port, so one of them is given a port that it would not get again.
    streams = [
        Stream(lab, pod, lab.address("outside", family), PORT, source_port=41000)
        for pod in (pods.a, pods.near)
        for family in lab.families
    ]
    assert all(stream.exchange(30) for stream in streams)

    with uplink_down(lab, "node1"):
        wait_for(lambda: "none of the host's" in problems(lab, "node1"), "the loss to be seen")
        assert [stream.exchange(0.1).outcome for stream in streams] == [TIMEOUT] * 4

    assert [stream.exchange(30).outcome for stream in streams] == [OK] * 4
    wait_for(lambda: not problems(lab, "node1"), "the problem to clear")


@pytest.mark.slow
def test_a_source_that_goes_during_a_repair_costs_no_readiness_and_comes_back(lab, pods):
    address, logged = lab.address("node1", 6), len(lab.agent_log("node1"))
    flush = "ip -6 route flush proto 119"
    change = f"ip -6 address {{}} {address}/64 dev eth0 noprefixroute".format

    def has_source():
        return address in [it.get("prefsrc") for it in lab.ip("node1", "-6 route show dev weft0")]

    # Slow netlink requests widen the gap between the agent's snapshot and its repair.
    delay = ("-e", "trace=sendto", "-e", "inject=sendto:delay_enter=8000")
    tracer = subprocess.Popen(["strace", "-qqo", os.devnull, *delay, f"-p{lab.agent_pid('node1')}"])
    try:
        for pause_ms in range(20, 400, 10):
            steps = (flush, f"sleep {pause_ms / 1000}", flush, change("del"), "sleep 0.1")
            lab.run("node1", "sh", "-ec", "; ".join((*steps, change("add"))))
            wait_for(has_source, "the route to have its source again")
        assert tracer.poll() is None
    finally:
        tracer.terminate()
        tracer.wait()
    assert "no longer ready" not in lab.agent_log("node1")[logged:]


def test_a_virtual_function_with_the_uplinks_mac_comes_and_goes(lab, pods):
    stream = Stream(lab, pods.a, pods.far.address(), PORT, "udp").start(timeout=10)
    mac = lab.ip("node1", "link show eth0")[0]["address"]
    for restart in (False, True):
        add = f"link add enP1s1 address {mac} mtu 9000 up type veth peer name vf-end"
        lab.configure("node1", [add, "link set vf-end up"])
        if restart:
            lab.restart_agent("node1")
        stream.advance(10)
        links = lab.weft("node1", "status")["modules"]["uplinks"]["links"]
        assert [link["name"] for link in links] == ["eth0"]
        assert lab.run("node1", "tc", "filter", "show", "dev", "enP1s1", "ingress").stdout == ""
        lab.configure("node1", ["link del enP1s1"])
    stream.advance()
    assert all(stream.stop())


def test_local_dns_on_a_link_local_address_sees_the_pod(lab, pods, protocol):
    lab.configure("node1", ["link add localdns up type bridge"])
    lab.defer(lambda: lab.configure("node1", ["link del localdns"]))
    for address in ("169.254.10.10", "169.254.10.11"):
        lab.configure("node1", [f"address add {address}/32 dev localdns"])
        serve(lab, "node1", 53, address=address)
        reply = reaches(lab, pods.a, address, 53, protocol)
        assert (reply.source, reply.destination) == (pods.a.address(), address)


def test_pods_coming_and_going_need_no_repair(lab, pods):
    before = lab.metrics("node1").value("weft_repairs_total")
    for pod in [lab.add_pod(f"net/brief{number}", "node1") for number in range(5)]:
        lab.delete_pod(pod)
    with repaired(lab, "node1", "route"):
        lab.configure("node1", ["route del 10.244.0.0/16"])
    assert lab.metrics("node1").value("weft_repairs_total") == before + 1


def test_another_owners_filter_is_left_alone(lab, pods):
    add = "tc filter add dev eth0 ingress pref 9000 protocol all u32 match u32 0 0"
    lab.run("node1", *add.split())
    lab.restart_agent("node1")
    assert "pref 9000" in lab.run("node1", "tc", "filter", "show", "dev", "eth0", "ingress").stdout


@pytest.mark.parametrize(
    "table", ["routes", "endpoints", "frontends", "backends", "peers", "rules"]
)
def test_a_deleted_or_altered_entry_is_restored(make_lab, table):
    lab = make_lab(control="files", nodes=1, settings={"repairInterval": "200ms"})
    client, web = (lab.add_pod(f"net/{name}", "node1", {"app": name}) for name in ("client", "web"))
    serve(lab, web, PORT)
    rule = {"from": [selecting(app="client")], "ports": [{"port": PORT}]}
    enforce(lab, manifests.network_policy("net/web", **selecting(app="web"), ingress=[rule]))
    expose(lab, "net/web", [web], [(80, PORT, "TCP")])

    # A backend set comes back under a new id, so keys may differ.
    def values():
        return sorted(dump(lab, "node1", table).values())

    before = values()
    for verb in ("delete", "update"):
        key, value = max(dump(lab, "node1", table).items())
        rest = ["value", value[0] ^ 1, *value[1:]] if verb == "update" else []
        with repaired(lab, "node1", "table"):
            pin = f"{PINS}/weft_{table}"
            lab.run("node1", "bpftool", "map", verb, "pinned", pin, "key", *key, *rest)
        wait_for(lambda: values() == before, "the entry")
        reaches(lab, client, lab.cluster_ip("net/web"), 80)
    wait_for(
        lambda: lab.metrics("node1").value("weft_table_entries", table=table) == len(before),
        "the count of entries to be right",
    )


def test_a_missing_conflist_is_written_again(lab, pods):
    lab.restart_agent("node1", {"repairInterval": "200ms"})
    conflist = lab.path("node1", "/etc/cni/net.d/05-weft.conflist")
    before = conflist.read_text()
    with repaired(lab, "node1", "file"):
        conflist.unlink()
    assert conflist.read_text() == before


def xdp_mode(lab):
    mode = lab.ip("node1", "link show eth0")[0].get("xdp", {}).get("mode")
    return {None: "off", 1: "native", 2: "generic"}[mode]


def test_xdp_is_switched_on_over_and_off(lab, pods):
    assert xdp_mode(lab) == "off"
    for mode in ("generic", "native", "native", "generic", "off"):
        lab.restart_agent("node1", {"xdp": mode})
        assert xdp_mode(lab) == mode
        assert lab.weft("node1", "status")["modules"]["uplinks"]["links"][0]["xdp"] == mode
        assert_whole(lab, pods)


@pytest.mark.parametrize("pattern", ["link_xdp_*", "link_weft_connect4"])
def test_a_program_whose_pin_was_removed_is_put_back(lab, pods, pattern):
    lab.restart_agent("node1", {"xdp": "generic", "repairInterval": "200ms"})
    (pin,) = lab.path("node1", PINS).glob(pattern)
    with repaired(lab, "node1", "filter"):
        pin.unlink()
    assert pin.exists()
    assert xdp_mode(lab) == "generic"


def test_tc_takes_over_where_the_driver_refuses_xdp(make_lab):
    # veth, like Azure's driver, refuses a program when a frame may exceed a page.
    lab = make_lab(control="files", mtu=9000, settings={"xdp": "native"})
    pods = populate(lab)
    assert xdp_mode(lab) == "off"
    assert "eth0 refused XDP" in lab.agent_log("node1")
    assert "eth0 refused XDP" in problems(lab, "node1")

    lab.patch("Pod", "net/far", {"metadata": {"labels": {"app": "far"}}})
    lab.apply(manifests.service("net/far", {"app": "far"}, [(80, PORT)], type="NodePort"))
    reaches(lab, "outside", lab.address("node1"), lab.node_port("net/far"), backend=pods.far)
