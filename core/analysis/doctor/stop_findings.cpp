// The findings for ranks that died or exited in the middle of the job. stops.h tells who was first.
//
// If the other ranks go on waiting, the wait-for graph finds the rank. Mostly they do not, because the launcher ends
// them at once. Then a rank is blamed only if it clearly stopped first, others were waiting for it, and it was waiting
// for nobody. In a job that is cancelled as a whole, no rank is clearly first.
#include <csignal>

#include "core/analysis/doctor/findings.h"
#include "core/analysis/doctor/stops.h"
#include "core/base/words.h"

namespace nccl_profiler::doctor {
namespace {

struct Crash {
  FirstStop first;
  std::vector<int> outlivers;
};

// Then a timeout, or an error from NCCL, may have ended it.
bool was_held_up(const WaitState& state, int rank) {
  constexpr int64_t kShortestTimeoutNs = 1'000'000'000;
  const auto is_spoilt = [](const RankWaits::Wait& wait) { return wait.round->mismatch != nullptr; };
  const RankWaits& own = state.of(rank);
  const int64_t queued_ns = own.first_enqueued ? state.history().quiet_ns(state.history().job().ranks[rank]) : 0;
  return std::max(own.longest_ns, queued_ns) >= kShortestTimeoutNs || std::ranges::any_of(own.waits, is_spoilt);
}

// Whether its peers finished a call with it after its trace had ended, so that the trace only lacks its last lines.
bool worked_on(const WaitState& state, const Rank& rank) {
  for (const int comm : rank.comms)
    if (state.history().aligners()[comm].queue_of(rank.rank).missed_round_ns > rank.dead_by_ns) return true;
  return state.outlived_trace(rank.rank);
}

std::optional<Crash> find_crash(const WaitState& state) {
  const Job& job = state.history().job();
  std::vector<int> failed;
  for (const Rank& rank : job.ranks)
    if (has_failed(job, rank) && !state.outlived_trace(rank.rank)) failed.push_back(rank.rank);
  if (failed.empty() || job.from_recorder) return std::nullopt;
  Crash crash{first_to_stop(job, failed)};
  const Rank& first = job.ranks[crash.first.ranks[0]];
  size_t comparable = 0;
  for (const Rank& rank : job.ranks) {
    if (!rank.traced || has_rank(crash.first.ranks, rank.rank) || rank.left_behind) continue;
    // While its node runs on, it may be a rank that the job can do without. Only a long wait shows otherwise.
    if (rank.running && (rank.clock == first.clock || crash.first.whole_nodes)) return std::nullopt;
    if (outlived(job, rank, first)) {
      crash.outlivers.push_back(rank.rank);
    } else if (rank.exit_status == 0) {
      continue;  // it had finished, and obeyed no signal
    }
    comparable += rank.clock == first.clock || (crash.first.whole_nodes && job.clocks[rank.clock].error_ns >= 0);
  }
  // A few ranks that outlive the rest were only slower to obey the same signal.
  const auto on_its_node =
      std::ranges::count(crash.outlivers, first.clock, [&](int rank) { return job.ranks[rank].clock; });
  const size_t later = crash.first.whole_nodes ? crash.outlivers.size() : on_its_node;
  if (later < crash.first.ranks.size() || 2 * later <= comparable) return std::nullopt;
  const auto is_excused = [&](int rank) { return was_held_up(state, rank) || worked_on(state, job.ranks[rank]); };
  if (crash.first.ranks.size() > Side::kMostJudged ? is_excused(first.rank)
                                                   : std::ranges::any_of(crash.first.ranks, is_excused))
    return std::nullopt;
  return crash;
}

// A job that is pre-empted loses its nodes one after another. A program that handles the signal exits on each rank when
// it gets to it, mostly with 128 and the signal's number.
bool may_be_cancelled(const Job& job, const Crash& crash) {
  const Rank& first = job.ranks[crash.first.ranks[0]];
  if (!first.ended) return crash.first.whole_nodes;
  const auto exited = [&](int rank) { return job.ranks[rank].ended; };
  return first.exit_status == 128 + SIGINT || first.exit_status == 128 + SIGTERM ||
         std::ranges::any_of(crash.outlivers, exited) || (crash.first.whole_nodes && !first.exited_with_error());
}

// The first in which another rank waits for this one.
const HeldRound* round_awaiting(const WaitState& state, const Crash& crash) {
  const int rank = crash.first.ranks[0];
  const HeldRound* first = nullptr;
  for (const HeldRound& round : state.rounds()) {
    const Call* own = round.call_of(rank);
    const bool lacks_it = own ? own->unfinished() : std::ranges::count(round.missing, rank, &MissingRank::rank) > 0;
    const auto waits = [&](const Call& call) { return call.waits() && !has_rank(crash.first.ranks, call.rank); };
    if (lacks_it && std::ranges::any_of(round.calls, waits) && (!first || round.call.call_ns < first->call.call_ns))
      first = &round;
  }
  return first;
}

int64_t lead_ns(const Job& job, const Crash& crash) {
  int64_t next_ns = INT64_MAX;
  for (const int rank : crash.outlivers) next_ns = std::min(next_ns, job.ranks[rank].last_ns);
  return next_ns - job.ranks[crash.first.ranks[0]].last_ns;
}

// All ranks of one node, which stopped within one sign of life of each other.
bool is_lost_node(const Job& job, const std::vector<int>& culprits) {
  constexpr int64_t kTogetherNs = 75'000'000;
  const Rank& first = job.ranks[culprits[0]];
  const auto went_with_it = [&](const Rank& rank) {
    return rank.clock != first.clock || (!rank.ended && std::abs(rank.last_ns - first.last_ns) < kTogetherNs);
  };
  return culprits.size() > 1 && job.clocks.size() > 1 && std::ranges::all_of(job.ranks, went_with_it) &&
         untraced_beside(job, culprits) == kNoRank;
}

}  // namespace

void describe_stop(FindingDraft& draft) {
  const std::vector<int>& ranks = draft.culprits;
  const Rank& rank =
      draft.job.ranks[*std::ranges::max_element(ranks, {}, [&](int one) { return draft.state.silence_ns(one); })];
  const std::string when = time_text(rank.last_unix_ns >= 0 ? rank.last_unix_ns : rank.last_ns);
  draft.kind = FindingKind::kDeadRank;
  if (rank.ended) {
    const std::string status = rank.exit_status >= 0 ? fmt::format(" with status {}", rank.exit_status) : "";
    draft.say("{} exited{} at {}, in the middle of the job.", draft.placed(ranks), status, when);
    draft.advice =
        fmt::format("Read the end of rank {}'s output, and look for an exception or an early exit.", rank.rank);
  } else {
    const std::string waited =
        draft.crashed ? "" : ", and the others went on waiting for " + seconds_text(draft.state.silence_ns(rank.rank));
    draft.say("{} died: {} last sign of life was at {}{}.", draft.placed(ranks), form(ranks, "its", "their"), when,
              waited);
    draft.advice = fmt::format(
        "Read the end of rank {}'s output, and check `dmesg` on {} for an out-of-memory kill or a GPU error (Xid).",
        rank.rank, rank.node());
    if (!rank.gone && draft.job.is_live())
      draft.advice +=
          fmt::format(" If process {} still exists, it is suspended or cannot write its trace.", rank.header.pid);
  }
  if (is_lost_node(draft.job, ranks)) {
    draft.say(
        "All ranks on {} stopped at the same moment, so the machine itself has probably failed or been taken away.",
        rank.node());
    draft.action = Action::kDrainNode;
  } else if (ranks.size() > 1 && rank.dead_by_ns - rank.last_ns >= kHeartbeatSlackNs) {
    draft.add_caveat(Certainty::kMedium,
                     "One of them may have crashed, and the launcher ended the others a moment later.");
  }
  draft.say_last_call(rank.rank, ranks.size() == 1 ? "its" : fmt::format("rank {}'s", rank.rank));
}

std::optional<Finding> crash_finding(const WaitForGraph& graph) {
  const std::optional<Crash> crash = find_crash(graph.state());
  const HeldRound* round = crash ? round_awaiting(graph.state(), *crash) : nullptr;
  FindingDraft draft(graph);
  if (!crash || round == nullptr || may_be_cancelled(draft.job, *crash)) return std::nullopt;
  draft.crashed = true;
  draft.culprits = crash->first.ranks;
  std::vector<int> waiters;
  for (const Call& call : round->calls) {
    if (!call.waits() || has_rank(draft.culprits, call.rank)) continue;
    if (waiters.empty()) draft.call = call.view(), draft.time_ns = call.call_ns;
    waiters.push_back(call.rank);
  }
  describe_stop(draft);
  waiters = united(waiters);
  draft.say("{} {} waiting for {} in {}. The first of the other ranks was ended {} later, probably by the launcher.",
            ranks_text(waiters), form(waiters, "was", "were"), form(draft.culprits, "it", "them"),
            draft.named(draft.call), seconds_text(lead_ns(draft.job, *crash)));
  for (const int rank : crash->outlivers)
    if (!draft.state.of(rank).waits.empty()) draft.blocked.push_back(rank);
  draft.blocked = united(draft.blocked, waiters);
  if (!draft.job.ranks[draft.culprits[0]].ended)
    draft.add_caveat(Certainty::kMedium,
                     "If the job was cancelled, a rank that could not write the end of its trace would look the same.");
  draft.add_groups(*round, draft.culprits);
  return draft;
}

std::optional<DoctorWarning> stopped_first_warning(const WaitForGraph& graph) {
  const std::optional<Crash> crash = find_crash(graph.state());
  const Job& job = graph.state().history().job();
  // An exit whose status is not known is mostly the job's normal end.
  if (!crash || job.ended_normally(job.ranks[crash->first.ranks[0]])) return std::nullopt;
  const std::vector<int>& ranks = crash->first.ranks;
  const Rank& first = job.ranks[ranks[0]];
  if (graph.state().history().quiet_ns(first) >= graph.state().history().stall_ns()) return std::nullopt;
  const char* doubt = may_be_cancelled(job, *crash) ? "A job that is cancelled or pre-empted can end in this way too."
                                                    : "No rank is seen waiting for that.";
  return DoctorWarning{
      WarningKind::kStoppedFirst, ranks,
      fmt::format("{} {} {} before most of the others. {} If the job crashed, start with the output of rank {}.",
                  capitalised(placed_ranks(job, ranks)),
                  first.ended ? fmt::format("exited with status {}", first.exit_status) : "stopped",
                  seconds_text(lead_ns(job, *crash)), doubt, ranks[0])};
}

}  // namespace nccl_profiler::doctor
