"""kubectl weft while agents, pods, nodes and the API server fail."""

import contextlib
import json
import os
import pty
import signal

import pytest
import yaml

from laptop import READERS, call, start_cluster
from packaging_tools import AGENTS, deploy, pods, sandbox
from releases import agent_pid
from traffic import reaches, serve
from weftlab import manifests, wait_for

pytestmark = [pytest.mark.lab(control="kubelet", install=False), pytest.mark.slow]


@pytest.fixture(scope="module")
def cluster(lab):
    return start_cluster(lab)


def states(laptop, user="admin"):
    return [node["state"] for node in laptop.status(user).values()]


def wait_until_well(laptop):
    def well():
        nodes = laptop.status("admin").values()
        return not any(node["problems"] or not node["ready"] for node in nodes)

    wait_for(well, "every node to be well", 180)
    wait_for(lambda: set(states(laptop, "reader")) == {"ready"}, "the readers", 180)


def pod_on(lab, node, selector, namespace="kube-system"):
    found = [pod for pod in pods(lab, selector, namespace) if pod["spec"]["nodeName"] == node]
    return found[0]["metadata"]["name"]


class Follower:
    def __init__(self, lab, laptop, user, folder, *argv):
        self.out, self.err = folder / f"{user}.out", folder / f"{user}.err"
        with self.out.open("w") as out, self.err.open("w") as err:
            command = laptop.argv(user, "weft", *argv)
            self.process = lab.spawn("control", *command, stdout=out, stderr=err)

    def says(self, words, times=1):
        def said():
            assert self.process.poll() is None, self.err.read_text()
            return self.err.read_text().count(words) >= times

        wait_for(said, f"the follower to say: {words}", 180)

    def seen(self, node):
        flows = [json.loads(line)["flow"] for line in self.out.read_text().split("\n")[:-1]]
        return [flow["l4"]["TCP"]["source_port"] for flow in flows if flow["node_name"] == node]

    def stop(self):
        self.process.send_signal(signal.SIGINT)
        return self.process.wait(60)


def test_suggest_needs_to_read_the_workloads(lab, cluster):
    laptop, _, _ = cluster
    done = laptop.kubectl("reader", "weft", "policy", "suggest", check=False)
    assert done.returncode == 1 and "was not read" in done.stdout
    assert not list(yaml.safe_load_all(done.stdout))
    done = laptop.kubectl("reader", "weft", "policy", "suggest", "--for", "1h", check=False)
    assert done.returncode == 1 and "forbidden" in done.stderr


def test_followers_outlast_restarts_and_take_in_new_nodes(lab, cluster, tmp_path):
    laptop, client, web = cluster
    filters = ("-o", "json", "--to-port", "7", "-t", "start")
    flows = Follower(lab, laptop, "reader", tmp_path, "flows", "-f", "--since", "0", *filters)
    suggest = Follower(lab, laptop, "admin", tmp_path, "policy", "suggest", "--for", "1h")
    wait_for(lambda: call(lab, client, web) and flows.seen("node2"), "the first flow", 60)
    ports = [call(lab, client, web)]

    # The agent keeps its records through this, so nothing is missed.
    lab.control.stop_api_server()
    flows.says("stopped answering", 2)
    ports.append(call(lab, client, web))
    lab.control.start_api_server()
    flows.says("is answering again", 2)
    suggest.says("is answering again", 2)
    wait_for(lambda: flows.seen("node2")[-2:] == ports, "the flows from the outage")
    assert "may be missing" not in flows.err.read_text()

    lab.kubectl("-n", "kube-system", "delete", "pod", pod_on(lab, "node2", AGENTS))
    flows.says("flows of node2 may be missing")
    suggest.says("its agent restarted")
    ports.append(call(lab, client, web))
    for node in lab.nodes:
        wait_for(lambda n=node: flows.seen(n)[-3:] == ports, f"each flow once from {node}")

    node = lab.add_node()
    newcomer = sandbox(lab, deploy(lab, "newcomer", node))
    port = reaches(lab, newcomer, web["status"]["podIP"], 7).local_port
    flows.says(f"{node} has joined")
    suggest.says(f"{node} has joined")
    wait_for(lambda: port in flows.seen(node), "the new node's flow")
    assert f"flows of {node}" not in flows.err.read_text()
    assert suggest.stop() == 0
    text = suggest.out.read_text()
    assert "# The flows of node2 may be missing from" in text
    names = [policy["metadata"]["name"] for policy in yaml.safe_load_all(text)]
    assert names == ["client-observed", "newcomer-observed", "web-observed"]

    lab.remove_node(node)
    for namespace in ("weft-readers", "kube-system"):
        where = ("-n", namespace, f"--field-selector=spec.nodeName={node}")
        lab.kubectl("delete", "pods", *where, "--force")
    flows.says(f"{node} has left")
    assert flows.stop() == 0 and "it left the cluster" in flows.err.read_text()


