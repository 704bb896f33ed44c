"""Made-up objects of the size and variety that a production cluster's have."""

import hashlib
import ipaddress
from datetime import UTC, datetime, timedelta

from . import manifests
from .manifests import Object

NAME_LETTERS = "bcdfghjklmnpqrstvwxz2456789"
EPOCH = datetime(2026, 1, 1, tzinfo=UTC)
TOKEN_FOLDER = "/var/run/secrets/kubernetes.io/serviceaccount"


def digest(*seed: object) -> str:
    return hashlib.sha256(repr(seed).encode()).hexdigest()


def uid(*seed: object) -> str:
    text = digest("uid", *seed)
    return f"{text[:8]}-{text[8:12]}-4{text[13:16]}-a{text[17:20]}-{text[20:32]}"


def suffix(length: int, *seed: object) -> str:
    """Like the random end of a generated name."""
    return "".join(NAME_LETTERS[n % 27] for n in bytes.fromhex(digest(*seed))[:length])


def timestamp(seconds: int) -> str:
    return (EPOCH + timedelta(seconds=seconds)).strftime("%Y-%m-%dT%H:%M:%SZ")


def node_name(number: int) -> str:
    return f"aks-workers-31415926-vmss{number:06x}"


def node_address(number: int) -> str:
    return str(ipaddress.ip_address("10.228.0.4") + number)


def conditions(seconds: int, **states: bool) -> list[Object]:
    changed = timestamp(seconds)
    return [
        {"type": name, "status": str(state), "lastTransitionTime": changed}
        for name, state in states.items()
    ]


def node_report(seconds: int) -> list[Object]:
    states = conditions(0, MemoryPressure=False, DiskPressure=False, PIDPressure=False, Ready=True)
    return [{**state, "lastHeartbeatTime": timestamp(seconds)} for state in states]


def node(number: int) -> Object:
    """With the 50 images that a kubelet reports at most."""
    name, block = node_name(number), f"{ipaddress.ip_address('10.0.0.0') + number * 256}/24"
    labels = {
        "kubernetes.io/hostname": name,
        "kubernetes.io/os": "linux",
        "kubernetes.azure.com/agentpool": "workers",
        "node.kubernetes.io/instance-type": "Standard_D8ds_v5",
        "topology.kubernetes.io/zone": f"westeurope-{number % 3 + 1}",
    }
    images = []
    for position in range(50):
        app = (number + position * 7) % 400
        image = f"registry.example/apps/app{app}"
        names = [f"{image}@sha256:{digest(app)}", f"{image}:1.{app % 9}"]
        images.append({"names": names, "sizeBytes": int(digest(app)[:7], 16)})
    room = {"cpu": "8", "memory": "32863116Ki", "pods": "250", "ephemeral-storage": "311300732Ki"}
    status = {
        "addresses": [{"type": "InternalIP", "address": node_address(number)}],
        "allocatable": room,
        "capacity": room,
        "conditions": node_report(0),
        "images": images,
        "nodeInfo": {"bootID": uid("boot", number), "machineID": digest(number)[:32]},
    }
    spec = {"podCIDR": block, "podCIDRs": [block]}
    return manifests.new("Node", name, labels, spec=spec, status=status)


def _container(name: str, app: str, release: int, variables: int, token: str) -> Object:
    probe = {"httpGet": {"path": "/healthz", "port": 8080}, "periodSeconds": 10}
    return {
        "name": name,
        "image": f"registry.example/apps/{app}-{name}:1.{release}",
        "env": [
            {"name": f"{name.upper()}_SETTING_{n}", "value": f"https://{app}-{n}.internal.example"}
            for n in range(variables)
        ],
        "resources": {"requests": {"cpu": "100m", "memory": "128Mi"}, "limits": {"memory": "1Gi"}},
        "livenessProbe": probe,
        "readinessProbe": probe,
        "securityContext": {"runAsNonRoot": True, "capabilities": {"drop": ["ALL"]}},
        "volumeMounts": [{"name": token, "mountPath": TOKEN_FOLDER, "readOnly": True}],
    }


def pod(namespace: str, app: str, release: int, replica: int, owned: bool = False) -> Object:
    """A Deployment's pod with a sidecar, before it is scheduled.

    Its owner does not exist, so an owned one lasts only where no garbage collector runs.
    """
    template = suffix(10, app, release)
    # The last letter keeps the names of up to 27 replicas apart.
    last = NAME_LETTERS[(int(digest(app)[:4], 16) + replica) % len(NAME_LETTERS)]
    name = f"{app}-{template}-{suffix(4, app, release, replica)}{last}"
    token = f"kube-api-access-{suffix(5, name)}"
    main = _container("main", app, release, 12, token)
    main["ports"] = [{"name": "http", "containerPort": 8080, "protocol": "TCP"}]
    sources = [
        {"serviceAccountToken": {"path": "token", "expirationSeconds": 3607}},
        {"configMap": {"name": "kube-root-ca.crt", "items": [{"key": "ca.crt", "path": "ca.crt"}]}},
    ]
    labels = {
        "app": app,
        "app.kubernetes.io/managed-by": "Helm",
        "app.kubernetes.io/part-of": namespace,
        "app.kubernetes.io/version": f"1.{release}",
        "pod-template-hash": template,
    }
    spec = {
        "containers": [main, _container("proxy", app, release, 6, token)],
        "serviceAccountName": "default",
        "volumes": [{"name": token, "projected": {"sources": sources}}],
    }
    item = manifests.new("Pod", f"{namespace}/{name}", labels, spec=spec)
    owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": f"{app}-{template}"}
    item["metadata"] |= {
        "annotations": {"checksum/config": digest(app, release), "prometheus.io/scrape": "true"},
        "ownerReferences": [{**owner, "uid": uid(app, release), "controller": True}]
        if owned
        else [],
    }
    return item


def pod_status(item: Object, address: str | None, seconds: int, ready: bool = True) -> Object:
    """What the kubelet reports, before the pod has an address or after."""
    started = bool(address)
    running = {"running": {"startedAt": timestamp(seconds)}}
    containers = [
        {
            "name": container["name"],
            "image": container["image"],
            "imageID": f"registry.example/apps@sha256:{digest(container['image'])}",
            "containerID": f"containerd://{digest(item['metadata']['name'], container['name'])}",
            "ready": ready,
            "restartCount": 0,
            "started": started,
            "state": running if started else {"waiting": {"reason": "ContainerCreating"}},
        }
        for container in item["spec"]["containers"]
    ]
    states = {"PodReadyToStartContainers": started, "Initialized": True, "PodScheduled": True}
    status = {
        "phase": "Running" if started else "Pending",
        "conditions": conditions(seconds, **states, Ready=ready, ContainersReady=ready),
        "containerStatuses": containers,
        "startTime": timestamp(seconds),
    }
    return status | ({"podIP": address, "podIPs": [{"ip": address}]} if address else {})
