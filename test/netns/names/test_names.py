"""Policy by DNS name, with CoreDNS as the cluster's resolver and as each kind of cache."""

import json
import subprocess
import time

import pytest

from flow_tools import flows, wait_for_flow
from name_tools import (
    KUBE_DNS,
    PORT,
    Libc,
    add_kube_dns,
    allow_names,
    internet,
    only_dns,
    open_internet,
    start_coredns,
)
from policy_tools import alone, check, cluster_policy, enforce, explain, settle
from traffic import Capture, Stream, blocked, reaches, resolve, serve
from weftlab import manifests, plan, programs, wait_for

LOCAL_DNS = ["169.254.10.10", "169.254.10.11", "169.254.20.10"]
LARGE = range(1000, 1120)
HOSTS = {"api": 1, "other": 2, "a.b.api": 3, "late": 4, "edge": 5, "second": 6}


def slow(*values, **options):
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def zone():
    numbered = [*HOSTS.items(), *(("large", number) for number in LARGE)]
    lines = [
        "$ORIGIN example.com.",
        "@ 0 SOA ns hostmaster 1 1 1 1 0",
        "www 0 CNAME cdn",
        "cdn 0 CNAME edge",
        *(f"{name} 0 A {internet(number)}" for name, number in numbered),
        *(f"{name} 0 AAAA {internet(number, 6)}" for name, number in numbered),
    ]
    return "\n".join(lines) + "\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("names")
    (folder / "zone").write_text(zone())
    (folder / "search").write_text("search shop.svc.cluster.local svc.cluster.local\n")
    return folder


def corefile(folder, *lines, port=53):
    body = "\n".join([f"file {folder}/zone example.com", "bufsize 4096", *lines])
    missing = "template ANY ANY cluster.local {\nrcode NXDOMAIN\n}"
    return f".:{port} {{\n{body}\n{missing}\n}}\n"


@pytest.fixture(scope="module", params=["overlay", slow("vnet")])
def lab(request, module_lab, folder):
    lab = module_lab(control="files", dual_stack=True, ipam=request.param)
    with lab.scope():
        open_internet(lab)
        serve(lab, "fabric", PORT, PORT + 1, protocols=["tcp"])
        start_coredns(lab, add_kube_dns(lab), folder / "Corefile", corefile(folder))
        yield lab


@pytest.fixture(scope="module", params=[slow("gcc"), "musl-gcc"], ids=["glibc", "musl"])
def libc(request, folder):
    return Libc(folder, request.param)


@pytest.fixture
def client(lab):
    lab.apply(only_dns())
    return lab.add_pod("shop/client", "node1", {"app": "client"})


def at(pod, name, family=4, port=PORT):
    return pod, internet(HOSTS[name], family), port


def look_up(lab, pod, name, family=4, server=None):
    server = server or lab.cluster_ip(KUBE_DNS, family)
    return resolve(lab, pod, server, f"{name}.example.com", family, timeout=20)


def dig(lab, pod, name, *options, server=None):
    server = server or lab.cluster_ip(KUBE_DNS)
    argv = "dig", f"@{server}", f"{name}.example.com", "+tries=1", "+time=10", *options
    return lab.run(pod, *argv).stdout


def answers(lab, result):
    return lab.metrics("node1").value("weft_fqdn_answers_total", result=result)


def test_a_pod_reaches_only_what_it_has_looked_up_and_may(lab, client, family):
    neighbour = lab.add_pod("shop/neighbour", "node1")
    protocols = [{"tcp": {"destinationPort": {"number": PORT}}}]
    names = "*.API.example.com.", "www.example.com"
    enforce(lab, allow_names("api", *names, protocols=protocols))
    for name in ("api", "A.b.aPi", "other", "www"):
        look_up(lab, client, name, family)
    check(
        lab,
        allowed=[at(client, "a.b.api", family), at(client, "edge", family)],
        denied=[
            at(client, "api", family),
            at(client, "other", family),
            at(client, "a.b.api", family, PORT + 1),
            at(client, "a.b.api", 10 - family),
            at(neighbour, "a.b.api", family),
        ],
    )


