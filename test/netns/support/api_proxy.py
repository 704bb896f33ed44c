"""A proxy in front of the lab's API server that records requests and misbehaves on demand."""

import contextlib
import socket
import ssl
import threading
import time
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, urlencode

from weftlab import plan

PORT = 7443


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: dict
    body: bytes
    time: float = field(default_factory=time.monotonic)

    @property
    def resource(self):
        return self.path.rpartition("/")[2]

    def lists(self, resource):
        return self.method == "GET" and self.resource == resource and "watch" not in self.query

    def watches(self, resource):
        return self.resource == resource and "watch" in self.query

    def encode(self):
        headers = {**self.headers, "Connection": "close"}
        lines = [f"{self.method} {self.path}?{urlencode(self.query)} HTTP/1.1"]
        lines += [f"{name}: {value}" for name, value in headers.items()]
        return "\r\n".join([*lines, "", ""]).encode() + self.body


def response(status, body="", **headers):
    lines = [f"HTTP/1.1 {status} X", f"Content-Length: {len(body)}", "Connection: close"]
    lines += [f"{name.replace('_', '-')}: {value}" for name, value in headers.items()]
    return "\r\n".join([*lines, "", body]).encode()


def _read_request(stream):
    with stream.makefile("rb") as file:
        method, target, _ = file.readline().decode().split()
        lines = iter(lambda: file.readline().decode().strip(), "")
        headers = dict(line.split(": ", 1) for line in lines)
        body = file.read(int(headers.get("Content-Length", 0)))
    path, _, query = target.partition("?")
    return Request(method, path, dict(parse_qsl(query)), headers, body)


class ApiProxy:
    """`hook` sees each request. It may change it, block, or return the bytes of a reply."""

    def __init__(self, lab, host="control", certificate="api"):
        pki = lab.control.pki
        self.lab = lab
        self.address = lab.address(host)
        self.hook = lambda request: None
        self.requests = []
        self.streams = set()
        self.frozen = set()
        self.server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.server.load_cert_chain(pki / f"{certificate}.crt", pki / f"{certificate}.key")
        self.client = ssl.create_default_context(cafile=pki / "ca.crt")
        self.listener = lab.socket(host)
        self.listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.listener.bind(("", PORT))
        self.listener.listen(128)
        self.thread = threading.Thread(target=self._accept, daemon=True)
        self.thread.start()
        lab.defer(self.close)

    def seen(self, matches):
        return [request for request in list(self.requests) if matches(request)]

    def cut(self):
        """Closes every open connection."""
        for stream in list(self.streams):
            with contextlib.suppress(OSError):
                socket.socket.shutdown(stream, socket.SHUT_RDWR)

    def freeze(self):
        """Open connections stay open, and carry nothing more."""
        self.frozen |= set(self.streams)

    def close(self):
        self.listener.shutdown(socket.SHUT_RDWR)
        self.thread.join()
        self.listener.close()
        self.cut()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                plain = self.listener.accept()[0]
                threading.Thread(target=self._serve, args=(plain,), daemon=True).start()

    def _serve(self, plain):
        with (
            contextlib.suppress(Exception),
            plain,
            self.server.wrap_socket(plain, server_side=True) as stream,
        ):
            self.streams.add(stream)
            try:
                request = _read_request(stream)
                self.requests.append(request)
                if reply := self.hook(request):
                    stream.sendall(reply)
                else:
                    self._forward(request, stream)
            finally:
                self.streams.discard(stream)

    def _forward(self, request, stream):
        with self.lab.socket("control") as plain:
            plain.connect((plan.CONTROL[0], plan.API_PORT))
            with self.client.wrap_socket(plain, server_hostname=plan.CONTROL[0]) as upstream:
                self.streams.add(upstream)
                try:
                    upstream.sendall(request.encode())
                    while data := upstream.recv(65536):
                        if stream not in self.frozen:
                            stream.sendall(data)
                finally:
                    self.streams.discard(upstream)
