"""kubectl weft, through a real API server, kubelets and containerd."""

import json
import os
import signal
import subprocess

import pytest

from packaging_tools import AGENTS, deploy, pods, sandbox
from traffic import reaches, serve
from weftlab import manifests, programs, wait_for

pytestmark = pytest.mark.lab(control="kubelet", install=False)

READERS = "app.kubernetes.io/component=reader"


class Laptop:
    def __init__(self, lab):
        self.lab = lab
        folder = lab.directory / "plugins"
        folder.mkdir()
        (folder / "kubectl-weft").symlink_to(programs.BUILD / "weft")
        self.path = f"{folder}:{os.environ['PATH']}"

        # As with kubelogin, the reader's credential comes from a program.
        lab.control.issue("reader", "/CN=reader")
        status = {
            "clientCertificateData": (lab.control.pki / "reader.crt").read_text(),
            "clientKeyData": (lab.control.pki / "reader.key").read_text(),
        }
        version = "client.authentication.k8s.io/v1beta1"
        credential = {"apiVersion": version, "kind": "ExecCredential", "status": status}
        (folder / "credential").write_text(json.dumps(credential))
        login = {"apiVersion": version, "command": "cat", "args": [str(folder / "credential")]}
        self.kubeconfigs = {
            "admin": lab.control.kubeconfig,
            "reader": lab.control.write_kubeconfig("login", {"exec": login}),
            "stranger": lab.control.issue("stranger", "/CN=stranger"),
        }

    def argv(self, user, *argv):
        variables = (f"PATH={self.path}", f"KUBECONFIG={self.kubeconfigs[user]}")
        return ("env", f"HOME={self.lab.directory}", *variables, programs.find("kubectl"), *argv)

    def kubectl(self, user, *argv, check=True):
        return self.lab.run("control", *self.argv(user, *argv), check=check)

    def flows(self, *argv):
        lines = self.kubectl("reader", "weft", "flows", "-o", "json", *argv).stdout.splitlines()
        return [json.loads(line)["flow"] for line in lines]


@pytest.fixture(scope="module")
def cluster(lab):
    subjects = "readers.subjects[0].kind=User,readers.subjects[0].name=reader"
    lab.kubelets.install("--set", f"readers.enabled=true,{subjects}")
    web, client = deploy(lab, "web", "node2"), deploy(lab, "client", "node1")
    serve(lab, sandbox(lab, web), 7, 8)
    reaches(lab, sandbox(lab, client), web["status"]["podIP"], 8)

    def readers_run():
        phases = [pod["status"]["phase"] for pod in pods(lab, READERS, "weft-readers")]
        return phases == ["Running"] * 2

    wait_for(readers_run, "the readers' pods", 120)
    return Laptop(lab), client, web


def call(lab, client, web):
    """Opens and closes a connection, and returns its source port."""
    with lab.socket(sandbox(lab, client)) as connection:
        connection.settimeout(30)
        connection.connect((web["status"]["podIP"], 7))
        return connection.getsockname()[1]


def test_flows_come_from_every_node_in_order_of_time(lab, cluster):
    laptop, client, web = cluster
    ports = [call(lab, client, web) for _ in range(4)]
    filters = ("--workload", "Deployment/web", "--to-port", "7", "-t", "start")
    seen = laptop.flows("--last", "6", *filters)
    assert [(flow["l4"]["TCP"]["source_port"], flow["node_name"]) for flow in seen] == [
        (port, node) for port in ports[1:] for node in ("node1", "node2")
    ]
    assert {flow["node_name"] for flow in laptop.flows("--node", "node2")} == {"node2"}

    graph = json.loads(laptop.kubectl("reader", "weft", "map", "-o", "json").stdout)
    [edge] = [edge for edge in graph["edges"] if edge["port"] == "7/TCP"]
    assert (edge["source"], edge["destination"]) == ("default/client", "default/web")
    assert edge["connections"] == 4

    typo = laptop.kubectl("reader", "weft", "flows", "--pod", "cleint", check=False)
    assert typo.returncode == 2 and typo.stderr.count('no pod "cleint"') == 1


