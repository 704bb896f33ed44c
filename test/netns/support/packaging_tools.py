"""What the tests of the image, the chart and the installers share."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import yaml

from weftlab import manifests, plan, programs, wait_for
from weftlab.kubelet import BUSYBOX, CHART

VERSION = (programs.ROOT / "VERSION").read_text().strip()
AGENTS = "app.kubernetes.io/component=agent"


def helm_template(values=None, *arguments):
    helm = (programs.find("helm"), "template", "weft", CHART, "--namespace=kube-system", "-f", "-")
    text = json.dumps({"image": {"repository": "weft"}, **(values or {})})
    return subprocess.run([*helm, *arguments], input=text, capture_output=True, text=True)


def by_name(text):
    items = filter(None, yaml.safe_load_all(text))
    return {f"{item['kind']}/{item['metadata']['name']}": item for item in items}


def render(values=None, *arguments):
    done = helm_template(values, *arguments)
    assert done.returncode == 0, done.stderr
    return by_name(done.stdout)


def go_module(folder, name):
    """Where the files of a module are, at the version that the folder's go.mod pins."""
    download = ("go", "mod", "download", "-json", name)
    return Path(json.loads(subprocess.check_output(download, cwd=programs.ROOT / folder))["Dir"])


def gateway_api_crds():
    return go_module("test/upstream", "sigs.k8s.io/gateway-api") / "config/crd/standard"


def pods(lab, selector, namespace="kube-system"):
    path = f"/api/v1/namespaces/{namespace}/pods?labelSelector={selector}"
    return lab.api.request("GET", path)["items"]


def deploy(lab, name, node, script=None):
    """Runs a Deployment of one busybox pod in `default`, and returns the pod once it is ready."""
    container = {"name": "main", "image": BUSYBOX}
    if script:
        container["command"] = ["sh", "-c", script]
    spec = {"nodeName": node, "terminationGracePeriodSeconds": 0, "containers": [container]}
    labels = {"app": name}
    template = {"metadata": {"labels": labels}, "spec": spec}
    lab.apply(
        {
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "metadata": {"name": name, "namespace": "default"},
            "spec": {"selector": {"matchLabels": labels}, "template": template},
        }
    )
    lab.kubelets.wait_for_deployment(f"default/{name}")
    return pods(lab, f"app={name}", "default")[0]


# /cgi-bin/who answers with the name, the peer's address and X-Forwarded-For. Port 7 echoes.
WEB_SERVER = r"""mkdir /tmp/cgi-bin && cd /tmp
printf '#!/bin/sh\necho; echo web $REMOTE_ADDR $HTTP_X_FORWARDED_FOR\n' >cgi-bin/who
chmod +x cgi-bin/who
nc -ll -p 7 -e cat &
exec httpd -f -p 8080"""


def deploy_web(lab, node, **spec):
    pod = deploy(lab, "web", node, WEB_SERVER)
    lab.apply(manifests.service("default/web", {"app": "web"}, [(80, 8080), 7], **spec))
    return pod


def fetch_from(lab, deployment, host):
    """The web server's answer to a pod, as a list of words; empty if there is none."""
    script = f"timeout 5 wget -qO- http://{host}/cgi-bin/who || true"
    return lab.kubectl("exec", f"deployment/{deployment}", "--", "sh", "-c", script).split()