@pytest.mark.slow
def test_the_c_libraries_search_and_connect(lab, client, libc):
    enforce(lab, allow_names("api", "api.example.com"))
    found = libc.resolve(lab, client, lab.cluster_ip(KUBE_DNS), "api.example.com")
    assert sorted(found) == [internet(1), internet(1, 6)]
    check(lab, allowed=[at(client, "api"), at(client, "api", 6)])


@pytest.mark.parametrize(
    "way", [slow("+bufsize=4096"), slow("+tcp"), "+noedns"], ids=["fragments", "tcp", "retry"]
)
def test_every_address_of_a_large_answer_counts(lab, client, family, way):
    enforce(lab, allow_names("large", "large.example.com"))
    server = lab.cluster_ip(KUBE_DNS, family)
    found = dig(lab, client, "large", "A" if family == 4 else "AAAA", way, "+short", server=server)
    assert sorted(found.split()) == sorted(internet(number, family) for number in LARGE)
    check(lab, allowed=[(client, address, PORT) for address in found.split()])


@pytest.mark.slow
def test_autopath(lab, client, folder):
    lab.configure("node1", [f"address replace {LOCAL_DNS[0]}/32 dev lo"])
    text = corefile(folder, f"bind {LOCAL_DNS[0]}", f"autopath {folder}/search")
    start_coredns(lab, "node1", folder / "autopath", text)
    enforce(lab, allow_names("api", "api.example.com"))
    argv = "dig", f"@{LOCAL_DNS[0]}", "api.example.com.shop.svc.cluster.local", "+short"
    assert lab.run(client, *argv).stdout.split() == ["api.example.com.", internet(1)]
    check(lab, allowed=[at(client, "api")])


def test_caches_on_the_node_and_azures_resolver_are_trusted(lab, client, folder):
    lab.configure("node1", [f"address replace {address}/32 dev lo" for address in LOCAL_DNS])
    lines = f"bind {' '.join(LOCAL_DNS)}", "cache", f"forward . {lab.cluster_ip(KUBE_DNS)}"
    start_coredns(lab, "node1", folder / "cache", ".:53 {\n" + "\n".join(lines) + "\n}\n")
    serve(lab, "outside", PORT)
    enforce(lab, allow_names("all", "*.example.com"))
    for server, name, way in zip(LOCAL_DNS, HOSTS, ("+notcp", "+tcp", "+notcp"), strict=False):
        check(lab, denied=[at(client, name)] * (name == "api"))
        dig(lab, client, name, way, server=server)
        check(lab, allowed=[at(client, name)])
    check(lab, denied=[(client, lab.address("outside"), PORT)])
    look_up(lab, client, "anything", server=plan.WIRESERVER)
    check(lab, allowed=[(client, lab.address("outside"), PORT)])


def test_a_resolver_of_the_pods_choosing_is_not_believed(lab, client, folder):
    own = lab.add_pod("evil/resolver", "node1", {"app": "evil"})
    start_coredns(lab, own, folder / "evil", corefile(folder))
    taken = manifests.service(
        "evil/dns", {"app": "evil"}, [(53, 53, "UDP")], externalIPs=[plan.WIRESERVER]
    )
    enforce(lab, allow_names("api", "api.example.com"), taken)
    before = answers(lab, "untrusted")
    for server in (own.address(), lab.cluster_ip("evil/dns"), plan.WIRESERVER):
        assert look_up(lab, client, "api", server=server) == [internet(1)]
    assert answers(lab, "untrusted") == before + 3
    check(lab, denied=[at(client, "api")])


@pytest.mark.slow
def test_an_earlier_deny_outranks_a_name(lab, client):
    deny = {"action": "Deny", "to": [{"networks": [alone(internet(HOSTS["other"]))]}]}
    enforce(
        lab, allow_names("all", "*.example.com"), cluster_policy("deny", priority=1, egress=[deny])
    )
    look_up(lab, client, "api")
    look_up(lab, client, "other")
    check(lab, allowed=[at(client, "api")], denied=[at(client, "other")])
    assert explain(lab, "node1", client.name, "other.example.com", PORT)["reason"] == "POLICY_DENY"


