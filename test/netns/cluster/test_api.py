"""The agent against a real API server, behind a proxy that breaks things."""

import contextlib
import itertools
import json
import threading

import pytest

from api_proxy import PORT, ApiProxy, response
from definitions import GROUP, definition
from policy_tools import check
from releases import answers, wait_until_shared
from sandboxes import pod_object
from tables import meaning
from traffic import REFUSED, backends, blocked, http_get, probe, reaches, serve
from weftlab import manifests, plan, programs, wait_for

pytestmark = pytest.mark.lab(nodes=1)

NODE = "node1"
ACCOUNT = "/run/secrets/kubernetes.io/serviceaccount"
KINDS = ("nodes", "namespaces", "pods", "services", "endpointslices", "networkpolicies", "leases")
numbers = itertools.count()


def new_token(lab):
    """A token of a new service account, and that account's name."""
    name = f"agent-{next(numbers)}"
    binding = manifests.new(
        "ClusterRoleBinding",
        name,
        roleRef={"kind": "ClusterRole", "name": "cluster-admin"},
        subjects=[{"kind": "ServiceAccount", "namespace": "kube-system", "name": name}],
    )
    lab.apply([manifests.new("ServiceAccount", f"kube-system/{name}"), binding])
    path = f"/api/v1/namespaces/kube-system/serviceaccounts/{name}/token"
    return lab.api.request("POST", path, {"spec": {}})["status"]["token"], name


def mount_account(lab, token):
    """As the kubelet does it: a new folder, then a swap of one link."""
    home = lab.path(NODE, ACCOUNT)
    data = home / f"..{next(numbers)}"
    data.mkdir(parents=True)
    authority = (lab.control.pki / "ca.crt").read_text()
    for name, text in {"token": token, "ca.crt": authority, "namespace": "kube-system"}.items():
        (data / name).write_text(text)
        if not (home / name).is_symlink():
            (home / name).symlink_to(f"..data/{name}")
    (home / "..new").symlink_to(data.name)
    (home / "..new").replace(home / "..data")


def use(lab, server, wait=True, **settings):
    """Restarts the agent with the credentials of a pod."""
    lab.restart_agent(NODE, {"kubeconfig": None, "apiServer": f"{server}:{PORT}", **settings}, wait)


def status(lab):
    try:
        return lab.agent_request(NODE, "GET", "/v1/status")[1]
    except OSError as error:
        raise AssertionError(error) from None


def problems(lab):
    return " ".join(p["message"] for p in status(lab)["problems"] if p["module"] == "cluster")


def metric(lab, name, resource):
    return lab.metrics(NODE).value(name, resource=resource)


def count(lab, resource):
    return status(lab)["modules"]["cluster"]["objects"][resource]


def follows_a_change(lab):
    before = count(lab, "networkpolicies")
    lab.apply(manifests.network_policy(f"kube-public/change-{next(numbers)}"))
    wait_for(lambda: count(lab, "networkpolicies") == before + 1, "the new policy", 60)


def point(lab, service, *pods, name=None):
    lab.apply(manifests.endpoint_slice(name or service, service, [p.address() for p in pods]))


@pytest.fixture(scope="module")
def token(lab):
    return new_token(lab)[0]


@pytest.fixture
def proxy(lab, token):
    mount_account(lab, token)
    return ApiProxy(lab)


@pytest.fixture(scope="module")
def pods(lab):
    """A client and three servers."""
    made = [lab.add_pod(f"shop/{name}", NODE, {"app": name}) for name in ("client", *"abc")]
    for pod in made[1:]:
        serve(lab, pod, 80)
    return made


