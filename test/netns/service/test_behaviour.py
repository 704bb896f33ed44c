"""What a Service does with its ports, endpoints and options."""

import contextlib
import socket
import time

import pytest

from service_helpers import (
    BOTH,
    DRAINING,
    PORT,
    READY,
    STOPPED,
    TARGET,
    balance,
    client_and_servers,
    expose,
    listed,
    new_name,
    node_port,
    service,
    slices,
    wait_for_backends,
)
from traffic import REFUSED, TIMEOUT, Stream, backends, blocked, probe, reaches, serve
from weftlab import manifests, plan, wait_for

pytestmark = pytest.mark.lab(control="files", dual_stack=True)

SO_ORIGINAL_DST = 80


@pytest.fixture(scope="module")
def pods(lab):
    with client_and_servers(lab) as made:
        yield made


@pytest.fixture
def name():
    return new_name()


def names(*hosts):
    return {str(host) for host in hosts}


def test_connections_spread_over_the_endpoints_of_every_slice(lab, pods, name, protocol):
    a1, a2, b1, b2 = (pods[key] for key in ("a1", "a2", "b1", "b2"))
    lab.apply(
        [
            service(name),
            *slices(lab, name, [a1, b1], suffix="-x"),
            *slices(lab, name, [b1, a2], suffix="-y"),
            *slices(lab, name, [a1, (b2, {"ready": False})], suffix="-z"),
        ]
    )
    wait_for_backends(lab, name, [a1, a2, b1])
    for client in (pods["client"], "node1"):
        seen = backends(lab, client, lab.cluster_ip(name), PORT, protocol, count=90)
        assert set(seen) == names(a1, a2, b1)


def test_a_named_target_port_has_each_pods_own_number(lab, pods, name):
    ports = [(80, "http", "TCP"), (80, "dgram", "UDP"), (81, 9100, "TCP")]
    for number, node in ((9001, "node1"), (9002, "node2")):
        declared = [f"http={number}/TCP", f"dgram={number + 10}/UDP"]
        pod = lab.add_pod(f"shop/named{number}", node, labels={"app": "named"}, ports=declared)
        serve(lab, pod, number, number + 10, 9100)
    lab.apply(service(name, ports, {"app": "named"}))

    for number in (9001, 9002):
        for port, protocol, target in (
            (80, "tcp", number),
            (80, "udp", number + 10),
            (81, "tcp", 9100),
        ):
            call = lab, pods["client"], lab.cluster_ip(name), port, protocol
            assert reaches(*call, backend=f"shop/named{number}").destination_port == target


def test_headless_external_name_and_foreign_services_are_left_alone(lab, pods, name):
    foreign = service("shop/foreign")
    foreign["metadata"]["labels"] = {"service.kubernetes.io/service-proxy-name": "other"}
    lab.apply(
        [
            foreign,
            *slices(lab, "shop/foreign", [pods["a1"]]),
            manifests.service("shop/headless", clusterIP="None"),
            manifests.service("shop/alias", type="ExternalName", externalName="a.test"),
        ]
    )
    expose(lab, name, [pods["a1"]])
    assert not any(listed(lab, "node1", f"shop/{s}") for s in ("foreign", "headless", "alias"))
    blocked(lab, pods["client"], lab.cluster_ip("shop/foreign"), PORT)

    lab.apply(service("shop/foreign"))
    reaches(lab, pods["client"], lab.cluster_ip("shop/foreign"), PORT)


def test_a_port_that_the_service_lacks_is_refused(lab, pods, name, family, protocol):
    expose(lab, name, [pods["a1"]])
    for client in (pods["client"], "node1"):
        assert probe(lab, client, lab.cluster_ip(name, family), 81, protocol).outcome == REFUSED


def test_a_deleted_service_gives_its_node_port_back(lab, pods, name):
    expose(lab, name, [pods["b1"]], type="NodePort")
    port = node_port(lab, name)
    serve(lab, "node1", port)
    assert probe(lab, "outside", lab.address("node1"), port).backend == "shop/b1"
    lab.delete(service(name))
    reaches(lab, "outside", lab.address("node1"), port, backend="node1")


