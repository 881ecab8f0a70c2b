#!/usr/bin/env python3
"""How fast `nccl-profiler summary` reads one large PyTorch trace, and in how much memory.

The trace is made here, in the layout and with the mix of events that Kineto writes for a training step.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
LAYERS_PER_STEP = 400
LAYERS_PER_COLLECTIVE = 20
LAYER_US = 100

HEAD = """{
  "schemaVersion": 1,
  "distributedInfo": {"backend": "nccl", "rank": 0, "world_size": 2},
  "baseTimeNanoseconds": 1767189312000000000,
  "traceEvents": ["""
TAIL = """
  {
    "name": "Record Window End", "ph": "i", "s": "g", "pid": "", "tid": "", "ts": 0
  }
  ]
}
"""
SHAPES = '"Input type": ["float", "float"], "Input Dims": [[4096, 1024], [1024, 4096]], '
COLLECTIVE = (
    '"Collective name": "allreduce", "dtype": "Float", "In msg nelems": 6553600, "Out msg nelems": 6553600, '
    '"Group size": 2, "In split size": "[]", "Out split size": "[]", "Process Group Name": "0", '
    '"Process Group Description": "default_pg", "Process Group Ranks": "[0, 1]", '
)
GEMM = "void cutlass::Kernel2<cutlass_80_tensorop_s1688gemm_128x128_32x3_nn_align4>(cutlass::gemm::Params)"
ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)"


def event(category: str, name: str, place: tuple[int, int], time_us: int, dur_us: int, args: str) -> str:
    return f"""
  {{
    "ph": "X", "cat": "{category}", "name": "{name}", "pid": {place[0]}, "tid": {place[1]},
    "ts": {time_us}.135, "dur": {dur_us}.370,
    "args": {{
      {args}
    }}
  }},"""


def flow(phase: str, number: int, time_us: int) -> str:
    return f"""
  {{
    "ph": "{phase}", "id": {number}, "pid": 0, "tid": 7, "ts": {time_us}.135,
    "cat": "ac2g", "name": "ac2g"
  }},"""


def layer(number: int) -> str:
    """Four nested operators, a launch, its kernel and their flow."""
    host, time_us = (2910249, 2910249), 4_458_676_000_000 + number * LAYER_US
    ids = f'"External id": {number}, "Record function id": 0, "Ev Idx": {number}'
    link = f'"External id": {number}, "correlation": {number + 7}'
    communicates = number % LAYERS_PER_COLLECTIVE == 0
    text = ""
    if number % LAYERS_PER_STEP == 0:
        name = f"ProfilerStep#{number // LAYERS_PER_STEP}"
        text += event("user_annotation", name, host, time_us, LAYERS_PER_STEP * LAYER_US - 1, ids)
    for name in ("aten::linear", "aten::t", "aten::matmul"):
        text += event("cpu_op", name, host, time_us, 40, SHAPES + ids)
    name, args = ("record_param_comms", COLLECTIVE) if communicates else ("aten::mm", SHAPES)
    text += event("cpu_op", name, host, time_us + 1, 30, args + ids)
    text += event("cuda_runtime", "cudaLaunchKernel", host, time_us + 5, 8, link + ', "cbid": 211')
    launch = (
        f'{link}, "queued": 0, "device": 0, "context": 1, "stream": 7, "registers per thread": 96,\n'
        '      "shared memory": 87568, "blocks per SM": 0.074074, "warps per SM": 1.259259,\n'
        '      "grid": [8, 1, 1], "block": [544, 1, 1], "est. achieved occupancy %": 0'
    )
    name, args = (ALL_REDUCE, COLLECTIVE + launch) if communicates else (GEMM, launch)
    text += event("kernel", name, (0, 7), time_us + 20, 70, args)
    return text + flow("s", number + 7, time_us + 5) + flow("f", number + 7, time_us + 20)


def write_trace(path: Path, size: int) -> int:
    """Returns how many NCCL kernels it holds."""
    layers = written = 0
    with path.open("w") as file:
        file.write(HEAD)
        while written < size:
            layers += 1
            written += file.write(layer(layers))
        file.write(TAIL)
    return layers // LAYERS_PER_COLLECTIVE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    command = Path(os.environ.get("NCCL_PROFILER_BUILD", ROOT / "build")) / "nccl-profiler"

    with tempfile.TemporaryDirectory() as folder:
        trace, output = Path(folder, "trace.json"), Path(folder, "summary.txt")
        kernels = write_trace(trace, options.megabytes * 10**6)
        megabytes = trace.stat().st_size / 1e6
        wall_s, cpu_s, peak_kib = [], [], 0
        for _ in range(options.runs):
            began = time.perf_counter()
            with output.open("w") as file:
                process = subprocess.Popen([command, "summary", trace, "--json"], stdout=file)
                _, status, usage = os.wait4(process.pid, 0)
            wall_s.append(time.perf_counter() - began)
            cpu_s.append(usage.ru_utime + usage.ru_stime)
            peak_kib = max(peak_kib, usage.ru_maxrss)
            if status != 0 or sum(row["calls"] for row in json.loads(output.read_text())["rows"]) != kernels:
                raise SystemExit(f"summary did not find the {kernels} NCCL kernels")

    print(f"{megabytes:.0f} MB with {kernels} NCCL kernels, from the page cache; median of {options.runs} runs")
    print(f"{megabytes / statistics.median(wall_s):.0f} MB/s by the clock")
    print(f"{megabytes / statistics.median(cpu_s):.0f} MB/s by CPU time")
    print(f"{peak_kib / 1024:.0f} MiB of memory at most")


if __name__ == "__main__":
    main()
