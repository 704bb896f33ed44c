"""Bandwidth limits. The bounds here are wide: `make bench BENCH=bandwidth` has exact figures."""

import json
import socket
import statistics
import time

import pytest

from bench.bandwidth import Connection
from claims import wait_for_event
from flow_tools import wait_for_flow
from overlay import PORT, dropped, problems
from service_helpers import node_port, service
from traffic import blocked, reaches, serve, transfer
from weftlab import manifests, wait_for

pytestmark = pytest.mark.lab(control="files", dual_stack=True, settings={"xdp": "native"})

INGRESS, EGRESS = "kubernetes.io/ingress-bandwidth", "kubernetes.io/egress-bandwidth"
MBIT = 4
BOTH = {INGRESS: f"{MBIT}M", EGRESS: f"{MBIT}M"}
STREAM = 5201
SIZE = 60000
QUEUE_MAC = "ee:77:65:66:74:03"


@pytest.fixture(scope="module")
def pod(lab):
    with lab.scope():
        lab.add_pod("net/near", "node1")
        lab.add_pod("net/far", "node2")
        made = lab.add_pod("net/limited", "node1", {"app": "limited"}, annotations=BOTH)
        ports = [(80, STREAM, "TCP")]
        lab.apply(service("net/limited", ports, {"app": "limited"}, type="NodePort"))
        yield made


def limits(lab, pod):
    listed = lab.agent_request(pod.node, "GET", "/v1/status")[1]["modules"]["bandwidth"]["pods"]
    return next(({**item, "pod": None} for item in listed if item["pod"] == pod.name), {})


def annotate(lab, pod, key, value, bits):
    lab.patch("Pod", pod.name, {"metadata": {"annotations": {key: value}}})
    direction = "ingress" if key == INGRESS else "egress"
    wait_for(lambda: limits(lab, pod).get(direction) == bits, f"a limit of {bits}")


def queues(lab, node="node1"):
    """Not by name: a pod's own veth is named by a hash, which may begin like a queue's name."""
    return [link["ifname"] for link in lab.ip(node, "link show") if link["address"] == QUEUE_MAC]


def buckets(lab):
    qdiscs = json.loads(lab.run("node1", "tc", "-s", "-j", "qdisc").stdout)
    return [qdisc for qdisc in qdiscs if qdisc["kind"] == "tbf"]


def mbit_of(connection, upload, size=SIZE):
    """From the first byte to the last, so the bucket's burst counts too."""
    began = time.monotonic()
    with connection.streaming(upload):
        wait_for(lambda: connection.received >= size, "the stream to flow", 30)
        return connection.received * 8e-6 / (time.monotonic() - began)


def assert_limited(lab, client, pod, frontend=None):
    for upload in (True, False):
        assert mbit_of(Connection(lab, client, pod, STREAM, frontend), upload) < 1.3 * MBIT


@pytest.mark.parametrize("client", ["net/near", "net/far", "node1", "node2"])
def test_every_path_is_limited(lab, pod, client, family):
    assert_limited(lab, client, pod, (pod.address(family), STREAM))
    assert_limited(lab, client, pod, (lab.cluster_ip("net/limited", family), 80))


@pytest.mark.parametrize("node", ["node1", "node2"])
def test_an_outside_client_is_limited_with_and_without_xdp(lab, pod, node, family):
    frontend = lab.address(node, family), node_port(lab, "net/limited", "tcp")
    assert_limited(lab, "outside", pod, frontend)


@pytest.mark.parametrize("upload", [True, False], ids=["egress", "ingress"])
def test_a_request_does_not_wait_behind_a_stream(lab, pod, upload):
    """At this rate the stream's queue is about 100 ms long. One flow in 512 shares its hash."""
    beside = [Connection(lab, pod, "net/far", STREAM + 1) for _ in range(3)]
    with Connection(lab, pod, "net/far", STREAM).streaming(upload) as stream:
        wait_for(lambda: stream.received > SIZE, "the stream to flow", 30)
        waits = [min(each.requests_ms(0.1)) for each in beside]
    assert statistics.median(waits) < 20


def test_datagrams_past_the_limit_are_dropped_by_name_and_none_is_reordered(lab, pod):
    """They fill the VNet's MTU, which is more than the pod's veth carries."""
    wait_for(lambda: not any(each["qlen"] for each in buckets(lab)), "earlier streams to drain")
    with (
        lab.socket(pod, 4, socket.SOCK_DGRAM) as inside,
        lab.socket("outside", 4, socket.SOCK_DGRAM) as outside,
    ):
        outside.bind(("", PORT))
        outside.settimeout(10)
        inside.sendto(b"open", (lab.address("outside"), PORT))
        peer = outside.recvfrom(100)[1]
        with dropped(lab, "node1", "BANDWIDTH_EXCEEDED"):
            for number in range(2000):
                outside.sendto(number.to_bytes(1472, "big"), peer)
        inside.settimeout(10)
        numbers = [int.from_bytes(inside.recv(2000), "big") for _ in range(30)]
    assert numbers == sorted(numbers)
    flow = wait_for_flow(lab, "node1", "--drop-reason-desc", "BANDWIDTH_EXCEEDED")
    assert "limited" in (flow["source"].get("pod_name"), flow["destination"].get("pod_name"))


