"""The Leases by which nodes claim address blocks."""

import ipaddress

from weftlab import wait_for

LEASES = "/apis/coordination.k8s.io/v1/leases?labelSelector=weft.io/block"


def leases(lab, node=None):
    items = lab.api.request("GET", LEASES)["items"]
    return [item for item in items if node in (None, item["spec"]["holderIdentity"])]


def block_of(lease):
    notes = lease["metadata"]["annotations"]
    pod_range, length = ipaddress.ip_network(notes["weft.io/range"]), notes["weft.io/block-size"]
    size = 1 << (pod_range.max_prefixlen - int(length))
    return f"{pod_range[size * int(lease['metadata']['name'].split('-')[2])]}/{length}"


def lease_for(lab, node, address):
    address = ipaddress.ip_address(address)
    held = (item for item in leases(lab, node) if address in ipaddress.ip_network(block_of(item)))
    return next(held, None)


def folder(lease):
    return f"/apis/coordination.k8s.io/v1/namespaces/{lease['metadata']['namespace']}/leases"


def delete(lab, lease):
    lab.api.request("DELETE", f"{folder(lease)}/{lease['metadata']['name']}")


def claim(lab, like, name, holder, **annotations):
    """Creates a Lease as another node would."""
    metadata = {key: like["metadata"][key] for key in ("namespace", "labels", "annotations")}
    metadata |= {"name": name, "annotations": metadata["annotations"] | annotations}
    lease = {"metadata": metadata, "spec": {"holderIdentity": holder}}
    return lab.api.request("POST", folder(like), lease)


def wait_for_event(lab, reason, name):
    path = f"/api/v1/events?fieldSelector=reason={reason},involvedObject.name={name}"
    return wait_for(lambda: lab.api.request("GET", path)["items"], reason)[0]["message"]
