"""What `--control kubelet` adds: containerd and a kubelet on each node, the chart, and CoreDNS."""

import shutil
from pathlib import Path
from typing import TYPE_CHECKING

import yaml

from . import plan, programs, wireguard
from .errors import LabError
from .hosts import Argument, write_json
from .manifests import Object
from .wait import wait_for

if TYPE_CHECKING:
    from .lab import Lab

CHART = programs.ROOT / "conf/helm/weft"
IMAGES = programs.BUILD / "images"
SOCKET = "/run/containerd/containerd.sock"

# Sleeps unless a pod gives a command, so it is the sandbox's image too.
BUSYBOX = "lab.test/busybox:1"

CONTAINERD_CONFIG = f"""version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{BUSYBOX}"
# The machine may keep the cgroup controllers to itself, and may not allow negative OOM scores.
disable_cgroup = true
restrict_oom_score_adj = true
disable_apparmor = true
[plugins."io.containerd.grpc.v1.cri".registry]
config_path = "/etc/containerd/certs.d"
"""

# The kubelet insists on these machine-wide values. It is shown files that hold them instead.
KERNEL_SETTINGS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1000000,
    "kernel/keys/root_maxbytes": 25000000,
}


class Kubelets:
    def __init__(self, lab: "Lab") -> None:
        self.lab = lab

    def start_node(self, node: str) -> None:
        programs.make("lab-images")
        self._start_containerd(node)
        for name in ("busybox", "coredns"):
            self.load_image(IMAGES / f"{name}.tar", f"lab.test/{name}", node)
        if (self.lab.directory / "values.json").exists():
            self.load_image(IMAGES / "weft.tar", "lab.test/weft", node)
        self._start_kubelet(node)

    def _start_containerd(self, node: str) -> None:
        config = self.lab.directory / node / "containerd.toml"
        config.write_text(CONTAINERD_CONFIG)
        shutil.copy("/usr/lib/cni/loopback", self.lab.path(node, "/opt/cni/bin"))
        self.lab.start_daemon(node, "containerd", "containerd", "--config", config)
        self.lab.wait_for_daemon(node, "containerd", self.lab.path(node, SOCKET).exists)

    def _start_kubelet(self, node: str) -> None:
        lab, home = self.lab, self.lab.directory / node
        for name, value in KERNEL_SETTINGS.items():
            mask = home / name.replace("/", ".")
            mask.write_text(f"{value}\n")
            lab.run(node, "mount", "--bind", mask, f"/proc/sys/{name}")

        pki = lab.control.pki
        config = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "containerRuntimeEndpoint": f"unix://{SOCKET}",
            "authentication": {"x509": {"clientCAFile": pki / "ca.crt"}},
            "tlsCertFile": pki / f"{node}.crt",
            "tlsPrivateKeyFile": pki / f"{node}.key",
            "cgroupsPerQOS": False,
            "enforceNodeAllocatable": [],
            "oomScoreAdj": 0,
            "protectKernelDefaults": True,
            "failSwapOn": False,
            "makeIPTablesUtilChains": False,
            "imageGCHighThresholdPercent": 100,
            "evictionHard": {"nodefs.available": "0%"},
            "volumePluginDir": "/var/lib/kubelet/volumeplugins",
            "nodeStatusUpdateFrequency": "2s",
            "clusterDomain": "cluster.local",
            "clusterDNS": [plan.CLUSTER_DNS],
        }
        write_json(home / "kubelet.json", config)
        self._run_kubelet(node)

    def restart(self, node: str) -> None:
        """The node's containers keep running."""
        self.lab.stop_daemon(node, "kubelet")
        self._run_kubelet(node)

    def _run_kubelet(self, node: str) -> None:
        lab, home = self.lab, self.lab.directory / node
        addresses = lab.addresses(node)
        subject = f"/O=system:nodes/CN=system:node:{node}"
        kubeconfig = lab.control.issue(node, subject, *(f"IP:{a}" for a in addresses))
        lab.start_daemon(
            *(node, "kubelet", programs.find("kubelet"), "--config", home / "kubelet.json"),
            *("--kubeconfig", kubeconfig, "--node-ip", ",".join(addresses)),
            *("--hostname-override", node),
        )
        lab.wait_for_daemon(node, "kubelet", lambda: self._has_reported(node))

    def _has_reported(self, node: str) -> bool:
        status = self.lab.get("Node", node).get("status", {})
        return bool(status.get("nodeInfo", {}).get("containerRuntimeVersion"))

    def readiness(self, node: str) -> Object:
        """The Node's Ready condition."""
        conditions = self.lab.get("Node", node)["status"]["conditions"]
        return next(condition for condition in conditions if condition["type"] == "Ready")

    def load_image(self, archive: Path, repository: str, *nodes: str) -> None:
        """Imports an OCI archive under its own tag, on the given nodes or on all."""
        for node in nodes or self.lab.nodes:
            self.ctr(node, "images", "import", "--base-name", repository, archive)

    def ctr(self, node: str, *argv: Argument) -> str:
        return self.lab.run(node, "ctr", "-n", "k8s.io", *argv, timeout=300).stdout

    def values(self) -> Object:
        """The chart's values for this lab."""
        options = self.lab.options
        config: Object = {}
        for key, text in options.settings.items():
            *sections, name = key.split(".")
            section = config
            for word in sections:
                section = section.setdefault(word, {})
            section[name] = yaml.safe_load(text)
        return {
            "image": {"repository": "lab.test/weft"},
            "apiServer": f"{plan.CONTROL[0]}:{plan.API_PORT}",
            "podCIDRs": options.pod_ranges,
            "config": {"ipam": options.ipam, **config},
            "agent": {"minReadySeconds": 1},
        }

    def install(self, *arguments: Argument) -> None:
        """Builds the image, and installs or upgrades the release with more Helm arguments."""
        encrypts = self.lab.options.settings.get("encryption") == "wireguard"
        if encrypts and not wireguard.is_in_kernel(self.lab, "control"):
            raise LabError(
                "this kernel has no WireGuard, and pods get no stand-in: use --control api"
            )
        programs.make("image")
        self.load_image(IMAGES / "weft.tar", "lab.test/weft")
        values = self.lab.directory / "values.json"
        write_json(values, self.values())
        try:
            self.helm("upgrade", "--install", "weft", CHART, "-f", values, "--wait", *arguments)
        except LabError as error:
            pods = self.lab.kubectl("-n", "kube-system", "describe", "pods")
            raise LabError(f"{error}\n{pods}") from None
        self.wait_until_ready()

    def helm(self, *argv: Argument) -> str:
        helm = (programs.find("helm"), "--namespace", "kube-system")
        env = self.lab.control.client_environment()
        return self.lab.run("control", *helm, *argv, env=env, timeout=900).stdout

    def wait_until_ready(self) -> None:
        def ready() -> bool:
            return all(self.readiness(node)["status"] == "True" for node in self.lab.nodes)

        wait_for(ready, "the nodes to be Ready", 300)

    def add_dns(self) -> None:
        """As on AKS, its pods may be there before any network plugin is."""
        self.lab.apply(Path(__file__).with_name("coredns.yaml").read_text())

    def start_dns(self) -> None:
        self.add_dns()
        self.wait_for_deployment("kube-system/coredns")

    def wait_for_deployment(self, name: str) -> None:
        def available() -> bool:
            item = self.lab.api.request(
                "GET", "/apis/apps/v1/namespaces/{}/deployments/{}".format(*name.split("/"))
            )
            return bool(item["status"].get("availableReplicas") == item["spec"]["replicas"])

        wait_for(available, f"Deployment {name} to be available", 300)