def relays(lab):
    text = subprocess.run(["ps", "-eo", "args"], capture_output=True, text=True).stdout
    return text.count(f"weft relay /v1/flows?follow=&not-node-name={lab.name}")


def test_following_leaves_no_process_behind(lab, cluster):
    laptop, client, web = cluster
    argv = ("weft", "flows", "-f", "--not", "--node-name", lab.name, "--last", "1", "--port", "7")
    call(lab, client, web)
    follower = lab.spawn(
        "control", *laptop.argv("reader", *argv), stdout=subprocess.PIPE, text=True
    )
    assert all(follower.stdout.readline() for _ in lab.nodes) and relays(lab) == 2
    port = call(lab, client, web)
    lines = (line for line in follower.stdout if f":{port} " in line)
    assert [next(lines).split()[3] for _ in lab.nodes] == lab.nodes
    follower.send_signal(signal.SIGKILL)
    wait_for(lambda: relays(lab) == 0, "the relays to end")


def test_status_and_explain(lab, cluster):
    laptop, client, web = cluster
    assert "2 of 2 nodes are ready" in laptop.kubectl("reader", "weft", "status").stdout
    source, target = (f"default/{pod['metadata']['name']}" for pod in (client, web))
    question = ("weft", "explain", "--from", source, "--to", target, "--port", "7", "-o", "json")

    def verdict():
        return json.loads(laptop.kubectl("reader", *question, check=False).stdout)["verdict"]

    assert verdict() == "FORWARDED"
    lab.apply(manifests.network_policy("default/nothing", podSelector={}))
    wait_for(lambda: verdict() == "DROPPED", "the policy to be known")
    endpoints = laptop.kubectl("admin", "weft", "endpoints", "--node", "node2").stdout
    assert web["status"]["podIP"] in endpoints


def test_a_reader_can_neither_change_a_node_nor_capture(lab, cluster):
    laptop, client, _ = cluster
    reader = pods(lab, READERS, "weft-readers")[0]
    assert not reader["spec"].get("hostNetwork")
    inside = ("-n", "weft-readers", "exec", reader["metadata"]["name"], "--", "weft")
    capture = ("capture", f"default/{client['metadata']['name']}")
    assert "has no /v1/captures" in laptop.kubectl("admin", *inside, *capture, check=False).stderr
    agent = next(pod for pod in pods(lab, AGENTS) if pod["spec"]["nodeName"] == "node1")
    inside = ("-n", "kube-system", "exec", agent["metadata"]["name"], "--", "weft")
    allowed = laptop.kubectl("admin", *inside, *capture, "--for", "100ms", "-w", "/dev/null")
    assert "packets captured" in allowed.stderr
    done = laptop.kubectl("reader", "weft", "endpoints", "--node", "node1", check=False)
    assert done.returncode == 1 and "forbidden" in done.stderr

    rights = laptop.kubectl("reader", "-n", "weft-readers", "auth", "can-i", "--list").stdout
    granted = [line.split() for line in rights.splitlines() if line.startswith("pods")]
    assert sorted(granted) == [
        ["pods", "[]", "[]", "[list]"],
        ["pods/exec", "[]", "[]", "[get", "create]"],
    ]
    done = laptop.kubectl("stranger", "weft", "flows", check=False)
    assert done.returncode == 1 and "forbidden" in done.stderr and done.stdout == ""


def test_a_node_that_does_not_answer_is_named(lab, cluster):
    laptop, _, _ = cluster
    lab.stop_daemon("node2", "kubelet", signal.SIGKILL)
    done = laptop.kubectl("reader", "weft", "flows", check=False)
    assert done.returncode == 1 and "node2 did not answer" in done.stderr
    assert {line.split()[3] for line in done.stdout.splitlines()} == {"node1"}

    done = laptop.kubectl("reader", "weft", "status", "-o", "json", check=False)
    nodes = json.loads(done.stdout)["nodes"]
    assert [(node["node"], "error" in node) for node in nodes] == [
        ("node1", False),
        ("node2", True),
    ]
    done = laptop.kubectl("reader", "weft", "policy", "suggest", check=False)
    assert done.returncode == 1 and done.stdout == ""
