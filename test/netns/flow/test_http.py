"""HTTP and TLS of pods that opt in, with curl and nginx."""

import contextlib
import itertools
import json
import os
import random
import signal
import socket
import ssl
import time

import pytest

from bench.http_observation import OPT_IN, SETTINGS, start_nginx
from bench.session import bpf_objects
from flow_tools import flows, name_of, offline, wait_for_flow
from service_helpers import node_port, service
from traffic import blocked
from weftlab import wait_for

pytestmark = pytest.mark.lab(control="files", dual_stack=True, settings=SETTINGS)

(KEY,) = OPT_IN
SIDES = ("ingress", "egress")
RINGBUF = "27"
SECRET = "hunter2"
UNREAD = "weft_http_unread_connections_total"
SERVER = """
    listen 443 ssl; listen [::]:443 ssl; listen 81 http2;
    ssl_certificate {0}/cert.pem; ssl_certificate_key {0}/key.pem; ssl_protocols TLSv1.2 TLSv1.3;
    client_max_body_size 0;
    location /ok/ {{ return 200 "fine"; }}
    location /broken {{ return 503; }}
    location /put/ {{ dav_methods PUT; create_full_put_path on; }}
    location /chunked {{ sub_filter_types *; sub_filter a-word another; }}
    location /upgrade {{ add_header Upgrade websocket always; return 101; }}
"""


@pytest.fixture(scope="module")
def web(lab):
    with lab.scope():
        lab.add_pod("shop/near", "node1", {"app": "near"})
        lab.add_pod("shop/far", "node2")
        lab.add_pod("shop/watched", "node2", annotations=OPT_IN)
        pod = lab.add_pod("shop/web", "node1", {"app": "web"}, annotations=OPT_IN)
        lab.apply(service("shop/web", [(8080, 80, "TCP")], {"app": "web"}, type="NodePort"))
        keys = ("-keyout", lab.directory / "key.pem", "-out", lab.directory / "cert.pem")
        kind = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes")
        lab.run(pod, "openssl", "req", "-x509", *kind, *keys, "-subj", "/CN=web")
        root = start_nginx(lab, pod, SERVER.format(lab.directory))[1]
        (root / "chunked").write_text("GET /body HTTP/1.1\r\n\r\nHTTP/1.1 500 No\r\n\r\n" * 500_000)
        (root / "large").symlink_to("chunked")
        (root / "chunked-small").write_text("HTTP/1.1 500 No\r\n\r\n" * 10_000)
        yield pod


def host(address):
    return f"[{address}]" if ":" in address else address


def curl(lab, client, *argv, **options):
    return lab.run(client, "curl", "-sSk", "--noproxy", "*", "-m", "40", *argv, **options).stdout


def connect(lab, client, pod, port=80):
    connection = lab.socket(client)
    connection.settimeout(30)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.connect((pod.address(), port))
    return connection


def get(path, method="GET", more=""):
    return f"{method} {path} HTTP/1.1\r\nHost: shop\r\n{more}\r\n".encode()


def exchanges(lab, last, node="node1"):
    """The responses on the connection that asked for the path `last`, once that has its own."""
    final = wait_for_flow(lab, node, "--http-path", f"^{last}$")
    port = max(final["l4"]["TCP"].values())

    def responses():
        found = flows(lab, node, "--protocol", "http", "--to-port", port)
        return found if found and found[-1]["l7"]["http"]["url"].endswith(last) else None

    https = [flow["l7"]["http"] for flow in wait_for(responses, f"the response to {last}")]
    return [(it["method"], "/" + it["url"].split("/", 3)[3], it["code"]) for it in https]


def unread(lab, **labels):
    return lab.metrics("node1").value(UNREAD, **labels)


def status(lab, node):
    return lab.agent_request(node, "GET", "/v1/status")[1]["modules"]["http"]


def taps(lab, pod):
    show = ("tc", "filter", "show", "dev", pod.veth)
    return sum(lab.run(pod.node, *show, at).stdout.count("name weft_tap") for at in SIDES)


