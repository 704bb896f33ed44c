"""Hosts: sets of namespaces, and the commands and daemons that run in them.

A lab is one folder and one cgroup, with a cgroup for each host below it. Inside a host's cgroup,
`pause` keeps the namespaces alive, `commands` holds one-off commands, and each daemon has its own.
"""

import contextlib
import fcntl
import json
import os
import re
import shlex
import shutil
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from . import cgroups, linux, programs
from .errors import LabError
from .wait import wait_for

LABS = Path("/var/cache/weft-lab")
JOIN_CGROUP = 'echo 0 > "$0/cgroup.procs" && exec "$@"'
OWN_SYSFS = 'mount -n -t sysfs sysfs /sys && exec "$@"'
FAMILIES = {4: socket.AF_INET, 6: socket.AF_INET6}

Argument = str | int | Path
Socket = socket.socket


def write_json(path: Path, value: Any, scratch: Path | None = None) -> None:
    """Replaces a file in one step. The scratch folder hides the draft from a watching agent."""
    draft = (scratch or path.parent) / f".{os.urandom(8).hex()}"
    draft.write_text(json.dumps(value, default=str) + "\n")
    draft.replace(path)


def python_module(module: str) -> list[Argument]:
    """A command that runs one of this package's modules without importing the others."""
    code = (
        "import runpy, sys; package = sys.modules['weftlab'] = type(sys)('weftlab');"
        f"package.__path__ = [{str(Path(__file__).parent)!r}];"
        f"runpy.run_module('weftlab.{module}', run_name='__main__')"
    )
    return [sys.executable, "-I", "-S", "-c", code]


