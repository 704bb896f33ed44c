"""weft ui in Chromium, and the day's totals that it starts from."""

import ipaddress
import json
import os
import pty
import re
import socket
from urllib.parse import parse_qsl, urlsplit

import pytest
import yaml

from flow_tools import QUICK_ENDS, flows, own, wait_until_known
from map_tools import LivePage, link
from releases import lab_on_previous_release
from traffic import blocked, http_get, probe, reaches, serve, transfer
from weftlab import manifests, programs, wait_for

SETTINGS = {**QUICK_ENDS, "flows.historyMiB": "1", "flows.http.enabled": "true"}
SETTINGS |= {"policy.auditAnnotations": "true"}
pytestmark = pytest.mark.lab(control="files", settings=SETTINGS)

PODS = {"shop/web": "node1", "shop/cart": "node2", "data/db": "node2"}


@pytest.fixture(scope="module")
def page(lab):
    for name, node in PODS.items():
        pod = lab.add_pod(f"{name}-0", node, {"app": name.partition("/")[2]})
        own(lab, pod, name.partition("/")[2])
        wait_until_known(lab, pod)
        serve(lab, pod, 80, 81, 5432)
    transfer(lab, "shop/web-0", lab.address("shop/cart-0"), 80, 100_000)
    reaches(lab, "shop/cart-0", lab.address("data/db-0"), 5432)
    with LivePage(lab, "node2", "weft", "ui") as opened:
        yield opened


def edges(lab, node):
    found = lab.weft(node, "map")["edges"]
    return {(it["source"], it["destination"], it["port"], it["verdict"]): it for it in found}


def test_only_the_token_from_this_origin_opens_the_page(lab, page):
    url = urlsplit(page.url)

    def status(path, **headers):
        headers = {"Host": url.netloc, **headers}
        return http_get(lab, "node2", "127.0.0.1", url.port, path, headers, timeout=30)[0]

    wrong = url.path[:-2] + ("1/" if url.path[-2] == "0" else "0/")
    assert re.fullmatch("/[0-9a-f]{32}/", url.path)
    assert status(url.path) == status(f"{url.path}map", Origin=f"http://{url.netloc}") == 200
    assert [status(path) for path in ("/", "/map", wrong, f"{wrong}map", "/" * 34)] == [403] * 5
    assert status(url.path, Host=f"example.com:{url.port}") == 403
    assert status(f"{url.path}map", Origin="http://127.0.0.1:1") == 403
    assert status(f"{url.path}v1/status") == 404
    assert not probe(lab, "node2", lab.address("node2"), url.port)
    head = lab.run("node2", "curl", "-sI", page.url).stdout
    assert "default-src 'none'; script-src 'nonce-" in head and "unsafe" not in head
    assert " 405 " in lab.run("node2", "curl", "-si", "-XPOST", page.url).stdout


def test_the_browser_gets_an_address_that_works_once(lab, tmp_path):
    opener, opened = tmp_path / "xdg-open", tmp_path / "opened"
    opener.write_text(f'#!/bin/sh\necho "$1" >{opened}\n')
    opener.chmod(0o755)
    ours, theirs = pty.openpty()
    lab.defer(lambda: os.close(ours))
    lab.spawn("node1", "sh", "-c", f"DISPLAY=:0 PATH={tmp_path}:$PATH exec weft ui", stdout=theirs)
    os.close(theirs)
    printed = os.read(ours, 200).decode().strip()
    url = wait_for(lambda: opened.exists() and opened.read_text().strip(), "the browser")
    argv = ("curl", "-so/dev/null", "-w%{http_code} %{redirect_url}", url)
    assert [lab.run("node1", *argv).stdout for _ in range(2)] == [f"302 {printed}", "403 "]


def test_new_traffic_appears_and_moves_nothing(lab, page):
    page.open(page.url)
    page.shows("#heard", "Hearing 1 of 1 node")
    before = page.places()
    assert sorted(before) == sorted(PODS)

    page.press("p")
    reaches(lab, lab.add_pod("ops/probe", "node2"), lab.address("data/db-0"), 81)
    wait_for(lambda: "ops/probe" in page.run("fetch('map').then(r => r.text())"), "the new edge")
    page.run("new Promise(done => setTimeout(done, 1.2 * POLL_MS))")
    assert page.places() == before and "paused=1" in page.run("location.hash")
    page.press("p")
    page.shows(link("ops/probe", "data/db"))
    assert {name: box for name, box in page.places().items() if name in before} == before


