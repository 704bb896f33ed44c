"""From the previous release's chart and image to this one's and back, on real kubelets."""

import contextlib
import os
import re
from pathlib import Path

import pytest

import packaging_tools as tools
from packaging_tools import AGENTS
from releases import PREVIOUS, status, wait_until_migrated
from traffic import Stream, reaches, serve
from weftlab import manifests, programs, wait_for
from weftlab.hosts import write_json
from weftlab.kubelet import CHART, IMAGES

pytestmark = pytest.mark.slow


def start_rollout(lab, chart, archive, repository, *options):
    lab.kubelets.load_image(archive, repository)
    values = lab.directory / f"{repository.rpartition('/')[2]}.json"
    version = (chart.parents[2] / "VERSION").read_text().strip()
    image = {"repository": repository, "tag": version}
    write_json(values, {**lab.kubelets.values(), "image": image})
    lab.kubelets.helm("upgrade", "--install", "weft", chart, "-f", values, *options)


def start_upgrade(lab, *options):
    programs.make("image")
    start_rollout(lab, CHART, IMAGES / "weft.tar", "lab.test/current", *options)


def finish_upgrade(lab):
    finish_rollout(lab)
    for node in lab.nodes:
        wait_until_migrated(lab, node)


@pytest.fixture
def previous(make_lab):
    """A lab on which Helm has installed the previous release."""
    lab = make_lab(control="kubelet", install=False)
    programs.make("previous-image")
    chart = PREVIOUS.resolve().parent / "conf/helm/weft"
    start_rollout(lab, chart, PREVIOUS / "images/weft.tar", "lab.test/previous")
    finish_rollout(lab)
    return lab


def finish_rollout(lab):
    lab.kubectl("-n", "kube-system", "rollout", "status", "daemonset/weft")
    wait_for(lambda: len(tools.pods(lab, AGENTS)) == len(lab.nodes), "old agents to go", 120)


def connect(lab):
    """A client's sandbox, and the address of a Service whose pod is on the other node."""
    web, client = tools.deploy(lab, "web", "node2"), tools.deploy(lab, "client", "node1")
    serve(lab, tools.sandbox(lab, web), 9000)
    ports = [(9000, 9000, "TCP"), (9000, 9000, "UDP")]
    lab.apply(manifests.service("default/load", {"app": "web"}, ports))
    path = tools.sandbox(lab, client), lab.cluster_ip("default/load"), 9000
    reaches(lab, *path)
    return path


@contextlib.contextmanager
def nothing_is_lost(lab, path):
    streams = [Stream(lab, *path, kind).start(timeout=15) for kind in ("tcp", "udp")]
    yield
    assert [reply for stream in streams for reply in stream.stop() if not reply] == []


def running_agents(lab):
    """The pods whose agent's container runs, with how often it has restarted."""
    return {
        pod["metadata"]["name"]: container["restartCount"]
        for pod in tools.pods(lab, AGENTS)
        for container in pod["status"].get("containerStatuses", [])
        if "running" in container["state"]
    }


def refusals(lab):
    """What the init containers that have failed more than once said."""
    return [
        container["lastState"]["terminated"].get("message", "")
        for pod in tools.pods(lab, AGENTS)
        for container in pod["status"].get("initContainerStatuses", [])
        if container["restartCount"] > 1 and "terminated" in container["lastState"]
    ]


def follow_the_changelog(lab, node):
    text = (programs.ROOT / "CHANGELOG.md").read_text()
    drain, clear, resume = re.findall(r"```sh\n(.*?)```", text, re.DOTALL)
    env = {**lab.control.client_environment(), "NODE": node}
    folder = str(Path(programs.find("kubectl")).parent)
    env["PATH"] = os.pathsep.join([folder, os.environ["PATH"]])
    for host, block in (("control", drain), (node, clear), ("control", resume)):
        lab.run(host, "sh", "-ec", block, env=env, timeout=600)
    wait_for(lambda: (status(lab, node) or {}).get("ready"), "the previous release's agent", 300)
    assert "format" not in status(lab, node)["modules"]["datapath"]


def test_an_upgrade_loses_nothing_and_a_rollback_waits_for_the_changelogs_step(previous):
    lab = previous
    with lab.scope(), nothing_is_lost(lab, connect(lab)):
        start_upgrade(lab)
        finish_upgrade(lab)

        agents = running_agents(lab)
        lab.kubelets.helm("rollback", "weft")
        for message in wait_for(lambda: refusals(lab), "the rollback to be refused", 300):
            assert "prepared.json is not of version 1" in message
        for node in lab.nodes:
            tools.deploy(lab, f"on-{node}", node)
        assert running_agents(lab) == agents

    for node in lab.nodes:
        follow_the_changelog(lab, node)
    finish_rollout(lab)
    with lab.scope():
        connect(lab)


def test_a_rollback_while_the_old_pod_stands_by_costs_the_agent_but_no_traffic(previous):
    """Kubernetes takes the old pod for a working one, and deletes the new pod at once."""
    lab = previous

    def migrated():
        states = {node: status(lab, node) for node in lab.nodes}
        return [n for n, s in states.items() if s and s["modules"]["datapath"].get("live")]

    with lab.scope(), nothing_is_lost(lab, connect(lab)):
        start_upgrade(lab, "--set", "agent.minReadySeconds=600")
        node = wait_for(migrated, "a node to migrate", 300)[0]
        lab.kubelets.helm("rollback", "weft")
        wait_for(lambda: not status(lab, node), "the new agent to be stopped", 120)
        start_upgrade(lab)
        finish_upgrade(lab)
        tools.deploy(lab, "after", node)
