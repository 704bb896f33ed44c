"""The host's links besides its NIC: a VPN's TUN device, and Ethernet without a default route."""

import contextlib
import fcntl
import itertools
import os
import select
import struct
import threading
import types

import pytest

from overlay import mtu, problems, repaired
from releases import lab_on_previous_release, wait_until_migrated
from service_helpers import PORT, TARGET, expose, node_port, service, slices
from traffic import REFUSED, Stream, blocked, ping, probe, reaches, serve, transfer
from weftlab import wait_for

pytestmark = pytest.mark.lab(control="files", dual_stack=True)

TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x0001, 0x1000
MTU = 1400
HOST_PORT = 9090


def addresses(number, end):
    return {4: f"172.30.{number}.{end}", 6: f"fd00:30:{number}::{end}"}


def relay(lab, hosts, name):
    """A VPN: a TUN device on each of two hosts. Like most, it has no room beyond its MTU."""
    ends = []
    for host in hosts:
        with lab.netns(host):
            ends.append(os.open("/dev/net/tun", os.O_RDWR))
        fcntl.ioctl(ends[-1], TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TUN | IFF_NO_PI))
    stopping = threading.Event()

    def run():
        while not stopping.is_set():
            for end in select.select(ends, [], [], 0.05)[0]:
                with contextlib.suppress(OSError):
                    os.write(ends[1 - ends.index(end)], os.read(end, MTU))

    def stop():
        stopping.set()
        thread.join()
        for end in ends:
            os.close(end)

    (thread := threading.Thread(target=run, daemon=True)).start()
    lab.defer(stop)


def join(lab, name, number):
    """Links node1 with outside, by TUN devices or by a veth pair as the name says."""
    if name.startswith("tun"):
        relay(lab, ("node1", "outside"), name)
    else:
        peer = f"peer name {name} netns {lab.pause_pid('outside')}"
        lab.configure("node1", [f"link add {name} type veth {peer}"])
        lab.defer(lambda: lab.configure("node1", [f"link del {name}"]))
    link = types.SimpleNamespace(name=name, near=addresses(number, 1), far=addresses(number, 2))
    for host, own in (("node1", link.near), ("outside", link.far)):
        lab.sysctl(host, {f"ipv6/conf/{name}/accept_dad": 0})
        add = [f"address add {own[4]}/24 dev {name}", f"address add {own[6]}/64 dev {name} nodad"]
        lab.configure(host, [f"link set {name} mtu {MTU} up", *add])
    return link


def served(lab):
    return lab.weft("node1", "status")["modules"]["links"]["attached"]


def has_programs(lab, name):
    return "weft_" in lab.run("node1", "tc", "filter", "show", "dev", name, "ingress").stdout


@pytest.fixture(scope="module")
def pods(lab):
    with lab.scope():
        mappings = [
            {"containerPort": TARGET, "hostPort": HOST_PORT, "protocol": protocol}
            for protocol in ("TCP", "UDP")
        ]
        made = {
            "near": lab.add_pod("vpn/near", "node1", ports=mappings),
            "far": lab.add_pod("vpn/far", "node2"),
        }
        for name, pod in made.items():
            serve(lab, pod, TARGET)
            expose(lab, f"vpn/{name}", [pod], type="NodePort")
        expose(lab, "vpn/empty", [], type="NodePort")
        serve(lab, "outside", TARGET)
        serve(lab, "node1", 7000)
        yield made


def check_frontends(lab, pods, link, family, protocol):
    near, far = link.near[family], link.far[family]
    assert reaches(lab, "outside", near, HOST_PORT, protocol, pods["near"]).source == far
    for name, pod in pods.items():
        port = node_port(lab, f"vpn/{name}", protocol)
        reaches(lab, "outside", near, port, protocol, pod)
        if protocol == "tcp":
            transfer(lab, "outside", near, port, 200_000)
        elif family == 4:
            # The pod's fragments are larger than the link takes, and the first reply must arrive.
            assert probe(lab, "outside", near, port, protocol, timeout=10, size=4000)
        else:
            reaches(lab, "outside", near, port, protocol, size=4000)
    blocked(lab, "outside", near, node_port(lab, "vpn/empty", protocol), protocol, REFUSED)


