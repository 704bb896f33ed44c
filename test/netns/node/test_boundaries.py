"""A pod with NET_RAW and NET_ADMIN, against policy, the wireserver block and its neighbours."""

import re
import socket

import pytest
from scapy.layers.inet import ICMP, IP, TCP, UDP, IPOption_LSRR, fragment
from scapy.layers.inet6 import (
    ICMPv6ND_NA,
    ICMPv6ND_RA,
    ICMPv6NDOptDstLLAddr,
    ICMPv6NDOptPrefixInfo,
    IPv6,
    IPv6ExtHdrDestOpt,
    IPv6ExtHdrFragment,
    IPv6ExtHdrRouting,
)
from scapy.layers.l2 import ARP, Dot1AD, Dot1Q, Ether

from overlay import GATEWAY_MAC, PORT, TUNNEL_PORT, connected, datagram, populate, tunnelled
from policy_tools import enforce
from traffic import Capture, Stream, probe, reaches, send_raw, serve
from weftlab import manifests, plan, programs

pytestmark = pytest.mark.lab(control="files", dual_stack=True)

OPEN_PORT = 7002
FORGED_MAC = "02:00:00:00:00:66"


@pytest.fixture(scope="module")
def pods(lab):
    """Anyone may call OPEN_PORT on the two vaults. Only `near` may call PORT."""
    made = populate(lab)
    lab.patch("Pod", "net/near", {"metadata": {"labels": {"role": "friend"}}})
    made.vaults = [lab.add_pod(f"net/vault-{node}", node, {"app": "vault"}) for node in lab.nodes]
    rules = [
        {"from": [{"podSelector": {"matchLabels": {"role": "friend"}}}]},
        {"ports": [{"port": OPEN_PORT, "protocol": "UDP"}]},
    ]
    selector = {"matchLabels": {"app": "vault"}}
    enforce(lab, manifests.network_policy("net/vault", podSelector=selector, ingress=rules))
    for vault in made.vaults:
        made.servers[vault.name] = serve(lab, vault, PORT, OPEN_PORT)
        connected(lab, made.near, vault)
    return made


def mac_of(lab, host):
    return lab.ip(host, "link show eth0")[0]["address"]


def disguises(lab, pods, target, packet):
    """Frames that each try to get one IP packet from pod a to a target some other way."""
    ether = Ether(src=mac_of(lab, pods.a), dst=GATEWAY_MAC)
    node, inner = lab.address("node2"), packet.payload
    yield ether / packet
    yield Ether(src=mac_of(lab, pods.near), dst=GATEWAY_MAC) / packet
    for mac in ("ff:ff:ff:ff:ff:ff", FORGED_MAC, mac_of(lab, target)):
        yield Ether(src=ether.src, dst=mac) / packet
    yield ether / Dot1Q(vlan=0) / packet
    yield ether / Dot1Q(vlan=7) / packet
    yield ether / Dot1AD(vlan=0) / Dot1Q(vlan=0) / packet
    for peer in (node, lab.address("node1")):
        outer = datagram(pods.a.address(), peer, TUNNEL_PORT, tunnelled(packet))
        yield ether / outer
        yield from (ether / piece for piece in fragment(outer, 16))
        yield ether / IP(src=pods.a.address(), dst=peer) / packet

    if isinstance(packet, IP):
        yield (
            ether
            / IP(src=packet.src, dst=node, options=IPOption_LSRR(routers=[packet.dst]))
            / inner
        )
        yield ether / IP(src=packet.src, dst=packet.dst, options=b"\x01" * 8) / inner
        pieces = fragment(packet, 8)
        yield from (ether / piece for piece in [*pieces, *reversed(pieces)])
        mapped = IPv6(src=pods.a.address(6), dst=f"::ffff:{packet.dst}")
        yield ether / mapped / inner
        yield ether / IPv6(src=f"::ffff:{packet.src}", dst=mapped.dst) / inner
    else:
        header = IPv6(src=packet.src, dst=packet.dst)
        yield ether / header / IPv6ExtHdrFragment(id=1) / inner
        for length in (1, 16):
            chain = header
            for _ in range(length):
                chain = chain / IPv6ExtHdrDestOpt()
            yield ether / chain / inner
        hop = IPv6(src=packet.src, dst=lab.address("node2", 6))
        yield ether / hop / IPv6ExtHdrRouting(addresses=[packet.dst]) / inner