def test_a_node_without_an_agent_is_not_ready(lab, cluster):
    laptop, _, _ = cluster
    wait_until_well(laptop)
    windows = manifests.new("Node", "akswin000000")
    windows["metadata"]["labels"] = {"kubernetes.io/os": "windows"}
    lab.apply(windows)
    lab.apply(manifests.new("Node", "odd"))
    assert states(laptop) == ["ready", "ready", "NO AGENT"]

    def summary():
        done = laptop.kubectl("reader", "weft", "status", check=False)
        return done.returncode == 1 and "2 of 3 nodes are ready" in done.stdout

    wait_for(summary, "a reader to hear of the node")


def test_a_broken_reader_pod_hides_no_agent(lab, cluster):
    laptop, _, _ = cluster
    wait_until_well(laptop)
    name = pod_on(lab, "node2", READERS, "weft-readers")
    lab.kubectl("-n", "weft-readers", "set", "image", f"pod/{name}", "reader=lab.test/absent:1")
    wait_for(lambda: laptop.status("admin")["node2"]["problems"], "the reader to break", 120)
    node = laptop.status("admin")["node2"]
    assert node["state"] == "ready" and name in node["problems"][0]["message"]
    assert laptop.kubectl("admin", "weft", "flows", "--node", "node2").stdout
    node = laptop.status("reader")["node2"]
    assert node["state"] == "UNKNOWN" and name in node["error"]
    lab.kubectl("-n", "weft-readers", "delete", "pod", name)


def test_top_and_doctor_outlast_an_agents_restart(lab, cluster):
    laptop, client, web = cluster
    wait_until_well(laptop)
    ours, theirs = pty.openpty()
    lab.defer(lambda: os.close(ours))
    argv = laptop.argv("reader", "weft", "top", "--node", "node2", "--port", "9")
    top = lab.spawn("control", *argv, stdout=theirs, stderr=theirs)
    os.close(theirs)
    os.set_blocking(ours, False)
    seen = bytearray()

    def shows(text):
        with contextlib.suppress(OSError):
            while chunk := os.read(ours, 1 << 16):
                seen.extend(chunk)
        return text in seen

    wait_for(lambda: shows(b"Heaviest talkers"), "the first screen", 60)
    os.kill(agent_pid(lab, "node2"), signal.SIGKILL)
    wait_for(lambda: shows(b"gaps in nodes' records: 1"), "the gap", 120)
    seen.clear()
    serve(lab, sandbox(lab, web), 9)
    reaches(lab, sandbox(lab, client), web["status"]["podIP"], 9)
    wait_for(lambda: shows(b" 9/TCP"), "a flow from the new agent", 60)
    top.send_signal(signal.SIGINT)
    wait_for(lambda: shows(b"flows of node2 may be missing"), "the gap to be named")
    assert top.wait(30) == 0

    def passes():
        done = laptop.kubectl("admin", "weft", "doctor", "--node", "node2", check=False)
        return done.returncode == 0 and "has restarted" in done.stdout

    wait_for(passes, "the doctor to mention the restart, and pass", 60)
    lab.kubectl("-n", "kube-system", "delete", "pod", pod_on(lab, "node2", AGENTS))


def test_a_new_agent_that_crashes_is_never_reported_as_ready(lab, cluster):
    laptop, _, _ = cluster
    wait_until_well(laptop)
    path = "/spec/template/spec/containers/0/args/-"
    patch = json.dumps([{"op": "add", "path": path, "value": "--no-such-option"}])
    lab.kubectl("-n", "kube-system", "patch", "ds/weft", "--type=json", "-p", patch)
    wait_for(lambda: len(pods(lab, AGENTS)) > 2, "the new pod")

    def has_crashed_twice():
        assert set(states(laptop)) != {"ready"}
        found = [pod["status"].get("containerStatuses", []) for pod in pods(lab, AGENTS)]
        return any(container["restartCount"] > 1 for some in found for container in some)

    wait_for(has_crashed_twice, "the crashes", 180)
    wait_for(lambda: "UPGRADE FAILING" in states(laptop, "reader"), "a reader to be told")
    done = laptop.kubectl("admin", "weft", "status", check=False)
    assert done.returncode == 1 and "UPGRADE FAILING" in done.stdout
    assert "kube-system/weft-" in done.stdout
    done = laptop.kubectl("admin", "weft", "doctor", check=False)
    assert done.returncode == 1 and "FAILED   pod" in done.stdout and "last exit" in done.stdout
