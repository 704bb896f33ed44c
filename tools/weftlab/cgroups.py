"""Cgroups, the lab's only record of its processes: it never ends one by name or by a saved id."""

import contextlib
import errno
import functools
import os
import signal
from pathlib import Path

from .errors import LabError
from .wait import wait_for


@functools.cache
def mount_point() -> Path:
    for line in Path("/proc/self/mounts").read_text().splitlines():
        _, target, kind, *_ = line.split()
        if kind == "cgroup2":
            return Path(target)
    raise LabError("no cgroup2 file system is mounted, and the lab needs one")


def processes(cgroup: Path) -> list[int]:
    try:
        return [int(pid) for pid in (cgroup / "cgroup.procs").read_text().split()]
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENODEV):
            return []
        raise


def is_populated(cgroup: Path) -> bool:
    return cgroup.exists() and "populated 1" in (cgroup / "cgroup.events").read_text()


def send(cgroup: Path, number: signal.Signals) -> None:
    for pid in processes(cgroup):
        # A process outside our PID namespace is listed as 0, which kill() takes for our group.
        if pid > 0:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)


def destroy(cgroup: Path) -> None:
    """Kills everything in a cgroup and below it, and removes them."""

    def attempt() -> bool:
        for folder, _, _ in os.walk(cgroup, topdown=False):
            send(Path(folder), signal.SIGKILL)
            with contextlib.suppress(OSError):
                os.rmdir(folder)
        return not cgroup.exists()

    wait_for(attempt, f"the processes in {cgroup} to end", timeout=120)
