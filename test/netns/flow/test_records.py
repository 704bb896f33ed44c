"""What the agents record of real traffic."""

import collections
import contextlib
import datetime
import ipaddress
import itertools
import json
import os
import pty
import re
import signal
import socket
import struct
import subprocess

import pytest
from scapy.layers.dns import DNS, DNSQR, DNSRR
from scapy.layers.inet import IP, TCP, UDP
from scapy.layers.inet6 import IPv6
from scapy.utils import rdpcap

from flow_tools import QUICK_ENDS, flows, name_of, own, wait_for_flow, wait_until_known
from traffic import Capture, Stream, blocked, ping, probe, reaches, resolve, serve, transfer
from weftlab import manifests, plan, wait_for

SETTINGS = {**QUICK_ENDS, "flows.reportInterval": "1s"}
pytestmark = pytest.mark.lab(control="files", dual_stack=True, settings=SETTINGS)


@pytest.fixture(scope="module")
def shop(lab):
    client = lab.add_pod("shop/client", "node1", labels={"app": "client"})
    web = lab.add_pod("shop/web-5d4f-x", "node2", labels={"app": "web"})
    near = lab.add_pod("shop/near", "node1", labels={"app": "near"})
    own(lab, web, "web")
    for host in (web, near, "outside"):
        serve(lab, host, 8080, 8081, 8082, 8083)
    ports = [(80, 8080), (80, 8080, "UDP")]
    spec = {"type": "NodePort", "ipFamilyPolicy": "PreferDualStack"}
    lab.apply(manifests.service("shop/web", {"app": "web"}, ports, **spec))
    for family in lab.families:
        reaches(lab, client, lab.cluster_ip("shop/web", family), 80)
    return client, web, near


def from_port(port):
    return ("--from-port", str(port))


def test_a_start_names_both_ends_and_the_service(lab, shop, family, protocol):
    client, web, _ = shop
    service = lab.cluster_ip("shop/web", family)
    port = reaches(lab, client, service, 80, protocol).local_port
    for node, direction in (("node2", "INGRESS"), ("node1", "EGRESS")):
        flow = wait_for_flow(lab, node, "-t", "start", "--protocol", protocol, *from_port(port))
        assert (flow["verdict"], flow["traffic_direction"]) == ("FORWARDED", direction)
        assert (name_of(flow["source"]), name_of(flow["destination"])) == (client.name, web.name)
        assert "k8s:app=client" in flow["source"]["labels"]
        assert flow["destination"]["workloads"] == [{"name": "web", "kind": "Deployment"}]
        assert flow["IP"] == {
            "source": client.address(family),
            "destination": web.address(family),
            "ipVersion": f"IPv{family}",
        }
        assert flow["l4"][protocol.upper()]["destination_port"] == 8080
        assert flow["node_name"] == node
    assert flow["destination_service"] == {"name": "web", "namespace": "shop"}
    assert flow["translation"] == {"original_destination": service, "original_destination_port": 80}


def test_source_translation_and_nodes_are_shown(lab, shop):
    client, web, _ = shop
    reply = reaches(lab, client, lab.address("outside"), 8080)
    flow = wait_for_flow(lab, "node1", "--snat-ip", reply.source, *from_port(reply.local_port))
    assert flow["translation"] == {"source": reply.source, "source_port": reply.source_port}
    assert flow["IP"]["source_xlated"] == lab.address("node1")
    assert flow["destination"]["labels"] == ["reserved:world"]

    reply = reaches(lab, "outside", lab.address("node1"), lab.node_port("shop/web"))
    flow = wait_for_flow(lab, "node1", "--to-service", "shop/web", *from_port(reply.local_port))
    assert (flow["IP"]["source"], name_of(flow["destination"])) == (plan.OUTSIDE[0], web.name)

    reply = reaches(lab, "node1", web.address(), 8080)
    labels = {"node1": "reserved:host", "node2": "reserved:remote-node"}
    if lab.options.ipam == "vnet":
        del labels["node1"]  # To its own node, this is the host's traffic to the VNet.
    for node, label in labels.items():
        source = wait_for_flow(lab, node, "--to-pod", web.name, *from_port(reply.local_port))
        assert (source["source"]["labels"], source["source"]["node_name"]) == ([label], "node1")