def node_state(lab, node):
    """Everything of a node that an installation might change."""

    def run(*argv):
        return lab.run(node, *argv).stdout

    folders = ("/etc/cni", "/opt/cni", "/opt/weft", "/run/weft", "/sys/fs/bpf", "/var/log/weft")
    files = lab.run(node, "find", *folders, check=False).stdout
    sysctls = run("sysctl", "--pattern", r"^net\.ipv[46]\.(conf|neigh|ip_)", "--all")
    return {
        "links": run("ip", "-oneline", "link").splitlines(),
        "addresses": run("ip", "-brief", "address").splitlines(),
        "routes": sorted(run("ip", "route", "show", "table", "all").splitlines()),
        "rules": (run("ip", "-4", "rule") + run("ip", "-6", "rule")).splitlines(),
        "neighbours": run("ip", "neighbour", "show", "nud", "permanent").splitlines(),
        "qdiscs": run("tc", "qdisc").splitlines(),
        "programs": run("bpftool", "net").splitlines(),
        "socket programs": run("bpftool", "cgroup", "show", "/sys/fs/cgroup").splitlines(),
        "sysctls": sysctls.splitlines(),
        "files": sorted(files.splitlines()),
        "bpffs": re.findall(r" /sys/fs/bpf ", run("cat", "/proc/self/mountinfo")),
    }


def wait_for_state(lab, node, expected):
    """The kernel releases programs a moment after their pins are gone."""

    def same():
        state = node_state(lab, node)
        changed = {key: set(state[key]) ^ set(expected[key]) for key in state}
        assert state == expected, {key: lines for key, lines in changed.items() if lines}
        return True

    wait_for(same, f"{node} to be as it was")


REGISTRY = f"{plan.CONTROL[0]}:5000"


def start_registry(lab):
    """A real registry on the control host, which the nodes may pull from."""
    config = lab.directory / "registry.json"
    storage = {"filesystem": {"rootdirectory": str(lab.directory / "registry")}}
    config.write_text(json.dumps({"version": 0.1, "storage": storage, "http": {"addr": REGISTRY}}))
    lab.start_daemon("control", "registry", "docker-registry", "serve", config)
    lab.wait_for_daemon(
        "control", "registry", lambda: "listening" in lab.log("control", "registry")
    )
    for node in lab.nodes:
        allow_plain_http(lab, node, REGISTRY)


def allow_plain_http(lab, node, registry):
    folder = lab.path(node, f"/etc/containerd/certs.d/{registry}")
    folder.mkdir(parents=True)
    (folder / "hosts.toml").write_text(f'[host."http://{registry}"]\n')


def copy_to_registry(lab, archive, name):
    target = f"docker://{REGISTRY}/{name}"
    copy = ("skopeo", "copy", "--dest-tls-verify=false", f"oci-archive:{archive}", target)
    lab.run("control", *copy, timeout=300)


class Tofu:
    """OpenTofu on a copy of conf/, in the lab, with the providers that were installed with it."""

    def __init__(self, lab, folder):
        programs.install("deploy")
        self.lab, self.program = lab, programs.find("tofu")
        self.root = shutil.copytree(programs.ROOT / "conf", folder / "conf") / "terraform"
        self.mirror = folder / "providers"

    def __call__(self, module, *argv, check=True):
        command = (self.program, f"-chdir={self.root / module}", argv[0], "-no-color", *argv[1:])
        env = {"TF_CLI_CONFIG_FILE": "/dev/null", "TF_IN_AUTOMATION": "1"}
        return self.lab.run("control", *command, env=env, check=check, timeout=900)

    def init(self, module):
        if not self.mirror.exists():
            installed = Path(self.program).resolve().parents[1] / "plugins"
            vendors = list(installed.glob("*/hashicorp"))
            assert vendors, f"the azurerm and helm providers are not in {installed}"
            needed = self("modules/release", "providers").stdout
            host = re.search(r"provider\[([^/]+)/", needed)[1]
            link = lambda source, target: Path(target).symlink_to(source)  # noqa: E731
            shutil.copytree(vendors[0], self.mirror / host / "hashicorp", copy_function=link)
        self(module, "init", f"-plugin-dir={self.mirror}")


def sandbox(lab, pod):
    """A kubelet's pod as a host of the lab, for the traffic helpers."""
    node = pod["spec"]["nodeName"]
    for path in lab.path(node, "/run/netns").iterdir():
        host = f"{node}:{path.name}"
        if f" {pod['status']['podIP']}/" in lab.run(host, "ip", "address", check=False).stdout:
            return host
    raise AssertionError(f"no sandbox has {pod['status']['podIP']}")
