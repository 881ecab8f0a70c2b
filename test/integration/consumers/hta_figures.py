"""Prints what Holistic Trace Analysis makes of a folder, as JSON. Runs in the environment of the `consumers` suite."""

import json
import sys

from hta.trace_analysis import TraceAnalysis  # type: ignore[import-not-found]

analysis = TraceAnalysis(trace_dir=sys.argv[1])
breakdown = analysis.get_temporal_breakdown(visualize=False).set_index("rank")
figures = {
    str(rank): {
        "kernels": int((analysis.t.get_trace(rank)["stream"] > 0).sum()),
        "compute_us": float(breakdown.loc[rank, "compute_time(us)"]),
        "non_compute_us": float(breakdown.loc[rank, "non_compute_time(us)"]),
    }
    for rank in breakdown.index
}
print(json.dumps(figures))
