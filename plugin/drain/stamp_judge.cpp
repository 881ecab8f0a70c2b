#include "plugin/drain/stamp_judge.h"

#include <bit>
#include <utility>

#include "plugin/record/ticks.h"

namespace nccl_profiler {
namespace {

constexpr int64_t kSafeLead = 48;     // launches; the ring has 64 slots, and a kernel may run before its report
constexpr size_t kMostHeld = 256;     // a lap shows within 64 items of a channel
constexpr int64_t kFarBehind = 1024;  // launches
constexpr int64_t kBriefWait = 25 * kMillisecond;
constexpr int64_t kLongWait = 500 * kMillisecond;  // covers a polling thread that has lost its core
constexpr int64_t kRepairWait = 2 * kSecond;
constexpr int64_t kPromptSighting = 500 * kMicrosecond;
constexpr uint64_t kAllChannels = ~uint64_t{0};

uint64_t clean(const Operation& op, uint64_t channels) { return channels & ~op.doubted; }

bool is_stale(const Operation& op) { return op.kernel >= op.comm->stale.kernel; }

void doubt(Operation& op, Untimed reason) {
  if (op.untimed == Untimed::kNo) op.untimed = reason;
}

}  // namespace

void StampJudge::launch(Operation& op) {
  Comm& comm = *op.comm;
  op.index = comm.launches++;
  if (comm.history.empty()) comm.history.resize(2 * kMaxChannels);
  if (comm.running.empty()) comm.progress_ns = now_;
  const bool to_self = abi_ <= 6 && op.is_p2p() && op.arguments.root_or_peer == comm.line.comm_rank;
  if (to_self && !has_stamps()) condemn(comm, op.kernel, Untimed::kAfterSelfSend);
  if (to_self && has_stamps() && comm.ledger == nullptr) {
    comm.ledger = std::make_unique<ShiftLedger>(comm.line, op.index, abi_ == 4);
    comm.ledger->learn_width(comm.p2p_width);
  }
  if (is_stale(op)) {
    op.doubted = kAllChannels;
  } else if (comm.ledger != nullptr) {
    op.doubted = comm.ledger->add(op, to_self);
  }
  if (to_self) return finish(op, Untimed::kSelfSend, State::kUnknown);
  comm.running.push_back(op);
  // Keeps memory flat where operations announce channels that never report.
  Operation& oldest = *comm.running.front();
  if (comm.ended_index - oldest.index > kFarBehind) settle(oldest);
}

void StampJudge::time_stamp(Operation& op, int64_t stamp, int64_t seen_ns) {
  Comm& comm = *op.comm;
  if (stamp <= 0) return;
  if (clock_.observe(stamp, seen_ns)) {
    comm.latest_delay_ns = seen_ns - clock_.latest(stamp);
    return;
  }
  doubt(op, Untimed::kBadStamps);
  op.doubted = kAllChannels;  // keeps the stamp out of the channels' history
  if (comm.ledger != nullptr) comm.ledger->give_up();
}

bool StampJudge::precedes_call(const Operation& op, int64_t stamp) const {
  return clock_.latest(stamp) + 100 * kMicrosecond < op.not_before_ns;
}

bool StampJudge::may_be_lapped(const Operation& op) { return op.comm->launches - op.index >= kSafeLead; }

// A replay that NCCL has not counted reads its slots of last time. The first true stamp after a lap is a new one.
bool StampJudge::was_delivered_before(const Comm& comm, int64_t start) {
  bool found = start <= comm.released_start;
  comm.held.for_each([&](const Operation& op) { found |= op.untimed == Untimed::kNo && op.trusted.start == start; });
  return found;
}

void StampJudge::start_in_doubt(Operation& op, unsigned channel, int64_t stamp) {
  if (!has_stamps()) return;
  Comm& comm = *op.comm;
  if (clean(op, uint64_t{1} << channel) == 0) {
    op.raw.add_start(stamp);
    if (comm.ledger == nullptr) return;
    comm.ledger->add_start(op, channel, stamp);
    // Even a shifted stamp is later than the channel's last clean one, unless that was read too late.
    Comm::ChannelHistory& last_clean = history_of(op, channel);
    if (stamp > 0 && stamp < last_clean.start && !is_stale(op)) {
      reject_lapped(comm, stamp);
      last_clean = {};
    }
    return;
  }
  op.trusted.add_start(stamp);
  Comm::ChannelHistory& history = history_of(op, channel);
  const Comm::ChannelHistory before = history;
  if (stamp > 0 && op.kernel < before.kernel) return;  // delivered out of order, so there is nothing to compare with
  if (stamp > 0) history = {op.kernel, stamp, 0};
  if (stamp == before.start && before.end == stamp && stamp > 0) return;  // two kernels in one tick of a coarse timer

  const bool stale = stamp <= 0 || stamp == before.start || precedes_call(op, stamp);
  if (may_be_replay(op) && (stale || was_delivered_before(comm, stamp)))
    return condemn(comm, op.kernel, Untimed::kAfterGraphReplay);
  if (stamp > 0 && before.start - stamp > kSecond && precedes_call(op, stamp))
    clock_.reset();  // the timer was set back
  if (stale) return doubt(op, Untimed::kBadStamps);
  // The channel has gone back in time. Where NCCL read its ring too late, the wrong stamps are the earlier ones.
  // Launches are read only as far as they are needed, so whether a lap was possible is settled at release.
  reject_lapped(comm, stamp);
  doubt(op, Untimed::kLapped);
  if (may_be_replay(op) && comm.step_back.kernel == kAbsent) comm.step_back = {op.kernel, op.index};
}

void StampJudge::end_in_doubt(Operation& op, unsigned channel, int64_t stamp) {
  if (!has_stamps()) return;
  Comm& comm = *op.comm;
  if (clean(op, uint64_t{1} << channel) == 0) {
    op.raw.add_end(stamp);
    if (comm.ledger != nullptr) comm.ledger->add_end(op, channel, stamp);
    return;
  }
  op.trusted.add_end(stamp);
  const bool own_start = history_of(op, channel).kernel == op.kernel;
  if (stamp > 0 && stamp >= op.trusted.start && !own_start) return;
  // The start was an item's that had overwritten the slot, and that item had not ended yet.
  if (stamp > 0) reject_lapped(comm, stamp);
  doubt(op, stamp > 0 ? Untimed::kLapped : Untimed::kBadStamps);
}

// Whatever was read after `true_stamp` was written may have been read after its slot was overwritten.
void StampJudge::reject_lapped(Comm& comm, int64_t true_stamp) {
  const int64_t written_ns = clock_.latest(true_stamp);
  const auto reject = [&](Operation& op) {
    const int64_t latest_stamp = op.trusted.has_end() ? op.trusted.end : op.trusted.has_start() ? op.trusted.start : 0;
    const bool read_later = std::max(op.seen_start_ns, op.seen_end_ns) >= written_ns;
    if (latest_stamp > true_stamp || read_later) doubt(op, Untimed::kLapped);
  };
  comm.held.for_each(reject);
  comm.repairing.for_each(reject);
  int64_t left = kMostHeld;
  for (Operation* op = comm.running.front(); op != nullptr && left-- > 0; op = op->next) reject(*op);
}

void StampJudge::stray_end(int64_t stamp) {
  if (stamp > 0 && abi_ <= 6 && clock_.known()) stray_end_ns_ = std::min(now_, clock_.latest(stamp));
}

void StampJudge::condemn(Comm& comm, int64_t kernel, Untimed reason) {
  if (kernel >= comm.stale.kernel) return;
  comm.stale = {kernel, reason};
  if (comm.ledger != nullptr) comm.ledger->give_up();
  for (Operation* op = comm.running.back(); op != nullptr && op->kernel >= kernel; op = op->previous)
    op->doubted = kAllChannels;
}

void StampJudge::records_lost(Comm& comm) {
  comm.running.for_each([](Operation& op) { op.records_lost = true; });
  comm.eventful_index = comm.launches + static_cast<int64_t>(comm.called.size());
  comm.called.for_each([](Operation& op) { op.records_lost = true; });
  if (comm.ledger != nullptr) comm.ledger->give_up();
}

// A start before the call is another operation's, or else the clocks have moved apart faster than was allowed for.
bool StampJudge::is_own_start(Operation& op) {
  Comm& comm = *op.comm;
  if (!precedes_call(op, op.trusted.start)) [[likely]]
    return true;
  if (!comm.may_miscount && clock_.slewing_explains(op.trusted.start, op.not_before_ns)) {
    clock_.reset();
    clock_.observe(op.trusted.start, std::max(op.seen_start_ns, op.not_before_ns));
    return true;
  }
  // One may be a fluke. A second shows that NCCL's count of items is off, which lasts.
  op.untimed = Untimed::kBadStamps;
  if (abi_ <= 6 && op.graph >= 0) {
    condemn(comm, op.kernel, Untimed::kAfterGraphReplay);
  } else if (++comm.contradictions >= 2) {
    condemn(comm, op.kernel, Untimed::kBadStamps);
  }
  return false;
}

void StampJudge::complete(Operation& op) {
  Comm& comm = *op.comm;
  if (abi_ == 4 && op.is_p2p() && op.ended_channels == op.channels && op.channels > 1) {
    // Its first two channels lie half the width apart, and the others less far.
    unsigned differences = 0;
    for (uint64_t left = op.ended; left != 0; left &= left - 1)
      differences |= std::countr_zero(left) ^ std::countr_zero(op.ended);
    comm.p2p_width = 2 * std::bit_floor(differences);
    if (comm.ledger != nullptr) comm.ledger->learn_width(comm.p2p_width);
  }
  if (comm.ledger != nullptr) comm.ledger->close(op);
  bool ran = clean(op, op.ended) != 0;
  if (ran && has_stamps() && op.trusted.start > 0 && op.trusted.has_start()) {
    ran = is_own_start(op);
    if (op.untimed == Untimed::kNo) clock_.observe_call(op.trusted.start, op.not_before_ns);
  }
  if (ran) {
    comm.ended_kernel = std::max(comm.ended_kernel, op.kernel);
    comm.ended_index = std::max(comm.ended_index, op.index);
  }
  op.state = ran ? State::kDone : State::kUnknown;
  op.active_ns = now_;
  comm.held.push_back(op);
  if (comm.held.size() > kMostHeld) release(*comm.held.front());
}

// Not all events have come, or NCCL does not say how many would.
void StampJudge::settle(Operation& op) {
  Comm& comm = *op.comm;
  if (comm.ledger != nullptr) comm.ledger->give_up();
  if (op.started == 0 || op.started != op.ended || op.records_lost) {
    comm.may_miscount |= op.started == 0 && !op.records_lost;
    const bool ran = comm.ended_kernel > op.kernel && !is_stale(op);
    return finish(op, Untimed::kMissingStamps, ran ? State::kDone : State::kUnknown);
  }
  // A send may announce channels that have no work. A collective uses all of its own.
  if (op.channels != 0 && op.is_p2p()) op.partial = true;
  if (op.channels != 0 && !op.is_p2p()) doubt(op, Untimed::kMissingStamps);
  complete(op);
}

void StampJudge::release(Operation& op) {
  Comm& comm = *op.comm;
  if (comm.ledger != nullptr && op.trusted.has_end() && may_be_lapped(op) &&
      comm.ledger->may_hide_lap(op, kSafeLead, clock_.latest(op.trusted.end)))
    doubt(op, Untimed::kLapped);
  if (is_stale(op) || !has_stamps() || op.untimed != Untimed::kNo) return finish(op, op.untimed, op.state);
  if (op.trusted.has_start()) comm.released_start = op.trusted.start;
  if (comm.ledger != nullptr && clean(op, op.ended) != 0) comm.ledger->add_anchor(op.kernel, op.trusted);
  if ((op.started & op.doubted) == 0) return finish(op, Untimed::kNo, State::kDone);
  if (clean(op, op.ended) != 0 && comm.ledger->clean_channels_suffice(op)) {
    op.partial = true;
    return finish(op, Untimed::kNo, State::kDone);
  }
  comm.repairing.push_back(op);
}

void StampJudge::finish(Operation& op, Untimed untimed, State state) {
  if (untimed == Untimed::kLapped && !may_be_lapped(op)) untimed = Untimed::kBadStamps;
  if (is_stale(op) && untimed != Untimed::kSelfSend) {
    untimed = op.comm->stale.reason;
    state = State::kUnknown;
  }
  op.untimed = untimed == Untimed::kNo && !has_stamps() ? Untimed::kOldNccl : untimed;
  op.state = state;
  finished_.push_back(op);
}

void StampJudge::review(Comm& comm) {
  // Where no lap can explain a step back in time, a replay does.
  const Comm::Launch step_back = std::exchange(comm.step_back, {});
  if (step_back.kernel != kAbsent && comm.launches - step_back.index < kSafeLead)
    condemn(comm, step_back.kernel, Untimed::kAfterGraphReplay);
  review_running(comm);
  review_held(comm);
  review_repairs(comm, false);
}

void StampJudge::review_running(Comm& comm) {
  // A silent channel may be stuck behind other work of its kernel or of an earlier one.
  int64_t busy_kernel = INT64_MAX;
  comm.for_each_eventful([&](const Operation& op) {
    if (op.started != op.ended && op.kernel >= comm.ended_kernel) busy_kernel = std::min(busy_kernel, op.kernel);
  });

  comm.for_each_eventful([&](Operation& op) {
    // Channels are polled independently, so an operation is given time after a later one has passed it.
    const bool lost_start = op.started == 0 && &op == comm.running.front() && stray_end_ns_ >= op.not_before_ns;
    if (!op.overtaken && (comm.ended_kernel > op.kernel || lost_start)) {
      op.overtaken = true;
      op.active_ns = now_;
    }
    const int64_t quiet = now_ - op.active_ns;
    if (quiet < kBriefWait) return;
    if (is_stale(op)) return finish(op, comm.stale.reason, State::kUnknown);
    const bool at_rest = clean(op, op.ended) != 0 && op.started == op.ended && op.kernel < busy_kernel;
    if (at_rest && op.channels == 0) return settle(op);
    if (quiet > kLongWait && (at_rest || op.overtaken || op.records_lost)) return settle(op);
    if (quiet > kRepairWait && op.channels == 0 && op.started != 0 && clean(op, op.started) == 0) settle(op);
  });
}

void StampJudge::review_held(Comm& comm) {
  // Once NCCL has read up to the latest launches, any lap before them has shown as a step back in time.
  const bool caught_up = comm.running.empty() || !may_be_lapped(*comm.running.front());
  const int64_t wait = comm.latest_delay_ns < kPromptSighting ? kBriefWait : kLongWait;
  comm.held.for_each([&](Operation& op) {
    if (caught_up || !has_stamps() || !may_be_lapped(op) || now_ - op.active_ns > wait) release(op);
  });
}

void StampJudge::review_repairs(Comm& comm, bool last_chance) {
  if (comm.ledger == nullptr) return;
  ShiftLedger& ledger = *comm.ledger;
  const int64_t unlaunched = abi_ >= 5 ? static_cast<int64_t>(comm.called.size()) : kAbsent;
  ledger.resolve(clock_, unlaunched, comm.repairing.size() + comm.held.size() + comm.running.size() > 0);
  comm.repairing.for_each([&](Operation& op) {
    if (op.untimed == Untimed::kNo && ledger.repair(op)) {
      clock_.observe_call(op.trusted.start, op.not_before_ns);
      return finish(op, Untimed::kNo, State::kDone);
    }
    if (last_chance || ledger.has_given_up() || op.untimed != Untimed::kNo || now_ - op.active_ns > kRepairWait)
      finish(op, Untimed::kAfterSelfSend, op.state);
  });
}

void StampJudge::cut_short(Operation& op, State state) {
  const bool at_rest = op.started != 0 && op.started == op.ended && op.channels == 0;
  if (at_rest || op.comm->ended_kernel > op.kernel || op.records_lost) return settle(op);
  // At the end of a communicator, a send whose reporting channels have all ended has nothing left to wait for.
  if (op.is_p2p() && clean(op, op.ended) != 0 && op.started == op.ended) return settle(op);
  if (op.comm->ledger != nullptr) op.comm->ledger->give_up();
  finish(op, Untimed::kUnfinished, state);
}

void StampJudge::cut_short(Comm& comm, std::optional<State> state) {
  review_held(comm);
  review_repairs(comm, false);
  comm.running.for_each([&](Operation& op) { cut_short(op, state.value_or(state_of(op))); });
  comm.held.for_each([&](Operation& op) { release(op); });
  review_repairs(comm, true);
}

State StampJudge::state_of(const Operation& op) const {
  if (op.list != &op.comm->running) return op.list == &op.comm->repairing ? State::kUnknown : op.state;
  if (is_stale(op) || op.records_lost || op.overtaken) return State::kUnknown;
  if (clean(op, op.started) != 0) return State::kStarted;
  // A shifted channel reports early, never late, so one that is silent shows as well as a clean one that nothing runs.
  return op.started == 0 || std::popcount(op.started) < op.channels ? State::kEnqueued : State::kUnknown;
}

bool StampJudge::awaits_events(const Comm& comm) const {
  const Operation* last = comm.running.back();
  return last != nullptr && !is_stale(*last) &&
         (last->started == 0 || last->started != last->ended || last->channels != 0);
}

}  // namespace nccl_profiler
