// Why a job is slower than it could be: all that `stragglers` and the page say about it.
//
// The searches for late ranks and slow routes say *who*. The replay then says *how much*, and finds the causes that
// belong to no rank: uneven stages, and imbalance that moves from step to step.
#pragma once

#include "core/analysis/replay/what_if.h"
#include "core/analysis/stragglers/slow_links.h"
#include "core/analysis/stragglers/slow_routes.h"
#include "core/analysis/stragglers/stragglers.h"

namespace nccl_profiler {

enum class LossKind : uint8_t { kSlowRank, kUnevenStages, kMovingImbalance, kSlowCommunication };

inline const char* json_name(LossKind one) {
  return std::array{"slow_rank", "uneven_stages", "moving_imbalance", "slow_communication"}[static_cast<int>(one)];
}

// One cause, priced by what removing it alone would gain.
struct Loss {
  LossKind kind = LossKind::kSlowRank;
  std::vector<int> ranks;
  double share = 0;  // of the step
};

struct Slowness {
  StepTimes times;
  StragglerVerdict verdict;
  LinkVerdict links;
  RouteVerdict routes;
  WhatIf what_if;
  std::vector<Loss> losses;  // the costliest first; empty if the replay cannot tell
  double lost_share = -1;    // by all causes together; negative if the replay cannot tell

  double ideal_step_ns() const { return times.mean_ns * (1 - lost_share); }
  bool has(LossKind kind) const { return std::ranges::count(losses, kind, &Loss::kind) > 0; }
};

class SlownessSearch : public MatchSink {
 public:
  // `on_delay` is Stragglers', and `budget` is StepSample's.
  explicit SlownessSearch(const Job& job, Stretch stretch = {}, std::function<void(const Delay&)> on_delay = {},
                          int64_t budget = 0);

  void on_match(const Match& match) override;
  void on_launch(const Launch& launch) override;
  void on_gap(int rank, const Gap& gap) override;
  bool wants_own_thread() const override { return true; }

  const StepTimes& times() const { return times_; }
  // A job without GPU times is read once more.
  Slowness finish(Progress progress = {}) const;

 private:
  const Job& job_;
  Stretch stretch_;
  StepTimes times_;
  Stragglers stragglers_;
  SlowRoutes routes_;
  StepSample sample_;
};

}  // namespace nccl_profiler
