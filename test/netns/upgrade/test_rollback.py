"""Going back to the previous release: it works before a migration, and is refused after one."""

import json

import pytest

from releases import (
    CURRENT,
    PREVIOUS,
    agent_of,
    lab_on_previous_release,
    status,
    unreachable_api_server,
    wait_until_migrated,
)
from service_helpers import TARGET
from traffic import reaches, serve
from weftlab import wait_for
from workload import Workload

NODE = "node1"
RECORD = "/run/weft/prepared.json"


def prepare(lab, build):
    """What a pod's init container runs."""
    return lab.run(NODE, build / "weft", "prepare-node", "--no-cli", check=False)


def supervise(lab, build, settings=None, *options):
    """What a pod's main container runs."""
    agent = lab.agents.command(NODE, settings, build)
    with open(lab.log_path(NODE, "weftd"), "a") as log:
        child = lab.spawn(NODE, build / "weft", "supervise", *options, "--", *agent, stderr=log)
    lab.defer(lambda: stop(child))
    return child


def stop(supervisor):
    supervisor.terminate()
    supervisor.wait(60)


def wait_until_serving(lab, supervisor):
    wait_for(lambda: agent_of(supervisor), "the supervisor's turn", 60)
    wait_for(lambda: (status(lab, NODE) or {}).get("ready"), "its agent to be ready", 120)


@pytest.fixture
def old_pod(make_lab):
    """A lab, and the supervisor of the previous release that runs the first node's agent."""
    lab = lab_on_previous_release(make_lab)
    with lab.scope():
        lab.sysctl(NODE, {"ipv4/ip_forward": 0})
        assert prepare(lab, PREVIOUS).returncode == 0
        lab.stop_daemon(NODE, "weftd")
        supervisor = supervise(lab, PREVIOUS)
        wait_until_serving(lab, supervisor)
        yield lab, supervisor


def pass_trial(lab, old):
    """Starts this release beside the previous one, and waits until it has given the node back."""
    assert prepare(lab, CURRENT).returncode == 0
    new = supervise(lab, CURRENT)
    wait_for(lambda: "the older agent resumes" in lab.agent_log(NODE), "the trial", 120)
    wait_until_serving(lab, old)
    assert "format" not in status(lab, NODE)["modules"]["datapath"] and not agent_of(new)
    return new


def test_while_the_old_pod_is_there_the_maps_keep_their_format_and_a_rollback_works(old_pod):
    lab, old = old_pod
    workload = Workload(lab)
    with workload.undisturbed():
        agent = agent_of(old)
        unreachable = supervise(lab, CURRENT, unreachable_api_server(lab), "--ready-within=2")
        assert unreachable.wait(60) == 1 and agent_of(old) == agent

        new = pass_trial(lab, old)
        workload.advance()
        stop(new)
        assert prepare(lab, PREVIOUS).returncode == 0
        wait_until_serving(lab, supervise(lab, PREVIOUS))
        late = lab.add_pod("shop/late", NODE, {"app": "client"})
        reaches(lab, late, workload.webs["node2"].address(), TARGET)
        lab.delete_pod(late)


def test_after_the_migration_a_rollback_is_refused_until_the_node_is_cleared(old_pod):
    lab, old = old_pod
    new = pass_trial(lab, old)
    stop(old)
    wait_until_serving(lab, new)
    wait_until_migrated(lab, NODE)
    agent, plugin = agent_of(new), lab.path(NODE, "/opt/cni/bin/weft-cni").read_bytes()

    refused = prepare(lab, PREVIOUS)
    assert refused.returncode == 1 and "use the release that wrote it" in refused.stderr
    assert lab.path(NODE, "/opt/cni/bin/weft-cni").read_bytes() == plugin
    assert lab.run(NODE, PREVIOUS / "weft", "uninstall", check=False).returncode == 1

    # A container that restarts does not run its init container again.
    assert supervise(lab, PREVIOUS).wait(60) == 1
    assert agent_of(new) == agent and status(lab, NODE)["ready"]

    # This release still replaces itself.
    assert prepare(lab, CURRENT).returncode == 0
    newer = supervise(lab, CURRENT)
    wait_for(lambda: not agent_of(new), "the older one to stand by", 120)
    wait_until_serving(lab, newer)

    stop(new)
    stop(newer)
    alone = lab.run(NODE, *lab.agents.command(NODE, build=PREVIOUS), check=False)
    assert alone.returncode == 1 and "have format" in alone.stderr
    assert json.loads(lab.path(NODE, RECORD).read_text())["sysctls"]["net/ipv4/ip_forward"] == 0
    lab.run(NODE, "weft", "uninstall")
    assert prepare(lab, PREVIOUS).returncode == 0
    wait_until_serving(lab, supervise(lab, PREVIOUS))
    client, web = lab.add_pod("shop/client", NODE), lab.add_pod("shop/web", "node2")
    serve(lab, web, TARGET)
    reaches(lab, client, web.address(), TARGET)


def test_a_node_that_began_with_this_release_refuses_the_previous_until_it_reboots(make_lab):
    lab = make_lab(control="files", nodes=1)
    assert prepare(lab, CURRENT).returncode == 0
    assert prepare(lab, PREVIOUS).returncode == 1
    assert supervise(lab, PREVIOUS).wait(60) == 1

    # A reboot keeps the node's disk, and nothing else.
    lab.kill_agent(NODE)
    lab.run(NODE, "rm", "-r", "/run/weft", "/sys/fs/bpf/weft")
    lab.run(NODE, "ip", "link", "delete", "weft0")
    for link in ("lo", "eth0"):
        lab.run(NODE, "tc", "qdisc", "delete", "dev", link, "clsact")
    assert prepare(lab, PREVIOUS).returncode == 0
    with lab.scope():
        wait_until_serving(lab, supervise(lab, PREVIOUS))