@pytest.mark.parametrize("mode", ["tcp", "connected udp", "udp"])
def test_the_nodes_own_connection_names_its_service(lab, shop, family, mode):
    _, web, _ = shop
    service = lab.cluster_ip("shop/web", family)
    kind = socket.SOCK_STREAM if mode == "tcp" else socket.SOCK_DGRAM

    def connect(node, address, port):
        reaches(lab, node, address, port)
        with lab.socket(node, family, kind) as caller:
            caller.settimeout(30)
            if mode == "udp":
                caller.sendto(b"x", (address, port))
            else:
                caller.connect((address, port))
                caller.send(b"x")
            own_port = from_port(caller.getsockname()[1])
        return (node, "--from-identity", "host", "--protocol", mode[-3:], *own_port)

    nodes = list(lab.nodes)
    if lab.options.ipam == "vnet":
        # What a host sends by its uplink has no entry, so only the pod's node sees it.
        _, _, _, *ports = connect(nodes.pop(0), service, 80)
        remote = wait_for_flow(lab, "node2", *ports, "-t", "start")
        assert name_of(remote["destination"]) == web.name
    asked = [connect(node, service, 80) for node in nodes]
    direct = wait_for_flow(lab, *connect(nodes[0], web.address(family), 8080), "-t", "start")
    assert "destination_service" not in direct
    events = ["start", "end"] if (mode, family) == ("tcp", 4) else ["start"]
    for filters, event in itertools.product(asked, events):
        flow = wait_for_flow(lab, *filters, "-t", event)
        assert flow["destination_service"] == {"name": "web", "namespace": "shop"}
        assert name_of(flow["destination"]) == web.name
        assert flow["translation"]["original_destination"] == service
        assert flow["translation"]["original_destination_port"] == 80


def frames_by_direction(packets, layer, port):
    mine = [p for p in packets if layer in p and port in (p[layer].sport, p[layer].dport)]
    forward = [len(p) for p in mine if p[layer].sport == port]
    reply = [len(p) for p in mine if p[layer].sport != port]
    return {
        "packets": len(forward),
        "bytes": sum(forward),
        "reply_packets": len(reply),
        "reply_bytes": sum(reply),
    }


@pytest.mark.parametrize("path", ["service", "same node", "outside"])
def test_counts_equal_a_capture(lab, shop, family, path):
    client, _, near = shop
    target = {
        "service": (lab.cluster_ip("shop/web", family), 80),
        "same node": (near.address(family), 8080),
        "outside": (lab.address("outside", family), 8080),
    }[path]
    began = datetime.datetime.now(datetime.UTC).isoformat()
    capture = Capture(lab, client)
    transfer(lab, client, *target, 300_000)
    syn = capture.wait(lambda p: TCP in p and p[TCP].flags == "S")
    stream = Stream(lab, client, *target, "udp")
    assert all(stream.exchange() for _ in range(5))

    for layer, port in ((TCP, syn[TCP].sport), (UDP, stream.socket.getsockname()[1])):
        filters = ("-t", "end", "--protocol", layer.__name__, f"-{family}", *from_port(port))
        connection = wait_for_flow(lab, "node1", "--since", began, *filters)["connection"]
        expected = frames_by_direction(capture.packets(), layer, port)
        assert {key: connection[key] for key in expected} == expected
        assert expected["reply_bytes"] > (300_000 if layer is TCP else 0)
        assert connection["end"] == ("FIN" if layer is TCP else "IDLE")
        if layer is TCP:
            assert 0 < connection["handshake_rtt_us"] <= connection["duration_us"]