@pytest.mark.slow
def test_a_policy_after_the_lookup_strands_nobody(lab):
    client = lab.add_pod("shop/client", "node1")
    look_up(lab, client, "api")
    look_up(lab, client, "other")
    stream = Stream(lab, *at(client, "api")).start(timeout=20)
    enforce(lab, allow_names("api", "api.example.com"))
    enforce(lab, only_dns())
    check(lab, allowed=[at(client, "api")], denied=[at(client, "other")])
    stream.advance()
    assert all(stream.stop())


def test_names_work_while_the_agent_is_dead_and_after_it_returns(lab, client):
    enforce(lab, allow_names("late", "late.example.com", "second.example.com"))
    lab.kill_agent("node1")
    look_up(lab, client, "late")
    look_up(lab, client, "other")
    check(lab, allowed=[at(client, "late")], denied=[at(client, "other")])
    stream = Stream(lab, *at(client, "late")).start(timeout=20)

    # The new agent has other rules, and must replace the programs together with their tables.
    lab.apply(allow_names("late", "late.example.com", "second.example.com", "x.example.com"))
    lab.start_agent("node1", {"tables.grants": 70000, "tables.patterns": 1000}, wait=False)
    look_up(lab, client, "second", 6)
    check(lab, allowed=[at(client, "second", 6)])
    lab.agents.wait_until_ready("node1")
    settle(lab)
    check(lab, allowed=[at(client, "late"), at(client, "second", 6)], denied=[at(client, "other")])
    stream.advance()
    assert all(stream.stop())
    drop = wait_for_flow(lab, "node1", "--verdict", "DROPPED", "--to-ip", internet(2))
    assert drop["destination_names"] == ["other.example.com"]


@pytest.mark.slow
def test_a_connection_outlives_its_record_but_not_its_rule(lab, client):
    lab.restart_agent("node1", {"policy.names.grace": "2s"})
    enforce(lab, allow_names("api", "api.example.com"))
    look_up(lab, client, "api")
    stream = Stream(lab, *at(client, "api")).start(timeout=20)
    wait_for(lambda: not lab.weft("node1", "fqdn", client.name)["records"], "the record's end")
    time.sleep(2.2)
    enforce(lab, allow_names("api", "api.example.com", "other.example.com"))
    check(lab, denied=[at(client, "api")])
    stream.advance()
    assert all(stream.stop())
    enforce(lab, allow_names("api", "other.example.com"))
    assert not stream.exchange(0.5)


def test_the_commands_show_names(lab, client):
    enforce(lab, allow_names("api", "api.example.com"))
    for name, status in (("api", 0), ("other", 1)):
        question = "explain", "--from", client.name, "--to", f"{name}.example.com", "--port", PORT
        for source in ((), ("-f", lab.manifest_folder)):
            done = lab.run("node1", "weft", *question, *source, check=False)
            assert (done.returncode, f"-> {name}.example.com" in done.stdout) == (status, True), (
                done
            )

    assert explain(lab, "node1", client.name, internet(1), PORT)["verdict"] == "DROPPED"
    look_up(lab, client, "api")
    [path] = explain(lab, "node1", client.name, internet(1), PORT)["paths"]
    assert (path["verdict"], path["destination"]["learnedNames"]) == (
        "FORWARDED",
        ["api.example.com"],
    )
    [record] = lab.weft("node1", "fqdn", client.name)["records"]
    assert 3500 < record.pop("expiresInSeconds") < 3700
    expected = {"pod": client.name, "name": "api.example.com", "address": internet(1)}
    assert record == expected | {"trust": "cluster"}
    assert "api.example.com" in lab.run("node1", "weft", "fqdn").stdout
    assert lab.run("node1", "weft", "fqdn", "shop/nobody", check=False).returncode == 1


