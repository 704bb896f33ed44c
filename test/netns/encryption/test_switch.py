"""The guide's steps for turning encryption on and off in a running cluster, one node at a time."""

import itertools
import time

import pytest

from encrypted import (
    ON,
    POD_MTU,
    TRANSITION,
    Tap,
    deploy,
    devices,
    paths,
    state,
    steady,
    wait_until_complete,
)
from overlay import PORT, connected, mtu, problems
from traffic import ping, probe, reaches, serve, transfer
from weftlab import plan, wait_for, wireguard

pytestmark = pytest.mark.slow


def roll_out(lab, streams, settings):
    for node in lab.nodes:
        lab.restart_agent(node, settings)
        for stream in streams:
            stream.advance(1)


def transfer_on_every_path(lab, pods, tap):
    for host, address, port, protocol in paths(lab, pods):
        if protocol == "tcp":
            transfer(lab, host, address, port, 100_000)
            tap.seen()


def first_large_packets_arrive(lab, old_pods, new, plain_mtu):
    """The old pods have sent nothing yet, so they know of no MTU but their interfaces'."""
    sender, old = old_pods
    serve(lab, old, PORT)
    for peer, family in itertools.product((old, new), lab.families):
        address, full = peer.address(family), plain_mtu - {4: 32, 6: 52}[family]
        for size in (full, 4000):
            assert ping(lab, sender, address, size, timeout=10), (peer, family, size)
            assert probe(lab, sender, address, PORT, "udp", 10, size=size), (peer, family, size)


@pytest.mark.parametrize("ipam", ["overlay", "vnet"])
def test_on_and_off_again_loses_no_packet(make_lab, ipam):
    lab = make_lab(control="api", ipam=ipam, dual_stack=True)
    pods = deploy(lab)
    old_pods = [lab.add_pod(f"net/old{number}", f"node{number}") for number in (1, 2)]
    plain_mtu = mtu(lab, pods.a)
    with steady(lab, pods) as streams:
        roll_out(lab, streams, TRANSITION)
        for node in lab.nodes:
            wait_for(lambda n=node: state(lab, n)["peers"]["encrypted"] == 1, "a handshake", 60)
            assert not state(lab, node)["complete"]
        roll_out(lab, streams, ON)
        wait_until_complete(lab)

        # Old pods keep their link's MTU and are told the path's, so nothing has to be fragmented.
        tap = Tap(lab, "node1", "node2")
        transfer_on_every_path(lab, pods, tap)
        new = lab.add_pod("net/new", "node2")
        serve(lab, new, PORT)
        assert (mtu(lab, pods.a), mtu(lab, new)) == (plain_mtu, POD_MTU)
        for address in new.addresses:
            transfer(lab, pods.a, address, PORT, 100_000)
        assert tap.seen() == {"wireguard"}
        first_large_packets_arrive(lab, old_pods, new, plain_mtu)
        assert tap.cleartext() == set()

        roll_out(lab, streams, TRANSITION)
        roll_out(lab, streams, {"encryption": "off"})
        wait_for(lambda: not any(devices(lab, node) for node in lab.nodes), "the devices to go", 60)
    tap = Tap(lab, "node1")
    transfer_on_every_path(lab, pods, tap)
    assert "wireguard" not in tap.seen()
    assert "weft-key" not in lab.kubectl("-n", "kube-system", "get", "leases")
    assert mtu(lab, lab.add_pod("net/last", "node2")) == plain_mtu
    assert ("weft0" in lab.run("node1", "ip", "link").stdout) == (ipam == "overlay")


def test_a_transition_behind_a_closed_port_stays_in_clear_and_says_why(make_lab):
    lab = make_lab(control="files", install=False, settings={**TRANSITION, "repairInterval": "2s"})
    lab.configure("fabric", ["rule add priority 5 ipproto 17 dport 8473 blackhole"])
    for node in lab.nodes:
        lab.start_agent(node)
    pods = deploy(lab)
    wait_for(lambda: "node2 has not completed a WireGuard" in problems(lab, "node1"), "it", 60)
    assert state(lab, "node1")["peers"]["cleartext"] == 1
    connected(lab, pods.a, pods.far)

    # Neither polls nor repairs plan every address again while nothing changes.
    plans = state(lab, "node1")["plans"]
    time.sleep(6)
    assert state(lab, "node1")["plans"] == plans

    lab.configure("fabric", ["rule del priority 5"])
    wait_for(lambda: state(lab, "node1")["peers"]["encrypted"] == 1, "a handshake", 60)
    assert problems(lab, "node1") == ""


def test_pods_on_a_second_nic_are_encrypted_and_uninstall_removes_the_device(make_lab):
    network = {"name": "apps", "subnet": plan.POD_SUBNET[0]}
    settings = {**ON, "vnet.podNetworks": [network]}
    lab = make_lab(control="files", ipam="vnet", settings=settings, install=False)
    for node in lab.nodes:
        lab.add_pod_nic(node)
        lab.start_agent(node)
    pods = deploy(lab)
    taps = [Tap(lab, *lab.nodes, nic=nic) for nic in ("eth0", "eth1")]
    for path in paths(lab, pods):
        reaches(lab, *path)
    connected(lab, pods.far, "node1")
    assert [tap.seen() for tap in taps] == [{"wireguard"}, set()]

    lab.stop_agent("node1")
    lab.run("node1", "weft", "uninstall", "--disconnect-pods")
    assert devices(lab, "node1") == []


def test_a_new_agents_check_refuses_to_skip_the_transition(make_lab):
    lab = make_lab(control="files", nodes=1)

    def is_refused(settings):
        command = (*wireguard.stand_in(), *lab.agents.command("node1", settings), "--check")
        done = lab.run("node1", *command, check=False, timeout=120)
        assert not done.returncode or "encryption cannot change" in done.stderr, done.stderr
        return bool(done.returncode)

    off = {"encryption": "off"}
    assert is_refused(ON) and not is_refused(TRANSITION)
    lab.restart_agent("node1", TRANSITION)
    assert not is_refused(ON) and not is_refused(off)
    lab.restart_agent("node1", ON)
    assert is_refused({**TRANSITION, **off}) and not is_refused(TRANSITION)
