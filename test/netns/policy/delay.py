"""Measures how long a new pod, or a new label, takes to be in force on another node.

The clock runs from just before the write to the API server until the first datagram that the
change lets in arrives at a pod on the other node. `make policy-delay` runs this.
"""

import contextlib
import os
import select
import socket
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from policy_tools import pods, policy_status
from weftlab import Lab, Options, wait_for
from weftlab.manifests import network_policy

SAMPLES = 50
PORT = 9000
GAP_S = 0.0002


def delay_ms(lab, source, target, listener, change):
    with contextlib.suppress(BlockingIOError):
        while listener.recv(8):
            pass
    with lab.socket(source, 4, socket.SOCK_DGRAM) as sender, ThreadPoolExecutor(1) as pool:

        def arrival():
            deadline = time.monotonic() + 30
            while not select.select([listener], [], [], GAP_S)[0]:
                assert time.monotonic() < deadline, "the change never came into force"
                sender.sendto(b"x", (target.address(), PORT))
            return time.monotonic()

        arrived = pool.submit(arrival)
        time.sleep(0.02)
        assert not arrived.done(), "a datagram passed before the change"
        start = time.monotonic()
        change()
        return (arrived.result() - start) * 1000


def measure(lab):
    target = lab.add_pod("shop/web", "node1")
    lab.apply(network_policy("shop/in", ingress=[{"from": [pods(app="client")]}]))
    wait_for(lambda: policy_status(lab)["selectedPods"] == 1, "the policy")
    relabel = {"metadata": {"labels": {"app": "client"}}}
    by_status, by_label = [], []
    with lab.socket(target, 4, socket.SOCK_DGRAM) as listener:
        listener.bind(("", PORT))
        listener.setblocking(False)
        for number in range(SAMPLES):
            new = lab.add_pod(f"shop/new{number}", "node2", {"app": "client"}, publish=False)
            old = lab.add_pod(f"shop/old{number}", "node2")
            for source, samples, change in (
                (new, by_status, lambda pod=new: lab.publish_pod(pod)),
                (old, by_label, lambda pod=old: lab.patch("Pod", pod.name, relabel)),
            ):
                samples.append(delay_ms(lab, source, target, listener, change))
    return {"new pod's status": by_status, "new label": by_label}


def main():
    with Lab(Options(control="api"), os.environ.get("WEFT_LAB", "policy-delay")) as lab:
        for name, samples in measure(lab).items():
            median, p90 = statistics.median(samples), statistics.quantiles(samples, n=10)[-1]
            print(f"{name}: median {median:.1f} ms, p90 {p90:.1f} ms, most {max(samples):.1f} ms")


if __name__ == "__main__":
    main()
