// Follows launched operations through NCCL's kernel events, and decides which stamps may be believed.
// docs/plugin.md gives the reasoning; each rule here answers a way in which NCCL's stamps go wrong.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "plugin/drain/comm.h"
#include "plugin/drain/gpu_clock.h"
#include "plugin/record/handle.h"

namespace nccl_profiler {

class StampJudge {
 public:
  // Operations go to `finished` once their line can be written.
  StampJudge(int abi, GpuClock& clock, OperationList& finished) : abi_(abi), clock_(clock), finished_(finished) {}

  void set_time(int64_t now) { now_ = now; }

  // NCCL will send kernel events for it.
  void launch(Operation& op);

  // An event of the operation follows, which the host saw no earlier than this.
  void sight(Operation& op, int64_t seen_ns, bool is_end) {
    op.active_ns = op.comm->progress_ns = now_;
    op.comm->eventful_index = std::max(op.comm->eventful_index, op.index);
    seen_ns = std::max(seen_ns, op.call_ns);
    if (is_end) op.seen_end_ns = seen_ns;
    if (!is_end && op.seen_start_ns == kAbsent) op.seen_start_ns = seen_ns;
  }

  // The host saw that event's stamp at just this time.
  void time_stamp(Operation& op, int64_t stamp, int64_t seen_ns);

  void start(Operation& op, unsigned channel, int64_t stamp) {
    const uint64_t bit = uint64_t{1} << channel;
    if ((op.started & bit) != 0) return;
    op.started |= bit;
    Comm::ChannelHistory& history = history_of(op, channel);
    const int64_t floor = history.kernel == op.kernel ? history.start : std::max(history.start + 1, history.end);
    if ((op.doubted & bit) != 0 || stamp < floor) [[unlikely]]
      return start_in_doubt(op, channel, stamp);
    history.kernel = op.kernel;
    history.start = stamp;
    op.trusted.add_start(stamp);
  }

  void end(Operation& op, unsigned channel, int64_t stamp) {
    const uint64_t bit = uint64_t{1} << channel;
    if ((op.started & ~op.ended & bit) == 0) [[unlikely]]
      return stray_end(stamp);
    op.ended |= bit;
    Comm::ChannelHistory& history = history_of(op, channel);
    if ((op.doubted & bit) != 0 || history.kernel != op.kernel || stamp < history.start) [[unlikely]] {
      end_in_doubt(op, channel, stamp);
    } else {
      history.end = stamp;
      op.trusted.add_end(stamp);
    }
    if (++op.ended_channels == op.channels && op.ended == op.started) complete(op);
  }

  // An end for work that has had one. NCCL sends it when it has missed another operation's start.
  void stray_end(int64_t stamp);

  // No event of the communicator can be believed from this launch on.
  void condemn(Comm& comm, int64_t kernel, Untimed reason);

  // Some records were dropped, and nobody knows whose.
  void records_lost(Comm& comm);

  // Settles what has waited long enough. Only once all launches up to the latest event are known.
  void review(Comm& comm);

  // Ends an operation that is still running, or all of the communicator's. Those still at work get `state`, if given.
  void cut_short(Operation& op, State state);
  void cut_short(Comm& comm, std::optional<State> state);

  // What the events so far show.
  State state_of(const Operation& op) const;

  // Whether more events may be expected at any moment, so that exit should give NCCL's polling a little time.
  bool awaits_events(const Comm& comm) const;

 private:
  static Comm::ChannelHistory& history_of(const Operation& op, unsigned channel) {
    return op.comm->history[2 * channel + (op.arguments.op == Names::kRecv)];
  }
  bool has_stamps() const { return abi_ >= 4; }
  bool may_be_replay(const Operation& op) const { return abi_ == 4 || (abi_ <= 6 && op.graph >= 0); }
  bool precedes_call(const Operation& op, int64_t stamp) const;
  static bool may_be_lapped(const Operation& op);
  static bool was_delivered_before(const Comm& comm, int64_t start);

  void start_in_doubt(Operation& op, unsigned channel, int64_t stamp);
  void end_in_doubt(Operation& op, unsigned channel, int64_t stamp);
  bool is_own_start(Operation& op);
  void reject_lapped(Comm& comm, int64_t true_stamp);
  void complete(Operation& op);
  void settle(Operation& op);
  void release(Operation& op);
  void finish(Operation& op, Untimed untimed, State state);
  void review_running(Comm& comm);
  void review_held(Comm& comm);
  void review_repairs(Comm& comm, bool last_chance);

  const int abi_;
  GpuClock& clock_;
  OperationList& finished_;
  int64_t now_ = 0;
  int64_t stray_end_ns_ = 0;
};

}  // namespace nccl_profiler
