"""The network between the hosts, after Azure's: a router, not a bridge.

Every NIC is a veth into the `fabric` namespace. An address that is assigned to a NIC is a route
there, so delivery follows the destination alone, whatever next hop the sender chose. Reverse-path
filtering (IPv4) and routing rules (IPv6) drop sources that are not assigned. There is no netfilter
on the path until a load balancer exists.
"""

import json
import zlib
from pathlib import Path

from . import plan
from .hosts import Hosts, python_module, write_json
from .manifests import Object

HOST = "fabric"
OWN_ADDRESSES = (*plan.GATEWAY, plan.WIRESERVER, plan.IMDS)

# Dummy next hops for each port, with the NIC's MAC fixed in the neighbour table.
NEXT_HOP = {4: "169.254.0.1", 6: "fe80::2"}

# IPv6 has no rp_filter, so assigned sources are let through by rule and the rest are dropped.
ALLOW_PRIORITY = 200
DROP_PRIORITY = 300

# What Azure carries between NICs of every kind. A NIC with a smaller MTU drops it.
VNET_MTU = 3900
# What hv_netvsc takes for TSO.
GSO_MAX_SIZE = 62780


def port_name(host: str, nic: str = "eth0") -> str:
    return f"{host}-{nic}"


def mac_address(host: str, nic: str = "eth0") -> str:
    return "62:45:" + zlib.crc32(port_name(host, nic).encode()).to_bytes(4, "big").hex(":")


def route_to(host: str, address: str, nic: str = "eth0") -> str:
    """The words of a fabric route that delivers an address to a NIC."""
    return f"{address} via {NEXT_HOP[plan.family_of(address)]} dev {port_name(host, nic)} onlink"


def address_words(address: str, nic: str = "eth0") -> str:
    # The fabric answers no neighbour solicitation but the gateway's, so IPv6 is never on-link.
    flags = " nodad noprefixroute" if plan.family_of(address) == 6 else ""
    return f"{address}/{plan.subnet_of(address).prefixlen} dev {nic}{flags}"


