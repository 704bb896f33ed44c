"""Outside clients whose backend is elsewhere, with XDP in front of tc."""

import pytest

from service_helpers import PORT, TARGET, balance, expose, node_port, slices, wait_for_backends
from traffic import Stream, reaches, serve, transfer
from weftlab import fabric, wait_for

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


def add_virtual_function(lab, node):
    """Does what hv_netvsc does: the VF gets eth0's MAC and XDP program, and passes frames to eth0.

    The fabric then sends everything by the VF, and takes what comes from it as the NIC's.
    """
    eth0, port = lab.ip(node, "link show eth0")[0], fabric.port_name(node)
    # With any other MAC, the fabric would take the VF's frames to be for someone else.
    gateway = lab.ip("fabric", f"link show {port}")[0]["address"]
    add = f"link add vf-port address {gateway} up type veth"
    add += f" peer name enP1s1 address {eth0['address']}"
    lab.configure("fabric", [f"{add} netns {lab.pause_pid(node)}"])
    lab.defer(lambda: lab.configure("fabric", ["link del vf-port"]))
    lab.sysctl(node, {"ipv6/conf/enP1s1/disable_ipv6": 1})
    lab.configure(node, ["link set enP1s1 up"])
    lab.run("fabric", "ethtool", "-K", "vf-port", "tx", "off", "gro", "on")
    program = eth0["xdp"]["prog"]["id"]
    lab.run(node, "bpftool", "net", "attach", "xdpdrv", "id", program, "dev", "enP1s1")

    def divert(host, source, target, hook):
        action = f"u32 match u32 0 0 action mirred {hook} redirect dev {target}"
        lines = f"qdisc add dev {source} clsact\nfilter add dev {source} {hook} {action}\n"
        lab.run(host, "tc", "-batch", "-", input=lines)

    divert(node, "enP1s1", "eth0", "ingress")
    divert("fabric", "vf-port", port, "ingress")
    divert("fabric", port, "vf-port", "egress")
    lab.defer(lambda: lab.run("fabric", "tc", "qdisc", "del", "dev", port, "clsact"))


def test_xdp_carries_on_when_a_virtual_function_takes_over(lab, hosts, family):
    name = f"fast/accelerated{family}"
    expose(lab, name, [hosts["pod"]], type="NodePort")
    stream = Stream(lab, "outside", lab.address("node1", family), node_port(lab, name))
    assert stream.exchange(10)
    add_virtual_function(lab, "node1")

    def both_ways():
        before = forwarded(lab)
        return all(stream.exchange(10) for _ in range(20)) and forwarded(lab) >= before + 40

    wait_for(both_ways, "XDP to forward every request and reply on the VF", 10)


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
