"""weft-api-relay with the chart's own roles, a real API server, and a real agent."""

import contextlib
import gzip
import itertools
import json
import signal
import ssl
import zlib
from urllib.parse import urlencode

import pytest

from definitions import definition
from packaging_tools import render
from traffic import reaches, serve
from weftlab import manifests, plan, production, programs, wait_for
from weftlab.agents import exchange
from weftlab.api_relay import NAME, PORT, ApiRelays

pytestmark = pytest.mark.lab(nodes=1, install=False)

NODE = "node1"
HOSTS = {"one": "10.225.0.11", "two": "10.225.0.12"}
DIRECTORY = f"/api/v1/namespaces/kube-system/configmaps/{NAME}"
NAMES = "metadata(name)"
numbers = itertools.count()


@pytest.fixture(scope="module")
def installed(lab):
    relays = ApiRelays(lab)
    items = render({"apiRelay": {"enabled": True}}).values()
    lab.apply([item for item in items if "Role" in item["kind"] or "Account" in item["kind"]])
    user = {"token": relays.token(NAME, audiences=())}
    relays.kubeconfig = lab.control.write_kubeconfig("relay", user)
    relays.write_token(relays.token_file, "weft")
    for host, address in HOSTS.items():
        lab.add_host(host, [address])
    user = {"token": relays.token("weft", audiences=())}
    relays.agent_settings["kubeconfig"] = str(lab.control.write_kubeconfig("agent", user))
    lab.apply(manifests.new("Namespace", "shop"))
    return relays


@pytest.fixture
def relays(lab, installed):
    for host in HOSTS:
        if not installed.pid(host):
            installed.start(host)
    if not lab.agent_pid(NODE):
        lab.start_agent(NODE, installed.agent_settings)
    wait_for(lambda: all_through_relay(lab), "every watch to go through the relay", 90)
    return installed


def cluster(lab):
    return lab.agent_request(NODE, "GET", "/v1/status")[1]["modules"]["cluster"]


def all_through_relay(lab):
    return all(watch["viaRelay"] for watch in cluster(lab)["watches"].values())


def replica_in_use(lab):
    in_use = cluster(lab)["relay"]
    return next((host for host, address in HOSTS.items() if f"/{address}:" in in_use), None)


def lists(lab):
    metrics = lab.metrics(NODE)
    return {
        kind: metrics.value("weft_watch_lists_total", resource=kind)
        for kind in cluster(lab)["objects"]
    }


def follows_a_change(lab, timeout=30):
    before = cluster(lab)["objects"]["services"]
    lab.apply(manifests.service(f"shop/change-{next(numbers)}"))
    wait_for(lambda: cluster(lab)["objects"]["services"] == before + 1, "the Service", timeout)


def entries(lab):
    data = lab.api.request("GET", DIRECTORY).get("data", {})
    return {name: json.loads(text) for name, text in data.items()}


def connect(lab, host="one"):
    context = ssl.create_default_context(cadata=entries(lab)[host]["certificate"])
    plain = lab.socket("outside")
    plain.settimeout(30)
    plain.connect((HOSTS[host], PORT))
    return context.wrap_socket(plain, server_hostname=NAME)


def target(path, **query):
    return f"{path}?{urlencode({'fields': NAMES, 'resourceVersion': '0', **query})}"


def ask(lab, token, path, **query):
    """The status and the parsed body. After a bad token the relay makes the sender wait."""

    def answer():
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        with connect(lab) as stream:
            reply, body = exchange(stream, "GET", target(path, **query), headers=headers)
        compressed = reply.getheader("Content-Encoding") == "gzip"
        return reply.status != 429 and (reply.status, gzip.decompress(body) if compressed else body)

    status, body = wait_for(answer, "the relay to review the token")
    return status, json.loads(body)