def test_open_connections_outlive_their_backends_draining(lab, pods, name, family):
    old, new = pods["a1"], pods["b1"]
    expose(lab, name, [old], type="NodePort")
    streams = [
        Stream(lab, pods["client"], lab.cluster_ip(name, family), PORT),
        Stream(lab, "node2", lab.cluster_ip(name, family), PORT),
        Stream(lab, "outside", lab.address("node1", family), node_port(lab, name)),
        Stream(lab, "outside", lab.address("node2", family), node_port(lab, name)),
    ]
    steps = [[old], [(old, DRAINING), new], [(old, STOPPED), new], [new], []]
    for endpoints, serving in zip(steps, [[old], [new], [new], [new], []], strict=True):
        lab.apply(slices(lab, name, endpoints))
        wait_for_backends(lab, name, serving)
        assert [stream.exchange(10).backend for stream in streams] == [str(old)] * len(streams)


def test_udp_flows_follow_their_service(lab, pods, name, family):
    """From the first datagram after the change, on sockets that stay connected to the frontend."""
    expose(lab, name, [pods["a1"]], type="NodePort")
    port = node_port(lab, name, "udp")
    streams = [
        Stream(lab, pods["client"], lab.cluster_ip(name, family), PORT, "udp"),
        Stream(lab, "outside", lab.address("node1", family), port, "udp"),
    ]
    for backend in ("a1", "b1", "b2", None, "a2"):
        hosts = [pods[backend]] if backend else []
        lab.apply(slices(lab, name, hosts))
        wait_for_backends(lab, name, hosts)
        replies = [stream.exchange(10) for stream in streams]
        assert {r.backend or r.outcome for r in replies} == (names(*hosts) or {REFUSED})


def test_a_udp_flow_keeps_its_backend_while_others_come_and_go(lab, pods, name):
    expose(lab, name, [pods["a1"]])
    streams = [Stream(lab, pods["client"], lab.cluster_ip(name), PORT, "udp") for _ in range(10)]
    streams.append(Stream(lab, "node1", lab.cluster_ip(name), PORT, "udp"))
    assert all(stream.exchange(10) for stream in streams)
    everyone = [pods[key] for key in ("a1", "a2", "b1", "b2")]
    lab.apply(slices(lab, name, everyone))
    wait_for_backends(lab, name, everyone)
    assert {stream.exchange(10).backend for stream in streams} == {"shop/a1"}


def test_udp_sent_before_the_service_existed_reaches_it_afterwards(lab, pods, name):
    streams = [Stream(lab, host, "10.96.200.1", PORT, "udp") for host in (pods["client"], "node1")]
    assert [stream.exchange(0.2).outcome for stream in streams] == [TIMEOUT] * 2
    expose(lab, name, [pods["b1"]], clusterIP="10.96.200.1")
    assert [stream.exchange(10).backend for stream in streams] == ["shop/b1"] * 2


def test_a_reused_tcp_port_goes_to_the_new_backend(lab, pods, name):
    """The first attempt is never answered, so its connection entry is still there."""
    lab.fabric.assign("outside", "10.225.0.99")
    lab.defer(lambda: lab.fabric.unassign("outside", "10.225.0.99"))
    silent = manifests.endpoint_slice(f"{name}-v4", name, ["10.225.0.99"], BOTH)
    lab.apply([service(name), silent])
    wait_for(lambda: "10.225.0.99" in str(listed(lab, "node1", name)), "the silent backend")
    call = lab, pods["client"], lab.cluster_ip(name), PORT
    blocked(*call, source_port=45000)

    for backend in (pods["b1"], pods["a1"]):
        lab.apply(slices(lab, name, [backend]))
        wait_for_backends(lab, name, [backend])
        with Stream(*call, source_port=45000) as stream:
            assert stream.exchange(10).backend == str(backend)
            stream.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, b"\1\0\0\0\0\0\0\0")


def test_affinity_holds_a_client_across_frontends_until_its_backend_leaves(lab, pods, name):
    everyone = [pods[key] for key in ("a1", "a2", "b1", "b2")]
    expose(lab, name, everyone, type="NodePort", sessionAffinity="ClientIP")
    by_node_port = lab.address("node1"), node_port(lab, name)
    assert len(backends(lab, "outside", *by_node_port)) == 1
    assert len(backends(lab, "node1", lab.cluster_ip(name), PORT)) == 1
    (chosen,) = backends(lab, pods["client"], lab.cluster_ip(name), PORT)
    assert set(backends(lab, pods["client"], *by_node_port)) == {chosen}

    rest = [pod for pod in everyone if pod.name != chosen]
    lab.apply(slices(lab, name, rest))
    wait_for_backends(lab, name, rest)
    (second,) = backends(lab, pods["client"], lab.cluster_ip(name), PORT)
    assert second in names(*rest)

    lab.apply(slices(lab, name, everyone))
    lab.restart_agent("node1")
    wait_for_backends(lab, name, everyone)
    assert set(backends(lab, pods["client"], lab.cluster_ip(name), PORT)) == {second}


