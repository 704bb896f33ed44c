"""The address plan. Pairs hold IPv4, then IPv6."""

import ipaddress

from .errors import LabError

GATEWAY_MAC = "12:34:56:78:9a:bc"
GATEWAY = ("10.224.0.1", "fd00:224::1")
GATEWAY_LINK_LOCAL = "fe80::1234:5678:9abc"

VNET = ("10.224.0.0/12", "fd00:220::/28")
NODE_SUBNET = ("10.224.0.0/16", "fd00:224::/64")
POD_SUBNET = ("10.228.0.0/16", "fd00:228::/64")
INTERNET = ("203.0.113.4", "2001:db8::4")
OUTSIDE = ("10.225.0.4", "fd00:225::4")
CONTROL = ("10.226.0.4", "fd00:226::4")
WIRESERVER = "168.63.129.16"
IMDS = "169.254.169.254"
API_PORT = 6443

POD_RANGES = ("10.244.0.0/16", "fd00:244::/56")
SERVICE_RANGES = ("10.96.0.0/16", "fd00:96::/112")
KUBERNETES_SERVICE = "10.96.0.1"
CLUSTER_DNS = "10.96.0.10"

MAX_NODES = 200
VNET_ADDRESSES_PER_NODE = 30
VNET_ADDRESSES_MAX = 250


def family_of(address: str) -> int:
    return 6 if ":" in address else 4


def pick(addresses: list[str], family: int, owner: str) -> str:
    for address in addresses:
        if family_of(address) == family:
            return address
    raise LabError(f"{owner} has no IPv{family} address")


def with_port(address: str, port: int) -> str:
    return f"[{address}]:{port}" if family_of(address) == 6 else f"{address}:{port}"


def node_number(node: str) -> int:
    return int(node.removeprefix("node"))


def node_addresses(node: str) -> tuple[str, str]:
    host = 10 + node_number(node)
    return f"10.224.0.{host}", f"fd00:224::{host}"


def pod_blocks(node: str) -> tuple[str, str]:
    number = node_number(node)
    return f"10.244.{number}.0/24", f"fd00:244:0:{number:x}::/64"


def pod_nic_addresses(node: str) -> tuple[str, str]:
    """The primary addresses of a node's second NIC, in the pod subnet."""
    host = 10 + node_number(node)
    return f"10.228.0.{host}", f"fd00:228::{host}"


def vnet_pod_addresses(
    node: str, family: int, count: int = VNET_ADDRESSES_PER_NODE, nic: str = "eth0"
) -> list[str]:
    """The secondary addresses that a node's NIC gets for Weft's vnet mode."""
    number, subnet = node_number(node), 224 if nic == "eth0" else 228
    prefix = f"10.{subnet}.{number}." if family == 4 else f"fd00:{subnet}::{number}:"
    return [f"{prefix}{host}" for host in range(4, 4 + count)]


def frontend_addresses(number: int) -> tuple[str, str]:
    return f"10.227.{number // 256}.{number % 256}", f"fd00:227::{number}"


def subnet_of(address: str) -> ipaddress.IPv4Network | ipaddress.IPv6Network:
    length = 64 if family_of(address) == 6 else 16
    return ipaddress.ip_network(f"{address}/{length}", strict=False)
