#include "plugin/timer/stamp_timer.h"

#include <bit>
#include <utility>

#include "plugin/process/ticks.h"
#include "plugin/record/handle.h"

namespace nccl_profiler {
namespace {

constexpr int64_t kFarBehind = 1024;  // launches
constexpr int64_t kBriefWait = 25 * kMillisecond;
constexpr int64_t kLongWait = 500 * kMillisecond;  // covers a polling thread that has lost its core
constexpr int64_t kRepairWait = 2 * kSecond;
constexpr int64_t kPromptSighting = 500 * kMicrosecond;

}  // namespace

// The running operations, less those that only wait their turn.
template <class Visit>
void StampTimer::for_each_eventful(Visit visit) {
  for (Operation *op = running_.front(), *next = nullptr; op != nullptr; op = next) {
    next = op->next;
    if (next != nullptr && next->index > eventful_index_ && why_distrusted_ == Untimed::kNo) next = nullptr;
    visit(*op);
  }
}

void StampTimer::launch(Operation& op) {
  // On 2.26 nothing shows whether an eager call came between two replays.
  const bool miscounted = op.follows_eager_call || (op.seems_captured && !quirks_.has_stamps);
  if (miscounted && quirks_.miscounts_replay_after_eager_call) distrust_from(op.kernel, Untimed::kAfterGraphReplay);
  if (op.symmetric && launch_symmetric(op)) return;
  op.index = launches_++;
  if (history_.empty()) history_.resize(2 * kMaxChannels);
  if (running_.empty()) progress_ns_ = context_.now;
  const bool to_self = quirks_.miscounts_self_send && op.is_p2p() && op.arguments.root_or_peer == comm_.line.comm_rank;
  if (to_self && !quirks_.has_stamps) distrust_from(op.kernel, Untimed::kAfterSelfSend);
  if (to_self && quirks_.has_stamps && repair_ == nullptr) {
    repair_ = std::make_unique<SelfSendRepair>(comm_.line, op.index, quirks_.spreads_p2p_channels);
    repair_->learn_width(p2p_width_);
  }
  if (is_distrusted(op)) {
    op.doubted = Operation::kAllChannels;
  } else if (repair_ != nullptr) {
    op.doubted = repair_->add(op, to_self);
  }
  if (to_self) return finish(op, Untimed::kSelfSend, State::kUnknown);
  running_.push_back(op);
  // Keeps memory flat where operations announce channels that never report.
  Operation& oldest = *running_.front();
  if (launches_ - oldest.index > kFarBehind && is_left_behind(oldest)) settle(oldest);
}

// Only a later kernel counts: within its own, the operation may be stuck while other channels go on.
bool StampTimer::is_left_behind(const Operation& op) {
  const auto is_far_ahead = [&](int64_t kernel, int64_t index) {
    return kernel > op.kernel && index - op.index > kFarBehind;
  };
  if (is_far_ahead(ended_.kernel, ended_.index)) return true;
  // Where every operation has a silent channel none is known to have ended, but a channel that does report moves on.
  if (op.clean(op.ended) == 0) return false;
  const ChannelHistory& channel = history_of(op, std::countr_zero(op.clean(op.ended)));
  return is_far_ahead(channel.kernel, channel.index);
}

// All events of a symmetric kernel go to its first operation, and a replay has none. False for that first one.
bool StampTimer::launch_symmetric(Operation& op) {
  if (op.graph < 0 && op.channels != 0) return false;
  const Operation* leader = running_.back();
  if (op.graph < 0 && leader != nullptr && leader->symmetric && leader->kernel == op.kernel) {
    following_.push_back(op);
  } else {
    op.untimed = Untimed::kNoKernelEvents;
    finished_.push_back(op);
  }
  return true;
}

void StampTimer::records_lost() {
  running_.for_each([](Operation& op) { op.records_lost = true; });
  eventful_index_ = launches_ + static_cast<int64_t>(comm_.calls.size());
  give_up_repairs();
}

// A Send's first two channels lie half the width apart, and the others less far.
void StampTimer::learn_p2p_width(const Operation& op) {
  unsigned differences = 0;
  for (uint64_t left = op.ended; left != 0; left &= left - 1)
    differences |= std::countr_zero(left) ^ std::countr_zero(op.ended);
  p2p_width_ = 2 * std::bit_floor(differences);
  if (repair_ != nullptr) repair_->learn_width(p2p_width_);
}

void StampTimer::complete(Operation& op) {
  if (quirks_.spreads_p2p_channels && op.is_p2p() && op.ended_channels == op.channels && op.channels > 1)
    learn_p2p_width(op);
  if (repair_ != nullptr) repair_->close(op);
  bool ran = op.clean(op.ended) != 0;
  if (ran && quirks_.has_stamps && op.gpu_time.start > 0 && op.gpu_time.has_start()) {
    ran = is_own_start(op);
    if (op.untimed == Untimed::kNo) clock_.observe_call(op.gpu_time.start, op.not_before_ns);
  }
  if (ran) ended_ = {std::max(ended_.kernel, op.kernel), std::max(ended_.index, op.index)};
  op.state = ran ? State::kDone : State::kUnknown;
  op.active_ns = context_.now;
  held_.push_back(op);
  if (held_.size() > kMostHeld) release(*held_.front());
}

// Not all events have come, or NCCL does not say how many would.
void StampTimer::settle(Operation& op) {
  give_up_repairs();
  if (op.started == 0 || op.started != op.ended || op.records_lost) {
    missed_an_operation_ |= op.started == 0 && !op.records_lost;
    return finish(op, Untimed::kMissingStamps, State::kUnknown);
  }
  // A send may announce channels that have no work. A collective uses all of its own.
  if (op.channels != 0 && op.is_p2p()) op.partial = true;
  if (op.channels != 0 && !op.is_p2p()) op.doubt(Untimed::kMissingStamps);
  complete(op);
}

void StampTimer::release(Operation& op) {
  if (repair_ != nullptr && op.gpu_time.has_end() && may_be_lapped(op) &&
      repair_->may_hide_lap(op, kSafeLead, clock_.latest(op.gpu_time.end)))
    op.doubt(Untimed::kLapped);
  if (is_distrusted(op) || !quirks_.has_stamps || op.untimed != Untimed::kNo) return finish(op, op.untimed, op.state);
  if (op.gpu_time.has_start()) released_start_ = op.gpu_time.start;
  if (repair_ != nullptr && op.clean(op.ended) != 0) repair_->add_anchor(op.kernel, op.gpu_time);
  if ((op.started & op.doubted) == 0) return finish(op, Untimed::kNo, State::kDone);
  op.starts_with_clean_channels = op.clean(op.ended) != 0 && repair_->channels_start_together(op);
  repairing_.push_back(op);
}

// The shifted channels may have run for longer than the clean ones, or may be running still.
void StampTimer::finish_unrepaired(Operation& op) {
  op.partial = op.starts_with_clean_channels && op.untimed == Untimed::kNo;
  finish(op, op.partial ? Untimed::kNo : Untimed::kAfterSelfSend, State::kUnknown);
}

void StampTimer::finish(Operation& op, Untimed untimed, State state) {
  if (untimed == Untimed::kLapped && !may_be_lapped(op)) untimed = Untimed::kBadStamps;
  if (untimed == Untimed::kNo && !quirks_.has_stamps) untimed = Untimed::kOldNccl;
  if (untimed == Untimed::kNo && op.partial) untimed = Untimed::kPartial;
  if (untimed == Untimed::kNo && op.may_end_early) untimed = Untimed::kEarlyEnd;
  const bool saw_every_end = !op.may_end_early && !op.partial && (op.repaired || (op.started & op.doubted) == 0);
  if (state == State::kDone && !saw_every_end && untimed != Untimed::kNo) state = State::kUnknown;
  if (state == State::kUnknown && ended_.kernel > op.kernel) state = State::kDone;  // kernels run in order
  if (is_distrusted(op)) {
    if (untimed != Untimed::kSelfSend) untimed = why_distrusted_;
    state = State::kUnknown;
    op.seen_start_ns = op.seen_end_ns = kAbsent;  // those sightings are of other work
  }
  op.untimed = untimed;
  op.state = state;
  finished_.push_back(op);
  if (!op.symmetric) return;
  following_.for_each([&](Operation& follower) {
    if (follower.kernel != op.kernel) return;
    follower.gpu_time = op.gpu_time;
    follower.untimed = untimed;
    follower.state = state;
    finished_.push_back(follower);
  });
}

void StampTimer::review() {
  // Where no lap can explain a step back in time, a replay does.
  const Launch step_back = std::exchange(step_back_, {});
  if (step_back.kernel != kAbsent && launches_ - step_back.index < kSafeLead)
    distrust_from(step_back.kernel, Untimed::kAfterGraphReplay);
  review_running();
  review_held();
  review_repairs(false);
}

void StampTimer::review_running() {
  // A silent channel may be stuck behind other work of its kernel or of an earlier one.
  int64_t busy_kernel = INT64_MAX;
  for_each_eventful([&](const Operation& op) {
    if (op.started != op.ended && op.kernel >= ended_.kernel) busy_kernel = std::min(busy_kernel, op.kernel);
  });

  for_each_eventful([&](Operation& op) {
    // Channels are polled independently, so an operation is given time after a later one has passed it.
    const bool lost_start = quirks_.can_miss_a_start && op.started == 0 && &op == running_.front() &&
                            context_.stray_end_ns >= op.not_before_ns;
    if (!op.overtaken && (ended_.kernel > op.kernel || lost_start)) {
      op.overtaken = true;
      op.active_ns = context_.now;
    }
    const int64_t quiet = context_.now - op.active_ns;
    if (quiet < kBriefWait) return;
    if (is_distrusted(op)) return finish(op, why_distrusted_, State::kUnknown);
    const bool at_rest = op.clean(op.ended) != 0 && op.started == op.ended && op.kernel < busy_kernel;
    if (at_rest && op.channels == 0) return settle(op);
    if (quiet > kLongWait && (at_rest || op.overtaken || op.records_lost)) return settle(op);
    if (quiet > kRepairWait && op.channels == 0 && op.started != 0 && op.clean(op.started) == 0) settle(op);
  });
}

void StampTimer::review_held() {
  // Once NCCL has read up to the latest launches, any lap before them has shown as a step back in time.
  const bool caught_up = running_.empty() || !may_be_lapped(*running_.front());
  const int64_t wait = latest_delay_ns_ < kPromptSighting ? kBriefWait : kLongWait;
  held_.for_each([&](Operation& op) {
    if (caught_up || !quirks_.has_stamps || !may_be_lapped(op) || context_.now - op.active_ns > wait) release(op);
  });
}

void StampTimer::review_repairs(bool last_chance) {
  if (repair_ == nullptr) return;
  const int64_t unlaunched = quirks_.reports_calls ? static_cast<int64_t>(comm_.calls.size()) : kAbsent;
  repair_->resolve(clock_, unlaunched, repairing_.size() + held_.size() + running_.size() > 0);
  repairing_.for_each([&](Operation& op) {
    if (op.untimed == Untimed::kNo && repair_->repair(op)) {
      clock_.observe_call(op.gpu_time.start, op.not_before_ns);
      return finish(op, Untimed::kNo, State::kDone);
    }
    const bool hopeless = repair_->has_given_up() || op.untimed != Untimed::kNo;
    if (last_chance || hopeless || context_.now - op.active_ns > kRepairWait) finish_unrepaired(op);
  });
}

void StampTimer::give_up(Operation& op, State state) {
  const bool at_rest = op.started != 0 && op.started == op.ended && op.channels == 0;
  if (at_rest || ended_.kernel > op.kernel || op.records_lost) return settle(op);
  // At the end of a communicator, a send whose reporting channels have all ended has nothing left to wait for.
  if (op.is_p2p() && op.clean(op.ended) != 0 && op.started == op.ended) return settle(op);
  give_up_repairs();
  finish(op, Untimed::kUnfinished, state);
}

void StampTimer::give_up_oldest() {
  if (!repairing_.empty()) return finish_unrepaired(*repairing_.front());
  if (!running_.empty()) give_up(*running_.front(), State::kUnknown);
}

void StampTimer::give_up_all(std::optional<State> state) {
  review_held();
  review_repairs(false);
  running_.for_each([&](Operation& op) { give_up(op, state.value_or(state_of(op))); });
  held_.for_each([&](Operation& op) { release(op); });
  review_repairs(true);
}

State StampTimer::state_of(const Operation& op) const {
  if (op.stage() != Stage::kAwaitingStamps) return State::kUnknown;
  if (is_distrusted(op) || op.records_lost || op.overtaken) return State::kUnknown;
  if (op.clean(op.started) != 0) return State::kStarted;
  // A shifted channel reports early, never late, so one that is silent shows as well as a clean one that nothing runs.
  return op.started == 0 || std::popcount(op.started) < op.channels ? State::kEnqueued : State::kUnknown;
}

bool StampTimer::awaits_news() const {
  const Operation* last = running_.back();
  return last != nullptr && !is_distrusted(*last) &&
         (last->started == 0 || last->started != last->ended || last->channels != 0);
}

void StampTimer::for_each_unfinished(const std::function<void(const Operation&)>& visit) const {
  for (const OperationList* list : {&repairing_, &running_, &following_}) list->for_each(visit);
}

bool StampTimer::for_each_changed(const std::function<bool(Operation&)>& visit) {
  repairing_.for_each(visit);
  following_.for_each(visit);
  for_each_eventful(visit);
  Operation* first_new = nullptr;
  for (Operation* op = running_.back(); op != nullptr && op->index > visited_index_; op = op->previous) first_new = op;
  for (Operation* op = first_new; op != nullptr && visit(*op); op = op->next) visited_index_ = op->index;
  return held_.empty();
}

}  // namespace nccl_profiler
