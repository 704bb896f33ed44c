"""A whole lab: bringing it up, changing its nodes, and the names that tests call."""

import dataclasses
import functools
import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import cgroups, control_plane, manifests, plan, programs
from .agents import Agents
from .balancer import LoadBalancer
from .cluster import Cluster
from .cni import Runtime
from .errors import LabError
from .hosts import Argument, write_json
from .kube_proxy import KubeProxy
from .manifests import Object
from .options import PROXY_MODES, Options
from .pods import Pods
from .wait import wait_for

if TYPE_CHECKING:
    from .kubelet import Kubelets

CILIUM_CRDS = Path(__file__).resolve().parents[2] / "conf/helm/weft/cilium-crds"

# As on an AKS node image.
NODE_SYSCTLS = {
    "ipv4/ip_forward": 1,
    "ipv4/conf/all/rp_filter": 1,
    "ipv4/conf/default/rp_filter": 1,
    "ipv4/conf/all/send_redirects": 0,
    "ipv4/conf/default/send_redirects": 0,
    "ipv6/conf/all/forwarding": 1,
    "ipv6/conf/default/accept_ra": 0,
}


def require_root() -> None:
    if os.geteuid():
        raise LabError("the lab makes namespaces and loads BPF programs, so it must run as root")


class Lab(Cluster):
    def __init__(self, options: Options | None = None, name: str | None = None) -> None:
        super().__init__(options, name)
        self.runtime = runtime = Runtime(self)
        self.pods = pods = Pods(self, runtime)
        self.agents = agents = Agents(self)
        self.kube_proxy = KubeProxy(self)

        self.cni = runtime.call
        self.add_sandbox, self.remove_sandbox = runtime.add_sandbox, runtime.remove_sandbox
        self.pod, self.add_pod, self.delete_pod = pods.get, pods.add, pods.delete
        self.publish_pod, self.set_ready = pods.publish, pods.set_ready
        self.terminate_pod = pods.terminate
        self.start_agent, self.restart_agent = agents.start, agents.restart
        self.stop_agent, self.kill_agent = agents.stop, agents.kill
        self.agent_log, self.agent_pid, self.agent_request = agents.log, agents.pid, agents.request
        self.weft, self.flows, self.metrics = agents.weft, agents.flows, agents.metrics

    @functools.cached_property
    def kubelets(self) -> "Kubelets":
        from .kubelet import Kubelets

        return Kubelets(self)

    def __enter__(self) -> "Lab":
        self.up()
        return self

    def __exit__(self, *_: object) -> None:
        self.down()

    def up(self) -> None:
        """Returns once the cluster is ready. A failure leaves nothing behind."""
        self.options.validate()
        require_root()
        if cgroups.is_populated(self.cgroup):
            raise LabError(f"lab {self.name} is already up: run `tools/lab down`, or set WEFT_LAB")
        self.prepare_programs()
        self.down()
        try:
            self._create()
        except BaseException:
            self.down()
            raise

    def down(self) -> None:
        self.api.close()
        super().down()

    def prepare_programs(self) -> None:
        needs = {
            "lab": True,
            "build": self.options.dataplane == "weft",
            "kubernetes": self.options.control != "files",
            "kubelet": self.options.control == "kubelet",
            "kube-proxy": self.options.proxy_mode,
        }
        programs.install(*(group for group, needed in needs.items() if needed))
        if self.options.dataplane == "weft":
            programs.make("all")

    def _create(self) -> None:
        options = self.options
        self.directory.mkdir(mode=0o700, parents=True)
        (self.directory / "pods").mkdir()
        write_json(self.options_file, dataclasses.asdict(options))
        self.fabric.create()
        self.add_host("outside", options.families(plan.OUTSIDE))
        self.add_host(control_plane.HOST, options.families(plan.CONTROL))
        if options.control == "files":
            self.manifest_folder.mkdir()
            self.apply(manifests.new("Namespace", "default"))
        else:
            self.control.start()
            if options.cilium_crds:
                self.install_cilium_crds()
        nodes = [f"node{number + 1}" for number in range(options.nodes)]
        for node in nodes:
            self._create_node(node, {})
        self._start_nodes(nodes)
        self.fabric.wait_for_platform()
        if options.control != "files":
            self.control.wait_for_controllers()
        if options.control == "kubelet" and options.install:
            if options.dataplane == "weft":
                self.kubelets.install()
            if options.dataplane != "none":
                self.kubelets.start_dns()

    def install_cilium_crds(self) -> None:
        """Applies the chart's definitions, and returns once their kinds are served."""
        for path in sorted(CILIUM_CRDS.glob("*.yaml")):
            (definition,) = manifests.read(path.read_text())
            self.api.apply([definition])
            wait_for(functools.partial(self.api.answers, f"/apis/cilium.io/v2/{path.stem}"))

    def add_host(self, name: str, addresses: Sequence[str]) -> None:
        """A machine on the VNet that is not a node."""
        self.create_host(name)
        self.fabric.connect(name, list(addresses))
        self.defer(lambda: self._unplug(name))

    def _unplug(self, host: str) -> None:
        for path in list((self.directory / host).glob("*.nic")):
            self.fabric.disconnect(host, path.stem)
        self.remove_host(host)

    def _create_node(self, node: str, labels: Mapping[str, str]) -> None:
        options = self.options
        self.create_host(node, node=True)
        self.sysctl(node, NODE_SYSCTLS)
        self.fabric.connect(node, options.families(plan.node_addresses(node)))
        self.objects.apply([self._node_object(node, labels)])
        if options.dataplane in PROXY_MODES:
            self.kube_proxy.install_network(node)
        if options.dataplane == "weft" and options.ipam == "vnet":
            self._stock(node, "eth0")
        if options.dataplane == "weft" and options.control != "kubelet":
            self.agents.install_plugin(node)

    def _stock(self, node: str, nic: str) -> None:
        count = self.options.vnet_addresses
        for family in self.families if count else []:
            self.fabric.assign(node, *plan.vnet_pod_addresses(node, family, count, nic), nic=nic)

    def add_pod_nic(self, node: str) -> None:
        """Gives a node eth1, in the pod subnet, with as many secondary addresses as eth0 got."""
        self.fabric.connect(node, self.options.families(plan.pod_nic_addresses(node)), "eth1")
        self._stock(node, "eth1")

    def _node_object(self, node: str, labels: Mapping[str, str]) -> Object:
        options = self.options
        labels = {"kubernetes.io/hostname": node, "kubernetes.io/os": "linux", **labels}
        item = manifests.new("Node", node, labels)
        routed = options.control == "files" and options.ipam == "overlay"
        if options.pod_cidrs or routed or options.dataplane in PROXY_MODES:
            blocks = options.families(plan.pod_blocks(node))
            item["spec"] = {"podCIDR": blocks[0], "podCIDRs": blocks}
        if options.control != "kubelet":
            ready = {"type": "Ready", "status": "True"}
            item["status"] = {"addresses": self._node_addresses(node), "conditions": [ready]}
        return item

    def _node_addresses(self, node: str) -> list[Object]:
        internal = [{"type": "InternalIP", "address": entry} for entry in self.addresses(node)]
        return [*internal, {"type": "Hostname", "address": node}]

    def _start_nodes(self, nodes: list[str]) -> None:
        options = self.options
        if options.dataplane in PROXY_MODES:
            self.kube_proxy.join_tunnels()
        # kube-proxy comes first, as it does on AKS.
        for node in nodes if options.proxy_mode else []:
            self.kube_proxy.start(node, wait=False)
        for node in nodes if options.proxy_mode else []:
            self.kube_proxy.wait_until_ready(node)
        if options.control == "kubelet":
            for node in nodes:
                self.kubelets.start_node(node)
        elif options.dataplane == "weft" and options.install:
            for node in nodes:
                self.agents.start(node, wait=False)
            for node in nodes:
                self.agents.wait_until_ready(node)

    def add_node(self, labels: Mapping[str, str] | None = None) -> str:
        names = (f"node{number + 1}" for number in range(plan.MAX_NODES))
        node = next(name for name in names if not self.has_host(name))
        self.defer(lambda: self.remove_node(node), lambda: self.has_host(node))
        self._create_node(node, labels or {})
        self._start_nodes([node])
        return node

    def remove_node(self, node: str) -> None:
        """As when a VM is deleted: nothing on it gets to clean up."""
        for pod in self.pods.on_node(node):
            self.pods.forget(pod)
        self._unplug(node)
        self.objects.delete([manifests.new("Node", node)])

    def readdress_node(self, node: str, *addresses: str) -> None:
        """Changes the node's address in the families given, and says so in its Node."""
        old = self.addresses(node)
        self.defer(lambda: self.readdress_node(node, *old), lambda: self.has_host(node))
        by_family = {plan.family_of(address): address for address in (*old, *addresses)}
        self.fabric.set_addresses(node, list(by_family.values()))
        self.patch("Node", node, {"status": {"addresses": self._node_addresses(node)}})
        if self.options.dataplane in PROXY_MODES:
            self.kube_proxy.join_tunnels()

    def load_balancer(self, service: str, floating: bool = True) -> LoadBalancer:
        return LoadBalancer(self, service, floating)

    def spawn(self, host: object, *argv: Argument, **popen: Any) -> subprocess.Popen[str]:
        child = super().spawn(host, *argv, **popen)
        self.defer(child.wait)
        self.defer(child.kill)
        return child
