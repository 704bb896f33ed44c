"""Lists that are large, cut off, or outlast their version, and what readiness waits for."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address

import pytest

from api_proxy import PORT, ApiProxy, response
from policy_tools import check
from policy_tools import pods as selecting
from sandboxes import pod_object
from traffic import reaches, serve
from weftlab import manifests, production, wait_for

pytestmark = pytest.mark.lab(nodes=1, api_server_flags=["--feature-gates=WatchList=false"])

NODE = "node1"
PODS = 60


def fill(lab, count):
    def create(number):
        pod = production.pod("bulk", f"app{number // 15}", 1, number)
        pod["spec"]["nodeName"] = production.node_name(number % 7)
        lab.api.create(pod)
        status = production.pod_status(pod, f"10.0.{number // 250}.{number % 250 + 2}", number)
        lab.patch("Pod", manifests.name_of(pod), {"status": status})

    lab.apply(manifests.new("Namespace", "bulk"))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(create, range(count)))


@pytest.fixture(scope="module")
def token(lab):
    fill(lab, PODS)
    lab.kubectl("create", "serviceaccount", "lists")
    binding = ["clusterrolebinding", "lists", "--clusterrole=cluster-admin"]
    lab.kubectl("create", *binding, "--serviceaccount=default:lists")
    path = "/api/v1/namespaces/default/serviceaccounts/lists/token"
    return lab.api.request("POST", path, {"spec": {}})["status"]["token"]


@pytest.fixture
def proxy(lab, token):
    return ApiProxy(lab)


def restart_behind(lab, proxy, token, settings=None):
    kubeconfig = lab.control.write_kubeconfig("lists", {"token": token})
    own = {"kubeconfig": str(kubeconfig), "apiServer": f"{proxy.address}:{PORT}"}
    lab.restart_agent(NODE, own | (settings or {}), wait=not settings)


def cluster(lab):
    return lab.agent_request(NODE, "GET", "/v1/status")[1]["modules"]["cluster"]


def has_all_pods(lab, count=PODS, timeout=60):
    wait_for(lambda: cluster(lab)["podScope"] == "cluster", "the list of all pods", timeout)
    assert cluster(lab)["objects"]["pods"] == count


def lists_all_pods(request):
    return request.lists("pods") and "fieldSelector" not in request.query


def watches_all_pods(request):
    return request.watches("pods") and "fieldSelector" not in request.query


def expired(**metadata):
    return response(410, json.dumps({"kind": "Status", "code": 410, "metadata": metadata}))


def cut_short():
    return response(200, '{"items":[' + " " * 100)[:-50]


def test_a_first_list_is_an_eighth_of_its_plain_size(lab, token):
    lab.restart_agent(NODE)
    has_all_pods(lab)
    plain = len(lab.api.read("/api/v1/pods"))
    assert plain > PODS * 9000
    assert lab.metrics(NODE).value("weft_watch_received_bytes_total", resource="pods") < plain / 8


def test_pages_shrink_until_they_arrive_and_go_on_after_their_version_expires(lab, proxy, token):
    def hook(request):
        if not lists_all_pods(request):
            return None
        page = request.query.get("continue", "")
        if int(request.query.get("limit", 1000)) > 40:
            return cut_short()
        if page and not page.startswith("later-"):
            return expired(**{"continue": f"later-{page}"})
        request.query["continue"] = page.removeprefix("later-")
        return None

    proxy.hook = hook
    restart_behind(lab, proxy, token)
    has_all_pods(lab)
    limits = [request.query.get("limit") for request in proxy.seen(lists_all_pods)]
    assert limits == [None, "500", "125", "31", "31", "31"]


@pytest.mark.parametrize("streams", [True, False])
def test_policies_are_never_pieced_together_from_two_versions(lab, proxy, token, streams):
    """The lab's server has streamed lists turned off, so one that has them is played here."""
    lab.apply([manifests.network_policy(f"bulk/p{number}") for number in range(2)])
    path = "/apis/networking.k8s.io/v1/networkpolicies"
    listed = lab.api.request("GET", path)
    end = {**listed["metadata"], "annotations": {"k8s.io/initial-events-end": "true"}}
    events = [{"type": "ADDED", "object": item} for item in listed["items"]]
    events.append({"type": "BOOKMARK", "object": {"metadata": end}})

    change = {"metadata": {"labels": {"ends": "the-replay"}}}

    def is_replay(request):
        return request.watches("networkpolicies") and request.query.get("resourceVersion") == "0"

    def streamed():
        return proxy.seen(lambda request: "sendInitialEvents" in request.query)

    def hook(request):
        if "sendInitialEvents" in request.query and streams:
            return response(200, "\n".join(map(json.dumps, events)))
        if is_replay(request):
            threading.Timer(1, lab.patch, ("NetworkPolicy", "bulk/p0", change)).start()
        if request.lists("networkpolicies"):
            request.query["limit"] = "1"
            return "continue" in request.query and expired(**{"continue": "later"})
        return None

    proxy.hook = hook
    restart_behind(lab, proxy, token)
    assert cluster(lab)["objects"]["networkpolicies"] == 2
    assert len(streamed()) == 1
    pages = proxy.seen(lambda request: request.path == path and "watch" not in request.query)
    assert len(pages) == 2
    assert len(proxy.seen(is_replay)) == (not streams)


