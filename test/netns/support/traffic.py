"""Servers, probes and captures that run inside the test's own process, on any host of a lab.

A request is one line. The server answers with a line that says who it is and which addresses it
saw, followed by the request, so that a reply also shows that nothing was damaged.
"""

import collections
import contextlib
import dataclasses
import errno
import itertools
import os
import random
import socket
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from weftlab import plan, wait_for
from weftlab.agents import exchange

OK, REFUSED, TIMEOUT, UNREACHABLE, DENIED = "OK", "REFUSED", "TIMEOUT", "UNREACHABLE", "DENIED"
OUTCOMES = {
    errno.ECONNREFUSED: REFUSED,
    errno.ECONNRESET: REFUSED,
    errno.ECONNABORTED: REFUSED,
    errno.EPIPE: REFUSED,
    errno.EHOSTUNREACH: UNREACHABLE,
    errno.ENETUNREACH: UNREACHABLE,
    errno.EACCES: UNREACHABLE,
    errno.EMSGSIZE: UNREACHABLE,
    errno.EDESTADDRREQ: UNREACHABLE,
    errno.EPERM: DENIED,
    errno.ETIMEDOUT: TIMEOUT,
}
TYPES = {"tcp": socket.SOCK_STREAM, "udp": socket.SOCK_DGRAM}
IP_PKTINFO = 8
ETH_P_ALL = 3
SO_RCVBUFFORCE = 33


@dataclasses.dataclass
class Reply:
    """The addresses and ports are those that the server saw."""

    outcome: str
    backend: str | None = None
    source: str | None = None
    source_port: int | None = None
    destination: str | None = None
    destination_port: int | None = None
    local_port: int | None = None

    def __bool__(self):
        return self.outcome == OK


def _failure(error):
    if isinstance(error, TimeoutError):
        return Reply(TIMEOUT)
    if error.errno not in OUTCOMES:
        raise error
    return Reply(OUTCOMES[error.errno])


def _start(function, *args):
    thread = threading.Thread(target=function, args=args, daemon=True)
    thread.start()
    return thread


class Server:
    def __init__(self, lab, host, ports, protocols, name, address):
        self.name = name or str(host)
        self.seen = []
        self.closed = False
        self.listeners = []
        self.connections = set()
        lab.defer(self.close)
        families = [plan.family_of(address)] if address else lab.families
        for family, port, protocol in itertools.product(families, ports, protocols):
            listener = lab.socket(host, family, TYPES[protocol])
            if family == 6:
                listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
            if protocol == "tcp":
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            elif family == 6:
                listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_RECVPKTINFO, 1)
            else:
                listener.setsockopt(socket.IPPROTO_IP, IP_PKTINFO, 1)
            listener.bind((address or "", port))
            if protocol == "tcp":
                listener.listen(4096)
            run = self._accept if protocol == "tcp" else self._answer_datagrams
            self.listeners.append((listener, _start(run, listener)))

    def _greeting(self, protocol, peer, local):
        source = peer[0].partition("%")[0]
        self.seen.append((protocol, source, peer[1]))
        return f"{self.name} {source} {peer[1]} {local[0]} {local[1]}\n".encode()

    def _accept(self, listener):
        while not self.closed:
            with contextlib.suppress(OSError):
                connection, peer = listener.accept()
                self.connections.add(connection)
                _start(self._echo, connection, peer)

    def _echo(self, connection, peer):
        with connection, contextlib.suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            greeting = self._greeting("tcp", peer, connection.getsockname())
            while data := connection.recv(1 << 16):
                connection.sendall(greeting + data)
                greeting = b""
        self.connections.discard(connection)

    def _answer_datagrams(self, listener):
        while not self.closed:
            with contextlib.suppress(OSError):
                data, control, _, peer = listener.recvmsg(1 << 16, 64)
                if not control:
                    continue
                level, kind, info = control[0]
                # The reply leaves from the address that was called, by whichever link.
                if listener.family == socket.AF_INET:
                    called, info = info[8:12], bytes(4) + info[8:12] + bytes(4)
                else:
                    called, info = info[:16], info[:16] + bytes(4)
                local = socket.inet_ntop(listener.family, called), listener.getsockname()[1]
                reply = self._greeting("udp", peer, local) + data
                listener.sendmsg([reply], [(level, kind, info)], 0, peer)

    def close(self):
        self.closed = True
        for open_socket in [*(listener for listener, _ in self.listeners), *self.connections]:
            with contextlib.suppress(OSError):
                open_socket.shutdown(socket.SHUT_RDWR)
        for listener, thread in self.listeners:
            thread.join()
            listener.close()


