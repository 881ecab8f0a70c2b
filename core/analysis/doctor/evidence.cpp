#include <fmt/core.h>

#include "core/analysis/doctor/findings.h"
#include "core/analysis/doctor/habit.h"
#include "core/analysis/doctor/phrases.h"

namespace nccl_profiler::doctor {

std::vector<Side> sides_of(const Ledger& ledger, const Meeting& meeting, const std::vector<int>& apart) {
  std::vector<Side> sides;
  const auto is_apart = [&](int rank) { return std::binary_search(apart.begin(), apart.end(), rank); };
  const auto add = [&](int rank, const std::string& state, const CallView& call) {
    if (rank < 0) return;
    auto side = std::find_if(sides.begin(), sides.end(), [&](const Side& one) {
      return one.state == state && one.call.op == call.op && is_apart(one.ranks[0]) == is_apart(rank);
    });
    if (side == sides.end()) side = sides.insert(side, {.state = state, .call = call});
    side->ranks.push_back(rank);
  };
  for (const auto& [rank, call] : meeting.present) add(rank, state_text(call), call.view());
  for (const auto& [rank, unsure, moved_on] : meeting.absent) {
    const bool traced = rank >= 0 && ledger.job().ranks[rank].traced;
    add(rank, !traced ? "no trace" : unsure ? "not in its trace" : "not called", {.comm = meeting.call.comm});
  }
  for (Side& side : sides) {
    side.ranks = united(side.ranks, {});
    if (meeting.lane != nullptr) add_progress(side, *meeting.lane);
  }
  std::stable_partition(sides.begin(), sides.end(), [&](const Side& side) { return is_apart(side.ranks[0]); });
  return sides;
}

void add_victims(Finding& finding, const Victims& victims) {
  finding.blocked = without(victims.ranks, finding.culprits);
  finding.waited_ns = victims.waited_ns;
  if (victims.waited_ns < 0) return;
  finding.wait_seen = !victims.inferred;
  if (victims.aborted)
    finding.message +=
        fmt::format(" The wait was aborted after {}, as a watchdog does.", seconds_text(victims.waited_ns));
  if (victims.inferred)
    add_caveat(finding, Certainty::kHigh,
               "The GPUs' progress is not visible here, so the waits follow from calls and heartbeats alone.");
}

void add_hint(const Ledger& ledger, Finding& finding) {
  if (finding.certainty == Certainty::kLow || finding.kind == FindingKind::kTransportStall) return;
  std::vector<int> changed;
  for (const int rank : finding.suspects) {
    const RankLog& log = ledger.log(rank);
    const std::vector<uint32_t> calls = log.hashes.oldest_first();
    const Habit habit = habit_of(calls);
    if (habit == Habit::kNone || log.has_hole(log.next_order - std::ssize(calls))) return;
    if (habit == Habit::kBroken) changed.push_back(rank);
  }
  if (changed.size() != 1) return;
  finding.advice = fmt::format("Start with rank {}: it alone left the pattern of calls that it repeated before. {}",
                               changed[0], finding.advice);
}

void add_caveat(Finding& finding, Certainty at_most, std::string text) {
  finding.certainty = std::max(finding.certainty, at_most);
  finding.caveats.push_back(std::move(text));
}

void add_place_caveat(Finding& finding, const Meeting& meeting) {
  if (meeting.lane == nullptr) return;
  const std::vector<Call> history = meeting.lane->history();
  if (history.empty() || !agree(history.back(), meeting.call)) return;
  add_caveat(finding, Certainty::kHigh,
             "The calls before it have the same arguments, so the difference of one call may have arisen earlier: its "
             "place cannot be known.");
}

}  // namespace nccl_profiler::doctor