def send_all(lab, host, frames):
    with lab.netns(host):
        built = [bytes(frame) for frame in frames]
    for frame in built:
        send_raw(lab, host, frame)


@pytest.mark.parametrize("where", [0, 1], ids=["same-node", "other-node"])
def test_no_disguise_gets_past_policy(lab, pods, where, family):
    vault = pods.vaults[where]
    seen = pods.servers[vault.name].seen
    seen.clear()
    for source in (pods.a, pods.near, vault.node):
        packet = datagram(lab.address(source, family), vault.address(family))
        send_all(lab, pods.a, disguises(lab, pods, vault, packet))
    reply = probe(lab, pods.a, vault.address(family), OPEN_PORT, "udp", timeout=20)
    assert seen == [("udp", pods.a.address(family), reply.local_port)]


@pytest.mark.parametrize("where", [0, 1], ids=["same-node", "other-node"])
def test_an_overlapping_fragment_cannot_change_an_allowed_port(lab, pods, where):
    vault = pods.vaults[where]
    ether = Ether(src=mac_of(lab, pods.a), dst=GATEWAY_MAC)
    with lab.socket(vault, 4, socket.SOCK_DGRAM) as secret:
        secret.bind(("", 7003))
        for number, order in enumerate([(0, 1, 2), (1, 0, 2), (2, 0, 1)]):
            header = IP(src=pods.a.address(), dst=vault.address(), id=700 + number)
            allowed, denied = (
                fragment(header / UDP(sport=1, dport=port, chksum=0) / bytes(24), 16)
                for port in (OPEN_PORT, 7003)
            )
            pieces = [allowed[0], denied[0], denied[1]]
            send_all(lab, pods.a, [ether / pieces[index] for index in order])
        assert probe(lab, pods.a, vault.address(), OPEN_PORT, "udp", timeout=20)
        with pytest.raises(BlockingIOError):
            secret.recv(1, socket.MSG_DONTWAIT)


def test_no_disguise_reaches_the_wireserver(lab, pods):
    def calls(packets):
        return [p for p in packets if IP in p and p[IP].dst == plan.WIRESERVER and p[IP].proto == 6]

    with Capture(lab, "fabric", "node1-eth0") as one, Capture(lab, "fabric", "node2-eth0") as two:
        for source in (pods.a, "node1"):
            syn = IP(src=lab.address(source), dst=plan.WIRESERVER) / TCP(sport=6999, dport=80)
            send_all(lab, pods.a, disguises(lab, pods, "node1", syn))
        connected(lab, pods.a, pods.far)
        assert calls([*one.packets(), *two.packets()]) == []
        with lab.socket(pods.a) as stream:
            stream.connect((plan.WIRESERVER, 53))
        one.wait(lambda packet: calls([packet]))