def test_affinity_ends_after_its_timeout(lab, pods, name):
    """Each port is an affinity of its own, which begins with the only backend that there is."""
    ports = [(port, TARGET) for port in range(100, 124)]
    everyone = [pods[key] for key in ("a1", "a2", "b1", "b2")]

    def chosen(service_name):
        address = lab.cluster_ip(service_name)
        return {probe(lab, pods["client"], address, port, timeout=10).backend for port, _ in ports}

    for suffix, seconds in (("-long", 1000), ("-short", 1)):
        config = {"sessionAffinityConfig": {"clientIP": {"timeoutSeconds": seconds}}}
        expose(lab, name + suffix, [pods["a1"]], ports, sessionAffinity="ClientIP", **config)
        assert chosen(name + suffix) == {"shop/a1"}
        lab.apply(slices(lab, name + suffix, everyone, ports))
        wait_for_backends(lab, name + suffix, everyone)

    time.sleep(2.5)
    assert chosen(f"{name}-long") == {"shop/a1"}
    assert len(chosen(f"{name}-short")) > 1


def test_hints_follow_the_nodes_zone(lab, pods, name):
    def move_to(zone):
        lab.patch("Node", "node1", {"metadata": {"labels": {"topology.kubernetes.io/zone": zone}}})

    hinted = [
        (pods[key], READY, {"hints": {"forZones": [{"name": zone}]}})
        for key, zone in (("a1", "east"), ("b1", "west"))
    ]
    lab.apply([service(name), *slices(lab, name, hinted)])
    lab.defer(lambda: move_to(None))
    call = lab, pods["client"], lab.cluster_ip(name), PORT
    reaches(*call)
    for zone, serving in (("west", ["b1"]), ("east", ["a1"]), ("north", ["a1", "b1"])):
        move_to(zone)
        wanted = names(*(pods[key] for key in serving))
        wait_for(lambda wanted=wanted: set(backends(*call)) == wanted, f"the backends for {zone}")


def test_source_ranges_guard_only_the_load_balancers_address(lab, pods, name, family):
    lab.add_host("stranger", ["10.225.0.50", "fd00:225::50"])
    allowed = [f"{plan.OUTSIDE[0]}/32", f"{plan.OUTSIDE[1]}/128"]
    expose(lab, name, [pods["b1"]], type="LoadBalancer", loadBalancerSourceRanges=allowed)
    address = balance(lab, name, "node1").address(family)

    assert probe(lab, "outside", address, PORT, timeout=10)
    for client in ("stranger", pods["client"], "node1"):
        assert not probe(lab, client, address, PORT, timeout=0.4)
        assert probe(lab, client, lab.address("node1", family), node_port(lab, name), timeout=10)
    assert lab.flows("node1", "--verdict", "DROPPED")

    ranges = [*plan.POD_RANGES, *plan.NODE_SUBNET]
    lab.patch("Service", name, {"spec": {"loadBalancerSourceRanges": ranges}})
    reaches(lab, pods["client"], address, PORT)
    reaches(lab, "node1", address, PORT)
    assert probe(lab, "outside", address, PORT, timeout=0.4).outcome == TIMEOUT


def test_a_proxying_load_balancer_is_not_bypassed(lab, pods, name):
    serve(lab, "outside", PORT)
    expose(lab, name, [pods["a1"]], type="LoadBalancer")
    for mode, backend in (("VIP", pods["a1"]), ("Proxy", "outside")):
        ingress = [{"ip": plan.OUTSIDE[0], "ipMode": mode}]
        lab.patch("Service", name, {"status": {"loadBalancer": {"ingress": ingress}}})
        for client in (pods["client"], "node1"):
            reaches(lab, client, plan.OUTSIDE[0], PORT, backend=backend)


