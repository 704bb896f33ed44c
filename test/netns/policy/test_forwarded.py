"""An outside client that another node forwards is the world to Cilium's kinds alone."""

import pytest

from encrypted import ON, wait_until_complete
from policy_tools import alone, cilium_policy
from service_helpers import TARGET, expose, node_port
from traffic import Stream, blocked, reaches, serve
from weftlab import manifests, wait_for

FRAGMENTED = 4000


@pytest.mark.parametrize("encryption", [{}, pytest.param(ON, marks=pytest.mark.slow)])
def test_a_forwarded_client_is_the_world(make_lab, encryption):
    lab = make_lab(control="files", dual_stack=True, settings={"xdp": "native", **encryption})
    if encryption:
        wait_until_complete(lab)
    web = lab.add_pod("edge/web", "node2")
    serve(lab, web, TARGET)
    expose(lab, "edge/web", [web], type="NodePort")
    doors = [
        ("outside", lab.address("node1", family), node_port(lab, "edge/web", protocol), protocol)
        for family in lab.families
        for protocol in ("tcp", "udp")
    ]
    node = "node1", web.address(), TARGET

    def allow(*entities):
        lab.apply(cilium_policy("edge/in", ingress=[{"fromEntities": list(entities)}]))

    allow("world")
    blocked(lab, *node)
    for door in doors:
        assert reaches(lab, *door).source == door[1]
        reaches(lab, *door, size=FRAGMENTED)

    stream = Stream(lab, *doors[0])
    assert all(stream.exchange(5) for _ in range(5))
    allow("world-ipv4")
    blocked(lab, *doors[-1])
    assert stream.exchange(5)

    allow("cluster")
    reaches(lab, *node)
    wait_for(lambda: not stream.exchange(0.4), "the open connection to stop")
    for door in doors:
        blocked(lab, *door)

    block = {"ipBlock": {"cidr": alone(lab.address("node1"))}}
    spec = {"podSelector": {}, "ingress": [{"from": [block]}]}
    lab.apply(manifests.new("NetworkPolicy", "edge/node", spec=spec))
    reaches(lab, *doors[0])
    blocked(lab, *doors[-1])