def test_policy_holds_for_a_limited_pod_and_data_arrives_whole(lab, pod, family):
    far = lab.pod("net/far")
    serve(lab, far, PORT)
    serve(lab, pod, PORT)
    transfer(lab, pod, far.address(family), PORT, SIZE)
    selector = {"matchLabels": {"app": "limited"}}
    types = ["Ingress", "Egress"]
    lab.apply(manifests.network_policy("net/none", podSelector=selector, policyTypes=types))
    blocked(lab, pod, far.address(family), PORT, "udp", timeout=0.2)
    blocked(lab, far, pod.address(family), PORT, "udp", timeout=0.2)


def test_a_running_pod_follows_its_annotations(lab, pod):
    before = queues(lab)
    changing = lab.add_pod("net/changing", "node1")
    connections = [Connection(lab, "net/near", changing, STREAM) for _ in range(4)]
    annotate(lab, changing, INGRESS, "4M", 4e6)
    assert mbit_of(connections[0], upload=True) < 1.3 * MBIT
    assert mbit_of(connections[1], upload=False, size=5_000_000) > 3 * MBIT
    annotate(lab, changing, INGRESS, "1P", 1e15)
    assert mbit_of(connections[2], upload=True, size=5_000_000) > 3 * MBIT
    annotate(lab, changing, INGRESS, None, None)
    assert mbit_of(connections[3], upload=True, size=5_000_000) > 3 * MBIT
    wait_for(lambda: queues(lab) == before, "the queue to go")
    annotate(lab, changing, EGRESS, "1k", 1e3)
    assert len(queues(lab)) == len(before) + 2
    lab.delete_pod(changing)
    wait_for(lambda: queues(lab) == before, "the queue to go")


def test_a_bad_value_leaves_the_limit_that_is_in_force(lab, pod):
    lab.defer(lambda: annotate(lab, pod, INGRESS, BOTH[INGRESS], MBIT * 1e6))
    lab.patch("Pod", pod.name, {"metadata": {"annotations": {INGRESS: "4Mbps"}}})
    wait_for(lambda: '"4Mbps"' in lab.agent_log("node1"), "a warning")
    assert_limited(lab, "net/near", pod)


@pytest.mark.parametrize("damage", ["ip link del {queue}", "tc qdisc del dev {queue} root"])
def test_a_damaged_queue_is_put_back(lab, pod, damage):
    queue = queues(lab)[0]
    lab.run("node1", *damage.format(queue=queue).split())
    wait_for(lambda: len(buckets(lab)) == 2, "both token buckets")
    assert_limited(lab, "net/near", pod)
    assert not problems(lab, "node1")


@pytest.mark.slow
def test_limits_outlive_the_agent_and_a_handover_and_can_be_turned_off(lab, pod):
    serve(lab, pod, PORT)
    lab.kill_agent("node1")
    assert_limited(lab, "net/far", pod)
    lab.start_agent("node1", {"tables.shapers": 64})
    wait_for(lambda: limits(lab, pod), "the limits")
    assert_limited(lab, "net/far", pod)
    lab.restart_agent("node1", {"bandwidth.enabled": False})
    wait_for(lambda: not queues(lab), "the queue to go")
    reaches(lab, "net/far", pod.address(), PORT)
    assert mbit_of(Connection(lab, "net/far", pod, STREAM), True, 5_000_000) > 3 * MBIT


@pytest.mark.slow
def test_a_chained_bandwidth_plugin_is_given_no_limits_and_weft_enforces_them(lab, pod):
    lab.run("node1", "cp", "/usr/lib/cni/bandwidth", "/opt/cni/bin")
    (path,) = lab.path("node1", "/etc/cni/net.d").glob("*.conflist")
    original = path.read_text()
    lab.defer(lambda: path.write_text(original))
    conflist = json.loads(original)
    conflist["plugins"].append({"type": "bandwidth", "capabilities": {"bandwidth": True}})
    path.write_text(json.dumps(conflist))
    wait_for(lambda: lab.runtime.plugins("node1")[1]["capabilities"] == {}, "the edit", 60)
    chained = lab.add_pod("net/chained", "node1", annotations=BOTH)
    assert_limited(lab, "net/far", chained)

    # This is what the runtime would otherwise have done.
    rates = {"egressRate": MBIT * 10**6, "egressBurst": 10**6}
    config = lab.runtime.plugins("node1")[1] | {"runtimeConfig": {"bandwidth": rates}}
    config["prevResult"] = chained.result
    done = lab.runtime.call("node1", "ADD", chained.container_id, chained.netns, config=config)
    assert "create ingress qdisc: file exists" in done.stdout


@pytest.mark.slow
def test_vnet_addresses_events_a_full_table_and_uninstall(make_lab):
    lab = make_lab(control="api", ipam="vnet", settings={"tables.shapers": 2})
    pod = lab.add_pod("net/limited", "node1", annotations=BOTH)
    assert_limited(lab, lab.add_pod("net/far", "node2"), pod)
    assert_limited(lab, "outside", pod)
    lab.add_pod("net/typo", "node1", annotations={EGRESS: "10m"})
    assert '"10m"' in wait_for_event(lab, "InvalidBandwidth", "typo")
    lab.add_pod("net/more", "node1", annotations=BOTH)
    assert "table is full" in wait_for_event(lab, "BandwidthNotEnforced", "more")
    assert "net/more" in problems(lab, "node1")
    assert "net/more" in lab.run("node1", "weft", "doctor", check=False).stdout
    metrics = lab.metrics("node1")
    assert metrics.value("weft_bandwidth_limits") == 2
    assert metrics.value("weft_bandwidth_failed_pods") == 1
    lab.stop_agent("node1")
    lab.run("node1", "weft", "uninstall", "--disconnect-pods")
    assert not queues(lab)
    lab.agents.install_plugin("node1")