def watch(lab, token, path, version, **query):
    """Starts a watch, and gives its events but for bookmarks."""
    stream = connect(lab)
    lab.defer(stream.close)
    line = target(path, watch=1, resourceVersion=version, **query)
    stream.sendall(f"GET {line} HTTP/1.1\r\nAuthorization: Bearer {token}\r\n\r\n".encode())
    file = stream.makefile("rb")
    lab.defer(file.close)
    assert b" 200 " in file.readline()
    while file.readline().strip():
        pass

    def events():
        inflater, text = zlib.decompressobj(wbits=31), b""
        while data := file.read1():
            *lines, text = (text + inflater.decompress(data)).split(b"\n")
            yield from (event for event in map(json.loads, lines) if event["type"] != "BOOKMARK")

    return events()


def test_an_agent_serves_pods_and_services_through_the_relay(lab, relays):
    client, web = (lab.add_pod(f"shop/{app}", NODE, {"app": app}) for app in ("client", "web"))
    serve(lab, web, 80)
    lab.apply(manifests.service("shop/web", {"app": "web"}))
    reaches(lab, client, lab.cluster_ip("shop/web"), 80)
    sent = relays.metrics(replica_in_use(lab))
    assert sent.value("weft_api_relay_sent_lists_total", resource="pods") >= 2
    assert sent.value("weft_api_relay_sent_events_total", resource="endpointslices")
    # The relay cannot know that its policies are the latest, so the first list is not its own.
    assert sent.value("weft_api_relay_sent_lists_total", resource="networkpolicies") == 0
    assert all_through_relay(lab)


@pytest.mark.slow
def test_annotations_that_opt_in_to_http_reach_the_agent(lab, relays):
    lab.restart_agent(NODE, relays.agent_settings | {"flows.http.enabled": "true"})
    wait_for(lambda: all_through_relay(lab), "every watch to go through the relay", 90)
    lab.add_pod("observed/web", NODE)
    for kind, name, value in (("Namespace", "observed", True), ("Pod", "observed/web", False)):
        annotations = {"weft.io/observe-http": str(value).lower()}
        lab.patch(kind, name, {"metadata": {"annotations": annotations}})
        wait_for(lambda n=value: lab.metrics(NODE).value("weft_http_observed_pods") == n, name)
    lab.restart_agent(NODE, relays.agent_settings)


def test_only_what_weft_reads_is_sent_and_only_when_it_changes(lab, relays):
    token, pods = relays.token("weft"), "/api/v1/pods"
    version = ask(lab, token, pods)[1]["metadata"]["resourceVersion"]
    live = watch(lab, token, pods, version)
    of_node = watch(lab, token, pods, version, fieldSelector="spec.nodeName=far")
    other, pod = (production.pod("shop", "web", 1, number) for number in range(2))
    pod["spec"]["nodeName"], name = "far", manifests.name_of(pod)
    lab.api.create(other)
    lab.api.create(pod)
    for ready in (False, True, False):
        lab.patch("Pod", name, {"status": production.pod_status(pod, "10.0.0.9", 1, ready)})
    lab.patch("Pod", name, {"metadata": {"annotations": {"unread": "1"}}})
    lab.patch("Pod", name, {"metadata": {"labels": {"read": "1"}}})
    lab.api.delete([pod, other])

    events = [next(live) for _ in range(7)]
    assert [event["type"] for event in events[:4]] == ["ADDED", "ADDED", "MODIFIED", "MODIFIED"]
    assert events[2]["object"]["status"] == {
        "phase": "Running",
        "podIP": "10.0.0.9",
        "podIPs": [{"ip": "10.0.0.9"}],
    }
    assert events[3]["object"]["metadata"]["labels"]["read"] == "1"
    assert "SETTING" not in json.dumps(events)
    assert [next(of_node) for _ in range(3)] == events[1:4]
    later = watch(lab, token, pods, events[2]["object"]["metadata"]["resourceVersion"])
    assert [next(later) for _ in range(4)] == events[3:]


def test_an_agent_that_is_ahead_is_never_taken_back(lab, relays):
    token, path = relays.token("weft"), "/api/v1/namespaces"
    now = int(lab.api.request("GET", path)["metadata"]["resourceVersion"])
    events = watch(lab, token, path, now + 10)
    for number in range(12):
        lab.patch("Namespace", "shop", {"metadata": {"labels": {"step": str(number)}}})
    assert int(next(events)["object"]["metadata"]["resourceVersion"]) > now + 10
    newer = {"resourceVersion": now + 10**6, "resourceVersionMatch": "NotOlderThan"}
    assert ask(lab, token, path, **newer)[0] == 504
    assert ask(lab, token, path, resourceVersion="")[0] == 412


