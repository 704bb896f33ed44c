"""An upgrade does not start to enforce the Cilium policies that the previous release ignored."""

import pytest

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
        lab.restart_agent("node1")
        wait_until_migrated(lab, "node1")
        settle(lab)
        assert policy_status(lab)["selectedPods"] == 2
        check(lab, allowed=[(client, web.address(), 80)])

    lab.delete(leftover)
    wait_for(lambda: not policy_status(lab)["auditCilium"], "the dry run to end")
    lab.apply(leftover)
    blocked(lab, client, web.address(), 80)
