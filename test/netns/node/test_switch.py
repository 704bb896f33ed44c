"""A node that has switched to Weft, in a cluster whose other nodes keep another plugin."""

import ctypes
import os
import platform
import socket
import struct

import pytest

from mixed_cluster import SETTINGS, MixedCluster, set_network
from traffic import reaches, serve, transfer
from weftlab import manifests, wait_for
from weftlab.agents import CONFLIST
from weftlab.kube_proxy import TUNNEL

pytestmark = pytest.mark.lab(
    nodes=3, dataplane="iptables", dual_stack=True, pod_dad=False, settings=SETTINGS
)

CILIUM_CONFLIST = "/etc/cni/net.d/05-cilium.conflist"
# Like Cilium's, this filter ends the chain.
ACCEPT_ALL = ("handle", "1", "bpf", "bytecode", "1,6 0 0 0")


def bpf(command, layout, *fields):
    attributes = struct.pack(layout, *fields)
    number = {"x86_64": 321, "aarch64": 280}[platform.machine()]
    return ctypes.CDLL(None).syscall(number, command, attributes, len(attributes))


def attach_by_tcx(lab, node, link):
    """Returns the BPF link of a program that passes everything, or -1 before Linux 6.6."""
    prog_load, link_create, sched_cls, tcx_egress = 5, 28, 3, 47
    code = ctypes.create_string_buffer(bytes.fromhex("b700000000000000 9500000000000000"))
    licence = ctypes.create_string_buffer(b"GPL")
    program = bpf(prog_load, "IIQQ", sched_cls, 2, *map(ctypes.addressof, (code, licence)))
    with lab.netns(node):
        attached = bpf(link_create, "III", program, socket.if_nametoindex(link), tcx_egress)
    os.close(program)
    return attached


def refuses(lab, node, words):
    def refused():
        status = lab.weft(node, "status")
        assert words in str(status["conditions"]), status["conditions"]
        return not status["ready"]

    wait_for(lambda: "cannot switch" in lab.agent_log(node), "the agent to refuse", 120)
    wait_for(refused, f"a refusal that says {words!r}")
    assert not lab.path(node, CONFLIST).exists()


@pytest.mark.slow
def test_a_node_switches_only_when_that_is_safe(lab):
    node = lab.add_node()
    lab.path(node, CILIUM_CONFLIST).write_text("{}")
    lab.apply(manifests.network_policy("default/deny"))
    lab.configure(node, ["link add cilium_host type veth peer name cilium_net"])
    lab.configure(node, ["link add cilium_wg0 type veth", "route add blackhole 10.244.4.64/26"])
    lab.start_agent(node, wait=False)
    refuses(lab, node, "lacks the label")

    set_network(lab, node, "weft")
    refuses(lab, node, "no overlay that routes")
    lab.configure(node, ["route del blackhole 10.244.4.64/26"])
    refuses(lab, node, "Cilium encrypts")
    lab.configure(node, ["link del cilium_wg0"])
    refuses(lab, node, "takes them for the world")

    if tuple(map(int, platform.release().split(".")[:2])) >= (6, 6):
        link = attach_by_tcx(lab, node, "cilium_host")
        refuses(lab, node, "run before Weft's")
        os.close(link)
        refuses(lab, node, "takes them for the world")

    on_link = ("dev", "cilium_host", "ingress")
    lab.run(node, "tc", "qdisc", "add", "dev", "cilium_host", "clsact")
    lab.run(node, "tc", "filter", "add", *on_link, "prio", "1", *ACCEPT_ALL)
    refuses(lab, node, "run before Weft's")
    assert lab.path(node, CILIUM_CONFLIST).exists()

    lab.run(node, "tc", "filter", "del", *on_link, "prio", "1")
    lab.run(node, "tc", "filter", "add", *on_link, "prio", "20", *ACCEPT_ALL)
    refuses(lab, node, "takes them for the world")
    lab.restart_agent(node, {"migration.policiesReviewed": True})
    assert not lab.path(node, CILIUM_CONFLIST).exists()


@pytest.mark.parametrize(
    ("setting", "words"),
    [({"ipam": "vnet"}, "needs ipam: overlay"), ({"encryption": "wireguard"}, "in the clear")],
)
def test_settings_with_no_safe_path_are_refused(lab, setting, words):
    pairs = [f"--set={key}={value}" for key, value in setting.items()]
    done = lab.run("node3", *lab.agents.command("node3"), *pairs, check=False)
    assert done.returncode and words in done.stderr
    assert "weft0" not in lab.run("node3", "ip", "link").stdout


def test_pods_of_both_networks_reach_each_other_and_policy_holds(lab):
    cluster = MixedCluster(lab)
    for node in ("node1", "node2"):
        set_network(lab, node, "weft")
        lab.agents.install_plugin(node)
        lab.start_agent(node, wait=False)
        cluster.switched.add(node)
    for node in lab.nodes:
        if node in cluster.switched:
            lab.agents.wait_until_ready(node)
        cluster.fill(node)
    progress = lab.weft("node1", "status")["modules"]["switch"]
    assert (progress["switched"], progress["remaining"]) == (2, 1)

    cluster.use_every_path()
    assert cluster.denied and not cluster.failures
    cluster.check_backends()

    new, old = cluster.pods["node1"], cluster.pods["node3"]
    serve(lab, "node3", 7000)
    for family in lab.families:
        transfer(lab, new["client"].host, old["web"].host.address(family), 8080, 1 << 20)
        transfer(lab, old["client"].host, new["web"].host.address(family), 8080, 1 << 20)
        reply = reaches(lab, new["stranger"].host, lab.address("node3", family), 7000)
        assert reply.source == lab.address("node1", family)

    # Two nodes that have switched no longer need the old network.
    cluster.withdraw("node3")
    for node in cluster.switched:
        lab.configure(node, [f"link set {TUNNEL} down"])
    cluster.use_every_path()
    assert not cluster.failures
