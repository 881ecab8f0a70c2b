#include "core/analysis/stragglers/slowness.h"

#include "core/analysis/stragglers/by_calls.h"

namespace nccl_profiler {
namespace {

// A cause is named if it costs this share of a step. Every job has some imbalance, so that needs more.
constexpr double kNamedShare = 0.02, kNamedImbalanceShare = 0.05;
// A stage is heavy if it has this much more to do than the mean one.
constexpr double kHeavyStage = 1.02;

double elapsed_ns(const StragglerVerdict& verdict) {
  return static_cast<double>(std::max<int64_t>(verdict.time.end_ns - verdict.time.start_ns, 1));
}

// A sample shows a rank as it is only if the rank is late all the time.
bool is_in_every_sample(const Slowness& slowness, const Straggler& straggler) {
  return (slowness.what_if.whole && straggler.time.start_ns >= slowness.what_if.from_ns) ||
         (straggler.from_the_start && straggler.ongoing && 2 * straggler.delays >= slowness.times.counted);
}

// While they wait for a late host, the other hosts get ahead of their GPUs. That hides their own work from the replay,
// which then gains too much. But a host cannot cost more than it was late.
void limit_price_of_late_hosts(Slowness& slowness) {
  WhatIf& what_if = slowness.what_if;
  const StragglerVerdict& verdict = slowness.verdict;
  double late_ns = 0;
  for (const int rank : what_if.slow_ranks) {
    const auto straggler = std::ranges::find(verdict.stragglers, rank, &Straggler::rank);
    if (straggler == verdict.stragglers.end() || straggler->cause != Cause::kHost) return;
    late_ns += static_cast<double>(verdict.ranks[rank].delay_ns) / static_cast<double>(slowness.times.counted);
  }
  const double excess_ns = std::max(what_if.slow_ranks_ns - late_ns, 0.0);
  for (double* gain_ns : {&what_if.slow_ranks_ns, &what_if.all_causes_ns, &what_if.waiting_ns})
    *gain_ns = std::max(*gain_ns - excess_ns, 0.0);
  what_if.outside_ns += excess_ns;
}

// Returns the share that slow ranks cost. Their peers' waits overstate it where slack or overlap absorbs them.
double price_stragglers(Slowness& slowness) {
  std::vector<Straggler>& stragglers = slowness.verdict.stragglers;
  const StepTimes& times = slowness.times;
  double share = slowness.what_if.slow_ranks_ns / times.mean_ns;
  const auto gain_ns = static_cast<int64_t>(slowness.what_if.slow_ranks_ns * static_cast<double>(times.steps.count));
  for (Straggler& straggler : stragglers) {
    if (straggler.unique_stage) continue;
    if (!is_in_every_sample(slowness, straggler)) {
      share = std::max(share, static_cast<double>(straggler.cost_ns) / elapsed_ns(slowness.verdict));
      continue;
    }
    straggler.absorbed_ns = std::max<int64_t>(straggler.cost_ns - gain_ns, 0);
    straggler.cost_ns -= straggler.absorbed_ns;
  }
  return std::min(share, 1.0);
}

std::vector<int> ranks_of_heavy_stages(const WhatIf& what_if) {
  Moments loads;
  for (const double load : what_if.stage_loads_ns) loads.add(load);
  const double limit = std::min(kHeavyStage * loads.mean(), std::ranges::max(what_if.stage_loads_ns));
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(what_if.layout.stage); ++rank)
    if (what_if.stage_loads_ns[what_if.layout.stage[rank]] >= limit) ranks.push_back(rank);
  return ranks;
}

std::vector<int> ranks_of_slow_routes(const Job& job, const RouteVerdict& routes) {
  if (!routes.suspect_ranks.empty()) return routes.suspect_ranks;
  std::set<int> ranks;
  for (const SlowRoute& slow : routes.slow)
    for (const int rank : slow.ranks)
      if (routes.suspect_nodes.empty() || std::ranges::count(routes.suspect_nodes, job.ranks[rank].node()) > 0)
        ranks.insert(rank);
  return {ranks.begin(), ranks.end()};
}

// Where the work varies widely, some rank gets the longest batches by chance. Mending it would gain next to nothing.
bool stragglers_are_unlucky(const Slowness& slowness) {
  constexpr double kImbalanceOverStragglers = 5;
  const WhatIf& what_if = slowness.what_if;
  // Giving a rank its peers' work also evens out its batches. What that gains beyond their waits for it is imbalance.
  const double step_ns = slowness.times.mean_ns;
  const auto worst_ns =
      static_cast<double>(std::ranges::max(slowness.verdict.stragglers, {}, &Straggler::cost_ns).cost_ns);
  const double slow_ns = std::min(what_if.slow_ranks_ns, worst_ns / elapsed_ns(slowness.verdict) * step_ns);
  const double imbalance_ns = what_if.moving_imbalance_ns + what_if.slow_ranks_ns - slow_ns;
  const double least_share = imbalance_ns / step_ns / kImbalanceOverStragglers;
  const auto is_cheap = [&](const Straggler& straggler) {
    return is_in_every_sample(slowness, straggler) ||
           static_cast<double>(straggler.cost_ns) < least_share * elapsed_ns(slowness.verdict);
  };
  return what_if.moving_imbalance_ns >= kNamedImbalanceShare * step_ns && slow_ns < least_share * step_ns &&
         std::ranges::all_of(slowness.verdict.stragglers, is_cheap);
}

// Pauses that are too few to make a straggler, as two checkpoints are, still do not move if one rank has nearly all.
std::optional<int> rank_with_all_pauses(const Slowness& slowness) {
  constexpr double kShareOfOneRank = 0.75;
  const StragglerVerdict& verdict = slowness.verdict;
  if (verdict.pattern != Pattern::kNone) return std::nullopt;
  double all_ns = 0;
  for (const RankTimes& rank : verdict.ranks) all_ns += static_cast<double>(rank.delay_ns);
  const auto worst = std::ranges::max_element(verdict.ranks, {}, &RankTimes::delay_ns);
  const double gain_ns = slowness.what_if.moving_imbalance_ns * static_cast<double>(slowness.times.counted);
  if (static_cast<double>(worst->delay_ns) < kShareOfOneRank * std::max(all_ns, gain_ns)) return std::nullopt;
  // Among two ranks, one can draw three pauses in four by chance. Then the other has had whole pauses too.
  constexpr int64_t kFarMore = 10;
  const auto also_pauses = [&](const RankTimes& other) {
    return &other != &*worst && other.delay_ns > std::max(verdict.longest.ns / 2, worst->delay_ns / kFarMore);
  };
  if (std::ranges::any_of(verdict.ranks, also_pauses)) return std::nullopt;
  return static_cast<int>(worst - verdict.ranks.begin());
}

void list_losses(const Job& job, Slowness& slowness) {
  const WhatIf& what_if = slowness.what_if;
  StragglerVerdict& verdict = slowness.verdict;
  const auto add = [&](LossKind kind, double share, double least, std::vector<int> ranks) {
    std::ranges::sort(ranks);
    if (share >= least) slowness.losses.push_back({kind, std::move(ranks), share});
  };
  const double step_ns = slowness.times.mean_ns, slow_share = price_stragglers(slowness);
  const bool rotates = verdict.pattern == Pattern::kRotating;
  if (!what_if.slow_ranks.empty()) add(LossKind::kSlowRank, slow_share, kNamedShare, what_if.slow_ranks);
  add(LossKind::kUnevenStages, what_if.uneven_stages_ns / step_ns, kNamedShare, ranks_of_heavy_stages(what_if));
  if (const std::optional<int> rank = what_if.slow_ranks.empty() ? rank_with_all_pauses(slowness) : std::nullopt) {
    add(LossKind::kSlowRank, what_if.moving_imbalance_ns / step_ns, kNamedImbalanceShare, {*rank});
  } else {
    add(LossKind::kMovingImbalance, what_if.moving_imbalance_ns / step_ns, rotates ? kNamedShare : kNamedImbalanceShare,
        {});
  }
  add(LossKind::kSlowCommunication, what_if.slow_routes_ns / step_ns, kNamedShare,
      ranks_of_slow_routes(job, slowness.routes));
  std::ranges::stable_sort(slowness.losses, std::greater(), &Loss::share);

  // Mending everything gains at least as much as mending one thing.
  slowness.lost_share = std::min(what_if.all_causes_ns / step_ns, 1.0);
  for (const Loss& loss : slowness.losses) slowness.lost_share = std::max(slowness.lost_share, loss.share);
  const double pauses_ns = what_if.moving_imbalance_ns * static_cast<double>(slowness.times.steps.count);
  if (rotates && what_if.whole)
    verdict.pauses.cost_ns = std::min<int64_t>(verdict.pauses.cost_ns, std::llround(pauses_ns));
}

}  // namespace

