"""Services against a real API server: probes, outages, restarts, full tables and kube-proxy."""

import json
import time

import pytest

from service_helpers import (
    BOTH,
    DRAINING,
    PORT,
    STOPPED,
    TARGET,
    balance,
    expose,
    listed,
    node_port,
    service,
    slices,
    wait_for_backends,
)
from traffic import OK, REFUSED, TIMEOUT, Stream, backends, http_get, probe, reaches, serve
from weftlab import manifests, wait_for

HEALTH_PORT = 10256

pytestmark = pytest.mark.lab(control="api", dual_stack=True)


@pytest.fixture(scope="module")
def pods(lab):
    made = {"client": lab.add_pod("shop/client", "node1")}
    with lab.scope():
        for name, node in {"a1": "node1", "b1": "node2", "b2": "node2"}.items():
            made[name] = lab.add_pod(f"shop/{name}", node, labels={"app": "web"})
            serve(lab, made[name], TARGET)
        yield made


def health(lab, address, port=HEALTH_PORT, path="/healthz"):
    """The status and the parsed body, or (None, None) while nothing listens."""
    try:
        status, body = http_get(lab, "outside", address, port, path, timeout=10)
    except ConnectionError:
        return None, None
    return status, json.loads(body) if body else None


def health_port(lab, name):
    return lab.get("Service", name)["spec"]["healthCheckNodePort"]


def status_text(lab, node):
    return lab.run(node, "weft", "status", check=False).stdout


def events(lab, reason):
    items = lab.api.request("GET", "/api/v1/namespaces/shop/events")["items"]
    return [(e["involvedObject"]["name"], e["message"]) for e in items if e["reason"] == reason]


def test_pods_and_hosts_reach_the_api_server_by_its_service(lab, pods):
    for client in (pods["client"], "node1"):
        with lab.socket(client) as stream:
            stream.settimeout(10)
            stream.connect(("10.96.0.1", 443))
            stream.sendall(b"GET / HTTP/1.0\r\n\r\n")
            assert b"HTTPS server" in stream.recv(1000)


def test_traffic_distribution_prefers_the_clients_node(lab, pods):
    lab.apply(service("shop/near", selector={"app": "web"}, trafficDistribution="PreferSameNode"))
    call = lab.cluster_ip("shop/near"), PORT
    for client, wanted in ((pods["client"], {"shop/a1"}), ("node2", {"shop/b1", "shop/b2"})):
        wait_for(lambda c=client, w=wanted: set(backends(lab, c, *call)) == w, "the near backends")


@pytest.mark.parametrize("floating", [True, False], ids=["floating", "node-port"])
@pytest.mark.parametrize("policy", ["Cluster", "Local"])
def test_azures_load_balancer_finds_and_uses_the_right_nodes(lab, pods, floating, policy):
    name = f"shop/lb-{policy.lower()}-{int(floating)}"
    expose(lab, name, [pods["b1"]], type="LoadBalancer", externalTrafficPolicy=policy)
    balancer = balance(lab, name, floating=floating)
    healthy = ["node2"] if policy == "Local" else lab.nodes
    wait_for(lambda: balancer.probe() == healthy, "the probes to pass")
    assert balancer.probe(shared=True) == healthy

    for node in healthy:
        balancer.use(node)
        for family in lab.families:
            for protocol in ("tcp", "udp"):
                reply = probe(lab, "outside", balancer.address(family), PORT, protocol, 10)
                assert reply.source == lab.address("outside" if policy == "Local" else node, family)

    # Azure's would fail a backend that lands on itself, so the node must not let the call out.
    balancer.use()
    for client in (pods["b1"], pods["client"], "node1"):
        assert probe(lab, client, balancer.address(), PORT, timeout=10).backend == "shop/b1"


