#include "core/model/job.h"

#include <algorithm>

#include "core/trace/clocks.h"

namespace nccl_profiler {

int64_t unix_now_ns() { return clock_ns(CLOCK_REALTIME); }

HostClock::Line HostClock::line_at(int64_t host_ns) const {
  if (points.size() < 2) return {INT64_MIN, INT64_MAX, points.empty() ? Point() : points[0]};
  const auto after = std::partition_point(points.begin() + 1, points.end() - 1,
                                          [&](const Point& point) { return point.host_ns < host_ns; });
  const Point& before = after[-1];
  constexpr double kSteepestDrift = 1e-3;  // no clock drifts faster; a steeper line comes from a wrong point
  const double drift = static_cast<double>(after->offset_ns - before.offset_ns) /
                       static_cast<double>(std::max<int64_t>(after->host_ns - before.host_ns, 1));
  return {after == points.begin() + 1 ? INT64_MIN : before.host_ns + 1,
          after == points.end() - 1 ? INT64_MAX : after->host_ns, before,
          std::clamp(drift, -kSteepestDrift, kSteepestDrift)};
}

int64_t HostClock::error_at(int64_t common_ns) const {
  constexpr int64_t kNsPerNsOfDrift = 10'000;  // two quartz clocks differ by up to 100 parts in a million
  if (error_ns < 0 || measured.start_ns < 0) return error_ns;
  return error_ns +
         std::max({measured.start_ns - common_ns, common_ns - measured.end_ns, int64_t{0}}) / kNsPerNsOfDrift;
}

bool Rank::was_blind_between(int64_t order, int64_t later_order) const {
  return std::any_of(blind_spells.begin(), blind_spells.end(), [&](const BlindSpell& spell) {
    return order < spell.next_order && spell.next_order <= later_order;
  });
}

bool Job::ended_normally(const Rank& rank) const {
  if (rank.ended) return !rank.exited_with_error();
  const auto is_closed = [&](int comm) { return member(comm, rank.rank)->closed_ns >= 0; };
  return rank.traced && !rank.running && !rank.comms.empty() && std::ranges::all_of(rank.comms, is_closed);
}

const Member* Job::member(int comm, int rank) const {
  const std::vector<Member>& members = comms[comm].members;
  // In the largest communicators, a member's place is nearly always its rank.
  if (rank >= 0 && rank < std::ssize(members) && members[rank].rank == rank) return &members[rank];
  const auto found = std::ranges::find(members, rank, &Member::rank);
  return found == members.end() ? nullptr : &*found;
}

int64_t Job::read_from_ns() const {
  int64_t from_ns = kAbsent;
  for (const Rank& rank : ranks) from_ns = std::max(from_ns, rank.unread.until_ns);
  return from_ns;
}

int64_t Job::attempt() const {
  int64_t attempt = kAbsent;
  for (const Rank& rank : ranks) attempt = std::max(attempt, rank.header.attempt);
  return attempt;
}

int Job::src_rank(const Op& op) const {
  return op.op == kSend ? op.rank : op.op == kRecv ? comms[op.comm].global_rank(op.peer) : kNoRank;
}

int Job::dst_rank(const Op& op) const {
  return op.op == kRecv ? op.rank : op.op == kSend ? comms[op.comm].global_rank(op.peer) : kNoRank;
}

}  // namespace nccl_profiler
