"""Sealed clusters made of namespaces, for the demo, the tests and the benchmarks."""

from .errors import LabError
from .lab import Lab
from .options import Options
from .pods import Pod
from .wait import wait_for

__all__ = ["Lab", "LabError", "Options", "Pod", "wait_for"]
