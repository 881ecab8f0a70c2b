// Prices each cause of slowness by replaying the job without it. docs/internals/replay.md explains the method.
//
//     launches -> StepSample -> find_layout -> build_graph -> Remedies -> Replay -> WhatIf
#pragma once

#include "core/analysis/replay/remedies.h"

namespace nccl_profiler {

// Why the replay cannot tell.
enum class ReplayObstacle : uint8_t {
  kNone,
  kTooFewSteps,
  kMissingRanks,
  kUnseenTime,
  kOtherLibrary,
  kTooLarge,
  kWrongTime
};

// All times are for one step, or for one slice of a job without steps.
struct WhatIf {
  ReplayObstacle obstacle = ReplayObstacle::kNone;
  double error = 0;     // of the replay with nothing removed: 0.1 is 10% too long
  int64_t steps = 0;    // that were replayed
  bool whole = false;   // or else those are a sample
  int64_t from_ns = 0;  // if the first steps of a whole job were skipped, where the replayed ones begin
  ParallelLayout layout;

  // The time gained by removing each cause alone, and all together.
  double slow_ranks_ns = 0, uneven_stages_ns = 0, moving_imbalance_ns = 0, slow_routes_ns = 0, all_causes_ns = 0;
  std::vector<int> slow_ranks;
  std::vector<double> loads_ns, stage_loads_ns;

  // The replayed step has three parts. The first is what remains with even work and transfers that take no time.
  double outside_ns = 0, transfer_ns = 0, waiting_ns = 0;
  bool splits_transfer = false;  // or else some transfers have no known end, and count as time outside NCCL

  bool is_known() const { return obstacle == ReplayObstacle::kNone; }
};

// `stragglers` are ranks that are known to be slow. The replay may add others.
WhatIf ask_what_if(const Job& job, const StepSample& sample, const StepTimes& times, const std::vector<int>& stragglers,
                   const HealthyRoutes& routes);

}  // namespace nccl_profiler