def check_masquerade(lab, pod, link, family, protocol):
    near, far = link.near[family], link.far[family]
    assert reaches(lab, pod, far, TARGET, protocol).source == near
    blocked(lab, pod, far, 9, protocol, REFUSED)
    if protocol == "tcp":
        transfer(lab, pod, far, TARGET, 200_000)
    else:
        reaches(lab, pod, far, TARGET, protocol, size=4000)
        assert ping(lab, pod, far, timeout=10)


def check_everything(lab, pods, link):
    for family, protocol in itertools.product(lab.families, ("tcp", "udp")):
        check_frontends(lab, pods, link, family, protocol)
        check_masquerade(lab, pods["near"], link, family, protocol)
        assert reaches(lab, "outside", link.near[family], 7000, protocol).source == link.far[family]
    for pod, family in itertools.product(pods.values(), lab.families):
        lab.run(pod, "ip", f"-{family}", "route", "flush", "cache")


@pytest.mark.parametrize("name", ["tun0", "lan0"])
def test_a_new_link_serves_node_ports_host_ports_and_masquerade(lab, pods, name):
    link = join(lab, name, 1)
    wait_for(lambda: served(lab) == [name], "the link to get programs")
    check_everything(lab, pods, link)


def route_back(lab, pod, link):
    for family in lab.families:
        lab.configure("outside", [f"route add {pod.address(family)} via {link.near[family]}"])


def test_a_client_on_another_link_hears_a_pod_from_its_own_address(lab, pods):
    link = join(lab, "lan0", 11)
    wait_for(lambda: served(lab) == ["lan0"], "the link to get programs")
    route_back(lab, pods["near"], link)
    for family, protocol in itertools.product(lab.families, ("tcp", "udp")):
        reply = reaches(lab, "outside", pods["near"].address(family), TARGET, protocol)
        assert reply.source == link.far[family]


def test_an_upgrade_keeps_flows_that_were_not_masqueraded(make_lab):
    lab = lab_on_previous_release(make_lab)
    pod, link = lab.add_pod("vpn/client", "node1"), join(lab, "lan0", 12)
    route_back(lab, pod, link)
    serve(lab, "outside", TARGET)
    streams = []
    for family, protocol in itertools.product(lab.families, ("tcp", "udp")):
        reaches(lab, pod, link.far[family], TARGET, protocol)
        streams.append(Stream(lab, pod, link.far[family], TARGET, protocol))
    sources = [stream.exchange(20).source for stream in streams]
    assert set(sources) == {pod.address(family) for family in lab.families}

    lab.restart_agent("node1")
    wait_until_migrated(lab, "node1")
    wait_for(lambda: served(lab) == ["lan0"], "the link to get programs")
    assert [stream.exchange(20).source for stream in streams] == sources


def test_a_tun_device_can_be_an_uplink(lab, pods):
    link = join(lab, "tun0", 2)
    lab.restart_agent("node1", {"uplinks": "eth0,tun0"})
    uplinks = lab.weft("node1", "status")["modules"]["uplinks"]["links"]
    assert [uplink["name"] for uplink in uplinks] == ["eth0", "tun0"]
    check_everything(lab, pods, link)


def test_services_lead_to_backends_beyond_a_vpn(lab, pods):
    link = join(lab, "tun0", 3)
    lab.apply([service("vpn/beyond", type="NodePort"), *slices_at(lab, "vpn/beyond", link.far)])
    for family in lab.families:
        cluster_ip = lab.cluster_ip("vpn/beyond", family), PORT
        at_node = lab.address("node1", family), node_port(lab, "vpn/beyond")
        for client, frontend in ((pods["near"], cluster_ip), ("control", at_node)):
            assert reaches(lab, client, *frontend).source == link.near[family]


def slices_at(lab, name, backend):
    items = slices(lab, name, ["outside"])
    for item, family in zip(items, lab.families, strict=True):
        item["endpoints"][0]["addresses"] = [backend[family]]
    return items


def test_a_vpns_routing_rules_and_firewall_hold_for_pods(lab, pods):
    link = join(lab, "tun0", 4)
    hidden = addresses(99, 9)
    for family, address in hidden.items():
        lab.configure("outside", [f"address add {address} dev lo"])
        lab.configure("node1", ["route add default dev tun0 table 52"], family)
        lab.configure("node1", [f"rule add to {address} lookup 52"], family)
        lab.defer(lambda a=address, f=family: lab.configure("node1", [f"rule del to {a}"], f))
        lab.defer(lambda a=address: lab.configure("outside", [f"address del {a} dev lo"]))
        assert reaches(lab, pods["near"], address, TARGET).source == link.near[family]

    chain = "chain forward { type filter hook forward priority 0; oifname tun0 drop; }"
    lab.run("node1", "nft", f"table inet vpn {{ {chain}; }}")
    lab.defer(lambda: lab.run("node1", "nft", "delete table inet vpn"))
    for address in hidden.values():
        blocked(lab, pods["near"], address, TARGET)


