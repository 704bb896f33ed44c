"""What the Service tests share."""

import contextlib
import itertools

from traffic import serve
from weftlab import manifests, plan, wait_for

PORT = 80
TARGET = 8080
BOTH = [(PORT, TARGET, "TCP"), (PORT, TARGET, "UDP")]

READY = {"ready": True}
DRAINING = {"ready": False, "serving": True, "terminating": True}
STOPPED = {"ready": False, "serving": False, "terminating": True}

_numbers = itertools.count(1)


@contextlib.contextmanager
def client_and_servers(lab):
    """Four servers, a1 and a2 on node1 and b1 and b2 on node2, and a client on node1."""
    made = {"client": lab.add_pod("shop/client", "node1")}
    with lab.scope():
        for name, node in {"a1": "node1", "a2": "node1", "b1": "node2", "b2": "node2"}.items():
            made[name] = lab.add_pod(f"shop/{name}", node)
            serve(lab, made[name], TARGET)
        yield made


def new_name():
    """No two tests share a Service's name, so none can match a previous test's Service."""
    return f"shop/web{next(_numbers)}"


def service(name, ports=BOTH, selector=None, **spec):
    return manifests.service(name, selector, ports, ipFamilyPolicy="PreferDualStack", **spec)


def slices(lab, name, backends, ports=BOTH, suffix=""):
    """A backend is a host, or (host, conditions[, more fields of its endpoint])."""
    items = []
    for family in lab.families:
        endpoints = []
        for backend in backends:
            host, conditions, *more = backend if isinstance(backend, tuple) else (backend, READY)
            endpoint = {"addresses": [lab.address(host, family)], "conditions": conditions}
            if node := getattr(host, "node", host if host in lab.nodes else None):
                endpoint["nodeName"] = node
            endpoints.append({**endpoint, **(more[0] if more else {})})
        item = manifests.endpoint_slice(f"{name}-v{family}{suffix}", name, endpoints, ports)
        items.append({**item, "addressType": f"IPv{family}"})
    return items


def listed(lab, node, name):
    """The Service as `weft services` has it, or None."""
    namespace, _, short = name.partition("/")
    status, body = lab.agent_request(
        node, "GET", f"/v1/services?namespace={namespace}&name={short}"
    )
    assert status == 200, body
    return next(iter(body["services"]), None)


def wait_for_backends(lab, name, hosts, port=TARGET):
    """Waits until every node sends the Service's ClusterIPs to exactly these hosts."""

    def programmed():
        for node in lab.nodes:
            entry = listed(lab, node, name)
            assert entry
            for frontend in entry["frontends"]:
                family = plan.family_of(frontend["address"])
                wanted = {plan.with_port(lab.address(host, family), port) for host in hosts}
                assert frontend["type"] != "ClusterIP" or set(frontend["backends"]) == wanted
        return True

    wait_for(programmed, f"the backends of {name}")


def expose(lab, name, backends, ports=BOTH, **spec):
    """Makes a Service without a selector, and waits for it on every node."""
    lab.apply([service(name, ports, **spec), *slices(lab, name, backends, ports)])
    wait_for_backends(lab, name, backends, ports[0][1])


def wait_for_frontend(lab, name, address):
    def programmed():
        return all(
            any(entry["address"] == address for entry in listed(lab, node, name)["frontends"])
            for node in lab.nodes
        )

    wait_for(programmed, f"{name} at {address}")


def balance(lab, name, *pool, floating=True):
    """Puts the lab's load balancer in front of a Service, and waits for its addresses."""
    balancer = lab.load_balancer(name, floating)
    if pool:
        balancer.use(*pool)
    wait_for_frontend(lab, name, balancer.address())
    return balancer


def node_port(lab, name, protocol="tcp"):
    ports = lab.get("Service", name)["spec"]["ports"]
    return next(port["nodePort"] for port in ports if port["protocol"] == protocol.upper())