def test_both_ends_record_a_request_through_a_service_in_hubbles_shape(lab, web, family):
    frontend = f"{host(lab.cluster_ip('shop/web', family))}:8080"
    url = f"http://{frontend}/ok/service{family}"
    assert curl(lab, "shop/watched", "--retry", 5, "--retry-all-errors", url) == "fine"
    for node, direction in (("node2", "EGRESS"), ("node1", "INGRESS")):
        wanted = ("--http-path", f"/service{family}$")
        response = wait_for_flow(lab, node, *wanted, "--http-status", "2+")
        request, _ = flows(lab, node, *wanted)
        http = {"method": "GET", "url": url, "protocol": "HTTP/1.1"}
        assert request["l7"] == {"type": "REQUEST", "http": http}
        assert 0 < response["l7"].pop("latency_ns") < 10e9
        assert response["l7"] == {"type": "RESPONSE", "http": {**http, "code": 200}}
        assert request["Summary"] == f"HTTP/1.1 GET {url}"
        assert response["Summary"].endswith(f"ms (GET {url})")
        assert name_of(request["source"]) == name_of(response["destination"]) == "shop/watched"
        assert name_of(request["destination"]) == name_of(response["source"]) == "shop/web"
        assert request["IP"]["destination"] == web.address(family)
        for flow in (request, response):
            assert (flow["Type"], flow["traffic_direction"]) == ("L7", direction)
            assert flow["is_reply"] == (flow is response)
        if node == "node2":
            assert request["destination_service"] == response["source_service"]
            assert request["destination_service"] == {"name": "web", "namespace": "shop"}
        reporter = "client" if node == "node2" else "server"
        labels = {"method": "GET", "reporter": reporter, "destination_namespace": "shop"}
        metrics = lab.metrics(node)
        assert metrics.value("hubble_http_requests_total", **labels, status="200") >= 1
        assert metrics.value("hubble_http_request_duration_seconds_count", **labels) >= 1
    assert f"HTTP/1.1 GET {url}" in lab.run("node1", "weft", "flows", "-t", "l7").stdout


@pytest.mark.parametrize("client", ["shop/near", "shop/far", "node1", "outside"])
def test_every_path_is_observed(lab, web, client, family):
    target = f"{host(web.address(family))}"
    if client == "outside":
        target = f"{host(lab.address('node1', family))}:{node_port(lab, 'shop/web')}"
    path = f"/ok/{client}/{family}"
    curl(lab, client, f"http://{target}/file", f"http://{target}{path}")
    assert exchanges(lab, path) == [("GET", "/file", 200), ("GET", path, 200)]


def test_large_bodies_are_skipped_and_never_taken_for_messages(lab, web):
    base, before = f"http://{web.address()}", unread(lab)
    upload = lab.directory / "nginx-shop-web/large"
    calls = [
        ("-o", "/dev/null", f"{base}/large"),
        ("-o", "/dev/null", f"{base}/chunked"),
        ("-I", f"{base}/large"),
        ("-T", upload, "-H", "Expect: 100-continue", f"{base}/put/sized"),
        ("-T", upload, "-H", "Transfer-Encoding: chunked", f"{base}/put/chunked"),
        (f"{base}/broken",),
    ]
    curl(lab, "shop/far", *[word for call in calls for word in ("--next", *call)][1:])
    assert exchanges(lab, "/broken") == [
        ("GET", "/large", 200),
        ("GET", "/chunked", 200),
        ("HEAD", "/large", 200),
        ("PUT", "/put/sized", 201),
        ("PUT", "/put/chunked", 201),
        ("GET", "/broken", 503),
    ]
    assert unread(lab) == before
    assert lab.metrics("node1").value("weft_http_lost_bytes_total") == 0


@pytest.mark.parametrize("piece", [1, 37, 100_000])
def test_pipelined_requests_are_paired_however_they_are_split(lab, web, piece):
    last, inner = f"/ok/pipeline{piece}", get("/inner")
    text = get("/file", "HEAD") + get("/ok/a", "POST", f"Content-Length: {len(inner)}\r\n") + inner
    text += get("/chunked-small") + get("/missing") + get(last, more="Connection: close\r\n")
    with connect(lab, "shop/near", web) as connection:
        for start in range(0, len(text), piece):
            connection.sendall(text[start : start + piece])
            time.sleep(0.0005)
        while connection.recv(1 << 20):
            pass
    assert exchanges(lab, last) == [
        ("HEAD", "/file", 200),
        ("POST", "/ok/a", 200),
        ("GET", "/chunked-small", 200),
        ("GET", "/missing", 404),
        ("GET", last, 200),
    ]


