"""Many nodes claiming blocks at once, and nodes coming and going, against the real API server."""

import pytest

from claims import block_of, claim, delete, leases
from sandboxes import Sandbox, at_once, blocks
from traffic import Stream, reaches, serve
from weftlab import wait_for


def test_twenty_nodes_that_start_at_once_never_share_a_block(make_lab):
    # Twenty nodes and 32 blocks of each family, so that many want the same block first.
    settings = {"podCIDRs": "10.244.0.0/19,fd00:244::/115"}
    lab = make_lab(control="api", nodes=20, dual_stack=True, settings=settings, install=False)
    lab.start_agent("node1")

    # A Lease that disagrees with their settings holds every agent back until it is deleted.
    model = leases(lab)[0]
    gate = claim(lab, model, "weft-v4-999", "nobody", **{"weft.io/version": "999"})
    gates = [gate, claim(lab, gate, "weft-v6-999", "nobody")]
    for lease in leases(lab, "node1"):
        delete(lab, lease)
    for node in set(lab.nodes) - {"node1"}:
        lab.start_agent(node, wait=False)
    wait_for(
        lambda: all("cannot read" in lab.agent_log(node) for node in lab.nodes),
        "every agent to be held back",
        timeout=300,
    )
    for gate in gates:
        delete(lab, gate)

    wait_for(lambda: all(len(blocks(lab, node)) == 2 for node in lab.nodes), "blocks", timeout=120)
    held = {node: blocks(lab, node) for node in lab.nodes}
    assert len({block for pair in held.values() for block in pair}) == len(leases(lab)) == 40
    assert held == {node: [block_of(item) for item in leases(lab, node)] for node in lab.nodes}
    boxes = at_once(Sandbox.add, [Sandbox(lab, node) for node in lab.nodes])
    assert len({address for box in boxes for address in box.addresses}) == 40


@pytest.mark.slow
def test_every_node_is_replaced_under_load(make_lab):
    # Three nodes and four blocks, so that names, node addresses and blocks are all used again.
    lab = make_lab(control="api", nodes=3, settings={"podCIDRs": "10.244.0.0/22"})

    def populate(node, generation):
        pods = [lab.add_pod(f"shop/{node}-{generation}-{n}", node) for n in range(3)]
        for pod in pods:
            serve(lab, pod, 8080)
        return pods

    pods = {node: populate(node, 0) for node in lab.nodes}
    for generation, node in enumerate(2 * lab.nodes, 1):
        client, server = (pods[other][0] for other in lab.nodes if other != node)
        reaches(lab, client, server.address(), 8080)
        stream = Stream(lab, client, server.address(), 8080)
        stream.start()

        lab.remove_node(node)
        if generation % 2:
            wait_for(lambda n=node: not leases(lab, n), "the garbage collector", timeout=90)
        assert lab.add_node() == node
        pods[node] = populate(node, generation)

        everyone = [pod for group in pods.values() for pod in group]
        assert len({pod.address() for pod in everyone}) == 9
        for pod in pods[node]:
            assert reaches(lab, client, pod.address(), 8080).backend == pod.name
            assert reaches(lab, pod, server.address(), 8080).source == pod.address()
        assert all(stream.stop())
    assert len(leases(lab)) == 3
