#include "plugin/track/tracker.h"

#include <algorithm>

namespace nccl_profiler {
namespace {

constexpr size_t kMostCaptures = 1 << 16;
constexpr size_t kMostStreams = 1 << 14;

int64_t widen(uint32_t low_bits, int64_t near) {
  return near + static_cast<int32_t>(low_bits - static_cast<uint32_t>(near));
}

}  // namespace

Comm& Tracker::add_comm(CommLine line, const Quirks& quirks) {
  const unsigned slot = Context::slot(line.context);
  Comm& comm = *comms_.emplace_back(std::make_unique<Comm>(std::move(line), quirks, finished_));
  comm.kernel.reported_ns = comm.line.time_ns;
  if (slot >= by_slot_.size()) by_slot_.resize(slot + 1);
  by_slot_[slot] = &comm;
  if (quirks.identifies_comm_at_init) identify(comm);
  return comm;
}

void Tracker::identify(Comm& comm) {
  comm.line.key.comm_n = times_seen_[comm.line.key.comm]++;
  listener_.on_comm(comm);
  comm.identified = true;
}

void Tracker::add(const IdentityRecord& record) {
  Comm* named = comm(record.header.comm);
  if (named == nullptr || named->identified) return;
  named->line.key.comm = record.id;
  named->line.comm_rank = record.comm_rank;
  identify(*named);
}

void Tracker::give_up_all(Comm& comm, bool closed) {
  if (comm.timer != nullptr) {
    // An orderly destroy also discards the events that NCCL has not polled yet, but only work that was moving has
    // those.
    const bool was_moving = now_ - comm.timer->progress_ns() < 50 * kMillisecond;
    comm.timer->give_up_all(closed ? std::optional(was_moving ? State::kUnknown : State::kAborted) : std::nullopt);
  }
  comm.calls.give_up_all(closed);
  pass_on_finished();
}

void Tracker::remove(Comm& comm) {
  if (comm.calls.has_captures())
    for (Capture& capture : captures_)
      if (capture.comm == &comm) capture.comm = nullptr;
  by_slot_[Context::slot(comm.line.context)] = nullptr;
  std::erase_if(comms_, [&](const auto& other) { return other.get() == &comm; });
}

// Inlined, because copying the result in one piece would wait for the stores of its small members.
[[gnu::always_inline]] inline Arguments Tracker::arguments_of(const CallRecord& record, int32_t stack) {
  Arguments arguments{.count = record.count <= INT64_MAX ? static_cast<int64_t>(record.count) : kAbsent,
                      .tag = record.tag,
                      .root_or_peer = Names::is_p2p(record.op) ? -1 : record.root,
                      .stack = stack,
                      .op = record.op,
                      .dtype = record.dtype};
  if ((record_extra(record.header.head) & CallRecord::kAtLaunch) != 0) return arguments;
  if (record.stream != latest_stream_.first || latest_stream_.second < 0)
    latest_stream_ = {record.stream, number_of_stream(record.stream)};
  arguments.stream = latest_stream_.second;
  return arguments;
}

int32_t Tracker::number_of_stream(uint64_t stream) {
  if (const auto known = streams_.find(stream); known != streams_.end()) return known->second;
  if (streams_.size() == kMostStreams) return -1;
  return streams_.emplace(stream, static_cast<int32_t>(streams_.size())).first->second;
}

std::deque<Capture>::iterator Tracker::first_capture_from(int64_t number) {
  return std::partition_point(captures_.begin(), captures_.end(),
                              [&](const Capture& capture) { return capture.number < number; });
}

void Tracker::add_capture(Comm& comm, const CallRecord& record, int32_t stack) {
  const Capture capture{arguments_of(record, stack), static_cast<int64_t>(Handle{record.header.head}.number()),
                        clock_.from_ticks(record.ticks),
                        (record_extra(record.header.head) & CallRecord::kReplaysUnseen) != 0, &comm};
  listener_.on_capture(capture);
  captures_.insert(first_capture_from(capture.number), capture);
  if (captures_.size() > kMostCaptures) captures_.pop_front();
  comm.calls.note_capture();
}

void Tracker::make_room(Comm& wanted) {
  Comm* fullest = &wanted;
  if (wanted.open_operations() == 0)
    for (const auto& other : comms_)
      if (other->open_operations() > fullest->open_operations()) fullest = other.get();
  if (2 * fullest->calls.size() > fullest->open_operations()) {
    fullest->calls.give_up_oldest();
  } else if (fullest->open_operations() > 0) {
    fullest->timer->give_up_oldest();
  }
  pass_on_finished();
}

void Tracker::add(const CallRecord& record, int32_t stack) {
  Comm* owner = comm(record.header.comm);
  const uint8_t flags = record_extra(record.header.head);
  if ((flags & CallRecord::kCapture) != 0) {
    if (owner != nullptr) add_capture(*owner, record, stack);
    return;
  }
  const int64_t order = order_of({record.header.head});
  gaps_.see(order, now_);
  if (owner == nullptr) return;
  if (operations_.size() >= most_operations_) [[unlikely]]
    make_room(*owner);
  Operation& op = operations_.create(order);
  op.comm = owner;
  op.seq = record.seq;
  op.arguments = arguments_of(record, stack);
  op.call_ns = op.not_before_ns = clock_.from_ticks(record.ticks);
  op.active_ns = now_;
  op.thread = record.header.thread;
  op.connecting = true;
  op.never_launched = (flags & CallRecord::kNeverLaunched) != 0;
  if ((flags & CallRecord::kReplay) != 0) {
    const auto number = static_cast<int64_t>(record.stream);
    const auto capture = first_capture_from(number);
    if (capture != captures_.end() && capture->number == number) op.arguments = capture->arguments;
    op.graph = static_cast<int32_t>(number & INT32_MAX);
  } else if ((flags & CallRecord::kAtLaunch) != 0) {
    op.not_before_ns = kAbsent;
  }
  owner->calls.add(op, (flags & CallRecord::kAtLaunch) == 0);
}

void Tracker::join_kernel(Operation& op) {
  auto& kernel = op.comm->kernel;
  if (op.kernel != kernel.number) kernel = {op.kernel, op.call_ns, kernel.reported_ns};
  if (op.not_before_ns == kAbsent) op.not_before_ns = kernel.previous_reported_ns;
  op.may_end_early = may_end_early(op);
}

bool Tracker::may_end_early(const Operation& op) {
  const EndBarriers barriers = op.comm->quirks.end_barriers;
  if (!op.is_p2p())
    return collective_may_end_early(barriers, names_.text(op.arguments.op), names_.text(op.algo), op.symmetric);
  int64_t& first_order = op.comm->kernel.first_p2p_order;
  if (first_order == kAbsent) first_order = op.order;
  if (barriers.after_p2p || first_order == op.order) return false;
  if (Operation* first = find(first_order)) first->may_end_early = true;  // it was not alone after all
  return true;
}

void Tracker::add(const LaunchRecord& record) {
  Operation* found = find(order_of({record.header.head}));
  if (found == nullptr || found->stage() != Stage::kCalled) return;
  Operation& op = *found;
  Comm& owner = *op.comm;
  const uint8_t flags = record_extra(record.header.head);
  op.kernel = widen(record.header.kernel, kernels_);
  if (record.seq != kAbsent) op.seq = record.seq;
  if (op.is_p2p()) op.arguments.root_or_peer = record.peer;
  op.algo = record.algo;
  op.proto = record.proto;
  op.variant = record.variant;
  op.channels = record.channels;
  op.symmetric = (flags & LaunchRecord::kSymmetric) != 0;
  op.seems_captured = (flags & LaunchRecord::kSeemsCaptured) != 0;
  op.follows_eager_call = (flags & LaunchRecord::kAfterEagerCall) != 0;
  owner.calls.note_launch(op, record.header.thread);
  join_kernel(op);
  op.connecting = op.overtaken = false;
  op.state = State::kUnknown;
  op.active_ns = now_;

  const bool has_timer = (flags & LaunchRecord::kNoTimer) == 0 && owner.timer != nullptr;
  if (has_timer && (flags & LaunchRecord::kCopyEngine) == 0) [[likely]] {
    owner.newest_launched = std::max(owner.newest_launched, op.order);
    owner.timer->launch(op);
  } else {
    if (op.seems_captured) listener_.on_sign_of_graphs();
    op.untimed = has_timer ? Untimed::kNoKernelEvents : listener_.why_untimed();
    finished_.push_back(op);
  }
  pass_on_some_finished();
}

void Tracker::add(const ReturnRecord& record) {
  const int64_t first_ns = clock_.from_ticks(record.first_ticks);
  for (const auto& comm : comms_)
    if (comm->calls.size() > 0)
      comm->calls.group_returned(record.header.thread, first_ns, record_extra(record.header.head), now_);
  pass_on_some_finished();
}

void Tracker::records_lost() {
  for (const auto& comm : comms_) {
    comm->calls.records_lost();
    if (comm->timer != nullptr) comm->timer->records_lost();
  }
}

void Tracker::review(Comm& comm) {
  comm.calls.review(now_);
  if (comm.timer != nullptr) comm.timer->review();
  pass_on_finished();
}

void Tracker::pass_on_finished() {
  while (Operation* op = finished_.front()) {
    if (op->kernel != kAbsent) op->comm->last_end_is_unproven = is_lower_bound(op->untimed);
    OperationList::unlink(*op);
    listener_.on_finished(*op);
    operations_.erase(*op);
  }
}

}  // namespace nccl_profiler
