"""The Kubernetes Events by which an operator hears of trouble with pods and the conflist."""

import pytest

from weftlab import manifests, wait_for

pytestmark = pytest.mark.lab(control="api", nodes=1)


def warning(lab, reason):
    """The kind and name of what it is about, and its message."""
    path = f"/api/v1/events?fieldSelector=reason={reason}"
    (event,) = wait_for(lambda: lab.api.request("GET", path)["items"], reason, timeout=120)
    assert event["type"] == "Warning"
    return event["involvedObject"]["kind"], event["involvedObject"]["name"], event["message"]


@pytest.mark.slow
def test_a_pod_of_an_earlier_cni(lab):
    """The agent counts them twice a minute."""
    spec = {"nodeName": "node1", "containers": [{"name": "app", "image": "app"}]}
    status = {"phase": "Running", "podIP": "10.9.0.5", "podIPs": [{"ip": "10.9.0.5"}]}
    lab.add_pod("shop/ours", "node1")
    lab.apply(manifests.new("Pod", "shop/old", spec=spec, status=status))
    kind, name, message = warning(lab, "UnmanagedPods")
    assert (kind, name) == ("Node", "node1")
    assert "shop/old" in message
    assert "shop/ours" not in message


def test_an_annotation_that_is_neither_true_nor_false(lab):
    lab.add_pod("shop/fine", "node1", annotations={"weft.io/service-translation": "false"})
    lab.add_pod("shop/mesh", "node1", annotations={"weft.io/service-translation": "off"})
    assert warning(lab, "InvalidAnnotation") == (
        "Pod",
        "mesh",
        'weft.io/service-translation is "off", not "true" or "false", so Services are translated',
    )


def test_a_conflist_that_sorts_first(lab):
    for name in ("00-notes.txt", "01-other.conflist", "10-later.conflist"):
        path = lab.path("node1", f"/etc/cni/net.d/{name}")
        path.write_text("{}")
        lab.defer(path.unlink)
    assert warning(lab, "ConflistOutranked") == (
        "Node",
        "node1",
        "/etc/cni/net.d/01-other.conflist outranks 05-weft.conflist, "
        "so the runtime uses it for new pods",
    )


def test_a_conflist_that_cannot_be_written(lab):
    obstacle = lab.path("node1", "/etc/cni/blocked")
    obstacle.touch()
    lab.restart_agent("node1", {"cni.confDir": "/etc/cni/blocked/net.d"})
    assert warning(lab, "ConflistNotWritten") == (
        "Node",
        "node1",
        "cannot write /etc/cni/blocked/net.d/05-weft.conflist: Not a directory",
    )
    obstacle.unlink()
    wait_for((obstacle / "net.d/05-weft.conflist").exists, "the conflist")