def test_more_links_than_there_can_be_uplinks_are_served_and_repaired(lab, pods):
    links = [join(lab, f"tun{number}", 10 + number) for number in range(6)]
    for link in links:
        assert reaches(lab, pods["near"], link.far[4], TARGET).source == link.near[4]
    with repaired(lab, "node1", "filter"):
        lab.run("node1", "tc", "qdisc", "del", "dev", "tun5", "clsact")
    reaches(lab, "outside", links[5].near[4], HOST_PORT)


def test_a_restart_keeps_flows_releases_ignored_links_and_names_unusable_uplinks(lab, pods):
    kept, ignored = join(lab, "tun0", 20), join(lab, "lan0", 21)
    wait_for(lambda: len(served(lab)) == 2, "the links to get programs")
    stream = Stream(lab, pods["near"], kept.far[4], TARGET).start(timeout=10)
    lab.restart_agent("node1", {"ignoredLinks": "lan*", "uplinks": "eth0,lo,wg7"})
    stream.advance()
    assert all(stream.stop())
    assert served(lab) == ["tun0"]
    assert not has_programs(lab, ignored.name)
    for report in (problems(lab, "node1"), lab.agent_log("node1")):
        assert "uplinks: lo leads to no other host" in report
        assert "uplinks: wg7 is missing" in report


def test_replies_from_the_tunnel_leave_by_the_next_hop_of_their_route(lab, pods):
    """Once a second, the kernel is left to address a flow's packet, so that it checks the MAC."""
    port = node_port(lab, "vpn/far", "udp")
    streams = [
        Stream(lab, "outside", address, port, "udp").start(timeout=10)
        for address in lab.addresses("node1")
    ]
    lab.configure("node1", ["neighbour flush dev eth0"])
    streams[0].advance(70)
    assert all(all(stream.stop()) for stream in streams)


def test_the_overlay_runs_over_a_tun_device_that_holds_the_nodes_address(make_lab):
    lab = make_lab(control="files", dual_stack=True, ipam="overlay", install=False)
    relay(lab, lab.nodes, "tun0")
    for node, other in (lab.nodes, lab.nodes[::-1]):
        lab.configure(node, ["address flush dev eth0", f"link set tun0 mtu {MTU} up"])
        for own, peer in zip(lab.addresses(node), lab.addresses(other), strict=True):
            lab.configure(node, [f"address add {own} dev tun0", f"route add {peer} dev tun0"])
        lab.start_agent(node)
    client, server = lab.add_pod("vpn/client", "node1"), lab.add_pod("vpn/server", "node2")
    assert mtu(lab, client) == MTU - 50
    serve(lab, server, TARGET)
    for family in lab.families:
        reaches(lab, "node1", server.address(family), TARGET)
        transfer(lab, client, server.address(family), TARGET, 200_000)


def test_a_hosts_udp_socket_moves_from_and_to_a_backend_beyond_a_vpn(lab, pods):
    name, link = "vpn/moving", join(lab, "tun0", 4)
    wait_for(lambda: served(lab) == ["tun0"], "the link to get programs")
    lab.apply([service(name), *slices_at(lab, name, link.far)])
    streams = []
    for family in lab.families:
        frontend = lab.cluster_ip(name, family), PORT, "udp"
        reaches(lab, "node1", *frontend, backend="outside")
        streams.append(Stream(lab, "node1", *frontend))
        assert streams[-1].exchange(10).backend == "outside"
    lab.apply(slices(lab, name, [pods["near"]]))
    for stream in streams:
        wait_for(lambda s=stream: s.exchange().backend == str(pods["near"]), "the socket to move")
    streams += [Stream(lab, "node1", *stream.peer, "udp") for stream in streams]
    assert {stream.exchange(10).backend for stream in streams} == {str(pods["near"])}
    lab.apply(slices_at(lab, name, link.far))
    for stream in streams:
        wait_for(lambda s=stream: s.exchange().backend == "outside", "the socket to move back")
