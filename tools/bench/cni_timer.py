"""Times calls of a CNI plugin from process start to exit. It runs inside a node.

It reads {"config", "together", "calls": [ENVIRONMENT...]} and prints the milliseconds of each call.
"""

import json
import os
import sys
import time
from typing import Any


def start(config: dict[str, Any], environment: dict[str, str]) -> int:
    reader, writer = os.pipe()
    os.write(writer, json.dumps(config).encode())
    os.close(writer)
    path = f"{environment['CNI_PATH']}/{config['type']}"
    streams = [(os.POSIX_SPAWN_DUP2, reader, 0), (os.POSIX_SPAWN_DUP2, sys.stderr.fileno(), 1)]
    pid = os.posix_spawn(path, [path], environment, file_actions=streams)
    os.close(reader)
    return pid


def time_batch(config: dict[str, Any], calls: list[dict[str, str]]) -> list[float]:
    """For each call, the time from the batch's start to its exit."""
    began = time.monotonic_ns()
    waiting = list(calls)
    times: list[float] = []
    failures = 0
    while len(times) < len(calls):
        if waiting:
            start(config, waiting.pop(0))
        pid, status = os.waitpid(-1, os.WNOHANG if waiting else 0)
        if pid:
            times.append((time.monotonic_ns() - began) / 1e6)
            failures += bool(status)
    if failures:
        sys.exit(f"\n{failures} of {len(calls)} calls failed")
    return times


def main() -> None:
    job = json.load(sys.stdin)
    batches = [job["calls"]] if job["together"] else [[call] for call in job["calls"]]
    times = []
    for batch in batches:
        times += time_batch(job["config"], batch)
        # What a call leaves running, such as a link's deletion, must not be charged to the next.
        time.sleep(0.05)
    print(json.dumps(times))


if __name__ == "__main__":
    main()