def test_health_ports_answer_at_the_node_and_at_the_frontend(lab, pods, family):
    name, frontends = f"shop/probed-{family}", ["10.227.9.1", "fd00:227::9:1"]
    expose(lab, name, [pods["b1"], pods["b2"]], type="LoadBalancer", externalTrafficPolicy="Local")
    ingress = [{"ip": address} for address in frontends]
    lab.patch("Service", name, {"status": {"loadBalancer": {"ingress": ingress}}})
    port, frontend = health_port(lab, name), frontends[family == 6]

    for node, code, count in (("node1", 503, 0), ("node2", 200, 2)):
        body = {
            "service": {"namespace": "shop", "name": name.partition("/")[2]},
            "localEndpoints": count,
            "serviceProxyHealthy": True,
        }
        with lab.scope():
            lab.fabric.assign(node, frontend)
            lab.defer(lambda node=node: lab.fabric.unassign(node, frontend))
            reaches(lab, "node1", frontend, PORT)
            reaches(lab, "node2", frontend, PORT)
            for address in (lab.address(node, family), frontend):
                assert health(lab, address, port) == (code, body)
                assert health(lab, address)[0] == 200

    lab.delete(service(name))
    wait_for(lambda: not health(lab, lab.address("node2"), port)[0], "the port to close")


def test_a_draining_endpoint_serves_while_its_node_fails_the_probe(lab, pods):
    name, pod = "shop/draining", pods["b1"]
    expose(lab, name, [pod], type="LoadBalancer", externalTrafficPolicy="Local")
    call = lab, "outside", balance(lab, name, "node2").address(), PORT

    lab.apply(slices(lab, name, [(pod, DRAINING)]))
    node, port = lab.address("node2"), health_port(lab, name)
    wait_for(lambda: health(lab, node, port)[0] == 503, "the probe to fail")
    stream = Stream(*call)
    assert stream.exchange(10).backend == "shop/b1"

    lab.apply(slices(lab, name, [(pod, STOPPED)]))
    wait_for_backends(lab, name, [])
    assert probe(*call, timeout=10).outcome == "REFUSED"
    assert stream.exchange(10)


def test_healthz_fails_on_a_node_that_the_autoscaler_will_delete(lab):
    def taint(taints):
        lab.patch("Node", "node2", {"spec": {"taints": taints}})

    address = lab.address("node2")
    lab.defer(lambda: taint(None))
    taint([{"key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule"}])
    wait_for(lambda: health(lab, address)[0] == 503, "/healthz to fail")
    assert health(lab, address)[1]["nodeEligible"] is False
    assert health(lab, address, path="/livez")[0] == health(lab, lab.address("node1"))[0] == 200
    assert health(lab, address, path="/other")[0] == 404
    taint(None)
    wait_for(lambda: health(lab, address)[0] == 200, "/healthz to pass")


def test_a_taken_health_check_port_is_reported_and_then_taken_over(lab, pods):
    squatter = serve(lab, "node1", 30020, protocols=["tcp"])
    options = {"externalTrafficPolicy": "Local", "healthCheckNodePort": 30020}
    expose(lab, "shop/squatted", [pods["a1"]], type="LoadBalancer", **options)
    wait_for(lambda: events(lab, "HealthCheckPortUnavailable"), "an Event")
    assert "cannot listen on healthCheckNodePort 30020" in status_text(lab, "node1")
    squatter.close()
    wait_for(lambda: health(lab, lab.address("node1"), 30020)[0] == 200, "the port to answer")
    assert "30020" not in status_text(lab, "node1")


def test_a_service_that_does_not_fit_is_reported_and_the_others_carry_on(lab, pods):
    def crowd(count):
        addresses = [f"10.225.1.{host + 1}" for host in range(count)]
        return manifests.endpoint_slice("shop/big-crowd", "shop/big", addresses, BOTH)

    def failures():
        return lab.metrics("node1").value("weft_services_not_programmed")

    expose(lab, "shop/big", [pods["b1"]])
    lab.restart_agent("node1", {"tables.backends": 64})
    lab.apply(crowd(100))
    wait_for(lambda: failures() == 1, "the metric")
    assert "Service shop/big: " in status_text(lab, "node1")
    ((name, message),) = wait_for(lambda: events(lab, "ServiceNotProgrammed"), "an Event")
    assert (name, "node1" in message, "tables.backends is full" in message) == ("big", True, True)

    assert set(backends(lab, pods["client"], lab.cluster_ip("shop/big"), PORT)) == {"shop/b1"}
    expose(lab, "shop/small", [pods["a1"]])
    assert probe(lab, pods["client"], lab.cluster_ip("shop/small"), PORT, timeout=10)

    lab.apply(crowd(5))
    wait_for(lambda: failures() == 0, "the metric to clear")
    assert "shop/big" not in status_text(lab, "node1")


