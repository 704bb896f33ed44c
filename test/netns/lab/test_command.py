"""`tools/lab`, as a user runs it."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from weftlab import cgroups, hosts, programs

NAME = f"command{os.getpid()}"
LAB = programs.ROOT / "tools/lab"
ENVIRONMENT = {**os.environ, "WEFT_LAB": NAME}

SERVICE = """\ufeff# As saved on Windows.\r
---\r
apiVersion: v1\r
kind: Service\r
metadata: {name: web, namespace: shop}\r
spec: {selector: {app: web}, ports: [{port: 80, targetPort: http}]}\r
---\r
"""


def lab(*argv, input="", status=0):
    done = subprocess.run(
        [LAB, *argv], input=input, env=ENVIRONMENT, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == status, done.stderr
    return done.stderr if status == 1 else done.stdout


@pytest.fixture(autouse=True)
def _down():
    yield
    lab("down")


def machine_state():
    listings = [["ip", "-json", "link"], ["ip", "route"], ["ip", "netns"], ["ls", "/sys/fs/bpf"]]
    outputs = [subprocess.run(argv, capture_output=True).stdout for argv in listings]
    return [*outputs, Path("/proc/self/mounts").read_text()]


def members(cgroup):
    return [pid for folder, _, _ in os.walk(cgroup) for pid in cgroups.processes(Path(folder))]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] not in "ZX"
    except OSError:
        return False


def test_a_lab_serves_and_down_leaves_nothing():
    before = machine_state()
    lab("up", "--control", "files", "--dual-stack")
    assert "already up" in lab("up", status=1)
    options = ("--node", "node2", "--label", "app=web", "--port", "http=8080/TCP")
    limit = ("--annotation", "kubernetes.io/egress-bandwidth=10M")
    addresses = lab("pod", "add", "shop/web", *options, *limit).split()
    status = json.loads(lab("exec", "node2", "--", "weft", "status", "-o", "json"))
    assert status["modules"]["bandwidth"]["pods"] == [{"pod": "shop/web", "egress": 10_000_000}]
    assert [":" in address for address in addresses] == [False, True]
    assert lab("addr", "shop/web").split() == addresses
    for address in addresses:
        lab("exec", "node1", "--", "ping", "-c1", "-w30", address)

    lab("apply", "-", input=SERVICE)
    wait = f"until weft services | grep -q {addresses[0]}:8080; do sleep 0.1; done"
    lab("exec", "node1", "--", "timeout", "30", "sh", "-c", wait)
    lab("agent", "kill", "node2")
    lab("exec", "shop/web", "--", "ping", "-c1", "-w30", lab("addr", "outside").split()[0])
    lab("agent", "start", "node2")
    lab("exec", "shop/web", "--", "sh", "-c", "setsid sleep 1000 >/dev/null 2>&1 &")
    assert machine_state() == before

    place = hosts.Hosts(NAME)
    processes = members(place.cgroup)
    assert len(processes) > 5
    lab("down")
    assert list(filter(is_running, processes)) == []
    assert not place.cgroup.exists()
    assert not place.directory.exists()
    assert machine_state() == before


def test_exec_passes_streams_status_and_signals_through():
    lab("up", "--control", "files", "--dataplane", "none")
    assert lab("exec", "node1", "--", "sh", "-c", "cat; exit 7", input="a b", status=7) == "a b"
    assert lab("exec", "node2", "--", "hostname") == "node2\n"
    assert lab("exec", "outside", "--", "ls", "/sys/class/net").split()[0] == "eth0"

    lab("exec", "node1", "--", "touch", f"/run/{NAME}", f"/etc/cni/{NAME}", f"/opt/cni/{NAME}")
    for folder in ("/run", "/etc/cni", "/opt/cni"):
        assert NAME not in lab("exec", "node2", "--", "ls", folder)
        assert not Path(folder, NAME).exists()

    argv = [LAB, "exec", "node1", "--", "sh", "-c", "echo; exec sleep 100"]
    with subprocess.Popen(argv, env=ENVIRONMENT, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        child.terminate()
    assert child.returncode == -signal.SIGTERM


def test_mistakes_are_named():
    assert "is not up" in lab("addr", "node1", status=1)
    assert "needs an API server" in lab(
        "up", "--control", "files", "--dataplane", "iptables", status=1
    )
    lab("up", "--control", "files", "--dataplane", "none", "--nodes", "1")
    assert "no host 'node2'" in lab("exec", "node2", "--", "true", status=1)
    assert "no pod a/b" in lab("pod", "del", "a/b", status=1)
    assert "NAMESPACE/NAME" in lab("pod", "add", "../x", "--node", "node1", status=1)
    assert "line 1" in lab("apply", "-", input="a: [", status=1)
    assert "metadata.name" in lab("apply", "-", input="{apiVersion: v1, kind: Pod}", status=1)


def test_a_failed_start_says_why_and_leaves_nothing():
    assert "noSuchKey" in lab("up", "--control", "files", "--set", "noSuchKey=1", status=1)
    assert not hosts.Hosts(NAME).cgroup.exists()
    assert not hosts.Hosts(NAME).directory.exists()
