// A rank's latest calls, in memory that outlives its process if a watcher holds it.
//
// A call gets its line up to a tenth of a second after it was made, so a process that is killed loses its last calls,
// which are the ones that matter. So each callback also notes the call here, in a memfd. The plugin never reads it, and
// the watcher never writes it. A call's entry is its `order` modulo the size, so threads need not agree on a place.
#pragma once

#include <atomic>
#include <cstdint>

namespace nccl_profiler {

// Only a dead process's entries are read, so no order is needed between their words but for `stamp`.
template <typename Value>
class JournalWord {
 public:
  void operator=(Value value) { value_.store(value, std::memory_order_relaxed); }
  operator Value() const { return value_.load(std::memory_order_relaxed); }

 private:
  std::atomic<Value> value_;
};

struct Journal {
  static constexpr uint64_t kMagic = 0x316c'6e72'756f'6a6e;  // a new layout needs a new one
  static constexpr size_t kEntries = 1 << 14, kNames = 256, kNameWords = 4;

  struct alignas(64) Entry {
    enum Flags : uint8_t { kLaunched = 1, kReplay = 2, kHasPeer = 4, kHasRoot = 8 };

    JournalWord<int64_t> stamp;  // the order plus one, or 0 while the entry is being written
    JournalWord<uint64_t> ticks, count, comm;
    JournalWord<int64_t> seq;
    JournalWord<int32_t> comm_rank, comm_size, root_or_peer;
    JournalWord<uint32_t> kernel;  // its low bits
    JournalWord<uint32_t> origin;  // of a replay its graph, and otherwise a hash of its Python stack, or 0
    JournalWord<uint8_t> op, dtype, flags;
  };

  Entry& entry_of(uint64_t order) { return entries[order % kEntries]; }

  uint64_t magic;
  uint64_t cpu_counter;  // what `read_ticks` takes
  uint64_t first_ticks;  // these two are one moment
  int64_t first_mono_ns;
  JournalWord<int64_t> calls;
  JournalWord<bool> complete;  // the process has exited in order, so its trace has every call
  JournalWord<int64_t> exit_status;
  JournalWord<uint64_t> names[kNames][kNameWords];  // the text of each `op` and `dtype`, padded with zeros
  Entry entries[kEntries];
};

static_assert(sizeof(Journal::Entry) == 64);

}  // namespace nccl_profiler