def test_the_keyboard_selects_and_the_url_keeps_the_view(lab, page):
    page.open(f"{page.url}#namespace=shop&theme=dark")
    assert sorted(page.places()) == sorted(PODS)
    for _ in range(20):
        if not page.run("document.activeElement.matches('.card')"):
            page.press("Tab")
    page.press("ArrowLeft", "ArrowLeft", "ArrowRight", "Enter")
    page.shows("#title", "cart")
    page.press("Tab", "Enter")
    state = {"from": "shop/web", "to": "shop/cart", "edge": "FORWARDED", "port": "80/TCP"}
    state |= {"namespace": "shop", "theme": "dark"}
    assert dict(parse_qsl(page.run("location.hash")[1:])) == state

    page.open(page.run("location.href"))
    page.shows("caption", "from shop/web to shop/cart")
    page.shows("#rows", "1 connection, 2")
    assert set(page.texts("td:nth-child(5)")) == {"shop/cart-0:80"}
    assert page.run("getComputedStyle(document.body).colorScheme") == "dark"
    page.press("Escape")
    page.shows("td", "data/db-0:5432")


def test_requests_are_rows_of_the_table_and_not_connections(lab, page):
    server = lab.add_pod("site/front", "node2", annotations={"weft.io/observe-http": "true"})
    with lab.socket(server) as listener, lab.socket("shop/cart-0") as client:
        listener.bind(("", 80))
        listener.listen()
        client.connect((server.address(), 80))
        with listener.accept()[0] as accepted:
            for _ in range(2):
                client.sendall(b"GET /<img/src=x> HTTP/1.1\r\nHost: front\r\n\r\n")
                accepted.recv(100)
                accepted.sendall(b"HTTP/1.1 503 No\r\nContent-Length: 0\r\n\r\n")
                client.recv(100)
    page.open(f"{page.url}#from=shop/cart&to=site/front&edge=FORWARDED")
    page.until("[...$('flows').rows].filter(row => row.textContent.includes(' 503 ')).length === 2")
    page.shows("td", "GET http://front/<img/src=x>")
    page.shows("#rows", "1 connection,")
    assert page.run("document.images.length") == 0


def test_a_healthy_past_does_not_hide_new_trouble(page):
    page.open(f"{page.url}#paused=1")
    label_after = """(seconds, resets) => {
        const edge = { ...data.edges.find(some => some.health), connections: 1e5 + seconds };
        edge.health = { resets };
        const to = new Date(Date.parse(window.start ||= data.to) + 1e6 + 1000 * seconds);
        show(addEarlier({ ...data, to: to.toISOString(), edges: [edge] }));
        return [...links.values()].filter(link => link.troubled).map(link => link.label);
    }"""
    steps = [(0, 0), (60, 30), (120, 30)]
    before, [during], after = (page.run(f"({label_after}){step}") for step in steps)
    assert before == after == [] and during.endswith(" 30 resets lately")


def test_a_row_of_a_folded_line_is_explained_for_its_own_pair(page):
    ends = [(f"{space}/w{i}", space) for space in ("a", "b") for i in range(80)]
    nodes = [{"id": name, "name": name, "namespace": space, "kind": "Pod"} for name, space in ends]
    denial = {"port": "80/TCP", "verdict": "DROPPED", "reason": "POLICY_DENIED", "packets": 1}
    edges = [{"source": f"a/w{i}", "destination": f"b/w{i}", **denial} for i in range(80)]
    page.open(f"{page.url}#paused=1")
    page.run(f"show({json.dumps({'nodes': nodes, 'edges': edges})}); change({{dns: '0'}})")
    page.until("folded && !worker")
    page.click(".label.DROPPED")
    page.click(".row:nth-of-type(2)")
    page.shows("#asked", "a/w1 → b/w1, 80/TCP")


def policy_for(page, source, destination, verdict="DROPPED"):
    line = link(source, destination, verdict.lower())
    page.open(f"{page.url}#verdict={verdict}&search={source}")
    page.shows(line)
    page.run(f"document.querySelector({json.dumps(line)}).focus()")
    page.press("Enter")
    page.shows("#policy, #obstacle")
    return "".join(page.texts("#policy"))


