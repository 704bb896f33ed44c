"""Outside clients whose backend is elsewhere, with XDP in front of tc."""

import pytest

from service_helpers import PORT, TARGET, balance, expose, node_port, slices, wait_for_backends
from traffic import Stream, reaches, serve, transfer
from weftlab import wait_for

pytestmark = pytest.mark.lab(control="files", dual_stack=True, settings={"xdp": "native"})


@pytest.fixture(scope="module")
def hosts(lab):
    made = {"off-cluster": "control", "host": "node2"}
    with lab.scope():
        made |= {name: lab.add_pod(f"fast/{name}", "node2") for name in ("pod", "spare")}
        for host in made.values():
            serve(lab, host, TARGET)
        yield made


def forwarded(lab):
    return lab.metrics("node1").value("weft_xdp_packets_total")


@pytest.mark.parametrize("backend", ["pod", "host", "off-cluster"])
def test_xdp_carries_both_directions(lab, hosts, backend, family, protocol):
    name = f"fast/{backend}-{protocol}{family}"
    expose(lab, name, [hosts[backend]], type="LoadBalancer")
    frontends = [
        (lab.address("node1", family), node_port(lab, name, protocol)),
        (balance(lab, name, "node1").address(family), PORT),
    ]
    for frontend in frontends:
        stream = Stream(lab, "outside", *frontend, protocol)

        def both_ways(stream=stream):
            before = forwarded(lab)
            sources = {stream.exchange(10, size).source for size in range(1000, 1020)}
            return sources == {lab.address("node1", family)} and forwarded(lab) >= before + 40

        wait_for(both_ways, "XDP to forward every request and reply")


def test_full_size_packets_and_fragments_get_through(lab, hosts, family):
    name, node = f"fast/large{family}", lab.address("node1", family)
    expose(lab, name, [hosts["pod"]], type="NodePort")
    transfer(lab, "outside", node, node_port(lab, name), 10 << 20)
    reaches(lab, "outside", node, node_port(lab, name, "udp"), "udp", size=4000)


def test_a_udp_flow_leaves_a_removed_backend(lab, hosts):
    expose(lab, "fast/moving", [hosts["pod"]], type="NodePort")
    stream = Stream(
        lab, "outside", lab.address("node1"), node_port(lab, "fast/moving", "udp"), "udp"
    )
    before = forwarded(lab)
    wait_for(lambda: stream.exchange(10) and forwarded(lab) > before, "XDP to take the flow")
    lab.apply(slices(lab, "fast/moving", [hosts["spare"]]))
    wait_for_backends(lab, "fast/moving", [hosts["spare"]])
    assert stream.exchange(10).backend == "fast/spare"
