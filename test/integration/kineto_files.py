"""Traces shaped like those of PyTorch's profiler."""

from __future__ import annotations

import gzip
import json
import re
from decimal import Decimal
from pathlib import Path
from typing import Any

Event = dict[str, Any]

BASE_NS = 1_767_189_312_000_000_000
NCCL_KERNEL = "ncclDevKernel_{}_RING_LL(ncclDevKernelArgsStorage<4096ul>)"


class KinetoFile:
    """One rank's trace. Times are nanoseconds after BASE_NS."""

    def __init__(self, rank: int | None, world_size: int = 2, pid: int = 4000, **top: Any) -> None:
        self.pid, self.device = pid, (rank or 0) % 8
        self.top = {"baseTimeNanoseconds": BASE_NS, **top}
        if rank is not None:
            info = {"backend": "nccl", "rank": rank, "world_size": world_size}
            self.top["distributedInfo"] = {**info, **top.get("distributedInfo", {})}
        self.events: list[Event] = []
        self._correlation = 1_000_000

    def host(self, category: str, name: str, start_ns: int, dur_ns: int, args: Event | None = None) -> Event:
        return self._add(category, name, self.pid, self.pid, start_ns, dur_ns, args or {})

    def step(self, number: int, start_ns: int, dur_ns: int) -> None:
        self.host("user_annotation", f"ProfilerStep#{number}", start_ns, dur_ns)

    def launch(self, time_ns: int, name: str = "cudaLaunchKernelExC") -> int:
        """Returns its correlation."""
        self._correlation += 1
        self.host("cuda_runtime", name, time_ns, 3000, {"correlation": self._correlation})
        return self._correlation

    def kernel(self, name: str, start_ns: int, dur_ns: int, args: Event | None = None, stream: int = 20) -> Event:
        args = {"device": self.device, "stream": stream, **(args or {})}
        return self._add("kernel", name, self.device, stream, start_ns, dur_ns, args)

    def call(
        self, kernel_op: str, launch_ns: int, start_ns: int, dur_ns: int, record: Event, on_kernel: bool = False
    ) -> Event:
        """A `record_param_comms` event, the launch inside it and its kernel."""
        link = {"External id": len(self.events) + 1}
        self.host("cpu_op", "record_param_comms", launch_ns - 2000, 6000, {**link, **record})
        args = {**link, "correlation": self.launch(launch_ns), **(record if on_kernel else {})}
        return self.kernel(NCCL_KERNEL.format(kernel_op), start_ns, dur_ns, args)

    def text(self) -> str:
        text = json.dumps({"schemaVersion": 1, "traceEvents": self.events, **self.top}, indent=1)
        return re.sub(r'"us:([\d.]+)"', r"\1", text)

    def write(self, path: Path) -> Path:
        path.parent.mkdir(parents=True, exist_ok=True)
        data = self.text().encode()
        path.write_bytes(gzip.compress(data, 1) if path.suffix == ".gz" else data)
        return path

    def _add(self, category: str, name: str, pid: int, tid: int, start_ns: int, dur_ns: int, args: Event) -> Event:
        # A float cannot hold all the digits, so `text` takes the quotes off these.
        times = {key: f"us:{ns // 1000}.{ns % 1000:03}" for key, ns in (("ts", start_ns), ("dur", dur_ns))}
        self.events.append({"ph": "X", "cat": category, "name": name, "pid": pid, "tid": tid, **times, "args": args})
        return self.events[-1]


def record(name: str, elements: int, ranks: list[int], group: str = "0", **more: Any) -> Event:
    """The arguments that PyTorch 2.4 and later give a collective. In `more`, write `_` for a space."""
    return {
        "Collective name": name,
        "dtype": "Float",
        "In msg nelems": elements,
        "Out msg nelems": elements,
        "Group size": len(ranks),
        "Process Group Name": group,
        "Process Group Description": "default_pg" if group == "0" else "mesh_tp",
        "Process Group Ranks": str(ranks),
        **{key.replace("_", " "): value for key, value in more.items()},
    }


def load(path: Path) -> Any:
    """Keeps every digit, and refuses a key that stands twice."""

    def unique(pairs: list[tuple[str, Any]]) -> Event:
        assert len(dict(pairs)) == len(pairs), pairs
        return dict(pairs)

    data = path.read_bytes()
    text = gzip.decompress(data) if path.suffix == ".gz" else data
    return json.loads(text, parse_float=Decimal, object_pairs_hook=unique)


def nccl_kernels(trace: Any) -> list[Event]:
    return [event for event in trace["traceEvents"] if event.get("cat") == "kernel" and "nccl" in event["name"]]
