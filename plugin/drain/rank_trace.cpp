#include "plugin/drain/rank_trace.h"

#include <algorithm>

#include "plugin/drain/warnings.h"
#include "plugin/timer/event_timer.h"
#include "plugin/timer/stamp_timer.h"

namespace nccl_profiler {
namespace {

constexpr int64_t kPendingAfter = 50 * kMillisecond;
constexpr int64_t kHeartbeatEvery = 900 * kMillisecond;
constexpr int64_t kIdleAfter = 10 * kSecond;
constexpr int64_t kStallAfter = 2 * kSecond;
constexpr int64_t kSyncAtMostEvery = 10 * kSecond;

// One pass may open as many operations as the rings can hold, before it comes to their events.
size_t most_operations(const Settings& settings) { return std::max<size_t>(1 << 16, settings.buffer_bytes / 128); }

template <class Kind>
Kind* timer_of(const Comm* comm) {
  return comm != nullptr ? dynamic_cast<Kind*>(comm->timer.get()) : nullptr;
}

}  // namespace

std::string_view level_name(Coverage coverage) {
  if (!coverage.sees_calls()) return kLevelOff;
  if (coverage.sees_transfers()) return level_name(Level::kNetwork);
  return level_name(coverage.timer == TimerKind::kNone ? Level::kCalls : Level::kKernel);
}

std::string_view timer_name(TimerKind timer) {
  return timer == TimerKind::kNccl ? kNcclTimer : timer == TimerKind::kCuda ? kCudaTimer : kNoTimer;
}

RankTrace::RankTrace(const OutputServices& services, RankCounters& counters, NewRank rank)
    : services_(services),
      counters_(counters),
      timers_{.now = rank.header.time_ns},
      tracker_(*this, services.names, services.clock, most_operations(services.settings)),
      lines_(services, std::move(rank.header), tracker_, timers_.clock),
      losses_(counters),
      coverage_(rank.coverage),
      known_rank_(rank.known_rank),
      left_out_(rank.known_rank == kAbsent && !services.settings.ranks.ranges.empty()) {
  lines_.mute(left_out_);
}

void RankTrace::begin_pass(int64_t now, bool driver_blocked) {
  timers_.now = now;
  timers_.driver_blocked = driver_blocked;
  orders_ = counters_.orders.load(std::memory_order_relaxed);
  kernels_ = counters_.kernels.load(std::memory_order_acquire);
  tracker_.begin_pass(now, kernels_);
  lines_.begin_pass(now);
}

void RankTrace::add_comm(NewComm added) {
  Comm& comm = tracker_.add_comm(std::move(added.line), added.quirks);
  if (added.timer == TimerKind::kNccl) comm.timer = std::make_unique<StampTimer>(comm, timers_, tracker_.finished());
  if (added.timer == TimerKind::kCuda)
    comm.timer = std::make_unique<EventTimer>(timers_, services_.clock, tracker_.finished());
}

Untimed RankTrace::why_untimed() const {
  return coverage_.why_untimed != Untimed::kNo ? coverage_.why_untimed : Untimed::kMissingStamps;
}

void RankTrace::close_comm(unsigned slot) {
  Comm* closed = tracker_.comm(slot);
  if (closed == nullptr) return;
  tracker_.give_up_all(*closed, true);
  if (closed->identified) lines_.write(CommEndLine{closed->line.key, timers_.now});
  tracker_.remove(*closed);
}

void RankTrace::add(const IdentityRecord& record) {
  if (known_rank_ == kAbsent && tracker_.comm(record.header.comm) != nullptr) {
    known_rank_ = std::max<int64_t>(record.comm_rank, 0);
    left_out_ = !services_.settings.ranks.contains(known_rank_);
    lines_.mute(left_out_);
  }
  tracker_.add(record);
}

void RankTrace::add(const MarkRecord& record) {
  EventTimer* timer = timer_of<EventTimer>(tracker_.comm(record.header.comm));
  if (timer == nullptr) return;
  if (record_type(record.header.head) == RecordType::kHandOver)
    return timer->name_launch(record.header.kernel, record.launch);
  timer->note_marked(record.launch, static_cast<Untimed>(record_extra(record.header.head)));
}

void RankTrace::add(const EventReading& reading) {
  const Comm* comm = tracker_.comm(Context::slot(reading.comm_context));
  if (EventTimer* timer = timer_of<EventTimer>(comm); timer != nullptr && comm->line.context == reading.comm_context)
    timer->add(reading);
}

void RankTrace::add(const CoverageRecord& record) {
  const Coverage coverage = record.coverage;
  const bool timer_stopped = coverage.why_untimed != std::exchange(coverage_, coverage).why_untimed;
  lines_.write_coverage(
      {.time_ns = services_.clock.from_ticks(record.ticks),
       .calls = record.calls,
       .mask = static_cast<uint32_t>(coverage.mask),
       .level = std::string(level_name(coverage)),
       .timer = std::string(timer_name(coverage.timer)),
       .reason = std::string(untimed_name(timer_stopped ? coverage.why_untimed : Untimed::kMaskChanged))});
  warn_of_coverage(services_.messages, coverage);
}

void RankTrace::on_capture(const Capture& capture) {
  lines_.write_capture(capture);
  warn_of_capture(services_.messages, capture, coverage_);
}

void RankTrace::on_sign_of_graphs() {
  services_.messages.warn("graph_capture",
                          "NCCL calls seem to be captured in a CUDA graph. Without GPU times this NCCL does not "
                          "tell captures and replays from other calls, so some operations have no seq.");
}

void RankTrace::write_pending(Comm& comm) {
  const auto write_if_due = [&](Operation& op) {
    const bool due = timers_.now - op.call_ns >= kPendingAfter;
    if (due) lines_.write_pending(op);
    wants_review_soon_ |= !due;
    return due;
  };
  comm.calls.waiting().for_each(write_if_due);
  if (comm.timer == nullptr || comm.timer->size() == 0) return;
  // A host that is ahead of its GPU has every call wait its turn. While the queue moves, that is no news.
  const bool moves = timers_.now - comm.timer->progress_ns() < kPendingAfter;
  if (moves || !comm.timer->for_each_changed(write_if_due)) wants_review_soon_ = true;
}

// If the process is killed, this line shows how far its host had got.
void RankTrace::write_queued() {
  if (timers_.now / kAliveEvery == queued_ns_ / kAliveEvery) return;
  queued_ns_ = timers_.now;
  std::vector<const Operation*> newest;
  for (const auto& comm : tracker_.comms()) {
    const Operation* op = comm->newest_launched != kAbsent ? tracker_.find(comm->newest_launched) : nullptr;
    if (op == nullptr || op->announced != 0) continue;
    if (comm->timer->size() == 1 && timers_.now - op->call_ns < kPendingAfter) continue;
    newest.push_back(op);
    comm->newest_launched = kAbsent;
  }
  if (!newest.empty()) lines_.write_queued(newest);
}

void RankTrace::warn_of_stall(const Comm& comm, const Operation& op) {
  const int64_t limit = services_.settings.stall_ns;
  if (warned_of_stall_ || limit == 0 || left_out_) return;
  const OpLine line = lines_.describe(op);
  const bool started = line.state == State::kStarted;
  if (!started && !(line.state == State::kEnqueued && comm.last_end_is_unproven)) return;
  const int64_t since_ns = started ? std::max(line.start_ns, line.seen_start_ns) : comm.timer->progress_ns();
  if (since_ns < 0 || timers_.now - since_ns < limit) return;
  warned_of_stall_ = true;
  const std::string message =
      stall_warning(lines_.header(), comm, line, timers_.now - since_ns, services_.settings.dir);
  print_warning(message);
  lines_.write_note({timers_.now, "stall", message});
}

void RankTrace::write_losses(bool at_end) {
  wants_review_soon_ |= losses_.has_unreported_calls();
  for (const LostLine& line : losses_.take_lines(tracker_.gaps(), orders_, timers_.now, at_end)) {
    services_.messages.warn("ring_full",
                            "Records came faster than they could be written, and some were dropped. The trace says "
                            "which. A larger NCCL_PROFILER_BUFFER_BYTES, or a free CPU core, avoids this.");
    lines_.write(line, {line.first_order, line.last_order, line.ops});
  }
}

// A stalled rank's file is synced, so that other hosts of a shared file system see its last lines.
Batch::Ending RankTrace::ending_for(bool stuck) {
  // A rank that has fallen silent may be the one that the others wait for, so it counts as stalled too.
  const int64_t latest_ns = lines_.latest_operation_ns();
  if (!stuck && (latest_ns == 0 || timers_.now - latest_ns <= kStallAfter)) {
    synced_this_stall_ = false;
  } else if (!synced_this_stall_ && timers_.now - synced_ns_ >= kSyncAtMostEvery) {
    synced_this_stall_ = true;
    synced_ns_ = timers_.now;
    return Batch::Ending::kSynced;
  }
  // After its last communicator a process may end at any moment, and its file must still be whole for `zstd`.
  return tracker_.comms().empty() ? Batch::Ending::kWhole : Batch::Ending::kOpen;
}

void RankTrace::write_signs_of_life() {
  const int64_t now = timers_.now, latest_ns = std::max(lines_.latest_operation_ns(), began_ns_);
  const bool was_at_work = std::exchange(at_work_, !left_out_ && now - latest_ns < kIdleAfter);
  if (at_work_ != was_at_work || (at_work_ && now / kAliveEvery != alive_ns_ / kAliveEvery)) {
    lines_.write(AliveLine{now, at_work_ ? kAliveEvery : kAbsent});
    alive_ns_ = now;
  }
  if (now - heartbeat_ns_ < kHeartbeatEvery) return;
  heartbeat_ns_ = now;
  lines_.write_heartbeat({.calls = orders_, .oldest_queued = tracker_.oldest_without_line()});
}

void RankTrace::review(const std::vector<NoteLine>& notes) {
  if (losses_.look()) tracker_.records_lost();
  const bool unseen_self_send = counters_.unseen_self_send.exchange(false, std::memory_order_relaxed);
  tracker_.pass_on_finished();
  wants_review_soon_ = false;
  bool stuck = false;
  for (const auto& comm : tracker_.comms()) {
    if (unseen_self_send && comm->calls.has_captures())
      if (StampTimer* stamps = timer_of<StampTimer>(comm.get())) stamps->note_unseen_self_send();
    tracker_.review(*comm);
    write_pending(*comm);
    if (const Operation* oldest = comm->timer != nullptr ? comm->timer->oldest_running() : nullptr) {
      warn_of_stall(*comm, *oldest);
      stuck |= timers_.now - comm->timer->progress_ns() > kStallAfter;
    }
  }
  lines_.write_digest_if_due();
  write_queued();
  write_losses(false);
  for (; notes_written_ < notes.size(); ++notes_written_) lines_.write_note(notes[notes_written_]);
  write_signs_of_life();
  lines_.flush(ending_for(stuck));
}

bool RankTrace::awaits_news() const {
  return std::any_of(tracker_.comms().begin(), tracker_.comms().end(),
                     [](const auto& comm) { return comm->timer != nullptr && comm->timer->awaits_news(); });
}

void RankTrace::finish(int64_t exit_status) {
  lines_.begin_pass(timers_.now, true);
  for (const auto& comm : tracker_.comms()) tracker_.give_up_all(*comm, false);
  write_losses(true);
  lines_.write_heartbeat({.end = true, .calls = orders_, .status = exit_status});
  lines_.flush(Batch::Ending::kWhole);
  if (Journal* journal = counters_.journal.load(std::memory_order_acquire)) {
    journal->exit_status = exit_status;
    journal->complete = true;
  }
}

}  // namespace nccl_profiler
