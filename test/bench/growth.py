#!/usr/bin/env python3
"""Shows how the commands' time and memory grow with a job's length, its ranks, and the shapes that are hard to read."""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from scale import BUILD, CULPRIT, Run, measure, median_of

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "integration"))
from kineto_files import BASE_NS, NCCL_KERNEL, KinetoFile
from made_traces import MS, US, S, Trace, save, world

CLI = BUILD / "nccl-profiler"
EXPORTS = [f"export {kind}" for kind in ("perfetto", "kineto", "flight-recorder")]
COMMANDS = ["summary", "ops", "doctor", "stragglers", "compare", "report", *EXPORTS, "annotate", "top", "metrics"]
TRAINING = f"--tensor 8 --pipeline 4 --clock-skew-ms 50 --tells-endings 1 --fault stopped_host --fault-rank {CULPRIT}"


@contextmanager
def folder_of(write: Callable[[Path], object]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="nccl-profiler-growth-") as work:
        # A command's peak memory starts at that of the process which starts it, so this one must stay small.
        writer = multiprocessing.get_context("fork").Process(target=write, args=[Path(work) / "traces"])
        writer.start()
        writer.join()
        if writer.exitcode != 0:
            sys.exit("The traces could not be made.")
        os.sync()
        yield Path(work) / "traces"


def simulated(options: str) -> Callable[[Path], object]:
    return lambda folder: subprocess.check_output([BUILD / "make-job", folder, *options.split()])


def with_pytorch_traces(options: str) -> Callable[[Path], object]:
    """Beside the job's folder, writes what PyTorch's profiler would have seen of its kernels."""

    def write(folder: Path) -> None:
        simulated(options)(folder)
        for path in folder.iterdir():
            header, *lines = map(json.loads, path.read_text().splitlines())
            trace = KinetoFile(header["rank"], header["world_size"], header["pid"])
            timed = {line["kernel"]: line for line in lines if line["type"] == "op" and "dur_ns" in line}
            for line in timed.values():
                name = NCCL_KERNEL.format("SendRecv" if "peer" in line else line["op"])
                args = {"correlation": trace.launch(line["call_ns"] - BASE_NS)}
                trace.kernel(name, line["start_ns"] - BASE_NS, line["dur_ns"], args)
            trace.write(folder.with_name("pytorch") / f"{header['rank']}.json")

    return write


def run_once(command: str, traces: Path) -> Run:
    """`command` is the command's name, and for `export` its format too."""
    name, _, kind = command.partition(" ")
    output = traces.with_name("output")
    flags: dict[str, list[str | Path]] = {
        "report": ["-o", output / "page"],
        "export": ["--format", kind, "-o", output / kind],
        "annotate": [traces.with_name("pytorch"), "-o", output / "copies", "--json"],
        "compare": [traces, "--json"],
        "metrics": [],
    }
    output.mkdir()
    # The list of all operations would make this process large.
    quiet = ["sh", "-c", 'exec "$@" >/dev/null', "sh"] if name == "ops" else []
    result = measure([*quiet, CLI, name, traces, *flags.get(name, ["--json"])], limits_files=False)
    shutil.rmtree(output)
    if name == "doctor":
        result.output = json.loads(result.output)["jobs"][0]["verdict"][:70]
    elif name == "annotate":
        result.output = "{annotated:,} matched, {uncertain:,} not".format_map(json.loads(result.output))
    else:
        result.output = ""
    return result


def show(label: str, write: Callable[[Path], object], commands: tuple[str, ...] = ("doctor",)) -> None:
    with folder_of(write) as traces:
        print(f"{label}, {sum(path.stat().st_size for path in traces.iterdir()) / 1e6:,.0f} MB")
        for command in commands:
            result = median_of(run_once(command, traces) for _ in range(3))
            print(f"  {command:<11}{result.seconds:7.2f} s{result.peak_mib:7.0f} MiB  {result.output}", flush=True)


def length() -> None:
    for ranks, steps in ((1024, 5), (1024, 200), (10_240, 5), (10_240, 200)):
        options = f"--ranks {ranks} --steps {steps} {TRAINING}"
        show(f"{ranks:,} ranks, {steps} steps", simulated(options), ("doctor", "top", "metrics"))


