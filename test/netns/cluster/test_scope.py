"""The watch of Pods narrows to the agent's own node, and widens when the others are needed."""

import re
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

from api_proxy import PORT, ApiProxy
from policy_tools import (
    assert_only_the_first_arrives,
    block,
    check,
    explain,
    pods,
    policy_status,
    sending_datagrams,
)
from tables import PINS
from traffic import blocked, reaches, serve
from weftlab import LabError, manifests, wait_for
from weftlab.manifests import network_policy

NODE = "node1"
SELECTOR = f"spec.nodeName={NODE}"
NARROW = {"flows.nameRemotePods": False, "remotePodsLinger": "1s"}

pytestmark = pytest.mark.lab(control="api", settings=NARROW)


@pytest.fixture(scope="module")
def shop(lab):
    places = {"web": NODE, "friend": "node2", "stranger": "node2", "neighbour": NODE}
    made = {name: lab.add_pod(f"shop/{name}", node, {"app": name}) for name, node in places.items()}
    serve(lab, made["web"], 8080)
    reaches(lab, made["friend"], made["web"].address(), 8080)
    return types.SimpleNamespace(**made)


@pytest.fixture(scope="module")
def gated_agent(lab):
    """The agent's lists and watches of all pods each pass a proxy only while an Event is set."""
    binding = manifests.new(
        "ClusterRoleBinding",
        "scope",
        roleRef={"kind": "ClusterRole", "name": "cluster-admin"},
        subjects=[{"kind": "ServiceAccount", "namespace": "kube-system", "name": "scope"}],
    )
    lab.apply([manifests.new("ServiceAccount", "kube-system/scope"), binding])
    path = "/api/v1/namespaces/kube-system/serviceaccounts/scope/token"
    token = lab.api.request("POST", path, {"spec": {}})["status"]["token"]
    proxy = ApiProxy(lab)
    gate = types.SimpleNamespace(proxy=proxy, settings={"apiServer": f"{proxy.address}:{PORT}"})
    gate.lists, gate.watches = threading.Event(), threading.Event()

    def hook(request):
        request.headers["Authorization"] = f"Bearer {token}"
        if request.resource == "pods" and "fieldSelector" not in request.query:
            (gate.watches if request.watches("pods") else gate.lists).wait()

    def open_both():
        gate.lists.set()
        gate.watches.set()

    gate.open, proxy.hook = open_both, hook
    lab.restart_agent(NODE, gate.settings)
    yield gate
    proxy.close()


@pytest.fixture
def gate(lab, shop, gated_agent):
    """Closed, before an agent that watches only its own node's pods."""
    becomes(lab, "node", 2)
    wait_for(lambda: policy_status(lab)["networkPolicies"] == 0, "earlier policies to go")
    lab.defer(gated_agent.open)
    gated_agent.lists.clear()
    gated_agent.watches.clear()
    gated_agent.proxy.requests.clear()
    return gated_agent


def cluster(lab, node=NODE):
    return lab.agent_request(node, "GET", "/v1/status")[1]["modules"]["cluster"]


def becomes(lab, scope, pod_count=None):
    def holds():
        now = cluster(lab)
        return now["podScope"] == scope and pod_count in (None, now["objects"]["pods"])

    wait_for(holds, f"the scope to be {scope}")
    assert lab.metrics(NODE).value("weft_watch_pod_scope", scope=scope) == 1


def wide(gate, verb):
    """The requests for all pods; `verb` is "lists" or "watches"."""
    return gate.proxy.seen(lambda r: getattr(r, verb)("pods") and "fieldSelector" not in r.query)


def admits(app, *peers):
    return network_policy(f"shop/{app}", **pods(app=app), ingress=[{"from": list(peers)}])


def by_address(*chosen):
    return [block(f"{pod.address()}/32") for pod in chosen]


def test_a_policy_widens_the_watch_and_its_end_narrows_it_without_a_wrong_packet(lab, shop, gate):
    assert "2 pods (of this node only)" in lab.run(NODE, "weft", "status").stdout
    lab.apply(admits("web", *by_address(shop.friend, shop.neighbour)))
    lab.apply(admits("stranger", pods(app="web")))
    blocked(lab, shop.stranger, shop.web.address(), 8080)
    wait_for(lambda: policy_status(lab)["networkPolicies"] == 2, "both policies")
    assert cluster(lab)["remotePodsNeededBy"] == []

    with sending_datagrams(lab, shop.web, [shop.friend, shop.stranger, shop.stranger]) as senders:
        lab.apply(admits("web", pods(app="friend")))
        becomes(lab, "listing", 2)
        assert cluster(lab)["remotePodsNeededBy"] == ["policy"]
        gate.lists.set()
        wait_for(lambda: wide(gate, "watches"), "the watch that follows the list")
        becomes(lab, "listing", 4)
        assert policy_status(lab)["waitingPods"] == 1
        check(lab, allowed=[(shop.neighbour, shop.web.address(), 8080)])
        gate.watches.set()
        becomes(lab, "cluster", 4)
        check(lab, denied=[(shop.neighbour, shop.web.address(), 8080)])

        lab.apply(admits("web", *by_address(shop.friend)))
        becomes(lab, "node", 2)
    assert_only_the_first_arrives(senders)

    # Narrowing took no list, and the watch goes on for this node alone.
    lab.add_pod("shop/far", "node2")
    lab.apply(manifests.new("Pod", "shop/near", spec=lab.get("Pod", "shop/web")["spec"]))
    becomes(lab, "node", 3)
    assert len(gate.proxy.seen(lambda r: r.lists("pods"))) == 1
    assert gate.proxy.seen(lambda r: r.watches("pods"))[-1].query["fieldSelector"] == SELECTOR