def test_a_restart_removes_nothing_until_the_slices_are_read(lab, pods):
    """The agent comes back as a user who may read everything but EndpointSlices."""

    def role(*groups):
        rules = [{"apiGroups": list(groups), "resources": ["*"], "verbs": ["*"]}]
        return manifests.new("ClusterRole", "late", rules=rules)

    groups = "", "networking.k8s.io", "policy.networking.k8s.io", "coordination.k8s.io"
    binding = manifests.new(
        "ClusterRoleBinding",
        "late",
        roleRef={"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "late"},
        subjects=[{"kind": "ServiceAccount", "namespace": "shop", "name": "late"}],
    )
    lab.apply([manifests.new("ServiceAccount", "shop/late"), role(*groups), binding])
    path = "/api/v1/namespaces/shop/serviceaccounts/late/token"
    token = lab.api.request("POST", path, {"spec": {}})["status"]["token"]
    kubeconfig = lab.control.write_kubeconfig("late", {"token": token})

    everyone = [pods[key] for key in ("a1", "b1", "b2")]
    lab.apply(service("shop/three"))
    for index, pod in enumerate(everyone):
        lab.apply(slices(lab, "shop/three", [pod], suffix=f"-{index}"))
    wait_for_backends(lab, "shop/three", everyone)
    expose(lab, "shop/doomed", [pods["b1"]])
    three, doomed = ((lab.cluster_ip(name), PORT) for name in ("shop/three", "shop/doomed"))

    def all_serve():
        seen = backends(lab, pods["client"], *three, count=90)
        return set(seen) == {pod.name for pod in everyone}

    def synced():
        assert all_serve() or pytest.fail("a request failed, or a backend went missing")
        return lab.agent_request("node1", "GET", "/v1/services")[0] == 200

    lab.stop_agent("node1")
    lab.delete(service("shop/doomed"))
    lab.start_agent("node1", {"kubeconfig": str(kubeconfig)}, wait=False)
    wait_for(lambda: health(lab, lab.address("node1"))[0] == 200, "the health port")
    deadline = time.monotonic() + 1
    while time.monotonic() < deadline:
        assert not synced()
    assert probe(lab, pods["client"], *doomed, timeout=10)

    lab.apply(role("*"))
    wait_for(synced, "the slices to be read", 90)
    assert all_serve()
    assert probe(lab, pods["client"], *doomed, timeout=10).outcome == REFUSED


def test_an_agent_that_starts_in_an_outage_gives_the_last_answers(lab, pods):
    def taint(taints):
        lab.patch("Node", "node1", {"spec": {"taints": taints}})

    def answers():
        return [health(lab, node, port) for port in ports]

    homes = {"shop/kept": "a1", "shop/away": "b1", "shop/dropped": "a1"}
    for name, pod in homes.items():
        expose(lab, name, [pods[pod]], type="LoadBalancer", externalTrafficPolicy="Local")
    node, ports = lab.address("node1"), [health_port(lab, name) for name in homes]
    lab.defer(lambda: taint(None))
    taint([{"key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule"}])
    wait_for(lambda: health(lab, node)[0] == 503, "/healthz to fail")
    before = answers()
    assert [code for code, _ in before] == [200, 503, 200]

    lab.stop_agent("node1")
    lab.apply(slices(lab, "shop/away", [pods["a1"]]))
    lab.delete(service("shop/dropped"))
    taint(None)
    rule = "type filter hook output priority 0\ntcp dport 6443 reject with tcp reset"
    lab.run("node1", "nft", "-f", "-", input=f"table ip cut {{\nchain out {{\n{rule}\n}}\n}}\n")
    try:
        for _ in ("after a clean stop", "after a crash in the same outage"):
            lab.start_agent("node1", wait=False)
            wait_for(lambda: answers() == before, "the last answers")
            assert health(lab, node)[0] == 503
            lab.kill_agent("node1")
    finally:
        lab.run("node1", "nft", "delete table ip cut")

    lab.start_agent("node1")
    assert [code for code, _ in answers()] == [200, 200, None]
    assert health(lab, node)[0] == 200


def test_an_api_outage_fails_no_probe_and_loses_no_removal(lab, pods):
    """node1 sleeps through a change, and wakes to a server that has forgotten its versions."""
    name = "shop/primary"
    expose(lab, name, [pods["a1"]], type="LoadBalancer", externalTrafficPolicy="Local")
    expose(lab, "shop/retired", [pods["a1"]])
    port, call = health_port(lab, name), (lab, pods["client"], lab.cluster_ip(name), PORT)
    node1, node2, pid = lab.address("node1"), lab.address("node2"), lab.agent_pid("node1")

    rule = "type filter hook input priority 0\ntcp sport 6443 drop"
    lab.run("node1", "nft", "-f", "-", input=f"table ip cut {{\nchain in {{\n{rule}\n}}\n}}\n")
    lab.apply(slices(lab, name, [pods["b1"]]))
    lab.delete(service("shop/retired"))
    wait_for(lambda: health(lab, node2, port)[0] == 200, "node2 to see the change")

    lab.control.stop_api_server()
    try:
        lab.run("node1", "nft", "delete table ip cut")
        lab.run("node1", "ss", "--kill", "dport", "=", "6443")
        assert [health(lab, node)[0] for node in (node1, node2)] == [200, 200]
        assert health(lab, node2, port)[0] == 200
        assert probe(*call, timeout=10).backend == "shop/a1"

        saved = lab.path("node2", "/run/weft/health.json")
        wait_for(lambda: f'{port},"localEndpoints":1' in saved.read_text(), "the saved answer")
        lab.kill_agent("node2")
        lab.start_agent("node2", wait=False)
        wait_for(lambda: health(lab, node2)[0] == 200, "/healthz after a restart")
        assert health(lab, node2, port)[0] == 200
    finally:
        lab.control.start_api_server()

    lab.apply(slices(lab, name, [pods["b2"]]))
    lab.agents.wait_until_ready("node2")
    wait_for(lambda: set(backends(*call)) == {"shop/b2"}, "the last primary alone", 90)
    wait_for(lambda: not listed(lab, "node1", "shop/retired"), "the removal", 90)
    assert lab.agent_pid("node1") == pid

    listing = "node1", "GET", "/v1/services?namespace=shop"
    caught_up = lab.agent_request(*listing)
    lab.restart_agent("node1")
    assert lab.agent_request(*listing) == caught_up


@pytest.mark.slow
def test_a_kube_proxy_that_starts_later_runs_beside_weft(make_lab):
    lab = make_lab(control="api", kube_proxy="iptables", nodes=1)
    with lab.scope():
        pod, node = lab.add_pod("shop/web", "node1"), lab.address("node1")
        serve(lab, pod, TARGET)
        lab.kube_proxy.stop("node1", cleanup=True)
        expose(lab, "shop/web", [pod], type="LoadBalancer", externalTrafficPolicy="Local")
        ports = HEALTH_PORT, health_port(lab, "shop/web")
        wait_for(lambda: all(health(lab, node, port)[0] == 200 for port in ports), "the ports")

        lab.kube_proxy.start("node1", wait=False)
        address = lab.cluster_ip("shop/web")
        wait_for(lambda: "address already in use" in lab.log("node1", "kube-proxy"), "its log")
        wait_for(lambda: address in lab.run("node1", "iptables-nft-save").stdout, "its rules")
        assert lab.daemon_pid("node1", "kube-proxy")
        assert [health(lab, node, port)[0] for port in ports] == [200, 200]
        assert probe(lab, "outside", node, node_port(lab, "shop/web"), timeout=10)


@pytest.mark.parametrize("mode", ["iptables", pytest.param("nftables", marks=pytest.mark.slow)])
def test_kube_proxy_can_be_removed_without_an_outage(make_lab, mode):
    lab = make_lab(control="api", kube_proxy=mode)
    with lab.scope():
        client = lab.add_pod("shop/client", "node1")
        old, new = (lab.add_pod(f"shop/{name}", "node2") for name in ("old", "new"))
        for pod in (old, new):
            serve(lab, pod, TARGET)
        expose(lab, "shop/web", [old], type="LoadBalancer", externalTrafficPolicy="Local")
        node2, port = lab.address("node2"), health_port(lab, "shop/web")
        calls = [(host, lab.cluster_ip("shop/web"), PORT) for host in (client, "node1", "node2")]
        calls += [(host, node2, node_port(lab, "shop/web")) for host in ("outside", "node2")]

        def listener(number):
            return lab.run("node2", "ss", "-Hltnp", "sport", "=", number).stdout

        wait_for(lambda: health(lab, node2, port)[0] == 200, "the health check")
        assert "kube-proxy" in listener(HEALTH_PORT)
        assert lab.agent_request("node2", "GET", "/v1/status")[1]["ready"]
        assert "cannot listen" not in lab.agent_log("node2")
        streams = [Stream(lab, *call).start(timeout=20) for call in calls]

        # Its rules stay behind, and go on naming the old backend.
        for node in lab.nodes:
            lab.kube_proxy.stop(node)
        for number in (HEALTH_PORT, port):
            wait_for(lambda n=number: health(lab, node2, n)[0] == 200, f"port {number}")
            assert "weftd" in listener(number)
        lab.apply(slices(lab, "shop/web", [new]))
        wait_for_backends(lab, "shop/web", [new])
        assert {probe(lab, *call, timeout=10).backend for call in calls} == {"shop/new"}

        for node in lab.nodes:
            lab.kube_proxy.stop(node, cleanup=True)
        assert {probe(lab, *call, timeout=10).backend for call in calls} == {"shop/new"}
        for stream in streams:
            stream.advance()
            assert {(reply.outcome, reply.backend) for reply in stream.stop()} == {(OK, "shop/old")}


def test_oddly_written_addresses_serve_and_guard_as_plain_ones_do(lab, pods):
    name, web = "shop/odd", pods["b1"]
    lab.add_host("stranger", ["10.225.1.50", "fd00:226:1::50"])
    ranges = ["::ffff:10.225.0.9/120", "\u00a00fd00:0225::9/064\n"]
    external = ["::ffff:192.0.2.010", "02001:0db8::0abcd"]
    spec = {"type": "LoadBalancer", "loadBalancerSourceRanges": ranges, "externalIPs": external}
    v4, v6 = slices(lab, name, [web])
    v4["endpoints"][0]["addresses"] = [f"::ffff:0{web.address(4)}"]
    lab.apply([service(name, **spec), v4, v6])
    wait_for_backends(lab, name, [web])
    balancer = balance(lab, name, "node1")

    for family in lab.families:
        reaches(lab, "outside", balancer.address(family), PORT, backend=web)
        stranger = probe(lab, "stranger", balancer.address(family), PORT, timeout=0.4)
        assert stranger.outcome == TIMEOUT
    for address in ("192.0.2.10", "2001:db8::abcd"):
        reaches(lab, "node1", address, PORT, backend=web)
    assert not listed(lab, "node1", name).get("problem")

    lab.patch("Service", name, {"spec": {"loadBalancerSourceRanges": ["::ffff:10.225.0.0/24"]}})
    problem = wait_for(lambda: listed(lab, "node1", name).get("problem"), "a problem")
    assert "restricts only IPv6 clients" in problem
    reaches(lab, "stranger", balancer.address(4), PORT, backend=web)
