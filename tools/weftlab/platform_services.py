"""Stand-ins for Azure's wireserver and IMDS. They listen inside the lab's fabric, and only there.

Usage: platform_services LAB_DIRECTORY
"""

import contextlib
import json
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import plan

WIRESERVER_PORTS = (80, 32526)
ANSWERS = {
    1: socket.inet_pton(socket.AF_INET, plan.OUTSIDE[0]),
    28: socket.inet_pton(socket.AF_INET6, plan.OUTSIDE[1]),
}


def dns_reply(query: bytes) -> bytes:
    """Every name has the addresses of `outside`. What is not a query gets an empty reply."""
    end = query.find(b"\0", 12) + 5
    if not 17 <= end <= len(query):
        return b""
    kind = int.from_bytes(query[end - 4 : end - 2], "big")
    data = ANSWERS.get(kind)
    header = query[:2] + struct.pack("!5H", 0x8180, 1, bool(data), 0, 0)
    answer = struct.pack("!3HIH", 0xC00C, kind, 1, 30, len(data)) + data if data else b""
    return header + query[12:end] + answer


def dns_over_tcp(connection: socket.socket) -> None:
    with connection.makefile("rb") as stream:
        reply = dns_reply(stream.read(int.from_bytes(stream.read(2), "big")))
    connection.sendall(len(reply).to_bytes(2, "big") + reply)


def respond(connection: socket.socket, status: str, body: str) -> None:
    connection.sendall(f"HTTP/1.0 {status}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())


def wireserver(connection: socket.socket) -> None:
    connection.recv(4096)
    respond(connection, "200 OK", "wireserver\n")


def describe_nic(nic: dict[str, Any]) -> dict[str, Any]:
    def listed(family: int) -> list[dict[str, str]]:
        addresses = dict.fromkeys([*nic["primary"], *nic["addresses"]])
        return [
            {"privateIpAddress": address, **({"publicIpAddress": ""} if family == 4 else {})}
            for address in addresses
            if plan.family_of(address) == family and "/" not in address
        ]

    subnet = plan.subnet_of(nic["primary"][0])
    subnets = [{"address": str(subnet.network_address), "prefix": str(subnet.prefixlen)}]
    return {
        "ipv4": {"ipAddress": listed(4), "subnet": subnets},
        "ipv6": {"ipAddress": listed(6)},
        "macAddress": nic["mac"].replace(":", "").upper(),
    }


def imds(connection: socket.socket, lab: Path) -> None:
    """Like the real one, it is silent to any source but the primary address of a VM's first NIC."""
    request = connection.recv(4096).decode(errors="replace").lower()
    source = connection.getpeername()[0]
    hosts = [
        path.parent
        for path in lab.glob("*/eth0.nic")
        if source in json.loads(path.read_text())["primary"]
    ]
    if not hosts:
        connection.recv(1)
    elif "\nmetadata: true" not in request or "api-version=" not in request:
        respond(connection, "400 Bad Request", '{"error": "Bad request."}')
    elif request.startswith("get /metadata/instance/network?"):
        nics = [json.loads(path.read_text()) for path in sorted(hosts[0].glob("*.nic"))]
        respond(connection, "200 OK", json.dumps({"interface": list(map(describe_nic, nics))}))
    elif request.startswith("get /metadata/identity/oauth2/token?") and "&resource=" in request:
        token = {"access_token": f"managed.{time.time() + 3600}", "expires_in": "3600"}
        respond(connection, "200 OK", json.dumps(token))
    else:
        respond(connection, "404 Not Found", '{"error": "Not found"}')


def listen(address: str, port: int, handle: Callable[[socket.socket], None]) -> None:
    listener = socket.create_server((address, port))

    def answer(connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            connection.settimeout(60)
            handle(connection)

    def accept() -> None:
        while True:
            threading.Thread(target=answer, args=(listener.accept()[0],)).start()

    threading.Thread(target=accept).start()


def main(lab: str) -> None:
    for port in WIRESERVER_PORTS:
        listen(plan.WIRESERVER, port, wireserver)
    listen(plan.WIRESERVER, 53, dns_over_tcp)
    listen(plan.IMDS, 80, lambda connection: imds(connection, Path(lab)))
    dns = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    dns.bind((plan.WIRESERVER, 53))
    print("listening", flush=True)
    while True:
        query, peer = dns.recvfrom(4096)
        with contextlib.suppress(OSError):
            dns.sendto(dns_reply(query), peer)


if __name__ == "__main__":
    main(*sys.argv[1:])
