// What a callback does for the usual operation: an eager one, on a communicator that `is_usual`.
//
// It is apart from the general case in recorder.cpp so that the adapters can inline it, and so that it calls little.
// Both cases write their records through the same functions, which are here too.
#pragma once

#include <new>

#include "plugin/record/journal_writer.h"
#include "plugin/record/recorder.h"

namespace nccl_profiler {

inline uint32_t stack_hash(const Producer& producer, StackSlot stack) {
  return stack == kNoStack ? 0 : static_cast<uint32_t>(producer.stacks->current.fingerprint >> 16) | 1;
}

inline void copy_arguments(const CallEvent& event, CallRecord& call) {
  call.count = event.count;
  call.stream = reinterpret_cast<uintptr_t>(event.stream);
  call.tag = event.tag;
  call.root = event.root;
}

// For an eager call on a communicator whose calls have all been seen. A number that is taken here also serves a call
// that NCCL never launches.
[[gnu::always_inline]] inline Recorder::CallNumbers Recorder::number_seen_call(CommSlot& comm, RankCounters& counters,
                                                                               NameId op) {
  const int64_t order = counters.orders.fetch_add(1, std::memory_order_relaxed);
  if (comm.numbers.must_wait_for_launch(op)) [[unlikely]]
    return {order, kAbsent, 0};
  return {order, comm.numbers.next_collective(op), Handle::kNumbered};
}

[[gnu::always_inline]] inline void Recorder::note_eager_call(Producer& producer, const CommSlot& comm, unsigned rank,
                                                             Journal* journal, int64_t order, const CallRecord& call) {
  journal_call(journal, comm, order, call, stack_hash(producer, call.stack), false);
  Producer::Group& group = producer.group;
  if (group.ranks == 0) [[likely]]
    group.first_ticks = call.ticks;
  group.ranks |= uint64_t{1} << rank;
  ++group.unlaunched;
}

// Where the current launch has no number on this rank yet.
[[gnu::always_inline]] inline void Recorder::number_kernel(Producer& producer, unsigned rank) {
  // Release: the drain reads this counter to learn which launches, and calls before them, it can see.
  producer.kernel = ranks[rank].kernels.fetch_add(1, std::memory_order_acq_rel);
  producer.kernel_rank = rank;
}

[[gnu::always_inline]] inline Handle Recorder::publish_launch(Producer& producer, uint64_t* at, uint64_t context,
                                                              unsigned rank, uint64_t payload, const LaunchEvent& event,
                                                              int64_t seq, uint8_t flags) {
  journal_launch(ranks[rank].journal.load(std::memory_order_relaxed), Handle{payload}.number(), producer.kernel, seq,
                 event.p2p ? event.root_or_peer : -1);
  const uint64_t head = record_head(RecordType::kLaunch, payload, flags);
  producer.calls.publish(
      end_of(new (at) LaunchRecord{.header = producer.header(head, producer.kernel, context),
                                   .seq = seq,
                                   .peer = event.root_or_peer,
                                   .algo = names.id(event.algo),
                                   .proto = names.id(event.proto),
                                   .variant = event.variant != nullptr ? names.id(event.variant) : Names::kNone,
                                   .channels = event.channels}));
  return Handle::make(salt_, Handle::kOperation, payload);
}

template <class Describe>
[[gnu::always_inline]] inline Handle Recorder::try_usual_call(Producer& producer, uint64_t context, Describe describe) {
  CommSlot* comm = find_comm(context);
  if (comm == nullptr || !comm->is_usual() || describe().captured) [[unlikely]]
    return {};
  const NameId op = names.id(describe().op);
  if (op == Names::kBroadcast) [[unlikely]]
    return {};
  const StackSlot stack = stacks.record(producer.stacks, producer.calls);
  uint64_t* at = producer.calls.reserve(kWords<CallRecord>, Priority::kCall);
  if (at == nullptr) [[unlikely]]
    return {};
  auto& call = *new (at) CallRecord;
  call.stack = stack;
  call.op = op;
  call.dtype = names.id(describe().dtype);
  copy_arguments(describe(), call);

  const unsigned rank = comm->rank.load(std::memory_order_relaxed);
  RankCounters& counters = ranks[rank];
  Journal* journal = counters.journal.load(std::memory_order_relaxed);
  journal_names(journal, names, call);
  comm->latest_call_eager.store(true, std::memory_order_relaxed);
  call.ticks = read_ticks(true);
  const auto [order, seq, detail] = number_seen_call(*comm, counters, call.op);
  const uint64_t payload = Handle::payload(rank, 0, order);
  call.seq = seq;
  call.header = producer.header(record_head(RecordType::kCall, payload),
                                counters.kernels.load(std::memory_order_relaxed), context);
  note_eager_call(producer, *comm, rank, journal, order, call);
  producer.calls.publish(end_of(&call));
  return Handle::make(salt_, Handle::kCall, payload | detail);
}

template <class Describe>
[[gnu::always_inline]] inline Handle Recorder::try_usual_launch(Producer& producer, uint64_t context, Handle parent,
                                                                Describe describe) {
  CommSlot* comm = find_comm(context);
  if (comm == nullptr || !comm->is_usual() || !producer.group.open || producer.repeats_plan) [[unlikely]]
    return {};
  const unsigned rank = comm->rank.load(std::memory_order_relaxed);
  uint64_t* at = producer.calls.try_reserve(kWords<LaunchRecord>);
  const uint64_t payload = Handle::payload(rank, 0, parent.number());
  if (at == nullptr || parent.bits != Handle::make(salt_, Handle::kCall, payload | Handle::kNumbered).bits) [[unlikely]]
    return {};
  comm->used.store(true, std::memory_order_relaxed);
  comm->guard.on_group_launched();
  if (producer.kernel_rank != rank) [[likely]]
    number_kernel(producer, rank);
  --producer.group.unlaunched;
  const LaunchEvent event = describe();
  return publish_launch(producer, at, context, rank, payload, event, kAbsent, event.flags);
}

}  // namespace nccl_profiler
