// The words for the step time and for each cause, and the order in which all statements come.
#include <fmt/ranges.h>

#include "core/analysis/stragglers/statements.h"
#include "core/analysis/untimed_reasons.h"
#include "core/base/words.h"

namespace nccl_profiler {
namespace {

constexpr size_t kMostListed = 8;
// Communication that cannot be judged is worth a note if it takes this share of the time. Without a replay, a slow
// route is named if it adds that much.
constexpr double kNotableShare = 0.05;

std::string ranks_phrase(const std::vector<int>& ranks) {
  return (ranks.size() == 1 ? "rank " : "ranks ") + rank_ranges(ranks, kMostListed);
}

std::string price_text(const Slowness& slowness, double share) {
  if (!slowness.times.has_steps()) return percent_text(share) + " of the time";
  return fmt::format("{} a step, which is {}", duration_text(share * slowness.times.mean_ns), percent_text(share));
}

std::string layout_text(const ParallelLayout& layout) {
  std::string text = counted(layout.replicas, "replica");
  if (layout.stages > 1) text += fmt::format(" of a pipeline with {} stages", layout.stages);
  if (layout.ranks_per_cell() > 1)
    text += fmt::format(", with {} ranks in each {}", layout.ranks_per_cell(), layout.stages > 1 ? "stage" : "replica");
  return text;
}

std::string explain_obstacle(const Slowness& slowness) {
  const StragglerVerdict& verdict = slowness.verdict;
  switch (slowness.what_if.obstacle) {
    case ReplayObstacle::kTooFewSteps:
      return "The trace is too short to be replayed. Record several steps.";
    case ReplayObstacle::kMissingRanks:
      return "A replay needs the traces of all ranks.";
    case ReplayObstacle::kOtherLibrary:
      return "Much of its communication is not NCCL's, so it is not known who waits for whom.";
    case ReplayObstacle::kTooLarge:
      return "Two steps of this job have too many operations to be replayed in memory.";
    case ReplayObstacle::kWrongTime:
      return "A replay with nothing removed does not give the real time. The ranks may wait for each other outside "
             "NCCL, or the hosts' clocks may be too far off.";
    default:
      if (2 * verdict.within_host_ops > verdict.untimed_ops)
        return fmt::format("A replay needs to know how long each rank waited for other hosts. {}.", kTrueEndsAdvice);
      if (verdict.untimed_ops > 0) return "A replay needs GPU times, and too many are missing. " + why_untimed(verdict);
      return "Too many operations are lost, or cannot be matched with their peers, for a replay.";
  }
}

Statement describe_steady_ranks(const Job& job, const Slowness& slowness, const Loss& loss,
                                const std::vector<int>& ranks) {
  const std::string who = ranks.size() == 1 ? "rank " + rank_and_place(job.ranks[ranks[0]]) : ranks_phrase(ranks);
  return {Tone::kFault, fmt::format("Slow ranks cost {}: {}.", price_text(slowness, loss.share), who),
          "They need more time between their NCCL calls than their replicas do, in step after step. Look at their "
          "GPUs' clock speeds and temperatures, and at whether they get more work." +
              health_text(health_signs(job, ranks))};
}

Statement describe_stages(const Slowness& slowness, const Loss& loss) {
  const std::vector<double>& loads = slowness.what_if.stage_loads_ns;
  const int heaviest = static_cast<int>(std::ranges::max_element(loads) - loads.begin());
  Moments others;
  std::vector<int> ranks;
  for (int stage = 0; stage < std::ssize(loads); ++stage)
    if (stage != heaviest) others.add(loads[stage]);
  for (const int rank : loss.ranks)
    if (slowness.what_if.layout.stage[rank] == heaviest) ranks.push_back(rank);
  const bool is_last = heaviest + 1 == std::ssize(loads);
  std::string detail = fmt::format(
      "{} ({}) has {} of work, and the other stages have {} on average. Move layers from it to the lighter stages{}.",
      is_last ? "The last stage" : fmt::format("Stage {}", heaviest), ranks_phrase(ranks),
      duration_text(loads[heaviest]), duration_text(others.mean()),
      is_last ? ", since it also computes the output layer and the loss" : "");
  if (slowness.what_if.layout.replicas == 1) detail += " No stage has a replica, so a slow GPU would look the same.";
  return {Tone::kFault, fmt::format("Uneven pipeline stages cost {}.", price_text(slowness, loss.share)), detail};
}

std::string route_text(const Job& job, const SlowRoute& slow) {
  const Comm& comm = job.comms[slow.route.comm];
  std::string what = fmt::format("The {} on {} ({})", slow.route.op.text(), comm.label, ranks_phrase(slow.ranks));
  if (slow.route.op == kSend)
    what = fmt::format(
        fmt::runtime(slow.route.both_ways ? "Traffic between ranks {} and {}" : "Traffic from rank {} to rank {}"),
        comm.global_rank(slow.route.sender), comm.global_rank(slow.route.receiver));
  return fmt::format("{} reaches {:.3g} GB/s, where {} {:.3g} GB/s.", what, slow.gbs,
                     slow.by_hardware ? "this hardware should reach" : "others like it reach", slow.healthy_gbs);
}

Statement describe_routes(const Job& job, const RouteVerdict& routes, std::string headline) {
  constexpr size_t kMostRoutesDescribed = 2;
  std::string detail;
  for (const SlowRoute& slow : std::span(routes.slow).first(std::min(routes.slow.size(), kMostRoutesDescribed)))
    detail += route_text(job, slow) + ' ';
  if (routes.slow.size() > kMostRoutesDescribed)
    detail += fmt::format("In all, {} communicators or pairs of ranks are slow. ", routes.slow.size());
  if (const std::string signs = health_text(health_signs(job, routes.slow[0].ranks)); !signs.empty())
    detail += signs.substr(1) + ' ';
  const std::vector<std::string>& nodes = routes.suspect_nodes;
  if (routes.suspect_ranks.size() == 1) {
    detail += fmt::format("They all include rank {}, so check its network adapter, cable and NVLinks.",
                          rank_and_place(job.ranks[routes.suspect_ranks[0]]));
  } else if (!nodes.empty() && nodes.size() <= kMostListed) {
    detail += fmt::format("Check the network adapters, cables and NVLinks of {}.", fmt::join(nodes, ", "));
  } else {
    detail += "No one machine explains that, so check the switches and NCCL's settings.";
  }
  if (job.links.empty() && nodes.size() != 1 && !job.from_pytorch)
    detail += " With NCCL_PROFILER_LEVEL=network, single links are compared too.";
  return {Tone::kFault, std::move(headline), detail};
}

// For communication that is no cause by the replay.
std::optional<Statement> describe_communication(const Job& job, const Slowness& slowness) {
  const RouteVerdict& routes = slowness.routes;
  const Interval time = slowness.verdict.time;
  const double notable_ns = kNotableShare * static_cast<double>(time.end_ns - time.start_ns);
  if (!routes.slow.empty()) {
    if (routes.slow[0].excess_ns < notable_ns) return std::nullopt;
    return describe_routes(job, routes,
                           slowness.what_if.is_known()
                               ? "Some communication is slow, but slack or overlap with computation hides that."
                               : "Some communication is slow.");
  }
  if (slowness.links.compared > 0) return std::nullopt;
  if (routes.unjudged_ns > notable_ns) {
    return Statement{
        Tone::kUnknown, "Whether communication is slow cannot be told.",
        fmt::format("{} spends {} of the time in transfers, and there is neither another communicator like it nor a "
                    "known speed of its links. Hold `nccl-profiler summary` against nccl-tests on the same machines.",
                    "Communicator " + job.comms[routes.unjudged_comm].label,
                    percent_text(std::min(kNotableShare * routes.unjudged_ns / notable_ns, 1.0)))};
  }
  if (routes.compared == 0) return std::nullopt;
  return Statement{Tone::kFine, "No communicator is slower than its like.",
                   fmt::format("{} could be compared with others, or with the speed of the hardware.",
                               counted(routes.compared, "communicator"))};
}

}  // namespace

Statement describe_step(const Slowness& slowness) {
  const StepTimes& times = slowness.times;
  const WhatIf& what_if = slowness.what_if;
  const std::string step = times.has_steps() ? fmt::format("A step takes {}. ", duration_text(times.mean_ns)) : "";
  if (!what_if.is_known())
    return {Tone::kUnknown, step + "How much time the job loses cannot be told.", explain_obstacle(slowness)};
  const std::string ideal =
      times.has_steps() ? fmt::format("{}Ideally it would take {}, which is {} less.", step,
                                      duration_text(slowness.ideal_step_ns()), percent_text(slowness.lost_share))
                        : fmt::format("Ideally the job would take {} less time.", percent_text(slowness.lost_share));
  std::string detail = fmt::format("The job has {}. ", layout_text(what_if.layout));
  detail += times.has_steps() ? what_a_step_is(times) : "Its calls do not repeat, so it has no steps.";
  const std::string steps = counted(what_if.steps, times.has_steps() ? "step" : "slice");
  const std::string replayed = !what_if.whole        ? "a sample of " + steps
                               : what_if.from_ns > 0 ? "the last " + steps
                                                     : "the job";
  detail += fmt::format(" The ideal is a replay of {} with even work and healthy links.", replayed);
  if (slowness.losses.size() > 1) detail += " Each cause is priced alone, so the shares need not add up.";
  return {slowness.losses.empty() ? Tone::kFine : Tone::kFault, ideal, detail};
}

std::vector<Statement> describe_loss(const Job& job, const Slowness& slowness, const Loss& loss) {
  const StragglerVerdict& verdict = slowness.verdict;
  const std::string price = price_text(slowness, loss.share);
  if (loss.kind == LossKind::kUnevenStages) return {describe_stages(slowness, loss)};
  if (loss.kind == LossKind::kSlowCommunication)
    return {describe_routes(job, slowness.routes, fmt::format("Slow communication costs {}.", price))};
  if (loss.kind == LossKind::kMovingImbalance) {
    if (verdict.pattern == Pattern::kRotating && slowness.what_if.whole) return {describe_pauses(verdict)};
    return {{Tone::kFault, fmt::format("Imbalance that moves from step to step costs {}.", price),
             "No one machine is at fault: in each step, other ranks or microbatches take longest. Pack sequences into "
             "batches of equal work, and look for garbage collection or data loading that strikes each rank in turn."}};
  }
  if (slowness.what_if.slow_ranks.empty())
    return {{Tone::kFault, fmt::format("Pauses of rank {} cost {}.", rank_and_place(job.ranks[loss.ranks[0]]), price),
             "They are too few to make it a straggler. Look for what only that rank does now and then, such as a "
             "checkpoint, an evaluation or logging."}};
  std::vector<Statement> out = describe_stragglers(job, verdict);
  std::vector<int> others = loss.ranks;
  for (const Straggler& straggler : verdict.stragglers) std::erase(others, straggler.rank);
  if (!others.empty()) out.push_back(describe_steady_ranks(job, slowness, loss, out.empty() ? others : loss.ranks));
  return out;
}

std::vector<Statement> slowness_statements(const Job& job, const Slowness& slowness) {
  const StragglerVerdict& verdict = slowness.verdict;
  std::vector<Statement> out;
  const auto add = [&](const std::vector<Statement>& more) { out.insert(out.end(), more.begin(), more.end()); };
  for (const Loss& loss : slowness.losses) add(describe_loss(job, slowness, loss));
  if (!slowness.has(LossKind::kSlowRank)) add(describe_stragglers(job, verdict));
  if (!slowness.has(LossKind::kMovingImbalance) && verdict.pattern == Pattern::kRotating)
    add({describe_pauses(verdict)});
  add(describe_links(job, slowness.links));
  if (const auto communication = describe_communication(job, slowness);
      communication && !slowness.has(LossKind::kSlowCommunication))
    add({*communication});
  if (const auto transport = describe_transport(job); transport && transport->tone == Tone::kFault) add({*transport});
  if (slowness.times.slowdown) add({describe_slowdown(job, *slowness.times.slowdown)});
  if (!verdict.uneven_ranks.empty() && !slowness.has(LossKind::kUnevenStages) &&
      !slowness.has(LossKind::kMovingImbalance)) {
    add({{Tone::kUnknown,
          fmt::format("The work is uneven: the other ranks wait for {}.", ranks_phrase(verdict.uneven_ranks)),
          "These are no slower than other ranks that make the same calls, so look at how the work is split before you "
          "suspect a machine."}});
  }
  if (verdict.pattern == Pattern::kNone && slowness.losses.empty()) add({describe_no_straggler(job, verdict)});
  std::ranges::stable_sort(out, {}, [](const Statement& one) {
    return one.tone == Tone::kFault ? 0 : one.tone == Tone::kUnknown ? 1 : 2;
  });
  return out;
}

}  // namespace nccl_profiler
