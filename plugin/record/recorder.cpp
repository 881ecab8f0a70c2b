#include "plugin/record/recorder.h"

#include <bit>
#include <new>

#include "nccl_profiler/nccl_abi.h"

namespace nccl_profiler {
namespace {

constexpr auto kRelaxed = std::memory_order_relaxed;

template <class Record>
uint64_t* end_of(Record* record) {
  return reinterpret_cast<uint64_t*>(record + 1);
}

// For the rarer records. The common ones are built in place, which spares the CPU a stalled copy.
template <class Record>
bool push(Ring& ring, const Record& record, Priority priority) {
  uint64_t* at = ring.reserve(kWords<Record>, priority);
  if (at != nullptr) ring.publish(end_of(new (at) Record(record)));
  return at != nullptr;
}

CallHeader header_of(uint64_t head, int64_t kernel, uint64_t context, const Producer& producer) {
  return {head, static_cast<uint32_t>(kernel), static_cast<uint16_t>(Context::slot(context)), producer.index};
}

uint64_t op_bit(NameId op) { return uint64_t{1} << op % 64; }

void count_drop(RankCounters& counters, bool whole_op) {
  if (whole_op) counters.dropped_ops.fetch_add(1, kRelaxed);
  counters.dropped_records.fetch_add(1, kRelaxed);
}

}  // namespace

Recorder::Recorder(size_t most_buffer_bytes, uint64_t random)
    : context_salt(Context::make(random >> 12, 0, 0)), pool(most_buffer_bytes), salt_(Handle::make_salt(random)) {}

void Recorder::stop_kernel_events(KernelEvents why) {
  KernelEvents on = KernelEvents::kOn;
  kernel_events.compare_exchange_strong(on, why);
  if (int* bits = mask.load()) std::atomic_ref(*bits).fetch_and(~abi::kKernelCh);
}

Handle Recorder::begin_group(int depth) {
  Producer* producer = producers.get();
  if (producer == nullptr) return {};
  producer->group = {.open = true, .lone_call = depth == 1};
  return Handle::make(salt_, Handle::kGroup);
}

void Recorder::end_group() {
  Producer* producer = producers.get();
  if (producer == nullptr || !producer->group.open) return;
  Producer::Group& group = producer->group;
  group.open = false;
  if (group.unlaunched <= 0) [[likely]]
    return;
  uint8_t flags = group.lone_call ? ReturnRecord::kLoneCall : 0;
  if (group.kernels > group.hand_overs) {
    flags |= ReturnRecord::kHandOverDeferred;
  } else if (group.hand_overs > 0) {
    flags |= ReturnRecord::kAllHandedOver;
  }
  for (uint64_t left = group.ranks; left != 0; left &= left - 1) {
    const unsigned rank = std::countr_zero(left);
    const uint64_t head = record_head(RecordType::kReturn, Handle::payload(rank, 0, 0), flags);
    const ReturnRecord record{header_of(head, ranks[rank].kernels.load(kRelaxed), 0, *producer), group.first_ticks};
    if (!push(producer->calls, record, Priority::kCompletion)) ranks[rank].dropped_records.fetch_add(1, kRelaxed);
  }
}

// If NCCL loses count of the GPU's items, its polling waits for stamps that never come, and ncclCommDestroy hangs or
// crashes. On 2.29 and 2.30 that takes a captured Broadcast, several roots in one group, or a count that is off
// already.
bool Recorder::spoils_stamps(CommSlot& comm, const CallEvent& broadcast) {
  if (every_broadcast_spoils_stamps.load(kRelaxed) || broadcast.captured || comm.may_be_shifted.load(kRelaxed))
    return true;
  // The end of a nested group is reported as the end of all, so only a lone call or a launch proves that one is over.
  const Producer* producer = producers.get();
  const bool lone = producer != nullptr && producer->group.lone_call;
  const int64_t earlier_root = comm.grouped_broadcast_root.exchange(lone ? -1 : broadcast.root, kRelaxed);
  return !lone && earlier_root >= 0 && earlier_root != broadcast.root;
}

Handle Recorder::call(uint64_t context, const CallEvent& event) {
  CommSlot* comm = find_comm(context);
  if (comm == nullptr) return {};
  if (event.captured) comm->may_be_shifted.store(true, kRelaxed);
  const NameId op = names.id(event.op);
  const bool unreported = op == Names::kBroadcast && broadcast_is_unreported.load(kRelaxed);
  if (unreported && spoils_stamps(*comm, event)) stop_kernel_events(KernelEvents::kOffSinceBroadcast);
  // Not null even so: NCCL numbers captured collectives only for a plugin that takes them, and RAS compares ranks.
  const Handle ignored = Handle::make(salt_, Handle::kCall, Handle::payload(0, Handle::kIgnored, 0));
  Producer* producer = comm->recorded.load(kRelaxed) ? producers.get() : nullptr;
  if (producer == nullptr) return ignored;

  const unsigned rank = comm->rank.load(kRelaxed);
  RankCounters& counters = ranks[rank];
  comm->latest_call_eager.store(!event.captured, kRelaxed);
  int64_t number = 0, seq = kAbsent;
  unsigned detail = 0;
  if (event.captured) [[unlikely]] {
    number = counters.captures.fetch_add(1, kRelaxed);
    // Without kernel events only the ranks that use the network see replays, so none may count them.
    const bool replays_seen = kernel_events.load(kRelaxed) == KernelEvents::kOn;
    if (replays_seen) comm->captured_ops.fetch_or(op_bit(op), kRelaxed);
    detail = Handle::kCaptured | (replays_seen ? 0 : unsigned{Handle::kIgnored});
  } else {
    number = counters.orders.fetch_add(1, kRelaxed);
    // A number taken here also serves a call that NCCL never launches. But replays take theirs on another thread, and
    // only launches come in the same order on all ranks, so after a capture the number waits for the launch.
    if (!Names::is_p2p(op) && (unreported || (comm->captured_ops.load(kRelaxed) & op_bit(op)) == 0)) {
      seq = comm->seq[op].take();
      detail = Handle::kNumbered;
    }
  }

  uint64_t* at = producer->calls.reserve(kWords<CallRecord>, event.captured ? Priority::kCompletion : Priority::kCall);
  if (at == nullptr) [[unlikely]] {
    count_drop(counters, !event.captured);
    if (!event.captured) detail |= Handle::kIgnored;
    return Handle::make(salt_, Handle::kCall, Handle::payload(rank, detail, number));
  }
  const uint8_t flags = event.captured ? CallRecord::kCapture : unreported ? CallRecord::kNeverLaunched : 0;
  const uint64_t head = record_head(RecordType::kCall, Handle::payload(rank, 0, number), flags);
  const uint64_t ticks = read_ticks(cpu_counter);
  producer->calls.publish(
      end_of(new (at) CallRecord{.header = header_of(head, counters.kernels.load(kRelaxed), context, *producer),
                                 .ticks = ticks,
                                 .count = event.count,
                                 .stream = reinterpret_cast<uintptr_t>(event.stream),
                                 .tag = event.tag,
                                 .seq = seq,
                                 .root = event.root,
                                 .op = op,
                                 .dtype = names.id(event.dtype)}));
  if (!event.captured) {
    Producer::Group& group = producer->group;
    if (group.ranks == 0) group.first_ticks = ticks;
    group.ranks |= uint64_t{1} << rank;
    ++group.unlaunched;
  }
  return Handle::make(salt_, Handle::kCall, Handle::payload(rank, detail, number));
}

void Recorder::kernel_launched() {
  if (Producer* producer = producers.get()) producer->group.kernels += producer->group.open;
}

void Recorder::begin_hand_over(bool repeated) {
  Producer* producer = producers.get();
  if (producer == nullptr) return;
  producer->group.hand_overs += producer->group.open;
  producer->kernel_rank = UINT8_MAX;
  producer->repeats_plan = repeated;
}

void Recorder::identify(uint64_t context, uint64_t id, int comm_rank) {
  CommSlot* comm = find_comm(context);
  if (comm == nullptr || comm->identified.load(kRelaxed) || !comm->recorded.load(kRelaxed)) return;
  Producer* producer = producers.get();
  if (producer == nullptr) return;
  const unsigned rank = comm->rank.load(kRelaxed);
  const uint64_t head = record_head(RecordType::kIdentity, Handle::payload(rank, 0, 0));
  const IdentityRecord record{header_of(head, ranks[rank].kernels.load(kRelaxed), context, *producer), id, comm_rank};
  comm->identified.store(push(producer->calls, record, Priority::kCompletion), kRelaxed);
}

int64_t Recorder::number_launch(CommSlot& comm, const LaunchEvent& event, uint8_t& flags) {
  const NameId op = names.id(event.op);
  if (Names::is_p2p(op)) {
    const auto peer = static_cast<uint32_t>(event.root_or_peer);
    if (peer >= comm.peers.load(std::memory_order_acquire)) return kAbsent;
    return comm.p2p_seq.load(std::memory_order_acquire)[2 * peer + (op == Names::kRecv)].take();
  }
  // The copy engine is launched at once, ahead of replays that are still queued, so no number would hold on all ranks.
  if ((flags & LaunchRecord::kCopyEngine) != 0) return kAbsent;
  if (event.nccl_seq < 0) return comm.seq[op].take();
  if (event.nccl_seq < comm.seq[op].peek()) {
    flags |= LaunchRecord::kRepeatsSeq;
    return kAbsent;
  }
  comm.seq[op].set(event.nccl_seq + 1);
  return event.nccl_seq;
}

Handle Recorder::launch(uint64_t context, Handle parent, const LaunchEvent& event) {
  CommSlot* comm = find_comm(context);
  if (comm == nullptr) return {};
  comm->used.store(true, kRelaxed);
  if (event.p2p && event.root_or_peer == comm->comm_rank.load(kRelaxed)) comm->may_be_shifted.store(true, kRelaxed);
  Producer* producer = producers.get();
  if (producer == nullptr) return {};
  if (producer->group.open) comm->grouped_broadcast_root.store(-1, kRelaxed);
  if (!comm->recorded.load(kRelaxed)) return {};
  const unsigned rank = comm->rank.load(kRelaxed);
  RankCounters& counters = ranks[rank];
  const bool called = owns(parent, Handle::kCall) && parent.rank() == rank;
  const unsigned detail = called ? parent.detail() : 0;
  const bool replay = (detail & Handle::kCaptured) != 0;
  if (replay && (detail & Handle::kIgnored) != 0) return {};
  if (replay && producer->group.open) {
    // Still at the capture, where NCCL reports a plan that gives its background threads no work.
    if (event.p2p) counters.unseen_self_send.store(true, kRelaxed);
    return {};
  }

  uint8_t flags = event.flags;
  if (kernel_events.load(kRelaxed) != KernelEvents::kOn) flags |= LaunchRecord::kKernelEventsOff;
  if (producer->repeats_plan || (replay && comm->latest_call_eager.load(kRelaxed)))
    flags |= LaunchRecord::kAfterEagerCall;
  const int64_t seq = (detail & Handle::kNumbered) != 0 ? kAbsent : number_launch(*comm, event, flags);
  if (producer->kernel_rank != rank || (flags & LaunchRecord::kCopyEngine) != 0) {
    // Release: the drain reads this counter to learn which launches, and calls before them, it can see.
    producer->kernel = counters.kernels.fetch_add(1, std::memory_order_acq_rel);
    producer->kernel_rank = rank;
  }
  if ((detail & Handle::kIgnored) != 0) return {};

  const bool has_order = called && !replay;
  const uint64_t payload =
      Handle::payload(rank, 0, has_order ? parent.number() : counters.orders.fetch_add(1, kRelaxed));
  uint64_t* at = has_order ? producer->calls.reserve(kWords<LaunchRecord>, Priority::kCompletion)
                           : producer->calls.reserve(kWords<CallRecord> + kWords<LaunchRecord>, Priority::kCall);
  if (at == nullptr) [[unlikely]] {
    count_drop(counters, !has_order);
    return {};
  }
  if (has_order) {
    producer->group.unlaunched -= producer->group.open;
  } else {
    const uint8_t call_flags = CallRecord::kAtLaunch | (replay ? CallRecord::kReplay : 0);
    const uint64_t head = record_head(RecordType::kCall, payload, call_flags);
    at = end_of(new (at) CallRecord{.header = header_of(head, producer->kernel, context, *producer),
                                    .ticks = read_ticks(cpu_counter),
                                    .count = event.count,
                                    .stream = parent.number(),
                                    .tag = event.tag,
                                    .seq = kAbsent,
                                    .root = event.root_or_peer,
                                    .op = names.id(event.op),
                                    .dtype = names.id(event.dtype)});
  }
  const uint64_t head = record_head(RecordType::kLaunch, payload, flags);
  at = end_of(new (at) LaunchRecord{.header = header_of(head, producer->kernel, context, *producer),
                                    .seq = seq,
                                    .peer = event.root_or_peer,
                                    .algo = names.id(event.algo),
                                    .proto = names.id(event.proto),
                                    .variant = names.id(event.variant),
                                    .channels = event.channels});
  producer->calls.publish(at);
  return Handle::make(salt_, Handle::kOperation, payload);
}

void Recorder::record_channel(Handle channel, uint64_t stamp, bool end) {
  Producer* producer = producers.get();
  if (producer == nullptr) return;
  uint64_t* at = producer->progress.reserve(kWords<ChannelRecord> + 1, Priority::kProgress);
  const Handle run =
      Handle::make(salt_, end ? Handle::kChannel : Handle::kOperation, channel.payload() & ~Handle::kDetailMask);
  producer->runs[end] = {at != nullptr ? run.bits : Producer::kNoRun, stamp & ~Handle::kPayloadMask};
  if (at == nullptr) return count_drop(ranks[channel.rank()], false);
  // Reading the clock is the dearest part of a callback, and tells nothing new while stamps follow closely.
  constexpr uint64_t kCloseNs = 64 * kMicrosecond;
  const bool timed = stamp - producer->timed_stamp - 1 >= kCloseNs;
  const RecordType type = end ? RecordType::kChannelEnd : RecordType::kChannelStart;
  at = end_of(new (at) ChannelRecord{record_head(type, channel.payload(), timed), stamp});
  if (timed) {
    producer->timed_stamp = stamp;
    *at++ = read_ticks(cpu_counter);
  }
  producer->progress.publish(at);
}

Handle Recorder::transfer_start(uint64_t context, Handle parent, int peer, uint8_t channel, bool send) {
  const CommSlot* comm = find_comm(context);
  if (comm != nullptr ? !comm->recorded.load(kRelaxed) : Context::same_process(context, context_salt)) return {};
  Producer* producer = producers.get();
  if (producer == nullptr) return {};
  if (comm != nullptr) producer->carrier_rank = comm->rank.load(kRelaxed);
  const Handle handle = Handle::make(salt_, Handle::kTransfer, uint64_t{transfers_.fetch_add(1, kRelaxed)} << 16);
  const bool resolved = comm != nullptr ? owns(parent, Handle::kOperation) : parent.looks_like(Handle::kOperation);
  const TransferStartRecord record{record_head(RecordType::kTransferStart, handle.payload(), producer->carrier_rank),
                                   read_ticks(cpu_counter),
                                   context,
                                   resolved ? parent.bits : 0,
                                   peer,
                                   channel,
                                   send};
  if (push(producer->progress, record, Priority::kProgress)) return handle;
  dropped_transfer_records.fetch_add(1, kRelaxed);
  return {};
}

Handle Recorder::step_start(Handle transfer, int step) {
  if (!owns(transfer, Handle::kTransfer)) return {};
  const Handle handle = Handle::make(salt_, Handle::kStep, transfer.payload() | static_cast<uint16_t>(step));
  transfer_event(handle, TransferEventRecord::kStepStart, 0);
  return handle;
}

void Recorder::transfer_event(Handle handle, uint8_t event, uint64_t bytes) {
  Producer* producer = producers.get();
  if (producer == nullptr) return;
  // While the network refuses a request, NCCL repeats the event on every turn of its loop.
  const uint64_t head = record_head(RecordType::kTransferEvent, handle.payload(), event);
  uint64_t& last = producer->last_transfer_event[(handle.payload() >> 16) % producer->last_transfer_event.size()];
  if (last == head + bytes) return;
  last = head + bytes;
  if (!push(producer->progress, TransferEventRecord{head, read_ticks(cpu_counter), bytes}, Priority::kProgress))
    dropped_transfer_records.fetch_add(1, kRelaxed);
}

}  // namespace nccl_profiler
