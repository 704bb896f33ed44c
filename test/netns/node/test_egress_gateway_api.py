"""Egress gateways with an API server, and the chart's definition."""

import pytest

from egress_tools import (
    FAILOVER_S,
    apply_everywhere,
    by,
    egress_policy,
    fail_over,
    gateway,
    is_silent,
)
from overlay import PORT, dropped, problems
from traffic import serve
from weftlab import LabError, wait_for

pytestmark = [
    pytest.mark.slow,
    pytest.mark.lab(control="api", nodes=3, ipam="vnet", cilium_crds=True),
]


def has_tunnel(lab):
    return "weft0" in [link["ifname"] for link in lab.ip("node1", "link show")]


def test_the_tunnel_exists_only_while_there_is_a_policy(lab):
    serve(lab, "outside", PORT)
    assert not has_tunnel(lab)
    policy = egress_policy("shop", {"io.kubernetes.pod.namespace": "shop"}, gateway("node2"))
    apply_everywhere(lab, policy)
    by(lab, lab.add_pod("shop/web", "node1"), "node2")
    lab.delete(policy)
    wait_for(lambda: not has_tunnel(lab), "the tunnel to go")


def test_a_gateway_that_cannot_be_read_drops_the_traffic(lab):
    with pytest.raises(LabError, match="cidr"):
        lab.apply(egress_policy("typo", {}, gateway("node2"), to=["10.0.0.0/33"]))
    apply_everywhere(lab, egress_policy("typo", {}, gateway("node2", egressIP="10.224.0")))
    pod = lab.add_pod("shop/web", "node1")
    with dropped(lab, "node1", "NO_EGRESS_GATEWAY"):
        assert is_silent(lab, pod, lab.address("outside"), PORT)
    assert "egressIP" in problems(lab, "node1")


def test_failover_needs_no_api_server(lab):
    serve(lab, "outside", PORT)
    seconds = fail_over(lab)
    print(f"failover took {seconds:.2f} s")
    assert seconds < FAILOVER_S
