"""Tables that are lost or resized: programs are only ever swapped onto ones that are filled."""

import json

import pytest

from releases import migration, pins, status, unreachable_api_server, wait_until_migrated
from tables import PINS, WRITTEN
from traffic import http_get
from weftlab import wait_for
from workload import SETTINGS, Workload

pytestmark = pytest.mark.lab(control="files", dual_stack=True, settings=SETTINGS)

NODE = "node1"
AWAY = "/sys/fs/bpf/away"

# One map of each module and of each kind. The slow suite takes the others.
QUICK = [f"weft_{name}" for name in ("node", "routes", "frontends", "rules", "conns")]


@pytest.fixture(scope="module")
def workload(lab):
    with lab.scope():
        yield Workload(lab)


def pinned_capacity(lab, name):
    shown = lab.run(NODE, "bpftool", "-j", "map", "show", "pinned", f"{PINS}/{name}").stdout
    return json.loads(shown)["max_entries"]


def test_the_connection_table_grows_and_shrinks_under_traffic(lab, workload):
    before = pins(lab, NODE)
    with workload.undisturbed():
        for entries in (1 << 20, 1 << 16):
            with workload.idle():
                lab.restart_agent(NODE, {"tables.connections": entries})
                wait_until_migrated(lab, NODE)
            tables = status(lab, NODE)["modules"]["datapath"]["tables"]
            assert tables["connections"]["capacity"] == entries
            assert pinned_capacity(lab, "weft_conns") >= entries
            assert pins(lab, NODE) == before


def start_without_api_server(lab):
    """Returns what the agent has logged by the time that it answers."""
    start = len(lab.agent_log(NODE))
    lab.start_agent(NODE, unreachable_api_server(lab), wait=False)
    wait_for(lambda: status(lab, NODE), "the agent", 120)
    return lab.agent_log(NODE)[start:]


@pytest.mark.parametrize("quick", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_with_any_pin_missing_and_no_api_server_the_running_programs_stay(lab, workload, quick):
    wait_until_migrated(lab, NODE)
    maps = [name for name in pins(lab, NODE) if name.startswith("weft_")]
    assert set(QUICK) < set(maps)
    with workload.undisturbed():
        for name in (name for name in maps if (name in QUICK) == quick):
            lab.stop_agent(NODE)
            lab.run(NODE, "mv", f"{PINS}/{name}", AWAY)
            assert name in start_without_api_server(lab)
            assert (
                http_get(lab, "outside", lab.address(NODE), 10256, "/healthz", timeout=15)[0] == 200
            )
            assert not migration(lab, NODE)[1], name
            workload.advance()
            lab.stop_agent(NODE)
            lab.run(NODE, "mv", AWAY, f"{PINS}/{name}")
        lab.start_agent(NODE)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in QUICK else [pytest.mark.slow])
        for name in (f"weft_{table}" for table in (*WRITTEN, "node"))
    ],
)
def test_a_lost_table_is_filled_before_its_programs_run(lab, workload, name):
    with workload.undisturbed():
        lab.stop_agent(NODE)
        lab.run(NODE, "rm", f"{PINS}/{name}")
        lab.start_agent(NODE)
        wait_until_migrated(lab, NODE)
