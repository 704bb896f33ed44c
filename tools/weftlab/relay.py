"""Joins two connections, for the stand-ins of tunnels and slow registries."""

import selectors
import socket


def join_sockets(one: socket.socket, other: socket.socket) -> None:
    """Copies both ways until either end closes."""
    with selectors.DefaultSelector() as selector:
        selector.register(one, selectors.EVENT_READ, (one, other))
        selector.register(other, selectors.EVENT_READ, (other, one))
        while True:
            for key, _ in selector.select():
                source, sink = key.data
                if not (data := source.recv(1 << 16)):
                    return
                sink.sendall(data)