def test_a_restart_behind_slow_paged_lists_loses_no_request(lab, proxy, pods):
    client, *servers = pods
    lab.apply([manifests.service("shop/web"), manifests.service("shop/old")])
    for number, server in enumerate(servers):
        point(lab, "shop/web", server, name=f"shop/web-{number}")
    point(lab, "shop/old", servers[0])
    web, old = lab.cluster_ip("shop/web"), lab.cluster_ip("shop/old")
    names = {server.name for server in servers}
    wait_for(lambda: set(backends(lab, client, web, 80)) == names, "all three backends")
    reaches(lab, client, old, 80)

    turn = threading.Semaphore(0)

    def one_at_a_time(request):
        if request.lists("endpointslices"):
            request.query.pop("resourceVersion", None)
            request.query["limit"] = "1"
            turn.acquire()

    proxy.hook = one_at_a_time
    lab.stop_agent(NODE)
    lab.delete(manifests.service("shop/old"))
    use(lab, proxy.address, wait=False)
    for page in range(1, 6):
        wait_for(lambda n=page: len(proxy.seen(lambda r: r.lists("endpointslices"))) == n, "a page")
        assert set(backends(lab, client, web, 80, count=60)) == names
        assert not status(lab)["ready"]
        turn.release()
    lab.agents.wait_until_ready(NODE)
    assert set(backends(lab, client, web, 80, count=60)) == names
    wait_for(lambda: not probe(lab, client, old, 80, timeout=0.3), "the old Service to go")

    # A server's cache may be older than what the previous agent enforced.
    lists = proxy.seen(lambda r: r.lists("networkpolicies") or r.lists("namespaces"))
    assert lists and not any("resourceVersion" in request.query for request in lists)


def test_removals_during_an_outage_survive_an_expired_version(lab, proxy, pods):
    client, first, second, third = pods
    policy = manifests.network_policy("shop/deny", podSelector={"matchLabels": {"app": "c"}})
    lab.apply([manifests.service("shop/db"), policy])
    point(lab, "shop/db", first)
    db = lab.cluster_ip("shop/db")
    use(lab, proxy.address)
    reaches(lab, client, db, 80, backend=first.name)
    blocked(lab, client, third.address(), 80)

    proxy.hook = lambda request: response(503)
    proxy.cut()
    wait_for(lambda: "HTTP 503" in problems(lab), "the outage to show")
    point(lab, "shop/db", second)
    lab.delete(policy)
    # A server that starts afresh has no history to resume a watch from, and answers 410.
    lab.control.stop_api_server()
    assert status(lab)["ready"]
    assert set(backends(lab, client, db, 80)) == {first.name}
    lab.control.start_api_server()

    proxy.hook = lambda request: None
    wait_for(lambda: metric(lab, "weft_watch_lists_total", "endpointslices") == 2, "a list", 90)
    reaches(lab, client, db, 80, backend=second.name)
    point(lab, "shop/db", third)
    reaches(lab, client, db, 80, backend=third.name)
    assert set(backends(lab, client, db, 80)) == {third.name}
    relist = proxy.seen(lambda r: r.lists("endpointslices"))[-1]
    assert relist.query["resourceVersionMatch"] == "NotOlderThan"

    wait_for(lambda: not problems(lab), "every watch to recover", 90)
    reaches(lab, client, third.address(), 80)

    def state():
        tables = meaning(lab, NODE)
        objects = status(lab)["modules"]["cluster"]["objects"]
        return lab.weft(NODE, "services"), objects, tables["services"], tables["pods"]

    recovered = state()
    use(lab, proxy.address)
    assert recovered == state()