class Hosts:
    def __init__(self, name: str | None = None) -> None:
        self.name = name or os.environ.get("WEFT_LAB") or "default"
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,47}", self.name):
            raise LabError(f"lab name {self.name!r}: expected up to 48 letters, digits or -_.")
        self.directory = LABS / self.name
        self.children: list[subprocess.Popen[str]] = []
        self.daemons: dict[tuple[str, str], subprocess.Popen[str]] = {}

    @property
    def cgroup(self) -> Path:
        return cgroups.mount_point() / f"weft-lab-{self.name}"

    @contextlib.contextmanager
    def locked(self, subject: str) -> Iterator[None]:
        """Excludes other threads and other `lab` commands."""
        with open(self.directory / f"{subject}.lock", "w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def create_host(self, name: str, node: bool = False) -> None:
        cgroup = self.cgroup / name
        for child in ("pause", "commands"):
            (cgroup / child).mkdir(parents=True)
        (self.directory / name).mkdir()
        argv = [*python_module("pause"), name, cgroup, self.directory / name / "sockets"]
        if node:
            argv.append(self.directory / name / "root")
        pause = self._start_logged(name, "pause", [str(word) for word in argv], self.environment())
        wait_for(lambda: pause.poll() is not None or self.has_host(name), f"host {name}", 120)
        if pause.returncode is not None:
            raise LabError(f"cannot make the namespaces of {name}:\n{self.log(name, 'pause')}")

    def remove_host(self, name: str) -> None:
        cgroups.destroy(self.cgroup / name)
        shutil.rmtree(self.directory / name)

    def has_host(self, name: str) -> bool:
        return "/" not in name and bool(cgroups.processes(self.cgroup / name / "pause"))

    def is_node(self, name: str) -> bool:
        return (self.directory / name / "root").exists()

    def pause_pid(self, name: str) -> int:
        if not self.has_host(name):
            raise LabError(f"lab {self.name} has no host {name!r}")
        return cgroups.processes(self.cgroup / name / "pause")[0]

    def path(self, node: str, path: str | Path) -> Path:
        """A path on the machine for a file as the node sees it."""
        return Path(f"/proc/{self.pause_pid(node)}/root") / str(path).lstrip("/")

    def locate(self, host: object) -> tuple[str, Path]:
        """The host whose cgroup a command joins, and the network namespace that it enters."""
        return str(host), Path(f"/proc/{self.pause_pid(str(host))}/ns/net")

    def environment(self, extra: Mapping[str, str] | None = None) -> dict[str, str]:
        """This process's environment, without variables that name a proxy or a real cluster."""
        env = {
            key: value
            for key, value in os.environ.items()
            if not key.lower().endswith("_proxy") and not key.startswith(("KUBE", "HELM_"))
        }
        env["PATH"] = f"{programs.BUILD}:{env.get('PATH', os.defpath)}:/usr/sbin:/sbin"
        return {**env, **(extra or {})}

    def command(self, host: object, argv: Iterable[Argument], unit: str = "commands") -> list[str]:
        """A command line that becomes `argv` inside the host, with no process left in between."""
        owner, netns = self.locate(host)
        enter: list[Argument] = ["nsenter", f"--net={netns}"]
        if owner == host and self.is_node(owner):
            enter += ["--target", self.pause_pid(owner), "--mount", "--uts", "--cgroup"]
            enter += ["env", "-C", os.getcwd()]
        else:
            enter += ["unshare", "--mount", "sh", "-c", OWN_SYSFS, "sh"]
        words = ["sh", "-c", JOIN_CGROUP, self.cgroup / owner / unit, *enter, *argv]
        return [str(word) for word in words]

    def run(
        self,
        host: object,
        *argv: Argument,
        input: str | None = None,
        env: Mapping[str, str] | None = None,
        check: bool = True,
        timeout: float = 60,
    ) -> subprocess.CompletedProcess[str]:
        result = subprocess.run(
            self.command(host, argv),
            input=input or "",
            env=self.environment(env),
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout,
            check=False,
        )
        if check and result.returncode:
            raise LabError(
                f"{shlex.join(map(str, argv))} on {host}: exit status {result.returncode}\n"
                f"{result.stderr}{result.stdout}".rstrip()
            )
        return result

    def spawn(self, host: object, *argv: Argument, **popen: Any) -> subprocess.Popen[str]:
        popen = {"text": True, **popen, "env": self.environment(popen.get("env"))}
        self.children.append(child := subprocess.Popen(self.command(host, argv), **popen))
        return child

    def configure(self, host: object, lines: Iterable[str], family: int | None = None) -> None:
        """Runs lines of `ip` commands."""
        flags = [f"-{family}"] if family else []
        self.run(host, "ip", *flags, "-batch", "-", input="".join(f"{line}\n" for line in lines))

    def ip(self, host: object, *words: str) -> Any:
        """What `ip -json` prints, parsed."""
        output = self.run(host, "ip", "-json", *" ".join(words).split()).stdout
        return json.loads(output) if output.strip() else []

    def socket(
        self, host: object, family: int = 4, type: int = socket.SOCK_STREAM, proto: int = 0
    ) -> Socket:
        """A socket as a process on the host would make it: in its namespace and its cgroup."""
        owner, netns = self.locate(host)
        request = struct.pack("3i", FAMILIES.get(family, family), type, proto)
        with socket.socket(socket.AF_UNIX) as pause, open(netns) as target:
            pause.connect(str(self.directory / owner / "sockets"))
            socket.send_fds(pause, [request], [target.fileno()])
            reply, made, _, _ = socket.recv_fds(pause, 16, 1)
        if not made:
            raise OSError(int(reply), os.strerror(int(reply)))
        os.set_inheritable(made[0], False)
        return socket.socket(fileno=made[0])

    @contextlib.contextmanager
    def netns(self, host: object) -> Iterator[None]:
        """Moves this thread into the host's network namespace, but not into its cgroup."""
        with open("/proc/thread-self/ns/net") as home, open(self.locate(host)[1]) as target:
            linux.setns(target.fileno(), linux.CLONE_NEWNET)
            try:
                yield
            finally:
                linux.setns(home.fileno(), linux.CLONE_NEWNET)

    def sysctl(self, host: object, values: Mapping[str, int]) -> None:
        """Sets files below the host's /proc/sys/net."""
        with self.netns(host):
            for key, value in values.items():
                Path("/proc/sys/net", key).write_text(str(value))

    def _start_logged(
        self, host: str, unit: str, argv: list[str], env: Mapping[str, str]
    ) -> subprocess.Popen[str]:
        with open(self.log_path(host, unit), "a") as log:
            child = subprocess.Popen(
                argv,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=env,
                start_new_session=True,
                text=True,
            )
        self.children.append(child)
        self.daemons[host, unit] = child
        return child

    def start_daemon(
        self, host: str, unit: str, *argv: Argument, env: Mapping[str, str] | None = None
    ) -> None:
        if self.daemon_pid(host, unit):
            raise LabError(f"{unit} already runs on {host}")
        command = self.command(host, argv, unit)
        (self.cgroup / host / unit).mkdir(exist_ok=True)
        child = self._start_logged(host, unit, command, self.environment(env))
        wait_for(lambda: child.poll() is not None or self.daemon_pid(host, unit), f"{unit}'s start")

    def daemon_pid(self, host: str, unit: str) -> int | None:
        """The daemon's first process, which leads its session."""
        for pid in cgroups.processes(self.cgroup / host / unit):
            with contextlib.suppress(ProcessLookupError):
                if pid > 0 and os.getsid(pid) == pid:
                    return pid
        return None

    def stop_daemon(
        self, host: str, unit: str, number: signal.Signals = signal.SIGKILL
    ) -> int | None:
        """Returns the exit status, if this process started the daemon."""
        cgroup = self.cgroup / host / unit
        cgroups.send(cgroup, number)
        wait_for(lambda: not self.daemon_pid(host, unit), f"{unit} on {host} to end", 60)
        cgroups.destroy(cgroup)
        child = self.daemons.pop((host, unit), None)
        return child.wait() if child else None

    def wait_for_daemon(self, host: str, unit: str, ready: Any, timeout: float = 180) -> None:
        """Waits until ready() is true. Fails at once, with the log, if the daemon ends."""
        try:
            wait_for(lambda: not self.daemon_pid(host, unit) or ready(), "readiness", timeout)
            problem = "" if self.daemon_pid(host, unit) else "it ended"
        except TimeoutError as error:
            problem = str(error)
        if problem:
            tail = "\n".join(self.log(host, unit).splitlines()[-25:])
            raise LabError(f"{unit} on {host}: {problem}. Its log ends:\n{tail}")

    def log_path(self, host: str, unit: str) -> Path:
        return self.directory / host / f"{unit}.log"

    def log(self, host: str, unit: str) -> str:
        path = self.log_path(host, unit)
        return path.read_text(errors="replace") if path.exists() else ""

    def down(self) -> None:
        """Ends every process. Namespaces, links, mounts and BPF objects go with them."""
        with contextlib.suppress(LabError):
            cgroups.destroy(self.cgroup)
        while self.children:
            child = self.children.pop()
            child.kill()
            child.wait()
        self.daemons.clear()
        shutil.rmtree(self.directory, ignore_errors=True)
