"""Weft on the lab's nodes: the plugin's files, the agent's process, and ways to ask it things."""

import http.client
import json
import shutil
import signal
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from . import cni, programs, wireguard
from .cluster import Cluster
from .errors import LabError
from .hosts import Argument
from .metrics import Metrics

UNIT = "weftd"
SOCKET = "/run/weft/weftd.sock"
CONFLIST = f"{cni.CONF}/05-weft.conflist"

Settings = Mapping[str, object]


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


class Agents:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.overridden: set[str] = set()

    def install_plugin(self, node: str, build: Path = programs.BUILD) -> None:
        """Installs by rename, as `weft prepare-node` does, so a running plugin can be replaced."""
        folder = self.cluster.path(node, cni.BIN)
        for libraries in build.glob("weft-cni-lib-*"):
            if not (folder / libraries.name).exists():
                shutil.copytree(libraries, folder / libraries.name)
        shutil.copy(build / "weft-cni", folder / ".weft-cni")
        (folder / ".weft-cni").replace(folder / "weft-cni")

    def command(
        self, node: str, settings: Settings | None = None, build: Path = programs.BUILD
    ) -> list[Argument]:
        options = self.cluster.options
        values: dict[str, object] = {"nodeName": node, "ipam": options.ipam}
        values["podCIDRs"] = ",".join(options.pod_ranges)
        if options.control == "files":
            values["manifests"] = str(self.cluster.manifest_folder)
        else:
            values["kubeconfig"] = str(self.cluster.control.kubeconfig)
        values = {**values, **options.settings, **(settings or {})}
        pairs = [f"{key}={_text(value)}" for key, value in values.items() if value is not None]
        under = wireguard.wrapper(self.cluster, node, values.get("encryption") == "wireguard")
        return [*under, build / "weftd", *(word for pair in pairs for word in ("--set", pair))]

    def start(
        self,
        node: str,
        settings: Settings | None = None,
        wait: bool = True,
        build: Path = programs.BUILD,
        under: Sequence[Argument] = (),
    ) -> None:
        """Runs the agent of a build folder, as the last arguments of `under` if that is given."""
        if self.cluster.options.control == "kubelet":
            raise LabError("in this lab the kubelets run the agents: use `kubectl`")
        self._defer_restore(node)
        if (settings or {}).get("xdp", self.cluster.options.settings.get("xdp")) not in (
            None,
            "off",
        ):
            self.cluster.fabric.prepare_for_xdp(node)
        self.cluster.start_daemon(node, UNIT, *under, *self.command(node, settings, build))
        if settings or under or build != programs.BUILD:
            self.overridden.add(node)
        if wait:
            self.wait_until_ready(node)

    def wait_until_ready(self, node: str) -> None:
        self.cluster.wait_for_daemon(node, UNIT, lambda: self._is_ready(node), timeout=120)

    def _is_ready(self, node: str) -> bool:
        try:
            _, status = self.request(node, "GET", "/v1/status")
        except (OSError, http.client.HTTPException):
            return False
        assert status["ready"], json.dumps(status)
        return self.cluster.path(node, CONFLIST).exists()

    def stop(self, node: str, number: signal.Signals = signal.SIGTERM) -> int | None:
        self.cluster.pause_pid(node)
        self._defer_restore(node)
        self.overridden.discard(node)
        return self.cluster.stop_daemon(node, UNIT, number)

    def kill(self, node: str) -> None:
        self.stop(node, signal.SIGKILL)

    def restart(self, node: str, settings: Settings | None = None, wait: bool = True) -> None:
        self.stop(node)
        self.start(node, settings, wait)

    def _defer_restore(self, node: str) -> None:
        if not self.pid(node) or node in self.overridden:
            return

        def restore() -> None:
            if self.cluster.has_host(node) and (node in self.overridden or not self.pid(node)):
                self.restart(node)

        self.cluster.defer(restore)

    def pid(self, node: str) -> int | None:
        return self.cluster.daemon_pid(node, UNIT)

    def log(self, node: str) -> str:
        return self.cluster.log(node, UNIT)

    def request(self, node: str, method: str, path: str, body: Any = None) -> tuple[int, Any]:
        """Calls the agent's API. A reply in JSON is parsed."""
        with socket.socket(socket.AF_UNIX) as stream:
            stream.settimeout(60)
            stream.connect(str(self.cluster.path(node, SOCKET)))
            payload = body if body is None or isinstance(body, str | bytes) else json.dumps(body)
            response, data = exchange(stream, method, path, payload)
        is_json = data and response.getheader("Content-Type", "").startswith("application/json")
        return response.status, json.loads(data) if is_json else data.decode()

    def metrics(self, node: str) -> Metrics:
        status, text = self.request(node, "GET", "/v1/metrics")
        if status != 200:
            raise LabError(f"metrics of {node}: {status} {text}")
        return Metrics(text)

    def weft(self, node: str, *argv: Argument) -> Any:
        """What a command prints with `-o json`, even one whose exit status reports a problem."""
        done = self.cluster.run(node, "weft", *argv, "-o", "json", check=False)
        if not done.stdout:
            raise LabError(f"weft on {node}: exit status {done.returncode}\n{done.stderr}")
        return json.loads(done.stdout)

    def flows(self, node: str, *filters: Argument) -> list[Any]:
        """Flow records. A name that the agent does not know yet gives none, so tests can poll."""
        done = self.cluster.run(node, "weft", "flows", *filters, "-o", "json", check=False)
        if done.returncode and "there is no " not in done.stderr:
            raise LabError(f"weft flows on {node}: exit status {done.returncode}\n{done.stderr}")
        return [json.loads(line) for line in done.stdout.splitlines()]


def exchange(
    stream: socket.socket,
    method: str,
    path: str,
    body: str | bytes | None = None,
    headers: Mapping[str, str] | None = None,
) -> tuple[http.client.HTTPResponse, bytes]:
    """One HTTP request on a socket that is already connected."""
    connection = http.client.HTTPConnection("localhost")
    connection.auto_open = 0
    connection.sock = stream
    connection.request(method, path, body, dict(headers or {}))
    with connection.getresponse() as response:
        return response, response.read()
