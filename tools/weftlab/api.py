"""A small client for the lab's API server, with an administrator's rights."""

import http.client
import json
import socket
import ssl
from typing import Any
from urllib.parse import quote

from . import manifests, plan
from .errors import LabError, NotFound
from .hosts import Hosts
from .manifests import Object
from .wait import wait_for

MERGE_PATCH = "application/merge-patch+json"
APPLY_PATCH = "application/apply-patch+yaml"


class Api:
    def __init__(self, hosts: Hosts) -> None:
        self.hosts = hosts
        self.idle: list[http.client.HTTPConnection] = []
        self.resources: dict[tuple[str, str], Object] = {}

    def _connect(self) -> http.client.HTTPConnection:
        pki = self.hosts.directory / "pki"
        context = ssl.create_default_context(cafile=pki / "ca.crt")
        context.load_cert_chain(pki / "admin.crt", pki / "admin.key")
        with self.hosts.netns("control"):
            plain = socket.create_connection((plan.CONTROL[0], plan.API_PORT), timeout=120)
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection = http.client.HTTPConnection(plan.CONTROL[0], plan.API_PORT)
        # It must never reconnect by itself: it would do so from the machine's own network.
        connection.auto_open = 0
        connection.sock = context.wrap_socket(plain, server_hostname=plan.CONTROL[0])
        return connection

    def _exchange(self, method: str, path: str, body: str | None, kind: str) -> tuple[int, bytes]:
        while True:
            try:
                connection, reused = self.idle.pop(), True
            except IndexError:
                connection, reused = self._connect(), False
            try:
                connection.request(method, path, body, {"Content-Type": kind})
                response = connection.getresponse()
                data = response.read()
            except (OSError, http.client.HTTPException):
                connection.close()
                if reused:
                    continue
                raise
            self.idle.append(connection)
            return response.status, data

    def close(self) -> None:
        while self.idle:
            self.idle.pop().close()

    def request(
        self, method: str, path: str, body: Any = None, content_type: str | None = None
    ) -> Any:
        """Returns the parsed reply. A PATCH is a merge patch unless told otherwise."""
        kind = content_type or (MERGE_PATCH if method == "PATCH" else "application/json")
        text = None if body is None else json.dumps(body, default=str)
        try:
            status, data = self._exchange(method, path, text, kind)
        except (OSError, http.client.HTTPException) as error:
            raise LabError(f"{method} {path}: cannot reach the API server: {error}") from None
        reply = json.loads(data) if data.startswith(b"{") else data.decode()
        if status >= 400:
            message = reply.get("message") if isinstance(reply, dict) else reply
            raise (NotFound if status == 404 else LabError)(f"{method} {path}: {status} {message}")
        return reply

    def read(self, path: str) -> bytes:
        """A reply as it was sent."""
        status, data = self._exchange("GET", path, None, "application/json")
        if status != 200:
            raise LabError(f"GET {path}: {status} {data.decode()}")
        return data

    def answers(self, path: str) -> bool:
        try:
            self.request("GET", path)
        except LabError:
            return False
        return True

    def _resource(self, root: str, kind: str) -> Object:
        def discover() -> Object | None:
            if (root, kind) not in self.resources and self.answers(root):
                for resource in self.request("GET", root)["resources"]:
                    if "/" not in resource["name"]:
                        self.resources[root, resource["kind"]] = resource
            return self.resources.get((root, kind))

        # A kind whose definition was applied just now takes a moment to be served.
        try:
            return wait_for(discover, timeout=10)
        except TimeoutError:
            raise LabError(f"the API server does not serve {kind} under {root}") from None

    def _path(self, item: Object) -> str:
        version, metadata = item["apiVersion"], item["metadata"]
        root = "/api/v1" if version == "v1" else f"/apis/{version}"
        resource = self._resource(root, item["kind"])
        if resource["namespaced"]:
            root += f"/namespaces/{quote(metadata.get('namespace', 'default'), safe='')}"
        return f"{root}/{resource['name']}/{quote(str(metadata['name']), safe='')}"

    def get(self, kind: str, name: str) -> Object:
        item: Object = self.request("GET", self._path(manifests.new(kind, name)))
        return item

    def exists(self, item: Object) -> bool:
        return self.answers(self._path(item))

    def apply(self, items: list[Object]) -> None:
        """Server-side apply, which also sets a given status and makes a missing Namespace."""
        for item in items:
            path, query = self._path(item), "?fieldManager=weft-lab&force=true"
            body = {key: value for key, value in item.items() if key != "status"}
            try:
                self.request("PATCH", path + query, body, APPLY_PATCH)
            except NotFound:
                self.apply([manifests.new("Namespace", item["metadata"]["namespace"])])
                self.request("PATCH", path + query, body, APPLY_PATCH)
            if item.get("status"):
                self.request("PATCH", f"{path}/status", {"status": item["status"]})

    def create(self, item: Object) -> None:
        self.request("POST", self._path(item).rpartition("/")[0], item)

    def patch(self, kind: str, name: str, patch: Object) -> None:
        path = self._path(manifests.new(kind, name))
        if rest := {key: value for key, value in patch.items() if key != "status"}:
            self.request("PATCH", path, rest)
        if "status" in patch:
            self.request("PATCH", f"{path}/status", {"status": patch["status"]})

    def delete(self, items: list[Object]) -> None:
        for item in items:
            try:
                self.request("DELETE", self._path(item) + "?gracePeriodSeconds=0")
            except NotFound:
                continue

    def terminate_pod(self, name: str) -> None:
        self.request("DELETE", self._path(manifests.new("Pod", name)) + "?gracePeriodSeconds=3600")