def test_a_long_connection_is_reported_while_it_lasts(lab, shop):
    client, web, _ = shop
    stream = Stream(lab, client, web.address(), 8080)
    filters = ("-t", "update", *from_port(stream.exchange().local_port))
    stream.start()
    wait_for(lambda: len(flows(lab, "node1", *filters)) >= 2, "two updates")
    stream.stop()
    first, second = (flow["connection"] for flow in flows(lab, "node1", *filters)[:2])
    assert first["start_time"] == second["start_time"]
    assert 0 < first["bytes"] < second["bytes"] and first["duration_us"] < second["duration_us"]

    stream.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    stream.socket.close()
    end = wait_for_flow(lab, "node1", "-t", "end", "--tcp-flags", "RST", *filters[2:])
    assert (end["connection"]["end"], end["l4"]["TCP"]["flags"]) == ("RESET", {"RST": True})


def test_pings_are_echo_requests_from_start_to_end(lab, shop, family):
    client, web, _ = shop
    assert ping(lab, client, web.address(family))
    for event in ("start", "end"):
        flow = wait_for_flow(lab, "node1", "-t", event, "--protocol", f"icmpv{family}")
        assert flow["l4"] == {f"ICMPv{family}": {"type": {4: 8, 6: 128}[family], "code": 0}}


def policies(flow, key):
    return sorted((policy["name"], policy.get("rule")) for policy in flow.get(key, []))


def test_records_name_the_policies_that_decided(lab, shop):
    client, _, _ = shop
    vault = lab.add_pod("bank/vault", "node2", labels={"app": "vault"})
    serve(lab, vault, 443, 22)
    rules = [{"ports": [{"port": 1}]}, {"ports": [{"port": 443}]}]
    lab.apply(manifests.network_policy("bank/tls", podSelector={}, ingress=rules))
    lab.apply(
        manifests.network_policy("bank/nothing", podSelector={}, policyTypes=["Ingress", "Egress"])
    )
    blocked(lab, vault, client.address(), 22)
    blocked(lab, client, vault.address(), 22)
    reaches(lab, client, vault.address(), 443)

    drop = wait_for_flow(lab, "node2", "--verdict", "DROPPED", "--to-pod", "bank/vault")
    assert (drop["drop_reason_desc"], drop["drop_reason"]) == ("POLICY_DENIED", 133)
    assert (drop["traffic_direction"], name_of(drop["source"])) == ("INGRESS", client.name)
    assert policies(drop, "ingress_denied_by") == [("nothing", None), ("tls", None)]
    assert drop["ingress_denied_by"][0]["kind"] == "NetworkPolicy"

    drop = wait_for_flow(lab, "node2", "--verdict", "DROPPED", "--from-pod", "bank/vault")
    assert drop["traffic_direction"] == "EGRESS"
    assert policies(drop, "egress_denied_by") == [("nothing", None)]

    allowed = wait_for_flow(lab, "node2", "--to-port", "443", "--policy", "bank/tls")
    assert policies(allowed, "ingress_allowed_by") == [("tls", 1)]
    text = lab.run("node2", "weft", "flows", "--verdict", "DROPPED", "--to-port", "22").stdout
    assert re.search(r"shop/client:\d+ +-> bank/vault:22 +DROPPED +POLICY_DENIED.*bank/tls", text)


def test_an_audited_connection_passes_and_names_the_policy(lab, shop):
    client, _, _ = shop
    vault = lab.add_pod("trial/vault", "node2")
    serve(lab, vault, 443)
    lab.apply(manifests.network_policy("trial/nothing", podSelector={}))
    blocked(lab, client, vault.address(), 443)
    lab.restart_agent("node2", {"policy.auditAll": True})
    port = reaches(lab, client, vault.address(), 443).local_port
    flow = wait_for_flow(lab, "node2", "--verdict", "AUDIT", "-t", "start", *from_port(port))
    assert policies(flow, "ingress_denied_by") == [("nothing", None)]
    [edge] = lab.weft("node2", "map", "--from-port", str(port))["edges"]
    assert (edge["verdict"], edge["deniedBy"]) == ("AUDIT", ["trial/nothing"])


def test_a_service_without_backends_is_named_in_the_drop(lab, shop):
    client, _, _ = shop
    lab.apply(manifests.service("shop/empty", {"app": "none"}, [80]))
    filters = ("--drop-reason-desc", "SERVICE_BACKEND_NOT_FOUND", "--to-service", "shop/empty")

    def dropped():
        probe(lab, client, lab.cluster_ip("shop/empty"), 80, timeout=0.3)
        return flows(lab, "node1", *filters)

    assert name_of(wait_for(dropped, "the drop")[0]["source"]) == client.name


