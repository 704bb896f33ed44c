"""Replicas of weft-api-relay on a lab that has no kubelets, and tokens for their clients."""

import contextlib
import http.client
import signal
from collections.abc import Sequence
from pathlib import Path

from . import manifests, programs
from .agents import exchange
from .lab import Lab
from .metrics import Metrics

NAME = "weft-api-relay"
PORT, METRICS_PORT = 9762, 9763
READER = "relay-reader"


class ApiRelays:
    def __init__(self, lab: Lab) -> None:
        self.lab = lab
        self.kubeconfig = lab.control.kubeconfig
        role = {"kind": "ClusterRole", "name": "cluster-admin"}
        subject = {"kind": "ServiceAccount", "namespace": "kube-system", "name": READER}
        lab.apply(
            [
                manifests.new("ConfigMap", f"kube-system/{NAME}"),
                manifests.new("ServiceAccount", f"kube-system/{READER}"),
                manifests.new("ClusterRoleBinding", READER, roleRef=role, subjects=[subject]),
            ]
        )
        self.token_file = self.write_token(lab.directory / "relay.token")
        self.agent_settings = {"apiRelay.tokenFile": str(self.token_file)}

    def token(self, account: str = READER, audiences: Sequence[str] = (NAME,)) -> str:
        path = f"/api/v1/namespaces/kube-system/serviceaccounts/{account}/token"
        spec = {"audiences": audiences, "expirationSeconds": 86400}
        return str(self.lab.api.request("POST", path, {"spec": spec})["status"]["token"])

    def write_token(self, path: Path, account: str = READER) -> Path:
        draft = path.with_suffix(".new")
        draft.write_text(self.token(account))
        return draft.replace(path)

    def start(self, host: str, wait: bool = True, program: Path = programs.BUILD / NAME) -> None:
        settings = {"kubeconfig": self.kubeconfig, "nodeName": host}
        settings["address"] = self.lab.address(host)
        words = [f"--set={key}={value}" for key, value in settings.items()]
        self.lab.start_daemon(host, NAME, program, *words)
        if wait:
            self.wait_until_ready(host)

    def wait_until_ready(self, host: str) -> None:
        def is_ready() -> bool:
            with contextlib.suppress(OSError, http.client.HTTPException):
                return self.get(host, "/readyz")[0] == http.HTTPStatus.OK
            return False

        self.lab.wait_for_daemon(host, NAME, is_ready, timeout=900)

    def stop(self, host: str, number: signal.Signals = signal.SIGKILL) -> int | None:
        return self.lab.stop_daemon(host, NAME, number)

    def pid(self, host: str) -> int | None:
        return self.lab.daemon_pid(host, NAME)

    def get(self, host: str, path: str) -> tuple[int, str]:
        with self.lab.socket(host) as stream:
            stream.settimeout(60)
            stream.connect(("127.0.0.1", METRICS_PORT))
            response, body = exchange(stream, "GET", path)
        return response.status, body.decode()

    def metrics(self, host: str) -> Metrics:
        return Metrics(self.get(host, "/metrics")[1])