def test_a_pod_may_be_heard_of_before_its_namespace(lab, proxy, pods):
    """`outside` plays a pod of another node, since ADD would fetch the Namespace of a local one."""
    _, easy, picky, wrong = pods
    call = lab.address("outside"), 80
    serve(lab, "outside", 80)

    def may_call(app, **labels):
        rule = {"to": [{"namespaceSelector": {"matchLabels": labels} if labels else {}}]}
        subject = {"matchLabels": {"app": app}}
        return manifests.network_policy(f"shop/{app}", podSelector=subject, egress=[rule])

    def hold_namespaces(request):
        if request.watches("namespaces"):
            released.wait()

    released = threading.Event()
    lab.defer(released.set)
    proxy.hook = hold_namespaces
    lab.apply([may_call("a"), may_call("b", team="late"), may_call("c", team="other")])
    use(lab, proxy.address)
    check(lab, denied=[(easy, *call)])

    lab.apply(manifests.new("Namespace", "late", {"team": "late"}))
    lab.apply(pod_object("late/web", "elsewhere", address=call[0]))
    reaches(lab, easy, *call)
    check(lab, denied=[(picky, *call)])

    released.set()
    reaches(lab, picky, *call)
    use(lab, proxy.address)
    check(lab, allowed=[(easy, *call), (picky, *call)], denied=[(wrong, *call)])


def test_a_silent_connection_is_replaced_and_the_name_is_looked_up_again(lab, proxy, pods):
    def resolve_to(address):
        draft = lab.path(NODE, "/etc/hosts.new")
        draft.write_text(f"127.0.0.1 localhost\n{address} api.lab.test\n")
        draft.replace(draft.with_name("hosts"))

    client, first, second, _ = pods
    lab.apply(manifests.service("shop/dns"))
    point(lab, "shop/dns", first)
    address = lab.cluster_ip("shop/dns")
    resolve_to(proxy.address)
    use(lab, "api.lab.test", apiSilenceTimeout="4s")
    reaches(lab, client, address, 80, backend=first.name)

    released = threading.Event()
    lab.defer(released.set)
    proxy.hook = lambda request: released.wait() and None
    proxy.freeze()
    point(lab, "shop/dns", second)
    wait_for(lambda: metric(lab, "weft_watch_age_seconds", "endpointslices") > 4, "an old watch")
    reaches(lab, client, address, 80, backend=first.name)

    moved = ApiProxy(lab, "outside")
    resolve_to(moved.address)
    reaches(lab, client, address, 80, backend=second.name)
    assert moved.seen(lambda r: r.watches("endpointslices"))
    assert not moved.seen(lambda r: r.lists("endpointslices"))


def test_a_rotated_token_is_used_and_del_works_while_it_is_refused(lab, proxy):
    old, account = new_token(lab)
    mount_account(lab, old)
    use(lab, proxy.address)
    pod = lab.add_pod("shop/leaving", NODE)

    def refused():
        proxy.cut()
        return "HTTP 403" in problems(lab)

    lab.api.request("DELETE", f"/apis/rbac.authorization.k8s.io/v1/clusterrolebindings/{account}")
    wait_for(refused, "the old token to be refused")
    assert lab.cni(NODE, "DEL", container_id=pod.container_id, netns=pod.netns).returncode == 0
    assert pod.address() not in str(lab.weft(NODE, "endpoints"))

    new, _ = new_token(lab)
    mount_account(lab, new)
    follows_a_change(lab)
    assert proxy.seen(lambda r: r.headers["Authorization"] == f"Bearer {new}")
    for secret in (old, new):
        assert secret not in lab.agent_log(NODE) + str(status(lab))


def test_retry_after_is_obeyed_and_failures_back_off(lab, proxy):
    def times(resource):
        return [request.time for request in proxy.seen(lambda r: r.lists(resource))]

    def overloaded(request):
        if request.lists("pods") and len(times("pods")) == 1:
            return response(429, Retry_After=2)
        if request.lists("services") and len(times("services")) <= 4:
            return response(200, "<html>a captive portal</html>")
        return None

    proxy.hook = overloaded
    use(lab, proxy.address)
    assert times("pods")[1] - times("pods")[0] >= 2
    waits = [later - earlier for earlier, later in itertools.pairwise(times("services"))]
    assert all(wait >= least for wait, least in zip(waits, (0.09, 0.19, 0.39, 0.79), strict=True))
    assert metric(lab, "weft_watch_errors_total", "services") == 4


