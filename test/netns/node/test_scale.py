"""A cluster of 5,000 Nodes, whose routes take many turns of the agent's loop to write and check."""

import json

import pytest

from overlay import connected, populate, problems
from tables import PINS, dump
from weftlab import manifests, wait_for

NODES = 5000
PATIENCE = 60


def node(number):
    """Its block is outside podCIDRs, so the host needs a route for it too."""
    high, low = divmod(number, 250)
    return manifests.new(
        "Node",
        f"crowd{number}",
        spec={"podCIDRs": [f"100.{64 + high}.{low}.0/24"]},
        status={"addresses": [{"type": "InternalIP", "address": f"10.225.{high}.{low + 1}"}]},
    )


def set_nodes(lab, numbers):
    scratch = lab.objects.folder / ".crowd"
    scratch.write_text("".join(f"---\n{json.dumps(node(number))}\n" for number in numbers))
    scratch.replace(lab.objects.folder / "crowd.yaml")


def host_routes(lab):
    routes = lab.ip("node1", "route show dev weft0")
    return {route["dst"] for route in routes if route["dst"].startswith("100.")}


def wait_until_routed(lab, numbers, other_entries):
    blocks = {node(number)["spec"]["podCIDRs"][0] for number in numbers}
    entries = other_entries + 2 * len(blocks)
    wait_for(lambda: host_routes(lab) == blocks, "the host's routes", PATIENCE)
    wait_for(lambda: len(dump(lab, "node1", "routes")) == entries, "the table", PATIENCE)


@pytest.mark.slow
def test_routes_to_thousands_of_nodes_are_written_repaired_and_removed(make_lab):
    lab = make_lab(control="files", settings={"repairInterval": "1s"})
    pods = populate(lab)
    before = dump(lab, "node1", "routes")

    set_nodes(lab, range(NODES))
    wait_until_routed(lab, range(NODES), len(before))
    kept = range(NODES // 2, NODES + NODES // 2)
    set_nodes(lab, kept)
    wait_until_routed(lab, kept, len(before))
    connected(lab, pods.a, pods.far)
    listed = {item["name"]: item["blocks"] for item in lab.weft("node1", "nodes")["nodes"]}
    assert len(listed) == NODES + 2
    assert all(listed[f"crowd{number}"] == node(number)["spec"]["podCIDRs"] for number in kept)
    assert lab.metrics("node1").value("weft_repairs_total") == 0

    full = dump(lab, "node1", "routes")
    damaged = sorted(full.keys() - before.keys())[::1000]
    for key in damaged:
        lab.run("node1", "bpftool", "map", "delete", "pinned", f"{PINS}/weft_routes", "key", *key)
    wait_for(lambda: dump(lab, "node1", "routes") == full, "the repair", PATIENCE)
    assert lab.metrics("node1").value("weft_repairs_total") == len(damaged)

    set_nodes(lab, [])
    wait_until_routed(lab, [], len(before))
    assert dump(lab, "node1", "routes") == before
    assert not problems(lab, "node1")