@pytest.mark.slow
def test_loss_and_retransmissions_change_nothing(lab, web):
    """The client's node hears its responses with holes, and the server's its requests."""
    rules = """table netdev lossy { chain out {
        type filter hook egress device eth0 priority 0; numgen inc mod 23 == 0 counter drop; }; }"""
    paths = [f"/chunked-small?{i}" if i % 2 else f"/ok/loss{i}" for i in range(13)]
    padding = ("-H", "Cookie: " + "x" * 6000)
    for pod in (web, "shop/watched"):
        lab.run(pod, "nft", "-f", "-", input=rules)
        lab.run(pod, "ethtool", "-K", "eth0", "tso", "off", "gso", "off")
    try:
        curl(lab, "shop/watched", *padding, *(f"http://{web.address()}{path}" for path in paths))
        assert "packets 0 " not in lab.run(web, "nft", "list", "ruleset").stdout
    finally:
        for pod in (web, "shop/watched"):
            lab.run(pod, "nft", "delete", "table", "netdev", "lossy")
            lab.run(pod, "ethtool", "-K", "eth0", "tso", "on", "gso", "on")
    for node in lab.nodes:
        assert exchanges(lab, paths[-1], node) == [("GET", p.split("?")[0], 200) for p in paths]


def test_secrets_are_nowhere(lab, web):
    url = f"http://me:{SECRET}@{web.address()}/ok/private;jsessionid={SECRET}?sig={SECRET}"
    curl(lab, "shop/near", "-H", f"Cookie: {SECRET}", "-d", SECRET, url)
    curl(lab, "shop/near", "--request-target", url.replace("private", "absolute"), url)
    for name in ("private", "absolute"):
        flow = wait_for_flow(lab, "node1", "--http-path", name)
        assert flow["l7"]["http"]["url"] == f"http://{web.address()}/ok/{name}"
    seen = json.dumps(flows(lab, "node1")) + lab.metrics("node1").text + lab.agent_log("node1")
    assert SECRET not in seen and "bWU6aHVudGVyMg" not in seen


@pytest.mark.parametrize("version", ["1.2", "1.3"])
def test_tls_gives_its_name_and_version(lab, web, version, family):
    name = f"v{version}-{family}.shop.example"
    resolve = ("--resolve", f"{name}:443:{host(web.address(family))}")
    curl(lab, "shop/watched", "--tls-max", version, *resolve, f"https://{name}/ok/encrypted")
    for node in lab.nodes:
        flow = wait_for_flow(lab, node, "--tls-server-name", name)
        assert flow["l7"]["tls"] == {"server_name": name, "version": f"TLSv{version}"}
        assert lab.metrics(node).value("weft_tls_handshakes_total", version=f"TLSv{version}")


def test_a_client_hello_may_span_records_and_segments(lab, web):
    context, outgoing = ssl.create_default_context(), ssl.MemoryBIO()
    context.set_alpn_protocols(["http/1.1", *(f"{i:0200}" for i in range(15))])
    with pytest.raises(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname="split.example").do_handshake()
    hello = outgoing.read()[5:]
    parts = [hello[start : start + 150] for start in range(0, len(hello), 150)]
    text = b"".join(b"\x16\x03\x01" + len(part).to_bytes(2, "big") + part for part in parts)
    with connect(lab, "shop/far", web, 443) as connection:
        cuts = [0, *sorted(random.Random(1).sample(range(len(text)), 20)), len(text)]
        for start, end in itertools.pairwise(cuts):
            connection.sendall(text[start:end])
            time.sleep(0.002)
        assert connection.recv(1) == b"\x16"
    flow = wait_for_flow(lab, "node1", "--tls-server-name", "split.*")
    assert flow["l7"]["tls"]["version"] == "TLSv1.3"


def test_what_is_not_understood_is_counted(lab, web):
    reasons = ("http2", "upgrade", "other_protocol", "malformed")
    before = {reason: unread(lab, reason=reason) for reason in reasons}
    curl(lab, "shop/near", "--http2-prior-knowledge", f"http://{web.address()}:81/ok/hidden")
    for first in (
        get("/upgrade", more="Connection: Upgrade\r\nUpgrade: websocket\r\n"),
        b"\0\0\0\x08\x04\xd2\x16\x2f\n",
        get("/ok/both", "POST", "Content-Length: 0\r\nTransfer-Encoding: chunked\r\n"),
    ):
        with connect(lab, "shop/near", web) as connection:
            connection.sendall(first)
            connection.recv(1000)
            connection.sendall(get("/ok/hidden"))
    wait_for(lambda: all(unread(lab, reason=it) == before[it] + 1 for it in reasons), "the counts")
    assert flows(lab, "node1", "--http-path", "hidden") == []


