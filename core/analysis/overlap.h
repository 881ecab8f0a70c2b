// How much communication hides behind computation, per rank and step, as TensorBoard's Distributed View defined it.
// It needs compute kernels, so it has results only for PyTorch's traces, or for ours joined with them.
#pragma once

#include <string>
#include <vector>

#include "core/job/job.h"
#include "core/text/json_writer.h"

namespace nccl_profiler {

// The four parts add up to the step.
struct TimeSplit {
  int64_t computation_ns = 0;  // compute kernels ran and no NCCL kernel did
  int64_t overlap_ns = 0;      // both ran
  int64_t exposed_ns = 0;      // NCCL kernels ran and no compute kernel did
  int64_t other_ns = 0;        // neither ran

  int64_t total_ns() const { return computation_ns + overlap_ns + exposed_ns + other_ns; }
  // The share of communication that computation hides, from 0 to 100; NaN without communication.
  double overlap_percent() const;
  TimeSplit& operator+=(const TimeSplit& other);
};

struct StepOverlap {
  int64_t step = kAbsent;  // kAbsent: the trace marks no steps, and this spans all its kernels
  Interval time;
  TimeSplit split;
};

struct RankOverlap {
  int rank = kNoRank;
  TimeSplit sum;
  std::vector<StepOverlap> steps;  // never empty
};

// The ranks whose compute kernels are known. Needs no Replay.
std::vector<RankOverlap> measure_overlap(const Job& job);

// One array, [] if empty: [{rank, SPLIT, steps: [{step, SPLIT}]}], where SPLIT is
// computation_ns, overlap_ns, exposed_ns, other_ns and, where there is communication, overlap_percent.
void write_overlap_json(JsonWriter& json, const std::vector<RankOverlap>& ranks);

// A heading and tables by rank and by step; empty if `ranks` is.
std::string overlap_text(const std::vector<RankOverlap>& ranks);

}  // namespace nccl_profiler
