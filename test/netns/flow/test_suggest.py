"""Suggested policies allow exactly the traffic that was seen."""

import itertools
import json

import pytest
import yaml

from flow_tools import offline, pod_end, record, wait_until_known
from traffic import blocked, probe_all, reaches, serve
from weftlab import manifests, wait_for

pytestmark = pytest.mark.lab(control="api", dual_stack=True)

PODS = {
    "shop/web": ("node1", {"app": "web", "pod-template-hash": "a"}),
    "shop/canary": ("node2", {"app": "web", "track": "no"}),
    "shop/cart": ("node1", {"app": "cart", "version": "1.0"}),
    "shop/batch": ("node2", {"app": "batch"}),
    "data/db": ("node2", {"app": "web"}),
}
PORTS = [(80, "tcp"), (80, "udp"), (81, "tcp")]
SEEN = {
    ("outside", "shop/web", 80, "tcp"),
    ("shop/web", "shop/cart", 80, "tcp"),
    ("shop/web", "shop/cart", 80, "udp"),
    ("shop/canary", "shop/cart", 81, "tcp"),
    ("shop/cart", "data/db", 81, "tcp"),
    ("shop/batch", "data/db", 80, "udp"),
    ("shop/cart", "outside", 80, "tcp"),
}


def test_applied_suggestions_allow_exactly_what_was_seen(lab, tmp_path):
    pods = {name: lab.add_pod(name, node, labels) for name, (node, labels) in PODS.items()}
    for host in (*pods, "outside"):
        serve(lab, host, 80, 81)
    selector = {"pod-template-hash": "a"}
    ports = [(8080, 80), (8080, 80, "UDP"), 81]
    spec = {"type": "NodePort", "ipFamilyPolicy": "PreferDualStack"}
    lab.apply(manifests.service("shop/web", selector, ports, **spec))
    wait_until_known(lab, *pods.values())

    def target(source, destination, port, protocol, family):
        if source == "outside":
            node_port = lab.node_port("shop/web", PORTS.index((port, protocol)))
            return source, lab.address("node1", family), node_port, protocol
        return source, lab.address(destination, family), port, protocol

    # Let out by the client's node and dropped by the server's: this one must stay denied.
    rule = {"from": [{"podSelector": {"matchLabels": {"app": "none"}}}]}
    earlier = manifests.network_policy("data/earlier", podSelector={}, ingress=[rule])
    lab.apply(earlier)
    wait_for(lambda: lab.weft("node2", "status")["modules"]["policy"]["selectedPods"], "policy")
    blocked(lab, "shop/web", pods["data/db"].address(), 80)
    lab.delete(earlier)
    for connection, family in itertools.product(SEEN, lab.families):
        reaches(lab, *target(*connection, family))

    lines = [line for node in lab.nodes for line in lab.flows(node, "--all")]
    (tmp_path / "pods.json").write_text(lab.kubectl("get", "pods", "-A", "-o", "json"))
    text = offline("policy", "suggest", "--workloads", tmp_path, lines=lines).stdout
    lab.kubectl("apply", "--validate=strict", "-f", "-", input=text)
    assert len(list(yaml.safe_load_all(text))) == len(PODS)
    assert "Pod shop/web -> Pod data/db 80/TCP: POLICY_DENIED" in text

    pairs = [*itertools.permutations(pods, 2), *((pod, "outside") for pod in pods)]
    every = [(*pair, *port) for pair in [*pairs, ("outside", "shop/web")] for port in PORTS]

    def exact(family):
        replies = probe_all(lab, [target(*connection, family) for connection in every])
        assert set(itertools.compress(every, replies)) == SEEN
        return True

    for family in lab.families:
        wait_for(lambda f=family: exact(f), "only the seen traffic to pass")

    successor = lab.add_pod("shop/web-next", "node2", {"app": "web", "pod-template-hash": "b"})
    reaches(lab, successor, pods["shop/cart"].address(), 80)


GUESS = ("policy", "suggest", "--guess-selectors")


def suggest(lines, *options):
    text = offline(*GUESS, *options, lines=lines).stdout
    return {item["metadata"]["name"]: item for item in yaml.safe_load_all(text)}


def test_only_pods_whose_node_reported_get_a_policy():
    web, dns = pod_end("shop/web", app="web"), pod_end("kube-system/dns", app="dns")
    remote = record(web, pod_end("shop/db", app="db"), trace_observation_point="TO_OVERLAY")
    lines = [remote, record(web, dns, ports=(40001, 53))]
    assert list(suggest(lines)) == ["web-observed"]
    assert list(suggest(lines, "-n", "kube-system")) == ["dns-observed"]
    assert "no traffic" in offline(*GUESS, check=False).stderr


