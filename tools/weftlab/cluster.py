"""What the parts of a lab share: its options, its hosts' addresses and its Kubernetes objects."""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path

from . import control_plane, manifests, plan, programs
from .api import Api
from .control_plane import ControlPlane
from .errors import LabError, NotFound
from .fabric import Fabric
from .files import Files
from .hosts import Argument, Hosts
from .manifests import Manifests, Object
from .options import Options


class Cluster(Hosts):
    def __init__(self, options: Options | None = None, name: str | None = None) -> None:
        """Without options, it takes those of the running lab of this name."""
        super().__init__(name)
        self.options_file = self.directory / "options.json"
        self.options = options or self._saved_options()
        self.families = [4, 6] if self.options.dual_stack else [4]
        self.fabric = Fabric(self, self.options.mtu)
        self.api = Api(self)
        self.control = ControlPlane(self, self.options, self.api)
        files = Files(self, self.options)
        self.manifest_folder = files.folder
        self.objects: Api | Files = files if self.options.control == "files" else self.api
        self.get, self.patch = self.objects.get, self.objects.patch
        self.scopes: list[contextlib.ExitStack] = []

    def _saved_options(self) -> Options:
        if not self.options_file.exists():
            raise LabError(f"lab {self.name} is not up: run `tools/lab up`")
        return Options(**json.loads(self.options_file.read_text()))

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """When the block ends, undoes what was made inside it, in reverse order."""
        with contextlib.ExitStack() as stack:
            self.scopes.append(stack)
            try:
                yield
            finally:
                # Changes made while undoing must not be recorded in an outer scope.
                outer, self.scopes = self.scopes[:-1], []
                try:
                    stack.close()
                finally:
                    self.scopes = outer

    def defer(self, undo: Callable[[], object], only_if: Callable[[], bool] = lambda: True) -> None:
        if self.scopes:
            self.scopes[-1].callback(lambda: only_if() and undo())

    @property
    def nodes(self) -> list[str]:
        names = [path.parent.name for path in self.directory.glob("node*/root")]
        return sorted(names, key=plan.node_number)

    def pod_file(self, name: object) -> Path:
        return self.directory / "pods" / f"{str(name).replace('/', '_')}.json"

    def pod_record(self, name: object) -> Object:
        try:
            record: Object = json.loads(self.pod_file(name).read_text())
        except FileNotFoundError:
            raise LabError(f"lab {self.name} has no pod {name}") from None
        return record

    def locate(self, host: object) -> tuple[str, Path]:
        """Adds pods (NAMESPACE/NAME) and bare sandboxes (NODE:NAME) to the hosts."""
        if "/" in str(host):
            record = self.pod_record(host)
            node, netns = record["node"], record["netns"]
        else:
            node, _, sandbox = str(host).partition(":")
            netns = sandbox and f"/run/netns/{sandbox}"
        return (node, self.path(node, netns)) if netns else super().locate(node)

    def addresses(self, host: object) -> list[str]:
        self.locate(host)
        if "/" in str(host):
            return list(self.pod_record(host)["addresses"])
        if host == "fabric":
            return self.options.families(plan.GATEWAY)
        return list(self.fabric.nic(str(host))["primary"])

    def address(self, host: object, family: int = 4) -> str:
        return plan.pick(self.addresses(host), family, str(host))

    def find(self, kind: str, name: str) -> Object | None:
        try:
            return self.get(kind, name)
        except NotFound:
            return None

    def apply(self, source: Manifests) -> None:
        items = manifests.read(source)
        if self.scopes:
            self._defer_removal(items)
        self.objects.apply(items)

    def _defer_removal(self, items: list[Object]) -> None:
        new, namespaces = [], []
        for item in items:
            if item["kind"] == "Namespace":
                # Deleting one takes seconds, during which its name cannot be used.
                name = item["metadata"]["name"]
                old = self.find("Namespace", name) or {"metadata": {}}
                namespaces.append(manifests.new("Namespace", name, old["metadata"].get("labels")))
            elif not self.objects.exists(item):
                new.append(item)
        if new:
            self.defer(lambda: self.objects.delete(new))
        if namespaces:
            self.defer(lambda: self.objects.apply(namespaces))

    def delete(self, source: Manifests) -> None:
        self.objects.delete(manifests.read(source))

    def cluster_ip(self, service: str, family: int = 4) -> str:
        return plan.pick(self.get("Service", service)["spec"]["clusterIPs"], family, service)

    def node_port(self, service: str, index: int = 0) -> int:
        return int(self.get("Service", service)["spec"]["ports"][index]["nodePort"])

    def _client(self, program: str, argv: tuple[Argument, ...], input: str | None) -> str:
        command = (control_plane.HOST, programs.find(program), *argv)
        env = self.control.client_environment()
        return self.run(*command, input=input, env=env, timeout=600).stdout

    def kubectl(self, *argv: Argument, input: str | None = None) -> str:
        return self._client("kubectl", argv, input)

    def helm(self, *argv: Argument, input: str | None = None) -> str:
        return self._client("helm", argv, input)
