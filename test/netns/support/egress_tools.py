"""What the tests of egress gateways share."""

import contextlib
import time

from overlay import PORT
from traffic import TIMEOUT, Stream, probe, reaches
from weftlab import manifests, wait_for

KIND = "CiliumEgressGatewayPolicy"
EVERYWHERE = ("0.0.0.0/0", "::/0")
FAILOVER_S = 3


def gateway(*nodes, **fields):
    term = {"key": "kubernetes.io/hostname", "operator": "In", "values": list(nodes)}
    return {"nodeSelector": {"matchExpressions": [term]}, **fields}


def egress_policy(name, labels, *gateways, to=EVERYWHERE, **spec):
    spec.setdefault("selectors", [{"podSelector": {"matchLabels": labels}}])
    spec |= {"egressGateways": list(gateways)} if gateways[1:] else {"egressGateway": gateways[0]}
    return manifests.new(KIND, name, spec={"destinationCIDRs": list(to), **spec})


def gateway_states(lab, node, name):
    """By gateway, as that node's agent sees them. None if it lacks the policy."""
    _, status = lab.agent_request(node, "GET", "/v1/status")
    for policy in status["modules"]["egressGateway"]["policies"]:
        if policy["name"] == name:
            return {item["node"]: item["state"] for item in policy["gateways"]}
    return None


def apply_everywhere(lab, policy):
    """Returns once every agent has a policy of that name."""
    lab.apply(policy)
    name = policy["metadata"]["name"]
    for node in lab.nodes:
        wait_for(lambda node=node: gateway_states(lab, node, name) is not None, f"{name} on {node}")


def leaves_from(lab, pod, address, port, source, protocol="tcp"):
    """Probes until the server sees that source."""

    def attempt():
        reply = probe(lab, pod, address, port, protocol, timeout=0.5)
        assert reply.source == source, reply
        return reply

    return wait_for(attempt, f"{pod} to reach {address} from {source}")


def is_silent(lab, pod, address, port):
    return probe(lab, pod, address, port, "udp", timeout=0.2).outcome == TIMEOUT


def by(lab, pod, node, family=4, protocol="tcp"):
    outside, source = lab.address("outside", family), lab.address(node, family)
    return leaves_from(lab, pod, outside, PORT, source, protocol)


@contextlib.contextmanager
def cut_off(lab, node):
    rules = [f"rule add priority 5 {end} {lab.address(node)} blackhole" for end in ("from", "to")]
    lab.configure("fabric", rules)
    try:
        yield
    finally:
        lab.configure("fabric", ["rule del priority 5"] * len(rules))


def spread_pods(lab):
    """Returns a pod of each gateway."""
    apply_everywhere(lab, egress_policy("both", {"app": "both"}, *map(gateway, ("node2", "node3"))))
    pods = [lab.add_pod(f"shop/both{number}", "node1", {"app": "both"}) for number in range(4)]
    healthy = {"node2": "answers", "node3": "answers"}
    wait_for(lambda: gateway_states(lab, "node1", "both") == healthy, "both gateways")
    found = {reaches(lab, pod, lab.address("outside"), PORT).source: pod for pod in pods}
    return found[lab.address("node2")], found[lab.address("node3")]


def fail_over(lab):
    """Returns the seconds from node2's death until its pod's new flows work again."""
    moving, staying = spread_pods(lab)
    outside = lab.address("outside")
    if lab.options.control == "api":
        lab.control.stop_api_server()
        lab.defer(lab.control.start_api_server)
    survivor = Stream(lab, staying, outside, PORT).start(timeout=30)
    with Stream(lab, moving, outside, PORT, "udp") as flow:
        assert flow.exchange(10).source == lab.address("node2")
        with cut_off(lab, "node2"):
            began = time.monotonic()
            wait_for(lambda: not is_silent(lab, moving, outside, PORT), "the failover")
            took = time.monotonic() - began
            wait_for(lambda: flow.exchange(0.3).source == lab.address("node3"), "the flow to move")
            moved = Stream(lab, moving, outside, PORT).start(timeout=30)
    by(lab, moving, "node2")
    assert all(moved.advance()) and all(moved.stop()) and all(survivor.stop())
    assert {reply.source for reply in moved.replies + survivor.replies} == {lab.address("node3")}
    return took
