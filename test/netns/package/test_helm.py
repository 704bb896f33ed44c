"""A first installation on real kubelets and containerd, with no kube-proxy."""

import pytest

from packaging_tools import AGENTS, deploy, deploy_web, fetch_from, pods
from weftlab import plan, wait_for

pytestmark = pytest.mark.lab(control="kubelet", dual_stack=True, install=False)


@pytest.fixture(scope="module")
def before(lab):
    """Installs Weft, and gives the nodes' Ready conditions from before that."""
    lab.kubelets.add_dns()
    conditions = [lab.kubelets.readiness(node) for node in lab.nodes]
    lab.kubelets.install()
    lab.kubelets.wait_for_deployment("kube-system/coredns")
    return conditions


def test_installing_turns_nodes_ready(lab, before):
    for node, condition in zip(lab.nodes, before, strict=True):
        assert condition["status"] == "False" and "NetworkPluginNotReady" in condition["message"]
        assert lab.kubelets.readiness(node)["status"] == "True"
        assert lab.run(node, "nft", "list", "ruleset").stdout == ""
        lab.run(node, "/opt/weft/weft", "status")
    for pod in pods(lab, AGENTS):
        assert pod["status"]["containerStatuses"][0]["restartCount"] == 0
        assert "forbidden" not in lab.kubectl("-n", "kube-system", "logs", pod["metadata"]["name"])


def test_a_pod_resolves_a_service_and_calls_it_across_nodes(lab, before):
    deploy_web(lab, "node2")
    client = deploy(lab, "client", "node1")
    server, source = wait_for(lambda: fetch_from(lab, "client", "web"), "an answer", 120)
    assert (server, source) == ("web", f"[::ffff:{client['status']['podIP']}]")
    lookup = ("nslookup", "-type=a", "web.default.svc.cluster.local")
    answer = lab.kubectl("exec", "deployment/client", "--", *lookup)
    assert f"{plan.CLUSTER_DNS}:53" in answer and lab.cluster_ip("default/web") in answer


def test_helm_test_passes(lab, before):
    report = lab.kubelets.helm("test", "weft")
    assert "weft-test-denied" in report and "Failed" not in report
