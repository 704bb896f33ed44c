"""How close a TCP stream comes to a bandwidth limit, and what it costs a request beside it."""

import contextlib
import socket
import statistics
import threading
import time
from collections.abc import Callable, Iterator

from weftlab import Lab, plan

from .results import Section
from .session import Session, say

RATES_MBIT = (1, 10, 100, 1000)
STREAM_PORT, REQUEST_PORT = 5201, 5202
SETTLE_S, STREAM_S, REQUESTS_S = 1, 3, 1
REQUEST_PAUSE_S = 0.02
PATIENCE_S = 60
CHUNK = 1 << 18
TCP_CONGESTION = 13


class Connection:
    """Both ends of a TCP connection. `frontend` is what the client calls, if not the server."""

    def __init__(
        self,
        lab: Lab,
        client: object,
        server: object,
        port: int,
        frontend: tuple[str, int] | None = None,
    ) -> None:
        target = frontend or (lab.address(server), port)
        family = plan.family_of(target[0])
        with lab.socket(server, family) as listener:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(("", port))
            listener.listen()
            listener.settimeout(PATIENCE_S)
            self.client = lab.socket(client, family)
            self.client.settimeout(PATIENCE_S)
            self.client.connect(target)
            self.server = listener.accept()[0]
        for end in (self.client, self.server):
            end.settimeout(PATIENCE_S)
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # AKS's default, which fills a queue and so is the harder case.
            end.setsockopt(socket.IPPROTO_TCP, TCP_CONGESTION, b"cubic")
        self.received = 0

    def close(self) -> None:
        """With a reset, so that unsent data does not go on flowing."""
        for end in (self.client, self.server):
            with contextlib.suppress(OSError):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, b"\1\0\0\0\0\0\0\0")
                end.shutdown(socket.SHUT_RDWR)

    def request_ms(self) -> float:
        began = time.monotonic()
        self.client.sendall(b"?" * 100)
        self.server.sendall(self.server.recv(100))
        self.client.recv(100)
        return 1e3 * (time.monotonic() - began)

    def requests_ms(self, seconds: float) -> list[float]:
        waits, deadline = [], time.monotonic() + seconds
        while time.monotonic() < deadline:
            waits.append(self.request_ms())
            time.sleep(REQUEST_PAUSE_S)
        return waits

    @contextlib.contextmanager
    def streaming(self, upload: bool = True) -> Iterator["Connection"]:
        """Sends as fast as TCP allows, until the block ends or PATIENCE_S has passed."""
        sender, receiver = (self.client, self.server) if upload else (self.server, self.client)
        deadline, buffer = time.monotonic() + PATIENCE_S, bytearray(CHUNK)

        def receive() -> int:
            self.received += (size := receiver.recv_into(buffer))
            return size

        def repeat(work: Callable[[], int]) -> None:
            with contextlib.suppress(OSError):
                while time.monotonic() < deadline and work():
                    pass

        works = (receive, lambda: sender.send(bytes(CHUNK)))
        threads = [threading.Thread(target=repeat, args=(work,), daemon=True) for work in works]
        for thread in threads:
            thread.start()
        try:
            yield self
        finally:
            self.close()
            for thread in threads:
                thread.join()
            sender.close()
            receiver.close()

    def mbit_during(self, wait: Callable[[], object]) -> float:
        before, began = self.received, time.monotonic()
        wait()
        return (self.received - before) * 8e-6 / (time.monotonic() - began)


def _measure(lab: Lab, section: Section, direction: str, mbit: int) -> None:
    say(f"measuring an {direction} limit of {mbit} Mbit/s")
    limit = {f"kubernetes.io/{direction}-bandwidth": f"{mbit}M"}
    pod = lab.add_pod(f"bench/{direction}{mbit}", "node1", annotations=limit)
    requests = Connection(lab, pod, "bench/peer", REQUEST_PORT)
    idle_ms = statistics.median(requests.requests_ms(0.3))
    with Connection(lab, pod, "bench/peer", STREAM_PORT).streaming(direction == "egress") as stream:
        time.sleep(SETTLE_S)
        # A lost segment holds back what follows it, which short samples would show as a swing.
        rate = stream.mbit_during(lambda: time.sleep(STREAM_S * (3 if mbit == 1 else 1)))
        waits = requests.requests_ms(REQUESTS_S)
    requests.close()
    name = f"{direction}, {mbit:,} Mbit/s"
    section.add(f"{name}: the stream, at least", "of the limit", [rate / mbit], at_least=0.9)
    section.add(f"{name}: the stream, at most", "of the limit", [rate / mbit], at_most=1.05)
    section.add(f"{name}: slowest request", "ms more", [max(waits) - idle_ms], at_most=20)


def run(session: Session) -> Section:
    section = Section("bandwidth", "Bandwidth limits, between pods on two nodes")
    with session.lab("bandwidth", control="files") as lab:
        lab.add_pod("bench/peer", "node2")
        for direction in ("ingress", "egress"):
            for mbit in RATES_MBIT:
                _measure(lab, section, direction, mbit)
    return section
