#include "core/analysis/replay/what_if.h"

#include "core/analysis/overlap.h"
#include "core/analysis/replay/replay.h"
#include "core/base/parallel.h"

namespace nccl_profiler {
namespace {

// The smallest cause that is named costs 2% of a step, so the replay must be about that good.
constexpr double kLargestError = 0.02;
// A wait that is taken for work stays in every replay, and can make a price too low by about its share.
constexpr double kMostUnseenShare = 0.05;
// Ranks differ a little in every job. One that needs under 1% of a step more than its replicas is not slow.
constexpr double kLeastExcessShare = 0.01;

// A folded collective is part of the work, so its members all seem as slow as the slowest.
std::vector<bool> with_folded_peers(const Job& job, const StepSample& sample, const std::vector<int>& ranks) {
  std::vector<bool> slow(job.ranks.size());
  for (const int rank : ranks) {
    slow[rank] = true;
    for (const int comm : job.ranks[rank].comms)
      for (const Member& member : job.comms[comm].members)
        if (sample.is_folded(comm) && sample.collectives()[comm] > 0) slow[member.rank] = true;
  }
  return slow;
}

void price_causes(const LaunchGraph& graph, const Replay& replay, const Remedies& remedies,
                  const std::vector<bool>& slow, const HealthyRoutes& routes, double step_ns, WhatIf& result) {
  const bool has_stages = result.layout.stages > 1;
  const auto gain_ns = [&](const Durations& durations) { return std::max(step_ns - replay.step_ns(durations), 0.0); };
  const auto alone = [&](bool applies, double& gained_ns, auto remedy) {
    if (!applies) return;
    Durations durations = graph.real;
    remedy(durations);
    gained_ns = gain_ns(durations);
  };
  const auto each_alone = [&] {
    alone(!result.slow_ranks.empty(), result.slow_ranks_ns, [&](Durations& own) { remedies.mend_ranks(slow, own); });
    alone(has_stages, result.uneven_stages_ns, [&](Durations& own) { remedies.even_stages(own); });
    alone(true, result.moving_imbalance_ns, [&](Durations& own) { remedies.even_steps(slow, own); });
    alone(!routes.empty(), result.slow_routes_ns, [&](Durations& own) { remedies.mend_routes(routes, own); });
  };
  const auto all_together = [&] {
    Durations even = graph.real;
    remedies.mend_ranks(slow, even);
    remedies.even_steps(std::vector<bool>(slow.size()), even);
    if (has_stages) remedies.even_stages(even);
    result.all_causes_ns = result.waiting_ns = gain_ns(even);
    remedies.mend_routes(routes, even);
    if (!routes.empty()) result.all_causes_ns = gain_ns(even);
    std::ranges::fill(even.transfer_ns, 0);
    result.outside_ns = std::min(replay.step_ns(even), step_ns - result.waiting_ns);
    result.transfer_ns = step_ns - result.waiting_ns - result.outside_ns;
  };
  parallel_for(2, [&](size_t half) { half == 0 ? each_alone() : all_together(); });
}

}  // namespace

WhatIf ask_what_if(const Job& job, const StepSample& sample, const StepTimes& times, const std::vector<int>& stragglers,
                   const HealthyRoutes& routes) {
  if (sample.windows().empty()) return {ReplayObstacle::kTooFewSteps};
  if (!std::ranges::all_of(job.ranks, &Rank::traced)) return {ReplayObstacle::kMissingRanks};
  double other_ns = 0;
  for (const OtherKernels& other : other_communication(job)) other_ns += static_cast<double>(other.ns);
  if (other_ns / static_cast<double>(job.ranks.size()) >
      kMostUnseenShare * static_cast<double>(job.last_ns - job.first_ns))
    return {ReplayObstacle::kOtherLibrary};
  if (sample.overflowed()) return {ReplayObstacle::kTooLarge};
  WhatIf result{.whole = sample.is_whole(), .layout = find_layout(job, sample)};
  if (const size_t first = sample.windows()[0].first_period; result.whole && first > 0)
    result.from_ns = times.steps.periods[first].time.end_ns;
  const LaunchGraph graph = build_graph(sample, times, result.layout);
  const Replay replay(graph, sample, times);
  if (replay.steps() == 0 || replay.real_step_ns() <= 0 || replay.unseen_share() > kMostUnseenShare)
    return {ReplayObstacle::kUnseenTime};
  // The timed launches must also fill the steps, which they do not if the times stop half-way.
  if (result.whole && times.has_steps() && replay.real_step_ns() < (1 - kMostUnseenShare) * times.usual_ns &&
      times.steps.source == StepSource::kPattern)
    return {ReplayObstacle::kUnseenTime};
  if (!replay.is_possible()) return {ReplayObstacle::kWrongTime};
  const double step_ns = replay.step_ns(graph.real);
  result.error = step_ns / replay.real_step_ns() - 1;
  if (std::abs(result.error) > kLargestError) return {ReplayObstacle::kWrongTime, result.error};

  const Remedies remedies(graph, result.layout);
  result.steps = replay.steps();
  const std::vector<bool> known = with_folded_peers(job, sample, stragglers);
  result.slow_ranks = stragglers;
  for (const int rank : remedies.steadily_slow_ranks(kLeastExcessShare * step_ns))
    if (!known[rank]) result.slow_ranks.push_back(rank);
  price_causes(graph, replay, remedies, with_folded_peers(job, sample, result.slow_ranks), routes, step_ns, result);

  result.loads_ns = remedies.loads_ns(graph.real);
  result.stage_loads_ns = remedies.stage_loads_ns(graph.real);
  for (std::vector<double>* loads : {&result.loads_ns, &result.stage_loads_ns})
    for (double& load : *loads) load /= static_cast<double>(result.steps);
  result.splits_transfer = sample.has_true_ends();
  for (int comm = 0; comm < std::ssize(job.comms); ++comm)
    result.splits_transfer &= !sample.is_folded(comm) || sample.collectives()[comm] == 0;
  return result;
}

}  // namespace nccl_profiler