def test_a_pod_that_one_node_could_not_name_is_still_selected_by_label():
    web, db = pod_end("shop/web", app="web"), pod_end("shop/db", app="db")
    lines = [
        record({}, db, node_name="node2", traffic_direction="INGRESS"),
        record(web, db, trace_observation_point="TO_OVERLAY"),
    ]
    [rule] = suggest(lines)["db-observed"]["spec"]["ingress"]
    assert rule["from"] == [{"podSelector": {"matchLabels": {"app": "web"}}}]


def test_odd_text_cannot_add_to_the_yaml():
    value = 'x"\n  hostile: {#\u2028'
    source = pod_end("shop/We b: {", app=value)
    line = record(source, {}, destination_names=["a\u2028      - {}\n"])
    [policy] = suggest([line]).values()
    assert policy["metadata"]["name"] == "e-b----observed"
    assert list(policy["spec"]["podSelector"]["matchLabels"]) == ["app"]
    assert policy["spec"]["egress"][0]["to"] == [{"ipBlock": {"cidr": "10.0.0.2/32"}}]


DB = pod_end("shop/db", app="db")


def of_kind(kind, name, labels):
    end = pod_end(name, **labels)
    end["workloads"][0]["kind"] = kind
    return end


def declare(kind, name, labels, selector=None, **metadata):
    spec = {"template": {"metadata": {"labels": labels}}}
    if selector:
        spec["selector"] = selector
    if kind == "CronJob":
        spec = {"jobTemplate": {"spec": spec}}
    return {"kind": kind, "metadata": {"name": name, "namespace": "shop", **metadata}, "spec": spec}


DECLARED_DB = declare("Deployment", "db", {"app": "db"}, {"matchLabels": {"app": "db"}})


@pytest.fixture
def admitted(tmp_path):
    """Returns the selectors that the database's policy admits after one call, and the text."""

    def run(client, *objects):
        (tmp_path / "all.json").write_text(json.dumps([DECLARED_DB, *objects]))
        options = ("--workloads", tmp_path) if objects else ("--guess-selectors",)
        text = offline("policy", "suggest", *options, lines=[record(client, DB)]).stdout
        [db] = [item for item in yaml.safe_load_all(text) if item["metadata"]["name"][:2] == "db"]
        return [rule["from"][0]["podSelector"] for rule in db["spec"]["ingress"]], text

    return run


def test_pods_without_a_lasting_label_are_in_no_rule(admitted):
    selectors, text = admitted(of_kind("CronJob", "shop/backup", {"job-name": "backup-29000000"}))
    assert selectors == [] and "backup-observed" not in text
    assert "CronJob shop/backup: it has no label" in text
    assert "CronJob shop/backup -> Deployment shop/db 80/TCP" in text.split("WILL BE DENIED")[1]


def test_a_workload_is_selected_by_its_own_selector(admitted):
    labels = {"app": "web", "version": "v1", "sprint": "otter"}
    own = {
        "matchLabels": {"version": "v1"},
        "matchExpressions": [{"key": "app", "operator": "In", "values": ["web", "www"]}],
    }
    client = pod_end("shop/web", **labels)
    assert admitted(client, declare("Deployment", "web", labels, own))[0] == [own]


def test_no_selector_is_guessed_unless_asked(tmp_path):
    lines = [record(pod_end("shop/web", app="web"), DB)]
    done = offline("policy", "suggest", lines=lines, check=False)
    assert (done.returncode, done.stdout) == (2, "") and "--workloads" in done.stderr

    (tmp_path / "db.json").write_text(json.dumps(DECLARED_DB))
    done = offline("policy", "suggest", "--workloads", tmp_path, lines=lines, check=False)
    assert done.returncode == 1 and "Deployment shop/web: it was not read" in done.stdout
    assert yaml.safe_load(done.stdout)["spec"]["ingress"] == []
    assert "shop/web -> Deployment shop/db" in done.stdout.split("WILL BE DENIED")[1]


def test_the_clusters_dns_is_named_without_reading_kube_system(tmp_path):
    dns = pod_end("kube-system/coredns", **{"k8s-app": "kube-dns", "version": "v20"})
    (tmp_path / "db.json").write_text(json.dumps(DECLARED_DB))
    text = offline("policy", "suggest", "--workloads", tmp_path, lines=[record(DB, dns)]).stdout
    [rule] = yaml.safe_load(text)["spec"]["egress"]
    assert rule["to"][0]["podSelector"] == {"matchLabels": {"k8s-app": "kube-dns"}}
    assert "guessed" not in text


