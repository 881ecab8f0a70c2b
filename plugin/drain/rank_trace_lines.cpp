#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <utility>

#include "plugin/drain/rank_trace.h"

namespace nccl_profiler {
namespace {

constexpr int64_t kPendingAfter = 50 * kMillisecond;
constexpr int64_t kHeartbeatEvery = 900 * kMillisecond;
constexpr int64_t kStallAfter = 2 * kSecond;
constexpr int64_t kSyncAtMostEvery = 10 * kSecond;

uint8_t announcement(const Operation& op, State state) {
  return 1 + (static_cast<uint8_t>(state) << 2 | op.connecting << 1 | (op.kernel != kAbsent));
}

}  // namespace

void RankTrace::begin_part() {
  header_.part = stream_.begin_part();
  if (header_.part > 0) header_.time_ns = now_;
  header_.mono_ns = services_.clock.to_monotonic(header_.time_ns);
  stream_.append(header_);
  for (const auto& comm : comms_)
    if (comm->identified) stream_.append(comm->line);
  for (const Capture& capture : captures_)
    if (capture.comm != nullptr)
      stream_.append(lines_.capture(*capture.comm, capture.arguments, capture.number, capture.call_ns));
  for (const NoteLine& note : own_notes_) stream_.append(note);
  if (gpu_clock_.mapping().gpu_ns != kAbsent) stream_.append(clock_line());
  for (const auto& comm : comms_)
    comm->for_each_operation([&](const Operation& op) {
      if (op.announced != 0 && op.list != &comm->held) stream_.append(lines_.pending(op, stamps_.state_of(op)));
    });
  stream_.end_preamble();
}

void RankTrace::add(const NoteLine& line) {
  write(line);
  own_notes_.push_back(line);
}

ClockLine RankTrace::clock_line() const {
  ClockLine line = gpu_clock_.mapping();
  line.mono_ns = services_.clock.to_monotonic(line.time_ns);
  line.unix_ns = line.time_ns + clock_ns(CLOCK_REALTIME) - services_.clock.now();
  return line;
}

void RankTrace::refresh_clock(int64_t stamp) {
  if (gpu_clock_.refresh(stamp)) write(clock_line());
}

void RankTrace::write_finished() {
  while (Operation* op = finished_.front()) {
    if (op->symmetric_leader) {
      op->comm->followers.for_each([&](Operation& follower) {
        if (follower.kernel != op->kernel) return;
        follower.trusted = op->trusted;
        follower.untimed = op->untimed;
        follower.state = op->state;
        finished_.push_back(follower);
      });
    }
    write_operation(*op);
  }
}

void RankTrace::write_operation(Operation& op) {
  OperationList::unlink(op);
  if (op.untimed == Untimed::kNo) {
    refresh_clock(op.trusted.end);
    if (gpu_clock_.mapping().gpu_ns == kAbsent || op.trusted.end < op.trusted.start) op.untimed = Untimed::kBadStamps;
  }
  write(lines_.finished(op), {op.order, op.order, 1});
  operations_.erase(op);
  written_ns_ = now_;
}

void RankTrace::announce(Operation& op) {
  const State state = stamps_.state_of(op);
  if (op.announced == announcement(op, state)) return;
  if (state == State::kStarted && op.untimed == Untimed::kNo && op.trusted.has_start()) {
    gpu_clock_.observe_call(op.trusted.start, op.not_before_ns);
    refresh_clock(op.trusted.start);
  }
  write(lines_.pending(op, state));
  op.announced = announcement(op, state);
  written_ns_ = now_;
}

void RankTrace::announce(Comm& comm) {
  const auto announce_if_due = [&](Operation& op) {
    const bool due = now_ - op.call_ns >= kPendingAfter;
    if (due) announce(op);
    has_timers_ |= !due;
    return due;
  };
  for (const OperationList* list : {&comm.repairing, &comm.followers, &comm.called}) list->for_each(announce_if_due);
  comm.for_each_eventful(announce_if_due);
  const Operation* latest = find(comm.announced_order);
  Operation* op = latest != nullptr && latest->list == &comm.running ? latest->next : comm.running.front();
  for (; op != nullptr && announce_if_due(*op); op = op->next) comm.announced_order = op->order;
  has_timers_ |= !comm.held.empty();
}

void RankTrace::warn_of_stall(const Operation& op) {
  const int64_t limit = services_.settings.stall_ns;
  if (stalled_ || limit == 0 || left_out_ || stamps_.state_of(op) != State::kStarted) return;
  const OpLine line = lines_.pending(op, State::kStarted);
  const int64_t running_ns = now_ - std::max(line.start_ns, line.seen_start_ns);
  if (running_ns < limit) return;
  stalled_ = true;
  char comm[24], seconds[24];
  snprintf(comm, sizeof comm, "0x%016" PRIx64, line.key.comm);
  snprintf(seconds, sizeof seconds, "%" PRId64 ".%" PRId64, running_ns / kSecond, running_ns * 10 / kSecond % 10);
  std::string message =
      header_.rank >= 0 ? "Rank " + std::to_string(header_.rank) : "Process " + std::to_string(header_.pid);
  message += " on " + shell_word(header_.node) + ": " + shell_word(line.op);
  if (line.peer >= 0) message += " with comm rank " + std::to_string(line.peer);
  message +=
      " (seq " + std::to_string(line.seq) + ", count " + std::to_string(line.count) + ") on communicator " + comm;
  if (!op.comm->line.name.empty()) message += ' ' + quoted(op.comm->line.name);
  message += std::string(" has been on the GPU for ") + seconds + " s. To find the cause, run: nccl-profiler doctor " +
             shell_word(services_.settings.dir);
  print_warning(message);
  add(NoteLine{now_, "stall", message});
}

void RankTrace::write_losses(bool at_end) {
  const int64_t unreported_ops = counters_.dropped_ops.load(std::memory_order_relaxed) - reported_ops_;
  std::vector<OrderGaps::Gap> gaps;
  if (unreported_ops > 0) {
    gaps_.reach(orders_, now_);
    // A gap may also be a call that its thread is about to publish, unless the callbacks' count accounts for them all.
    const bool all_lost = at_end || gaps_.missing() == unreported_ops;
    gaps = gaps_.take(all_lost ? now_ : now_ - kPendingAfter);
    has_timers_ = true;
  }
  if (gaps.empty() && unreported_records_ == 0) return;
  services_.messages.warn("ring_full",
                          "Records came faster than they could be written, and some were dropped. The trace says "
                          "which. A larger NCCL_PROFILER_BUFFER_BYTES, or a free CPU core, avoids this.");
  LostLine line{.records = std::exchange(unreported_records_, 0), .time_ns = now_, .reason = "ring_full"};
  if (gaps.empty()) write(line);
  for (const OrderGaps::Gap& gap : gaps) {
    line.first_order = gap.first;
    line.last_order = gap.last;
    line.ops = gap.last - gap.first + 1;
    reported_ops_ += line.ops;
    write(line, {gap.first, gap.last, line.ops});
    line.records = 0;
  }
}

void RankTrace::write_heartbeat(bool end) {
  heartbeat_ns_ = now_;
  write(HeartbeatLine{end, now_, now_ + clock_ns(CLOCK_REALTIME) - services_.clock.now(), orders_});
}

void RankTrace::review() {
  note_dropped_records();
  const bool unseen_self_send = counters_.unseen_self_send.exchange(false, std::memory_order_relaxed);
  write_finished();
  has_timers_ = false;
  bool stuck = false;
  for (const auto& comm : comms_) {
    if (unseen_self_send && comm->has_captures && header_.abi <= 6)
      stamps_.condemn(*comm, comm->latest_kernel + 1, Untimed::kAfterSelfSend);
    if (!comm->has_operations() && comm->ledger == nullptr) continue;
    calls_.review(*comm, now_);
    stamps_.review(*comm);
    write_finished();
    announce(*comm);
    for (Operation* op = comm->running.front(); op != nullptr && op->started != 0; op = op->next) warn_of_stall(*op);
    stuck |= !comm->running.empty() && now_ - comm->progress_ns > kStallAfter;
  }
  write_losses(false);
  for (; notes_written_ < services_.notes.size(); ++notes_written_) add(services_.notes[notes_written_]);
  if (now_ - heartbeat_ns_ >= kHeartbeatEvery) write_heartbeat(false);

  // A rank that has fallen silent may be the one that the others wait for, so it counts as stalled too.
  stuck |= written_ns_ != 0 && now_ - written_ns_ > kStallAfter;
  if (!stuck) synced_this_stall_ = false;
  const bool sync = stuck && !synced_this_stall_ && now_ - synced_ns_ >= kSyncAtMostEvery;
  if (sync) {
    synced_this_stall_ = true;
    synced_ns_ = now_;
  }
  stream_.flush(sync ? Batch::Ending::kSynced : Batch::Ending::kOpen);
}

void RankTrace::finish() {
  stream_.update(now_, true);
  for (const auto& comm : comms_) cut_short(*comm, false);
  write_losses(true);
  write_heartbeat(true);
  stream_.flush(Batch::Ending::kWhole);
}

}  // namespace nccl_profiler