@pytest.mark.slow
def test_a_deleted_pod_and_policy_leave_nothing(lab, client):
    policy = allow_names("api", "api.example.com")
    enforce(lab, policy)
    dig(lab, client, "api", "+tcp")
    look_up(lab, client, "api")
    lab.delete_pod(client)
    lab.delete(policy)

    def entries():
        tables = "grants", "names", "streams", "queries", "patterns"
        argv = "bpftool", "--json", "map", "dump", "pinned"
        return [
            t
            for t in tables
            if json.loads(lab.run("node1", *argv, f"/sys/fs/bpf/weft/weft_{t}").stdout)
        ]

    wait_for(lambda: not entries(), "the tables to be empty")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["cluster", "cilium"])
def test_suggested_name_rules_allow_what_was_seen(lab, kind):
    client = lab.add_pod(f"{kind}/client", "node1", {"app": "client"})
    look_up(lab, client, "api")
    reaches(lab, *at(client, "api"))
    wait_for_flow(lab, "node1", "--from-pod", client.name, "--to-fqdn", "api.example.com")
    argv = "policy", "suggest", "-n", kind, "--guess-selectors", "--names", kind
    text = lab.run("node1", "weft", *argv).stdout
    assert internet(1) not in text
    enforce(lab, *manifests.read(text))
    look_up(lab, client, "api", 6)
    look_up(lab, client, "other")
    check(
        lab,
        allowed=[at(client, "api", 6)],
        denied=[at(client, "other"), at(client, "api", port=PORT + 1)],
    )


@pytest.mark.parametrize("count", [400, slow(100000)])
def test_no_first_syn_is_lost(lab, client, count):
    """Four clients, each of whose lookups gives a new name and a new address, with a TTL of 0."""
    lookups = programs.BUILD / "weft-lookups"
    resolver = lab.add_pod("kube-system/fast", "node2", {"app": "fast"})
    for host, mode in ((resolver, "resolve"), ("fabric", "accept")):
        port = 53 if mode == "resolve" else 9000
        lab.spawn(host, lookups, mode, port, 900, stdout=subprocess.PIPE).stdout.readline()
    lab.patch("Service", KUBE_DNS, {"spec": {"selector": {"k8s-app": None, "app": "fast"}}})
    lab.defer(
        lambda: lab.patch(
            "Service", KUBE_DNS, {"spec": {"selector": {"k8s-app": "kube-dns", "app": None}}}
        )
    )
    server = lab.cluster_ip(KUBE_DNS)
    wait_for(lambda: look_up(lab, client, "n7", server=server) == [internet(7)], "the resolver")
    blocked(lab, client, internet(7), 9000)
    enforce(lab, allow_names("all", "*.example.com"))

    share = count // 4
    argv = [(lookups, "race", server, 9000, 2000 + n * share, share) for n in range(4)]
    racers = [lab.spawn(client, *words, stdout=subprocess.PIPE) for words in argv]
    results = [json.loads(racer.communicate(timeout=800)[0]) for racer in racers]
    assert results == [{"tried": share, "lost": 0}] * 4


def cilium_policy(name, *egress):
    kind = "CiliumNetworkPolicy" if "/" in name else "CiliumClusterwideNetworkPolicy"
    subject = {"matchLabels": {"app": "client"}}
    return manifests.new(kind, name, spec={"endpointSelector": subject, "egress": list(egress)})


def may_ask(namespace, *patterns):
    ports = [{"port": "53", "protocol": "ANY"}]
    rules = {"dns": [{"matchPattern": pattern} for pattern in patterns]}
    peer = {"matchLabels": {"io.kubernetes.pod.namespace": namespace}}
    return {"toEndpoints": [peer], "toPorts": [{"ports": ports, "rules": rules}]}


def to_fqdns(*patterns):
    return {"toFQDNs": [{"matchPattern": pattern} for pattern in patterns]}


