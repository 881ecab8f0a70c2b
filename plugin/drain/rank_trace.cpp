#include "plugin/drain/rank_trace.h"

#include <algorithm>

#include "plugin/setup/identity.h"

namespace nccl_profiler {
namespace {

constexpr size_t kMostOperations = 1 << 16;
constexpr size_t kMostCaptures = 1 << 16;
constexpr size_t kMostStreams = 1 << 14;

std::string random_src() {
  std::string src;
  for (uint64_t bits = random_bits(); src.size() < 10; bits /= 32) src += "abcdefghijkmnpqrstuvwxyz23456789"[bits % 32];
  return src;
}

int64_t widen(uint32_t low_bits, int64_t near) {
  return near + static_cast<int32_t>(low_bits - static_cast<uint32_t>(near));
}

}  // namespace

RankTrace::RankTrace(const Services& services, unsigned rank, HeaderLine header, int64_t known_rank)
    : services_(services),
      counters_(services.recorder.ranks[rank]),
      header_(std::move(header)),
      known_rank_(known_rank),
      left_out_(known_rank == kAbsent && !services.settings.ranks.ranges.empty()),
      stream_(services.settings, services.messages, services.writer, services.recorder.pool, header_, random_src()),
      stamps_(static_cast<int>(header_.abi), gpu_clock_, finished_),
      calls_(finished_),
      lines_(services.recorder.names, gpu_clock_),
      now_(header_.time_ns) {}

void RankTrace::begin_pass(int64_t now) {
  now_ = now;
  stamps_.set_time(now);
  stream_.update(now);
  orders_ = counters_.orders.load(std::memory_order_relaxed);
  kernels_ = counters_.kernels.load(std::memory_order_acquire);
}

void RankTrace::add_comm(CommLine line) {
  const unsigned slot = Context::slot(line.context);
  Comm& comm = *comms_.emplace_back(std::make_unique<Comm>());
  comm.line = std::move(line);
  comm.latest_kernel_ns = comm.line.time_ns;
  if (slot >= by_slot_.size()) by_slot_.resize(slot + 1);
  by_slot_[slot] = &comm;
  if (header_.abi >= 4) identify(comm, comm.line.time_ns);
}

void RankTrace::identify(Comm& comm, int64_t time_ns) {
  comm.line.key.comm_n = times_seen_[comm.line.key.comm]++;
  comm.line.time_ns = time_ns;
  write(comm.line);
  comm.identified = true;
}

void RankTrace::add(const IdentityRecord& record) {
  Comm* named = comm(record.header.comm);
  if (named == nullptr || named->identified) return;
  if (known_rank_ == kAbsent) {
    known_rank_ = std::max<int64_t>(record.comm_rank, 0);
    left_out_ = !services_.settings.ranks.contains(known_rank_);
  }
  named->line.key.comm = record.id;
  named->line.comm_rank = record.comm_rank;
  identify(*named, named->line.time_ns);
}

void RankTrace::close_comm(unsigned slot) {
  Comm* closed = comm(slot);
  if (closed == nullptr) return;
  cut_short(*closed, true);
  if (closed->identified) write(CommEndLine{closed->line.key, now_});
  if (closed->has_captures)
    for (Capture& capture : captures_)
      if (capture.comm == closed) capture.comm = nullptr;
  by_slot_[slot] = nullptr;
  std::erase_if(comms_, [&](const auto& other) { return other.get() == closed; });
}

void RankTrace::cut_short(Comm& comm, bool closed) {
  // An orderly destroy also discards the events that NCCL has not polled yet, but only work that was moving has those.
  const bool was_moving = now_ - comm.progress_ns < 50 * kMillisecond;
  std::optional<State> state;
  if (closed) state = was_moving ? State::kUnknown : State::kAborted;
  stamps_.cut_short(comm, state);
  comm.called.for_each([&](Operation& op) { calls_.cut_short(op, closed); });
  write_finished();
  comm.followers.for_each([&](Operation& op) {
    op.untimed = Untimed::kNoKernelEvents;
    write_operation(op);
  });
}

Arguments RankTrace::arguments_of(const CallRecord& record) {
  Arguments arguments{.count = record.count <= INT64_MAX ? static_cast<int64_t>(record.count) : kAbsent,
                      .tag = record.tag,
                      .root_or_peer = Names::is_p2p(record.op) ? -1 : record.root,
                      .op = record.op,
                      .dtype = record.dtype};
  if ((record_extra(record.header.head) & CallRecord::kAtLaunch) != 0) return arguments;
  if (const auto known = streams_.find(record.stream); known != streams_.end()) {
    arguments.stream = known->second;
  } else if (streams_.size() < kMostStreams) {
    arguments.stream = static_cast<int32_t>(streams_.size());
    streams_.emplace(record.stream, arguments.stream);
  }
  return arguments;
}

void RankTrace::add_capture(Comm& comm, const CallRecord& record) {
  const Capture capture{arguments_of(record), static_cast<int64_t>(Handle{record.header.head}.number()),
                        services_.clock.from_ticks(record.ticks), &comm};
  write(lines_.capture(comm, capture.arguments, capture.number, capture.call_ns));
  const auto place = std::partition_point(captures_.begin(), captures_.end(),
                                          [&](const Capture& other) { return other.number < capture.number; });
  captures_.insert(place, capture);
  if (captures_.size() > kMostCaptures) captures_.pop_front();
  comm.has_captures = comm.may_miscount = true;
  std::string message = "NCCL calls are being captured in a CUDA graph. ";
  if (services_.recorder.kernel_events != KernelEvents::kOn) {
    message += "Its replays cannot be seen without kernel events, which NCCL_PROFILER_LEVEL=kernel turns on.";
  } else {
    message +=
        "To report GPU times, NCCL adds a host node before each of its kernels, which slows replays. "
        "NCCL_PROFILER_LEVEL=calls avoids that, but cannot see replays.";
    // The graph keeps its kernel events, so turning them off at the Broadcast comes too late for it.
    if (services_.recorder.broadcast_is_unreported)
      message +=
          " If the job also calls Broadcast, set NCCL_ALLGATHERV_ENABLE=0 on all ranks, or this NCCL may hang or crash "
          "when it destroys the communicator.";
  }
  services_.messages.warn("graph_capture", message);
}

void RankTrace::make_room(Comm& wanted) {
  Comm* fullest = &wanted;
  const auto open = [](const Comm& comm) { return comm.running.size() + comm.called.size() + comm.repairing.size(); };
  if (open(wanted) == 0)
    for (const auto& other : comms_)
      if (open(*other) > open(*fullest)) fullest = other.get();
  if (Operation* op = fullest->repairing.front()) {
    op->untimed = Untimed::kAfterSelfSend;
    finished_.push_back(*op);
  } else if (fullest->called.size() > fullest->running.size()) {
    calls_.cut_short(*fullest->called.front(), false);
  } else if (!fullest->running.empty()) {
    stamps_.cut_short(*fullest->running.front(), State::kUnknown);
  }
  write_finished();
}

void RankTrace::add(const CallRecord& record) {
  Comm* owner = comm(record.header.comm);
  const uint8_t flags = record_extra(record.header.head);
  if ((flags & CallRecord::kCapture) != 0) {
    if (owner != nullptr) add_capture(*owner, record);
    return;
  }
  const int64_t order = order_of({record.header.head});
  gaps_.see(order, now_);
  if (owner == nullptr) return;
  // One pass may open as many operations as the rings can hold, before it comes to their events.
  if (operations_.size() >= kMostOperations && operations_.size() >= services_.settings.buffer_bytes / 128) [[unlikely]]
    make_room(*owner);
  Operation& op = operations_.create(order);
  op.comm = owner;
  op.seq = record.seq;
  op.arguments = arguments_of(record);
  op.call_ns = op.not_before_ns = services_.clock.from_ticks(record.ticks);
  op.active_ns = now_;
  op.thread = record.header.thread;
  op.connecting = true;
  op.never_launched = (flags & CallRecord::kNeverLaunched) != 0;
  if ((flags & CallRecord::kReplay) != 0) {
    const auto number = static_cast<int64_t>(record.stream);
    const auto capture = std::partition_point(captures_.begin(), captures_.end(),
                                              [&](const Capture& other) { return other.number < number; });
    if (capture != captures_.end() && capture->number == number) op.arguments = capture->arguments;
    op.graph = static_cast<int32_t>(number & INT32_MAX);
  } else if ((flags & CallRecord::kAtLaunch) != 0) {
    op.not_before_ns = kAbsent;
  } else {
    owner->latest_called_order = std::max(owner->latest_called_order, order);
  }
  owner->called.push_back(op);
}

void RankTrace::add(const LaunchRecord& record) {
  Operation* found = find(order_of({record.header.head}));
  if (found == nullptr || found->list != &found->comm->called) return;
  Operation& op = *found;
  Comm& owner = *op.comm;
  op.kernel = widen(record.header.kernel, kernels_);
  if (op.kernel != owner.latest_kernel) {
    owner.previous_kernel_ns = owner.latest_kernel_ns;
    owner.latest_kernel_ns = op.call_ns;
    owner.latest_kernel = op.kernel;
  }
  if (op.not_before_ns == kAbsent) op.not_before_ns = owner.previous_kernel_ns;
  if (op.graph < 0) owner.latest_launched_order = std::max(owner.latest_launched_order, op.order);
  if (op.graph < 0 && !op.returned && op.thread == record.header.thread) owner.launches_in_place = true;
  if (record.seq != kAbsent) op.seq = record.seq;
  if (op.is_p2p()) {
    op.arguments.root_or_peer = record.peer;
    if (record.peer == owner.line.comm_rank && op.seq != kAbsent) {
      const bool receive = op.arguments.op == Names::kRecv;
      op.seq += owner.in_place_self_calls[receive];
      owner.next_self_seq[receive] = op.seq + 1;
    }
  }
  op.algo = record.algo;
  op.proto = record.proto;
  op.variant = record.variant;
  op.channels = record.channels;
  op.connecting = op.overtaken = false;
  op.state = State::kUnknown;
  op.active_ns = now_;
  route_launch(op, record_extra(record.header.head));
  write_some_finished();
}

void RankTrace::route_launch(Operation& op, uint8_t flags) {
  Comm& owner = *op.comm;
  if (flags == 0 && header_.abi >= 3) [[likely]]
    return stamps_.launch(op);
  if ((flags & LaunchRecord::kRepeatsSeq) != 0)
    services_.messages.warn("graph_capture",
                            "NCCL calls seem to be captured in a CUDA graph. Without kernel events this NCCL does not "
                            "tell captures and replays from other calls, so some operations have no seq.");
  if ((flags & LaunchRecord::kAfterEagerCall) != 0 && header_.abi <= 6)
    stamps_.condemn(owner, op.kernel, Untimed::kAfterGraphReplay);
  const bool symmetric = (flags & LaunchRecord::kSymmetric) != 0;
  if ((flags & LaunchRecord::kKernelEventsOff) != 0) {
    const bool by_broadcast = services_.recorder.kernel_events == KernelEvents::kOffSinceBroadcast;
    op.untimed = by_broadcast ? Untimed::kAfterBroadcast : Untimed::kLevelCalls;
  } else if (header_.abi < 3) {
    op.untimed = Untimed::kOldNccl;
  } else if ((flags & LaunchRecord::kCopyEngine) != 0 || (symmetric && op.graph >= 0)) {
    op.untimed = Untimed::kNoKernelEvents;
  } else if (symmetric && op.channels == 0) {
    // All events of a symmetric kernel go to its first operation.
    const Operation* leader = owner.running.back();
    if (leader != nullptr && leader->symmetric_leader && leader->kernel == op.kernel)
      return owner.followers.push_back(op);
    op.untimed = Untimed::kNoKernelEvents;
  } else {
    op.symmetric_leader = symmetric;
    return stamps_.launch(op);
  }
  finished_.push_back(op);
}

void RankTrace::add(const ReturnRecord& record) {
  const int64_t first_ns = services_.clock.from_ticks(record.first_ticks);
  for (const auto& comm : comms_)
    if (!comm->called.empty())
      calls_.group_returned(*comm, record.header.thread, first_ns, record_extra(record.header.head), now_);
  write_some_finished();
}

void RankTrace::note_dropped_records() {
  const int64_t dropped = counters_.dropped_records.load(std::memory_order_relaxed);
  if (dropped == dropped_records_) return;
  unreported_records_ += dropped - dropped_records_;
  dropped_records_ = dropped;
  for (const auto& comm : comms_) stamps_.records_lost(*comm);
}

bool RankTrace::awaits_events() const {
  return std::any_of(comms_.begin(), comms_.end(), [&](const auto& comm) { return stamps_.awaits_events(*comm); });
}

}  // namespace nccl_profiler
