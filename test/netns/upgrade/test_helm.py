"""From the previous release's chart and image to this one's and back, on real kubelets."""

import contextlib
import json
import os
import re
import signal
import time
from pathlib import Path

import pytest

import packaging_tools as tools
from packaging_tools import AGENTS
from releases import (
    PREVIOUS,
    agent_pid,
    probed_throughout,
    status,
    wait_until_migrated,
    wait_until_shared,
)
from traffic import Stream, reaches, serve
from weftlab import manifests, programs, wait_for
from weftlab.errors import LabError
from weftlab.hosts import write_json
from weftlab.kubelet import CHART, IMAGES

pytestmark = pytest.mark.slow

HEALTHY = {10256: 200, 30020: 200}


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
        if container["name"] == "agent" and "running" in container["state"]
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


def names(lab):
    return {pod["metadata"]["name"] for pod in tools.pods(lab, AGENTS)}


def is_ready(pod):
    return {"type": "Ready", "status": "True"} in [
        {key: condition[key] for key in ("type", "status")}
        for condition in pod["status"].get("conditions", [])
    ]


def ready_names(lab):
    pods = tools.pods(lab, AGENTS)
    kept = (pod for pod in pods if "deletionTimestamp" not in pod["metadata"])
    return {pod["metadata"]["name"] for pod in kept if is_ready(pod)}


def wait_for_cause(lab, cause):
    def last_lines():
        pods = tools.pods(lab, AGENTS)
        statuses = [each for pod in pods for each in pod["status"].get("containerStatuses", [])]
        ends = [each["lastState"].get("terminated", {}).get("message", "") for each in statuses]
        return [end.strip().rpartition("\n")[2] for end in ends]

    wait_for(lambda: any(cause in line for line in last_lines()), f"a pod to say {cause}", 200)


def restart_kubelets(lab, old):
    """Each old pod is unready for a moment, and a node that had no new pod then gets one."""

    def transitions():
        pods = (pod for pod in tools.pods(lab, AGENTS) if pod["metadata"]["name"] in old)
        pairs = ((pod, each) for pod in pods for each in pod["status"]["conditions"])
        return {
            (pod["metadata"]["name"], condition["lastTransitionTime"])
            for pod, condition in pairs
            if condition["type"] == "Ready"
        }

    before = transitions()
    for node in lab.nodes:
        lab.kubelets.restart(node)
    wait_for(lambda: not transitions() & before, "each old pod's readiness to change", 120)
    wait_for(lambda: len(names(lab)) == 2 * len(lab.nodes), "a new pod on each node", 120)
    wait_for(lambda: ready_names(lab) == old, "the old pods to be ready again", 120)
    # The policy stops refusing three seconds later.
    time.sleep(6)
    assert ready_names(lab) == old


def test_failed_upgrades_leave_the_previous_release_running_and_can_be_rolled_back(previous):
    lab = previous
    old, pids = names(lab), [agent_pid(lab, node) for node in lab.nodes]
    with lab.scope(), nothing_is_lost(lab, connect(lab)):
        with pytest.raises(LabError, match=r"config\.tunnel\.port cannot change"):
            start_upgrade(lab, "--set", "config.tunnel.port=4789")

        start_upgrade(lab, "--set", "config.uplinks={nic9},agent.minReadySeconds=10")
        wait_for_cause(lab, "failed its check, so the running one stays: uplinks: nic9")
        restart_kubelets(lab, old)
        assert [agent_pid(lab, node) for node in lab.nodes] == pids
        lab.kubelets.helm("rollback", "weft", "1")
        finish_rollout(lab)

        # The policy must still work after a rollback to a chart that lacks it.
        start_upgrade(lab, "--set", "image.tag=typo,image.pullPolicy=Never")
        restart_kubelets(lab, old)
        lab.kubelets.helm("rollback", "weft", "1")
        finish_rollout(lab)

        # A rollback just after the new pod has turned Ready.
        start_upgrade(lab, "--set", "agent.minReadySeconds=600")
        wait_for(lambda: ready_names(lab) - old, "a new pod to pass its trial", 300)
        lab.kubelets.helm("rollback", "weft", "1")
        finish_rollout(lab)
        assert ready_names(lab) == old
        for node in lab.nodes:
            tools.deploy(lab, f"on-{node}", node)
            assert "format" not in status(lab, node)["modules"]["datapath"]


