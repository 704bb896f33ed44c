"""What weft ui and its page cost with 500 workloads and 5,000 flows a second.

A stand-in for the agent makes the records. All times are CPU times, so other load changes them
little. Chromium draws without a GPU here.
"""

import contextlib
import functools
import itertools
import json
import os
import random
import socket
import subprocess
import tempfile
import threading
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from weftlab import programs
from weftlab.browser import Browser

from .results import Section
from .session import Session, memory_mib, say

WORKLOADS, TIERS, PAIRS, RATE = 500, 6, 1500, 5000
WARM_UP_S, WATCH_S, SAMPLES = 30, 20, 10
BATCH = 250
FRAME_MS = 50  # a longer task is what browsers call a long one
VIEWS = {"20 namespaces, folded": 20, "one namespace, all drawn": 1}


def _end(number: int, namespaces: int) -> dict[str, Any]:
    name = f"service-{number}"
    return {
        "namespace": f"team-{number % namespaces}",
        "pod_name": f"{name}-5d4f8b7c9-x2x7q",
        "labels": [f"k8s:app={name}", "k8s:pod-template-hash=5d4f8b7c9", "k8s:tier=backend"],
        "workloads": [{"name": name, "kind": "Deployment"}],
    }


def _templates(namespaces: int) -> list[str]:
    """A start and an end for each pair, or two drops, with @ for the time."""
    dice, tier, lines = random.Random(1), WORKLOADS // TIERS, []
    for pair in range(PAIRS):
        server = tier + pair % (WORKLOADS - tier)
        client = pair if pair < tier else (server // tier - 1) * tier + dice.randrange(tier)
        flow: dict[str, Any] = {
            "time": "@",
            "IP": {"source": "10.0.0.1", "destination": "10.0.0.2"},
            "l4": {"TCP": {"source_port": 40000, "destination_port": 8080}},
            "source": _end(client, namespaces),
            "destination": _end(server, namespaces),
            "node_name": "node1",
            "trace_observation_point": "TO_ENDPOINT",
        }
        if pair % 100 == 99:
            flow |= {"verdict": "DROPPED", "drop_reason_desc": "POLICY_DENIED"}
        sent = {"start_time": "@", "bytes": int(10 ** dice.uniform(2, 6)), "reply_packets": 1}
        for event in ("START", "END"):
            line = {"flow": flow | {"event": event, "connection": sent}, "time": "@"}
            lines.append(json.dumps(line | {"node_name": "node1"}) + "\n")
    return lines


def _serve(listener: socket.socket, namespaces: int, sent: list[int]) -> None:
    """Ends when its client does, or in ten minutes."""
    lines, started = itertools.cycle(_templates(namespaces)), time.monotonic()
    with listener.accept()[0] as client, contextlib.suppress(OSError):
        client.recv(4096)
        client.sendall(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n")
        while sent[0] < 600 * RATE:
            time.sleep(max(0, started + sent[0] / RATE - time.monotonic()))
            now = datetime.now(UTC).strftime("%FT%T.%fZ")
            client.sendall("".join(itertools.islice(lines, BATCH)).replace("@", now).encode())
            sent[0] += BATCH


def _beside(pid: int, *argv: str, **popen: Any) -> subprocess.Popen[Any]:
    return subprocess.Popen(["nsenter", f"--net=/proc/{pid}/ns/net", *argv], **popen)


def _page(browser: Browser) -> dict[str, float]:
    return {it["name"]: it["value"] for it in browser.call("Performance.getMetrics")["metrics"]}


def _page_ms(browser: Browser, script: str) -> float:
    """The page's CPU time for a script and the frame that follows it."""
    before = _page(browser)["ThreadTime"]
    frame = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"
    browser.run(f"Promise.resolve({script}).then(() => {frame})")
    return (_page(browser)["ThreadTime"] - before) * 1000


def _watch(section: Section, view: str, pid: int, browser: Browser, sent: list[int]) -> None:
    def sample() -> list[float]:
        browser.call("HeapProfiler.collectGarbage")
        ticks = Path(f"/proc/{pid}/stat").read_text().split()[13:15]
        cpu = sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
        heap = _page(browser)["JSHeapUsedSize"] / (1 << 20)
        return [time.monotonic(), sent[0], cpu, memory_mib(pid, "VmRSS"), heap]

    time.sleep(WARM_UP_S)
    first = sample()
    time.sleep(WATCH_S)
    seconds, flows, cpu, grown, heap_grown = (b - a for a, b in zip(first, sample(), strict=True))
    section.add(f"{view}: flows taken", "a second", [flows / seconds], at_least=0.98 * RATE)
    section.add("  CPU of weft ui", "cores", [cpu / seconds])
    section.add("  its memory", "MiB", [first[3] + grown], at_most=64)
    section.add(f"  grown in the last {WATCH_S} s", "MiB", [grown], at_most=1)
    section.add("  the page's heap", "MiB", [first[4] + heap_grown])
    section.add("  grown in the same time", "MiB", [heap_grown], at_most=1)
    browser.press("p")
    actions = {
        "an update": "fetchJson('map').then(show)",
        "a step of panning": "moveView(view.x + 5, view.y)",
        "a selection": "select([...cards.values()].filter(c => c.kind !== 'Namespace')"
        ".at(Math.random() * 50))",
    }
    for name, script in actions.items():
        costs = [_page_ms(browser, script) for _ in range(SAMPLES)]
        section.add(f"  the page's CPU for {name}", "ms", costs, at_most=FRAME_MS)


def _measure(section: Section, view: str, folder: str) -> None:
    path, sent = f"{folder}/{VIEWS[view]}.sock", [0]
    script = 'ip link set lo up && exec "$0" ui --socket "$1"'
    argv = ["unshare", "--net", "sh", "-c", script, str(programs.BUILD / "weft"), path]
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path)
        listener.listen()
        threading.Thread(target=_serve, args=(listener, VIEWS[view], sent), daemon=True).start()
        with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as server:
            try:
                assert server.stdout
                url = server.stdout.readline().strip()
                with Browser(functools.partial(_beside, server.pid)) as browser:
                    browser.call("Performance.enable", timeDomain="threadTicks")
                    browser.open(url)
                    browser.until(f"data.nodes.length === {WORKLOADS} && !worker")
                    _watch(section, view, server.pid, browser, sent)
            finally:
                server.terminate()


def run(session: Session) -> Section:
    say("measuring the live map")
    section = Section("live-map", f"weft ui with {WORKLOADS} workloads and {RATE:,} flows a second")
    with tempfile.TemporaryDirectory() as folder:
        for view in VIEWS:
            _measure(section, view, folder)
    return section
