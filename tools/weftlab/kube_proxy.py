"""The peer that Weft is compared with: real kube-proxy, over the reference CNI plugins.

The overlay has flannel's shape: a kernel VXLAN device that holds the first address of the node's
block, and one rule that masquerades whatever leaves the pod range.
"""

import shutil
import signal
from pathlib import Path

from . import cni, plan, programs
from .agents import exchange
from .cluster import Cluster
from .hosts import write_json

UNIT = "kube-proxy"
HEALTH_PORT = 10256
REFERENCE_PLUGINS = Path("/usr/lib/cni")
TUNNEL = "vxlan0"
TUNNEL_PORT = 8472
TUNNEL_OVERHEAD = 50


def _tunnel_mac(node: str) -> str:
    return f"62:46:00:00:00:{plan.node_number(node):02x}"


class KubeProxy:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.options = cluster.options

    def start(self, node: str, wait: bool = True, mode: str | None = None) -> None:
        mode = mode or self.options.proxy_mode
        home = self.cluster.directory / node
        config = {
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
            "kind": "KubeProxyConfiguration",
            "mode": "nftables" if mode == "nftables" else "iptables",
            "clientConnection": {"kubeconfig": self.cluster.control.pki / "kube-proxy.kubeconfig"},
            "hostnameOverride": node,
            "clusterCIDR": ",".join(self.options.families(plan.POD_RANGES)),
            # The defaults would change settings of the whole machine.
            "oomScoreAdj": 0,
            "conntrack": {
                "maxPerCore": 0,
                "tcpEstablishedTimeout": "0s",
                "tcpCloseWaitTimeout": "0s",
            },
        }
        write_json(home / "kube-proxy.json", config)
        command = (programs.find("kube-proxy"), "--config", home / "kube-proxy.json")
        self.cluster.start_daemon(node, UNIT, *command, env=self._environment(node, mode))
        if wait:
            self.wait_until_ready(node)

    def wait_until_ready(self, node: str) -> None:
        self.cluster.wait_for_daemon(node, UNIT, lambda: self._has_synced(node))

    def _has_synced(self, node: str) -> bool:
        with self.cluster.socket(node) as stream:
            stream.settimeout(10)
            try:
                stream.connect(("127.0.0.1", HEALTH_PORT))
                response, body = exchange(stream, "GET", "/healthz")
            except OSError:
                return False
        return response.status == 200 and b'"lastUpdated":"0001' not in body.replace(b" ", b"")

    def stop(self, node: str, cleanup: bool = False) -> None:
        """Stops kube-proxy. As when its DaemonSet is deleted, its rules stay by default."""
        self.cluster.stop_daemon(node, UNIT, signal.SIGKILL)
        if cleanup:
            command = (programs.find("kube-proxy"), "--cleanup")
            self.cluster.run(node, *command, env=self._environment(node), timeout=600)

    def _environment(self, node: str, mode: str | None = None) -> dict[str, str]:
        """Puts the iptables of the chosen backend first on the PATH. A node cannot switch later."""
        path = self.cluster.environment()["PATH"]
        folder = self.cluster.directory / node / "xtables"
        if not folder.exists():
            backend = "legacy" if (mode or self.options.proxy_mode) == "iptables-legacy" else "nft"
            program = shutil.which(f"xtables-{backend}-multi", path=path)
            folder.mkdir()
            for name in ("iptables", "ip6tables"):
                for suffix in ("", "-save", "-restore"):
                    (folder / f"{name}{suffix}").symlink_to(str(program))
        return {"PATH": f"{folder}:{path}"}

    def install_network(self, node: str) -> None:
        blocks = self.options.families(plan.pod_blocks(node))
        mtu = self.options.mtu
        if self.options.ipam == "vnet":
            self.cluster.fabric.assign(node, *blocks)
        else:
            mtu -= TUNNEL_OVERHEAD
            self.cluster.configure(
                node,
                [
                    f"link add {TUNNEL} address {_tunnel_mac(node)} mtu {mtu}"
                    f" type vxlan id 1 dev eth0 dstport {TUNNEL_PORT} nolearning udpcsum",
                    f"link set {TUNNEL} up",
                    *(f"address add {block.partition('/')[0]} dev {TUNNEL}" for block in blocks),
                ],
            )
        self._masquerade(node)
        for name in ("ptp", "host-local", "portmap", "loopback"):
            shutil.copy(REFERENCE_PLUGINS / name, self.cluster.path(node, cni.BIN))
        ipam = {
            "type": "host-local",
            "ranges": [[{"subnet": block}] for block in blocks],
            "routes": [{"dst": route} for route in self.options.families(("0.0.0.0/0", "::/0"))],
        }
        plugins = [
            {"type": "ptp", "mtu": mtu, "ipam": ipam},
            {"type": "portmap", "capabilities": {"portMappings": True}},
        ]
        conflist = {"cniVersion": "1.0.0", "name": "reference", "plugins": plugins}
        write_json(self.cluster.path(node, f"{cni.CONF}/10-reference.conflist"), conflist)

    def _masquerade(self, node: str) -> None:
        for pods in self.options.families(plan.POD_RANGES):
            six = "6" if plan.family_of(pods) == 6 else ""
            if self.options.proxy_mode == "nftables":
                rule = f"ip{six} saddr {pods} ip{six} daddr != {pods} masquerade"
                hook = "type nat hook postrouting priority srcnat"
                script = f"table ip{six} egress {{\nchain out {{\n{hook}\n{rule}\n}}\n}}\n"
                self.cluster.run(node, "nft", "-f", "-", input=script)
            else:
                rule = f"-t nat -A POSTROUTING -s {pods} ! -d {pods} -j MASQUERADE"
                self.cluster.run(node, f"ip{six}tables", *rule.split(), env=self._environment(node))

    def stop_tracking_tunnel(self, node: str) -> None:
        """Spares the outer packets connection tracking, which a well-tuned overlay does."""
        for hook in ("prerouting", "output"):
            if self.options.proxy_mode == "nftables":
                chain = f"type filter hook {hook} priority raw\nudp dport {TUNNEL_PORT} notrack"
                script = f"table ip tunnel {{\nchain {hook} {{\n{chain}\n}}\n}}\n"
                self.cluster.run(node, "nft", "-f", "-", input=script)
            else:
                rule = f"-t raw -A {hook.upper()} -p udp --dport {TUNNEL_PORT} -j NOTRACK"
                self.cluster.run(node, "iptables", *rule.split(), env=self._environment(node))

    def join_tunnels(self) -> None:
        """Tells every node of every other. It may be repeated after nodes change."""
        for node in self.cluster.nodes if self.options.ipam == "overlay" else []:
            lines, forwarding = [], ""
            for peer in set(self.cluster.nodes) - {node}:
                mac = _tunnel_mac(peer)
                forwarding += f"fdb replace {mac} dev {TUNNEL} dst {self.cluster.address(peer)}\n"
                for block in self.options.families(plan.pod_blocks(peer)):
                    hop = block.partition("/")[0]
                    lines.append(f"neighbour replace {hop} lladdr {mac} dev {TUNNEL} nud permanent")
                    lines.append(f"route replace {block} via {hop} dev {TUNNEL} onlink")
            self.cluster.configure(node, lines)
            self.cluster.run(node, "bridge", "-batch", "-", input=forwarding)
