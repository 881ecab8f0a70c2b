// The callbacks' side of the plugin. It stamps, numbers, copies and publishes, and never waits.
//
// Numbers are given here and not in the drain, so that a dropped record shifts none.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "nccl_profiler/trace.h"
#include "plugin/record/producers.h"
#include "plugin/record/records.h"
#include "plugin/record/ticks.h"

namespace nccl_profiler {

// A count that NCCL lets only one thread at a time advance; atomic so that a caller who breaks that rule harms nothing.
class SerialCounter {
 public:
  int64_t take() {
    const int64_t value = peek();
    set(value + 1);
    return value;
  }
  int64_t peek() const { return value_.load(std::memory_order_relaxed); }
  void set(int64_t value) { value_.store(value, std::memory_order_relaxed); }

 private:
  std::atomic<int64_t> value_;
};

// A communicator as the callbacks see it. Slots are reused but never freed, since a context may outlive its finalize.
struct CommSlot {
  std::atomic<uint64_t> context = 0;  // 0 while the slot is free
  std::atomic<uint8_t> rank = 0;
  std::atomic<bool> recorded = false;
  std::atomic<bool> identified = false;
  std::atomic<bool> used = false;
  std::atomic<bool> latest_call_eager = false;
  std::atomic<uint64_t> captured_ops = 0;    // bit `op % 64`
  std::atomic<bool> may_be_shifted = false;  // by a send to self or a replay
  std::atomic<int32_t> comm_rank = -1;
  std::atomic<int32_t> grouped_broadcast_root = -1;
  std::atomic<uint32_t> peers = 0;
  std::atomic<SerialCounter*> p2p_seq = nullptr;  // two for each peer
  std::array<SerialCounter, Names::kCount> seq{};
};

struct alignas(64) RankCounters {
  std::atomic<int64_t> orders = 0;
  std::atomic<int64_t> kernels = 0;
  std::atomic<int64_t> captures = 0;
  std::atomic<int64_t> dropped_ops = 0;
  std::atomic<int64_t> dropped_records = 0;
  std::atomic<bool> unseen_self_send = false;  // one was captured in a graph whose replays NCCL does not report
};

enum class KernelEvents : uint8_t { kOn, kOff, kOffSinceBroadcast };

// What NCCL says of an operation, in any ABI version. Strings are NCCL's own.
struct CallEvent {
  const char *op, *dtype;
  uint64_t count;
  int root;
  const void* stream;
  uint64_t tag;
  bool captured;
};

struct LaunchEvent {
  const char *op, *dtype;
  uint64_t count;
  int root_or_peer;
  int64_t nccl_seq = kAbsent;  // only where NCCL has no API events
  const char *algo, *proto, *variant;
  uint64_t tag;
  uint8_t channels;
  uint8_t flags;  // of LaunchRecord
  bool p2p;
};

class Recorder {
 public:
  Recorder(size_t most_buffer_bytes, uint64_t random);

  Handle inert_handle() const { return Handle::make(salt_, Handle::kInert); }
  bool owns(Handle handle, Handle::Kind kind) const { return handle.is(salt_, kind); }

  CommSlot* find_comm(uint64_t context) const {
    CommSlot* comm = comms[Context::slot(context)].load(std::memory_order_acquire);
    return comm != nullptr && context != 0 && comm->context.load(std::memory_order_acquire) == context ? comm : nullptr;
  }

  Handle begin_group(int depth);
  void end_group();
  Handle call(uint64_t context, const CallEvent& event);
  void kernel_launched();
  void begin_hand_over(bool repeated);
  void identify(uint64_t context, uint64_t id, int comm_rank);
  Handle launch(uint64_t context, Handle parent, const LaunchEvent& event);

  // Null unless `operation` is one of ours.
  Handle channel_handle(Handle operation, unsigned channel) const {
    if (!owns(operation, Handle::kOperation) || operation.detail() != 0 || channel >= kMaxChannels) return {};
    return operation.channel_of_operation(channel);
  }

  // The commonest record by far: one more channel of the operation that the thread reported last. `run` is the
  // operation's handle for a start, and that of its channel 0 for an end. Matching it also proves that it is ours.
  template <bool kEnd>
  bool try_next_channel(uint64_t run, uint64_t channel, uint64_t stamp) {
    Producer* producer = producers.find();
    if (producer == nullptr) [[unlikely]]
      return false;
    const Producer::Run& latest = producer->runs[kEnd];
    const uint64_t low_bits = stamp ^ latest.high_bits;
    constexpr RecordType kType = kEnd ? RecordType::kNextChannelEnd : RecordType::kNextChannelStart;
    return latest.handle == run && low_bits >> 48 == 0 &&
           producer->progress.try_push(record_head(kType, low_bits) | channel << 48);
  }
  void record_channel(Handle channel, uint64_t stamp, bool end);

  Handle transfer_start(uint64_t context, Handle parent, int peer, uint8_t channel, bool send);
  Handle step_start(Handle transfer, int step);
  void transfer_event(Handle handle, uint8_t event, uint64_t bytes);

  // Stops kernel events for the rest of the process. They are never switched on again: NCCL's counters would be off.
  void stop_kernel_events(KernelEvents why);

  const bool cpu_counter = cpu_counter_is_usable();
  const uint64_t context_salt;
  std::atomic<KernelEvents> kernel_events = KernelEvents::kOn;
  std::atomic<bool> broadcast_is_unreported = false;  // NCCL gives Broadcast an API event and no more
  std::atomic<bool> every_broadcast_spoils_stamps = false;
  std::atomic<int*> mask = nullptr;  // NCCL's
  std::atomic<int64_t> dropped_transfer_records = 0;
  BlockPool pool;
  Producers producers{pool};
  Names names;
  std::array<RankCounters, kMaxRanks> ranks;
  std::array<std::atomic<CommSlot*>, Context::kSlots> comms{};

 private:
  bool spoils_stamps(CommSlot& comm, const CallEvent& broadcast);
  int64_t number_launch(CommSlot& comm, const LaunchEvent& event, uint8_t& flags);

  const uint64_t salt_;
  std::atomic<uint32_t> transfers_ = 0;
};

}  // namespace nccl_profiler