def test_every_node_picks_the_same_backend_and_few_flows_move(lab, pods, name, family):
    everyone = [pods[key] for key in ("a1", "a2", "b1", "b2")]
    expose(lab, name, everyone, type="LoadBalancer")
    address = plan.frontend_addresses(3)[family == 6]
    lab.patch("Service", name, {"status": {"loadBalancer": {"ingress": [{"ip": address}]}}})

    def choices(node):
        lab.fabric.assign(node, address)
        try:
            reaches(lab, "outside", address, PORT)
            return [call(port) for port in range(20000, 20080)]
        finally:
            lab.fabric.unassign(node, address)

    def call(port):
        with Stream(lab, "outside", address, PORT, source_port=port) as stream:
            stream.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, b"\1\0\0\0\0\0\0\0")
            return stream.exchange(10).backend

    before = choices("node1")
    assert set(before) == names(*everyone)
    assert choices("node2") == before

    lab.apply(slices(lab, name, everyone[1:]))
    wait_for_backends(lab, name, everyone[1:])
    moved = {old for old, new in zip(before, choices("node1"), strict=True) if old != new}
    assert moved == {"shop/a1"}


def test_a_large_service_uses_all_its_backends_and_moves_few_flows(lab, name):
    """One host answers for a hundred addresses."""
    block, addresses = "10.225.7.0/24", [f"10.225.7.{host}" for host in range(1, 101)]
    lab.fabric.assign("control", block)
    lab.defer(lambda: lab.fabric.unassign("control", block))
    lab.configure("control", [f"route replace local {block} dev lo"])
    serve(lab, "control", TARGET)
    lab.apply(manifests.service(name, None, BOTH, type="NodePort"))

    def choices(node, members):
        lab.apply(manifests.endpoint_slice(f"{name}-all", name, members, BOTH))
        wait_for(
            lambda: len(listed(lab, node, name)["frontends"][0]["backends"]) == len(members),
            "the backends",
        )
        call = lab, "outside", lab.address(node), node_port(lab, name, "udp"), "udp"
        return [probe(*call, 10, source_port=port).destination for port in range(10000, 11500)]

    wait_for(lambda: all(listed(lab, node, name) for node in lab.nodes), "the Service")
    before = choices("node1", addresses)
    assert set(before) == set(addresses)
    assert max(map(before.count, addresses)) < 2.5 * 15

    after = choices("node2", addresses[1:])
    moved = [old for old, new in zip(before, after, strict=True) if old not in (new, addresses[0])]
    assert len(moved) < 30


def test_a_pod_can_opt_out_of_translation(lab, pods, name):
    serve(lab, "outside", PORT)
    expose(lab, name, [pods["a1"]], externalIPs=[plan.OUTSIDE[0]])
    annotations = {"weft.io/service-translation": "false"}
    mesh = lab.add_pod("shop/mesh", "node1", annotations=annotations)
    assert probe(lab, mesh, plan.OUTSIDE[0], PORT, timeout=10).backend == "outside"
    assert probe(lab, pods["client"], plan.OUTSIDE[0], PORT, timeout=10).backend == "shop/a1"


def test_a_sidecar_sees_the_cluster_ip(lab, pods, name):
    expose(lab, name, [pods["b1"]])
    pod = lab.add_pod("shop/sidecar", "node1")
    rules = "type nat hook output priority -100\ntcp dport 80 redirect to :15001"
    lab.run(pod, "nft", "-f", "-", input=f"table ip mesh {{\nchain out {{\n{rules}\n}}\n}}\n")

    with contextlib.ExitStack() as stack:
        sidecar, client = (stack.enter_context(lab.socket(pod)) for _ in range(2))
        sidecar.bind(("127.0.0.1", 15001))
        sidecar.listen()
        client.settimeout(10)
        client.connect((lab.cluster_ip(name), PORT))
        accepted = stack.enter_context(sidecar.accept()[0])
        original = accepted.getsockopt(socket.IPPROTO_IP, SO_ORIGINAL_DST, 16)
    assert socket.inet_ntoa(original[4:8]) == lab.cluster_ip(name)


