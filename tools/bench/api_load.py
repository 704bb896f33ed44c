"""The bytes that a watching agent is sent, for objects made by real kubelets and controllers."""

import json

from weftlab import Lab, manifests, wait_for
from weftlab.kubelet import BUSYBOX
from weftlab.manifests import Object

from . import fleet
from .results import Section
from .session import Session, say

KINDS = {
    "Node": "/api/v1/nodes",
    "Pod": "/api/v1/namespaces/load/pods",
    "Service": "/api/v1/namespaces/load/services",
    "EndpointSlice": "/apis/discovery.k8s.io/v1/namespaces/load/endpointslices",
}


def _deployment(release: str) -> Object:
    labels = {"app": "web"}
    container = {
        "name": "web",
        "image": BUSYBOX,
        "ports": [{"name": "http", "containerPort": 8080}],
        "env": [{"name": "RELEASE", "value": release}],
        "resources": {"requests": {"cpu": "1m", "memory": "1Mi"}},
    }
    template = {
        "metadata": {"labels": labels},
        "spec": {"containers": [container], "terminationGracePeriodSeconds": 1},
    }
    spec = {"replicas": fleet.PODS_PER_SERVICE, "selector": {"matchLabels": labels}}
    return manifests.new("Deployment", "load/web", spec={**spec, "template": template})


def _roll_out(lab: Lab, release: str) -> None:
    lab.apply(_deployment(release))

    def is_settled() -> bool:
        states = [
            (pod["spec"]["containers"][0]["env"][0]["value"], pod["status"]["phase"])
            for pod in lab.api.request("GET", KINDS["Pod"])["items"]
        ]
        return states == [(release, "Running")] * fleet.PODS_PER_SERVICE

    wait_for(is_settled, f"release {release} to roll out", 300)


def _event_sizes(lab: Lab, kind: str, version: str = "0") -> list[int]:
    """Of the events since a version. From version 0 there is one for each object."""
    query = f"?watch=1&timeoutSeconds=1&resourceVersion={version}"
    lines = lab.api.read(KINDS[kind] + query).splitlines(keepends=True)
    return [len(line) for line in lines if json.loads(line)["type"] != "ERROR"]


def run(session: Session) -> Section:
    section = Section("api-load", "What the API server sends to each watching agent")
    say("rolling out a Deployment on real kubelets")
    with session.lab("load", control="kubelet") as lab:
        lab.apply(manifests.service("load/web", {"app": "web"}, [(80, "http")]))
        _roll_out(lab, "1")
        for kind in KINDS:
            section.add(f"One {kind} event", "bytes", _event_sizes(lab, kind))
        version = lab.api.request("GET", KINDS["Pod"])["metadata"]["resourceVersion"]
        _roll_out(lab, "2")
        for kind in ("Pod", "EndpointSlice"):
            sizes, name = _event_sizes(lab, kind, version), f"{kind} events for a replaced pod"
            section.add(name, "events", [len(sizes) / fleet.PODS_PER_SERVICE])
            section.add(f"{name}, in all", "bytes", [sum(sizes) / fleet.PODS_PER_SERVICE])
    return section