def test_a_client_reads_no_more_than_its_own_rights_allow(lab, relays):
    lab.apply(manifests.new("ServiceAccount", "kube-system/viewer"))
    lab.kubectl("create", "clusterrole", "viewer", "--verb=list", "--resource=services")
    account = "--serviceaccount=kube-system:viewer"
    lab.kubectl("create", "clusterrolebinding", "viewer", "--clusterrole=viewer", account)
    viewer, services = relays.token("viewer"), "/api/v1/services"
    assert ask(lab, viewer, services)[0] == 200
    assert ask(lab, viewer, services, watch=1, resourceVersion=1)[0] == 403
    assert ask(lab, viewer, "/api/v1/pods")[0] == 403
    assert ask(lab, viewer, "/api/v1/secrets")[0] == 404
    for token in (None, "nonsense", relays.token("weft", audiences=())):
        assert ask(lab, token, services)[0] == 401


def test_one_address_cannot_take_every_connection_without_a_token(lab, relays):
    def open_idle():
        idle = stack.enter_context(lab.socket("outside"))
        idle.settimeout(5)
        idle.connect((HOSTS[host], PORT))
        return idle

    host = replica_in_use(lab)
    with contextlib.ExitStack() as stack:
        for _ in range(512):
            open_idle()
        assert open_idle().recv(1) == b""
        follows_a_change(lab)
        assert replica_in_use(lab) == host

    def is_let_in():
        with contextlib.suppress(OSError), connect(lab, host):
            return True

    wait_for(is_let_in, "the closed connections to be forgotten")


def test_agents_and_nodes_cannot_list_a_replica_and_a_relay_cannot_use_an_agents_token(lab, relays):
    def can_write(user, *groups):
        path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        what = {"resource": "configmaps", "namespace": "kube-system", "name": NAME}
        specs = (
            {"user": user, "groups": groups, "resourceAttributes": {**what, "verb": verb}}
            for verb in ("patch", "update", "create", "delete")
        )
        return any(lab.api.request("POST", path, {"spec": s})["status"]["allowed"] for s in specs)

    assert can_write(f"system:serviceaccount:kube-system:{NAME}")
    assert not can_write("system:serviceaccount:kube-system:weft")
    assert not can_write(f"system:node:{NODE}", "system:nodes")
    review = {"spec": {"token": relays.token_file.read_text()}}
    status = lab.api.request("POST", "/apis/authentication.k8s.io/v1/tokenreviews", review)[
        "status"
    ]
    assert not status.get("authenticated")


def test_a_relay_refuses_an_agent_that_reads_more_than_it_keeps(lab, relays):
    token = relays.token("weft")
    assert ask(lab, token, "/api/v1/pods", fields="spec(nodeName)")[0] == 200
    for fields in ("spec(nodeName,priority)", "spec", "metadata(annotations(new.example/key))", ""):
        assert ask(lab, token, "/api/v1/pods", fields=fields)[0] == 409
    assert ask(lab, token, "/api/v1/pods", labelSelector="a=b")[0] == 400
    assert ask(lab, token, "/api/v1/pods", sendInitialEvents="true")[0] == 400


def test_agents_move_to_another_replica_then_to_the_api_server_and_back_without_a_list(lab, relays):
    before, first = lists(lab), replica_in_use(lab)
    relays.stop(first)
    follows_a_change(lab)
    second = replica_in_use(lab)
    assert second not in (first, None)

    assert relays.stop(second, signal.SIGTERM) == 0
    assert set(entries(lab)) == {first}
    follows_a_change(lab)
    assert replica_in_use(lab) is None
    assert "no relay" in json.dumps(lab.agent_request(NODE, "GET", "/v1/status")[1]["problems"])

    relays.start(first)
    wait_for(lambda: replica_in_use(lab) == first, "the agent to come back", 60)
    follows_a_change(lab)
    assert lists(lab) == before