def test_a_pod_reaches_itself_under_ingress_policy_but_not_past_a_deny(lab, pods, name, protocol):
    pod = lab.add_pod(name, "node1", labels={"app": "solo"})
    serve(lab, pod, TARGET)
    expose(lab, name, [pod])
    call = lab.cluster_ip(name), PORT, protocol
    selector = {"matchLabels": {"app": "solo"}}
    assert probe(lab, pod, *call, timeout=10)

    lab.apply(manifests.network_policy("shop/solo", podSelector=selector, policyTypes=["Ingress"]))
    blocked(lab, pods["client"], *call)
    assert probe(lab, pod, *call, timeout=10)

    rule = {"name": "all", "action": "Deny", "from": [{"namespaces": {}}]}
    subject = {"pods": {"namespaceSelector": {}, "podSelector": selector}}
    lab.apply(
        {
            "apiVersion": "policy.networking.k8s.io/v1alpha2",
            "kind": "ClusterNetworkPolicy",
            "metadata": {"name": "solo"},
            "spec": {"tier": "Admin", "priority": 1, "subject": subject, "ingress": [rule]},
        }
    )
    blocked(lab, pod, *call)


def test_a_host_port_lives_as_long_as_its_pod(lab, pods):
    ports = [
        {"containerPort": TARGET, "hostPort": 7000},
        {"containerPort": TARGET + 1, "hostPort": 7001, "hostIP": "127.0.0.1"},
    ]
    pod = lab.add_pod("shop/ported", "node1", ports=ports)
    serve(lab, pod, TARGET, TARGET + 1)
    node1, node2 = lab.address("node1"), lab.address("node2")

    for _ in ("before a restart", "after it"):
        assert probe(lab, "outside", node1, 7000, timeout=10).backend == "shop/ported"
        assert probe(lab, "node1", "127.0.0.1", 7000, timeout=10).backend == "shop/ported"
        assert probe(lab, "node1", "127.0.0.1", 7001, timeout=10).backend == "shop/ported"
        assert probe(lab, "outside", node1, 7001, timeout=10).outcome == REFUSED
        assert probe(lab, pods["client"], node2, 7000, timeout=10).outcome == REFUSED
        lab.restart_agent("node1")

    lab.delete_pod(pod)
    assert probe(lab, "outside", node1, 7000, timeout=10).outcome == REFUSED


def test_the_command_lists_frontends_and_backends(lab, pods, name):
    everyone = [pods[key] for key in ("a1", "a2", "b1", "b2")]
    options = {"type": "NodePort", "externalTrafficPolicy": "Local", "sessionAffinity": "ClientIP"}
    expose(lab, name, everyone, **options)
    addresses = [f"{pod.address()}:{TARGET}" for pod in everyone]

    rows = [line.split() for line in lab.run("node1", "weft", "services", name).stdout.splitlines()]
    assert rows[0] == ["NAME", "TYPE", "FRONTEND", "OPTIONS", "BACKENDS"]
    frontend = f"0.0.0.0:{node_port(lab, name)}/TCP"
    assert [name, "NodePort", frontend, "local=2,affinity=10800s", ",".join(addresses)] in rows
    assert "and 1 more" in lab.run("node1", "weft", "services").stdout

    (entry,) = lab.weft("node1", "services", name)["services"]
    (found,) = (f for f in entry["frontends"] if (f["address"], f["protocol"]) == ("::", "UDP"))
    assert found["externalBackends"] == [f"[{pod.address(6)}]:{TARGET}" for pod in everyone[:2]]

    missing = lab.run("node1", "weft", "services", "shop/a&b", check=False)
    assert (missing.returncode, "no Service" in missing.stderr) == (1, True)
    assert lab.run("node1", "weft", "services", "web", check=False).returncode == 2


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("services.nodePortRange", "32767-30000"),
        ("services.nodePortRange", "30000"),
        ("services.healthAddress", "10256"),
        ("services.healthAddress", "[::1:10256"),
        ("services.cgroupDir", "/run"),
    ],
)
def test_a_bad_setting_is_named_and_traffic_goes_on(lab, pods, name, key, value):
    expose(lab, name, [pods["b1"]])
    lab.stop_agent("node1")
    done = lab.run("node1", *lab.agents.command("node1", {key: value}), check=False)
    assert (done.returncode, key in done.stderr) == (1, True)
    for client in (pods["client"], "node1"):
        assert probe(lab, client, lab.cluster_ip(name), PORT, timeout=10).backend == "shop/b1"