def test_a_workload_with_very_many_labels_is_not_overlooked(admitted):
    labels = {"tier": "web"}
    crowded = {f"a{i}": "x" for i in range(64)} | labels
    web = declare("Deployment", "web", labels, {"matchLabels": labels})
    client = pod_end("shop/web", **labels)
    [selector], _ = admitted(client, web, declare("Deployment", "idle", crowded))
    assert selector["matchExpressions"] == [{"key": "a0", "operator": "DoesNotExist"}]


def test_a_guess_has_no_label_of_a_release_and_says_that_it_is_one(admitted):
    labels = {"app": "web", "git-sha": "x", "version": "2", "buildId": "7", "image": "3fa9c1d"}
    selectors, text = admitted(pod_end("shop/web", **labels))
    assert selectors == [{"matchLabels": {"app": "web"}}]
    assert "# guessed" in text and "workloads were not read" in text


@pytest.mark.parametrize(
    ("kind", "labels", "term"),
    [
        ("Deployment", {"track": "canary"}, {"key": "track", "operator": "DoesNotExist"}),
        ("CronJob", {}, {"key": "pod-template-hash", "operator": "Exists"}),
        ("Deployment", {"version": "2"}, None),
    ],
)
def test_a_workload_that_was_not_seen_is_kept_out(admitted, kind, labels, term):
    own = {"matchLabels": {"app": "web"}}
    selectors, text = admitted(
        pod_end("shop/web", **{"app": "web", "pod-template-hash": "a"}),
        declare("Deployment", "web", {"app": "web"}, own),
        declare(kind, "idle", {"app": "web", **labels}),
    )
    assert selectors == ([{**own, "matchExpressions": [term]}] if term else [])
    assert term or "no lasting label tells it from Deployment shop/idle" in text


def test_the_replica_sets_of_another_controller_are_one_workload(admitted):
    owner = [{"kind": "Rollout", "name": "web", "controller": True}]
    releases = [{"app": "web", "rollouts-pod-template-hash": name} for name in "ab"]
    sets = [
        declare("ReplicaSet", f"web-{i}", labels, {"matchLabels": labels}, ownerReferences=owner)
        for i, labels in enumerate(releases)
    ]
    client = of_kind("ReplicaSet", "shop/web-0", releases[0])
    assert admitted(client, *sets)[0] == [{"matchLabels": {"app": "web"}}]


def test_a_job_without_labels_is_selected_by_its_name(admitted):
    name = {"batch.kubernetes.io/job-name": "load"}
    client = of_kind("Job", "shop/load", {**name, "controller-uid": "1"})
    assert admitted(client)[0] == [{"matchLabels": name}]


def test_a_pods_address_is_never_admitted():
    lines = [record(pod_end("shop/web", app="web"), DB), record({}, DB, ports=(40001, 81))]
    assert "ipBlock" not in json.dumps(suggest(lines))


def test_dns_is_allowed_over_tcp_too():
    udp = {"UDP": {"source_port": 40000, "destination_port": 53}}
    line = record(DB, pod_end("kube-system/dns", app="dns"), l4=udp)
    [rule] = suggest([line])["db-observed"]["spec"]["egress"]
    assert rule["ports"] == [{"port": 53, "protocol": "TCP"}, {"port": 53, "protocol": "UDP"}]


def test_probes_make_no_rule_and_no_policy():
    host = {"labels": ["reserved:host"]}
    back = {"source": "10.0.0.2", "destination": "10.0.0.1"}
    lines = [
        record(host, DB, traffic_direction="INGRESS"),
        record(DB, host, ports=(80, 40000), IP=back, trace_observation_point="TO_STACK"),
    ]
    assert "no traffic" in offline(*GUESS, lines=lines, check=False).stderr


def test_it_names_the_api_server_and_says_how_long_it_saw():
    service = {"namespace": "default", "name": "kubernetes"}
    lines = [
        record(DB, {}, ports=(40000, 443), destination_service=service),
        record(DB, {}, at=70, ports=(40001, 443), node_name="node2"),
        record(DB, {}, at=90, ports=(40002, 443)),
    ]
    text = offline(*GUESS, lines=lines).stdout
    assert text.count("- to:") == text.count("- to: # the API server") == 1
    assert "seen in 1m30s" in text and "records of node2 cover only the last 20s" in text
