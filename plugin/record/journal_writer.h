// The callbacks' side of a Journal.
#pragma once

#include "core/trace/journal.h"
#include "plugin/record/block_pool.h"
#include "plugin/record/comm_slot.h"
#include "plugin/record/names.h"
#include "plugin/record/records.h"

namespace nccl_profiler {

// Makes a journal that lasts as long as the process, and returns its descriptor, or kAbsent.
int64_t create_journal(std::atomic<Journal*>& journal, bool cpu_counter);
[[gnu::cold]] void copy_name(Journal& journal, const Names& names, NameId id);

// It must come before the call's entry.
inline void journal_names(Journal* journal, const Names& names, const CallRecord& call) {
  if (journal == nullptr) [[unlikely]]
    return;
  if (journal->names[call.op][0] == 0) [[unlikely]]
    copy_name(*journal, names, call.op);
  if (journal->names[call.dtype][0] == 0) [[unlikely]]
    copy_name(*journal, names, call.dtype);
}

// `origin` is that of Journal::Entry.
[[gnu::always_inline]] inline void journal_call(Journal* journal, const CommSlot& comm, int64_t order,
                                                const CallRecord& call, uint32_t origin, bool replay) {
  if (journal == nullptr) [[unlikely]]
    return;
  Journal::Entry& entry = journal->entry_of(order);
  prefetch_to_write(reinterpret_cast<uintptr_t>(&entry) + 2 * sizeof entry);
  // A process stops between two instructions, so it is enough that the compiler keeps this order.
  entry.stamp = 0;
  std::atomic_signal_fence(std::memory_order_seq_cst);
  entry.ticks = call.ticks;
  entry.count = call.count;
  entry.comm = comm.id.load(std::memory_order_relaxed);
  entry.seq = call.seq;
  entry.comm_rank = comm.named_rank.load(std::memory_order_relaxed);
  entry.comm_size = comm.size.load(std::memory_order_relaxed);
  entry.root_or_peer = call.root;
  entry.origin = origin;
  entry.op = call.op;
  entry.dtype = call.dtype;
  entry.flags = (replay ? Journal::Entry::kReplay : 0) | (Names::is_rooted(call.op) ? Journal::Entry::kHasRoot : 0);
  std::atomic_signal_fence(std::memory_order_seq_cst);
  entry.stamp = order + 1;
  journal->calls = order + 1;
}

// Only the low bits of `order` count. `seq` is kAbsent where the call had it, and `peer` is negative for a collective.
inline void journal_launch(Journal* journal, uint32_t order, uint32_t kernel, int64_t seq, int peer) {
  if (journal == nullptr) [[unlikely]]
    return;
  Journal::Entry& entry = journal->entry_of(order);
  if (static_cast<uint32_t>(entry.stamp) != order + 1) [[unlikely]]
    return;
  entry.kernel = kernel;
  if (peer >= 0) entry.root_or_peer = peer;
  if (seq != kAbsent) entry.seq = seq;
  std::atomic_signal_fence(std::memory_order_seq_cst);
  entry.flags = entry.flags | Journal::Entry::kLaunched | (peer >= 0 ? Journal::Entry::kHasPeer : 0);
}

}  // namespace nccl_profiler
