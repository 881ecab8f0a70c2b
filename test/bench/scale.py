#!/usr/bin/env python3
"""Times the analyses on a simulated job of 1,024 ranks, on a tenth of its ranks, and on a tenth of its length.

Each job has a planted straggler and a hang at its end, and the answers are checked. Where this Python has DuckDB, it
computes the summary's table too.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

BUILD = Path(os.environ.get("NCCL_PROFILER_BUILD") or Path(__file__).resolve().parents[2] / "build")
STRAGGLER, CULPRIT = 37, 70

# A call's time is its shortest duration on any rank; a Send goes with its Recv.
DUCKDB = """
import duckdb, json, sys
duckdb.execute('SET enable_progress_bar = false')
print(json.dumps(duckdb.execute('''
  WITH calls AS (
    SELECT comm, replace(op, 'Recv', 'Send') AS kind, max(bytes) AS bytes, min(dur_ns) AS ns, avg(dur_ns) AS stay_ns
    FROM read_ndjson(?, columns = {type: 'VARCHAR', comm: 'VARCHAR', op: 'VARCHAR', seq: 'BIGINT', bytes: 'BIGINT',
                                   comm_rank: 'INT', peer: 'INT', dur_ns: 'BIGINT'})
    WHERE type = 'op'
    GROUP BY comm, kind, seq, CASE op WHEN 'Send' THEN comm_rank WHEN 'Recv' THEN peer END,
             CASE op WHEN 'Send' THEN peer WHEN 'Recv' THEN comm_rank END)
  SELECT comm, kind, bytes, count(*), quantile_disc(ns, [0.5, 0.9, 0.99]), sum(ns), sum(stay_ns - ns)
  FROM calls GROUP BY ALL''', [sys.argv[1] + '/*.jsonl']).fetchall()))
"""


@dataclass
class Run:
    seconds: float
    peak_mib: float
    output: str


def limit_files() -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))


def measure(command: list[str | Path], limits_files: bool = True) -> Run:
    """With `limits_files`, the process may have only 1,024 files open, and cannot raise that limit."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as remarks:
        began = time.monotonic()
        prepare = limit_files if limits_files else None
        process = subprocess.Popen(command, stdout=output, stderr=remarks, preexec_fn=prepare)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.monotonic() - began
        if os.waitstatus_to_exitcode(status) not in (0, 1):
            remarks.seek(0)
            sys.exit(f"{command} failed: {remarks.read()}")
        output.seek(0)
        return Run(seconds, usage.ru_maxrss / 1024, output.read())


def median_of(runs: Iterable[Run]) -> Run:
    by_time = sorted(runs, key=lambda run: run.seconds)
    return by_time[len(by_time) // 2]


def median_runs(commands: dict[str, list[str | Path]], repeats: int) -> dict[str, Run]:
    """The commands take turns, so that a change in the machine's speed hits all alike."""
    rounds = [{name: measure(command) for name, command in commands.items()} for _ in range(repeats)]
    return {name: median_of(runs[name] for runs in rounds) for name in commands}


def make_job(folder: Path, ranks: int, ops: int) -> Any:
    options = f"--ranks {ranks} --tensor 8 --pipeline 4 --ops {ops} --clock-skew-ms 50 --straggler {STRAGGLER}"
    options += f" --fault stopped_host --fault-rank {CULPRIT}"
    return json.loads(subprocess.check_output([BUILD / "make-job", folder, *options.split()]))


def check(runs: dict[str, Run], page: str, planted: Any) -> dict[str, bool]:
    summary, doctor, stragglers = (json.loads(runs[name].output) for name in ("summary", "doctor", "stragglers"))
    right = {
        "summary": summary["ops"] == planted["ops"],
        "doctor": [finding["culprits"] for finding in doctor["findings"]] == [[CULPRIT]],
        "stragglers": [straggler["rank"] for straggler in stragglers["stragglers"]] == [STRAGGLER],
        "report": all(f"rank {rank}" in page.lower() for rank in (STRAGGLER, CULPRIT)),
    }
    if "DuckDB" in runs:
        ours = {(row["comm"], row["op"], row["bytes"]): row.get("p50_ns", 0) for row in summary["rows"]}
        theirs = [row for row in json.loads(runs["DuckDB"].output) if row[1] == "AllReduce"]
        right["DuckDB"] = all(abs(ours[row[0], row[1], row[2]] - row[4][0]) <= row[4][0] / 1000 for row in theirs)
    return right


def benchmark(work: Path, ranks: int, ops: int, repeats: int) -> bool:
    traces, page, cli = work / "traces", work / "report.html", BUILD / "nccl-profiler"
    planted = make_job(traces, ranks, ops)
    os.sync()
    measure([cli, "summary", traces])  # fills the page cache
    commands: dict[str, list[str | Path]] = {
        name: [cli, name, traces, "--json"] for name in ("summary", "doctor", "stragglers")
    }
    commands["report"] = [cli, "report", traces, "-o", page]
    if importlib.util.find_spec("duckdb"):
        commands["DuckDB"] = [sys.executable, "-c", DUCKDB, traces]
    runs = median_runs(commands, repeats)
    shutil.rmtree(traces)

    right = check(runs, page.read_text(), planted)
    gigabytes = planted["bytes"] / 1e9
    print(
        f"\n{ranks:,} ranks, {planted['ops']:,} operations, {gigabytes:.2f} GB; page {page.stat().st_size / 1e6:.1f} MB"
    )
    for name, run in runs.items():
        ratio = run.seconds / runs["summary"].seconds
        figures = (
            f"{run.seconds:7.2f} s{gigabytes / run.seconds:7.2f} GB/s{ratio:7.2f} x summary{run.peak_mib:7.0f} MiB"
        )
        print(f"  {name:<11}{figures}  {'right' if right[name] else 'WRONG'}", flush=True)
    return all(right.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", type=int, default=20_000_000, help="of the largest job; each takes 330 bytes of disk")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    shapes = ((1024, arguments.ops), (96, arguments.ops * 96 // 1024), (1024, arguments.ops // 10))
    with tempfile.TemporaryDirectory(prefix="nccl-profiler-scale-") as work:
        right = [benchmark(Path(work), ranks, ops, arguments.repeats) for ranks, ops in shapes]
    return 0 if all(right) else 1


if __name__ == "__main__":
    sys.exit(main())
