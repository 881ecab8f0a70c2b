#include "core/analysis/delays.h"

#include <algorithm>

namespace nccl_profiler {
namespace {

constexpr size_t kMostEdges = 16;
constexpr size_t kSendsRemembered = 32;
constexpr size_t kRecordsOfFilling = 5;
constexpr float kSmallestPairShare = 1.0F / 8;  // below it, the pair is a piece of an all-to-all

// The wait of the whole kernel, where the operation has only its share.
int64_t whole_wait(const Op& op) {
  if (op.wait_ns <= 0) return 0;
  return op.share > 0 && op.share < 1 ? static_cast<int64_t>(static_cast<double>(op.wait_ns) / op.share) : op.wait_ns;
}

// A replay's "call" is a node of the graph itself.
bool call_time_tells(const Op& op) { return op.call_ns != kAbsent && op.graph == kAbsent; }

uint64_t role_bit(const Job& job, const Op& op) {
  const int size = op.comm < 0 ? 0 : job.comms[op.comm].size();
  const int stage = size < static_cast<int>(job.ranks.size()) ? op.comm_rank + 1 : 0;
  const uint64_t place = is_p2p(op.op) ? 2 * stage + (op.peer > op.comm_rank ? 1 : 0) : 0;
  const uint64_t kind = (place << 40) ^ (static_cast<uint64_t>(size) << 16) ^ op.op.id();
  return uint64_t{1} << (kind * 0x9e3779b97f4a7c15 >> 58);
}

}  // namespace

DelayTracker::DelayTracker(const Job& job, std::function<void(const Delay&)> on_delay)
    : job_(job), on_delay_(std::move(on_delay)), ranks_(job.ranks.size()), comms_(job.comms.size()) {}

DelayTracker::Reading DelayTracker::reading_at(const Op& op, int64_t start_ns, int64_t call_ns) const {
  const RankState& state = ranks_[op.rank];
  Reading reading = state.reading;
  if (state.busy_until_ns == kAbsent || start_ns <= state.busy_until_ns) return reading;
  const int64_t gap_ns = start_ns - state.busy_until_ns;
  const std::vector<Gap>& lost = job_.ranks[op.rank].gaps;
  if (state.connecting || op.seq == 0) {
    reading.setup_ns += gap_ns;
  } else if (state.after_untimed || (state.next_gap < lost.size() && lost[state.next_gap].first_order < op.order)) {
    reading.unseen_ns += gap_ns;
  } else {
    reading.own_ns += gap_ns;
    reading.host_ns += std::clamp<int64_t>(call_ns - state.busy_until_ns, 0, gap_ns);
  }
  return reading;
}

void DelayTracker::on_launch(const Launch& launch) {
  RankState& state = ranks_[launch.rank];
  bool sends = false;
  for (const Op& op : launch.ops) {
    state.role |= role_bit(job_, op);
    state.connecting |= op.seq == 0;
    sends |= op.op == kSend;
  }
  // An untimed kernel cannot start before its call, so the time until then is still the rank's own.
  const bool timed = launch.start_ns != kAbsent;
  const Op& last = launch.ops.back();
  state.reading = reading_at(last, timed ? launch.start_ns : launch.call_ns, launch.call_ns);
  state.busy_until_ns = std::max(state.busy_until_ns, timed ? launch.end_ns : launch.call_ns);
  state.after_untimed = !timed;
  state.connecting = false;

  const std::vector<Gap>& lost = job_.ranks[launch.rank].gaps;
  while (state.next_gap < lost.size() && lost[state.next_gap].last_order < last.order) ++state.next_gap;
  if (sends && timed) {
    state.sent.resize(kSendsRemembered);
    state.sent[state.sends++ % kSendsRemembered] = {launch.start_ns, state.reading};
  }
}

void DelayTracker::on_match(const Match& match) {
  if (match.comm < 0 || match.ops.size() < 2) return;
  if (is_p2p(match.op)) {
    on_pair(*match.ops[0], *match.ops[1]);
  } else {
    on_collective(match);
  }
}

void DelayTracker::on_collective(const Match& match) {
  CommState& comm = comms_[match.comm];
  const uint32_t use = static_cast<uint32_t>(match.op.id()) << 16 | match.ops[0]->algo.id();
  const bool first_use = std::find(comm.used.begin(), comm.used.end(), use) == comm.used.end();
  if (first_use) comm.used.push_back(use);
  comm.marks.resize(job_.comms[match.comm].members.size());

  // After a Broadcast or Reduce the ranks need not be level, so the comparison goes on from the earlier mark.
  const bool levels = ends_together(match.op) || comm.last_match == kAbsent;
  const auto usable = [&](const Op* op) {
    return op->timed() && static_cast<size_t>(op->comm_rank) < comm.marks.size();
  };
  arrivals_.clear();
  bool any_usable = false;
  for (const Op* op : match.ops) {
    RankState& state = ranks_[op->rank];
    state.connecting |= first_use;
    if (!usable(op)) continue;
    any_usable = true;
    Mark& mark = comm.marks[op->comm_rank];
    const Reading now = reading_at(*op, op->start_ns, op->call_ns);
    const Reading& then = mark.reading;
    if (!first_use && mark.match != kAbsent && mark.match == comm.last_match && op->wait_ns != kAbsent) {
      const int64_t own_ns = now.own_ns - then.own_ns;
      arrivals_.push_back({op, own_ns, own_ns + now.unseen_ns - then.unseen_ns + now.setup_ns - then.setup_ns,
                           now.host_ns - then.host_ns, whole_wait(*op), state.blamed_ns[0] - mark.blamed_ns});
    }
    if (levels || mark.match == kAbsent) {
      mark.match = levels ? match.id : kAbsent;
      mark.reading = now;
    }
  }
  if (arrivals_.size() >= 2) compare_arrivals(match.comm);
  if (!levels || !any_usable) return;
  comm.last_match = match.id;
  for (const Op* op : match.ops)
    if (usable(op)) comm.marks[op->comm_rank].blamed_ns = ranks_[op->rank].blamed_ns[0];
}

// The lower and the upper one.
std::pair<int64_t, int64_t> DelayTracker::medians(int64_t Arrival::*member) {
  scratch_.clear();
  for (const Arrival& arrival : arrivals_) scratch_.push_back(arrival.*member);
  const auto upper = scratch_.begin() + static_cast<ptrdiff_t>(scratch_.size() / 2);
  std::nth_element(scratch_.begin(), upper, scratch_.end());
  return {scratch_.size() % 2 == 1 ? *upper : *std::max_element(scratch_.begin(), upper), *upper};
}

void DelayTracker::compare_arrivals(int comm) {
  int64_t least_wait_ns = INT64_MAX, most_wait_ns = 0;
  for (const Arrival& arrival : arrivals_) {
    ranks_[arrival.op->rank].compared[0] = true;
    least_wait_ns = std::min(least_wait_ns, arrival.wait_ns);
    most_wait_ns = std::max(most_wait_ns, arrival.wait_ns);
  }
  if (most_wait_ns - least_wait_ns < kSmallestNs) return;

  const auto [low_own_ns, high_own_ns] = medians(&Arrival::most_own_ns);
  const auto [low_wait_ns, high_wait_ns] = medians(&Arrival::wait_ns);
  int64_t usual_host_ns = kAbsent;
  for (const Arrival& arrival : arrivals_) {
    const Op& op = *arrival.op;
    Delay delay{.rank = op.rank, .comm = comm, .time_ns = op.start_ns};
    const int64_t late_ns = high_wait_ns - arrival.wait_ns;
    const int64_t excess_ns = arrival.own_ns - low_own_ns;
    const int64_t early_ns = std::min(arrival.wait_ns - low_wait_ns, high_own_ns - arrival.most_own_ns);
    if (early_ns >= kSmallestNs) {
      delay.ns = -early_ns;
      on_delay_(delay);
    }
    // Where most of its lateness is not its own, it waited elsewhere, and being quicker would have gained nothing.
    if (std::min(late_ns, excess_ns) < kSmallestNs || 2 * excess_ns < late_ns) continue;
    delay.ns = std::min(late_ns, excess_ns);
    delay.new_ns = std::clamp<int64_t>(excess_ns - arrival.blamed_ns, 0, late_ns);
    if (call_time_tells(op)) {
      if (usual_host_ns == kAbsent) usual_host_ns = medians(&Arrival::host_ns).first;
      delay.host_ns = std::clamp<int64_t>(arrival.host_ns - usual_host_ns, 0, delay.new_ns);
    }
    ranks_[op.rank].blamed_ns[0] += delay.new_ns;
    on_delay_(delay);
  }
}

void DelayTracker::on_pair(const Op& send, const Op& recv) {
  if (send.rank == recv.rank || !send.timed() || !recv.timed() || recv.share < kSmallestPairShare) return;
  RankState& sender = ranks_[send.rank];
  RankState& receiver = ranks_[recv.rank];

  std::array<Reading, 2> now = {reading_at(send, send.start_ns, send.call_ns),
                                reading_at(recv, recv.start_ns, recv.call_ns)};
  if (send.start_ns < sender.busy_until_ns && sender.sends > 0) {
    size_t age = 1;
    const size_t known = std::min(sender.sends, kSendsRemembered);
    while (age <= known && sender.sent[(sender.sends - age) % kSendsRemembered].start_ns > send.start_ns) ++age;
    if (age > known) return;  // own time adds up, so a later message makes up for this one
    now[0] = sender.sent[(sender.sends - age) % kSendsRemembered].reading;
  }

  auto edge = std::find_if(receiver.incoming.begin(), receiver.incoming.end(),
                           [&](const Edge& known) { return known.sender == send.rank && known.comm == recv.comm; });
  const bool is_new = edge == receiver.incoming.end();
  if (is_new) {
    if (receiver.incoming.size() == kMostEdges) return;
    edge = receiver.incoming.insert(edge, {.comm = recv.comm, .sender = send.rank});
  }
  std::array<Edge::End, 2>& ends = edge->ends;
  if (is_new || now[0].setup_ns != ends[0].last.setup_ns || now[1].setup_ns != ends[1].last.setup_ns) {
    ends[0] = {.last = now[0], .blamed_ns = sender.blamed_ns[1]};
    ends[1] = {.last = now[1], .blamed_ns = receiver.blamed_ns[1]};
    return;
  }

  sender.compared[1] = receiver.compared[1] = true;
  ends[0].waited_for_ns += whole_wait(recv);
  ends[1].waited_for_ns += whole_wait(send);
  const std::array<Reading, 2> then = {ends[0].last, ends[1].last};
  for (int end = 0; end < 2; ++end) {
    const Reading &peer_now = now[1 - end], &peer_then = then[1 - end];
    advance_end(ends[end], end == 0 ? send : recv, now[end],
                peer_now.own_ns + peer_now.unseen_ns - peer_then.own_ns - peer_then.unseen_ns,
                peer_now.host_ns - peer_then.host_ns);
  }
}

void DelayTracker::advance_end(Edge::End& end, const Op& op, const Reading& now, int64_t peer_own_ns,
                               int64_t peer_host_ns) {
  end.behind_ns += now.own_ns - end.last.own_ns - peer_own_ns;
  const int64_t host_ns = now.host_ns - end.last.host_ns - peer_host_ns;
  end.last = now;
  if (end.behind_ns < kSmallestNs || end.waited_for_ns < kSmallestNs) return;

  int64_t& blamed_ns = ranks_[op.rank].blamed_ns[1];
  Delay delay{.rank = op.rank, .comm = op.comm, .evidence = Evidence::kPairs, .time_ns = op.start_ns};
  delay.ns = std::min(end.behind_ns, end.waited_for_ns);
  delay.new_ns = std::clamp<int64_t>(end.behind_ns - (blamed_ns - end.blamed_ns), 0, delay.ns);
  if (call_time_tells(op)) delay.host_ns = std::clamp<int64_t>(host_ns, 0, delay.new_ns);
  blamed_ns += delay.new_ns;
  end.blamed_ns = blamed_ns;
  end.behind_ns = end.waited_for_ns = 0;

  end.held.push_back(delay);
  end.drifting |= end.held.size() == kRecordsOfFilling;
  if (!end.drifting) return;
  for (const Delay& held : end.held) on_delay_(held);
  end.held.clear();
}

}  // namespace nccl_profiler
