"""The chart's steps for encryption and egress gateways, with Helm and a real API server."""

import json

import pytest

from egress_tools import egress_policy, gateway, gateway_states
from encrypted import ON, wait_until_complete
from overlay import problems
from weftlab import LabError, manifests, programs, wait_for

CHART = programs.ROOT / "conf/helm/weft"
SET = "/apis/apps/v1/namespaces/kube-system/daemonsets/weft"
ROLE = "/apis/rbac.authorization.k8s.io/v1/clusterroles/weft"
EGRESS = "ciliumegressgatewaypolicies"

pytestmark = [pytest.mark.slow, pytest.mark.lab(control="api", nodes=1, cilium_crds=True)]


def helm(lab, *argv):
    command = (programs.find("helm"), "--namespace", "kube-system", *argv)
    return lab.run("control", *command, env=lab.control.client_environment(), timeout=120).stdout


def upgrade(lab, *values):
    """Returns the agents' new settings."""
    # The tests' own patches of the role would otherwise count as another owner's.
    flags = ("--reuse-values", "--force-conflicts", *(f"--set={each}" for each in values))
    helm(lab, "upgrade", "weft", CHART, *flags)
    return json.loads(template(lab)["metadata"]["annotations"]["weft.io/config"])


def template(lab):
    return lab.api.request("GET", SET)["spec"]["template"]


@pytest.fixture(scope="module")
def token(lab):
    """Installs the chart, and returns the credentials of node1's agent. No pod of it runs."""
    programs.install("kubelet")
    helm(lab, "install", "weft", CHART, "--set=image.repository=weft")
    containers = [{"name": "agent", "image": "weft"}]
    spec = {"nodeName": "node1", "serviceAccountName": "weft", "containers": containers}
    lab.apply(manifests.new("Pod", "kube-system/agent", spec={**spec, "hostNetwork": True}))
    path = "/api/v1/namespaces/kube-system/serviceaccounts/weft/token"
    request = {"spec": {"boundObjectRef": {"kind": "Pod", "name": "agent"}}}
    secret = lab.api.request("POST", path, request)["status"]["token"]
    return {"kubeconfig": str(lab.control.write_kubeconfig("agent", {"token": secret}))}


def roll_out(lab):
    """Does the part of a kubelet and a controller: one agent is Ready with the present settings."""
    metadata = template(lab)["metadata"]
    path = "/api/v1/namespaces/kube-system/pods/agent"
    lab.api.request("PATCH", path, {"metadata": metadata})
    ready = {"conditions": [{"type": "Ready", "status": "True"}]}
    lab.api.request("PATCH", f"{path}/status", {"status": ready})
    lab.api.request("PATCH", f"{SET}/status", {"status": {"numberReady": 1}})


def forget_egress_rule(lab):
    rules = lab.api.request("GET", ROLE)["rules"]
    kept = [rule for rule in rules if EGRESS not in rule["resources"]]
    lab.api.request("PATCH", ROLE, {"rules": kept})
    return rules


def test_the_guides_steps_pass_and_a_shortcut_is_refused(lab, token):
    def refuses(value, config):
        roll_out(lab)
        with pytest.raises(LabError, match="encryption cannot change in a rollout"):
            upgrade(lab, value)
        metadata = {"annotations": {"weft.io/config": config}}
        patch = json.dumps({"spec": {"template": {"metadata": metadata}}})

        def dry_run():
            roll_out(lab)
            try:
                lab.kubectl(
                    "-n", "kube-system", "patch", "ds/weft", "--dry-run=server", "-p", patch
                )
            except LabError as error:
                return str(error)

        assert "encryption cannot change in one rollout" in wait_for(dry_run, "the policy", 30)

    def step(*values):
        roll_out(lab)
        config = upgrade(lab, *values)
        return config.get("encryption"), config["wireguard"]["transition"]

    transition = "config.wireguard.transition"
    refuses("encryption=wireguard", "encryption: wireguard\r\n# wireguard.transition: true\r\n")
    assert step("encryption=wireguard", f"{transition}=true") == ("wireguard", True)
    assert step(f"{transition}=false") == ("wireguard", False)
    refuses("encryption=off", '{"wireguard": {"transition": true}}')
    assert step(f"{transition}=true") == ("wireguard", True)
    assert step("encryption=off") == (None, True)


def test_the_role_lets_an_agent_publish_its_key_and_read_egress_policies(lab, token):
    lab.restart_agent("node1", {**token, **ON})
    wait_until_complete(lab)
    lab.apply(egress_policy("shop", {}, gateway("node1")))
    wait_for(lambda: gateway_states(lab, "node1", "shop"), "the policy")
    lab.restart_agent("node1", token)
    leases = ("-n", "kube-system", "get", "leases")
    wait_for(lambda: "weft-key" not in lab.kubectl(*leases), "the key to be withdrawn")


def test_an_agent_without_egress_gateways_needs_no_right_to_them(lab, token):
    rules = forget_egress_rule(lab)
    lab.defer(lambda: lab.api.request("PATCH", ROLE, {"rules": rules}))
    lab.restart_agent("node1", {**token, "egressGateway.enabled": False})
    lab.add_pod("shop/web", "node1")
    assert problems(lab, "node1") == ""
    status = lab.agent_request("node1", "GET", "/v1/status")[1]
    assert EGRESS not in status["modules"]["cluster"]["watches"]
    assert lab.metrics("node1").value("weft_watch_up", resource="nodes") == 1


def test_an_upgrade_goes_on_ignoring_egress_policies_until_told(lab, token):
    lab.apply(egress_policy("old", {}, gateway("long-gone")))
    assert "egressGateway" not in upgrade(lab)
    forget_egress_rule(lab)
    for _ in range(2):
        assert upgrade(lab)["egressGateway"] == {"enabled": False}
    assert upgrade(lab, "config.egressGateway.enabled=true")["egressGateway"] == {"enabled": True}
