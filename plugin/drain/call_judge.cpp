#include "plugin/drain/call_judge.h"

#include "plugin/record/records.h"
#include "plugin/record/ticks.h"

namespace nccl_profiler {
namespace {

constexpr int64_t kGrace = kSecond;  // for the other launches of a group
constexpr int64_t kLongestSilence = 30 * kSecond;

}  // namespace

void CallJudge::group_returned(Comm& comm, uint16_t thread, int64_t first_ns, uint8_t flags, int64_t now) {
  const auto in_group = [&](const Operation& op) { return op.thread == thread && !op.returned; };
  // Ticks are converted anew in each pass of the drain, so one reading may give slightly different times.
  Operation* first = nullptr;
  int sends = 0, receives = 0;
  for (Operation* op = comm.called.back(); op != nullptr && op->call_ns >= first_ns - kMillisecond; op = op->previous) {
    if (op->thread == thread && op->returned) break;
    if (!in_group(*op)) continue;
    first = op;
    sends += op->arguments.op == Names::kSend;
    receives += op->arguments.op == Names::kRecv;
    comm.may_miscount |= op->never_launched;
  }

  const bool deferred = (flags & ReturnRecord::kHandOverDeferred) != 0;
  const bool lone = (flags & ReturnRecord::kLoneCall) != 0;
  if (first != nullptr && (deferred || (flags & ReturnRecord::kAllHandedOver) != 0)) comm.launches_in_place = true;
  const bool over = (flags & ReturnRecord::kAllHandedOver) != 0 || (lone && comm.launches_in_place && !deferred);
  for (Operation *op = first, *next = nullptr; op != nullptr; op = next) {
    next = op->next;
    if (!in_group(*op)) continue;
    op->returned = true;
    op->active_ns = now;
    if (op->never_launched || over) {
      finish_unlaunched(*op);
      continue;
    }
    // Only a send and a receive together can be a send to self in place.
    op->connecting = op->is_p2p() && sends != receives && !deferred;
    op->state = deferred || op->connecting ? State::kEnqueued : State::kUnknown;
  }
}

void CallJudge::review(Comm& comm, int64_t now) {
  comm.called.for_each([&](Operation& op) {
    const int64_t quiet = now - op.active_ns;
    if (!op.returned && !op.records_lost) return;
    const bool may_never_launch = op.state == State::kUnknown;
    // NCCL takes no call on a communicator until the one before it is launched, unless both are in one group.
    const bool passed = comm.latest_launched_order > op.order ||
                        (may_never_launch && !op.is_p2p() && !comm.has_captures && comm.latest_called_order > op.order);
    if (!op.overtaken && (passed || (may_never_launch && comm.line.comm_size == 1))) {
      op.overtaken = true;
      op.active_ns = now;
    } else if (op.overtaken ? quiet > kGrace : may_never_launch && !op.is_p2p() && quiet > kLongestSilence) {
      finish_unlaunched(op);
    }
  });
}

void CallJudge::finish_unlaunched(Operation& op) {
  Comm& comm = *op.comm;
  op.connecting = false;
  op.state = State::kUnknown;
  op.untimed = op.records_lost ? Untimed::kMissingStamps : Untimed::kNoKernelEvents;
  if (op.is_p2p() && !op.records_lost) {
    const bool receive = op.arguments.op == Names::kRecv;
    op.arguments.root_or_peer = static_cast<int32_t>(comm.line.comm_rank);
    op.seq = comm.next_self_seq[receive]++;
    ++comm.in_place_self_calls[receive];
    op.untimed = Untimed::kSelfSend;
  }
  finished_.push_back(op);
}

void CallJudge::cut_short(Operation& op, bool aborted) {
  const bool may_never_launch = op.returned && op.state == State::kUnknown;
  if (op.overtaken || (may_never_launch && (!op.is_p2p() || op.comm->line.comm_size == 1)))
    return finish_unlaunched(op);
  op.untimed = Untimed::kUnfinished;
  if (aborted && !may_never_launch) op.state = State::kAborted;
  finished_.push_back(op);
}

}  // namespace nccl_profiler
