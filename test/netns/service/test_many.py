"""More Services than the agent writes, verifies or lists in one slice."""

import ipaddress

import pytest

from tables import PINS, dump, meaning
from weftlab import manifests, wait_for
from weftlab.hosts import write_json

pytestmark = pytest.mark.lab(control="files", nodes=1)

NAMES = [f"s{number:04}" for number in range(600)]


def objects():
    for number, name in enumerate(f"many/{name}" for name in NAMES):
        address = str(ipaddress.ip_address("10.96.64.0") + number)
        backend = str(ipaddress.ip_address("10.230.0.1") + number)
        yield manifests.service(name, None, [(80, 8080)], clusterIP=address, clusterIPs=[address])
        yield manifests.endpoint_slice(name, name, [backend], [(80, 8080)])


@pytest.fixture(scope="module", autouse=True)
def services(lab):
    lab.restart_agent("node1", {"repairInterval": "200ms"})
    content = {"apiVersion": "v1", "kind": "List", "items": list(objects())}
    write_json(lab.manifest_folder / "many.json", content, scratch=lab.directory)
    wait_for(lambda: len(dump(lab, "node1", "backends")) >= len(NAMES), "their backends")


def test_all_are_listed_in_order(lab):
    listed = lab.weft("node1", "services")["services"]
    items = [item for item in listed if item["namespace"] == "many"]
    assert [item["name"] for item in items] == NAMES
    assert all(len(item["frontends"][0]["backends"]) == 1 for item in items)


@pytest.mark.parametrize("table", ["frontends", "backends"])
def test_an_emptied_table_is_filled_again(lab, table, tmp_path):
    before = meaning(lab, "node1")
    script = tmp_path / "deletions"
    script.write_text(
        "".join(
            f"map delete pinned {PINS}/weft_{table} key hex {key.hex(' ')}\n"
            for key in dump(lab, "node1", table)
        )
    )
    repairs = lab.metrics("node1").value("weft_repairs_total", kind="table")
    lab.run("node1", "bpftool", "batch", "file", script)
    wait_for(lambda: meaning(lab, "node1") == before, "the entries")
    wait_for(
        lambda: lab.metrics("node1").value("weft_repairs_total", kind="table") > repairs,
        "the repair to be counted",
    )