def isolate(lab, *policies, client="shop/web-0", server="data/db-0"):
    """Returns once a connection has been dropped, which a slow probe alone would not show."""

    def drops():
        return [flow["uuid"] for flow in flows(lab, "node2", "-t", "drop", "--pod", client)]

    def is_dropped():
        return not probe(lab, client, lab.address(server), 80, timeout=0.2) and drops() != before

    before = drops()
    lab.apply(list(policies))
    wait_for(is_dropped, f"a drop from {client} to {server}")


def test_a_denied_edge_gets_the_smallest_policy_that_allows_it(lab, page):
    db = lab.address("data/db-0")
    isolate(lab, manifests.network_policy("data/wall", podSelector={}, policyTypes=["Ingress"]))
    text = policy_for(page, "shop/web", "data/db")
    assert "isolated, and not allowed, by data/wall" in page.texts("#explanation")[0]
    page.call(
        "Browser.grantPermissions", permissions=["clipboardReadWrite", "clipboardSanitizedWrite"]
    )
    page.click("#copy")
    page.shows("#copy", "Copied")
    assert page.run("navigator.clipboard.readText()") == text

    assert "  name: db-from-shop-web-80\n" in text, "another namespace's web gets another name"
    lab.apply(yaml.safe_load(text))
    reaches(lab, "shop/web-0", db, 80)
    page.click("#again")
    page.shows("#answer", "policy allows this now")
    assert not probe(lab, "shop/web-0", db, 81, timeout=0.3)
    assert not probe(lab, "shop/cart-0", db, 80, timeout=0.3)


def test_the_policy_isolates_no_replica_that_was_open(lab, page):
    for name, role in (("data/queue-0", "primary"), ("data/queue-1", "replica")):
        pod = lab.add_pod(name, "node2", {"app": "queue", "role": role})
        own(lab, pod, "queue")
        wait_until_known(lab, pod)
        serve(lab, pod, 80)
    reaches(lab, "shop/cart-0", lab.address("data/queue-1"), 80)
    wall = manifests.network_policy("data/wall", podSelector={"matchLabels": {"role": "primary"}})
    isolate(lab, wall, server="data/queue-0")
    lab.apply(yaml.safe_load(policy_for(page, "shop/web", "data/queue")))
    reaches(lab, "shop/web-0", lab.address("data/queue-0"), 80)
    assert probe(lab, "shop/cart-0", lab.address("data/queue-1"), 80, timeout=10)


@pytest.mark.slow
@pytest.mark.parametrize("marked", ["Namespace", "NetworkPolicy", "CiliumNetworkPolicy"])
def test_the_policy_is_a_dry_run_only_if_what_isolates_the_pod_is(lab, page, marked):
    name, mark = marked.lower(), {"annotations": {"weft.io/audit": "true"}}
    pod = lab.add_pod(f"{name}/api", "node2", {"app": "api"})
    serve(lab, pod, 80)
    wall = manifests.network_policy(f"{name}/wall")
    if marked == "CiliumNetworkPolicy":
        spec = {"endpointSelector": {}, "ingress": [{}]}
        wall |= {"apiVersion": "cilium.io/v2", "kind": marked, "spec": spec}
    if marked == "Namespace":
        lab.patch("Namespace", name, {"metadata": mark})
    else:
        wall["metadata"] |= mark
    lab.apply(wall)

    def is_audited():
        probe(lab, "shop/cart-0", pod.address(), 80)
        return flows(lab, "node2", "--verdict", "AUDIT", "--pod", pod.name)

    wait_for(is_audited, "the dry run")
    text = policy_for(page, "shop/cart", pod.name, "AUDIT")
    if marked == "CiliumNetworkPolicy":
        assert text == "" and "Add the rule to that policy" in page.texts("#obstacle")[0]
    else:
        assert ("annotations" in yaml.safe_load(text)["metadata"]) == (marked == "NetworkPolicy")


@pytest.mark.slow
def test_no_policy_names_the_address_of_a_pod_that_nobody_knows(lab, page):
    lab.apply(manifests.network_policy("shop/wall", policyTypes=["Egress"]))
    nobody = str(ipaddress.ip_address(lab.address("shop/web-0")) + 100)

    def is_denied():
        probe(lab, "shop/cart-0", nobody, 80, timeout=0.2)
        return flows(lab, "node2", "--ip", nobody, "--drop-reason-desc", "POLICY_DENIED")

    wait_for(is_denied, "the drop")
    assert policy_for(page, "shop/cart", nobody) == ""
    assert "no pod is known to hold it" in page.texts("#obstacle")[0]