def test_names_are_those_of_the_time(lab, shop):
    """The connection ends after its Service and backend are gone, and its client is relabelled."""
    client = lab.add_pod("past/client", "node1", labels={"stage": "before"})
    server = lab.add_pod("past/server", "node2", labels={"app": "server"})
    serve(lab, server, 8080)
    service = manifests.service("past/server", {"app": "server"}, [(80, 8080)])
    lab.apply(service)
    reaches(lab, client, lab.cluster_ip("past/server"), 80)
    stream = Stream(lab, client, lab.cluster_ip("past/server"), 80)
    port = stream.exchange().local_port

    lab.patch("Pod", client.name, {"metadata": {"labels": {"stage": "after"}}})
    lab.delete(service)
    lab.delete_pod(server)
    successor = manifests.new("Pod", "past/successor", spec={"nodeName": "node2", "containers": []})
    lab.apply({**successor, "status": {"phase": "Running", "podIP": server.address()}})

    def heir_is_named():
        probe(lab, client, server.address(), 9, "udp", timeout=0.1)
        return flows(lab, "node1", "--to-pod", "past/successor", "--from-label", "stage=after")

    wait_for(heir_is_named, "the address to have its new name")
    stream.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    stream.socket.close()
    end = wait_for_flow(
        lab, "node1", "-t", "end", "-n", "past", "--tcp-flags", "RST", *from_port(port)
    )
    assert name_of(end["destination"]) == "past/server"
    assert end["destination_service"]["name"] == "server"
    assert "k8s:stage=before" in end["source"]["labels"]


def test_a_flow_is_not_named_after_a_pod_that_got_the_address_later(lab, shop):
    """The second pod is listed before the agent next reads events, and the first is still there."""
    client = shop[0]
    address = str(ipaddress.ip_address(lab.add_pod("past/neighbour", "node2").address()) + 100)

    def list_pod(name):
        pod = manifests.new("Pod", name, spec={"nodeName": "node2", "containers": []})
        lab.apply({**pod, "status": {"phase": "Running", "podIP": address}})

    list_pod("past/first")
    ends = "--from", client.name, "--to", "past/first", "--port", "9"
    wait_for(lambda: lab.run("node1", "weft", "explain", *ends, check=False).stdout, "the pod")
    with lab.socket(client, 4, socket.SOCK_DGRAM) as sender:
        sender.sendto(b"x", (address, 9))
        list_pod("past/second")
    flow = wait_for_flow(lab, "node1", "--from-pod", client.name, "--to-ip", address)
    assert name_of(flow["destination"]) == "past/first"


def test_dns_names_outside_addresses_for_the_pod_that_asked(lab, shop, family):
    client, _, near = shop
    name = f"v{family}.example.test"
    [address] = resolve(lab, client, plan.WIRESERVER, name, family)
    query, answer = flows(lab, "node1", "--fqdn", name, "--protocol", "dns")
    kind = {4: "A", 6: "AAAA"}[family]
    assert query["l7"] == {"type": "REQUEST", "dns": {"query": name + ".", "qtypes": [kind]}}
    assert (answer["l7"]["dns"]["ips"], answer["l7"]["dns"]["ttl"]) == ([address], 30)
    assert answer["is_reply"] and name_of(answer["destination"]) == client.name

    for pod, names in ((client, [name]), (near, None)):
        port = reaches(lab, pod, address, 8080).local_port
        flow = wait_for_flow(lab, "node1", "--from-pod", pod.name, *from_port(port))
        assert flow.get("destination_names") == names
    assert flows(lab, "node1", "--to-fqdn", "*.EXAMPLE.test", f"-{family}")


