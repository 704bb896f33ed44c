"""Upgrading from the previous release, as built from git history, under traffic."""

import pytest

from releases import (
    CURRENT,
    filter_counts,
    lab_on_previous_release,
    pins,
    wait_until_migrated,
)
from service_helpers import TARGET
from traffic import blocked, reaches
from workload import Workload


def check_that_pods_come_and_go(lab, workload):
    """A new client on each node gets through policy to both servers, and a stranger does not."""
    for node in lab.nodes:
        pod = lab.add_pod(f"shop/late-{node}", node, {"app": "client"})
        for web in workload.webs.values():
            for family in lab.families:
                reaches(lab, pod, web.address(family), TARGET)
        lab.patch("Pod", pod.name, {"metadata": {"labels": {"app": "stranger"}}})
        blocked(lab, pod, workload.webs["node1"].address(), TARGET)
        lab.delete_pod(pod)


@pytest.mark.parametrize(
    ("ipam", "xdp"),
    [
        ("overlay", "off"),
        ("vnet", "off"),
        pytest.param("overlay", "generic", marks=pytest.mark.slow),
    ],
)
def test_an_upgrade_node_by_node_disturbs_nothing(make_lab, ipam, xdp):
    lab = lab_on_previous_release(make_lab, ipam=ipam, settings={"xdp": xdp})
    workload = Workload(lab)
    with workload.undisturbed():
        # `weft prepare-node` replaces the plugin while the old agent still runs.
        for node in lab.nodes:
            lab.agents.install_plugin(node, CURRENT)
        with workload.idle():
            lab.restart_agent("node1")
            wait_until_migrated(lab, "node1")
        check_that_pods_come_and_go(lab, workload)
        workload.check_affinities()
        workload.advance()

        with workload.idle():
            lab.restart_agent("node2")
            wait_until_migrated(lab, "node2")

    fresh = lab.add_node()
    lab.start_agent(fresh)
    lab.add_pod("shop/fresh", fresh)
    for node in ("node1", "node2"):
        assert pins(lab, node) == pins(lab, fresh)
        assert filter_counts(lab, node) == filter_counts(lab, fresh)
        assert lab.metrics(node).value("weft_repairs_total") == 0
