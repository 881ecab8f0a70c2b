#include "plugin/record/recorder.h"

#include <bit>
#include <new>

#include "plugin/record/usual_path.h"

namespace nccl_profiler {
namespace {

constexpr auto kRelaxed = std::memory_order_relaxed;

}  // namespace

Recorder::Recorder(size_t most_buffer_bytes, uint64_t random, std::optional<python::Interpreter> python)
    : context_salt(Context::make(random >> 12, 0, 0)),
      pool(most_buffer_bytes),
      stacks(python, pool),
      salt_(Handle::make_salt(random)) {}

void Recorder::report_coverage(Coverage coverage) {
  Producer* producer = traced_ranks != 0 ? producers.get() : nullptr;
  for (uint64_t left = traced_ranks; producer != nullptr && left != 0; left &= left - 1) {
    const unsigned rank = std::countr_zero(left);
    RankCounters& counters = ranks[rank];
    const uint64_t head = record_head(RecordType::kCoverage, Handle::payload(rank, 0, 0));
    if (!producer->push(CoverageRecord{producer->header(head, counters.kernels.load(kRelaxed), 0),
                                       read_ticks(cpu_counter), counters.orders.load(kRelaxed), coverage}))
      counters.count_drop(false);
  }
}

void Recorder::end_group(Producer& producer) {
  Producer::Group& group = producer.group;
  if (!group.open) return;
  marker_.end_all(producer);
  group.open = false;
  if (group.unlaunched <= 0) return;
  uint8_t flags = group.lone_call ? ReturnRecord::kLoneCall : 0;
  if (group.kernels > group.hand_overs) {
    flags |= ReturnRecord::kHandOverDeferred;
  } else if (group.hand_overs > 0) {
    flags |= ReturnRecord::kAllHandedOver;
  }
  for (uint64_t left = group.ranks; left != 0; left &= left - 1) {
    const unsigned rank = std::countr_zero(left);
    const uint64_t head = record_head(RecordType::kReturn, Handle::payload(rank, 0, 0), flags);
    if (!producer.push(ReturnRecord{producer.header(head, ranks[rank].kernels.load(kRelaxed), 0), group.first_ticks}))
      ranks[rank].count_drop(false);
  }
}

// This holds for ranks that write no trace too, since their NCCL has the same mask. Returns the call's coverage.
Coverage Recorder::guard_job(CommSlot& comm, const CallEvent& event, bool hidden, const Producer* producer) {
  NcclLibrary& nccl = *comm.library.load(kRelaxed);
  report(nccl.follow_mask());
  if ((event.captured || hidden) && nccl.coverage().timer == TimerKind::kNccl) [[unlikely]] {
    Untimed danger = event.captured ? comm.guard.on_capture(nccl.quirks) : Untimed::kNo;
    if (hidden) danger = comm.guard.on_broadcast(nccl.quirks, event.root, producer && producer->group.lone_call);
    if (danger != Untimed::kNo) report(nccl.stop_timer(danger));
  }
  const Coverage coverage = nccl.coverage();
  if (coverage.timer != TimerKind::kNccl) nccl.keep_kernel_events_out_of(event.call_mask);
  return coverage;
}

Recorder::CallNumbers Recorder::number_call(CommSlot& comm, Coverage coverage, NameId op, bool captured, bool hidden) {
  RankCounters& counters = ranks[comm.rank.load(kRelaxed)];
  if (captured) {
    // Without kernel events only the ranks that use the network see replays, so none may count them.
    const bool replays_seen = coverage.timer == TimerKind::kNccl && !hidden;
    if (replays_seen) comm.numbers.note_capture(op);
    return {counters.captures.fetch_add(1, kRelaxed), kAbsent,
            Handle::kCaptured | (replays_seen ? 0 : unsigned{Handle::kIgnored})};
  }
  if (comm.has_unseen_calls(coverage)) return {counters.orders.fetch_add(1, kRelaxed), kAbsent, 0};
  return number_seen_call(comm, counters, op);
}

Handle Recorder::call(Producer* producer, uint64_t context, const CallEvent& event) {
  CommSlot* comm = find_comm(context);
  if (comm == nullptr) return {};
  const NameId op = names.id(event.op);
  const bool captured = event.captured;
  const bool hidden = op == Names::kBroadcast && comm->library.load(kRelaxed)->quirks.hides_broadcast;
  const Coverage coverage = guard_job(*comm, event, hidden, producer);
  const unsigned rank = comm->rank.load(kRelaxed);
  // Not null even so: NCCL numbers captured collectives only for a plugin that takes them, and RAS compares ranks.
  if (producer == nullptr || !comm->recorded.load(kRelaxed) || !coverage.sees_calls())
    return Handle::make(salt_, Handle::kCall, Handle::payload(rank, Handle::kIgnored, 0));

  const StackSlot stack = stacks.record(producer->stacks, producer->calls);
  comm->latest_call_eager.store(!captured, kRelaxed);
  auto [number, seq, detail] = number_call(*comm, coverage, op, captured, hidden);
  RankCounters& counters = ranks[rank];
  uint64_t* at = producer->calls.reserve(kWords<CallRecord>, captured ? Priority::kCompletion : Priority::kCall);
  if (at == nullptr) {
    counters.count_drop(!captured);
    if (!captured) detail |= Handle::kIgnored;
    return Handle::make(salt_, Handle::kCall, Handle::payload(rank, detail, number));
  }
  uint8_t flags = hidden ? CallRecord::kNeverLaunched : 0;
  if (captured) flags = CallRecord::kCapture | ((detail & Handle::kIgnored) != 0 ? CallRecord::kReplaysUnseen : 0);
  const uint64_t head = record_head(RecordType::kCall, Handle::payload(rank, 0, number), flags);
  auto& call = *new (at) CallRecord{.header = producer->header(head, counters.kernels.load(kRelaxed), context),
                                    .ticks = read_ticks(cpu_counter),
                                    .seq = seq,
                                    .op = op,
                                    .dtype = names.id(event.dtype),
                                    .stack = stack};
  copy_arguments(event, call);
  if (!captured) {
    Journal* journal = counters.journal.load(kRelaxed);
    journal_names(journal, names, call);
    note_eager_call(*producer, *comm, rank, journal, number, call);
    producer->group.has_hidden_kernel |= hidden;
  }
  producer->calls.publish(end_of(&call));
  if (!captured && coverage.timer == TimerKind::kCuda) marker_.note_call(*producer);
  return Handle::make(salt_, Handle::kCall, Handle::payload(rank, detail, number));
}

void Recorder::mark_launch(Producer& producer, uint64_t context, const void* stream) {
  CommSlot* comm = find_comm(context);
  if (comm != nullptr && comm->library.load(kRelaxed)->coverage().timer == TimerKind::kCuda)
    marker_.before_launch(producer, *comm, stream);
}

void Recorder::mark_hand_over(Producer& producer, uint64_t context, void** handle) {
  if (marker_.before_hand_over(producer, find_comm(context)))
    *handle = Handle::make(salt_, Handle::kHandOver).pointer();
}

void Recorder::identify(Producer& producer, uint64_t context, uint64_t id, int comm_rank) {
  CommSlot* comm = find_comm(context);
  if (comm == nullptr || comm->identified.load(kRelaxed) || !comm->recorded.load(kRelaxed)) return;
  const unsigned rank = comm->rank.load(kRelaxed);
  const uint64_t head = record_head(RecordType::kIdentity, Handle::payload(rank, 0, 0));
  comm->id.store(id, kRelaxed);
  comm->named_rank.store(comm_rank, kRelaxed);
  const IdentityRecord record{producer.header(head, ranks[rank].kernels.load(kRelaxed), context), id, comm_rank};
  comm->identified.store(producer.push(record), kRelaxed);
}

int64_t Recorder::number_launch(CommSlot& comm, Coverage coverage, const LaunchEvent& event, uint8_t& flags) {
  const NameId op = names.id(event.op);
  const bool all_seen = !comm.has_unseen_calls(coverage);
  if (Names::is_p2p(op)) return all_seen ? comm.numbers.next_p2p(op, event.root_or_peer) : kAbsent;
  // The copy engine is launched at once, ahead of replays that are still queued, so no number would hold on all ranks.
  if ((flags & LaunchRecord::kCopyEngine) != 0) return kAbsent;
  const bool reports_calls = comm.library.load(kRelaxed)->quirks.reports_calls;
  if (reports_calls && all_seen) return comm.numbers.next_collective(op);
  const int64_t seq = comm.numbers.adopt(op, event.nccl_seq);
  if (seq == kAbsent && !reports_calls) flags |= LaunchRecord::kSeemsCaptured;
  return seq;
}

// The call record of an operation that shows only at its launch: a replay, or any before ABI v5.
uint64_t* Recorder::write_late_call(uint64_t* at, const CallHeader& header, Handle capture, const LaunchEvent& event,
                                    StackSlot stack) {
  return end_of(new (at) CallRecord{.header = header,
                                    .ticks = read_ticks(cpu_counter),
                                    .count = event.count,
                                    .stream = capture.number(),
                                    .tag = event.tag,
                                    .seq = kAbsent,
                                    .root = event.root_or_peer,
                                    .op = names.id(event.op),
                                    .dtype = names.id(event.dtype),
                                    .stack = stack});
}

Handle Recorder::launch(Producer& producer, uint64_t context, Handle parent, const LaunchEvent& event) {
  CommSlot* found = find_comm(context);
  if (found == nullptr) return {};
  CommSlot& comm = *found;
  const bool p2p = event.p2p;
  comm.used.store(true, kRelaxed);
  if (p2p && event.root_or_peer == comm.comm_rank.load(kRelaxed)) comm.guard.on_self_send();
  if (producer.group.open) comm.guard.on_group_launched();
  if (!comm.recorded.load(kRelaxed)) return {};

  const unsigned rank = comm.rank.load(kRelaxed);
  RankCounters& counters = ranks[rank];
  NcclLibrary& nccl = *comm.library.load(kRelaxed);
  // A mask that has changed since the call may hide the rest of its group, and a Send would then seem to run alone.
  if (p2p) report(nccl.follow_mask());
  const Coverage coverage = nccl.coverage();
  const bool called = owns(parent, Handle::kCall) && parent.rank() == rank;
  const unsigned detail = called ? parent.detail() : 0;
  const bool replay = (detail & Handle::kCaptured) != 0, ignored = (detail & Handle::kIgnored) != 0;
  const bool has_order = called && !replay;
  if (!has_order && (ignored || !coverage.sees_calls())) return {};
  if (replay && producer.group.open) {
    // Still at the capture, where NCCL reports a plan that gives its background threads no work.
    if (p2p) counters.unseen_self_send.store(true, kRelaxed);
    return {};
  }

  uint8_t flags = event.flags;
  if (coverage.timer == TimerKind::kNone) flags |= LaunchRecord::kNoTimer;
  if (producer.repeats_plan) flags |= LaunchRecord::kSeemsCaptured;
  if (replay && comm.latest_call_eager.load(kRelaxed)) flags |= LaunchRecord::kAfterEagerCall;
  const int64_t seq = (detail & Handle::kNumbered) != 0 ? kAbsent : number_launch(comm, coverage, event, flags);
  const bool copy_engine = (flags & LaunchRecord::kCopyEngine) != 0;
  if (producer.kernel_rank != rank || copy_engine) {
    number_kernel(producer, rank);
    if (coverage.timer == TimerKind::kCuda && !copy_engine) marker_.name_launch(producer, comm);
  }
  if (ignored) return {};

  // Before ABI v5 this is the first that is heard of a call. It mostly comes on the caller's thread all the same.
  const StackSlot stack = called ? kNoStack : stacks.record(producer.stacks, producer.calls);
  const int64_t order = has_order ? static_cast<int64_t>(parent.number()) : counters.orders.fetch_add(1, kRelaxed);
  const uint64_t payload = Handle::payload(rank, 0, order);
  uint64_t* at = has_order ? producer.calls.reserve(kWords<LaunchRecord>, Priority::kCompletion)
                           : producer.calls.reserve(kWords<CallRecord> + kWords<LaunchRecord>, Priority::kCall);
  if (at == nullptr) [[unlikely]] {
    counters.count_drop(!has_order);
    return {};
  }
  if (has_order) {
    producer.group.unlaunched -= producer.group.open;
  } else {
    const uint64_t head =
        record_head(RecordType::kCall, payload, CallRecord::kAtLaunch | (replay ? CallRecord::kReplay : 0));
    const auto& call = *reinterpret_cast<const CallRecord*>(at);
    at = write_late_call(at, producer.header(head, producer.kernel, context), parent, event, stack);
    const uint32_t origin = replay ? parent.number() & INT32_MAX : stack_hash(producer, stack);
    Journal* journal = counters.journal.load(kRelaxed);
    journal_names(journal, names, call);
    journal_call(journal, comm, order, call, origin, replay);
  }
  return publish_launch(producer, at, context, rank, payload, event, seq, flags);
}

void Recorder::record_channel(Handle channel, uint64_t stamp, bool end) {
  Producer* producer = producers.get();
  if (producer == nullptr) return;
  if (uint64_t* at = producer->progress.reserve(kRunWords, Priority::kProgress))
    return begin_run(*producer, at, channel, stamp, end, cpu_counter);
  producer->runs[end] = {};
  if (!end) producer->starting = Producer::kNoRun;
  ranks[channel.rank()].count_drop(false);
}

Handle Recorder::transfer_start(Producer& producer, uint64_t context, Handle parent, int peer, uint8_t channel,
                                bool send) {
  const CommSlot* comm = find_comm(context);
  if (comm != nullptr ? !comm->recorded.load(kRelaxed) : Context::same_process(context, context_salt)) return {};
  if (comm != nullptr) producer.carrier_rank = comm->rank.load(kRelaxed);
  const Handle handle = Handle::make(salt_, Handle::kTransfer, uint64_t{transfers_.fetch_add(1, kRelaxed)} << 16);
  const bool resolved = comm != nullptr ? owns(parent, Handle::kOperation) : parent.looks_like(Handle::kOperation);
  const TransferStartRecord record{record_head(RecordType::kTransferStart, handle.payload(), producer.carrier_rank),
                                   read_ticks(cpu_counter),
                                   context,
                                   resolved ? parent.bits : 0,
                                   peer,
                                   channel,
                                   send};
  if (producer.push(record)) return handle;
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
  if (!producer->push(TransferEventRecord{head, read_ticks(cpu_counter), bytes}))
    dropped_transfer_records.fetch_add(1, kRelaxed);
}

}  // namespace nccl_profiler
