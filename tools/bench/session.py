"""One run's settings, its labs, and the measuring that several benchmarks share."""

import contextlib
import functools
import os
import random
import re
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from weftlab import Lab, LabError, Options, programs

LOAD = programs.BUILD / "weft-load"
MIB = 1 << 20


def say(message: str) -> None:
    print(f"bench: {message}", file=sys.stderr, flush=True)


@dataclass
class Session:
    rounds: int
    duration_ms: int
    settings: dict[str, str]
    api_nodes: int = 200
    shuffler: random.Random = field(default_factory=lambda: random.Random(1))

    def lab(self, name: str, **options: Any) -> Lab:
        """A lab that is not yet up."""
        options["settings"] = {**options.get("settings", {}), **self.settings}
        prefix = os.environ.get("WEFT_LAB") or f"bench{os.getpid()}"
        return Lab(Options(**options), f"{prefix}-{name}")

    def shuffled_rounds(
        self, trials: Mapping[str, Callable[[], Any]], rounds: int | None = None
    ) -> dict[str, list[Any]]:
        samples: dict[str, list[Any]] = {name: [] for name in trials}
        for _ in range(rounds or self.rounds):
            for name in self.shuffler.sample(list(trials), len(trials)):
                samples[name].append(trials[name]())
        return samples


@functools.cache
def on_one_core() -> list[str]:
    return ["taskset", "--cpu-list", str(max(os.sched_getaffinity(0)))]


@functools.cache
def softirq_threads(cores: frozenset[int]) -> list[int]:
    """The threads to which these cores put off a long burst of packets."""
    names = {f"ksoftirqd/{core}\n" for core in cores}
    pids = []
    for path in Path("/proc").glob("[0-9]*/comm"):
        with contextlib.suppress(OSError):
            pids += [int(path.parent.name)] if path.read_text() in names else []
    return pids


def start_server(lab: Lab, host: object, port: int, tag: str = "a") -> int:
    return lab.spawn(host, *on_one_core(), LOAD, "serve", port, tag).pid


@contextlib.contextmanager
def awaiting(
    lab: Lab, host: object, address: str, port: int, tag: str = "a", seconds: int = 60
) -> Iterator[Callable[[], int]]:
    """Starts polling. Gives a function that waits for the monotonic time, in ns, of the answer."""
    argv = (LOAD, "await", address, port, tag, seconds)
    with lab.spawn(host, *argv, stdout=subprocess.PIPE) as poller:
        assert poller.stdout is not None
        output: IO[str] = poller.stdout
        output.readline()

        def answered() -> int:
            if not (line := output.readline()):
                raise LabError(f"{host} never reached {address}:{port} in lab {lab.name}")
            return int(line)

        try:
            yield answered
        finally:
            poller.kill()


def wait_until_served(lab: Lab, host: object, address: str, port: int, tag: str = "a") -> None:
    with awaiting(lab, host, address, port, tag) as answered:
        answered()


def cpu_ns(lab: Lab, node: str, unit: str = "weftd") -> int:
    """What a daemon and its children have used so far."""
    path = lab.cgroup / node / unit / "cpu.stat"
    return int(path.read_text().split()[1]) * 1000 if path.exists() else 0


def memory_mib(pid: int | None, key: str) -> float:
    """A line of the process's status, such as VmRSS."""
    match = re.search(rf"{key}:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    assert match
    return int(match[1]) / 1024


def bpf_objects(pid: int | None, id_key: str) -> list[dict[str, str]]:
    """The kernel's account of each map (`map_id`) or program (`prog_id`) that a process holds."""
    found = {}
    for path in Path(f"/proc/{pid}/fdinfo").iterdir():
        with contextlib.suppress(FileNotFoundError):
            info = dict(re.findall(r"(\w+):\s*(.*)", path.read_text()))
            if id_key in info and "link_id" not in info:
                found[info[id_key]] = info
    return list(found.values())