@pytest.mark.parametrize(("options", "family"), [("", 4), slow("use-vc", 6)])
def test_refused_queries_stall_no_search_and_never_leave(lab, libc, options, family):
    client = lab.add_pod("shop/client", "node1", {"app": "client"})
    rules = may_ask("kube-system", "*.example.com"), to_fqdns("a*.example.com")
    enforce(lab, cilium_policy("shop/names", *rules))
    server = lab.cluster_ip(KUBE_DNS, family)
    with Capture(lab, "kube-system/coredns") as capture:
        found = libc.resolve(lab, client, server, "api.example.com", options=options)
        assert libc.run(lab, client, server, "secret.example.org", options=options).returncode == 1
        assert "NXDOMAIN" in dig(lab, client, "secret.api", "+tcp", server=server)
        capture.wait(lambda packet: b"\3api\7example\3com\0" in bytes(packet))
    assert not [it for it in map(bytes, capture.packets()) if b"secret" in it or b"cluster" in it]
    assert sorted(found) == [internet(1), internet(1, 6)]
    look_up(lab, client, "other", family)
    check(lab, allowed=[at(client, "api", family)], denied=[at(client, "other", family)])
    drops = flows(lab, "node1", "--verdict", "DROPPED", "--from-pod", client.name)
    assert "secret.example.org." in [it["l7"]["dns"]["query"] for it in drops if "l7" in it]


@pytest.mark.slow
def test_another_rule_for_the_port_lifts_the_filter(lab):
    client = lab.add_pod("shop/client", "node1", {"app": "client"})
    enforce(lab, cilium_policy("shop/names", may_ask("kube-system", "api.example.com")))
    assert "NXDOMAIN" in dig(lab, client, "other")
    notes = explain(lab, "node1", client.name, "other.example.com", PORT)["notes"]
    assert any("its lookup fails" in note for note in notes)
    enforce(lab, only_dns())
    assert internet(HOSTS["other"]) in dig(lab, client, "other")


def test_a_resolver_that_is_allowed_by_name_with_a_filter_is_not_reached(lab, client):
    def policy(queries):
        ports = [{"port": str(PORT), "protocol": "TCP"}]
        to_ports = [{"ports": ports, "rules": {"dns": [{"matchPattern": queries}]}}]
        filtered = to_fqdns("api.example.com") | {"toPorts": to_ports}
        return cilium_policy("shop/names", filtered, to_fqdns("other.example.com"))

    enforce(lab, policy("*.example.com"))
    look_up(lab, client, "api")
    look_up(lab, client, "other")
    check(lab, allowed=[at(client, "other")], denied=[at(client, "api")])
    enforce(lab, policy("*"))
    check(lab, allowed=[at(client, "api")])


def test_a_namespaces_resolver_never_opens_a_cluster_wide_rule(lab, folder):
    client = lab.add_pod("shop/client", "node1", {"app": "client"})
    own = lab.add_pod("own/resolver", "node2")
    start_coredns(lab, own, folder / "own", corefile(folder))
    enforce(
        lab,
        cilium_policy("shop/names", may_ask("own", "*"), to_fqdns("other.example.com")),
        cilium_policy("wide", to_fqdns("late.example.com")),
        allow_names("api", "api.example.com"),
    )
    for name in ("api", "other", "late"):
        look_up(lab, client, name, server=own.address())
    check(lab, allowed=[at(client, "other")], denied=[at(client, "api"), at(client, "late")])
    enforce(lab, cilium_policy("wide", may_ask("own", "*"), to_fqdns("late.example.com")))
    look_up(lab, client, "api", server=own.address())
    check(lab, allowed=[at(client, "api")], denied=[at(client, "late")])


@pytest.mark.slow
def test_only_the_standards_names_match_pods(lab, folder):
    client = lab.add_pod("shop/client", "node1", {"app": "client"})
    servers = [lab.add_pod(f"data/{node}", node) for node in lab.nodes]
    hosts = "".join(f"{server.address()} db.example.com\n" for server in servers)
    own = lab.add_pod("own/resolver", "node2")
    start_coredns(lab, own, folder / "own", f".:53 {{\nhosts /dev/null {{\n{hosts}}}\n}}\n")
    enforce(lab, cilium_policy("wide", may_ask("own", "*"), to_fqdns("*")))
    assert len(look_up(lab, client, "db", server=own.address())) == 2
    targets = [(client, server.address(), PORT) for server in servers]
    for server in servers:
        serve(lab, server, PORT)
    check(lab, denied=targets)
    enforce(lab, allow_names("db", "db.example.com"))
    check(lab, allowed=targets)
