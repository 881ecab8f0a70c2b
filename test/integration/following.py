"""Runs `metrics` and `top` beside a job, for the tests of both."""

from __future__ import annotations

import contextlib
import json
import re
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from harness import CLI, TIMEOUT_S
from simulated import make_job


class Metrics:
    """One page of Prometheus text. Names lack their prefix."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.samples: dict[tuple[str, tuple[tuple[str, str], ...]], float] = {}
        for line in text.split("\n")[:-1]:
            if line.startswith("#"):
                continue
            found = re.fullmatch(r"nccl_profiler_(\w+)(?:\{(.*)\})? (\S+)", line)
            assert found, line
            labels = re.findall(r'(\w+)=("(?:[^"\\]|\\.)*")', found[2] or "")
            key = (found[1], tuple((name, json.loads(value)) for name, value in labels))
            assert key not in self.samples, line
            self.samples[key] = float(found[3])

    def series(self, name: str, **wanted: object) -> list[tuple[dict[str, str], float]]:
        found = [(dict(labels), value) for (own, labels), value in self.samples.items() if own == name]
        return [each for each in found if all(each[0][key] == str(value) for key, value in wanted.items())]

    def total(self, name: str, **wanted: object) -> float:
        return sum(value for _, value in self.series(name, **wanted))


def wait_for(look: Callable[[], Any], holds: Callable[[Any], object] = bool) -> Any:
    deadline = time.monotonic() + TIMEOUT_S
    while not holds(seen := look()):
        assert time.monotonic() < deadline, f"still: {getattr(seen, 'text', seen)}"
        time.sleep(0.02)
    return seen


class Exporter:
    """A running `metrics --every`. Every look checks that the file is whole and that no counter fell."""

    def __init__(self, process: subprocess.Popen[bytes], file: Path) -> None:
        self.process, self.file = process, file
        self._last = Metrics("")

    @property
    def errors(self) -> str:
        return self.file.with_suffix(".err").read_text()

    def look(self) -> Metrics:
        assert self.process.poll() is None, self.errors
        if self.file.exists():
            page = Metrics(self.file.read_text())
            assert page.total("last_update_timestamp_seconds") > 0
            assert len(page.series("lost_records_total")) == len(page.series("job_info"))  # the last and the first
            for key, value in page.samples.items():
                assert not key[0].endswith("_total") or value >= self._last.samples.get(key, 0), key
            self._last = page
        return self._last

    def until(self, holds: Callable[[Metrics], object]) -> Metrics:
        return wait_for(self.look, holds)

    def next_update(self) -> Metrics:
        """One that began after this call."""
        for _ in range(2):
            now = time.time()
            page = self.until(lambda page, now=now: page.total("last_update_timestamp_seconds") > now)
        return page


@contextlib.contextmanager
def exporter(traces: Path, folder: Path, *options: object) -> Iterator[Exporter]:
    file = folder / "nccl.prom"
    command = [CLI, "metrics", traces, "--every", "0.02", "-o", file, *map(str, options)]
    with file.with_suffix(".err").open("wb") as errors, subprocess.Popen(command, stderr=errors) as process:
        try:
            yield Exporter(process, file)
        finally:
            process.kill()


def simulated(folder: Path, **options: object) -> Path:
    make_job(folder, **options)
    return folder