def test_add_waits_for_the_pods_that_its_policy_selects(lab, shop, gate):
    lab.apply(admits("db", pods(app="friend")))
    wait_for(lambda: policy_status(lab)["networkPolicies"] == 1, "the policy")
    with ThreadPoolExecutor() as pool:
        adding = pool.submit(lab.add_pod, "shop/db", NODE, {"app": "db"})
        becomes(lab, "listing")
        lab.add_pod("shop/unselected", NODE)
        assert not adding.done()
        gate.open()
        db = adding.result()
    assert (cluster(lab)["podScope"], policy_status(lab)["selectedPods"]) == ("cluster", 1)
    serve(lab, db, 8080)
    check(lab, [(shop.friend, db.address(), 8080)], [(shop.stranger, db.address(), 8080)])


def test_a_restart_in_either_scope_neither_leaks_nor_loses_a_packet(lab, shop, gate):
    by_block, by_label = admits("web", *by_address(shop.friend)), admits("web", pods(app="friend"))
    lab.apply(by_block)
    blocked(lab, shop.stranger, shop.web.address(), 8080)
    with sending_datagrams(lab, shop.web, [shop.friend, shop.stranger, shop.neighbour]) as senders:
        lab.restart_agent(NODE, gate.settings)
        assert not wide(gate, "lists")
        for policy in (by_label, by_label, by_block):
            lab.kill_agent(NODE)
            gate.lists.clear()
            gate.proxy.requests.clear()
            lab.apply(policy)
            lab.start_agent(NODE, gate.settings, wait=False)
            wait_for(lambda: wide(gate, "lists"), "a list of all pods")
            assert cluster(lab)["remotePodsNeededBy"] == ["takeover"]
            assert not lab.agent_request(NODE, "GET", "/v1/status")[1]["ready"]
            gate.open()
            lab.agents.wait_until_ready(NODE)
        becomes(lab, "node", 2)
    assert_only_the_first_arrives(senders)


def test_explain_widens_the_watch_after_a_wait_that_grows_with_the_cluster(lab, shop, gate):
    lab.apply([manifests.new("Node", f"idle{number}") for number in range(98)])
    lab.apply(admits("friend", pods(app="stranger")))
    wait_for(lambda: cluster(lab)["objects"]["nodes"] == 100, "the nodes")
    wait_for(lambda: policy_status(lab)["networkPolicies"] == 1, "the policy")
    gate.open()
    asked = time.monotonic()
    assert explain(lab, NODE, "shop/stranger", "shop/friend", 80)["verdict"] == "FORWARDED"
    assert explain(lab, NODE, "shop/web", shop.friend.address(), 80)["verdict"] == "DROPPED"

    wait_ms = int(re.findall(r"listing them in (\d+) ms", lab.agent_log(NODE))[-1])
    assert wait_ms <= 1200
    assert wide(gate, "lists")[0].time >= asked + (wait_ms - 1) / 1000
    becomes(lab, "node", 2)


@pytest.mark.slow
def test_add_and_explain_say_to_try_again_while_the_list_hangs(lab, shop, gate):
    lab.apply(admits("db", pods(app="friend")))
    wait_for(lambda: policy_status(lab)["networkPolicies"] == 1, "the policy")
    question = ["weft", "explain", "--from", "shop/friend", "--to", "shop/web", "--port", "80"]
    with ThreadPoolExecutor() as pool:
        asking = pool.submit(lab.run, NODE, *question, check=False)
        with pytest.raises(LabError, match="pods of other nodes, which have not been read yet"):
            lab.add_pod("shop/db", NODE, {"app": "db"})
    assert asking.result().returncode == 2
    assert "ask again" in asking.result().stderr

    # Once nothing asks, the agent gives up the list and follows its own pods again.
    becomes(lab, "node")
    lab.apply(manifests.new("Pod", "shop/near", spec=lab.get("Pod", "shop/web")["spec"]))
    becomes(lab, "node", 3)


@pytest.mark.slow
def test_a_pod_whose_tables_were_lost_comes_back_under_its_policy(lab, shop, gate):
    lab.kill_agent(NODE)
    lab.apply(admits("web", pods(app="friend")))
    lab.run(NODE, "rm", "-r", PINS)
    lab.start_agent(NODE, gate.settings, wait=False)
    wait_for(lambda: wide(gate, "lists"), "a list of all pods")
    gate.open()
    # Until then the old programs serve, and they have not heard of the policy.
    lab.agents.wait_until_ready(NODE)
    reaches(lab, shop.friend, shop.web.address(), 8080)
    check(lab, denied=[(shop.stranger, shop.web.address(), 8080)])


def test_flows_name_other_nodes_pods_only_if_that_is_asked_for(lab, shop):
    def destination():
        reaches(lab, shop.friend, shop.web.address(), 8080)
        found = wait_for(lambda: lab.flows("node2", "--to-ip", shop.web.address()), "a flow")
        return found[-1]["flow"]["destination"].get("pod_name")

    lab.restart_agent("node2", {"remotePodsLinger": "1h"})
    explain(lab, "node2", "shop/web", "shop/friend", 80)
    assert destination() is None
    assert cluster(lab, "node2")["podScope"] == "cluster"
    assert lab.flows("node2", "--pod", "shop/friend")
    done = lab.run("node2", "weft", "flows", "--pod", "shop/web", check=False)
    assert done.returncode and "flows.nameRemotePods is off" in done.stderr

    lab.restart_agent("node2", {"flows.nameRemotePods": True})
    assert cluster(lab, "node2")["remotePodsNeededBy"] == ["flows"]
    assert lab.metrics("node2").value("weft_watch_lists_total", resource="pods") == 2
    assert destination() == "web"
