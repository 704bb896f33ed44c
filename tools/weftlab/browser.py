"""Headless Chromium, driven over its DevTools pipe."""

import base64
import json
import os
import select
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .errors import LabError
from .wait import wait_for

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    " --disable-component-update --disable-sync --remote-debugging-pipe"
    " --allow-pre-commit-input --disable-dev-shm-usage"
)
TIMEOUT_S = 120
KEY_CODES = {"Tab": 9, "Enter": 13, "Escape": 27, "ArrowUp": 38, "ArrowDown": 40}


def without_network(*argv: str, **popen: Any) -> subprocess.Popen[Any]:
    return subprocess.Popen(["unshare", "--net", *argv], **popen)


class Browser:
    """One tab. `spawn` starts a command in a namespace that has no way out of the machine."""

    def __init__(self, spawn: Callable[..., subprocess.Popen[Any]] = without_network) -> None:
        self.profile = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        flags = [*FLAGS.split(), f"--user-data-dir={self.profile.name}"]
        flags += ["--no-sandbox"] if os.geteuid() == 0 else []
        script = 'exec chromium "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1'
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = spawn("sh", "-c", script, "sh", *flags, **pipes)
        self.pending = b""
        self.last_id = 0
        self.session: dict[str, str] = {}
        self.requests: list[str] = []
        self.errors: list[Any] = []
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")
        self.call("Emulation.setFocusEmulationEnabled", enabled=True)
        self.resize(1600, 1000)

    def __enter__(self) -> "Browser":
        return self

    def __exit__(self, *_: object) -> None:
        """Chromium ends when its pipe does."""
        self.process.communicate(timeout=TIMEOUT_S)
        self.profile.cleanup()

    def _receive(self) -> Any:
        assert self.process.stdout
        pipe = self.process.stdout.fileno()
        while b"\0" not in self.pending:
            more = os.read(pipe, 1 << 20) if select.select([pipe], [], [], TIMEOUT_S)[0] else b""
            if not more:
                raise LabError("Chromium does not answer")
            self.pending += more
        text, _, self.pending = self.pending.partition(b"\0")
        return json.loads(text)

    def call(self, method: str, **params: Any) -> Any:
        assert self.process.stdin
        self.last_id += 1
        request = {"id": self.last_id, "method": method, "params": params, **self.session}
        os.write(self.process.stdin.fileno(), json.dumps(request).encode() + b"\0")
        while (message := self._receive()).get("id") != self.last_id:
            event, details = message.get("method"), message.get("params")
            if event == "Network.requestWillBeSent":
                self.requests.append(details["request"]["url"])
            elif event == "Runtime.exceptionThrown" or (
                event == "Log.entryAdded" and details["entry"]["source"] != "network"
            ):
                self.errors.append(details)
        if "error" in message:
            raise LabError(f"{method}: {message['error']}")
        return message["result"]

    def resize(self, width: int, height: int, scale: float = 1) -> None:
        size = {"width": width, "height": height, "deviceScaleFactor": scale}
        self.call("Emulation.setDeviceMetricsOverride", **size, mobile=False)

    def prefer(self, scheme: str) -> None:
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.call("Emulation.setEmulatedMedia", features=features)

    def open(self, url: str) -> None:
        """Loads a map afresh, and waits until it is painted, since input may be dropped before."""
        self.call("Page.navigate", url="about:blank")
        self.until("location.href === 'about:blank'")
        self.call("Page.navigate", url=url)
        self.until("document.querySelector('#map[aria-busy=false] .card') !== null")
        self.run("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")

    def run(self, expression: str) -> Any:
        done = self.call(
            "Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True
        )
        if "exceptionDetails" in done:
            raise LabError(f"{expression}: {done['result'].get('description')}")
        return done["result"].get("value")

    def until(self, expression: str) -> None:
        wait_for(lambda: bool(self.run(expression)), f"{expression} in the page", 60)

    def texts(self, selector: str, field: str = "textContent") -> list[Any]:
        found: list[Any] = self.run(
            f"[...document.querySelectorAll({json.dumps(selector)})].map(e => e.{field})"
        )
        return found

    def click(self, selector: str) -> None:
        """With the mouse, in the middle of the element."""
        box = wait_for(lambda: self.texts(selector, "getBoundingClientRect().toJSON()"), selector)[
            0
        ]
        place = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        for kind in ("mousePressed", "mouseReleased"):
            self.call("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **place)

    def press(self, *keys: str) -> None:
        for key in keys:
            text = {"Enter": "\r"}.get(key, key if len(key) == 1 else "")
            fields = {"key": key, "windowsVirtualKeyCode": KEY_CODES.get(key, 0)}
            self.call("Input.dispatchKeyEvent", type="keyDown", text=text, **fields)
            self.call("Input.dispatchKeyEvent", type="keyUp", **fields)

    def screenshot(self, path: Path) -> None:
        path.write_bytes(base64.b64decode(self.call("Page.captureScreenshot")["data"]))
