"""A large cluster in a real API server: written straight into its etcd, and changed through it."""

import base64
import http.client
import ipaddress
import json
from collections.abc import Iterator
from itertools import chain, islice

from weftlab import Lab, LabError, manifests, plan, production
from weftlab.manifests import Object

from . import fleet
from .fleet import PODS_PER_NODE, PODS_PER_SERVICE

# Newer API servers make an object for each Service's address before they are ready.
FLAGS = ["--emulated-version=1.32"]
ETCD_OPERATIONS_MAX = 128
ETCD_FOLDERS = {
    "EndpointSlice": "endpointslices",
    "Namespace": "namespaces",
    "NetworkPolicy": "networkpolicies",
    "Node": "minions",
    "Pod": "pods",
    "RangeAllocation": "ranges",
    "Service": "services/specs",
}


def _endpoint(pod: Object, ready: bool = True) -> Object:
    metadata = pod["metadata"]
    return {
        "addresses": [pod["status"]["podIP"]],
        "conditions": {"ready": ready, "serving": True, "terminating": not ready},
        "nodeName": pod["spec"]["nodeName"],
        "targetRef": {
            "kind": "Pod",
            **{key: metadata[key] for key in ("namespace", "name", "uid")},
        },
    }


def _strip(item: Object) -> Object:
    """Leaves out the bulk that Weft does not read, which the relay never passes on."""
    item["status"].pop("images", None)
    if item["kind"] == "Pod":
        containers = item["spec"]["containers"]
        kept = [{key: c[key] for key in ("name", "image", "ports") if key in c} for c in containers]
        item["spec"] |= {"containers": kept, "volumes": []}
        item["status"] |= {"conditions": [], "containerStatuses": []}
        item["metadata"].pop("managedFields")
    return item