def test_requests_are_not_connections(lab, web):
    def seen(*filters):
        return [
            offline(*command, *filters, lines=lab.flows("node1", "--all"), check=False).stdout
            for command in (
                ("top",),
                ("map", "-o", "json"),
                ("policy", "suggest", "--guess-selectors"),
            )
        ]

    curl(lab, "shop/near", f"http://{web.address()}/ok/counted")
    exchanges(lab, "/ok/counted")
    assert ["near" in text for text in seen()] == [True] * 3, seen()
    assert ["near" in text for text in seen("--protocol", "http")] == [False] * 3


def test_a_running_pod_opts_in_and_out_and_its_namespace_is_the_default(lab, web):
    pod = lab.add_pod("live/client", "node2")

    def annotate(kind, name, value, count):
        lab.patch(kind, name, {"metadata": {"annotations": {KEY: value}}})
        wait_for(lambda: taps(lab, pod) == count, f"{count} filters")

    assert taps(lab, pod) == 0
    with connect(lab, pod, web) as old:
        annotate("Namespace", "live", "true", 2)
        old.sendall(get("/ok/midstream"))
        old.recv(1000)
    curl(lab, pod, f"http://{web.address()}/ok/live")
    assert exchanges(lab, "/ok/live", "node2") == [("GET", "/ok/live", 200)]
    assert lab.metrics("node2").value(UNREAD, reason="midstream") == 1
    assert flows(lab, "node2", "--http-path", "midstream") == []
    annotate("Pod", pod.name, "false", 0)
    annotate("Pod", pod.name, None, 2)
    annotate("Pod", pod.name, "yes", 0)
    assert "for 1 pods" in status(lab, "node2")["summary"]


@pytest.mark.slow
def test_a_pod_with_a_bandwidth_limit_is_read_once(lab, web):
    limits = {f"kubernetes.io/{side}-bandwidth": "50M" for side in SIDES}
    pod = lab.add_pod("shop/limited", "node1", annotations=OPT_IN | limits)
    curl(lab, pod, f"http://{web.address()}/file", f"http://{web.address()}/ok/limited")
    mine = ("--traffic-direction", "egress", "--to-pod", "shop/limited", "--http-status", "200")
    wait_for_flow(lab, "node1", *mine, "--http-path", "limited")
    assert len(flows(lab, "node1", *mine)) == 2


@pytest.mark.slow
def test_a_busy_pod_loses_only_its_own_records_and_bytes(lab, web):
    """The agent is stopped, so that the ring fills."""
    quiet = lab.add_pod("shop/quiet", "node1", annotations=OPT_IN)
    before, pid = lab.metrics("node1"), lab.agent_pid("node1")
    load = ("wrk", "-t1", "-c4", "-d2s", f"http://{web.address()}/page")
    sent = int(lab.run("shop/near", *load).stdout.split(" requests in")[0].split()[-1])
    total = "hubble_http_requests_total"
    wait_for(lambda: lab.metrics("node1").value(total) - before.value(total) >= sent, "the counts")
    assert len(flows(lab, "node1", "--http-path", "/page")) <= 4 * 2 * 200 < sent
    assert status(lab, "node1")["skippedRecords"] > 0

    os.kill(pid, signal.SIGSTOP)
    try:
        lab.run("shop/near", *load)
        curl(lab, quiet, f"http://{web.address()}/ok/quiet")
    finally:
        os.kill(pid, signal.SIGCONT)
    wait_for_flow(
        lab,
        "node1",
        "--to-pod",
        "shop/quiet",
        "--traffic-direction",
        "egress",
        "--http-status",
        "200",
    )
    assert lab.metrics("node1").value("weft_http_lost_bytes_total") > 0
    assert lab.metrics("node1").value("hubble_lost_events_total") == 0
    wait_for(lambda: unread(lab, reason="gap") > before.value(UNREAD, reason="gap"), "a gap")


@pytest.mark.slow
@pytest.mark.parametrize("direction", ["Ingress", "Egress"])
def test_policy_holds_for_an_observed_pod(lab, web, direction):
    pod = lab.add_pod(f"{direction.lower()}/closed", "node1", annotations=OPT_IN)
    paths = [(pod, web.address())]
    if direction == "Ingress":
        start_nginx(lab, pod, "")
        paths = [(client, pod.address()) for client in ("shop/near", "shop/far", web)]
    for client, address in paths:
        curl(lab, client, f"http://{address}/page")
    lab.apply(
        {
            "apiVersion": "networking.k8s.io/v1",
            "kind": "NetworkPolicy",
            "metadata": {"name": "wall", "namespace": direction.lower()},
            "spec": {"podSelector": {}, "policyTypes": [direction]},
        }
    )
    for client, address in paths:
        blocked(lab, client, address, 80)
    assert taps(lab, pod) == 2


