// Finds the calling thread's rings.
//
// Thread-local storage is avoided: in a library that is loaded late, the fast kind can make loading fail, and the
// other kind costs a call in every callback. The thread pointer indexes a small table instead.
#pragma once

#include <pthread.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <new>

#include "nccl_profiler/trace.h"
#include "plugin/record/records.h"
#include "plugin/record/ring.h"
#include "plugin/record/stack_recorder.h"

namespace nccl_profiler {

class EventPool;
class Recorder;
struct CommSlot;
struct EventPair;

// A thread's rings and what its callbacks remember. It passes to another thread when this one ends.
struct Producer {
  static constexpr uint64_t kNoRun = 0x7fa5'a5a5'a5a5'a5a5;  // neither a handle nor a pointer

  // The group that the thread is inside.
  struct Group {
    uint64_t first_ticks = 0;
    uint64_t ranks = 0;  // a bit for each that was called
    int32_t unlaunched = 0;
    int32_t kernels = 0;
    int32_t hand_overs = 0;
    bool open = false;
    bool lone_call = false;
    bool has_hidden_kernel = false;  // one whose launch NCCL does not report
  };

  // A launch whose end event is still to be recorded.
  struct Mark {
    CommSlot* comm = nullptr;
    EventPool* pool = nullptr;
    EventPair* pair = nullptr;
    const void* stream = nullptr;
    uint64_t context = 0;
    int64_t launch = kAbsent;
    Untimed failure = Untimed::kNo;
  };

  // What the one-word records after a ring's latest ChannelRecord have in common.
  struct Run {
    uint64_t first_channel = kNoRun;  // the handle of the operation's channel 0
    uint64_t base = 0;
  };

  Producer(Recorder& recorder, BlockPool& pool, uint16_t index)
      : recorder(recorder), index(index), progress(pool), calls(pool) {}

  CallHeader header(uint64_t head, int64_t kernel_number, uint64_t context) const {
    return {head, static_cast<uint32_t>(kernel_number), static_cast<uint16_t>(Context::slot(context)), index};
  }

  // For the rarer records. The common ones are built in place, which spares the CPU a stalled copy.
  template <class Record>
  bool push(const Record& record) {
    constexpr bool kOfCall = requires { record.header; };
    Ring& ring = kOfCall ? calls : progress;
    uint64_t* at = ring.reserve(kWords<Record>, kOfCall ? Priority::kCompletion : Priority::kProgress);
    if (at != nullptr) ring.publish(end_of(new (at) Record(record)));
    return at != nullptr;
  }

  Recorder& recorder;
  // The handle of the operation whose run of starts is open. It follows from `runs`, but each channel's start needs it.
  uint64_t starting = kNoRun;
  std::array<Run, 2> runs;   // of starts and of ends
  uint64_t timed_stamp = 0;  // the latest that came with a reading of the clock
  Group group;
  uint32_t kernel = 0;
  uint8_t kernel_rank = UINT8_MAX;  // whose launch `kernel` is, once the current one has a number
  bool repeats_plan = false;
  uint8_t carrier_rank = 0;  // whom the thread last served
  const uint16_t index;
  uint64_t marked_ranks = 0;    // a bit for each of `marks` that is open
  Mark* just_marked = nullptr;  // whose hand-over may follow
  std::unique_ptr<ThreadStacks> stacks;
  Ring progress, calls;
  std::array<uint64_t, 64> last_transfer_event{};
  std::array<Mark, kMaxRanks> marks;

  std::atomic<bool> taken = true;
  Producer* next = nullptr;
  // The drain thread's. It knows a handle only by its payload.
  std::array<Run, 2> drained_runs;
  int64_t drained_time_ns = 0;
};

// A process has one of these.
class Producers {
 public:
  Producers(Recorder& recorder, BlockPool& pool);

  // The calling thread's, if it is in the table.
  static Producer* find() {
    const uintptr_t thread = thread_pointer();
    const size_t slot = slot_of(thread);
    if (table_.threads[slot].load(std::memory_order_relaxed) != thread) [[unlikely]]
      return nullptr;
    if (table_.producers[slot] == nullptr) __builtin_unreachable();
    return table_.producers[slot];
  }

  // For a forked child, which records nothing.
  static void forget_threads();

  // The calling thread's; nullptr if there is no memory.
  Producer* get() {
    Producer* producer = find();
    return producer != nullptr ? producer : attach();
  }

  Producer* first() const { return first_.load(std::memory_order_acquire); }

 private:
  static uintptr_t thread_pointer() {
#if defined(__x86_64__)
    uintptr_t pointer;
    asm("mov %%fs:0, %0" : "=r"(pointer));
    return pointer;
#elif defined(__aarch64__)
    return reinterpret_cast<uintptr_t>(__builtin_thread_pointer());
#else
    return pthread_self();
#endif
  }
  static size_t slot_of(uintptr_t thread) { return static_cast<uint32_t>(thread) * 0x9e3779b1U >> 22; }

  [[gnu::cold]] Producer* attach();
  Producer* adopt_or_create();
  static void detach(void* producer);

  // A thread claims its slot, and only then uses the slot's producer. It is static, so that it is there, and empty,
  // for a callback that comes before any recorder.
  struct Table {
    std::array<std::atomic<uintptr_t>, 1024> threads;
    std::array<Producer*, 1024> producers;
  };
  [[gnu::visibility("hidden")]] static Table table_;

  std::atomic<Producer*> first_ = nullptr;
  std::atomic<uint16_t> created_ = 0;
  Recorder& recorder_;
  BlockPool& pool_;
  pthread_key_t key_{};
};

}  // namespace nccl_profiler
