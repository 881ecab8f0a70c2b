#include "core/analysis/summary_notes.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "core/text/words.h"
#include "core/trace/operations.h"

namespace nccl_profiler {
namespace {

constexpr size_t kMostRankRanges = 8;

constexpr std::pair<std::string_view, std::string_view> kExplanations[] = {
    {untimed::kLevelCalls, "level `calls` records no GPU times. Set NCCL_PROFILER_LEVEL=kernel to get them"},
    {untimed::kOldNccl, "NCCL gives GPU times from 2.27 on"},
    {untimed::kNoKernelEvents,
     "NCCL reported no kernel for them (symmetric kernels, the copy engine, or Broadcast from 2.29 on, for which "
     "NCCL_ALLGATHERV_ENABLE=0 on all ranks brings the times back)"},
    {untimed::kSelfSend, "NCCL before 2.31 does not time a send to self"},
    {untimed::kAfterSelfSend,
     "after a send to self, as in any all-to-all, NCCL before 2.31 gives other operations' stamps on some channels"},
    {untimed::kAfterGraphReplay,
     "after a graph replay that follows an eager call, NCCL before 2.31 gives stale stamps"},
    {untimed::kAfterBroadcast,
     "a Broadcast spoils later stamps on NCCL 2.31 and 2.32. Set NCCL_ALLGATHERV_ENABLE=0 on all ranks, as "
     "`nccl-profiler run` does"},
    {untimed::kLapped, "NCCL read their stamps after later ones had overwritten them"},
    {untimed::kBadStamps,
     "NCCL's stamps contradict the order of the calls. If the job uses Broadcast, set NCCL_ALLGATHERV_ENABLE=0 on all "
     "ranks"},
    {untimed::kMissingStamps, "a start or an end stamp never arrived"},
    {untimed::kUnfinished, "they had not finished when the trace ends. If the job hung, run `nccl-profiler doctor`"},
    {"aborted", "their communicator was aborted. Run `nccl-profiler doctor`"}};

template <typename Predicate>
std::vector<int> ranks_where(const Job& job, Predicate holds) {
  std::vector<int> ranks;
  for (const Rank& rank : job.ranks)
    if (holds(rank)) ranks.push_back(rank.rank);
  return ranks;
}

std::string ranks_text(const std::vector<int>& ranks) {
  return fmt::format("rank{} {}", ranks.size() == 1 ? "" : "s", rank_ranges(ranks, kMostRankRanges));
}

void note_losses(const Job& job, const Summary& summary, std::vector<std::string>& notes) {
  if (const std::vector<int> untraced = ranks_where(job, [](const Rank& rank) { return !rank.traced; });
      !untraced.empty())
    notes.push_back(fmt::format("There is no trace of {}.", ranks_text(untraced)));
  if (summary.lost_ops == 0) return;
  constexpr std::pair<std::string_view, std::string_view> kCauses[] = {
      {"ring_full", "the plugin could not keep up"},
      {"disk", "the disk was full or blocked"},
      {"rotated", "older parts made room under NCCL_PROFILER_MAX_BYTES"}};
  std::map<std::string_view, std::pair<int64_t, std::vector<int>>> by_cause;
  for (const Rank& rank : job.ranks) {
    for (const Gap& gap : rank.gaps) {
      if (gap.reason == "unwritten") continue;
      std::string_view cause = "lines or files are missing or damaged";
      for (const auto& [reason, words] : kCauses)
        if (gap.reason == reason) cause = words;
      auto& [ops, ranks] = by_cause[cause];
      ops += gap.last_order - gap.first_order + 1;
      if (ranks.empty() || ranks.back() != rank.rank) ranks.push_back(rank.rank);
    }
  }
  for (const auto& [cause, loss] : by_cause)
    notes.push_back(
        fmt::format("Lost: {} of {}, because {}.", counted(loss.first, "operation"), ranks_text(loss.second), cause));
}

void note_clocks(const Job& job, std::vector<std::string>& notes) {
  int64_t host_error_ns = kAbsent;
  int unaligned = 0;
  for (const HostClock& clock : job.clocks) {
    if (&clock != job.clocks.data()) host_error_ns = std::max(host_error_ns, clock.error_ns);
    unaligned += clock.error_ns < 0 ? 1 : 0;
  }
  int64_t gpu_error_ns = kAbsent;
  for (const Rank& rank : job.ranks) gpu_error_ns = std::max(gpu_error_ns, rank.gpu_clock_error_ns);
  std::string text = "Durations are by each GPU's own timer.";
  if (gpu_error_ns >= 0)
    text +=
        fmt::format(" Starts are on their host's clock within {}.", duration_text(static_cast<double>(gpu_error_ns)));
  if (host_error_ns >= 0)
    text += fmt::format(" Hosts are aligned within {}.", duration_text(static_cast<double>(host_error_ns)));
  if (unaligned > 0) text += fmt::format(" {} could not be aligned.", counted(unaligned, "host clock"));
  notes.push_back(text);
}

}  // namespace

std::string explain_untimed(std::string_view reason) {
  for (const auto& [known, explanation] : kExplanations)
    if (known == reason) return std::string(explanation);
  return fmt::format("the trace gives the reason '{}'", reason);
}

std::vector<std::string> summary_notes(const Job& job, const Summary& summary) {
  std::vector<std::string> notes;
  for (const UntimedOps& untimed : summary.untimed)
    notes.push_back(fmt::format("No time for {}: {}.", counted(untimed.ops, "operation"), untimed.explanation));
  if (summary.mismatched_calls > 0) {
    notes.push_back(fmt::format("The ranks disagree on the size of {}. Run `nccl-profiler doctor`.",
                                counted(summary.mismatched_calls, "call")));
  }
  note_losses(job, summary, notes);
  if (summary.partial_ops + summary.repaired_ops > 0) {
    notes.push_back(
        fmt::format("NCCL spoilt the stamps of some channels. Timed from the other channels: {}. Repaired: {}.",
                    counted(summary.partial_ops, "operation"), count_text(summary.repaired_ops)));
  }
  const auto any_rank = [&](auto holds) { return std::any_of(job.ranks.begin(), job.ranks.end(), holds); };
  if (any_rank([](const Rank& rank) { return rank.header.level == "calls"; })) {
    const bool captured = any_rank([](const Rank& rank) { return !rank.captures.empty(); });
    notes.push_back(
        fmt::format("{}At level `calls`, replays of CUDA graphs cannot be seen, unless they use the network.",
                    captured ? "The job captured CUDA graphs. " : ""));
  }
  const auto lost_kernel_events = [](const NoteLine& note) { return note.code == "broadcast_disables_kernel_events"; };
  if (any_rank([&](const Rank& rank) {
        return !rank.captures.empty() && std::any_of(rank.notes.begin(), rank.notes.end(), lost_kernel_events);
      })) {
    notes.emplace_back(
        "A Broadcast turned kernel events off, so replays of CUDA graphs captured after it cannot be seen.");
  }
  std::set<std::string> codes = {"graph_capture", "stall", "broadcast_disables_kernel_events"};  // said otherwise
  for (const Rank& rank : job.ranks)
    for (const NoteLine& note : rank.notes)
      if (codes.insert(note.code).second)
        notes.push_back(fmt::format("The plugin warned on rank {}: {}", rank.rank, note.message));
  if (std::any_of(job.comms.begin(), job.comms.end(), [](const Comm& comm) { return comm.size_inferred; }))
    notes.emplace_back("Communicator sizes are worked out from the traces, as NCCL gives them only from 2.27 on.");
  if (job.rank_source == RankSource::kCommunicator)
    notes.emplace_back(
        "Ranks are those of the first communicator that spans the job, as the launcher gave no consistent ones.");
  if (job.rank_source == RankSource::kHostAndGpu) notes.emplace_back("Ranks are numbered by host and GPU.");
  if (std::any_of(summary.rows.begin(), summary.rows.end(), [](const SummaryRow& row) { return row.timed_calls > 0; }))
    note_clocks(job, notes);
  return notes;
}

}  // namespace nccl_profiler