@pytest.mark.slow
def test_one_pod_cannot_take_every_series(lab, web):
    odd = lab.add_pod("odd/server", "node1", annotations=OPT_IN)
    statuses = range(300, 1000)
    with lab.socket(odd) as listener:
        listener.bind(("", 80))
        listener.listen()
        with connect(lab, "shop/near", odd) as client, listener.accept()[0] as server:
            for code in statuses:
                client.sendall(get("/"))
                server.recv(1000)
                server.sendall(b"HTTP/1.1 %d X\r\nContent-Length: 0\r\n\r\n" % code)
                client.recv(1000)
    curl(lab, "shop/near", "-X", "DELETE", f"http://{web.address()}/ok/series")

    def total(**labels):
        return lab.metrics("node1").value("hubble_http_requests_total", **labels)

    wait_for(lambda: total(destination_namespace="shop", method="DELETE") == 1, "a new series")
    assert total(destination_namespace="odd") == len(statuses)
    assert total(destination_namespace="odd", status="other") >= len(statuses) - 125


@pytest.mark.slow
def test_the_pod_that_takes_the_memory_loses_its_connections(lab, web):
    """Its requests are never answered, and would take 13 MiB."""
    greedy = lab.add_pod("shop/greedy", "node1", annotations=OPT_IN)
    deaf = lab.add_pod("shop/deaf", "node1")
    before = unread(lab, reason="limit")
    with contextlib.ExitStack() as stack:
        older = stack.enter_context(connect(lab, "shop/near", web))
        older.sendall(get("/ok/older"))
        older.recv(1000)
        listener = stack.enter_context(lab.socket(deaf))
        listener.bind(("", 80))
        listener.listen(100)
        for _ in range(100):
            stack.enter_context(connect(lab, greedy, deaf)).sendall(get("/") * 255)
        wait_for(lambda: unread(lab, reason="limit") - before >= 30, "evictions")
        older.sendall(get("/ok/survivor"))
        assert exchanges(lab, "/ok/survivor")[-1] == ("GET", "/ok/survivor", 200)


@pytest.mark.slow
def test_the_administrator_decides_and_a_restart_resumes(lab, web):
    lab.restart_agent("node1", {"flows.http.enabled": "false"})
    wait_for(lambda: taps(lab, web) == 0, "the filters to go")
    assert "needs flows.http.enabled" in status(lab, "node1")["summary"]
    held = bpf_objects(lab.agent_pid("node1"), "map_id")
    assert [it["map_type"] for it in held].count(RINGBUF) == 1
    for turn in range(2):
        lab.restart_agent("node1")
        wait_for(lambda: taps(lab, web) == 2, "the filters to return")
        curl(lab, "shop/far", f"http://{web.address()}/ok/again{turn}")
        assert len(exchanges(lab, f"/ok/again{turn}")) == 1


@pytest.mark.slow
def test_the_administrator_names_the_namespaces_and_the_export_has_no_secrets(lab, web):
    pod = lab.add_pod("team-a/client", "node1", annotations=OPT_IN)
    export = lab.directory / "http-export.json"
    settings = {"flows.http.namespaces": "team-*", "flows.export.path": str(export)}
    lab.restart_agent("node1", settings)
    try:
        wait_for(lambda: (taps(lab, web), taps(lab, pod)) == (0, 2), "one pod's filters to go")
        assert "opt in outside flows.http.namespaces" in status(lab, "node1")["summary"]
        url = f"http://me:{SECRET}@{web.address()}/ok/exported%3Fsig={SECRET}"
        curl(lab, pod, "-H", f"Cookie: {SECRET}", "-d", SECRET, url)
        wait_for(lambda: "ms (POST" in export.read_text(), "the export")
        assert "/ok/exported..." in export.read_text() and SECRET not in export.read_text()
    finally:
        lab.restart_agent("node1")


def test_an_agent_that_stops_takes_its_filters_away(lab, web):
    """After an uninstall or a rollback, no agent that knows of them follows."""
    wait_for(lambda: taps(lab, web) == 2, "the filters")
    lab.stop_agent("node1")
    try:
        assert taps(lab, web) == 0
        assert curl(lab, "shop/near", f"http://{web.address()}/ok/alone") == "fine"
    finally:
        lab.start_agent("node1")
    wait_for(lambda: taps(lab, web) == 2, "the filters to return")
    curl(lab, "shop/near", f"http://{web.address()}/ok/resumed")
    assert exchanges(lab, "/ok/resumed") == [("GET", "/ok/resumed", 200)]
