"""What the chart's roles and admission policies let a node write, on the real API server."""

import json

import pytest

from claims import block_of, claim, delete, lease_for, leases, wait_for_event
from packaging_tools import render
from sandboxes import blocks
from weftlab import manifests, programs, wait_for

# These are spelled as no agent would write them, and the IPv6 range is smaller than a block.
RANGES = ["10.244.0.9/22", "FD00:0244:0::/121"]
VALUES = {"podCIDRs": RANGES, "config": {"blockSize": {"ipv4": 25}}}
SETTINGS = {"podCIDRs": ",".join(RANGES), "blockSize.ipv4": "25"}
LEASES = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases"
EVENTS = "/api/v1/namespaces/default/events"
NOT_ITS_OWN = "only its own node's claims"

pytestmark = pytest.mark.lab(control="api", nodes=1, dual_stack=True, settings=SETTINGS)


def account(lab, name, **spec):
    path = "/api/v1/namespaces/kube-system/serviceaccounts/weft/token"
    token = lab.api.request("POST", path, {"spec": spec})["status"]["token"]
    return lab.control.write_kubeconfig(name, {"token": token})


def refusal(lab, kubeconfig, verb, path, body=None):
    """The API server's reason for refusing a dry run, or "" if it would accept the request."""
    command = (programs.find("kubectl"), "--kubeconfig", kubeconfig, verb, "--raw")
    source = ("-f", "-") if body else ()
    text = json.dumps(body) if body else None
    done = lab.run("control", *command, f"{path}?dryRun=All", *source, input=text, check=False)
    return done.stderr if done.returncode else ""


@pytest.fixture(scope="module")
def agent(lab):
    """Credentials as the kubelet gives them to node1's agent, whose claims predate the policies."""
    programs.install("kubelet")
    kinds = ("ServiceAccount", "ClusterRole", "Role", "ValidatingAdmissionPolicy")
    lab.apply([item for name, item in render(VALUES).items() if name.startswith(kinds)])
    containers = [{"name": "agent", "image": "weft"}]
    spec = {"nodeName": "node1", "serviceAccountName": "weft", "containers": containers}
    lab.apply(manifests.new("Pod", "kube-system/weft", spec={**spec, "hostNetwork": True}))
    bound = account(lab, "agent", boundObjectRef={"kind": "Pod", "name": "weft"})
    lease = manifests.new("Lease", "probe")
    wait_for(lambda: NOT_ITS_OWN in refusal(lab, bound, "create", LEASES, lease), "the policy", 60)
    return bound


def own_claim(lab, **changes):
    """A claim on a free block, as node1's agent would make it."""
    held = leases(lab, "node1")[0]
    metadata = {key: held["metadata"][key] for key in ("labels", "annotations", "ownerReferences")}
    lease = manifests.new("Lease", free_name(lab), spec=held["spec"])
    return manifests.merge(manifests.merge(lease, {"metadata": metadata}), changes)


def free_name(lab):
    taken = {item["metadata"]["name"] for item in leases(lab)}
    return min({f"weft-v4-{index}" for index in range(8)} - taken)


def test_an_agent_keeps_its_earlier_claims_and_makes_new_ones(lab, agent):
    before = leases(lab, "node1")
    lab.restart_agent("node1", {"kubeconfig": str(agent)})
    pod = lab.add_pod("shop/web", "node1")
    assert leases(lab, "node1") == before
    assert blocks(lab) == [block_of(item) for item in before]

    for lease in before:
        delete(lab, lease)
    wait_for(lambda: all(lease_for(lab, "node1", a) for a in pod.addresses), "the claims", 60)

    # This is how the claim of an earlier Node of the same name looks, until it is collected.
    path = f"{LEASES}/{before[0]['metadata']['name']}"
    lab.api.request("PATCH", path, {"metadata": {"ownerReferences": None}})
    wait_for(lambda: "ownerReferences" in lab.api.request("GET", path)["metadata"], "adoption", 60)
    assert refusal(lab, agent, "delete", path) == ""

    lab.add_pod("shop/limited", "node1", annotations={"kubernetes.io/egress-bandwidth": "fast"})
    wait_for_event(lab, "InvalidBandwidth", "limited")


def test_another_nodes_block_can_be_claimed_only_once_that_node_has_gone(lab, agent):
    mine = own_claim(lab)
    name = mine["metadata"]["name"]
    path = f"{LEASES}/{name}"
    lab.apply(manifests.new("Node", "other"))
    uid = lab.get("Node", "other")["metadata"]["uid"]
    owner = {"apiVersion": "v1", "kind": "Node", "name": "other", "uid": uid}
    claim(lab, leases(lab)[0], name, "other")
    theirs = lab.api.request("PATCH", path, {"metadata": {"ownerReferences": [owner]}})

    version = {"metadata": {"resourceVersion": theirs["metadata"]["resourceVersion"]}}
    assert NOT_ITS_OWN in refusal(lab, agent, "replace", path, manifests.merge(mine, version))
    assert NOT_ITS_OWN in refusal(lab, agent, "delete", path)
    assert "AlreadyExists" in refusal(lab, agent, "create", LEASES, mine)

    lab.delete(manifests.new("Node", "other"))
    wait_for(lambda: not leases(lab, "other"), "the garbage collector", timeout=90)
    assert refusal(lab, agent, "create", LEASES, mine) == ""


