"""WireGuard for a lab's agents: the kernel's if it has one, and otherwise wireguard-go."""

from . import programs
from .cluster import Cluster
from .hosts import Argument

STAND_IN = programs.BUILD / "wireguard-stand-in.so"
SOCKETS = "/run/wireguard"


def is_in_kernel(cluster: Cluster, host: str) -> bool:
    probe = ("unshare", "--net", "ip", "link", "add", "probe", "type", "wireguard")
    return cluster.run(host, *probe, check=False).returncode == 0


def stand_in() -> list[Argument]:
    """What to run an agent under, so that wireguard_stand_in.c answers for the kernel."""
    programs.install("wireguard")
    programs.make("wireguard-stand-in")
    return ["env", f"LD_PRELOAD={STAND_IN}"]


def wrapper(cluster: Cluster, node: str, encrypts: bool) -> list[Argument]:
    """An agent that does not encrypt may still have to remove an earlier one's devices."""
    if cluster.path(node, SOCKETS).exists() or (encrypts and not is_in_kernel(cluster, node)):
        return stand_in()
    return []