SlownessSearch::SlownessSearch(const Job& job, Stretch stretch, std::function<void(const Delay&)> on_delay,
                               int64_t budget)
    : job_(job),
      stretch_(stretch),
      times_(time_steps(job, stretch)),
      stragglers_(job, std::move(on_delay)),
      routes_(job),
      sample_(job, times_, budget) {}

void SlownessSearch::on_match(const Match& match) {
  stragglers_.on_match(match);
  routes_.on_match(match);
}

void SlownessSearch::on_launch(const Launch& launch) {
  stragglers_.on_launch(launch);
  sample_.on_launch(launch);
}

void SlownessSearch::on_gap(int rank, const Gap& gap) {
  stragglers_.on_gap(rank, gap);
  sample_.on_gap(rank, gap);
}

Slowness SlownessSearch::finish(Progress progress) const {
  Slowness slowness{times_, stragglers_.verdict(), find_slow_links(job_), routes_.verdict()};
  StragglerVerdict& verdict = slowness.verdict;
  if (verdict.untimed_ops > verdict.timed_ops && verdict.pattern == Pattern::kNone) {
    verdict.stragglers = stragglers_by_calls(job_, stretch_, times_, std::move(progress));
    verdict.by_calls = !verdict.stragglers.empty();
    if (verdict.by_calls) {
      verdict.pattern = Pattern::kConstant;
      verdict.time = {times_.steps.periods[0].time.start_ns, times_.time.end_ns};
    }
  }

  // A stage without a replica may only have more to do, so it is priced as an uneven stage.
  std::vector<int> slow_ranks;
  for (const Straggler& straggler : verdict.stragglers)
    if (!straggler.unique_stage) slow_ranks.push_back(straggler.rank);
  slowness.what_if = ask_what_if(job_, sample_, times_, slow_ranks, slowness.routes.healthy);
  if (verdict.untimed_ops > verdict.timed_ops) slowness.what_if = {ReplayObstacle::kUnseenTime};
  if (!slow_ranks.empty() && stragglers_are_unlucky(slowness)) {
    std::erase_if(verdict.stragglers, [](const Straggler& straggler) { return !straggler.unique_stage; });
    if (verdict.stragglers.empty()) verdict.pattern = Pattern::kNone;
    slowness.what_if = ask_what_if(job_, sample_, times_, {}, slowness.routes.healthy);
  }
  if (!slowness.what_if.is_known()) return slowness;
  limit_price_of_late_hosts(slowness);
  list_losses(job_, slowness);
  return slowness;
}

}  // namespace nccl_profiler