@pytest.mark.slow
@pytest.mark.parametrize("tier", ["Baseline", "Admin"])
def test_a_cluster_wide_denial_is_answered_in_its_tier_or_not_at_all(lab, page, tier):
    shop = {"namespaces": {"matchLabels": {"kubernetes.io/metadata.name": "shop"}}}
    data = {"namespaces": {"matchLabels": {"kubernetes.io/metadata.name": "data"}}}
    rule = {"action": "Deny", "from": [shop]}
    spec = {"tier": tier, "priority": 10, "subject": data, "ingress": [rule]}
    kind = {"apiVersion": "policy.networking.k8s.io/v1alpha2", "kind": "ClusterNetworkPolicy"}
    isolate(lab, {**kind, "metadata": {"name": "guard"}, "spec": spec})
    text = policy_for(page, "shop/web", "data/db")
    if tier == "Admin":
        assert text == "" and "A rule of guard denies this" in page.texts("#obstacle")[0]
        return
    lab.apply(yaml.safe_load(text))
    reaches(lab, "shop/web-0", lab.address("data/db-0"), 80)
    reaches(lab, "node1", lab.address("data/db-0"), 81)
    assert not probe(lab, "shop/cart-0", lab.address("data/db-0"), 80, timeout=0.3)


def test_the_doctors_pings_are_no_traffic(lab, page):
    assert "ok       peers" in lab.run("node1", "weft", "doctor", check=False).stdout
    assert [key for node in lab.nodes for key in edges(lab, node) if key[2] == "ICMP"] == []


@pytest.mark.slow
def test_the_map_and_suggestions_outlast_the_history(lab, page):
    web, db = lab.address("shop/web-0"), lab.address("data/db-0")
    reaches(lab, "shop/web-0", db, 5432)
    wait_for(lambda: flows(lab, "node2", "--port", "5432", "--pod", "shop/web", "-t", "end"), "end")
    lab.apply(manifests.network_policy("data/wall", podSelector={}, policyTypes=["Ingress"]))
    blocked(lab, "shop/web-0", db, 5432, timeout=0.3)

    def flood():
        for _ in range(500):
            with lab.socket("shop/cart-0", type=socket.SOCK_DGRAM) as sender:
                sender.sendto(b"", (web, 81))
        return not flows(lab, "node2", "--protocol", "tcp")

    wait_for(flood, "the history to be overwritten", 60)
    edge = edges(lab, "node2")["shop/web", "shop/cart", "80/TCP", "FORWARDED"]
    assert edge["connections"] == 1 and 100_000 < edge["bytes"] < 110_000
    assert edge["health"]["failedConnects"] == 0

    text = lab.run("node2", "weft", "policy", "suggest", "--guess-selectors").stdout
    policies = {item["metadata"]["name"]: item["spec"] for item in yaml.safe_load_all(text)}
    [rule] = policies["cart-observed"]["ingress"]
    assert rule["from"] == [{"podSelector": {"matchLabels": {"app": "web"}}}]
    assert "Deployment shop/web -> Deployment data/db 5432/TCP: POLICY_DENIED" in text
    assert "Allows only what was seen in " in text


@pytest.mark.slow
def test_the_page_outlasts_its_agent(lab, page):
    page.open(page.url)
    lab.agents.stop("node2")
    page.shows("#heard", "Hearing 0 of 1 node")
    lab.agents.start("node2")
    page.shows("#nodes", "its agent restarted")
    reaches(lab, "data/db-0", lab.address("shop/cart-0"), 81)
    page.shows(link("data/db", "shop/cart"))
    page.shows(link("shop/web", "shop/cart"))


@pytest.mark.slow
def test_the_previous_releases_agent_gives_its_history(make_lab):
    lab = lab_on_previous_release(make_lab, nodes=1)
    web, db = lab.add_pod("shop/web", "node1"), lab.add_pod("shop/db", "node1")
    serve(lab, db, 80)
    reaches(lab, web, db.address(), 80)
    weft = programs.BUILD / "weft"
    assert "totals" not in lab.agent_request("node1", "GET", "/v1/status")[1]["modules"]["flows"]
    [edge] = json.loads(lab.run("node1", weft, "map", "-o", "json").stdout)["edges"]
    assert (edge["source"], edge["connections"]) == ("shop/web", 1)
    with LivePage(lab, "node1", weft, "ui") as page:
        page.open(page.url)
        page.shows(link("shop/web", "shop/db"))
