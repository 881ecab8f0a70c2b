// The callbacks' side of the plugin. It stamps, numbers, copies and publishes, and never waits.
//
// Numbers are given here and not in the drain, so that a dropped record shifts none.
//
// A callback's time goes with its count of instructions. So the short ones are in this header, where the adapters can
// inline them, and their rare work comes last, where no register need be saved for it.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "nccl_profiler/trace.h"
#include "plugin/process/ticks.h"
#include "plugin/record/comm_slot.h"
#include "plugin/record/launch_marker.h"
#include "plugin/record/producers.h"

namespace nccl_profiler {

// What NCCL says of an operation, in any ABI version. Strings are NCCL's own.
struct CallEvent {
  const char *op, *dtype;
  uint64_t count;
  int root;
  const void* stream;
  uint64_t tag;
  bool captured;
  int* call_mask;  // see NcclLibrary::keep_kernel_events_out_of
};

struct LaunchEvent {
  const char *op, *dtype;
  uint64_t count;
  int root_or_peer;
  int64_t nccl_seq = kAbsent;
  const char *algo, *proto, *variant;
  uint64_t tag;
  uint8_t channels;
  uint8_t flags;  // of LaunchRecord
  bool p2p;
};

class Recorder {
 public:
  Recorder(size_t most_buffer_bytes, uint64_t random, std::optional<python::Interpreter> python = {});

  Handle inert_handle() const { return Handle::make(salt_, Handle::kInert); }
  bool owns(Handle handle, Handle::Kind kind) const { return handle.is(salt_, kind); }

  CommSlot* find_comm(uint64_t context) const {
    CommSlot* comm = comms[Context::slot(context)].load(std::memory_order_acquire);
    if (comm == nullptr || context == 0 || comm->context.load(std::memory_order_acquire) != context) [[unlikely]]
      return nullptr;
    return comm;
  }

  // `producer` is always the calling thread's.
  Handle group_handle() const { return Handle::make(salt_, Handle::kGroup); }
  void begin_group(Producer& producer, int depth) {
    producer.group = {.open = true, .lone_call = depth == 1};
    if (producer.marked_ranks != 0) [[unlikely]]
      marker_.abandon_all(producer);
  }
  // False where `end_group` must do it.
  static bool try_end_group(Producer& producer) {
    if (producer.marked_ranks != 0 || producer.group.unlaunched > 0) [[unlikely]]
      return false;
    producer.group.open = false;
    return true;
  }
  void end_group(Producer& producer);
  void end_thread(Producer& producer) { marker_.abandon_all(producer); }
  // These two are in usual_path.h. They return null, and leave the work to `call` and `launch`, unless the operation is
  // a usual one. `describe` makes the event anew each time, so that no part of it is held before it is needed.
  template <class Describe>
  Handle try_usual_call(Producer& producer, uint64_t context, Describe describe);
  template <class Describe>
  Handle try_usual_launch(Producer& producer, uint64_t context, Handle parent, Describe describe);
  // Without a producer it only guards the job.
  Handle call(Producer* producer, uint64_t context, const CallEvent& event);
  void before_kernel(Producer& producer, uint64_t context, const void* stream) {
    producer.group.kernels += producer.group.open;
    if (uses_cuda_timer.load(std::memory_order_relaxed)) [[unlikely]]
      mark_launch(producer, context, stream);
  }
  // `repeated`: NCCL has reported this plan before, so it is a graph's. `handle` is set only where a stop is needed.
  void begin_hand_over(Producer& producer, uint64_t context, bool repeated, void** handle) {
    producer.group.hand_overs += producer.group.open;
    producer.kernel_rank = UINT8_MAX;
    producer.repeats_plan = repeated;
    if (producer.marked_ranks != 0) [[unlikely]]
      mark_hand_over(producer, context, handle);
  }
  void end_hand_over(Producer& producer) { marker_.after_hand_over(producer); }
  void identify(Producer& producer, uint64_t context, uint64_t id, int comm_rank);
  Handle launch(Producer& producer, uint64_t context, Handle parent, const LaunchEvent& event);

  // The commonest record by far: one more channel of the operation that the thread reported last. The caller has
  // matched the handle with the producer's `runs`, which also proves that it is ours.
  template <bool kEnd>
  static bool try_next_channel(Producer& producer, uint64_t channel, uint64_t stamp) {
    const uint64_t distance = stamp - producer.runs[kEnd].base;
    if (channel >= kMaxChannels || distance >= ChannelRecord::kReach) [[unlikely]]
      return false;
    constexpr RecordType kType = kEnd ? RecordType::kNextChannelEnd : RecordType::kNextChannelStart;
    return producer.progress.try_push(record_head(kType, Handle::payload(0, channel, distance)));
  }

