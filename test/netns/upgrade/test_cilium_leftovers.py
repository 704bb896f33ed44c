"""An upgrade does not start to enforce the Cilium policies that the previous release ignored."""

import pytest

from egress_tools import egress_policy, gateway
from overlay import problems
from policy_tools import check, cilium_policy, policy_status, settle
from releases import CURRENT, lab_on_previous_release, wait_until_migrated
from traffic import blocked, serve
from weftlab import wait_for


@pytest.mark.slow
def test_leftovers_are_dry_runs_until_they_are_gone(make_lab):
    lab = lab_on_previous_release(make_lab, nodes=1)
    client, web = lab.add_pod("shop/client", "node1"), lab.add_pod("shop/web", "node1")
    serve(lab, web, 80)
    leftover = cilium_policy("shop/closed", ingress=[{}])
    lab.apply(leftover)
    lab.agents.install_plugin("node1", CURRENT)
    for _ in range(2):
        # A marker in this folder would not outlast a reboot.
        lab.run("node1", "find", "/run/weft", "-maxdepth", "1", "-type", "f", "-empty", "-delete")
        lab.restart_agent("node1")
        wait_until_migrated(lab, "node1")
        settle(lab)
        assert policy_status(lab)["selectedPods"] == 2
        check(lab, allowed=[(client, web.address(), 80)])

    lab.delete(leftover)
    wait_for(lambda: not policy_status(lab)["auditCilium"], "the dry run to end")
    lab.apply(leftover)
    blocked(lab, client, web.address(), 80)


@pytest.mark.slow
def test_egress_gateway_policies_are_ignored_until_they_are_gone(make_lab):
    lab = lab_on_previous_release(make_lab, nodes=1)
    pod, outside = lab.add_pod("shop/web", "node1"), lab.address("outside")
    serve(lab, "outside", 80)
    leftover = egress_policy("old", {}, gateway("long-gone"))
    lab.apply(leftover)
    lab.agents.install_plugin("node1", CURRENT)
    for _ in range(2):
        lab.restart_agent("node1")
        wait_until_migrated(lab, "node1")
        wait_for(lambda: "1 CiliumEgressGatewayPolicies are ignored" in problems(lab, "node1"))
        check(lab, allowed=[(pod, outside, 80)])

    lab.delete(leftover)
    wait_for(lambda: "are ignored" not in problems(lab, "node1"), "the hold to end")
    lab.apply(leftover)
    blocked(lab, pod, outside, 80)
