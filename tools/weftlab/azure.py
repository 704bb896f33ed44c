"""Azure Resource Manager and Entra ID, written from their documentation, for weft-azure's tests.

They run in this process and listen on the host `control`. The fabric carries an address, and IMDS
lists it, only once the operation that assigns it has ended.
"""

import contextlib
import copy
import json
import socket
import ssl
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import parse_qsl

from . import plan
from .azure_network import GROUP, Machine, Network, Refusal
from .cluster import Cluster
from .manifests import Object

PORT = 8443
URL = f"https://{plan.CONTROL[0]}:{PORT}"
TENANT, CLIENT, SECRET, ASSERTION = "tenant-1", "client-1", "s3cr&t=+ %", "header.claims.signature"
ASSERTION_TYPE = "urn:ietf:params:oauth:client-assertion-type:jwt-bearer"

Reply = tuple[int, Object, dict[str, str]]


@dataclass
class Call:
    method: str
    path: str
    headers: dict[str, str]
    body: str
    status: int = 0
    time: float = field(default_factory=time.monotonic)


def error(status: int, code: str, message: str = "", **headers: str) -> Reply:
    return status, {"error": {"code": code, "message": message or code}}, headers


class Azure:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.network = Network(cluster)
        self.lock = threading.RLock()
        self.machines: dict[str, Machine] = {}
        self.operations: dict[str, Object] = {}
        self.calls: list[Call] = []
        self.timers: list[threading.Timer] = []

        # What tests may change.
        self.hook: Callable[[Call], Reply | None] = lambda _: None
        self.may_write = True
        self.may_list_addresses = True
        self.token_seconds = 3600
        self.operation_seconds = 0.2
        self.write_burst, self.write_refill_seconds = 12, 15.0

        pki = cluster.control.pki
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.tls.load_cert_chain(pki / "api.crt", pki / "api.key")
        self.listener = cluster.socket("control")
        self.listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.listener.bind((plan.CONTROL[0], PORT))
        self.listener.listen(128)
        self.thread = threading.Thread(target=self._accept, daemon=True)
        self.thread.start()
        cluster.defer(self.close)

    def close(self) -> None:
        self.listener.shutdown(socket.SHUT_RDWR)
        self.thread.join()
        self.listener.close()
        for timer in self.timers:
            timer.cancel()
            timer.join()
        self.network.clear(list(self.machines.values()))

    def register(self, node: str, standalone: bool = False) -> Machine:
        """Makes a node a scale-set instance or a VM, with the NICs that it has now."""
        machine = self.machines[node] = Machine(self.cluster, node, standalone)
        self.cluster.patch("Node", node, {"spec": {"providerID": f"azure://{machine.id}"}})
        return machine

    def edit(self, node: str, change: Callable[[Object], object], nic: str = "eth0") -> None:
        """Changes a NIC's properties as another writer would."""
        with self.lock:
            machine = self.machines[node]
            change(machine.nics[nic])
            machine.version += 1
            self.network.realise(machine)

    def reapply_model(self, node: str) -> None:
        """Leaves only the ipconfigs that the machine was made with. It does not reboot."""

        def reset(nic: Object) -> None:
            configs = nic["ipConfigurations"]
            nic["ipConfigurations"] = [c for c in configs if c["name"].startswith("ipconfig")]

        for name in self.machines[node].nics:
            self.edit(node, reset, name)

    def writes(self) -> list[Call]:
        return [call for call in list(self.calls) if call.method == "PUT" and call.status]

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                plain = self.listener.accept()[0]
                threading.Thread(target=self._serve, args=(plain,), daemon=True).start()

    def _serve(self, plain: socket.socket) -> None:
        azure = self

        class Handler(BaseHTTPRequestHandler):
            def answer(self) -> None:
                body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
                call = Call(self.command, self.path, dict(self.headers), body)
                azure.calls.append(call)
                with azure.lock:
                    call.status, reply, headers = azure.hook(call) or azure.answer(call)
                    data = json.dumps(reply).encode()
                self.send_response_only(call.status)
                for name, value in {**headers, "Content-Length": str(len(data))}.items():
                    self.send_header(name.replace("_", "-"), value)
                self.end_headers()
                self.wfile.write(data)

            do_GET = do_PUT = do_POST = answer

        server: Any = None
        with contextlib.suppress(OSError), self.tls.wrap_socket(plain, server_side=True) as stream:
            Handler(stream, ("", 0), server)

    def _issue_token(self, call: Call) -> Reply:
        form = dict(parse_qsl(call.body))
        common = {
            "grant_type": "client_credentials",
            "client_id": CLIENT,
            "scope": f"{URL}/.default",
        }
        proofs = {
            "secret": {"client_secret": SECRET},
            "workload": {"client_assertion": ASSERTION, "client_assertion_type": ASSERTION_TYPE},
        }
        for kind, proof in proofs.items():
            if form == common | proof:
                token = f"{kind}.{time.time() + self.token_seconds}"
                return 200, {"access_token": token, "expires_in": self.token_seconds}, {}
        return 400, {"error": "invalid_client", "error_description": "AADSTS7000215: invalid"}, {}

    def answer(self, call: Call) -> Reply:
        path, _, query = call.path.partition("?")
        if call.method == "POST" and path == f"/{TENANT}/oauth2/v2.0/token":
            return self._issue_token(call)
        if float(call.headers.get("Authorization", "").partition(".")[2] or 0) < time.time():
            return error(401, "ExpiredAuthenticationToken")
        if "api-version=" not in query:
            return error(400, "MissingApiVersionParameter")
        if path.endswith("/networkInterfaces") and not self.may_list_addresses:
            return error(403, "AuthorizationFailed", "The client lacks networkInterfaces/read.")
        if path in self.operations:
            return 200, self.operations[path], {"Retry-After": "1"}
        for machine in self.machines.values():
            if resource := machine.describe(path):
                if call.method == "GET":
                    return 200, resource, {"ETag": machine.etag}
                return self._write(machine, path, call)
        return error(404, "ResourceNotFound")

    def _write(self, machine: Machine, path: str, call: Call) -> Reply:
        now, body = time.monotonic(), json.loads(call.body)
        if not self.may_write:
            return error(403, "AuthorizationFailed", "The client does not have authorization.")
        if "storageProfile" in body["properties"]:
            return error(403, "LinkedAuthorizationFailed", "No access to the image's gallery.")
        machine.paid_until = max(machine.paid_until, now)
        wait = machine.paid_until - now - (self.write_burst - 1) * self.write_refill_seconds
        if wait > 0:
            return error(429, "OperationNotAllowed", Retry_After=str(int(wait) + 1))
        machine.paid_until += self.write_refill_seconds
        if call.headers.get("If-Match", machine.etag) != machine.etag:
            return error(412, "PreconditionFailed")
        if machine.state == "Updating":
            return error(429, "RetryableErrorDueToAnotherOperation", Retry_After="1")
        try:
            before = copy.deepcopy(machine.nics)
            machine.replace(path, body)
        except Refusal as refusal:
            return error(400, *refusal.args)
        # The network provider refuses at once. Behind the compute provider, the operation fails.
        if machine.standalone and not self.network.fits(machine):
            machine.nics = before
            return error(400, "SubnetIsFull", "The subnet does not have enough capacity.")
        for address in self.network.taken.intersection(machine.static_addresses().values()):
            machine.nics = before
            message = f"IP configuration {path} is using the private IP address {address} which"
            return error(400, "PrivateIPAddressIsAllocated", f"{message} is already allocated.")

        operation = f"{GROUP}/operations/{uuid.uuid4()}"
        self.operations[operation] = {"status": "InProgress"}
        machine.state = "Updating"
        self.timers.append(threading.Timer(self.operation_seconds, self._end, (machine, operation)))
        self.timers[-1].start()
        url = f"{URL}{operation}?api-version=2024-07-01&t={'x' * 4096}"
        return 200, machine.describe(path) or {}, {"Azure-AsyncOperation": url, "Retry-After": "1"}

    def _end(self, machine: Machine, operation: str) -> None:
        with self.lock:
            result: Object = {"status": "Succeeded"}
            if self.network.fits(machine):
                self.network.realise(machine)
            else:
                cause = {"code": "SubnetIsFull", "message": "The subnet has no capacity."}
                failure = {"code": "NetworkingInternalOperationError", "details": [cause]}
                result = {"status": "Failed", "error": failure}
            self.operations[operation], machine.state = result, result["status"]
            machine.version += 1