def exchange_dns(lab, client, server, name, kind=socket.SOCK_DGRAM, **answer):
    """Plays both sides of one question."""
    framed = lambda m: (struct.pack("!H", len(m)) if kind == socket.SOCK_STREAM else b"") + bytes(m)  # noqa: E731
    with lab.socket(server, 4, kind) as listener, lab.socket(client, 4, kind) as asker:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(("0.0.0.0", 53))
        for end in (listener, asker):
            end.settimeout(10)
        if kind == socket.SOCK_STREAM:
            listener.listen()
        asker.connect((server.address(), 53))
        asker.send(framed(DNS(qd=DNSQR(qname=name))))
        with listener.accept()[0] if kind == socket.SOCK_STREAM else listener.dup() as end:
            _, peer = end.recvfrom(4096)
            if kind == socket.SOCK_DGRAM:
                end.connect(peer)
            end.send(framed(DNS(qr=1, qd=DNSQR(qname=name), **answer)))
            asker.recv(4096)


@pytest.mark.parametrize("kind", [socket.SOCK_DGRAM, socket.SOCK_STREAM], ids=["udp", "tcp"])
def test_dns_errors_and_aliases(lab, shop, kind):
    client, web, near = shop
    before = [lab.metrics(node).value("hubble_dns_responses_total") for node in lab.nodes]
    exchange_dns(lab, client, web, f"nope{kind:d}.test", kind, rcode=3)
    chain = DNSRR(rrname="a.test", type="CNAME", rdata="b.test", ttl=9)
    chain /= DNSRR(rrname="b.test", rdata="192.0.2.7", ttl=60)
    exchange_dns(lab, client, near, f"alias{kind:d}.test", kind, an=chain)

    _, failure = flows(lab, "node1", "--fqdn", f"nope{kind:d}.test")
    assert failure["l7"]["dns"]["rcode"] == 3 and failure["Summary"].endswith("NXDOMAIN")
    dns = flows(lab, "node1", "--fqdn", f"alias{kind:d}.test")[-1]["l7"]["dns"]
    assert (dns["cnames"], dns["ips"], dns["ttl"]) == (["b.test."], ["192.0.2.7"], 9)
    assert len(flows(lab, "node2", "--fqdn", f"nope{kind:d}.test")) == 2
    after = [lab.metrics(node).value("hubble_dns_responses_total") for node in lab.nodes]
    assert after == [before[0] + 2, before[1]]

    expected = {"source": client.name, "query": f"nope{kind:d}.test.", "rcode": "NXDOMAIN"}
    assert {**expected, "count": 1} in lab.weft("node1", "top")["dnsFailures"]


def test_a_hostile_name_stays_text(lab, shop):
    client, web, _ = shop
    name = b'\x1b[2J"<script>\n\xff.evil.test'
    exchange_dns(lab, client, web, name, an=DNSRR(rrname="x.test", rdata=plan.OUTSIDE[0]))
    port = reaches(lab, client, plan.OUTSIDE[0], 8081).local_port
    exchange_dns(lab, client, web, "shop/db", an=DNSRR(rrname="x.test", rdata=plan.OUTSIDE[0]))
    later = reaches(lab, client, plan.OUTSIDE[0], 8081).local_port
    escaped = r"\027[2J\"<script>\010\255.evil.test"
    for source in (port, later):
        flow = wait_for_flow(lab, "node1", "--to-port", "8081", *from_port(source))
        assert flow["destination_names"] == [escaped]
    for command in (("flows", "--all"), ("top",), ("policy", "suggest", "--guess-selectors")):
        text = lab.run("node1", "weft", *command).stdout
        assert re.fullmatch(r"[ -~\n]+", text), command
    assert escaped in lab.run("node1", "weft", "flows", "--fqdn", "*.evil.test").stdout


def on_terminal(lab, node, *argv, until):
    """What weft writes to a terminal, interrupted once that holds the text."""
    ours, theirs = pty.openpty()
    process = lab.spawn(node, "env", "-u", "NO_COLOR", "TERM=xterm", "weft", *argv, stdout=theirs)
    os.close(theirs)
    os.set_blocking(ours, False)
    seen = bytearray()

    def holds(text):
        with contextlib.suppress(OSError):
            while chunk := os.read(ours, 1 << 16):
                seen.extend(chunk)
        return text in seen

    wait_for(lambda: holds(until.encode()), until)
    process.send_signal(signal.SIGINT)
    wait_for(lambda: holds(b"\0") or process.poll() is not None, "weft to end")
    holds(b"")
    os.close(ours)
    assert process.returncode == 0
    return seen.decode()