def test_a_leader_lock_is_out_of_reach_even_if_it_names_the_node(lab, agent):
    lab.apply(manifests.new("Lease", "kube-system/scheduler", spec={"holderIdentity": "node1"}))
    path = f"{LEASES}/scheduler"
    assert NOT_ITS_OWN in refusal(lab, agent, "replace", path, lab.api.request("GET", path))
    assert NOT_ITS_OWN in refusal(lab, agent, "delete", path)


def test_an_agent_publishes_and_withdraws_its_own_key_and_no_other(lab, agent):
    lab.restart_agent("node1", {"kubeconfig": str(agent), "encryption": "wireguard"})
    mine = lab.api.request("GET", f"{LEASES}/weft-key-node1")
    spec = {"holderIdentity": "other"}
    lab.apply(manifests.new("Lease", "kube-system/weft-key-other", spec=spec))
    path = f"{LEASES}/weft-key-other"
    change = {"metadata": {"annotations": mine["metadata"]["annotations"]}}
    forged = manifests.merge(lab.api.request("GET", path), change)
    assert NOT_ITS_OWN in refusal(lab, agent, "replace", path, forged)
    assert NOT_ITS_OWN in refusal(lab, agent, "delete", path)

    lab.restart_agent("node1", {"kubeconfig": str(agent)})
    wait_for(lambda: not lab.find("Lease", "kube-system/weft-key-node1"), "the key to go")


def test_a_claim_cannot_be_given_away(lab, agent):
    lease = manifests.merge(leases(lab, "node1")[0], {"spec": {"holderIdentity": "other"}})
    path = f"{LEASES}/{lease['metadata']['name']}"
    assert NOT_ITS_OWN in refusal(lab, agent, "replace", path, lease)


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({"name": "kube-controller-manager"}, NOT_ITS_OWN),
        ({"name": "weft-v4-01"}, NOT_ITS_OWN),
        ({"name": "weft-vnet-node2"}, NOT_ITS_OWN),
        ({"name": "weft-key-node2"}, NOT_ITS_OWN),
        ({"ownerReferences": []}, "only owner"),
        ({"finalizers": ["example.com/keep"]}, "no finalizer"),
        ({"labels": {"apiserver.kubernetes.io/identity": "kube-apiserver"}}, "API server"),
        ({"annotations": {"weft.io/range": "10.0.0.0/8"}}, "podCIDRs and blockSize"),
        ({"annotations": {"weft.io/range": "10.244.1.0/24"}}, "podCIDRs and blockSize"),
        ({"annotations": {"weft.io/block-size": "30"}}, "podCIDRs and blockSize"),
        ({"annotations": {"weft.io/version": "2"}}, "format 1"),
    ],
)
def test_a_claim_that_no_agent_would_make_is_refused(lab, agent, metadata, cause):
    assert cause in refusal(lab, agent, "create", LEASES, own_claim(lab, metadata=metadata))


def test_a_label_that_a_webhook_adds_does_not_stop_a_claim(lab, agent):
    lease = own_claim(lab, metadata={"labels": {"example.com/team": "platform"}})
    assert refusal(lab, agent, "create", LEASES, lease) == ""
    lease["metadata"]["labels"].pop("weft.io/block")
    assert "the label weft.io/block" in refusal(lab, agent, "create", LEASES, lease)


def test_an_agent_may_answer_weft_azure_in_its_own_lease(lab, agent):
    lease = own_claim(lab, metadata={"name": "weft-vnet-node1"})
    lease["metadata"]["annotations"] = {"weft.io/release": "10.224.1.7"}
    assert refusal(lab, agent, "create", LEASES, lease) == ""


def test_a_token_that_names_no_node_writes_nothing(lab, agent):
    unbound = account(lab, "unbound")
    assert "names no node" in refusal(lab, unbound, "create", LEASES, own_claim(lab))


def test_an_agent_writes_only_its_own_events(lab, agent):
    def event(component, host):
        return {
            "metadata": {"name": "event"},
            "involvedObject": {"kind": "Node", "name": "node1"},
            "source": {"component": component, "host": host},
        }

    for source in ("weftd", "node2"), ("kubelet", "node1"):
        body = event(*source)
        wait_for(lambda b=body: "own node" in refusal(lab, agent, "create", EVENTS, b), "a refusal")
    assert refusal(lab, agent, "create", EVENTS, event("weftd", "node1")) == ""


