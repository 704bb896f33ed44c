"""What the tests of flows share."""

import json
import socket
import subprocess

from weftlab import plan, programs, wait_for

# A connection's end is reported when its entries are swept away.
QUICK_ENDS = {
    "connections.tcpClosedTimeout": "1s",
    "connections.datagramTimeout": "2s",
    "connections.sweepInterval": "200ms",
}


def flows(lab, node, *filters):
    return [line["flow"] for line in lab.flows(node, "--all", *filters)]


def wait_for_flow(lab, node, *filters):
    """The newest record that matches."""
    return wait_for(lambda: flows(lab, node, *filters), f"a flow on {node} for {filters}")[-1]


def name_of(end):
    return f"{end['namespace']}/{end['pod_name']}"


def own(lab, pod, deployment):
    """Makes the pod one of a Deployment's."""
    owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "controller": True, "uid": deployment}
    metadata = {
        "labels": {"pod-template-hash": "5d4f"},
        "ownerReferences": [{**owner, "name": f"{deployment}-5d4f"}],
    }
    lab.patch("Pod", pod.name, {"metadata": metadata})


def wait_until_known(lab, *pods):
    """Returns when every agent has heard of these pods' addresses."""
    for node in lab.nodes:
        for pod in pods:
            path = f"/v1/explain?from={pod.address()}&to={pod.address()}&port=1"
            wait_for(
                lambda n=node, p=path, name=pod.name: (
                    name in json.dumps(lab.agent_request(n, "GET", p)[1])
                ),
                f"{node} to know {pod.name}",
            )


def connect(lab, client, server, address, port=80, server_port=80, buffer=None):
    """Both ends of a new connection."""
    family = plan.family_of(address)
    with lab.socket(server, family) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if buffer:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, buffer)
        listener.bind(("", server_port))
        listener.listen()
        listener.settimeout(30)
        near = lab.socket(client, family)
        near.settimeout(30)
        near.connect((address, port))
        far = listener.accept()[0]
    far.settimeout(30)
    lab.defer(near.close)
    lab.defer(far.close)
    return near, far


def lose(lab, host, hook, rule):
    chain = f"chain lose {{ type filter hook {hook} priority -10; {rule} drop; }}"
    lab.run(host, "nft", f"table inet loss {{ {chain}; }}")
    lab.defer(lambda: lab.run(host, "nft", "delete table inet loss"))


def offline(*argv, lines=(), check=True):
    """Runs weft on records, with no agent."""
    text = "".join(json.dumps(line) + "\n" for line in lines)
    command = [programs.BUILD / "weft", *argv, "--input-file", "-"]
    done = subprocess.run(command, input=text, capture_output=True, text=True, timeout=60)
    assert not check or done.returncode == 0, done.stderr
    return done


def pod_end(name, **labels):
    namespace, _, workload = name.partition("/")
    return {
        "namespace": namespace,
        "pod_name": f"{workload}-0",
        "labels": [f"k8s:{key}={value}" for key, value in labels.items()],
        "workloads": [{"name": workload, "kind": "Deployment"}],
    }


def clock(seconds):
    return f"2026-01-31T09:{int(seconds) // 60:02}:{seconds % 60:09.6f}Z"


def record(source, destination, at=0, ports=(40000, 80), start=None, sent=(0, 0), **fields):
    """A flow record as an agent writes it, by default of 10.0.0.1 connecting to 10.0.0.2."""
    start = at if start is None else start
    flow = {
        "time": clock(at),
        "event": "START" if start == at else "UPDATE",
        "verdict": "FORWARDED",
        "IP": {"source": "10.0.0.1", "destination": "10.0.0.2"},
        "l4": {"TCP": {"source_port": ports[0], "destination_port": ports[1]}},
        "source": source,
        "destination": destination,
        "node_name": "node1",
        "traffic_direction": "EGRESS",
        "trace_observation_point": "TO_ENDPOINT",
        "connection": {
            "start_time": clock(start),
            "duration_us": int((at - start) * 1e6),
            "bytes": sent[0],
            "reply_bytes": sent[1],
            "reply_packets": int(sent[1] > 0),
        },
    }
    return {"flow": flow | fields}
