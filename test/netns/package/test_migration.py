"""The move from another plugin, node by node, as docs/guides/migrate.md has it."""

import pytest

import packaging_tools as tools
from mixed_cluster import LABEL, SETTINGS, MixedCluster, set_network
from weftlab import LabError, wait_for
from weftlab.agents import CONFLIST
from weftlab.kube_proxy import TUNNEL

MIGRATING = {"migration": {"enabled": True}, "tunnel": {"port": 8473}}


def test_the_chart_runs_nothing_on_a_node_without_the_label():
    items = tools.render({"config": MIGRATING})
    for name, network in (("weft", "weft"), ("weft-uninstall", "previous")):
        selector = items[f"DaemonSet/{name}"]["spec"]["template"]["spec"]["nodeSelector"]
        assert selector == {"kubernetes.io/os": "linux", LABEL: network}
    done = tools.helm_template({"config": {"migration": {"enabled": True}}})
    assert "needs config.tunnel.port" in done.stderr


def is_ready_on(lab, component, node):
    return any(
        pod["spec"].get("nodeName") == node
        and {"type": "Ready", "status": "True"}.items() <= condition.items()
        for pod in tools.pods(lab, f"app.kubernetes.io/component={component}")
        for condition in pod["status"].get("conditions", [])
    )


def switch(cluster, node, network):
    lab = cluster.lab
    cluster.withdraw(node)
    lab.kubectl("drain", node, "--ignore-daemonsets", "--force")
    cluster.switched.discard(node)
    set_network(lab, node, network)
    component = "agent" if network == "weft" else "uninstall"
    wait_for(lambda: is_ready_on(lab, component, node), f"{component} on {node}", 240)
    assert lab.path(node, CONFLIST).exists() == (network == "weft")
    if network == "weft":
        cluster.switched.add(node)
    lab.kubectl("uncordon", node)
    cluster.fill(node)
    cluster.settle()
    cluster.check_backends()
    print(f"{node} is on {network}: {cluster.exchanges} exchanges so far")


def refusal(action):
    with pytest.raises(LabError) as raised:
        action()
    return str(raised.value)


@pytest.mark.slow
def test_nodes_switch_and_switch_back_without_losing_an_exchange(make_lab):
    options = {"dataplane": "iptables", "install": False, "settings": SETTINGS}
    lab = make_lab(control="kubelet", nodes=3, **options)
    finish = ("--set", "config.migration.enabled=false")
    cluster = MixedCluster(lab)
    for node in lab.nodes:
        cluster.fill(node)

    with cluster.busy():
        lab.kubelets.install()
        assert "lacks the label" in refusal(lambda: lab.kubelets.install(*finish))
        assert "drain the node" in refusal(lambda: set_network(lab, "node1", "weft"))
        switch(cluster, "node1", "weft")
        switch(cluster, "node2", "weft")
        assert lab.weft("node1", "status")["modules"]["switch"]["remaining"] == 1
        switch(cluster, "node1", "previous")
        switch(cluster, "node3", "weft")
        switch(cluster, "node1", "weft")

        for node in lab.nodes:
            lab.configure(node, [f"link delete {TUNNEL}"])
            lab.path(node, "/etc/cni/net.d/10-reference.conflist").unlink()
        cluster.settle()
        lab.kubelets.install(*finish)
        lab.kubectl("-n", "kube-system", "rollout", "status", "daemonset/weft")
        lab.kubectl("label", "nodes", "--all", f"{LABEL}-")
        cluster.settle()
        cluster.check_backends()
    print(f"{cluster.exchanges} exchanges, {len(cluster.failures)} lost")

    for node in lab.nodes:
        status = lab.weft(node, "status")
        assert status["ready"] and not status["problems"], status
        routes = lab.ip(node, "route", "show", "dev", "weft0")
        assert [route["dst"] for route in routes] == ["10.244.0.0/16"]