def test_the_nodes_own_pods_are_followed_during_a_list_that_cannot_take_them_back(
    lab, proxy, token
):
    listed, watched = threading.Event(), threading.Event()
    lab.defer(listed.set)
    lab.defer(watched.set)
    for name in ("goes", "also-goes"):
        lab.apply(pod_object(f"bulk/{name}", NODE))
    before = lab.api.request("GET", "/api/v1/pods")

    def hook(request):
        if request.resource != "pods" or "fieldSelector" in request.query:
            return None
        if request.watches("pods"):
            return watched.wait() and None
        return listed.wait() and response(200, json.dumps(before))

    def holds(count):
        wait_for(lambda: cluster(lab)["objects"]["pods"] == count, f"{count} pods")

    proxy.hook = hook
    restart_behind(lab, proxy, token)
    own = cluster(lab)["objects"]["pods"]
    lab.apply(pod_object("bulk/comes", NODE))
    holds(own + 1)
    for name in ("goes", "also-goes"):
        lab.api.request("DELETE", f"/api/v1/namespaces/bulk/pods/{name}?gracePeriodSeconds=0")
    holds(own - 1)

    listed.set()
    wait_for(lambda: proxy.seen(watches_all_pods), "the watch that follows the list")
    assert cluster(lab)["objects"]["pods"] == len(before["items"]) - 1
    watched.set()
    has_all_pods(lab, len(before["items"]) - 1)


def test_a_node_works_before_the_pods_that_only_name_flows(lab, proxy, token):
    """`outside` plays a pod of another node."""
    released = threading.Event()
    lab.defer(released.set)
    proxy.hook = lambda request: lists_all_pods(request) and released.wait() and None
    lab.apply(manifests.new("Namespace", "shop"))
    lab.apply(pod_object("shop/far", "elsewhere", address=lab.address("outside")))
    serve(lab, "outside", 80)
    restart_behind(lab, proxy, token)

    client, web = (lab.add_pod(f"shop/{app}", NODE, {"app": app}) for app in ("client", "web"))
    serve(lab, web, 80)
    lab.apply(manifests.service("shop/web", {"app": "web"}))
    reaches(lab, client, lab.cluster_ip("shop/web"), 80)
    assert cluster(lab)["podScope"] == "listing"

    rule = {"to": [{"podSelector": {}}]}
    lab.apply(manifests.network_policy("shop/picky", **selecting(app="picky"), egress=[rule]))
    wait_for(lambda: cluster(lab)["objects"]["networkpolicies"], "the policy")
    with ThreadPoolExecutor() as pool:
        adding = pool.submit(lab.add_pod, "shop/picky", NODE, {"app": "picky"})
        wait_for(lambda: "policy" in cluster(lab)["remotePodsNeededBy"], "the pod to wait")
        assert not adding.done()
        released.set()
    check(lab, allowed=[(adding.result(), lab.address("outside"), 80)])


def test_a_node_with_another_plugins_pods_hands_out_no_address_until_it_knows_all(
    lab, proxy, token
):
    released = threading.Event()
    lab.defer(released.set)
    proxy.hook = lambda request: lists_all_pods(request) and released.wait() and None
    lab.apply(pod_object("bulk/old", NODE, address="10.244.200.2"))
    restart_behind(lab, proxy, token)
    with ThreadPoolExecutor() as pool:
        adding = pool.submit(lab.add_pod, "bulk/new", NODE)
        with pytest.raises(TimeoutError):
            adding.result(timeout=1)
        released.set()
    assert adding.result().address()


def test_an_empty_node_does_not_reuse_the_address_of_another_plugins_pod(lab, proxy, token):
    released = threading.Event()
    lab.defer(released.set)
    proxy.hook = lambda request: lists_all_pods(request) and released.wait() and None
    restart_behind(lab, proxy, token)
    taken = str(ip_address(lab.add_pod("bulk/first", NODE).address()) + 1)
    lab.apply([manifests.new("Node", "old"), pod_object("bulk/far", "old", address=taken)])
    backend = {"addresses": [taken], "nodeName": "old"}
    lab.apply(manifests.endpoint_slice("bulk/far", "bulk/far", [backend]))
    restart_behind(lab, proxy, token)
    with ThreadPoolExecutor() as pool:
        adding = pool.submit(lab.add_pod, "bulk/second", NODE)
        with pytest.raises(TimeoutError):
            adding.result(timeout=1)
        released.set()
    assert adding.result().address() != taken


def test_a_migrating_node_lists_every_pod_before_it_works(lab, proxy, token):
    asked, released = threading.Event(), threading.Event()
    lab.defer(released.set)
    proxy.hook = lambda request: (
        lists_all_pods(request) and (asked.set() or released.wait()) and None
    )
    restart_behind(
        lab, proxy, token, {"migration.enabled": "true", "flows.nameRemotePods": "false"}
    )
    assert asked.wait(60)
    assert cluster(lab)["remotePodsNeededBy"] == ["migration"]
    assert cluster(lab)["objects"]["pods"] == 0, "it lists none of its own first"


@pytest.mark.slow
def test_a_list_finishes_over_a_link_too_slow_for_the_servers_time_limit(make_lab):
    lab = make_lab(nodes=1, install=False, api_server_flags=["--request-timeout=3s"])
    fill(lab, 900)
    lab.run("control", "sysctl", "net.ipv4.tcp_wmem=4096 8192 8192")
    shaper = ("tbf", "rate", "160kbit", "burst", "4k", "latency", "2s")
    lab.run("control", "tc", "qdisc", "add", "dev", "eth0", "root", *shaper)
    lab.start_agent(NODE)
    has_all_pods(lab, 900, timeout=180)
    assert lab.metrics(NODE).value("weft_watch_errors_total", resource="pods") >= 1
