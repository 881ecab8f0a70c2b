#include "core/load/native/host_clocks.h"

#include <algorithm>

#include "core/base/parallel.h"
#include "core/load/clock_alignment.h"
#include "core/load/native/coverage.h"
#include "core/model/call_key.h"

namespace nccl_profiler {
namespace {

// Processes share a clock if they ran on one node and its wall clock was not stepped between their starts.
WriterClocks assign_clocks(Job& job, std::vector<const WriterIndex*> writers, const GlobalRanks& ranks) {
  // The header's two clocks are read one after the other, so their difference varies a little on one host too.
  constexpr int64_t kSameBootNs = 200'000;
  std::multimap<std::pair<std::string, std::string>, std::pair<int64_t, int>> known;
  WriterClocks clocks;
  std::ranges::stable_sort(writers, {}, [&](const WriterIndex* writer) { return ranks.of.at(writer); });
  for (const WriterIndex* writer : writers) {
    const HeaderLine& header = writer->header;
    const int64_t boot_ns = header.mono_ns >= 0 ? header.time_ns - header.mono_ns : 0;
    const std::pair machine(node_of(header), header.host);
    const auto [first, last] = known.equal_range(machine);
    const auto same = std::find_if(
        first, last, [&](const auto& entry) { return std::abs(entry.second.first - boot_ns) < kSameBootNs; });
    const int clock = clocks[writer] = same != last ? same->second.second : static_cast<int>(job.clocks.size());
    if (same != last) continue;
    known.emplace(machine, std::pair(boot_ns, clock));
    job.clocks.push_back({machine.first});
  }
  return clocks;
}

std::vector<SharedEnd> shared_ends(const TracedComm& comm, const WriterClocks& clocks) {
  std::vector<SharedEnd> ends;
  if (counts_replays_unevenly(comm)) return ends;
  std::map<CallKey, SharedEnd> matched;
  // Members mostly sample the same calls in the same order, so the previous one's entries spare the search.
  std::vector<decltype(matched)::iterator> previous;
  for (const TracedMember& member : comm) {
    const int clock = clocks.at(member.writer);
    previous.resize(member.comm->samples.size(), matched.end());
    for (auto entry = previous.begin(); const SampledOp& op : member.comm->samples) {
      if (op.dur_ns < 0 || (is_p2p(op.op) && member.comm->p2p_ends_early)) continue;
      const CallKey key{CallSeries::of(0, op.op, member.comm_rank(), op.peer), op.seq};
      if (*entry == matched.end() || (*entry)->first != key)
        *entry = matched.try_emplace(key, SharedEnd{{}, op.dur_ns, is_p2p(op.op)}).first;
      SharedEnd& end = (*entry++)->second;
      end.transfer_ns = std::min(end.transfer_ns, op.dur_ns);
      end.hosts.push_back({clock, op.end_ns, op.clock_error_ns});
    }
  }
  for (auto& [key, end] : matched)
    if (end.hosts.size() > 1) ends.push_back(std::move(end));
  return ends;
}

std::vector<SharedEnd> shared_ends(const Job& job, const WriterGroup& group, const WriterClocks& clocks) {
  std::vector<SharedEnd> ends;
  if (job.clocks.size() < 2) return ends;
  std::vector<std::vector<SharedEnd>> by_comm(group.comms.size());
  parallel_for(by_comm.size(), [&](size_t comm) {
    // A communicator within one host ties no clocks together.
    const TracedComm& members = group.comms[comm];
    const auto is_elsewhere = [&](const TracedMember& member) {
      return clocks.at(member.writer) != clocks.at(members[0].writer);
    };
    if (std::ranges::any_of(members, is_elsewhere)) by_comm[comm] = shared_ends(members, clocks);
  });
  for (std::vector<SharedEnd>& some : by_comm) std::ranges::move(some, std::back_inserter(ends));
  return ends;
}

// Each other host of a communicator against that of its first member, and the reverse.
std::vector<StartSeries> start_series(const WriterGroup& group, const WriterClocks& clocks) {
  std::vector<StartSeries> all;
  const auto clock_of = [&](const TracedMember& member) { return clocks.at(member.writer); };
  for (const TracedComm& comm : group.comms) {
    if (counts_replays_unevenly(comm)) continue;
    Name kind;
    std::map<int64_t, int64_t> first_starts;
    for (const SampledOp& op : comm[0].comm->samples) {
      if (op.dur_ns < 0 && kind.empty()) kind = op.op;
      if (op.dur_ns < 0 && op.op == kind) first_starts[op.seq] = op.end_ns;
    }
    for (const TracedMember& member : comm) {
      if (kind.empty() || clock_of(member) == clock_of(comm[0])) continue;
      std::map<int64_t, int64_t> own_starts;
      for (const SampledOp& op : member.comm->samples)
        if (op.dur_ns < 0 && op.op == kind && first_starts.contains(op.seq)) own_starts[op.seq] = op.end_ns;
      StartSeries series{clock_of(member), clock_of(comm[0])}, reverse{series.other_clock, series.clock};
      for (const auto& [seq, start_ns] : own_starts) {
        series.starts.push_back({seq, start_ns, first_starts[seq]});
        reverse.starts.push_back({seq, first_starts[seq], start_ns});
      }
      all.push_back(std::move(series));
      all.push_back(std::move(reverse));
    }
  }
  return all;
}

}  // namespace

WriterClocks set_host_clocks(Job& job, const WriterGroup& group, const GlobalRanks& ranks) {
  WriterClocks clocks = assign_clocks(job, group.writers, ranks);
  align_clocks(job.clocks, shared_ends(job, group, clocks));
  if (std::any_of(job.clocks.begin(), job.clocks.end(), [](const HostClock& clock) { return clock.error_ns < 0; }))
    correct_wrong_clocks(job.clocks, start_series(group, clocks));
  return clocks;
}

}  // namespace nccl_profiler
