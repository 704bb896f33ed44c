"""Policy while it changes: edits, revocation, restarts, and tables that are too small."""

import json
import types

import pytest

from policy_tools import (
    PATIENT,
    assert_only_the_first_arrives,
    block,
    check,
    cluster_policy,
    enforce,
    explain,
    pods,
    policy_status,
    sending_datagrams,
    settle,
)
from traffic import Stream, serve
from weftlab import manifests, wait_for
from weftlab.manifests import network_policy

pytestmark = pytest.mark.lab(control="files")


@pytest.fixture(scope="module")
def shop(lab):
    places = {"web": "node1", "friend": "node2", "stranger": "node2", "neighbour": "node1"}
    made = {
        name: lab.add_pod(f"shop/{name}", node, labels={"app": name, "team": name})
        for name, node in places.items()
    }
    serve(lab, made["web"], 8080, 8081)
    return types.SimpleNamespace(**made)


def web_admits(*rules):
    return network_policy("shop/web", **pods(app="web"), ingress=list(rules))


def versions(lab, shop):
    """Each lets `friend` in, and keeps `stranger` and `neighbour` out, in a way of its own."""
    ports = [{"port": 9000, "endPort": 9002, "protocol": "UDP"}]
    filler = {"ports": [{"port": 20000 + 2 * n} for n in range(300)]}
    others = [f"{pod.address()}/32" for pod in (shop.stranger, shop.neighbour)]
    return [
        web_admits({"from": [pods(app="friend")]}, filler),
        web_admits(filler, {"from": [block("10.0.0.0/8", *others)], "ports": ports}),
        web_admits({"from": [pods(team="friend")], "ports": ports}),
        web_admits({"from": [block(f"{shop.friend.address()}/32")]}, filler),
    ]


def test_an_update_neither_leaks_nor_loses_a_packet(lab, shop):
    policies = versions(lab, shop)
    enforce(lab, policies[-1])
    with sending_datagrams(lab, shop.web, [shop.friend, shop.stranger, shop.neighbour]) as senders:
        for number in range(60):
            policy = policies[number % len(policies)]
            policy["spec"]["ingress"].append({"from": [pods(round=str(number))]})
            enforce(lab, policy)
    assert_only_the_first_arrives(senders)


def test_a_restart_neither_leaks_nor_loses_a_packet(lab, shop):
    policies = versions(lab, shop)
    enforce(lab, policies[0])
    with sending_datagrams(lab, shop.web, [shop.friend, shop.stranger, shop.neighbour]) as senders:
        for policy in policies:
            lab.kill_agent("node1")
            lab.apply(policy)
            lab.start_agent("node1")
        wait_for(lambda: policy_status(lab)["ruleSets"] == 1, "the old rule sets to go")
    assert_only_the_first_arrives(senders)


def test_revoked_connections_stop_and_the_rest_lose_nothing(lab, shop):
    def admit(app, port, protocol="TCP"):
        return {"from": [pods(app=app)], "ports": [{"port": port, "protocol": protocol}]}

    keep, datagrams = admit("friend", 8080), admit("stranger", 8080, "UDP")
    enforce(lab, web_admits(keep, datagrams, admit("friend", 9000)))
    kept = Stream(lab, shop.friend, shop.web.address(), 8080).start(timeout=PATIENT)
    relabelled = Stream(lab, shop.stranger, shop.web.address(), 8080, "udp")
    assert relabelled.exchange(PATIENT)
    with lab.socket(shop.web) as listener, lab.socket(shop.friend) as client:
        listener.bind(("", 9000))
        listener.listen()
        client.connect((shop.web.address(), 9000))
        server = listener.accept()[0]
        lab.defer(server.close)

        lab.defer(lambda: lab.patch("Pod", "shop/stranger", labelled("stranger")))
        lab.patch("Pod", "shop/stranger", labelled("gone"))
        enforce(lab, web_admits(keep, datagrams))
        assert not relabelled.exchange(0.3)
        for sender, receiver in (server, client), (client, server):
            sender.send(b"x")
            receiver.settimeout(0.3)
            with pytest.raises(TimeoutError):
                receiver.recv(1)
    kept.advance()
    assert all(kept.stop())