def test_watches_resume_from_bookmarks_without_a_list(lab, proxy):
    def brief(request):
        if "watch" in request.query:
            request.query["timeoutSeconds"] = "4"

    proxy.hook = brief
    use(lab, proxy.address)
    # The agent does not watch this Lease, so only a bookmark can tell it of the version.
    lab.apply(manifests.new("Lease", "kube-system/unwatched"))
    version = int(lab.get("Lease", "kube-system/unwatched")["metadata"]["resourceVersion"])
    wait_for(
        lambda: proxy.seen(
            lambda r: r.watches("leases") and int(r.query["resourceVersion"]) >= version
        ),
        "a watch from the bookmark",
        60,
    )
    assert count(lab, "leases") == 1
    follows_a_change(lab)
    # The node's own pods are listed before all of them are.
    for kind in KINDS:
        assert metric(lab, "weft_watch_lists_total", kind) == 1 + (kind == "pods")


@pytest.mark.parametrize("fault", ["name", "authority"])
def test_a_server_that_cannot_be_verified_gets_no_request(lab, token, fault):
    mount_account(lab, token)
    proxy = ApiProxy(lab, "outside" if fault == "name" else "control")
    if fault == "authority":
        stranger = (lab.control.pki / "tokens.crt").read_text()
        lab.path(NODE, f"{ACCOUNT}/ca.crt").write_text(stranger)
    use(lab, proxy.address, wait=False)
    wait_for(lambda: "certificate" in problems(lab), "the reason")
    assert not status(lab)["ready"]
    assert not proxy.requests


def test_tls_server_name_is_verified_in_place_of_the_address(lab, token):
    proxy = ApiProxy(lab, "outside")
    path = lab.control.write_kubeconfig("named", {"token": token})
    path.write_text(
        path.read_text().replace('"server"', '"tls-server-name": "api.lab.test", "server"')
    )
    use(lab, proxy.address, kubeconfig=str(path))
    assert proxy.requests[0].headers["Host"] == f"api.lab.test:{PORT}"


def test_a_pod_that_the_watch_has_not_brought_is_fetched(lab, proxy):
    use(lab, proxy.address)
    wait_for(lambda: proxy.seen(lambda r: r.watches("pods")), "the watch")
    proxy.freeze()
    lab.add_pod("shop/early", NODE)
    assert proxy.seen(lambda r: r.path == "/api/v1/namespaces/shop/pods/early")


def test_a_balancers_404_is_not_taken_for_a_missing_crd(lab, proxy):
    proxy.hook = lambda request: response(404, "404 page not found")
    use(lab, proxy.address, wait=False)
    wait_for(lambda: len(proxy.seen(lambda r: r.path == "/version")) > 1, "a second round")
    watches = status(lab)["modules"]["cluster"]["watches"]
    assert not any(watch["synced"] for watch in watches.values())


@pytest.mark.parametrize("served", [True, False])
def test_the_service_range_is_followed_where_the_server_has_it(lab, proxy, pods, served):
    if not served:
        proxy.hook = lambda request: request.resource == "servicecidrs" and response(404)
    use(lab, proxy.address)
    assert status(lab)["modules"]["cluster"]["watches"]["servicecidrs"]["served"] == served
    reply = probe(lab, pods[0], "10.96.200.200", 80, timeout=20 if served else 0.3)
    assert (reply.outcome == REFUSED) == served


@pytest.mark.parametrize(("cause", "runs"), [("nothing", 1), ("expiry", 3), ("refusal", 2)])
def test_a_credential_plugin_runs_again_only_when_needed(lab, proxy, token, tmp_path, cause, runs):
    expiry = "2001-01-01T00:00:00.5+02:00" if cause == "expiry" else "2999-01-01T00:00:00Z"
    credential = json.dumps({"status": {"token": token, "expirationTimestamp": expiry}})
    script = f"echo run >> {tmp_path}/runs; echo '{credential}'"
    path = lab.control.write_kubeconfig(
        "plugin", {"exec": {"command": "sh", "args": ["-c", script]}}
    )
    path.write_text(path.read_text().replace(f":{plan.API_PORT}", f":{PORT}"))
    if cause == "refusal":
        proxy.hook = lambda request: response(401) if len(proxy.requests) == 1 else None
    (tmp_path / "kubectl-weft").symlink_to(programs.BUILD / "weft")
    lab.run("outside", tmp_path / "kubectl-weft", "status", "--kubeconfig", path, check=False)
    assert len(proxy.requests) == 3, "it lists readers' pods, the agents' pods and the nodes"
    assert {request.headers["Authorization"] for request in proxy.requests} == {f"Bearer {token}"}
    assert (tmp_path / "runs").read_text().count("run") == runs


