"""Sandboxes driven one CNI call at a time, for the tests of the plugin and of addresses."""

import contextlib
import ipaddress
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

from weftlab import manifests, wait_for

RECORDS = "/run/weft/endpoints"


class Sandbox:
    """A network namespace and a container id. It is a HOST for the lab."""

    def __init__(self, lab, node="node1", pod=None, uid=None, container_id=None, netns=None):
        self.lab, self.node = lab, node
        self.container_id = container_id or os.urandom(32).hex()
        self.netns = netns or lab.add_sandbox(node, f"box-{os.urandom(6).hex()}")
        self.args = {"IgnoreUnknown": "1"}
        if pod:
            namespace, name = pod.split("/")
            self.args |= {"K8S_POD_NAMESPACE": namespace, "K8S_POD_NAME": name}
        if uid:
            self.args["K8S_POD_UID"] = uid
        self.result = None

    def __str__(self):
        return f"{self.node}:{os.path.basename(self.netns)}"

    def call(self, command, ifname="eth0", env=None, **config):
        """Further keywords go into the configuration. None removes a key."""
        config = {"cniVersion": "1.1.0", "name": "weft", "type": "weft-cni", **config}
        config = {key: value for key, value in config.items() if value is not None}
        sandbox = self.container_id, self.netns, ifname
        return self.lab.cni(self.node, command, *sandbox, self.args, config, env)

    def add(self, **options):
        self.result = output(self.call("ADD", **options))
        return self

    def check(self, **options):
        return self.call("CHECK", prevResult=self.result, **options)

    def delete(self, **options):
        assert output(self.call("DEL", prevResult=self.result, **options)) is None

    def destroy(self):
        """Removes the namespace, with no DEL."""
        self.lab.remove_sandbox(self.node, os.path.basename(self.netns))

    def ip(self, command):
        self.lab.run(self, "ip", *command.split())

    def links(self):
        return [link["ifname"] for link in self.lab.ip(self, "link show")]

    @property
    def addresses(self):
        return [entry["address"].partition("/")[0] for entry in self.result["ips"]]

    def address(self, family=4):
        return next(a for a in self.addresses if ipaddress.ip_address(a).version == family)

    @property
    def veth(self):
        return self.result["interfaces"][-2]["name"]


def many_sandboxes(lab, node, pods):
    """One for each pod's name, made by a single command. The lab's end removes them."""
    names = [f"box-{os.urandom(6).hex()}" for _ in pods]
    lab.run(node, "ip", "-batch", "-", input="".join(f"netns add {name}\n" for name in names))
    pairs = zip(pods, names, strict=True)
    return [Sandbox(lab, node, pod, netns=f"/run/netns/{name}") for pod, name in pairs]


def at_once(action, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(action, items))


@contextlib.contextmanager
def frozen(lab, node):
    pid = lab.agent_pid(node)
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def output(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout) if done.stdout else None


def assert_error(done, code, *words):
    """The call failed with the specification's error object, which names the cause."""
    assert done.returncode != 0, done.stdout
    error = json.loads(done.stdout)
    assert set(error) == {"cniVersion", "code", "msg"}
    assert error["code"] == code, error
    for word in words:
        assert word in error["msg"], error


def pod_object(name, node="node1", labels=None, address=None, **metadata):
    spec = {"nodeName": node, "containers": [{"name": "main", "image": "lab.test/pause:1"}]}
    item = manifests.new("Pod", name, labels, spec=spec)
    item["metadata"] |= metadata
    if address:
        item["status"] = {"phase": "Running", "podIP": address, "podIPs": [{"ip": address}]}
    return item


def ask(lab, node, path):
    status, body = lab.agent_request(node, "GET", path)
    assert status == 200, body
    return body


def endpoints(lab, node="node1"):
    return ask(lab, node, "/v1/endpoints")["endpoints"]


def blocks(lab, node="node1"):
    return [block["cidr"] for block in ask(lab, node, "/v1/ipam")["blocks"]]


def pinned_map(lab, node, name):
    """The path, inside the node, of one of the dataplane's maps."""
    root = lab.path(node, "/sys/fs/bpf")
    return f"/sys/fs/bpf/{next(root.rglob(name)).relative_to(root)}"


def leftovers(lab, node="node1"):
    """Whatever the node holds for sandboxes, in the kernel, the agent and the run folder."""
    table = pinned_map(lab, node, "weft_endpoints")
    found = {
        "links": [
            link["ifname"]
            for link in lab.ip(node, "link show type veth")
            if link["ifname"].startswith("weft")
        ],
        "entries": json.loads(
            lab.run(node, "bpftool", "-j", "map", "dump", "pinned", table).stdout
        ),
        "records": [path.name for path in lab.path(node, RECORDS).glob("*")],
        "endpoints": endpoints(lab, node),
        "addresses": ask(lab, node, "/v1/ipam")["allocated"],
    }
    return {kind: items for kind, items in found.items() if items}


def wait_until_empty(lab, node="node1"):
    def is_empty():
        assert leftovers(lab, node) == {}
        return True

    wait_for(is_empty, f"the sandboxes of {node} to go")
