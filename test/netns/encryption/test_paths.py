"""With encryption on, every path works and none shows on the fabric, in both address modes."""

import pytest

from encrypted import ON, POD_MTU, Tap, deploy, devices, paths, state, wait_until_complete
from overlay import PORT, TUNNEL_PORT, datagram, dropped, mtu, repaired, send, tunnelled
from traffic import OK, REFUSED, blocked, ping, probe, probe_all, reaches, send_raw, serve, transfer
from weftlab import manifests, wait_for


@pytest.fixture(scope="module", params=["overlay", "vnet"])
def lab(request, module_lab):
    settings = {**ON, "xdp": "native", "policy.reject": "true"}
    made = module_lab(control="files", ipam=request.param, dual_stack=True, settings=settings)
    wait_until_complete(made)
    return made


@pytest.fixture(scope="module")
def pods(lab):
    with lab.scope():
        yield deploy(lab)


def test_every_path_is_encrypted_and_no_full_packet_is_fragmented(lab, pods):
    tap = Tap(lab, "node1", "node2")
    assert mtu(lab, pods.a) == POD_MTU
    for host, address, port, protocol in paths(lab, pods):
        reaches(lab, host, address, port, protocol)
        if protocol == "tcp":
            transfer(lab, host, address, port, 100_000)
        tap.seen()
    assert tap.seen() == {"wireguard"}


def test_so_are_fragments_pings_and_errors(lab, pods, family):
    tap = Tap(lab, "node1", "node2")
    far = pods.far.address(family)
    for host in (pods.a, "node1"):
        reaches(lab, host, far, PORT, "udp", size=4000)
        wait_for(lambda host=host: ping(lab, host, far, 3000, timeout=0.5), "a large ping")
    for address in (far, lab.address("node2", family)):
        blocked(lab, pods.a, address, PORT + 1, "udp", REFUSED)

    lab.apply(manifests.network_policy("net/closed"))
    blocked(lab, pods.a, far, PORT, "tcp", REFUSED)
    assert tap.cleartext() == set()


def test_the_hosts_own_traffic_and_the_outside_are_left_alone(lab, pods, family):
    tap = Tap(lab, "node1")
    reaches(lab, pods.a, lab.address("outside", family), PORT)
    reaches(lab, "node1", lab.address("node2", family), PORT)
    assert tap.cleartext()


def test_cleartext_that_claims_to_come_from_a_pod_is_refused(lab, pods, family):
    """The fabric itself sends these, so its check of source addresses does not stop them."""
    far = pods.far.address(family)
    reaches(lab, pods.a, far, PORT, "udp")
    server = pods.servers[str(pods.far)]
    server.seen.clear()
    inner = datagram(pods.a.address(family), far)
    outer = datagram(lab.address("node1"), lab.address("node2"), TUNNEL_PORT, tunnelled(inner))
    forged = [outer, datagram(pods.a.address(family), lab.address("node2", family))]
    if lab.options.ipam == "vnet":
        forged += [inner, datagram(lab.address("node1", family), far)]
    for packet in forged:
        with dropped(lab, "node2", "UNENCRYPTED_TRAFFIC"):
            send_raw(lab, "fabric", packet)
    assert server.seen == []


def test_a_deleted_device_exposes_nothing_and_comes_back_with_its_key(lab, pods):
    tap = Tap(lab, "node1")
    key = state(lab, "node1")["publicKey"]
    with repaired(lab, "node1", "link"):
        lab.configure("node1", ["link delete weft-wg0"])
        for host in (pods.a, "node1"):
            send(lab, host, pods.far.address(4), PORT, b"secret\n")
    reaches(lab, pods.a, pods.far.address(4), PORT)
    assert (devices(lab, "node1"), state(lab, "node1")["publicKey"]) == (["weft-wg0"], key)
    assert tap.cleartext() == set()


def test_status_flows_metrics_and_doctor_say_so(lab, pods):
    assert "every path between nodes is encrypted" in lab.run("node1", "weft", "status").stdout
    metrics = lab.metrics("node1")
    assert metrics.value("weft_encryption_complete") == 1
    assert metrics.value("weft_encryption_peers", state="encrypted") == 1

    def encrypted(node, port):
        records = [entry["flow"] for entry in lab.flows(node, "--from-port", port)]
        return {record["IP"].get("encrypted", False) for record in records}

    for target, node, wanted in [
        (pods.far, "node1", True),
        (pods.far, "node2", True),
        (pods.near, "node1", False),
    ]:
        port = reaches(lab, pods.a, target.address(4), PORT).local_port
        assert wait_for(lambda n=node, p=port: encrypted(n, p), "the flow's record") == {wanted}

    if lab.options.ipam == "overlay":
        tap = Tap(lab, "node1")
        report = lab.run("node1", "weft", "doctor", check=False).stdout
        assert "1 of 1 answer 1440-byte packets" in report
        assert tap.seen() == {"wireguard"}


@pytest.mark.slow
def test_what_only_the_kernel_can_encapsulate_is_encrypted_too(lab, pods):
    """A pod's own tunnel, to which no program can add another."""
    tap = Tap(lab, "node1")
    for pod, peer, last in ((pods.a, pods.far, 1), (pods.far, pods.a, 2)):
        add = f"link add own up type vxlan id 1 remote {peer.address(4)} dstport 4789 dev eth0"
        lab.configure(pod, [add, f"address add 192.0.2.{last}/24 dev own"])
        lab.defer(lambda pod=pod: lab.configure(pod, ["link delete own"]))
    reaches(lab, pods.a, "192.0.2.2", PORT)
    transfer(lab, pods.a, "192.0.2.2", PORT, 1_000_000)
    assert tap.seen() == {"wireguard"}


@pytest.mark.slow
@pytest.mark.parametrize("device", ["weft-wg0", "weft0"])
def test_nothing_is_exposed_if_a_device_goes_while_the_agent_is_down(lab, pods, device):
    tap = Tap(lab, "node1")
    lab.kill_agent("node1")
    lab.configure("node1", [f"link delete {device}"])
    probe_all(lab, list(paths(lab, pods)), timeout=0.5)
    lab.start_agent("node1")
    for path in paths(lab, pods):
        reaches(lab, *path)
    assert tap.cleartext() == set()


@pytest.mark.slow
@pytest.mark.parametrize("lab", ["vnet"], indirect=True)
def test_an_unknown_address_among_the_pods_gets_nothing_until_it_is_excepted(lab, pods):
    address = "10.224.200.9"
    lab.add_host("database", [address])
    serve(lab, "database", PORT, address=address)
    reaches(lab, "node1", address, PORT)
    with dropped(lab, "node1", "NO_ENCRYPTION_KEY"):
        blocked(lab, pods.a, address, PORT)
    lab.restart_agent("node1", {"wireguard.except": "10.224.200.0/24"})
    reaches(lab, pods.a, address, PORT)
    assert probe(lab, "database", pods.a.address(4), PORT).outcome == OK
