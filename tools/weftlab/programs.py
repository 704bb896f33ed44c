"""Finding, building and installing the programs that a lab runs."""

import functools
import os
import subprocess
import sys
from pathlib import Path

from .errors import LabError

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / os.environ.get("WEFT_BUILD", "build")
PREVIOUS_RELEASE = BUILD / "previous-release"
SETUP = ROOT / "tools/setup"


@functools.cache
def find(name: str) -> str:
    """The path of a program that Debian does not package, such as kube-apiserver."""
    result = subprocess.run([SETUP, "path", name], capture_output=True, text=True, check=False)
    if result.returncode:
        raise LabError(result.stderr.strip())
    return result.stdout.strip()


def _prepare(*argv: str | Path) -> None:
    if os.environ.get("WEFT_NO_BUILD"):
        return
    # A parent make's job server is not passed on, and standard output belongs to our caller.
    env = {key: value for key, value in os.environ.items() if key not in ("MAKEFLAGS", "MFLAGS")}
    if subprocess.run(argv, stdout=sys.__stderr__, env=env, check=False).returncode:
        raise LabError(f"{' '.join(map(str, argv))} failed")


@functools.cache
def install(*groups: str) -> None:
    _prepare(SETUP, *groups)


@functools.cache
def make(target: str) -> None:
    # Two labs may come up at once, and must not write the same objects.
    BUILD.mkdir(exist_ok=True)
    build = os.path.relpath(BUILD, ROOT)
    jobs = f"-j{len(os.sched_getaffinity(0))}"
    _prepare("flock", BUILD, "make", "-s", jobs, "-C", ROOT, f"BUILD={build}", target)