def labelled(app):
    return {"metadata": {"labels": {"app": app}}}


def test_one_rule_over_20000_unique_pods_is_a_few_entries(lab, shop):
    crowd = [
        manifests.new(
            "Pod",
            f"jobs/job{n}",
            {"job": str(n)},
            status={"podIP": f"10.244.{100 + n // 250}.{1 + n % 250}"},
        )
        for n in range(20000)
    ]
    draft, path = lab.directory / "crowd", lab.manifest_folder / "crowd.json"
    draft.write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": crowd}))
    draft.rename(path)
    lab.defer(path.unlink)
    enforce(lab, web_admits({"from": [{"namespaceSelector": {}}]}))
    web = shop.web.address()
    check(lab, allowed=[(shop.stranger, web, 8080)], denied=[("node2", web, 8080)])
    assert explain(lab, "node1", "jobs/job19999", web, 8080)["verdict"] == "FORWARDED"
    wait_for(lambda: policy_status(lab)["rules"] == 2, "two entries")
    assert policy_status(lab)["peerClasses"] == 1


def too_big(table):
    if table == "rules":
        return {"ports": [{"port": 8081 + 2 * n} for n in range(200)]}
    if table == "prefixes":
        return {"from": [block(f"10.244.{n}.0/24") for n in range(200)]}
    return {"from": [{"namespaceSelector": {}}]}


@pytest.mark.parametrize("table", ["rules", "prefixes", "peers"])
def test_a_policy_that_does_not_fit_keeps_the_last_good_one(make_lab, table):
    lab = make_lab(control="files", nodes=1, settings={f"tables.{table}": "64"})
    web, friend, stranger = (
        lab.add_pod(f"shop/{name}", "node1", labels={"app": name})
        for name in ("web", "friend", "stranger")
    )
    serve(lab, web, 8080, 8081)
    crowd = [
        manifests.new("Pod", f"jobs/job{n}", status={"podIP": f"10.244.100.{n}"})
        for n in range(1, 100)
    ]
    good = {"from": [pods(app="friend")]}
    enforce(lab, *crowd, web_admits(good))
    enforce(lab, web_admits(too_big(table)))
    message = f"tables.{table}, which is 64 entries"
    for _ in range(2):
        check(lab, [(friend, web.address(), 8080)], denied=[(stranger, web.address(), 8081)])
        assert message in lab.run("node1", "weft", "doctor", check=False).stdout
        assert lab.metrics("node1").value("weft_policy_stale_pods") == 1
        wait_for(lambda: message in lab.agent_log("node1"), "the log to name the limit")
        lab.restart_agent("node1")
    assert "last good rules" in explain(lab, "node1", stranger, web, 8081)["notes"][0]

    enforce(lab, web_admits({"from": [pods(app="stranger")]}))
    check(lab, [(stranger, web.address(), 8081)], denied=[(friend, web.address(), 8080)])
    assert lab.metrics("node1").value("weft_policy_stale_pods") == 0


def test_a_pod_that_is_not_yet_known_matches_a_rule_that_denies(lab, shop):
    banned = {"pods": {"namespaceSelector": {}, **pods(app="banned")}}
    enforce(lab, cluster_policy("ban", ingress=[{"action": "Deny", "from": [banned]}]))
    new = lab.add_pod("shop/new", "node2", publish=False)
    settle(lab)
    check(lab, [(shop.friend, shop.web.address(), 8080)], denied=[(new, shop.web.address(), 8080)])
    lab.publish_pod(new)
    settle(lab)
    check(lab, allowed=[(new, shop.web.address(), 8080)])
