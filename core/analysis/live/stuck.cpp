#include "core/analysis/live/stuck.h"

#include <algorithm>
#include <map>
#include <tuple>

namespace nccl_profiler {
namespace {

// Equal for the operations of one call on all its ranks.
using CallKey = std::tuple<int, uint16_t, int64_t, int, int>;

CallKey key_of(const Job& job, const Op& op) {
  if (op.connecting || !is_p2p(op.op)) return {op.comm, op.op.id(), op.seq, kNoRank, kNoRank};
  return {op.comm, kSend.id(), op.seq, job.src_rank(op), job.dst_rank(op)};
}

std::vector<int> participants(const Job& job, const StuckCall& call, const CallKey& key) {
  if (is_p2p(call.op)) return {std::get<3>(key), std::get<4>(key)};
  std::vector<int> ranks;
  for (const Member& member : job.comms[call.comm].members) ranks.push_back(member.rank);
  std::sort(ranks.begin(), ranks.end());
  return ranks;
}

}  // namespace

std::vector<StuckCall> find_stuck_calls(const Job& job, int64_t stall_ns) {
  std::map<CallKey, StuckCall> calls;
  for (const Rank& rank : job.ranks) {
    for (const Op& op : rank.unfinished) {
      if (!op.connecting && op.state != State::kStarted) continue;
      const StuckCall first{op.comm, op.op, op.seq, op.bytes, op.connecting};
      StuckCall& call = calls.try_emplace(key_of(job, op), first).first->second;
      if (call.ranks.empty() || call.ranks.back() != rank.rank) call.ranks.push_back(rank.rank);
      const int64_t since_ns = op.start_ns >= 0 ? op.start_ns : op.call_ns;
      if (since_ns >= 0) call.age_ns = std::max(call.age_ns, rank.last_ns - since_ns);
    }
  }
  std::vector<StuckCall> stuck;
  for (auto& [key, call] : calls) {
    if (call.age_ns < stall_ns) continue;
    for (const int rank : participants(job, call, key))
      if (rank != kNoRank && !std::binary_search(call.ranks.begin(), call.ranks.end(), rank))
        call.other_ranks.push_back(rank);
    stuck.push_back(std::move(call));
  }
  std::stable_sort(stuck.begin(), stuck.end(), [](const auto& a, const auto& b) { return a.age_ns > b.age_ns; });
  return stuck;
}

}  // namespace nccl_profiler
