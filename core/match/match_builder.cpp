#include "core/match/match_builder.h"

#include <algorithm>

namespace nccl_profiler {

void MatchBuilder::tell(Match& match) {
  match.ops = ops_;
  for (MatchSink* sink : sinks_) sink->on_match(match);
}

void MatchBuilder::tell(const Launch& launch) {
  for (MatchSink* sink : sinks_) sink->on_launch(launch);
}

int64_t MatchBuilder::mean_wait_ns() const {
  double sum = 0;
  for (const GpuInterval& interval : intervals_) sum += static_cast<double>(std::max<int64_t>(interval.wait_ns, 0));
  return intervals_.size() < 2 ? kAbsent : static_cast<int64_t>(sum / static_cast<double>(intervals_.size()));
}

// For a call in which some end is not known. Returns the last rank to start, if one can be told.
int MatchBuilder::match_by_starts(std::span<const LaunchOp> participants, size_t traced) {
  intervals_.clear();
  for (const LaunchOp& participant : participants)
    if (participant.launch != nullptr && participant.op().has_true_start())
      intervals_.push_back(participant.launch->seen);
  if (intervals_.size() != traced || traced < 2) return kNoRank;
  const std::optional<StartOrder> order = compare_starts(job_, intervals_);
  if (!order) return kNoRank;
  const GpuInterval* interval = intervals_.data();
  for (const LaunchOp& participant : participants) {
    if (participant.launch == nullptr) continue;
    participant.detail().lead_ns = interval++->wait_ns;
    participant.detail().start_order = *order;
  }
  return order->last_rank;
}

// For a call in which every traced participant has a true start and end, and so an entry in `intervals_`.
void MatchBuilder::split_times(std::span<const LaunchOp> participants, Match& match) {
  const bool alone = intervals_.size() == 1;
  const bool sizes_agree =
      std::all_of(ops_.begin(), ops_.end(), [&](const Op* op) { return op->bytes == ops_[0]->bytes; });
  const WaitSplit split = split_waiting(job_, intervals_, ends_together(ops_[0]->op));
  const GpuInterval* interval = intervals_.data();
  for (const LaunchOp& participant : participants) {
    if (participant.launch == nullptr) continue;
    Op& op = participant.op();
    // A rank that left before the last one started did not wait. But a Recv cannot end before its Send starts, so
    // there a clock is wrong, and the wait stays unknown.
    const int64_t wait_ns = interval->wait_ns < 0 && op.op != kRecv ? 0 : interval->wait_ns;
    participant.detail().own_wait_ns = alone ? OpenLaunch::kPeersUntraced : wait_ns;
    if (!alone && wait_ns >= 0) {
      op.wait_ns = share_of(wait_ns, op);
      op.transfer_ns = share_of(interval->dur_ns - wait_ns, op);
      if (wait_ns > 0 && split.last_rank != op.rank) op.waited_for = split.last_rank;
    }
    if (op.rank == split.last_rank && sizes_agree) {
      match.transfer_ns = match.counted_ns = share_of(split.transfer_ns, op);
      match.launch_ns = share_of(op.launch_ns, op);
      match.wait_ns = alone ? kAbsent : share_of(mean_wait_ns(), op);
    }
    ++interval;
  }
  match.end_ns = split.end_ns;
  match.last_rank = alone ? kNoRank : split.last_rank;
}

void MatchBuilder::match(std::span<const LaunchOp> participants, size_t traced) {
  Match match{.id = next_id_++};
  ops_.clear();
  intervals_.clear();

  for (const LaunchOp& participant : participants) {
    if (participant.launch == nullptr) continue;
    Op& op = participant.op();
    op.match = match.id;
    ops_.push_back(&op);
    if (op.timed()) intervals_.push_back(participant.detail().interval);

    match.shared |= participant.detail().shared;
  }
  const Op& first = *ops_[0];
  const bool pair = is_p2p(first.op);

  if (intervals_.size() == traced) {
    split_times(participants, match);
  } else if (pair || ends_together(first.op)) {
    match.last_rank = match_by_starts(participants, traced);
  }

  if (!pair) {
    match.comm = first.comm;
    match.op = first.op;
    match.complete = ops_.size() == participants.size();
    match.bytes = first.bytes;
    tell(match);
  } else if (ops_.size() == 2) {
    for (size_t side = 0; side < 2; ++side) {
      const LaunchOp &own = participants[side], &other = participants[1 - side];
      Partner& partner = own.launch->partners[own.index];
      partner.found = true;
      partner.op = other.op();
      partner.own_wait_ns = other.detail().own_wait_ns;
      partner.group = other.launch->group;
    }
  }
}

// A pair is told with its Recv's launch, and a Send that has no Recv with its own.
void MatchBuilder::deliver_pair(const OpenLaunch& launch, size_t index) {
  const Op& op = launch.ops[index];
  const Partner& partner = launch.partners[index];
  if (op.op == kSend && partner.found) return;
  Match match{.id = op.match,
              .comm = op.comm,
              .op = partner.found ? kSend : op.op,
              .complete = partner.found,
              .shared = launch.details[index].shared || (partner.found && partner.op.share < 1),
              .bytes = op.bytes};
  match.in_all_to_all = launch.group.shape == kAlltoAll && (!partner.found || partner.group.shape == kAlltoAll);
  ops_.clear();
  if (partner.found) ops_.push_back(&partner.op);
  ops_.push_back(&op);
  if (op.timed() && (!partner.found || partner.op.bytes == op.bytes)) match.transfer_ns = launch.transfer_ns(index);
  if (match.transfer_ns >= 0) {
    match.end_ns = op.end_ns();
    match.counted_ns = share_of(match.transfer_ns, op);
    match.launch_ns = op.launch_ns;
  }
  if (match.transfer_ns >= 0 && partner.found) {
    match.wait_ns = (op.wait_ns + std::max<int64_t>(partner.op.wait_ns, 0)) / 2;
    match.last_rank = launch.details[index].own_wait_ns > partner.own_wait_ns ? partner.op.rank : op.rank;
    if (match.last_rank != op.rank) match.launch_ns = partner.op.launch_ns;
  }
  tell(match);
}

// Tells the all-to-all, gather or scatter that the launch's sends and receives amount to. One launch has a partner on
// every other rank, so it knows the whole: the root's, or in an all-to-all that of the first traced member.
[[gnu::noinline]] void MatchBuilder::deliver_composite(const OpenLaunch& launch) {
  const Name shape = launch.group.shape;
  const Op& own = launch.ops[0];
  const Comm& comm = job_.comms[own.comm];
  const auto first_traced =
      std::find_if(comm.members.begin(), comm.members.end(), [](const Member& m) { return m.traced; });
  if (shape == kAlltoAll && own.comm_rank != first_traced - comm.members.begin()) return;

  Match match{.comm = own.comm, .op = shape, .composite = true};
  ops_.assign({&own});
  intervals_.assign({launch.group.interval});
  bool timed = launch.group.timed;
  auto sent_bytes = static_cast<double>(launch.group.sent_bytes);
  auto linked_bytes = static_cast<double>(launch.group.linked_bytes);
  bool uneven = launch.group.uneven;
  int64_t busiest_bytes = std::max(launch.group.sent_bytes, launch.group.received_bytes);
  for (size_t i = 0; i < launch.ops.size(); ++i) {
    const Op& op = launch.ops[i];
    const Partner& partner = launch.partners[i];
    if (op.op != (shape == kScatter ? kSend : kRecv) || op.peer == op.comm_rank) continue;
    if (shape != kAlltoAll && op.bytes >= 0) match.bytes = std::min(op.bytes, kLargestMessage) * comm.size();
    timed &= partner.found ? partner.group.timed : !comm.members[op.peer].traced;
    if (!partner.found) continue;
    if (shape == kAlltoAll ? partner.group.shape != kAlltoAll : partner.group.ops != 1) return;
    ops_.push_back(&partner.op);
    intervals_.push_back(partner.group.interval);
    sent_bytes += static_cast<double>(partner.group.sent_bytes);
    linked_bytes += static_cast<double>(partner.group.linked_bytes);
    uneven |= partner.group.uneven;
    busiest_bytes = std::max({busiest_bytes, partner.group.sent_bytes, partner.group.received_bytes});
  }
  match.id = next_id_++;
  match.complete = ops_.size() == comm.members.size();
  if (shape == kAlltoAll) match.bytes = static_cast<int64_t>(sent_bytes / static_cast<double>(ops_.size()));
  if (shape == kAlltoAll && uneven) {
    match.busiest_bytes = busiest_bytes;
    match.linked_bytes = static_cast<int64_t>(linked_bytes / static_cast<double>(ops_.size()));
    // A rank with small shares ends early, so only the clocks can tell how long the whole call took.
    timed = timed && can_compare_clocks(job_, intervals_);
  }
  if (timed) {
    for (GpuInterval& interval : intervals_) interval.only_sends = only_sends(shape, interval.rank == own.rank);
    const WaitSplit split = split_waiting(job_, intervals_, ends_together(shape) && !uneven);
    match.transfer_ns = match.counted_ns = split.transfer_ns;
    match.wait_ns = mean_wait_ns();
    match.end_ns = split.end_ns;
    match.last_rank = split.last_rank;
    for (const Op* op : ops_)
      if (op->rank == split.last_rank) match.launch_ns = op->launch_ns;
  }
  tell(match);
}

// All that it calls is inlined, but for the rare work, which is marked `noinline`.
[[gnu::flatten]] void MatchBuilder::deliver(OpenLaunch& launch) {
  const Launch closed = launch.close();
  if (launch.has_p2p) {
    for (size_t i = 0; i < launch.ops.size(); ++i)
      if (is_p2p(launch.ops[i].op) && launch.ops[i].match >= 0) deliver_pair(launch, i);
    if (!launch.group.shape.empty()) deliver_composite(launch);
  }
  tell(closed);
}

}  // namespace nccl_profiler
