"""A pod's encrypted stream against bare WireGuard between the same two hosts.

WireGuard works on every core and outside the load's processes, so this compares bytes per second
and not per CPU-second.
"""

import functools

from weftlab import Lab, programs, wireguard

from .clusters import SERVER_PORT, Route
from .results import Section, paired
from .session import Session, say, start_server, wait_until_served

DEVICE = "bare"
PORT = 51820
MTU = 1440
ADDRESSES = {"node1": "192.0.2.1", "node2": "192.0.2.2"}
SAMPLE_MS = 500
TARGET = 0.9


def add_bare_tunnel(lab: Lab, in_kernel: bool) -> None:
    keys = {node: lab.run(node, "wg", "genkey").stdout for node in ADDRESSES}
    for node, other in (("node1", "node2"), ("node2", "node1")):
        if in_kernel:
            lab.configure(node, [f"link add {DEVICE} type wireguard"])
        else:
            lab.run(node, "sh", "-c", f"setsid wireguard-go {DEVICE} >/dev/null 2>&1")
        public = lab.run(node, "wg", "pubkey", input=keys[other]).stdout.strip()
        peer = ("peer", public, "endpoint", f"{lab.address(other)}:{PORT}")
        own = ("listen-port", str(PORT), "private-key", "/dev/stdin")
        lab.run(
            node,
            "wg",
            "set",
            DEVICE,
            *own,
            *peer,
            "allowed-ips",
            ADDRESSES[other],
            input=keys[node],
        )
        up = [f"address add {ADDRESSES[node]}/24 dev {DEVICE}", f"link set {DEVICE} mtu {MTU} up"]
        lab.configure(node, up)


def gbit_per_second(route: Route, duration_ms: int) -> float:
    return route.run("stream", duration_ms)["work"] * 8 / duration_ms / 1e6


def add_figures(session: Session, section: Section, ipam: str) -> None:
    # The bare device gets none of Weft's programs.
    settings = {"encryption": "wireguard", "ignoredLinks": DEVICE}
    with session.lab(f"wireguard-{ipam}", control="files", ipam=ipam, settings=settings) as lab:
        in_kernel = wireguard.is_in_kernel(lab, "node1")
        add_bare_tunnel(lab, in_kernel)
        client, server = lab.add_pod("bench/client", "node1"), lab.add_pod("bench/server", "node2")
        routes = {}
        for name, source, host, address in (
            ("bare", "node1", "node2", ADDRESSES["node2"]),
            ("weft", client.name, server.name, lab.address(server)),
        ):
            pid = start_server(lab, host, SERVER_PORT)
            wait_until_served(lab, source, address, SERVER_PORT)
            routes[name] = Route(lab, source, address, SERVER_PORT, pid)
        duration_ms = max(session.duration_ms, SAMPLE_MS)
        rates = session.shuffled_rounds(
            {
                name: functools.partial(gbit_per_second, it, duration_ms)
                for name, it in routes.items()
            }
        )
    kind = "the kernel's" if in_kernel else "wireguard-go"
    section.add(f"Bare WireGuard ({kind}), beside {ipam}", "Gbit/s", rates["bare"])
    ratios = paired(rates["weft"], rates["bare"])
    section.add(f"Weft {ipam}, pod to pod / bare WireGuard", "times", ratios, TARGET)


def run(session: Session) -> Section:
    say("measuring encrypted streams")
    programs.install("wireguard")
    section = Section("encryption", "Encrypted stream")
    for ipam in ("overlay", "vnet"):
        add_figures(session, section, ipam)
    return section
