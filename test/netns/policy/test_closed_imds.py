"""The two cases in which the instance metadata service is closed to pods with no setting."""

import pytest

from flow_tools import wait_for_flow
from overlay import dropped
from packaging_tools import render
from traffic import TIMEOUT, http_get, probe
from weftlab import manifests, plan, programs, wait_for

TOKEN = "/metadata/identity/oauth2/token?api-version=2018-02-01&resource=arm"
MANAGED = {"azure": {"enabled": True, "identity": "managed"}}


@pytest.fixture(scope="module", params=["overlay", "vnet"])
def lab(request, module_lab):
    return module_lab(
        control="files",
        nodes=1,
        ipam=request.param,
        settings={"connections.sweepInterval": "200ms"},
    )


def gets_token(lab, host):
    return "access_token" in http_get(lab, host, plan.IMDS, 80, TOKEN, {"Metadata": "true"}, 20)[1]


def restrict_imds(lab, table):
    """Adds the rule of `az aks create --enable-imds-restriction`, and returns its drop counter."""
    programs.install("kube-proxy")
    iptables = ("iptables-nft", "-t", table)
    rule = f"FORWARD ! -s {lab.address('node1')} -d {plan.IMDS} -p tcp --dport 80 -j DROP".split()
    lab.run("node1", *iptables, "-I", *rule)
    lab.defer(lambda: lab.run("node1", *iptables, "-D", *rule))
    return lambda: int(lab.run("node1", *iptables, "-nvxL", "FORWARD", "1").stdout.split()[0])


def assert_restricted(lab, pod, drops):
    before = drops()
    assert probe(lab, pod, plan.IMDS, 80, timeout=0.2).outcome == TIMEOUT
    wait_for(lambda: drops() > before, "the rule to drop the packet")


@pytest.mark.parametrize("table", ["filter", "mangle"])
def test_the_restriction_of_aks_holds_for_every_pod(lab, table):
    pods = [lab.add_pod(name, "node1") for name in ("shop/web", "kube-system/addon")]
    assert all(gets_token(lab, pod) for pod in pods)
    drops = restrict_imds(lab, table)
    for pod in pods:
        assert_restricted(lab, pod, drops)
    assert gets_token(lab, "node1")


@pytest.mark.slow
def test_flows_show_what_the_restriction_drops(lab):
    pod = lab.add_pod("shop/curious", "node1")
    assert gets_token(lab, pod)
    assert_restricted(lab, pod, restrict_imds(lab, "filter"))
    filters = ("--from-pod", "shop/curious", "--verdict", "DROPPED")
    assert wait_for_flow(lab, "node1", *filters)["drop_reason_desc"] == "DROPPED_BY_HOST"
    [row] = lab.weft("node1", "top", "--from-pod", "shop/curious")["drops"]
    assert (row["destination"], row["packets"]) == (plan.IMDS, 1)


def test_the_restriction_holds_when_the_routes_do_not_fit(make_lab):
    lab = make_lab(control="files", nodes=1, ipam="overlay")
    lab.stop_agent("node1")
    lab.run("node1", "weft", "uninstall")
    lab.agents.install_plugin("node1")
    for index in range(100, 180):
        status = {"addresses": [{"type": "InternalIP", "address": f"10.224.9.{index}"}]}
        lab.apply(manifests.new("Node", f"other{index}", status=status))
    lab.start_agent("node1", {"tables.routes": "64"})
    assert "cannot write all" in lab.agent_log("node1")
    assert_restricted(lab, lab.add_pod("shop/web", "node1"), restrict_imds(lab, "filter"))


def use_chart_settings(lab, **policy):
    programs.install("kubelet")
    agent = render({**MANAGED, "config": {"ipam": "vnet", "policy": policy}})["DaemonSet/weft"]
    config = lab.path("node1", "/run/weftd.json")
    config.write_text(agent["spec"]["template"]["metadata"]["annotations"]["weft.io/config"])
    lab.stop_agent("node1")
    lab.start_agent("node1", under=("sh", "-c", 'exec "$@" --config=/run/weftd.json', "sh"))


def test_a_managed_identity_is_kept_from_pods_unless_their_namespace_is_listed(lab):
    def assert_blocked(pod):
        with dropped(lab, "node1", "IMDS_BLOCKED"):
            assert probe(lab, pod, plan.IMDS, 80, timeout=0.2).outcome == TIMEOUT

    web, addon = (lab.add_pod(name, "node1") for name in ("shop/web", "kube-system/addon"))
    use_chart_settings(lab)
    assert_blocked(web)
    assert_blocked(addon)
    assert gets_token(lab, "node1")

    use_chart_settings(lab, imdsExemptNamespaces=["kube-system"])
    assert_blocked(web)
    assert gets_token(lab, addon)
