"""The commands that put Weft on a node, hand the node from agent to agent, and take Weft off."""

import json
import subprocess

import pytest

from packaging_tools import node_state, wait_for_state
from traffic import reaches, serve
from weftlab import manifests, programs, wait_for

pytestmark = pytest.mark.lab(control="files", nodes=1, dataplane="none")


@pytest.fixture(scope="module", autouse=True)
def _programs():
    programs.install("build")
    programs.make("all")


def test_uninstall_restores_a_node_that_had_nothing_set_up(make_lab):
    lab = make_lab(control="files", dual_stack=True, install=False)
    lab.run("node1", "sh", "-c", "rm -rf /opt/cni/bin/weft*; umount /sys/fs/bpf")
    lab.sysctl("node1", {"ipv4/ip_forward": 0, "ipv6/conf/all/forwarding": 0})
    lab.sysctl("node1", {"ipv4/conf/all/accept_redirects": 0})
    before = node_state(lab, "node1")

    for _ in range(2):
        lab.run("node1", "weft", "prepare-node", "--ipv6")
    for node in lab.nodes:
        lab.start_agent(node)
    client, web = lab.add_pod("a/client", "node1"), lab.add_pod("a/web", "node2")
    serve(lab, web, 8080)
    lab.apply(manifests.service("a/web", ports=[80]))
    for family in (4, 6):
        reaches(lab, client, web.address(family), 8080)
    assert json.loads(lab.run("node1", "/opt/weft/weft", "status", "-o", "json").stdout)["ready"]
    preflight = lab.run("node1", "/opt/weft/weft", "doctor", "--preflight")
    assert "accepted every program" in preflight.stdout

    assert "agent is running" in lab.run("node1", "weft", "uninstall", check=False).stderr
    lab.stop_agent("node1")
    assert "drain the node" in lab.run("node1", "weft", "uninstall", check=False).stderr
    reaches(lab, client, web.address(), 8080)

    lab.run("node1", "mkdir", "-p", "/sys/fs/bpf/weft/folder/inner")
    lab.run("node1", "/opt/weft/weft", "uninstall", "--disconnect-pods")
    wait_for_state(lab, "node1", before)
    lab.run("node1", "weft", "uninstall")
    assert node_state(lab, "node1") == before


def test_uninstall_leaves_other_owners_filters_and_pins(make_lab):
    lab = make_lab(control="files", nodes=1, install=False)
    lab.run("node1", "tc", "qdisc", "add", "dev", "eth0", "clsact")
    accept_all = ("bpf", "bytecode", "1,6 0 0 0")
    lab.run("node1", "tc", "filter", "add", "dev", "eth0", "ingress", "pref", 900, *accept_all)
    lab.run("node1", "mkdir", "/sys/fs/bpf/other")
    filters = ("node1", "tc", "filter", "show", "dev", "eth0", "ingress")
    before = lab.run(*filters).stdout
    lab.start_agent("node1")
    assert lab.run(*filters).stdout != before
    lab.stop_agent("node1")
    lab.run("node1", "weft", "uninstall")
    assert lab.run(*filters).stdout == before
    assert lab.path("node1", "/sys/fs/bpf/other").exists()


@pytest.mark.parametrize("command", ["prepare-node", "uninstall", "supervise -- true"])
@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('{"version": 3}', "is of version 3"),
        ('{"version": 2, "mapsFormat": 99, "sysctls": {}}', "maps have format 99"),
    ],
)
def test_a_node_that_a_later_release_runs_on_is_refused_and_kept(lab, command, text, problem):
    record = lab.path("node1", "/run/weft/prepared.json")
    record.parent.mkdir(exist_ok=True)
    record.write_text(text)
    lab.defer(record.unlink)
    done = lab.run("node1", "weft", *command.split(), check=False)
    assert done.returncode == 1 and problem in done.stderr
    assert record.read_text() == text


def test_a_damaged_record_does_not_keep_the_agent_from_starting(lab, tmp_path):
    (tmp_path / "prepared.json").write_text("{")
    done = lab.run("node1", "weft", "supervise", "--run-dir", tmp_path, "--", "echo", "started")
    assert done.stdout == "started\n"


def test_the_newest_supervisor_runs_and_the_old_one_resumes_if_it_fails(lab, tmp_path):
    log, failure = tmp_path / "log", tmp_path / "fail"
    log.touch()
    script = f"""[ "$1" != --check ] || exit 0
        trap 'echo stop $0 >>{log}; exit' TERM; echo start $0 >>{log}
        until [ $0 = new -a -e {failure} ]; do sleep 0.05; done; exit 3"""

    def start(name, *options):
        command = (
            "weft",
            "supervise",
            "--run-dir",
            tmp_path,
            *options,
            "--",
            "sh",
            "-c",
            script,
            name,
        )
        return lab.spawn("node1", *command, stderr=subprocess.DEVNULL)

    def log_reads(*lines):
        wait_for(lambda: log.read_text().splitlines() == list(lines), ", ".join(lines))

    old = start("old")
    log_reads("start old")
    new = start("new")
    log_reads("start old", "stop old", "start new")
    failure.touch()
    assert new.wait(30) == 3
    log_reads("start old", "stop old", "start new", "start old")

    log.write_text("")
    assert start("unready", "--ready-within=5").wait(60) == 1
    wait_for(lambda: log.read_text().endswith("start old\n"), "the old agent to resume")
    old.terminate()
    assert old.wait(30) == 0
    assert log.read_text().endswith("start old\nstop old\n")


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["--beyond-node=node2"], None),
        (["--beyond-node=node1"], "no server answered from a node other than node1"),
        (["--port=8081"], "Connection refused"),
        (["--denied"], "although policy denies it"),
        (["--denied", "--port=8081"], None),
    ],
)
def test_the_probe_fails_when_traffic_is_not_as_expected(lab, arguments, problem):
    lab.spawn("node1", "weft", "probe", "serve", "--node=node1")
    connect = ("outside", "weft", "probe", "connect", lab.address("node1"))
    lab.run(*connect, "--wait=50")
    done = lab.run(*connect, "--wait=0", *arguments, check=False)
    assert done.returncode == (1 if problem else 0)
    assert (problem or "") in done.stderr


def test_other_plugins_policies_are_reported(make_lab):
    lab = make_lab(control="api", nodes=1, install=False)
    for group, version, plural, kind, scope in (
        ("crd.projectcalico.org", "v1", "networkpolicies", "NetworkPolicy", "Namespaced"),
        ("crd.projectcalico.org", "v1", "globalnetworkpolicies", "GlobalNetworkPolicy", "Cluster"),
    ):
        schema = {"openAPIV3Schema": {"type": "object"}}
        spec = {
            "group": group,
            "scope": scope,
            "names": {"plural": plural, "kind": kind},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        }
        definition = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
        lab.apply({**definition, "metadata": {"name": f"{plural}.{group}"}, "spec": spec})
        lab.apply({"apiVersion": f"{group}/{version}", "kind": kind, "metadata": {"name": "old"}})
    lab.start_agent("node1")

    def reported():
        status = lab.run("node1", "weft", "status", check=False).stdout
        assert "Calico NetworkPolicy objects, such as default/old, are not enforced" in status
        assert "Calico GlobalNetworkPolicy objects, such as old, are not enforced" in status
        return status.count("not enforced") == 2

    wait_for(reported, "both kinds to be reported")
