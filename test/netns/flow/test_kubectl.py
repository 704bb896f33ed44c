"""kubectl weft, through a real API server, kubelets and containerd."""

import io
import json
import signal
import subprocess
import tarfile

import pytest
from scapy.layers.inet import TCP
from scapy.utils import rdpcap

from laptop import READERS, call, start_cluster
from packaging_tools import AGENTS, pods
from weftlab import manifests, wait_for

pytestmark = pytest.mark.lab(control="kubelet", install=False)


@pytest.fixture(scope="module")
def cluster(lab):
    return start_cluster(lab)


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


def processes(words):
    text = subprocess.run(["ps", "-eo", "args"], capture_output=True, text=True).stdout
    return text.count(words)


def relays(lab):
    return processes(f"weft relay /v1/flows?follow=&not-node-name={lab.name}")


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
    for user, client_name in (("reader", "default/nobody"), ("stranger", source)):
        done = laptop.kubectl(user, *question, "--from", client_name, check=False)
        assert (done.returncode, done.stdout) == (2, "") and done.stderr.count("weft: ") == 1
    endpoints = laptop.kubectl("admin", "weft", "endpoints", "--node", "node2").stdout
    assert web["status"]["podIP"] in endpoints


def test_status_lists_every_problem_once(lab, cluster):
    laptop, _, _ = cluster
    for name, value in (("first", "true"), ("second", "yes")):
        policy = manifests.network_policy(f"default/{name}", podSelector={}, ingress=[{}])
        policy["metadata"]["annotations"] = {"weft.io/audit": value}
        lab.apply(policy)

    def counts():
        return [len(node["problems"]) for node in laptop.status("reader").values()]

    wait_for(lambda: counts() == [2, 2], "the annotations to be reported")
    text = laptop.kubectl("reader", "weft", "status").stdout
    assert "every node: policy: NetworkPolicy default/first: enforced, since" in text
    assert "needs policy.auditAnnotations" in text and text.count("default/second") == 1
    assert text.endswith("2 of 2 nodes are ready; problems on 2\n")
    text = laptop.kubectl("reader", "weft", "status", "--node", "node2").stdout
    assert text.count("  node2: policy: NetworkPolicy default/") == 2


def test_a_capture_is_written_on_the_laptop(lab, cluster, tmp_path):
    laptop, client, web = cluster
    name, path = f"default/{web['metadata']['name']}", tmp_path / "web.pcap"
    argv = laptop.argv("admin", "weft", "capture", name, "-w", path)
    capture = lab.spawn("control", *argv, stderr=subprocess.PIPE, text=True)
    assert f"capturing {name}" in capture.stderr.readline()
    port = call(lab, client, web)

    def flags():
        packets = [packet[TCP] for packet in rdpcap(str(path)) if TCP in packet]
        return [str(tcp.flags) for tcp in packets if port in (tcp.sport, tcp.dport)]

    wait_for(lambda: flags()[:3] == ["S", "SA", "A"], "the handshake")
    on_node = f"weft capture --end-with-input -- {name}"
    assert processes(on_node) == 1
    capture.send_signal(signal.SIGINT)
    assert capture.wait(30) == 0 and path.stat().st_mode & 0o777 == 0o600
    assert f"{len(rdpcap(str(path)))} packets captured" in capture.stderr.read()
    wait_for(lambda: processes(on_node) == 0, "the capture to end on the node")

    refused = (("admin", "default/nobody", "not found"), ("reader", name, "forbidden"))
    for user, pod, cause in refused:
        done = laptop.kubectl(user, "weft", "capture", pod, "-w", path, check=False)
        assert done.returncode == 1 and cause in done.stderr and flags()
    argv = laptop.argv("admin", "weft", "capture", name, "--for", "100ms")
    piped = lab.spawn("control", *argv, stdout=subprocess.PIPE)
    assert piped.stdout.buffer.read()[:4] == path.read_bytes()[:4] and piped.wait(30) == 0


def members(content):
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        return {
            item.name.removeprefix("weft-bundle/"): archive.extractfile(item).read()
            for item in archive
        }


def test_doctor_and_its_bundle_cover_every_node(lab, cluster, tmp_path):
    laptop, _, _ = cluster
    text = laptop.kubectl("admin", "weft", "doctor").stdout
    assert "node1: 0 of" in text and "node2: 0 of" in text
    assert "ok       peers" in laptop.kubectl("admin", "weft", "doctor", "--node", "node2").stdout

    path = tmp_path / "bundle.tar.gz"
    laptop.kubectl("admin", "weft", "doctor", "--bundle", path)
    files = members(path.read_bytes())
    assert json.loads(files["doctor.json"])["healthy"] and b'"env"' not in files["pods.json"]
    for node in lab.nodes:
        assert json.loads(members(files[f"nodes/{node}.tar.gz"])["status.json"])["node"] == node
    done = laptop.kubectl("reader", "weft", "doctor", "--bundle", tmp_path / "no", check=False)
    assert done.returncode == 1 and "forbidden" in done.stderr and not (tmp_path / "no").exists()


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


def test_a_node_that_does_not_answer_is_named(lab, cluster, tmp_path):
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
    assert nodes[1]["state"] == "UNKNOWN"

    path = tmp_path / "bundle.tar.gz"
    done = laptop.kubectl("admin", "weft", "doctor", "--bundle", path, check=False)
    assert done.returncode == 1 and "the archive lacks node2" in done.stderr
    files = members(path.read_bytes())
    assert "nodes/node1.tar.gz" in files and b"could not be checked" in files["doctor.json"]

    question = ("--from", "10.0.0.1", "--to", "10.0.0.2", "--port", "7", "--node", "node2")
    assert laptop.kubectl("reader", "weft", "explain", *question, check=False).returncode == 2
    done = laptop.kubectl("reader", "weft", "policy", "suggest", check=False)
    assert done.returncode == 1 and done.stdout == ""
