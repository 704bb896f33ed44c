"""The guide's Helm steps for turning encryption on and off, on real kubelets."""

import json

import pytest

import packaging_tools as tools
from encrypted import Tap, devices, state, wait_until_complete
from overlay import PORT
from traffic import Stream, reaches, serve
from weftlab import wait_for, wireguard
from weftlab.kubelet import CHART

pytestmark = pytest.mark.slow

TRANSITION = "config.wireguard.transition"


def finish_rollout(lab):
    lab.kubectl("-n", "kube-system", "rollout", "status", "daemonset/weft")
    wait_for(lambda: len(tools.pods(lab, tools.AGENTS)) == len(lab.nodes), "old agents to go", 120)


def upgrade(lab, *values):
    flags = (f"--set={value}" for value in values)
    lab.kubelets.helm("upgrade", "weft", CHART, "--reuse-values", "--wait", *flags)
    finish_rollout(lab)


def test_on_and_off_again_loses_no_packet(make_lab):
    lab = make_lab(control="kubelet")
    if not wireguard.is_in_kernel(lab, "node1"):
        patch = json.dumps(wireguard.reach_into_pods(lab))
        lab.kubectl("-n", "kube-system", "patch", "daemonset/weft", "-p", patch)
        finish_rollout(lab)
    web, client = tools.deploy(lab, "web", "node2"), tools.deploy(lab, "client", "node1")
    serve(lab, tools.sandbox(lab, web), PORT)
    path = tools.sandbox(lab, client), web["status"]["podIP"], PORT
    reaches(lab, *path)
    streams = [Stream(lab, *path, kind).start(0.1, timeout=30) for kind in ("tcp", "udp")]

    def on_the_fabric():
        tap = Tap(lab, "node1")
        for stream in streams:
            stream.advance(3)
        return tap.seen()

    upgrade(lab, "encryption=wireguard", f"{TRANSITION}=true")
    for node in lab.nodes:
        wait_for(lambda n=node: state(lab, n)["peers"]["encrypted"] == 1, "a handshake", 60)
    upgrade(lab, f"{TRANSITION}=false")
    wait_until_complete(lab)
    assert on_the_fabric() == {"wireguard"}

    upgrade(lab, f"{TRANSITION}=true")
    upgrade(lab, "encryption=off")
    wait_for(lambda: not any(devices(lab, node) for node in lab.nodes), "the devices to go", 60)
    seen = on_the_fabric()
    assert seen and "wireguard" not in seen
    assert "weft-key" not in lab.kubectl("-n", "kube-system", "get", "leases")
    assert [reply for stream in streams for reply in stream.stop() if not reply] == []