def test_terminals_get_colour_and_pipes_get_aligned_text(lab, shop):
    client, web, _ = shop
    transfer(lab, client, web.address(), 8082, 1_000_000)
    wait_for_flow(lab, "node1", "-t", "end", "--to-port", "8082")
    lines = lab.run("node1", "weft", "flows").stdout.splitlines()
    assert len(lines) == 20 and "\x1b" not in "".join(lines)
    assert len({re.search(" (->|<-) ", line).start() for line in lines}) == 1
    text = on_terminal(lab, "node1", "flows", "-f", "--last", "5", until="FORWARDED")
    assert "\x1b[32mFORWARDED" in text

    screen = on_terminal(lab, "node1", "top", "--port", "8082", until="DNS failures")
    assert re.search(r"shop/client +shop/web-5d4f-x +8082/TCP +[\d.]+ [kM]B/s", screen)
    assert screen.index("\x1b[?1049h") < screen.index("\x1b[?1049l")


def test_following_shows_new_flows_and_ranges_bound_them(lab, shop):
    client, web, _ = shop
    filters = ("--to-port", "8083", "-t", "start")
    old = [reaches(lab, client, web.address(), 8083).local_port for _ in range(3)]
    argv = ("weft", "flows", "-f", "--last", "1", "-o", "json", *filters)
    follower = lab.spawn("node1", *argv, stdout=subprocess.PIPE)
    port_of = lambda line: line["flow"]["l4"]["TCP"]["source_port"]  # noqa: E731
    assert port_of(json.loads(follower.stdout.readline())) == old[-1]
    new = reaches(lab, client, web.address(), 8083).local_port
    line = json.loads(follower.stdout.readline())
    assert port_of(line) == new

    def ports(*ranges):
        return [port_of(line) for line in lab.flows("node1", *filters, *ranges)]

    assert ports("--first", "2") == old[:2]
    assert ports("--last", "2") == [old[2], new]
    assert ports("--since", line["time"]) == [new]
    assert ports("--since", "1h", "--until", line["time"]) == [*old, new]
    assert ports("--until", "1h") == ports("--for", "100ms") == []


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("-n shpo", 'no namespace "shpo"; did you mean shop?'),
        ("--from-pod shop/cleint", 'no pod "shop/cleint"; did you mean shop/client?'),
        ("--pod client", 'no pod "client"; did you mean shop/client?'),
        ("--to-service shop/wbe", 'no Service "shop/wbe"; did you mean shop/web?'),
        ("--workload Deployment/wbe", 'no workload "Deployment/wbe"; did you mean web?'),
        ("--label app=wbe", 'no pod with the labels "app=wbe"'),
        ("--policy shop/none", 'no policy "shop/none"'),
        ("--node-name mode1", 'no node "mode1"; did you mean node1?'),
        ("--node-label pool=none", 'no node with the labels "pool=none"'),
    ],
)
def test_a_name_that_nothing_has_is_an_error(lab, shop, arguments, complaint):
    done = lab.run("node1", "weft", "flows", *arguments.split(), check=False)
    assert (done.returncode, done.stdout) == (2, "") and complaint in done.stderr


def test_an_empty_answer_about_real_names_is_no_error(lab, shop):
    idle = lab.add_pod("idle/one", "node2", labels={"app": "idle"})
    lab.apply(manifests.network_policy("idle/closed", podSelector={}))
    lab.apply(manifests.service("idle/one", {"app": "idle"}, [80]))
    names = ["-n", "idle", "--pod", "on", "--service", "one", "-l", "app=idle"]
    names += ["--policy", "closed", "--node-name", "node2", "--to-label", "reserved:host"]
    wait_until_known(lab, idle)
    run = lambda: lab.run("node1", "weft", "flows", *names, check=False)  # noqa: E731
    wait_for(lambda: run().returncode == 0, "the names to be known")
    done = run()
    assert (done.stdout, done.stderr) == ("", "")