def show_growth(label: str, sizes: list[tuple[int, int]], rounds: int) -> None:
    """Times every command on jobs of these ranks and steps, against the first."""
    with ExitStack() as stack:
        jobs = [
            stack.enter_context(folder_of(with_pytorch_traces(f"--ranks {ranks} --steps {steps} {TRAINING}")))
            for ranks, steps in sizes
        ]
        print(label)
        for command in COMMANDS:
            # The jobs take turns, so that a change in the machine's speed hits all alike.
            runs = [[run_once(command, traces) for traces in jobs] for _ in range(rounds)]
            small, *larger = map(median_of, zip(*runs, strict=True))
            growth = "".join(f"{run.seconds:7.2f} s ({run.seconds / small.seconds:4.1f} x)" for run in larger)
            answers = "; ".join(run.output for run in (small, *larger) if command == "annotate")
            print(f"  {command:<23}{small.seconds:7.2f} s{growth}  {answers}", flush=True)


def tenfold() -> None:
    label = "128 ranks and 20 steps, ten times the ranks, and ten times the steps"
    show_growth(label, [(128, 20), (1280, 20), (128, 200)], rounds=5)


def largest() -> None:
    show_growth("1,024 ranks and 5 steps, and ten times the ranks", [(1024, 5), (10_240, 5)], rounds=3)


def all_abort(ranks: int) -> list[Trace]:
    traces = [Trace(rank=rank, world_size=ranks, host=f"n{rank // 8}").comm(1, rank, ranks) for rank in range(ranks)]
    for trace in traces:
        trace.op(1, "AllReduce", 1024, MS, 50 * US).op(1, "AllReduce", 1024, 10 * MS, 600 * S)
        trace.beat(600 * S).close(1, 601 * S).beat(602 * S, "end")
    return traces


def many_comms(comms: int) -> list[Trace]:
    traces: list[Trace] = world(2)
    for rank, trace in enumerate(traces):
        for comm in range(2, comms + 2):
            at = comm * 10 * MS
            trace.seqs = {}
            trace.comm(comm, rank, 2, at=at).op(comm, "AllReduce", 8, at + MS, 20 * US).close(comm, at + 5 * MS)
    return traces


def trailing_lines(calls: int) -> list[Trace]:
    """Every other line comes 5,000 calls late, as those do that wait for a repair."""
    traces: list[Trace] = world(2)
    for trace in traces:
        for call in range(calls):
            trace.op(1, "AllReduce", 8, (call + 1) * 100 * US, 20 * US)
        trace.lines.sort(key=lambda line: line["order"] + line["order"] % 2 * 5000 if "order" in line else -1)
    return traces


def shapes() -> None:
    def made(make: Callable[[int], list[Trace]], size: int) -> Callable[[Path], object]:
        return lambda folder: save(folder, make(size))

    for label, make, size in (
        ("ranks abort", all_abort, 1024),
        ("communicators", many_comms, 5000),
        ("calls that trail", trailing_lines, 40_000),
    ):
        for factor in (1, 10):
            show(f"{size * factor:,} {label}", made(make, size * factor))
    for ranks in (256, 1024):
        options = f"--ranks {ranks} --expert {ranks} --steps 1 --microbatches 1 --layers 1"
        show(f"Two all-to-alls among {ranks:,} ranks", simulated(options), ("doctor", "summary"))


def empty_cache(traces: Path) -> None:
    for path in traces.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def slow_storage() -> None:
    with folder_of(simulated(f"--ranks 1024 --steps 200 {TRAINING}")) as traces:
        print("1,024 ranks, 200 steps, with nothing in the page cache and 1 ms for each open")
        for command in ("doctor", "summary"):
            empty_cache(traces)
            began = time.monotonic()
            env = {**os.environ, "LD_PRELOAD": str(BUILD / "libslow-open.so")}
            said = subprocess.run([CLI, command, traces], env=env, capture_output=True, text=True, check=False).stderr
            print(f"  {command:<11}{time.monotonic() - began:7.2f} s  {said.splitlines()[-1]}")


def main() -> None:
    sections = {"length": length, "tenfold": tenfold, "largest": largest, "shapes": shapes, "storage": slow_storage}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=sections, help="one section; `length` needs 22 GB of disk")
    for name in parser.parse_args().only or sections:
        sections[name]()


if __name__ == "__main__":
    main()