@pytest.mark.parametrize("version", ["v1alpha2", pytest.param("v1beta1", marks=pytest.mark.slow)])
def test_a_crd_is_picked_up_and_an_unreadable_policy_fails_closed(lab, pods, version):
    def served():
        return status(lab)["modules"]["cluster"]["watches"]["clusternetworkpolicies"]["served"]

    def events():
        selector = f"reason=PolicyUnreadable,involvedObject.name={version}"
        return lab.api.request("GET", f"/api/v1/events?fieldSelector={selector}")["items"]

    client, server, *_ = pods
    assert not served()
    lab.api.create(definition(version))
    policy = {
        "apiVersion": f"{GROUP}/{version}",
        "kind": "ClusterNetworkPolicy",
        "metadata": {"name": version},
        "spec": {
            "tier": "Admin",
            "priority": 1,
            "subject": {"namespaces": {}},
            "ingress": [{"action": "Deny", "from": [{"fromTheFuture": {}}]}],
        },
    }
    lab.api.create(policy)
    blocked(lab, client, server.address(), 80)
    assert "spec.ingress[0].from[0]" in problems(lab)
    (event,) = wait_for(events, "the Event")
    assert (event["type"], event["source"]["host"]) == ("Warning", NODE)

    path = f"/apis/{GROUP}/{version}/clusternetworkpolicies/{version}"
    for priority in (2, 3):
        lab.api.request("PATCH", path, {"spec": {"priority": priority}})
    wait_for(lambda: [event["count"] for event in events()] == [3], "the repeats to be counted")

    lab.api.delete([definition(version)])
    reaches(lab, client, server.address(), 80)
    wait_for(lambda: not served(), "the CRD to be missed")


def test_an_agent_that_reads_lists_while_it_loads_can_be_scraped_and_stopped(lab):
    def scrape():
        with contextlib.suppress(OSError):
            return http_get(lab, NODE, "127.0.0.1", 9760, "/metrics")
        return None

    lab.restart_agent(NODE, wait=False)
    assert "weft_ready" in str(wait_for(scrape, "the first metrics"))
    assert lab.stop_agent(NODE) == 0


def test_a_node_without_an_agent_still_says_that_it_is_being_deleted(lab):
    health = lab.spawn("node1", "weft", "serve-health")
    lab.defer(lambda: health.terminate() or health.wait(60))
    wait_until_shared(lab, "node1", {10256: 200})
    lab.stop_agent("node1")
    lab.defer(lambda: lab.patch("Node", "node1", {"spec": {"taints": None}}))
    taint = {"key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule"}
    lab.patch("Node", "node1", {"spec": {"taints": [taint]}})
    wait_for(lambda: answers(lab, "node1", [10256]) == {10256: 503}, "the taint to be seen", 60)

    def node_gets():
        lines = lab.kubectl("get", "--raw", "/metrics").splitlines()
        words = "apiserver_request_total{", 'resource="nodes"', 'verb="GET"'
        return [line for line in lines if all(word in line for word in words)]

    lab.kubectl("get", "node", "node1")
    before = node_gets()
    lab.patch("Node", "node1", {"spec": {"taints": None}})
    wait_for(lambda: answers(lab, "node1", [10256]) == {10256: 200}, "the taint to go", 60)
    assert before and node_gets() == before, "it polls"
