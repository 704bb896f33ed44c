"""Waiting for a condition, with a deadline."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def wait_for(
    condition: Callable[[], T | None], what: str = "a condition", timeout: float = 30
) -> T:
    """Returns the condition's first true value. A failed assertion in it means "not yet"."""
    deadline = time.monotonic() + timeout
    pause = 0.005
    while True:
        try:
            value = condition()
            if value:
                return value
            last = f"last result: {value!r}"
        except AssertionError as error:
            last = str(error)
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout:g} s for {what}; {last}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.25)
