"""What an agent's pod does, without a kubelet: its check, its repairs and its health ports."""

import json
import os
import signal
import subprocess

import pytest

from releases import agent_of, answers, probed_throughout, status, wait_until_shared
from sandboxes import RECORDS
from service_helpers import expose
from weftlab import manifests, wait_for

NODE = "node1"
PLUGIN = "/opt/cni/bin/weft-cni"

pytestmark = pytest.mark.lab(control="files", nodes=1)


class Pod:
    """A pod, whose agent's container can be started again as the kubelet would."""

    def __init__(self, lab, folder, settings=None, under=()):
        self.lab, self.folder, self.settings, self.under = lab, folder, settings, under
        folder.mkdir()
        keeper = lab.spawn(NODE, "weft", "keep-plugin", folder, "/opt/cni/bin")
        lab.defer(lambda: keeper.terminate() or keeper.wait(60))
        self.start()

    def start(self):
        options = (f"--pod=shop/{self.folder.name}", f"--pod-dir={self.folder}")
        agent = (*self.under, *self.lab.agents.command(NODE, self.settings))
        command = ("weft", "supervise", *options, "--", *agent)
        with open(self.folder / "log", "w") as log:
            process = self.lab.spawn(NODE, *command, stderr=log, stdout=subprocess.DEVNULL)
        self.process = process
        self.lab.defer(lambda: process.terminate() or process.wait(60))

    def has_started(self):
        return not self.lab.run(
            NODE, "weft", "probe", "started", self.folder, check=False
        ).returncode

    def wait_until_serving(self):
        wait_for(lambda: self.has_started() and agent_of(self.process), "its turn", 120)
        wait_for(lambda: (status(self.lab, NODE) or {}).get("ready"), "its agent to be ready", 120)
        return agent_of(self.process)

    def failure(self):
        """The line that the kubelet would show last."""
        assert self.process.wait(120) == 1
        return (self.folder / "log").read_text().splitlines()[-1]


@pytest.fixture(scope="module")
def old(lab, tmp_path_factory):
    with lab.scope():
        lab.stop_agent(NODE)
        pod = Pod(lab, tmp_path_factory.mktemp("pods") / "old")
        pod.wait_until_serving()
        yield pod


def kernel_state(lab):
    commands = ("bpftool net", "ip -d link", "ip route", "ls -iR /sys/fs/bpf/weft")
    return [lab.run(NODE, *command.split()).stdout for command in commands]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"tunnel.port": 4789}, "tunnel.port cannot change from 8472 to 4789"),
        ({"ipam": "vnet"}, 'ipam cannot change from "overlay" to "vnet"'),
        ({"podCIDRs": "10.245.0.0/16"}, "podCIDRs cannot change"),
        ({"blockSize.ipv4": 25}, "blockSize.ipv4 cannot change"),
        ({"namespace": "other"}, "namespace cannot change"),
        ({"nodeName": "nobody"}, "nodeName cannot change"),
        ({"log.level": "loud"}, "log.level"),
        ({"manifests": None, "kubeconfig": "/missing"}, "cannot connect to the API server"),
        ({"uplinks": "nic9", "tables.frontends": 5000}, "uplinks: nic9"),
    ],
)
def test_a_new_agent_that_cannot_work_disturbs_nothing(lab, old, tmp_path, settings, cause):
    before = old.wait_until_serving(), kernel_state(lab)
    failure = Pod(lab, tmp_path / "new", settings).failure()
    assert "failed its check" in failure and cause in failure
    assert (agent_of(old.process), kernel_state(lab)) == before


def test_the_running_agent_reports_a_failed_pod_while_it_exists(lab, old, tmp_path):
    def problems():
        return json.dumps(status(lab, NODE)["problems"])

    pod = manifests.new("Pod", "shop/new", spec={"nodeName": NODE, "hostNetwork": True})
    lab.apply(pod)
    new = Pod(lab, tmp_path / "new", {"tunnel.port": 4789})
    new.failure()
    assert not new.has_started()
    wait_for(lambda: "stuck at shop/new: the new agent failed its check" in problems(), "a report")
    lab.delete(pod)
    wait_for(lambda: "stuck" not in problems(), "the report to end")


def test_a_failure_that_the_check_misses_stops_the_old_agent_only_once(lab, old, tmp_path):
    script = 'case "$*" in *--check) exit;; esac; exec "$@" --set uplinks=nic9'
    new = Pod(lab, tmp_path / "new", under=("sh", "-c", script, "sh"))
    failure = new.failure()
    assert "gave the node back: uplinks: nic9" in failure
    agent = old.wait_until_serving()
    new.start()
    assert "gave the node back: uplinks: nic9" in new.failure()
    assert agent_of(old.process) == agent


def test_a_check_leaves_the_running_agents_copies_of_manifests_alone(lab, old):
    def copies():
        folder = lab.path(NODE, "/run/weft/manifests.v1")
        return {path.name: path.stat().st_ino for path in folder.iterdir()}

    old.wait_until_serving()
    before = copies()
    lab.run(NODE, *lab.agents.command(NODE, None), "--check", timeout=120)
    assert before and copies() == before


def test_what_is_removed_under_a_running_agent_is_put_back(lab, old):
    agent = old.wait_until_serving()
    lab.add_pod("shop/web", NODE)
    names = ["weftd.sock", "weftd.lock", "reader/weftd.sock", "prepared.json", "health.json"]
    names += ["supervisors.lock", "supervisors-1.lock"]
    paths = [lab.path(NODE, f"/run/weft/{name}") for name in names]
    paths += [*lab.path(NODE, RECORDS).iterdir(), *lab.path(NODE, "/etc/cni/net.d").iterdir()]
    plugin = lab.path(NODE, PLUGIN).read_bytes()

    lab.run(
        NODE,
        "sh",
        "-c",
        "mv /run/weft /run/gone; rm -r /run/gone /opt/cni/bin/weft* /etc/cni/net.d/*",
    )
    wait_for(lambda: all(path.exists() for path in [*paths, lab.path(NODE, PLUGIN)]), "the files")
    lab.add_pod("shop/late", NODE)
    second = lab.run(NODE, "flock", "--nonblock", "/run/weft/weftd.lock", "true", check=False)
    assert second.returncode == 1 and agent_of(old.process) == agent

    lab.run(NODE, "truncate", "--size=100", PLUGIN)
    wait_for(lambda: lab.path(NODE, PLUGIN).read_bytes() == plugin, "the damaged plugin")


def test_health_ports_stay_open_and_true_through_an_upgrade_and_a_crash(lab, old, tmp_path):
    old.wait_until_serving()
    web = lab.add_pod("shop/web", NODE)
    for name, port, pods in (("shop/here", 30020, [web]), ("shop/away", 30021, [])):
        options = {"externalTrafficPolicy": "Local", "healthCheckNodePort": port}
        expose(lab, name, pods, type="LoadBalancer", **options)
    expected = {10256: 200, 30020: 200, 30021: 503}
    health = lab.spawn(NODE, "weft", "serve-health")
    lab.defer(lambda: health.terminate() or health.wait(60))
    wait_until_shared(lab, NODE, expected)

    with probed_throughout(lab, NODE, expected):
        new = Pod(lab, tmp_path / "new")
        (agent,) = new.wait_until_serving()
        assert not agent_of(old.process)
        old.process.terminate()
        old.process.wait(60)
        os.kill(int(agent), signal.SIGKILL)
        new.process.wait(60)
        assert answers(lab, NODE, expected) == expected

    lab.delete_pod(web)
    wait_for(lambda: answers(lab, NODE, [30020]) == {30020: 503}, "the last pod to be missed")
