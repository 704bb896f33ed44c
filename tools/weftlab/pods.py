"""The kubelet's part in a pod's life, for labs that have no kubelet."""

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence

from . import manifests, plan
from .cluster import Cluster
from .cni import Runtime
from .errors import LabError
from .hosts import write_json
from .manifests import Object

POD_NAME = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?/[a-z0-9]([-a-z0-9.]{0,148}[a-z0-9])?"


@dataclasses.dataclass(eq=False)
class Pod:
    name: str
    node: str
    uid: str
    container_id: str
    netns: str = ""
    addresses: list[str] = dataclasses.field(default_factory=list)
    port_mappings: list[Object] = dataclasses.field(default_factory=list)
    result: Object = dataclasses.field(default_factory=dict)

    def __str__(self) -> str:
        return self.name

    def address(self, family: int = 4) -> str:
        return plan.pick(self.addresses, family, self.name)

    @property
    def veth(self) -> str:
        """The name of the link's end on the node."""
        return str(next(end["name"] for end in self.result["interfaces"] if not end.get("sandbox")))


def container_port(port: str | Object) -> Object:
    if isinstance(port, dict):
        return port
    match = re.fullmatch(r"([a-z0-9-]+)=([0-9]{1,5})(?:/(tcp|udp|sctp))?", port, re.IGNORECASE)
    if not match or not 0 < int(match[2]) < 65536:
        raise LabError(f"port {port!r}: expected NAME=NUMBER/PROTOCOL, such as http=80/TCP")
    protocol = (match[3] or "TCP").upper()
    return {"name": match[1], "containerPort": int(match[2]), "protocol": protocol}


class Pods:
    def __init__(self, cluster: Cluster, runtime: Runtime) -> None:
        self.cluster = cluster
        self.runtime = runtime

    def get(self, name: Pod | str) -> Pod:
        return Pod(**self.cluster.pod_record(name))

    def on_node(self, node: str) -> list[Pod]:
        paths = (self.cluster.directory / "pods").glob("*.json")
        pods = [self.get(path.stem.replace("_", "/")) for path in paths]
        return [pod for pod in pods if pod.node == node]

    def add(
        self,
        name: str,
        node: str,
        labels: Mapping[str, str] | None = None,
        ports: Sequence[str | Object] = (),
        annotations: Mapping[str, str] | None = None,
        host_network: bool = False,
        ready: bool = True,
        publish: bool = True,
    ) -> Pod:
        self._check_new(name, node)
        declared = [container_port(port) for port in ports]
        container = {"name": "main", "image": "lab.test/pause:1", "ports": declared}
        spec = {"nodeName": node, "hostNetwork": host_network, "containers": [container]}
        item = manifests.new("Pod", name, labels, spec=spec)
        if annotations:
            item["metadata"]["annotations"] = dict(annotations)
        self.cluster.objects.apply([item])

        uid = self.cluster.get("Pod", name)["metadata"]["uid"]
        pod = Pod(name, node, uid, os.urandom(32).hex())
        pod.port_mappings = [
            {**port, "protocol": port.get("protocol", "TCP").lower()}
            for port in declared
            if port.get("hostPort")
        ]
        try:
            self._connect(pod, host_network)
        except LabError:
            self._release(pod)
            raise
        write_json(self.cluster.pod_file(name), dataclasses.asdict(pod))
        self.cluster.defer(lambda: self.delete(name), self.cluster.pod_file(name).exists)
        if publish:
            self.publish(pod, ready)
        return pod

    def _check_new(self, name: str, node: str) -> None:
        if self.cluster.options.control == "kubelet":
            raise LabError("this lab has real kubelets: create pods with `apply` or `kubectl`")
        if not re.fullmatch(POD_NAME, name):
            raise LabError(f"pod {name!r}: expected NAMESPACE/NAME, in lower case")
        if node not in self.cluster.nodes:
            raise LabError(f"no node {node!r}: expected one of {', '.join(self.cluster.nodes)}")
        if self.cluster.pod_file(name).exists():
            raise LabError(f"pod {name} already exists")

    def _connect(self, pod: Pod, host_network: bool) -> None:
        if host_network or self.cluster.options.dataplane == "none":
            pod.addresses = self.cluster.addresses(pod.node)
            return
        pod.netns = self.runtime.add_sandbox(pod.node, f"cni-{pod.container_id[:16]}")
        if not self.cluster.options.pod_dad:
            for host in (pod.node, f"{pod.node}:{os.path.basename(pod.netns)}"):
                self.cluster.sysctl(host, {"ipv6/conf/default/accept_dad": 0})
        pod.result = self._chain(pod, "ADD")
        addresses = [entry["address"].partition("/")[0] for entry in pod.result["ips"]]
        pod.addresses = sorted(addresses, key=plan.family_of)

    def _chain(self, pod: Pod, command: str) -> Object:
        namespace, name = pod.name.split("/")
        args = {
            "IgnoreUnknown": "1",
            "K8S_POD_NAMESPACE": namespace,
            "K8S_POD_NAME": name,
            "K8S_POD_INFRA_CONTAINER_ID": pod.container_id,
            "K8S_POD_UID": pod.uid,
        }
        capabilities = {"portMappings": pod.port_mappings} if pod.port_mappings else {}
        sandbox = pod.container_id, pod.netns
        return self.runtime.chain(pod.node, command, sandbox, args, capabilities, pod.result)

    def publish(self, pod: Pod, ready: bool = True) -> None:
        node = self.cluster.addresses(pod.node)
        status = {
            "phase": "Running",
            "podIP": pod.addresses[0],
            "podIPs": [{"ip": address} for address in pod.addresses],
            "hostIP": node[0],
            "hostIPs": [{"ip": address} for address in node],
            "conditions": [{"type": "Ready", "status": str(ready)}],
        }
        self.cluster.patch("Pod", pod.name, {"status": status})

    def set_ready(self, pod: Pod | str, ready: bool) -> None:
        self.publish(self.get(pod), ready)

    def terminate(self, pod: Pod | str) -> None:
        self.cluster.objects.terminate_pod(str(pod))

    def delete(self, name: Pod | str) -> None:
        pod = self.get(name)
        if pod.netns:
            self._chain(pod, "DEL")
        self.forget(pod)

    def forget(self, pod: Pod) -> None:
        """Removes a pod without a DEL."""
        self.cluster.pod_file(pod).unlink()
        self._release(pod)

    def _release(self, pod: Pod) -> None:
        if pod.netns:
            self.runtime.remove_sandbox(pod.node, os.path.basename(pod.netns))
        self.cluster.objects.delete([manifests.new("Pod", pod.name)])