class ApiCluster:
    """For each node 30 pods, two Services of 15 endpoints and one policy."""

    def __init__(self, lab: Lab, nodes: int) -> None:
        self.lab, self.nodes = lab, nodes
        self.releases: dict[int, int] = {}
        self.reports = 0
        lab.stop_daemon("control", "kube-controller-manager")
        sample = production.pod("default", "sample", 0, 0, owned=True)
        lab.api.create(sample)
        name = manifests.name_of(sample)
        lab.patch("Pod", name, {"status": production.pod_status(sample, "10.0.0.1", 0)})
        self.managed_fields = lab.get("Pod", name)["metadata"]["managedFields"]
        lab.api.delete([sample])

    def pod(self, app: int, replica: int, release: int) -> Object:
        """Its node and its age have no pattern, which would flatter the compression."""
        number = app * PODS_PER_SERVICE + replica
        item = production.pod(fleet.namespace_of(app), f"app{app}", release, replica, owned=True)
        uid = production.uid(number, release)
        turn = number // self.nodes
        node = (number * 7919 + int(production.digest(turn)[:6], 16)) % self.nodes
        offset = node * 256 + 2 + turn + PODS_PER_NODE * (release % 8)
        seconds = int(production.digest(app, release)[:5], 16) + int(uid[:2], 16)
        address = str(ipaddress.ip_address("10.0.0.0") + offset)
        item["metadata"] |= {"uid": uid, "creationTimestamp": production.timestamp(seconds)}
        item["metadata"]["managedFields"] = self.managed_fields
        item["spec"]["nodeName"] = production.node_name(node)
        return {**item, "status": production.pod_status(item, address, seconds)}

    def _objects(self, full_size: bool) -> Iterator[Object]:
        size = (lambda item: item) if full_size else _strip
        yield from (size(production.node(number)) for number in range(self.nodes))
        for app in range(self.nodes * PODS_PER_NODE // PODS_PER_SERVICE):
            name = f"{fleet.namespace_of(app)}/app{app}"
            if app % fleet.APPS_PER_NAMESPACE == 0:
                yield manifests.new("Namespace", fleet.namespace_of(app))
            pods = [size(self.pod(app, replica, 0)) for replica in range(PODS_PER_SERVICE)]
            yield from pods
            yield fleet.service(name, app, 8080)
            yield {**fleet.endpoints(name, [], 8080), "endpoints": list(map(_endpoint, pods))}
            if app % 2 == 0:
                yield fleet.policy(name, f"app{app}", f"app{app + 1}", 8080)

    def _allocation(self) -> Object:
        """Without it, the server repairs one Service after another, and may not start in time."""
        base = ipaddress.ip_network(plan.SERVICE_RANGES[0])[1]
        first = int(ipaddress.ip_address(fleet.cluster_ip(0))) - int(base)
        services = self.nodes * PODS_PER_NODE // PODS_PER_SERVICE
        bits = ((1 << services) - 1) << first | 1
        data = base64.b64encode(bits.to_bytes((bits.bit_length() + 7) // 8, "big")).decode()
        item = {"apiVersion": "v1", "kind": "RangeAllocation", "metadata": {"name": "serviceips"}}
        return {**item, "range": plan.SERVICE_RANGES[0], "data": data}

    def fill(self, full_size: bool) -> None:
        def put(item: Object) -> Object:
            name = manifests.name_of(item)
            item["metadata"].setdefault("uid", production.uid(item["kind"], name))
            item["metadata"].setdefault("creationTimestamp", production.timestamp(0))
            texts = {"key": f"/registry/{ETCD_FOLDERS[item['kind']]}/{name}"}
            texts["value"] = json.dumps(item, separators=(",", ":"))
            return {
                "request_put": {k: base64.b64encode(t.encode()).decode() for k, t in texts.items()}
            }

        self.lab.control.stop_api_server()
        operations = map(put, chain([self._allocation()], self._objects(full_size)))
        etcd = http.client.HTTPConnection("localhost")
        etcd.auto_open = 0
        with self.lab.socket("control") as etcd.sock:
            etcd.sock.connect(("127.0.0.1", 2379))
            while batch := list(islice(operations, ETCD_OPERATIONS_MAX // (2 if full_size else 1))):
                etcd.request("POST", "/v3/kv/txn", json.dumps({"success": batch}))
                reply = etcd.getresponse()
                text = reply.read()
                if reply.status != http.HTTPStatus.OK:
                    raise LabError(f"etcd refuses the objects: {text.decode()}")
        self.lab.control.start_api_server(timeout=1800)

    def version(self) -> str:
        return str(
            self.lab.api.request("GET", "/api/v1/nodes?limit=1")["metadata"]["resourceVersion"]
        )

    def _start(self, pod: Object) -> None:
        """As a controller, the scheduler and a kubelet write it."""
        name, address = manifests.name_of(pod), pod["status"]["podIP"]
        metadata = {k: v for k, v in pod["metadata"].items() if k not in ("managedFields", "uid")}
        spec = {key: value for key, value in pod["spec"].items() if key != "nodeName"}
        self.lab.api.create({**pod, "metadata": metadata, "spec": spec, "status": {}})
        binding = {
            "metadata": {"name": metadata["name"]},
            "target": {"name": pod["spec"]["nodeName"]},
        }
        path = f"/api/v1/namespaces/{metadata['namespace']}/pods/{metadata['name']}/binding"
        self.lab.api.request("POST", path, binding)
        for known, ready in ((None, False), (address, False), (address, True)):
            self.lab.patch("Pod", name, {"status": production.pod_status(pod, known, 0, ready)})

    def roll_out(self, app: int) -> None:
        """Replaces each of an app's pods, and has one Node report its status for each."""
        lab, release = self.lab, self.releases.get(app, 0)
        self.releases[app] = release + 1
        pods = [self.pod(app, replica, release) for replica in range(PODS_PER_SERVICE)]
        endpoint_slice = manifests.name_of(
            fleet.endpoints(f"{fleet.namespace_of(app)}/app{app}", [], 8080)
        )

        def publish(*leaving: Object) -> None:
            endpoints = [*map(_endpoint, pods), *leaving]
            lab.patch("EndpointSlice", endpoint_slice, {"endpoints": endpoints})

        for replica, old in enumerate(list(pods)):
            pods[replica] = self.pod(app, replica, release + 1)
            self._start(pods[replica])
            publish(_endpoint(old))
            lab.api.terminate_pod(manifests.name_of(old))
            publish(_endpoint(old, ready=False))
            stopped = production.pod_status(old, old["status"]["podIP"], 1, ready=False)
            lab.patch("Pod", manifests.name_of(old), {"status": {**stopped, "phase": "Succeeded"}})
            lab.api.delete([old])
            publish()
            self.reports += 1
            report = {"conditions": production.node_report(self.reports)}
            lab.patch("Node", production.node_name(self.reports % self.nodes), {"status": report})
