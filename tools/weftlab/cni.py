"""The container runtime's side of CNI: sandboxes, and calls to a node's plugins."""

import json
import subprocess
from collections.abc import Mapping

from .cluster import Cluster
from .errors import LabError
from .manifests import Object
from .wait import wait_for

BIN = "/opt/cni/bin"
CONF = "/etc/cni/net.d"
TRY_AGAIN_LATER = 11


class Runtime:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster

    def add_sandbox(self, node: str, name: str) -> str:
        script = 'ip netns add "$0" && exec nsenter --net="/run/netns/$0" ip link set lo up'
        self.cluster.run(node, "sh", "-c", script, name)
        self.cluster.defer(lambda: self.remove_sandbox(node, name))
        return f"/run/netns/{name}"

    def remove_sandbox(self, node: str, name: str) -> None:
        if self.cluster.has_host(node) and self.cluster.path(node, f"/run/netns/{name}").exists():
            self.cluster.run(node, "ip", "netns", "delete", name)

    def plugins(self, node: str) -> list[Object]:
        """The configuration that each plugin of the node's first conflist is given."""
        paths = sorted(self.cluster.path(node, CONF).glob("*.conflist"))
        if not paths:
            raise LabError(f"{node} has no network configuration in {CONF}")
        conflist = json.loads(paths[0].read_text())
        common = {key: conflist[key] for key in ("cniVersion", "name")}
        return [{**plugin, **common} for plugin in conflist["plugins"]]

    def call(
        self,
        node: str,
        command: str,
        container_id: str = "",
        netns: str = "",
        ifname: str = "eth0",
        args: Mapping[str, str] | None = None,
        config: Object | str | None = None,
        env: Mapping[str, str] | None = None,
    ) -> subprocess.CompletedProcess[str]:
        """Runs one plugin, by default the node's first. An empty variable is left unset."""
        config = self.plugins(node)[0] if config is None else config
        plugin = config.get("type", "weft-cni") if isinstance(config, dict) else "weft-cni"
        variables = {
            "CNI_COMMAND": command,
            "CNI_CONTAINERID": container_id,
            "CNI_NETNS": netns,
            "CNI_IFNAME": ifname,
            "CNI_PATH": BIN,
            "CNI_ARGS": ";".join(f"{key}={value}" for key, value in (args or {}).items()),
            **(env or {}),
        }
        return self.cluster.run(
            node,
            f"{BIN}/{plugin}",
            input=config if isinstance(config, str) else json.dumps(config),
            env={key: value for key, value in variables.items() if value},
            check=False,
            timeout=120,
        )

    def chain(
        self,
        node: str,
        command: str,
        sandbox: tuple[str, str],
        args: Mapping[str, str],
        capabilities: Object,
        result: Object | None = None,
    ) -> Object:
        """Runs every plugin for a container id and its namespace. Returns the last result."""
        plugins = self.plugins(node)
        for config in reversed(plugins) if command == "DEL" else plugins:
            wanted = config.pop("capabilities", {})
            if given := {key: value for key, value in capabilities.items() if wanted.get(key)}:
                config["runtimeConfig"] = given
            if result:
                config["prevResult"] = result
            output = self._insist(node, command, sandbox, args, config)
            result = json.loads(output) if command == "ADD" else result
        return result or {}

    def _insist(
        self,
        node: str,
        command: str,
        sandbox: tuple[str, str],
        args: Mapping[str, str],
        config: Object,
    ) -> str:
        """Repeats a call for as long as the plugin says to try again, as a kubelet would."""

        def attempt() -> subprocess.CompletedProcess[str]:
            done = self.call(node, command, *sandbox, args=args, config=config)
            if not done.returncode:
                return done
            message = f"CNI {command} on {node}: {done.stdout.strip()} {done.stderr.strip()}"
            if done.stdout.startswith("{") and json.loads(done.stdout)["code"] == TRY_AGAIN_LATER:
                raise AssertionError(message)
            raise LabError(message)

        try:
            return wait_for(attempt, "the plugin", timeout=20).stdout
        except TimeoutError as error:
            raise LabError(str(error)) from None
