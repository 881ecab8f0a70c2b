#!/usr/bin/env python3
"""Prints what a job of small AllReduces costs on the real NCCL with no plugin, an empty one and this project's.

The GPU is the stand-in, so these are costs on the host only. It needs NCCL 2.28 or later.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from cpu_gpu import launcher, releases
from cpu_gpu.rank import Job

EMPTY, OWN = str(launcher.BUILD / "libempty-plugin.so"), str(launcher.BUILD / "libnccl-profiler.so")
SETUPS: dict[str, dict[str, str]] = {
    "no plugin": {},
    "empty plugin, no kernel events": {"NCCL_PROFILER_PLUGIN": EMPTY, "EMPTY_PLUGIN_KERNEL_EVENTS": "0"},
    "nccl-profiler, level calls": {"NCCL_PROFILER_PLUGIN": OWN, "NCCL_PROFILER_LEVEL": "calls"},
    "empty plugin, kernel events": {"NCCL_PROFILER_PLUGIN": EMPTY},
    "nccl-profiler, level kernel": {"NCCL_PROFILER_PLUGIN": OWN},
}
COLUMNS = {"caller": "calling thread CPU", "process": "process CPU", "wall": "wall time"}
BURST = 50


def all_reduces(job: Job, operations: int) -> None:
    clocks = {"caller": time.thread_time_ns, "process": time.process_time_ns, "wall": time.monotonic_ns}
    job.world.all_reduce(1024)
    job.sync()
    before = {name: clock() for name, clock in clocks.items()}
    for _ in range(operations // BURST):
        for _ in range(BURST):
            job.world.all_reduce(1024)
        job.sync()
    figures = {name: (clock() - before[name]) / operations for name, clock in clocks.items()}
    Path(os.environ["CPUGPU_DIR"], f"figures-{job.rank}.json").write_text(json.dumps(figures))
    job.destroy_all()


def measure(env: dict[str, str], release: releases.Release, operations: int) -> dict[str, float]:
    command = launcher.scenario_command(all_reduces, {"operations": operations}, blocking=True)
    with tempfile.TemporaryDirectory(prefix="whole-job-") as name, Path(name, "output").open("wb") as output:
        folder = Path(name)
        cluster = launcher.Cluster(2)
        processes = launcher.start(command, cluster, release, folder, env=lambda _: env, output=output, cwd=folder)
        try:
            if any(process.wait(timeout=600) for process in processes):
                sys.exit(f"The job failed:\n{(folder / 'output').read_text()}")
        finally:
            for process in processes:
                launcher.kill(process)
        written = sum(path.read_bytes().count(b'"type":"op"') for path in folder.glob("nccl-traces/*"))
        if env.get("NCCL_PROFILER_PLUGIN") == OWN and written != 2 * (operations + 1):
            sys.exit(f"The traces hold {written} operations of {2 * (operations + 1)}")
        ranks = [json.loads(path.read_text()) for path in folder.glob("figures-*.json")]
        return {column: statistics.mean(rank[column] for rank in ranks) for column in COLUMNS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nccl", choices=releases.VERSIONS, help="a release in the cache (default: the one found)")
    parser.add_argument("--operations", type=int, default=20_000, help="for each rank (default: 20000)")
    parser.add_argument("--runs", type=int, default=5, help="runs to take the median of (default: 5)")
    options = parser.parse_args()
    release = releases.cached(options.nccl) if options.nccl else releases.default()
    if not release.installed or not release.at_least("2.28"):
        parser.error("needs NCCL 2.28 or later: run scripts/setup.sh --nccl 2.28.9, and give --nccl 2.28.9")
    operations = max(options.operations // BURST, 1) * BURST
    runs = [{name: measure(env, release, operations) for name, env in SETUPS.items()} for _ in range(options.runs)]
    print(f"NCCL {release.version}, 2 ranks: microseconds per AllReduce and rank, median (lowest to highest)\n")
    print(f"{'':<32}" + "".join(f"{title:>26}" for title in COLUMNS.values()))
    for name in SETUPS:
        values = [sorted(run[name][column] / 1000 for run in runs) for column in COLUMNS]
        cells = [f"{statistics.median(each):.1f} ({each[0]:.1f} to {each[-1]:.1f})" for each in values]
        print(f"{name:<32}" + "".join(f"{cell:>26}" for cell in cells))


if __name__ == "__main__":
    main()