class Fabric:
    def __init__(self, hosts: Hosts, mtu: int) -> None:
        self.hosts = hosts
        self.mtu = mtu
        self.port_mtu = max(mtu, VNET_MTU)
        self.path_mtu_file = hosts.directory / HOST / "path-mtu"

    def create(self) -> None:
        self.hosts.create_host(HOST)
        self.hosts.sysctl(
            HOST,
            {
                "ipv4/ip_forward": 1,
                "ipv4/conf/all/rp_filter": 1,
                "ipv4/conf/all/proxy_arp": 1,
                # This answers for the asker's own secondary addresses too.
                "ipv4/conf/all/proxy_arp_pvlan": 1,
                "ipv4/conf/all/send_redirects": 0,
                "ipv4/conf/default/send_redirects": 0,
                "ipv4/icmp_echo_ignore_all": 1,
                "ipv4/icmp_ratemask": 0,
                "ipv6/conf/all/forwarding": 1,
                "ipv6/conf/default/accept_dad": 0,
                "ipv6/icmp/echo_ignore_all": 1,
                "ipv6/icmp/ratelimit": 0,
            },
        )
        # A blackhole route would do for dropping, but proxy ARP needs a device to point at.
        self.hosts.configure(
            HOST,
            [
                "link set lo up",
                *(f"address add {address} dev lo" for address in OWN_ADDRESSES),
                f"link add void mtu {self.mtu} type veth peer name void-end",
                "link set void arp off up",
                "link set void-end up",
                "route add 0.0.0.0/0 dev void",
                "route add ::/0 dev void",
            ],
        )
        services = (*python_module("platform_services"), self.hosts.directory)
        self.hosts.start_daemon(HOST, "platform", *services)

    def wait_for_platform(self) -> None:
        self.hosts.wait_for_daemon(HOST, "platform", lambda: self.hosts.log(HOST, "platform"))

    def nic(self, host: str, nic: str = "eth0") -> Object:
        """What Azure knows of a NIC: its `mac`, its `primary` addresses and all its `addresses`."""
        record: Object = json.loads(self._nic_path(host, nic).read_text())
        return record

    def _nic_path(self, host: str, nic: str) -> Path:
        return self.hosts.directory / host / f"{nic}.nic"

    def _record(self, host: str, nic: str, **fields: object) -> None:
        write_json(self._nic_path(host, nic), {**self.nic(host, nic), **fields})

    def connect(self, host: str, addresses: list[str], nic: str = "eth0") -> None:
        """Gives a host a NIC with these addresses. eth0 also gets the default routes."""
        port, mac = port_name(host, nic), mac_address(host, nic)
        self.hosts.configure(
            HOST,
            [
                f"link add {port} address {plan.GATEWAY_MAC} mtu {self.port_mtu} type veth peer"
                f" name {nic} address {mac} mtu {self.mtu} gso_max_size {GSO_MAX_SIZE}"
                f" netns {self.hosts.pause_pid(host)}",
                f"link set {port} addrgenmode none",
                f"link set {port} up",
                f"address add {plan.GATEWAY_LINK_LOCAL}/64 dev {port} nodad",
                *(
                    f"neighbour add {hop} lladdr {mac} dev {port} nud permanent"
                    for hop in NEXT_HOP.values()
                ),
            ],
        )
        self.hosts.configure(
            HOST, [f"rule add priority {DROP_PRIORITY} iif {port} blackhole"], family=6
        )
        self.hosts.sysctl(HOST, {f"ipv4/neigh/{port}/proxy_delay": 0})
        self.hosts.sysctl(
            host, {f"ipv6/conf/{nic}/accept_dad": 0, f"ipv4/conf/{nic}/promote_secondaries": 1}
        )

        write_json(self._nic_path(host, nic), {"mac": mac, "primary": [], "addresses": []})
        self.set_addresses(host, addresses, nic)

    def set_addresses(self, host: str, addresses: list[str], nic: str = "eth0") -> None:
        """Replaces a NIC's primary addresses, both in the fabric and on the host."""
        old = self.nic(host, nic)["primary"]
        added = [address for address in addresses if address not in old]
        removed = [address for address in old if address not in addresses]
        self.assign(host, *added, nic=nic)
        lines = ["link set lo up", f"link set {nic} up"]
        lines += [f"address add {address_words(address, nic)}" for address in added]
        lines += [f"address del {a}/{plan.subnet_of(a).prefixlen} dev {nic}" for a in removed]
        for address in added if nic == "eth0" else []:
            ipv4 = plan.family_of(address) == 4
            gateway = plan.subnet_of(address)[1] if ipv4 else plan.GATEWAY_LINK_LOCAL
            lines.append(f"route replace default via {gateway} dev {nic}")
        self.hosts.configure(host, lines)
        self._record(host, nic, primary=addresses)
        if removed:
            self.unassign(host, *removed, nic=nic)

    def disconnect(self, host: str, nic: str = "eth0") -> None:
        port = port_name(host, nic)
        rules = self.hosts.ip(HOST, "-6 rule")
        mine = [f"rule del iif {port}" for rule in rules if rule.get("iif") == port]
        self.hosts.configure(HOST, [*mine, f"link del {port}"], family=6)
        self._nic_path(host, nic).unlink()

    def assign(self, host: str, *addresses: str, nic: str = "eth0") -> None:
        """Lets a NIC send from and receive for addresses or prefixes. The host is not told."""
        self.deliver(host, *addresses, nic=nic)
        self._record(host, nic, addresses=[*self.nic(host, nic)["addresses"], *addresses])

    def deliver(self, host: str, *addresses: str, nic: str = "eth0") -> None:
        """The same for addresses that are not the NIC's own, so that IMDS does not list them."""
        limit = self.route_limit()
        routes = [f"route replace {route_to(host, a, nic)} proto static {limit}" for a in addresses]
        self.hosts.configure(HOST, routes)
        self._allow_sources("add", port_name(host, nic), addresses)

    def unassign(self, host: str, *addresses: str, nic: str = "eth0") -> None:
        port = port_name(host, nic)
        self.hosts.configure(HOST, [f"route del {address} dev {port}" for address in addresses])
        self._allow_sources("del", port, addresses)
        kept = [entry for entry in self.nic(host, nic)["addresses"] if entry not in addresses]
        self._record(host, nic, addresses=kept)

    def _allow_sources(self, verb: str, port: str, addresses: tuple[str, ...]) -> None:
        rules = [
            f"rule {verb} priority {ALLOW_PRIORITY} iif {port} from {address} lookup main"
            for address in addresses
            if plan.family_of(address) == 6
        ]
        if rules:
            self.hosts.configure(HOST, rules, family=6)

    def prepare_for_xdp(self, host: str, nic: str = "eth0") -> None:
        """Makes a port complete checksums, as a NIC would, and use NAPI, which XDP_TX needs."""
        self.hosts.run(HOST, "ethtool", "-K", port_name(host, nic), "tx", "off", "gro", "on")
        # A veth refuses XDP by its peer's MTU, where a NIC goes by its own.
        self.hosts.configure(HOST, [f"link set {port_name(host, nic)} mtu {self.mtu}"])

    def cut_segments(self, host: str, nic: str = "eth0") -> None:
        """Has a NIC receive packets of the MTU. A veth takes a GSO packet whatever their size."""
        features = ("tso", "off", "tx-udp-segmentation", "off")
        self.hosts.run(HOST, "ethtool", "-K", port_name(host, nic), *features)

    def route_limit(self) -> str:
        return self.path_mtu_file.read_text() if self.path_mtu_file.exists() else ""

    def set_mtu(self, mtu: int | None, icmp: bool = True) -> None:
        """Lowers every path's MTU, but not the NICs'. Without ICMP it is a black hole."""
        limit = f"mtu lock {mtu}" if mtu and mtu < self.port_mtu else ""
        self.path_mtu_file.write_text(limit)
        for family, protocol in ((4, 1), (6, 58)):
            lines = [
                f"route replace {route['dst']} via {route['gateway']} dev {route['dev']}"
                f" onlink table {route.get('table', 'main')} proto static {limit}"
                for route in self.hosts.ip(HOST, f"-{family} route show table all proto static")
            ]
            self.hosts.run(HOST, "ip", f"-{family}", "rule", "del", "priority", 10, check=False)
            if not icmp:
                lines.append(f"rule add priority 10 iif lo ipproto {protocol} blackhole")
            self.hosts.configure(HOST, lines, family)