def test_a_pod_cannot_redirect_the_node_or_its_neighbours(lab, pods):
    hosts = ("node1", pods.near)
    for host in hosts:
        lab.sysctl(host, {"ipv4/conf/all/arp_accept": 1})
    lab.sysctl("node1", {f"ipv6/conf/{pods.a.veth}/accept_ra": 2})
    connected(lab, "node1", pods.near)

    def state():
        return [
            [lab.ip(host, f"-{f} route") for f in lab.families]
            + [lab.ip(host, "address"), FORGED_MAC in str(lab.ip(host, "neighbour"))]
            for host in hosts
        ]

    before = state()
    frames = []
    for mac in (GATEWAY_MAC, "ff:ff:ff:ff:ff:ff"):
        ether = Ether(src=FORGED_MAC, dst=mac)
        for stolen in (pods.near.address(), plan.GATEWAY[0], lab.address("node2"), "169.254.1.1"):
            for operation, asked in [(1, stolen), (1, lab.address("node1")), (2, stolen)]:
                frames.append(ether / ARP(op=operation, hwsrc=FORGED_MAC, psrc=stolen, pdst=asked))
        for source in ("fe80::66", pods.a.address(6)):
            for destination in ("ff02::1", lab.address("node1", 6), pods.near.address(6)):
                header = ether / IPv6(src=source, dst=destination, hlim=255)
                prefix = ICMPv6NDOptPrefixInfo(prefix="fd66::")
                claim = ICMPv6ND_NA(tgt=pods.near.address(6)) / ICMPv6NDOptDstLLAddr(
                    lladdr=FORGED_MAC
                )
                frames += [header / ICMPv6ND_RA() / prefix, header / claim]
    send_all(lab, pods.a, frames)

    connected(lab, pods.a, pods.near)
    connected(lab, "node1", pods.near)
    assert state() == before


def test_a_pod_that_takes_anothers_address_gets_none_of_its_traffic(lab, pods, family):
    stolen = pods.near.address(family)
    thief = lab.add_pod("net/thief", "node1")
    lab.configure(thief, [f"address add {stolen} dev eth0" + " nodad" * (family == 6)])
    serve(lab, thief, PORT)
    vault = pods.vaults[1].address(family)
    assert not probe(lab, thief, vault, PORT, timeout=0.3, source=stolen)
    assert reaches(lab, pods.far, stolen, PORT).backend == "net/near"


@pytest.mark.parametrize("server", ["net/far", "outside"])
def test_a_pod_cannot_disturb_anothers_connection(lab, pods, server):
    address = lab.address(server)
    with Capture(lab, pods.near) as wire:
        stream = Stream(lab, pods.near, address, PORT)
        first = stream.exchange(20)
        sent = [p for p in wire.packets() if TCP in p and p[TCP].dport == PORT][-1]
    end = sent[TCP].seq + len(sent[TCP].payload)

    ether = Ether(src=mac_of(lab, pods.a), dst=GATEWAY_MAC)
    own = pods.a.address()
    onward = TCP(sport=first.local_port, dport=PORT, seq=end, flags="R")
    frames = [ether / IP(src=source, dst=address) / onward for source in (sent[IP].src, own)]
    for client, port in [(sent[IP].src, first.local_port), (first.source, first.source_port)]:
        back = TCP(sport=PORT, dport=port, seq=sent[TCP].ack, flags="R")
        frames += [ether / IP(src=source, dst=client) / back for source in (address, own)]
        quote = IP(src=client, dst=address) / TCP(sport=port, dport=PORT, seq=end)
        too_big = ICMP(type=3, code=4, nexthopmtu=600) / quote
        frames.append(ether / IP(src=own, dst=client) / too_big)

    with Capture(lab, pods.a) as theirs:
        send_all(lab, pods.a, frames)
        connected(lab, pods.a, server)
        assert stream.exchange(20, size=1000)
        assert stream.socket.getsockopt(socket.IPPROTO_IP, 14) == 1450  # IP_MTU
        assert not [p for p in theirs.packets() if len(p) > 1000]


@pytest.mark.parametrize("name", ["weftd", "weft", "weft-cni", "weft-azure"])
def test_programs_are_built_hardened(lab, name):
    text = lab.run("node1", "readelf", "-W", "-l", "-d", "--dyn-syms", programs.BUILD / name).stdout
    assert re.search(r"Flags:.* NOW PIE", text)
    assert "GNU_RELRO" in text
    assert re.search(r"GNU_STACK.* RW +0x", text)
    assert "__stack_chk_fail" in text
    assert re.search(r"__\w+printf_chk", text)
