"""Scenarios that need raw sockets: other IP protocols, SCTP, and fragments out of order."""

import os
import socket
import struct

from scapy.layers.inet import IP, UDP, fragment
from scapy.layers.inet6 import IPv6, IPv6ExtHdrFragment, fragment6
from scapy.layers.sctp import SCTP, SCTPChunkInit, SCTPChunkInitAck, crc32c
from scapy.utils import checksum

from compare_cluster import CLIENT_PODS, NODES
from compare_flows import Exchange, Route, draw_route, node_of, opened, outcome_of, ready
from traffic import OK, send_raw

GRE, ESP, EXPERIMENTAL = 47, 50, 253


def message(protocol, family, is_reply, token, echo_id=7):
    """The start of each header is the same for all senders, as it is for real tunnels and pings."""
    if protocol != socket.IPPROTO_ICMP:
        return bytes([0, 0, 8, 0]) + bytes(4) + token
    kind = {4: (8, 0), 6: (128, 129)}[family][is_reply]
    body = struct.pack("!HH", echo_id, 1) + token
    return struct.pack("!BBH", kind, 0, checksum(bytes([kind, 0, 0, 0]) + body)) + body


def payload_of(raw, data):
    return data[(data[0] & 15) * 4 :] if raw.family == socket.AF_INET else data


def receive_raw(raw, token, start=b""):
    while True:
        data, peer = ready([raw])[0].recvfrom(1 << 16)
        if data.endswith(token) and payload_of(raw, data).startswith(start):
            return peer[0]


def other_protocol(run):
    """Pods and nodes speak a protocol without ports to one peer outside, or ping it with one id."""
    name = run.choose("gre", "esp", "experimental", "icmp")
    protocol = {"gre": GRE, "esp": ESP, "experimental": EXPERIMENTAL, "icmp": 1}[name]
    family = run.choose(4, 6)
    number = socket.IPPROTO_ICMPV6 if (name, family) == ("icmp", 6) else protocol
    peer = run.add_outside_address(family)
    far = run.socket("outside", family, socket.SOCK_RAW, number)
    far.bind((peer, 0))
    clients = run.random.sample([*CLIENT_PODS, *NODES], 3)
    sockets = {client: run.socket(client, family, socket.SOCK_RAW, number) for client in clients}
    for raw in sockets.values():
        raw.connect((peer, 0))

    turns = clients + run.random.sample(clients, 3)
    for turn, client in enumerate(turns):
        token, source = os.urandom(16), None
        try:
            sockets[client].send(message(protocol, family, False, token))
            source = receive_raw(far, token)
            if name != "icmp":
                far.sendto(message(protocol, family, True, token), (source, 0))
            outcome = receive_raw(sockets[client], token) and OK
        except OSError as error:
            outcome = outcome_of(error)
        route = Route(client, "direct", "", "outside", "Cluster", name, family)
        earlier = sorted({other for other in turns[:turn] if node_of(other) == node_of(client)})
        seen = Exchange(outcome, source and "outside", source and run.owner(source))
        run.note(f"after {' '.join(earlier) or 'nobody'}", route, seen)


def ping_address(run):
    """An echo request to the address of a pod, a node or a Service, small or in fragments."""
    route = draw_route(run, local=0)
    address, _ = opened(run, route).frontend(route)
    number = socket.IPPROTO_ICMP if route.family == 4 else socket.IPPROTO_ICMPV6
    raw = run.socket(route.client, route.family, socket.SOCK_RAW, number)
    raw.connect((address, 0))
    size, answer = run.choose(16, 4000), bytes([{4: 0, 6: 129}[route.family]])
    # The first requests may be spent on finding the path's MTU.
    for _ in range(1 if size < 1000 else 3):
        token = os.urandom(size)
        try:
            raw.send(message(socket.IPPROTO_ICMP, route.family, False, token, run.number))
            outcome = receive_raw(raw, token, answer) and OK
            break
        except OSError as error:
            outcome = outcome_of(error)
    run.note(f"ping of {size} bytes", route, Exchange(outcome))


def receive_sctp(sockets, tag):
    """The socket that got the chunk with this tag, its sender, its ports, and if it is intact."""
    while True:
        raw = ready(sockets)[0]
        data, peer = raw.recvfrom(1 << 16)
        data = payload_of(raw, data)
        if data[16:20] == tag.to_bytes(4):
            source_port, port, _, check = struct.unpack("!HHII", data[:12])
            is_intact = check == crc32c(data[:8] + bytes(4) + data[12:])
            return raw, (peer[0], source_port), port, is_intact


def sctp(run):
    """The first two chunks of an association, written here so that no kernel module is needed."""
    route = draw_route(run, protocols=["sctp"], local=0)
    target, port = opened(run, route), next(run.ports)
    tag, reply_tag = run.random.getrandbits(31) + 1, run.random.getrandbits(31) + 1
    frontend = target.frontend(route)
    client = run.socket(route.client, route.family, socket.SOCK_RAW, socket.IPPROTO_SCTP)
    try:
        init = SCTP(sport=port, dport=frontend[1], tag=0) / SCTPChunkInit(init_tag=tag)
        client.sendto(bytes(init), (frontend[0], 0))
        far, source, called, intact = receive_sctp(target.listeners.values(), tag)
        answer = SCTP(sport=called, dport=source[1], tag=tag) / SCTPChunkInitAck(init_tag=reply_tag)
        far.sendto(bytes(answer), (source[0], 0))
        _, peer, answered, reply_intact = receive_sctp([client], reply_tag)
    except OSError as error:
        seen = Exchange(outcome_of(error))
    else:
        is_right = (called, answered, intact, reply_intact) == (
            target.target_port,
            port,
            True,
            True,
        )
        owner = run.owners.get(source[0], "frontend" if source[0] == frontend[0] else source[0])
        seen = Exchange(OK, route.backend, owner, peer == frontend, is_right)
    run.note("INIT and INIT ACK", route, seen)


def reorder(run):
    """A datagram whose fragments leave in order, or with the later ones mixed, or backwards."""
    route = draw_route(run, protocols=["udp"], clients=["pod1", "pod2", "outside"], local=0)
    target, source = opened(run, route), run.address(route.client, route.family)
    address, port = target.frontend(route)
    for name in run.random.sample(["in order", "first one first", "first one last"], 2):
        data, number = os.urandom(4000), run.random.getrandbits(15) + 1
        udp = UDP(sport=next(run.ports), dport=port) / data
        with run.lab.netns(run.hosts[route.client]):
            if route.family == 4:
                parts = fragment(IP(src=source, dst=address, id=number) / udp, 1200)
            else:
                header = IPv6(src=source, dst=address) / IPv6ExtHdrFragment(id=number)
                parts = fragment6(header / udp, 1280)
        orders = {"first one first": [parts[0], *parts[:0:-1]], "first one last": parts[::-1]}
        for part in orders.get(name, parts):
            send_raw(run.lab, run.hosts[route.client], part)
        try:
            received, sender = ready(target.listeners.values())[0].recvfrom(1 << 16)
            seen = Exchange(OK, route.backend, run.owner(sender[0]), detail=received == data)
        except OSError as error:
            seen = Exchange(outcome_of(error))
        run.note(f"fragments {name}", route, seen)