@pytest.fixture(scope="module")
def installed(module_lab):
    """This release on one node, with a pod behind a healthCheckNodePort."""
    lab = module_lab(control="kubelet", nodes=1, install=False)
    lab.kubelets.install()
    with lab.scope():
        local = {"externalTrafficPolicy": "Local", "healthCheckNodePort": 30020}
        tools.deploy_web(lab, "node1", type="LoadBalancer", **local)
        wait_until_shared(lab, "node1", HEALTHY)
        yield lab


def wait_until_serving(lab):
    wait_for(lambda: (status(lab, "node1") or {}).get("ready"), "an agent to be ready", 200)
    finish_rollout(lab)


def test_probes_are_answered_through_a_crash_a_deleted_pod_and_an_upgrade(installed):
    lab = installed
    with probed_throughout(lab, "node1", HEALTHY, exits=6):
        for _ in range(2):
            os.kill(agent_pid(lab, "node1"), signal.SIGKILL)
            wait_for(lambda: not status(lab, "node1"), "the agent to end")
            wait_until_serving(lab)
        lab.kubectl("-n", "kube-system", "delete", "pods", "-l", AGENTS)
        wait_until_serving(lab)
        lab.kubelets.install("--set", "config.tables.frontends=5000")
        wait_until_serving(lab)


def test_a_run_folder_and_a_plugin_that_the_host_removes_come_back(installed):
    lab = installed
    lab.run("node1", "sh", "-c", "rm -r /run/weft /opt/cni/bin/weft* /etc/cni/net.d/*")
    wait_until_serving(lab)
    tools.deploy(lab, "client", "node1")
    assert tools.fetch_from(lab, "client", lab.cluster_ip("default/web"))[0] == "web"


def test_the_pod_is_unready_while_its_agent_is(installed):
    lab, pid = installed, agent_pid(installed, "node1")
    os.kill(pid, signal.SIGSTOP)
    taken = ("link delete weft0", "link add other up type vxlan id 9 dstport 8472")
    lab.configure("node1", taken)
    os.kill(pid, signal.SIGCONT)
    wait_for(lambda: not ready_names(lab), "the pod to turn unready", 60)
    lab.configure("node1", ["link delete other"])
    wait_for(lambda: ready_names(lab), "the pod to turn ready", 60)


def test_an_image_that_cannot_be_pulled_does_not_cost_the_old_pod(installed):
    lab = installed
    old = names(lab)
    missing = "image.tag=typo,image.pullPolicy=Never"
    lab.kubelets.helm("upgrade", "weft", CHART, "--reuse-values", "--set", missing)
    wait_for(lambda: names(lab) - old, "the new pod")
    restart_kubelets(lab, old)
    lab.kubelets.helm("rollback", "weft")
    finish_rollout(lab)
    assert ready_names(lab) == old


def test_a_shared_setting_changes_only_by_the_guides_steps(installed):
    lab = installed
    daemonset = ("-n", "kube-system", "daemonset", "weft")
    template = json.loads(lab.kubectl("get", *daemonset, "-o", "json"))["spec"]["template"]
    config = json.loads(template["metadata"]["annotations"]["weft.io/config"])

    def apply(**settings):
        changed = {"weft.io/config": json.dumps(config | settings)}
        patch = json.dumps({"spec": {"template": {"metadata": {"annotations": changed}}}})
        lab.kubectl("patch", *daemonset, "--patch", patch)

    with pytest.raises(LabError, match=r"tunnel\.port cannot change"):
        apply(tunnel={"port": 4789})
    apply(blockSize={"ipv4": 25})
    wait_for_cause(lab, "blockSize.ipv4 cannot change from 24 to 25")
    assert "the upgrade is stuck" in json.dumps(status(lab, "node1")["problems"])

    lab.kubectl("delete", *daemonset, "--cascade=foreground")
    lab.kubelets.install("--set", "config.tunnel.port=4789")
    assert status(lab, "node1")["modules"]["tunnel"]["port"] == 4789
