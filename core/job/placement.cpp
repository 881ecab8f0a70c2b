#include "core/job/placement.h"

#include "core/trace/operations.h"

namespace nccl_profiler {

const Placement::Membership* Placement::find(const CommKey& key) const {
  for (const Membership& membership : comms)
    if (membership.key == key) return &membership;
  return nullptr;
}

bool Placement::place(const CommKey& key, Op& op) const {
  const Membership* membership = find(key);
  if (membership == nullptr || membership->comm_rank != op.comm_rank) return false;
  op.rank = rank;
  op.comm = membership->comm;
  if (op.bytes < 0) op.bytes = operation_bytes(op.op.text(), op.count, op.dtype.text(), membership->size);
  // An abort ends the stuck kernel and lets those behind it run out, all with ordinary stamps.
  if (membership->aborted_ns >= 0 && op.state == State::kDone && op.end_ns() >= membership->aborted_ns)
    op.state = State::kAborted;
  if (!clock.points.empty()) {
    op.clock_offset_ns = clock.offset_at(std::max(op.call_ns, op.start_ns));
    op.call_ns = on_common_clock(op.call_ns, op.clock_offset_ns);
    op.start_ns = on_common_clock(op.start_ns, op.clock_offset_ns);
  }
  return true;
}

}  // namespace nccl_profiler
