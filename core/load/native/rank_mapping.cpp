#include "core/load/native/rank_mapping.h"

#include "core/trace/operations.h"

namespace nccl_profiler {
namespace {

// An abort ends the stuck kernel and lets those behind it run out, all with ordinary stamps.
void mark_if_aborted(const RankMapping::Membership& membership, Op& op) {
  if (op.state != State::kDone && !op.has_true_start()) return;
  if (op.kernel >= 0 && op.kernel == membership.stuck_kernel && op.start_ns >= 0)
    op.dur_ns = std::max(op.dur_ns, membership.aborted_ns - op.start_ns);
  if (op.end_ns() >= membership.aborted_ns) op.state = State::kAborted;
}

void prove_end_by(const RankMapping::Membership& membership, Op& op) {
  if (op.state == State::kUnknown && op.start_ns >= 0 && op.kernel >= 0 && op.kernel < membership.last_started_kernel)
    op.state = State::kDone;
}

}  // namespace

void RankMapping::prove_end(Op& op) const { prove_end_by(in_comm(op.comm), op); }

bool RankMapping::map(const CommKey& key, Op& op) const {
  const Membership* membership = membership_of(key, op);
  if (membership == nullptr) return false;
  HostClock::Line line;
  map(*membership, op, line);
  return true;
}

void RankMapping::map(const Membership& membership, Op& op, HostClock::Line& line) const {
  op.rank = rank;
  op.comm = membership.comm;
  if (op.bytes < 0) op.bytes = operation_bytes(op.op.text(), op.count, op.dtype.text(), membership.size);
  if (op.call_ns >= membership.unnumbered_from_ns) op.seq = kAbsent;
  if (membership.aborted_ns >= 0) mark_if_aborted(membership, op);
  prove_end_by(membership, op);
  if (!clock.points.empty()) {
    const int64_t host_ns = std::max(op.call_ns, op.start_ns);
    if (!line.holds(host_ns)) line = clock.line_at(host_ns);
    op.clock_offset_ns = line.offset_at(host_ns);
    op.call_ns = on_common_clock(op.call_ns, op.clock_offset_ns);
    op.start_ns = on_common_clock(op.start_ns, op.clock_offset_ns);
  }
}

}  // namespace nccl_profiler
