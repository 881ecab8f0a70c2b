// Times a communicator's operations by NCCL's kernel events, and decides which stamps may be believed.
//
// The GPU writes a start and an end for each piece of work into a ring of 64 slots for each channel, and a thread of
// NCCL's looks them up by its own count. It may read a slot too late, or count wrongly, and then hands out another
// operation's stamps with no warning. Three facts expose that: a kernel starts after its call, a stamp is written
// before it is seen, and each channel does its work in the order of the launches.
//
// For example, the GPU finishes operations 0 to 69 while NCCL's thread has no core. It then reports operation 64's
// stamps for operation 0, and so on up to 5. Operation 6 has its own, which are earlier: the channel has gone back in
// time, and all that was read since is `lapped`. That is why an operation is held back after its end.
//
// docs/internals/plugin.md lists the rules.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "plugin/timer/self_send_repair.h"
#include "plugin/timer/timer_context.h"
#include "plugin/track/comm.h"

namespace nccl_profiler {

class StampTimer final : public Timer {
 public:
  StampTimer(const Comm& comm, TimerContext& context, OperationList& finished)
      : comm_(comm), quirks_(comm.quirks), context_(context), clock_(context.clock), finished_(finished) {}

  // The timer of an operation in Stage::kAwaitingStamps.
  static StampTimer& of(const Operation& op) { return static_cast<StampTimer&>(*op.comm->timer); }

  void launch(Operation& op) override;
  void review() override;
  void records_lost() override;
  void give_up_oldest() override;
  void give_up_all(std::optional<State> state) override;
  size_t size() const override { return running_.size() + held_.size() + repairing_.size() + following_.size(); }
  State state_of(const Operation& op) const override;
  const Operation* oldest_running() const override { return running_.front(); }
  int64_t progress_ns() const override { return progress_ns_; }
  bool awaits_news() const override;
  void for_each_unfinished(const std::function<void(const Operation&)>& visit) const override;
  bool for_each_changed(const std::function<bool(Operation&)>& visit) override;

  // An event of the operation follows, which the host saw no earlier than this.
  void sight(Operation& op, int64_t seen_ns, bool is_end) {
    op.active_ns = progress_ns_ = context_.now;
    eventful_index_ = std::max(eventful_index_, op.index);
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
    ChannelHistory& history = history_of(op, channel);
    // The works of one batch all start before any of them ends.
    const int64_t floor = history.kernel == op.kernel ? history.start : std::max(history.start + 1, history.end);
    if ((op.doubted & bit) != 0 || stamp < floor || op.index < history.index) [[unlikely]]
      return start_in_doubt(op, channel, stamp);
    history = {op.kernel, op.index, stamp, history.end};
    op.gpu_time.add_start(stamp);
  }

  void end(Operation& op, unsigned channel, int64_t stamp) {
    const uint64_t bit = uint64_t{1} << channel;
    if ((op.started & ~op.ended & bit) == 0) [[unlikely]]
      return note_stray_end(context_, stamp);
    op.ended |= bit;
    ChannelHistory& history = history_of(op, channel);
    if ((op.doubted & bit) != 0 || history.index != op.index || stamp < history.start) [[unlikely]] {
      end_in_doubt(op, channel, stamp);
    } else {
      history.end = stamp;
      op.gpu_time.add_end(stamp);
    }
    if (++op.ended_channels == op.channels && op.ended == op.started) complete(op);
  }

  // An end for work that has had one. NCCL sends it when it has missed another operation's start.
  static void note_stray_end(TimerContext& context, int64_t stamp);

  // A graph holds a send to self whose replays NCCL does not report, so nobody can count them.
  void note_unseen_self_send();

 private:
  // The latest work that a channel was seen to start.
  struct ChannelHistory {
    int64_t kernel = kAbsent, index = kAbsent;
    int64_t start = 0, end = 0;
  };

  struct Launch {
    int64_t kernel = kAbsent, index = kAbsent;
  };

  // Receives have their own, since NCCL polls them in another queue.
  ChannelHistory& history_of(const Operation& op, unsigned channel) {
    return history_[2 * channel + (op.arguments.op == Names::kRecv)];
  }
  template <class Visit>
  void for_each_eventful(Visit visit);

  // stamp_checks.cpp: which stamps are an operation's own.
  bool is_distrusted(const Operation& op) const { return op.kernel >= distrusted_from_; }
  bool may_be_miscounted_replay(const Operation& op) const;
  bool precedes_call(const Operation& op, int64_t stamp) const;
  bool may_be_lapped(const Operation& op) const { return launches_ - op.index >= kSafeLead; }
  bool was_delivered_before(int64_t start) const;
  void start_in_doubt(Operation& op, unsigned channel, int64_t stamp);
  void end_in_doubt(Operation& op, unsigned channel, int64_t stamp);
  bool is_own_start(Operation& op);
  void reject_lapped(int64_t true_stamp);
  void distrust_from(int64_t kernel, Untimed reason);
  void give_up_repairs();

  // stamp_timer.cpp: the stages.
  bool launch_symmetric(Operation& op);
  bool is_left_behind(const Operation& op);
  void learn_p2p_width(const Operation& op);
  void complete(Operation& op);
  void settle(Operation& op);
  void release(Operation& op);
  void finish_unrepaired(Operation& op);
  void finish(Operation& op, Untimed untimed, State state);
  void give_up(Operation& op, State state);
  void review_running();
  void review_held();
  void review_repairs(bool last_chance);

  // In launches. The ring has 64 slots, and a kernel may run before NCCL reports its launch.
  static constexpr int64_t kSafeLead = 48;
  // A lap shows within 64 works of a channel.
  static constexpr size_t kMostHeld = 256;

  const Comm& comm_;
  const Quirks quirks_;
  TimerContext& context_;
  GpuClock& clock_;
  OperationList& finished_;
  OperationList running_{Stage::kAwaitingStamps};  // in order of launch
  OperationList held_{Stage::kHeld}, repairing_{Stage::kRepairing}, following_{Stage::kFollowing};

  std::vector<ChannelHistory> history_;
  int64_t launches_ = 0;
  Launch ended_;                      // the latest with a trusted end
  int64_t eventful_index_ = kAbsent;  // later launches have had no event
  int64_t visited_index_ = kAbsent;   // for_each_changed has come this far
  int64_t latest_delay_ns_ = 0;       // from a stamp to its sighting
  int64_t progress_ns_ = 0;
  int64_t released_start_ = 0;  // of the latest operation that was believed
  bool missed_an_operation_ = false;
  int contradictions_ = 0;
  Launch step_back_;  // the first possible replay since the last review whose stamps went back in time
  int64_t distrusted_from_ = INT64_MAX;  // no event of this kernel or a later one can be believed
  Untimed why_distrusted_ = Untimed::kNo;
  unsigned p2p_width_ = 0;
  std::unique_ptr<SelfSendRepair> repair_;  // from the first send to self
};

}  // namespace nccl_profiler