def test_a_deleted_pod_can_be_asked_for(lab, shop):
    gone = lab.add_pod("shop/gone", "node1")
    reaches(lab, gone, shop[2].address(), 8080)
    wait_for_flow(lab, "node1", "--from-pod", gone.name)
    lab.delete_pod(gone)
    asked = ("weft", "flows", "--pod", gone.name)
    wait_for(lambda: lab.run("node2", *asked, check=False).returncode == 2, "node2 to forget it")
    assert gone.name in lab.run("node1", *asked).stdout
    assert lab.run("node1", *asked, "--verdict", "AUDIT").stderr == ""


@pytest.mark.parametrize(
    "arguments", ["-n shop -n shpo", "--not -n shpo --port 1", "-n shpo --for 1s"]
)
def test_a_name_that_cannot_have_emptied_the_answer_gets_a_warning(lab, shop, arguments):
    assert 'no namespace "shpo"' in lab.run("node1", "weft", "flows", *arguments.split()).stderr


def test_nodes_are_picked_by_label(lab, shop):
    lab.patch("Node", "node1", {"metadata": {"labels": {"pool": "front"}}})
    wait_for_flow(lab, "node1", "--node-label", "pool=front")
    assert flows(lab, "node2", "--node-label", "pool=front") == []
    assert flows(lab, "node2", "--not", "--node-label", "pool=front")


def test_the_agent_refuses_an_unknown_filter(lab, shop):
    status, body = lab.agent_request("node1", "GET", "/v1/flows?verdikt=DROPPED")
    assert status == 400 and "did you mean verdict?" in body["error"]


def start_capture(lab, pod, path, *options):
    argv = ("weft", "capture", pod.name, "-w", path, *options)
    process = lab.spawn(pod.node, *argv, stderr=subprocess.PIPE, text=True)
    assert "capturing" in process.stderr.readline()
    return process


def test_capture_has_every_packet_that_the_pod_sees(lab, shop, tmp_path, family):
    client, web, near = shop
    wait_until_known(lab, client)
    older = Stream(lab, client, web.address(family), 8080)
    assert older.exchange()
    process = start_capture(lab, client, tmp_path / "client.pcap")
    inside = Capture(lab, client)
    assert older.exchange()
    for host in (web, near, "outside"):
        transfer(lab, client, lab.address(host, family), 8080, 100_000)
    reaches(lab, client, lab.cluster_ip("shop/web", family), 80, "udp")

    def traffic(packets):
        ours = [p for p in packets if (IP in p or IPv6 in p) and (TCP in p or UDP in p)]
        return collections.Counter(bytes(p) for p in ours if {80, 8080} & {p.sport, p.dport})

    def complete():
        written, seen = traffic(rdpcap(str(tmp_path / "client.pcap"))), traffic(inside.packets())
        # It began first, so it may also hold a late acknowledgement or two.
        return seen <= written and written.total() - seen.total() < 5

    wait_for(complete, "the captures to agree")
    assert sum(map(len, traffic(inside.packets()))) > 600_000
    process.send_signal(signal.SIGINT)
    assert process.wait(10) == 0 and "0 lost" in process.stderr.read()


def test_capture_feeds_tcpdump_and_leaves_nothing(lab, shop):
    client, web, _ = shop
    stream = Stream(lab, client, web.address(), 8080)
    stream.start()
    text = lab.run("node1", "sh", "-c", "weft capture shop/client -c 10 | tcpdump -nr -").stdout
    assert len(text.splitlines()) == 10 and f"IP {web.address()}.8080 >" in text

    def replies_are_hidden_again():
        with Capture(lab, "node1", client.veth) as link:
            stream.advance()
            return not any(TCP in p and p.sport == 8080 for p in link.packets())

    wait_for(replies_are_hidden_again, "the short cut to be taken again")
    assert all(stream.stop())
    done = lab.run("node2", "weft", "capture", "shop/client", check=False)
    assert done.returncode == 1 and 'node2 has no pod "shop/client"' in done.stderr