def test_a_kubelet_cannot_choose_its_pod_cidrs(lab, agent):
    kubelet = lab.control.issue("joining", "/O=system:nodes/CN=system:node:joining")
    node, cidrs = manifests.new("Node", "joining"), {"spec": {"podCIDRs": ["10.244.0.0/24"]}}
    nodes, path, cause = "/api/v1/nodes", "/api/v1/nodes/joining", "may not choose its own podCIDRs"
    wait_for(lambda: cause in refusal(lab, kubelet, "create", nodes, node | cidrs), "a refusal")
    assert refusal(lab, kubelet, "create", nodes, node) == ""

    lab.apply(node)
    assert cause in refusal(lab, kubelet, "replace", path, node | cidrs)
    lab.patch("Node", "joining", cidrs)
    assert refusal(lab, kubelet, "replace", path, lab.get("Node", "joining")) == ""


CONTROLLER = "--as=system:serviceaccount:kube-system:daemon-set-controller"


def dry_run(lab, *argv):
    """The API server's reason for refusing an administrator's command, or ""."""
    command = (programs.find("kubectl"), "-n", "kube-system", *argv, "--dry-run=server")
    return lab.run("control", *command, env=lab.control.client_environment(), check=False).stderr


def test_the_daemonset_may_not_delete_an_agent_that_is_unready_for_a_moment(lab, agent):
    def is_kept(ready, since, state=None, caller=(CONTROLLER,), namespace="kube-system"):
        condition = {"type": "Ready", "status": ready, "lastTransitionTime": f"2026-01-01T{since}Z"}
        container = {"name": "agent", "image": "weft", "imageID": "", "ready": False}
        status = {"phase": "Running", "startTime": "2026-01-01T11:55:00Z"}
        status |= {"conditions": [condition], "containerStatuses": [container]}
        container |= {"restartCount": 0, "state": state or {"running": {}}}
        lab.apply(manifests.merge(pod, {"metadata": {"namespace": namespace}, "status": status}))
        reason = dry_run(lab, "delete", "pod", "old", "-n", namespace, *caller)
        assert not reason or "weft-rollout" in reason, reason
        return bool(reason)

    def set_clock(now):
        spec = {"renewTime": f"2026-01-01T{now}.000000Z"}
        lab.apply(manifests.new("Lease", "kube-system/kube-controller-manager", spec=spec))

    containers = [{"name": "agent", "image": "weft"}]
    pod = manifests.new("Pod", "kube-system/old", spec={"containers": containers})
    pod["metadata"]["labels"] = render()["DaemonSet/weft"]["spec"]["selector"]["matchLabels"]
    lab.apply(pod)
    set_clock("12:00:00")
    wait_for(lambda: is_kept("False", "11:59:00"), "a kubelet's restart to keep it")
    assert is_kept("True", "12:00:01"), "the controller may not have seen this yet"
    assert not is_kept("True", "11:59:00"), "a good rollout"
    assert not is_kept("True", "13:00:00"), "a clock that has stopped"
    assert not is_kept("False", "11:55:01"), "a new pod that has never been ready"
    assert not is_kept("False", "11:59:00", {"waiting": {"reason": "CrashLoopBackOff"}})
    assert not is_kept("False", "11:59:00", caller=()), "people may delete it"
    assert not is_kept("False", "13:00:00"), "a clock that has stopped would keep it for ever"
    lab.apply(manifests.new("Namespace", "shop"))
    assert is_kept("False", "11:59:00") and not is_kept("False", "11:59:00", namespace="shop")
    shared = ("--as=system:kube-controller-manager", "--as-group=system:masters")
    assert not is_kept("False", "11:59:00", caller=shared), "it also collects garbage"
    set_clock("12:10:00")
    wait_for(lambda: not is_kept("False", "11:59:00"), "a dead node to stop holding up a rollout")


@pytest.mark.parametrize(
    ("config", "refused"),
    [
        ('{"tunnel":{"port":4789}}', "tunnel.port"),
        ('{"tunnel.port": "4789"}', "tunnel.port"),
        ("tunnel:\r\n  port: 4789\r\n", "tunnel.port"),
        ("ipam: 'vnet'", "ipam"),
        ('{"ipam": "overlay", "tunnel": {"port": 8472}, "mtu": 1400}', None),
    ],
)
def test_a_daemonset_that_would_split_the_cluster_is_refused(lab, agent, config, refused):
    lab.apply(render()["DaemonSet/weft"])
    patch = {"spec": {"template": {"metadata": {"annotations": {"weft.io/config": config}}}}}

    def reason(ready):
        path = "/apis/apps/v1/namespaces/kube-system/daemonsets/weft/status"
        lab.api.request("PATCH", path, {"status": {"numberReady": ready}})
        return dry_run(lab, "patch", "daemonset", "weft", "--patch", json.dumps(patch))

    assert f"{refused} cannot change" in reason(1) if refused else not reason(1)
    assert not reason(0), "an install that does not work may be mended"