@pytest.mark.slow
def test_an_agent_does_not_trust_a_replica_whose_certificate_is_not_listed(lab, relays):
    for host in HOSTS:
        relays.stop(host, signal.SIGTERM)
    relays.start("one")
    entry = {**entries(lab)["one"], "certificate": (lab.control.pki / "ca.crt").read_text()}
    lab.api.request("PATCH", DIRECTORY, {"data": {"one": None}})
    forbid = ("-n", "kube-system", "patch", "rolebinding", NAME, "--type=json", "-p")
    rename = '[{"op":"replace","path":"/subjects/0/name","value":"%s"}]'
    lab.kubectl(*forbid, rename % "nobody")
    lab.defer(lambda: lab.kubectl(*forbid, rename % NAME))
    lab.api.request("PATCH", DIRECTORY, {"data": {"one": json.dumps(entry)}})
    lab.restart_agent(NODE, relays.agent_settings)
    assert "certificate" in json.dumps(lab.agent_request(NODE, "GET", "/v1/status")[1]["problems"])
    assert replica_in_use(lab) is None
    lab.stop_agent(NODE)


@pytest.mark.slow
def test_an_older_relay_cannot_hide_a_field(lab, relays, tmp_path):
    """The older release is this one with a field of Pods struck from its table."""
    program = (programs.BUILD / NAME).read_bytes()
    assert b"nodeName,hostNetwork," in program
    older = tmp_path / NAME
    older.write_bytes(program.replace(b"nodeName,hostNetwork,", b"nodeName,hostNetworX,"))
    older.chmod(0o755)
    for host in HOSTS:
        relays.stop(host, signal.SIGTERM)
    relays.start("one", program=older)
    lab.defer(lambda: relays.stop("one"))
    lab.restart_agent(NODE, relays.agent_settings)
    lab.add_pod("shop/late", NODE)
    watches = cluster(lab)["watches"]
    assert watches["services"]["viaRelay"] and not watches["pods"]["viaRelay"]
    assert "does not keep every field" in lab.agent_log(NODE)
    lab.stop_agent(NODE)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["frozen", "cut off"])
def test_agents_leave_a_replica_that_has_stopped_following(lab, relays, fault):
    before, host = lists(lab), replica_in_use(lab)
    if fault == "frozen":
        lab.run(host, "kill", "-STOP", relays.pid(host))
        lab.defer(lambda: relays.stop(host))
    else:
        lab.configure(
            "fabric", [f"rule add priority 5 from {plan.CONTROL[0]} to {HOSTS[host]} blackhole"]
        )
        lab.defer(lambda: lab.configure("fabric", ["rule del priority 5"]))
    follows_a_change(lab, 40)
    assert replica_in_use(lab) != host
    assert lists(lab) == before


@pytest.mark.slow
def test_after_the_api_server_restarts_the_agent_lists_from_the_relay(lab, relays):
    def sent():
        each = (relays.metrics(host) for host in HOSTS)
        return sum(m.value("weft_api_relay_sent_lists_total", resource="services") for m in each)

    before = sent()
    lab.control.stop_api_server()
    lab.control.start_api_server()
    follows_a_change(lab, 90)
    wait_for(lambda: all_through_relay(lab), "every watch to return", 120)
    assert sent() > before


@pytest.mark.slow
def test_a_kind_that_appears_is_noticed_through_the_relay(lab, relays):
    def watched():
        return cluster(lab)["watches"]["clusternetworkpolicies"]

    lab.api.create(definition("v1alpha2"))
    wait_for(lambda: watched()["served"] and watched()["viaRelay"], "the CRD", 120)
    lab.api.delete([definition("v1alpha2")])
    wait_for(lambda: not watched()["served"] and watched()["viaRelay"], "its removal", 120)


def test_doctor_advises_the_relay_to_a_large_cluster(lab, installed):
    def advice():
        report = lab.weft(NODE, "doctor")
        return "apiRelay.enabled" in json.dumps(report)

    lab.stop_agent(NODE)
    lab.start_agent(NODE)
    lab.defer(lambda: lab.stop_agent(NODE))
    assert not advice()
    lab.apply([manifests.new("Node", f"idle{number}") for number in range(99)])
    wait_for(advice, "the advice")
