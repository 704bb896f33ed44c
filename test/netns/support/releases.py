"""Nodes that run the previous release, and what a node's agent says of its migration."""

import collections
import contextlib
import http.client
import json
import re
import socket
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tables import PINS
from traffic import http_get
from weftlab import plan, programs, wait_for
from weftlab.agents import SOCKET
from workload import SETTINGS

PREVIOUS, CURRENT = programs.PREVIOUS_RELEASE, programs.BUILD
FORMAT = int(
    re.search(r"#define MAPS_VERSION (\d+)", (programs.ROOT / "include/weft/maps.h").read_text())[1]
)


def lab_on_previous_release(make_lab, **options):
    programs.make("previous-release")
    settings = {**SETTINGS, **options.pop("settings", {})}
    lab = make_lab(control="files", dual_stack=True, install=False, settings=settings, **options)
    for node in lab.nodes:
        lab.agents.install_plugin(node, PREVIOUS)
        lab.start_agent(node, wait=False, build=PREVIOUS)
    for node in lab.nodes:
        lab.agents.wait_until_ready(node)
    return lab


def status(lab, node):
    """None while no agent answers."""
    with contextlib.suppress(OSError, http.client.HTTPException):
        return lab.agent_request(node, "GET", "/v1/status")[1]
    return None


def agent_of(supervisor):
    with open(f"/proc/{supervisor.pid}/task/{supervisor.pid}/children") as children:
        return children.read().split()


def answers(lab, node, ports):
    """The status of a load balancer's probe of each port, or the error's name."""

    def answer(port):
        try:
            return http_get(lab, "outside", lab.address(node), port, "/healthz", timeout=30)[0]
        except (OSError, http.client.HTTPException) as error:
            return type(error).__name__

    return {port: answer(port) for port in ports}


def wait_until_shared(lab, node, expected):
    """The agent and `weft serve-health` each take half of the probes, and both have the answers."""

    def shared():
        rows = [row.split() for row in lab.run(node, "ss", "-Hltn").stdout.splitlines()]
        ports = collections.Counter(int(row[3].rpartition(":")[2]) for row in rows)
        assert all(ports[port] == 2 for port in expected), ports
        return all(answers(lab, node, expected) == expected for _ in range(20))

    wait_for(shared, "both to answer", 60)


@contextlib.contextmanager
def probed_throughout(lab, node, expected, exits=2):
    """Probes ten times a second. Each exit of a process may cut off the one probe that it has."""
    done = threading.Event()

    def watch():
        rounds = []
        while not rounds or not done.wait(0.1):
            rounds.append((time.strftime("%T"), answers(lab, node, expected)))
        return rounds

    with ThreadPoolExecutor() as pool:
        job = pool.submit(watch)
        try:
            yield
        finally:
            done.set()
    seen = [(when, *pair) for when, each in job.result() for pair in each.items()]
    wrong = [(when, port, answer) for when, port, answer in seen if answer != expected[port]]
    print(f"{len(seen)} probes of {node}; wrong: {wrong}")
    assert len(wrong) <= exits
    assert {answer for *_, answer in wrong} <= {"ConnectionResetError", "RemoteDisconnected"}


def migration(lab, node):
    """The pinned format, whether the agent's programs run, and whether an old table is drained."""
    datapath = wait_for(lambda: status(lab, node), "the agent", 120)["modules"]["datapath"]
    return datapath["format"], datapath["live"], datapath["draining"]


def wait_until_migrated(lab, node):
    def migrated():
        state = migration(lab, node)
        assert state == (FORMAT, True, False), state
        return True

    wait_for(migrated, f"{node} to finish its migration", 120)


def pins(lab, node):
    root = lab.path(node, PINS)
    return sorted(str(path.relative_to(root)) for path in root.rglob("*"))


def filter_counts(lab, node):
    """How many tc filters there are on each hook that has any, as a set."""
    (attached,) = json.loads(lab.run(node, "bpftool", "-j", "net").stdout)
    return set(collections.Counter((f["devname"], f["kind"]) for f in attached["tc"]).values())


def unreachable_api_server(lab):
    """Settings for an agent whose API server is a port of the control host that is closed."""
    cluster = {"server": f"https://{plan.CONTROL[0]}:1"}
    config = {
        "clusters": [{"name": "lab", "cluster": cluster}],
        "users": [{"name": "lab", "user": {"token": "unused"}}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
        "current-context": "lab",
    }
    path = lab.directory / "unreachable.kubeconfig"
    path.write_text(json.dumps(config))
    return {"manifests": None, "kubeconfig": str(path)}


def agent_pid(lab, node):
    with socket.socket(socket.AF_UNIX) as stream:
        stream.connect(str(lab.path(node, SOCKET)))
        return struct.unpack("3i", stream.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