def serve(lab, host, *ports, protocols=("tcp", "udp"), name=None, address=None):
    return Server(lab, host, ports, protocols, name, address)


class Stream:
    """One TCP connection or connected UDP socket. It connects at the first exchange."""

    def __init__(self, lab, host, address, port, protocol="tcp", source=None, source_port=0):
        self.socket = lab.socket(host, plan.family_of(address), TYPES[protocol])
        self.peer = address, port
        self.protocol = protocol
        self.connected = False
        self.greeting = None
        self.pending = b""
        self.replies = []
        self.stopping = threading.Event()
        self.thread = None
        lab.defer(self.close)
        if protocol == "tcp":
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if source or source_port:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self.socket.bind((source or "", source_port))

    def exchange(self, timeout=2, size=0):
        """Late replies to earlier requests are passed over."""
        request = os.urandom(max(size // 2, 8)).hex()[: max(size - 1, 15)].encode()
        try:
            self.socket.settimeout(timeout)
            if not self.connected:
                self.socket.connect(self.peer)
                self.connected = True
            self.socket.sendall(request + b"\n")
            receive = self._read_line if self.protocol == "tcp" else self._read_datagram
            while not (echo := receive()).startswith(request[:15]):
                pass
        except OSError as error:
            return _failure(error)
        assert echo == request, "the reply was damaged"
        backend, source, source_port, destination, port = self.greeting.decode().rsplit(" ", 4)
        local_port = self.socket.getsockname()[1]
        return Reply(OK, backend, source, int(source_port), destination, int(port), local_port)

    def _read_line(self):
        while b"\n" not in self.pending:
            if not (data := self.socket.recv(1 << 16)):
                raise OSError(errno.ECONNRESET, "closed by the server")
            self.pending += data
        line, _, self.pending = self.pending.partition(b"\n")
        self.greeting = self.greeting or line
        return line

    def _read_datagram(self):
        self.greeting, _, echo = self.socket.recv(1 << 16).partition(b"\n")
        return echo.removesuffix(b"\n")

    def start(self, interval=0.02, timeout=2):
        """Exchanges in the background until stopped. Returns after the first."""

        def run():
            while not self.stopping.wait(interval):
                self.replies.append(self.exchange(timeout))

        self.stopping.clear()
        self.replies.append(self.exchange(max(timeout, 2)))
        self.thread = _start(run)
        return self

    def advance(self, n=5):
        """Waits for n more exchanges, and returns them."""
        first = len(self.replies)
        wait_for(lambda: len(self.replies) >= first + n, f"{n} more exchanges", 60)
        return self.replies[first : first + n]

    def stop(self):
        self.stopping.set()
        if self.thread:
            self.thread.join()
        return self.replies

    def close(self):
        self.stop()
        self.socket.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def probe(lab, host, address, port, protocol="tcp", timeout=2, source=None, source_port=0, size=0):
    with Stream(lab, host, address, port, protocol, source, source_port) as stream:
        return stream.exchange(timeout, size)


def reaches(lab, host, address, port, protocol="tcp", backend=None, **options):
    """Probes until there is an answer, from `backend` if one is named."""
    # A short wait finds a change soon; longer ones follow, for a busy machine.
    timeouts = itertools.chain([0.1, 0.2, 0.3, 0.5, 0.5, 1], itertools.repeat(2))

    def attempt():
        reply = probe(lab, host, address, port, protocol, **{"timeout": next(timeouts), **options})
        assert reply and (backend is None or reply.backend == str(backend)), reply
        return reply

    return wait_for(attempt, f"{host} to reach {plan.with_port(address, port)}/{protocol}")


def blocked(lab, host, address, port, protocol="tcp", outcome=TIMEOUT, **options):
    """Probes until one fails in the way given."""

    def attempt():
        reply = probe(lab, host, address, port, protocol, **{"timeout": 0.4, **options})
        assert reply.outcome == outcome, reply
        return True

    wait_for(attempt, f"{outcome} from {host} to {plan.with_port(address, port)}/{protocol}")


def probe_all(lab, targets, timeout=1):
    with ThreadPoolExecutor(256) as pool:
        return list(pool.map(lambda target: probe(lab, *target, timeout=timeout), targets))


def backends(lab, host, address, port, protocol="tcp", count=30):
    replies = (probe(lab, host, address, port, protocol, timeout=5) for _ in range(count))
    return collections.Counter(reply.backend or reply.outcome for reply in replies)


def transfer(lab, host, address, port, size, timeout=60):
    """Sends `size` bytes to a server and checks that the same come back."""
    data = random.Random(size).randbytes(size)
    received = bytearray()

    def send():
        with contextlib.suppress(OSError):
            stream.socket.sendall(data)

    with Stream(lab, host, address, port) as stream:
        assert (reply := stream.exchange(timeout)), reply
        deadline = time.monotonic() + timeout
        _start(send)
        with contextlib.suppress(OSError):
            while len(received) < size and time.monotonic() < deadline:
                if not (chunk := stream.socket.recv(1 << 20)):
                    break
                received += chunk
    came_back, intact = len(received), received == data
    assert came_back == size
    assert intact


def http_get(lab, host, address, port, path="/", headers=None, timeout=2):
    with lab.socket(host, plan.family_of(address)) as stream:
        stream.settimeout(timeout)
        stream.connect((address, port))
        response, body = exchange(stream, "GET", path, headers=headers)
    return response.status, body.decode()


def resolve(lab, host, server, name, family=4, timeout=2):
    from scapy.layers.dns import DNS, DNSQR

    kind = 1 if family == 4 else 28
    query = DNS(id=random.getrandbits(16), rd=1, qd=DNSQR(qname=name, qtype=kind))
    with lab.socket(host, plan.family_of(server), socket.SOCK_DGRAM) as client:
        client.settimeout(timeout)
        client.connect((server, 53))
        client.send(bytes(query))
        reply = DNS(client.recv(4096))
    return [reply.an[i].rdata for i in range(reply.ancount) if reply.an[i].type == kind]


def ping(lab, host, address, size=56, ttl=64, timeout=2):
    from scapy.utils import checksum

    family = plan.family_of(address)
    proto, request, answer = (1, 8, 0) if family == 4 else (58, 128, 129)
    hops = (socket.IPPROTO_IP, socket.IP_TTL) if family == 4 else (41, socket.IPV6_UNICAST_HOPS)
    body = os.urandom(4 + size)
    packet = struct.pack("!BBH", request, 0, checksum(bytes([request, 0, 0, 0]) + body)) + body
    deadline = time.monotonic() + timeout
    with lab.socket(host, family, socket.SOCK_RAW, proto) as raw, contextlib.suppress(OSError):
        raw.setsockopt(*hops, ttl)
        raw.sendto(packet, (address, 0))
        while (left := deadline - time.monotonic()) > 0:
            raw.settimeout(left)
            message, peer = raw.recvfrom(1 << 16)
            message = message[(message[0] & 15) * 4 :] if family == 4 else message
            if (peer[0], message[0], message[4:]) == (address, answer, body):
                return True
    return False


def send_raw(lab, host, packet, interface="eth0"):
    """Sends a scapy IP or IPv6 packet by the host's routes, and anything else as a frame."""
    layer = type(packet).__name__
    # scapy may look up addresses while it builds, which it must not do on the machine's network.
    with lab.netns(host):
        data = bytes(packet)
    if layer in ("IP", "IPv6"):
        with lab.socket(host, 4 if layer == "IP" else 6, socket.SOCK_RAW, 255) as raw:
            raw.sendto(data, (packet.dst, 0))
    else:
        with lab.socket(host, socket.AF_PACKET, socket.SOCK_RAW) as raw:
            raw.sendto(data, (interface, int.from_bytes(data[12:14], "big")))


class Capture:
    """Every frame on a link, in both directions, from now on."""

    def __init__(self, lab, host, interface="eth0"):
        self.socket = lab.socket(host, socket.AF_PACKET, socket.SOCK_RAW)
        self.socket.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 32 << 20)
        self.socket.bind((interface, ETH_P_ALL))
        self.socket.setblocking(False)
        self.captured = []
        lab.defer(self.socket.close)

    def packets(self):
        import scapy.layers.inet6
        import scapy.layers.l2
        import scapy.layers.vxlan

        with contextlib.suppress(BlockingIOError):
            while self.socket.fileno() >= 0:
                self.captured.append(scapy.layers.l2.Ether(self.socket.recv(1 << 17)))
        return list(self.captured)

    def wait(self, wanted, timeout=10):
        return wait_for(lambda: list(filter(wanted, self.packets())), "a packet", timeout)[0]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.packets()
        self.socket.close()
