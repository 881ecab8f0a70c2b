"""Drives headless Chromium over its debugging pipe, which needs no driver and opens no port."""

from __future__ import annotations

import fcntl
import itertools
import json
import os
import select
import shutil
import subprocess
from pathlib import Path
from typing import Any

from harness import TIMEOUT_S

FLAGS = [
    "--headless",
    "--remote-debugging-pipe",
    "--no-sandbox",  # it does not start as root otherwise
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-component-update",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--hide-scrollbars",
]


class Browser:
    """One tab. `errors` and `requests` hold what has happened since the last `open`."""

    def __init__(self, profile: Path) -> None:
        chromium = shutil.which("chromium")
        assert chromium, "chromium is missing: run scripts/setup.sh report"
        commands, self._commands = os.pipe()
        self._replies, replies = os.pipe()
        # Chromium reads descriptor 3 and writes 4. Copies above those cannot overwrite each other on the way.
        ends = [fcntl.fcntl(end, fcntl.F_DUPFD, 10) for end in (commands, replies)]
        redirect = f'exec "$@" 3<&{ends[0]} 4>&{ends[1]}'
        self._process = subprocess.Popen(
            ["bash", "-c", redirect, "bash", chromium, *FLAGS, f"--user-data-dir={profile}"],
            pass_fds=ends,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        for end in (commands, replies, *ends):
            os.close(end)
        self._ids = itertools.count(1)
        self._unread = b""
        self._session: dict[str, str] = {}
        self._events: list[dict[str, Any]] = []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")

    def close(self) -> None:
        os.close(self._commands)  # Chromium exits when its pipe closes
        try:
            self._process.wait(10)
        except subprocess.TimeoutExpired:
            self._process.kill()
        os.close(self._replies)

    def call(self, method: str, **params: Any) -> Any:
        number = next(self._ids)
        message = {"id": number, "method": method, "params": params, **self._session}
        os.write(self._commands, json.dumps(message).encode() + b"\0")
        while (reply := self._read()).get("id") != number:
            pass
        assert "error" not in reply, reply
        return reply["result"]

    def open(self, page: Path, width: int = 1340, height: int = 900) -> None:
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=False)
        self._events.clear()
        self.call("Page.navigate", url=page.as_uri())
        while not self._params("Page.loadEventFired"):
            self._read()

    def evaluate(self, expression: str) -> Any:
        reply = self.call("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def texts(self, selector: str) -> list[str]:
        return self.evaluate(f"[...document.querySelectorAll({json.dumps(selector)})].map(node => node.textContent)")

    def table(self, selector: str) -> list[dict[str, str]]:
        headings, cells = self.texts(f"{selector} th"), self.texts(f"{selector} td")
        return [dict(zip(headings, cells[at : at + len(headings)])) for at in range(0, len(cells), len(headings))]

    def choose(self, selector: str, text: str) -> None:
        """Picks the option of a <select> that has this text."""
        self.evaluate(f"""{{
            const select = document.querySelector({json.dumps(selector)});
            [...select.options].find(option => option.textContent === {json.dumps(text)}).selected = true;
            select.dispatchEvent(new Event("change"));
        }}""")

    def hover(self, selector: str, across: float = 0.5, down: float = 0.5) -> dict[str, str]:
        """Moves the mouse onto an element, and returns the tip's lines, with its title under ""."""
        self.call("Input.dispatchMouseEvent", type="mouseMoved", **self._point(selector, across, down))
        labels = ["", *self.texts("#tip dt")]
        return dict(zip(labels, self.texts("#tip b, #tip dd")))

    def click(self, selector: str, across: float = 0.5, down: float = 0.5) -> None:
        point = self._point(selector, across, down)
        for kind in ("mousePressed", "mouseReleased"):
            self.call("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **point)

    @property
    def errors(self) -> list[Any]:
        self.evaluate("new Promise(requestAnimationFrame)")
        return self._params("Runtime.exceptionThrown", "Runtime.consoleAPICalled", "Log.entryAdded")

    @property
    def requests(self) -> list[str]:
        urls = [params["request"]["url"] for params in self._params("Network.requestWillBeSent")]
        return [url for url in urls if not url.startswith("data:")]

    def _point(self, selector: str, across: float, down: float) -> dict[str, float]:
        return self.evaluate(f"""{{
            const node = document.querySelector({json.dumps(selector)});
            node.scrollIntoView({{block: "center"}});
            const box = node.getBoundingClientRect();
            ({{x: box.x + {across} * box.width, y: box.y + {down} * box.height}});
        }}""")

    def _params(self, *methods: str) -> list[Any]:
        return [event["params"] for event in self._events if event["method"] in methods]

    def _read(self) -> dict[str, Any]:
        while b"\0" not in self._unread:
            assert select.select([self._replies], [], [], TIMEOUT_S)[0], "Chromium does not answer"
            data = os.read(self._replies, 1 << 20)
            assert data, "Chromium has exited"
            self._unread += data
        text, self._unread = self._unread.split(b"\0", 1)
        message = json.loads(text)
        if "method" in message:
            self._events.append(message)
        return message