  // A channel's start or end that begins a run. False where `record_channel` must do it.
  template <bool kEnd>
  bool try_first_channel(Producer& producer, Handle channel, uint64_t stamp) const {
    uint64_t* at = producer.progress.try_reserve(kRunWords);
    if (at == nullptr || !cpu_counter) [[unlikely]]
      return false;
    begin_run(producer, at, channel, stamp, kEnd, true);
    return true;
  }
  // The same, where the thread may need a producer or a new block, or the clock a call.
  void record_channel(Handle channel, uint64_t stamp, bool end);

  Handle transfer_start(Producer& producer, uint64_t context, Handle parent, int peer, uint8_t channel, bool send);
  Handle step_start(Handle transfer, int step);
  void transfer_event(Handle handle, uint8_t event, uint64_t bytes);

  // Tells every rank's trace of a change that the calling thread has made, if there is one.
  void report(std::optional<Coverage> change) {
    if (change) [[unlikely]]
      report_coverage(*change);
  }

  const bool cpu_counter = cpu_counter_is_usable();
  const uint64_t context_salt;
  std::atomic<uint64_t> traced_ranks = 0;  // a bit for each
  std::atomic<bool> uses_cuda_timer = false;
  std::atomic<int64_t> dropped_transfer_records = 0;
  BlockPool pool;
  Producers producers{*this, pool};
  Names names;
  StackRecorder stacks;
  std::array<RankCounters, kMaxRanks> ranks;
  std::array<std::atomic<CommSlot*>, Context::kSlots> comms{};

 private:
  // A call's place in its rank's trace, which its handle carries to the launch.
  struct CallNumbers {
    int64_t number;  // the order, or that of the capture
    int64_t seq;
    unsigned detail;
  };

  static constexpr size_t kRunWords = kWords<ChannelRecord> + 1;

  [[gnu::always_inline]] static void begin_run(Producer& producer, uint64_t* at, Handle channel, uint64_t stamp,
                                               bool end, bool cpu_counter) {
    const RecordType type = end ? RecordType::kChannelEnd : RecordType::kChannelStart;
    auto& record = *new (at) ChannelRecord{record_head(type, channel.payload()), stamp};
    producer.runs[end] = {channel.without_detail().bits, record.base()};
    if (!end) producer.starting = channel.operation().bits;
    at = end_of(&record);
    // Reading the clock is the dearest part of a callback, and tells nothing new while stamps follow closely.
    constexpr uint64_t kCloseNs = 64 * kMicrosecond;
    if (stamp - producer.timed_stamp - 1 >= kCloseNs) {
      record.head = record_head(type, channel.payload(), 1);
      producer.timed_stamp = stamp;
      *at++ = read_ticks(cpu_counter);
    }
    producer.progress.publish(at);
  }

  [[gnu::cold]] void report_coverage(Coverage coverage);
  void mark_launch(Producer& producer, uint64_t context, const void* stream);
  void mark_hand_over(Producer& producer, uint64_t context, void** handle);
  Coverage guard_job(CommSlot& comm, const CallEvent& event, bool hidden, const Producer* producer);
  CallNumbers number_call(CommSlot& comm, Coverage coverage, NameId op, bool captured, bool hidden);
  static CallNumbers number_seen_call(CommSlot& comm, RankCounters& counters, NameId op);
  static void note_eager_call(Producer& producer, const CommSlot& comm, unsigned rank, Journal* journal, int64_t order,
                              const CallRecord& call);
  void number_kernel(Producer& producer, unsigned rank);
  Handle publish_launch(Producer& producer, uint64_t* at, uint64_t context, unsigned rank, uint64_t payload,
                        const LaunchEvent& event, int64_t seq, uint8_t flags);
  int64_t number_launch(CommSlot& comm, Coverage coverage, const LaunchEvent& event, uint8_t& flags);
  uint64_t* write_late_call(uint64_t* at, const CallHeader& header, Handle capture, const LaunchEvent& event,
                            StackSlot stack);

  LaunchMarker marker_{ranks, cpu_counter};
  const uint64_t salt_;
  std::atomic<uint32_t> transfers_ = 0;
};

}  // namespace nccl_profiler
