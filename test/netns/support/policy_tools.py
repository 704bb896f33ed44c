"""What the policy tests share."""

import contextlib
import socket
import threading
from urllib.parse import urlencode

from traffic import TIMEOUT, probe, probe_all
from weftlab import manifests, wait_for

CLUSTER_API = "policy.networking.k8s.io/v1alpha2"
EVERY_POD = {"namespaces": {}}
PATIENT = 20


def pods(**labels):
    return {"podSelector": {"matchLabels": labels}}


def block(cidr, *exceptions):
    return {"ipBlock": {"cidr": cidr, "except": list(exceptions)}}


def alone(address):
    return f"{address}/{128 if ':' in address else 32}"


def cluster_policy(name, tier="Admin", priority=10, subject=EVERY_POD, **rules):
    return {
        "apiVersion": CLUSTER_API,
        "kind": "ClusterNetworkPolicy",
        "metadata": {"name": name},
        "spec": {"tier": tier, "priority": priority, "subject": subject, **rules},
    }


def cilium_policy(name, **spec):
    """It is cluster-wide unless the name is NAMESPACE/NAME."""
    kind = "CiliumNetworkPolicy" if "/" in name else "CiliumClusterwideNetworkPolicy"
    return manifests.new(kind, name, spec={"endpointSelector": {}, **spec})


def explain(lab, node, source, destination, port, family=4):
    query = {"from": source, "to": destination, "port": port, "ipv6": str(family == 6).lower()}
    status, body = lab.agent_request(node, "GET", f"/v1/explain?{urlencode(query)}")
    assert status == 200, body
    return body


def policy_status(lab, node="node1"):
    return lab.agent_request(node, "GET", "/v1/status")[1]["modules"]["policy"]


def settle(lab):
    """Returns once the manifest folder is in force.

    An explain request makes an agent read the folder, but it notices a deleted file only later.
    """
    kinds = {
        "networkPolicies": "NetworkPolicy",
        "clusterNetworkPolicies": "ClusterNetworkPolicy",
        "ciliumNetworkPolicies": "CiliumNetworkPolicy",
        "ciliumClusterwideNetworkPolicies": "CiliumClusterwideNetworkPolicy",
    }
    files = {key: len([*lab.manifest_folder.glob(f"lab_{kind}_*")]) for key, kind in kinds.items()}

    def settled(node):
        explain(lab, node, "192.0.2.1", "192.0.2.2", 1)
        return files.items() <= policy_status(lab, node).items()

    wait_for(lambda: all(map(settled, lab.nodes)), "the agents to read the policies")


def enforce(lab, *objects):
    lab.apply(list(objects))
    settle(lab)


def check(lab, allowed=(), denied=()):
    """Each is a list of (host, address, port[, protocol]), tried once."""
    for target in allowed:
        assert probe(lab, *target, timeout=PATIENT), tuple(map(str, target))
    replies = probe_all(lab, list(denied), timeout=0.3)
    for target, reply in zip(denied, replies, strict=True):
        assert reply.outcome == TIMEOUT, tuple(map(str, target))


class DatagramSender:
    """Sends UDP datagrams from one pod to another, and counts those that arrive."""

    def __init__(self, lab, source, target, port):
        self.listener = lab.socket(target, 4, socket.SOCK_DGRAM)
        self.listener.bind(("", port))
        self.socket = lab.socket(source, 4, socket.SOCK_DGRAM)
        self.listener.setblocking(False)
        self.to = target.address(), port
        self.sent = self.received = 0

    def step(self):
        self.socket.sendto(b"x", self.to)
        self.sent += 1
        self.drain()

    def drain(self):
        with contextlib.suppress(BlockingIOError):
            while self.listener.recv(8):
                self.received += 1
        return self.received


@contextlib.contextmanager
def sending_datagrams(lab, target, sources):
    """Sends from every source throughout the block, to catch any moment of a wrong verdict.

    A denied flow has no entry, so each datagram is checked against the policy tables. An allowed
    flow is checked again whenever the agent changes them.
    """
    senders = [
        DatagramSender(lab, source, target, 9000 + index) for index, source in enumerate(sources)
    ]
    done = threading.Event()

    def run():
        while not done.wait(0.0002):
            for sender in senders:
                sender.step()

    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield senders
    finally:
        done.set()
        thread.join()
    for sender in senders:
        lab.defer(sender.listener.close)
        lab.defer(sender.socket.close)


def assert_only_the_first_arrives(senders):
    friend, *others = senders
    assert friend.sent > 50
    wait_for(lambda: friend.drain() == friend.sent, "every allowed datagram", 5)
    assert [sender.drain() for sender in others] == [0, 0]
