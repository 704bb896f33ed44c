"""Encryption together with an egress gateway and a bandwidth limit."""

import pytest

from bench.bandwidth import Connection
from egress_tools import apply_everywhere, by, egress_policy, gateway, gateway_states
from encrypted import ON, Tap, wait_until_complete
from overlay import PORT
from traffic import REFUSED, blocked, reaches, serve, transfer
from weftlab import wait_for

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["overlay", "vnet"])
def lab(request, module_lab):
    made = module_lab(control="files", ipam=request.param, dual_stack=True, settings=ON)
    wait_until_complete(made)
    return made


def test_the_hop_to_an_egress_gateway_is_encrypted(lab, family):
    tap = Tap(lab, "node1")
    serve(lab, "outside", PORT)
    outside, name = lab.address("outside", family), f"billing{family}"
    apply_everywhere(lab, egress_policy(name, {"app": name}, gateway("node2")))
    pod = lab.add_pod(f"shop/{name}", "node1", {"app": name})
    wait_for(lambda: gateway_states(lab, "node1", name) == {"node2": "answers"}, "an answer")
    for protocol in ("tcp", "udp"):
        by(lab, pod, "node2", family, protocol)
    transfer(lab, pod, outside, PORT, 100_000)
    assert tap.seen() == {"wireguard"}
    blocked(lab, pod, outside, PORT + 1, "udp", REFUSED)
    reaches(lab, pod, outside, PORT, "udp", size=4000)
    assert tap.cleartext() == set()


@pytest.mark.parametrize("direction", ["ingress", "egress"])
def test_encrypted_traffic_keeps_to_a_bandwidth_limit(lab, direction):
    limit = {f"kubernetes.io/{direction}-bandwidth": "4M"}
    pod = lab.add_pod(f"shop/{direction}", "node1", annotations=limit)
    far = lab.add_pod(f"shop/far-{direction}", "node2")
    with Connection(lab, pod, far, PORT).streaming(direction == "egress") as stream:
        goal = stream.received + 200_000
        assert stream.mbit_during(lambda: wait_for(lambda: stream.received > goal)) < 1.3 * 4
