"""WireGuard for a lab's agents: the kernel's if it has one, and otherwise wireguard-go."""

from . import programs
from .cluster import Cluster
from .hosts import Argument
from .manifests import Object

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


def reach_into_pods(cluster: Cluster) -> Object:
    """Readies the nodes, and returns the patch that gives the DaemonSet's agents the stand-in."""
    stand_in()
    script = f"""mkdir -p {SOCKETS} && cd {SOCKETS} && cp {STAND_IN} stand-in.so &&
        echo {SOCKETS}/stand-in.so >preload && mkfifo shell"""
    for node in cluster.nodes:
        cluster.run(node, "sh", "-c", script)
        cluster.start_daemon(node, "wireguard", "sh", "-c", f"exec sh <>{SOCKETS}/shell")
    mounts = [
        {"name": "wireguard", "mountPath": SOCKETS},
        {"name": "wireguard", "mountPath": "/etc/ld.so.preload", "subPath": "preload"},
    ]
    spec = {
        "containers": [{"name": "agent", "volumeMounts": mounts}],
        "volumes": [{"name": "wireguard", "hostPath": {"path": SOCKETS}}],
    }
    return {"spec": {"template": {"spec": spec}}}
