// A communicator and a rank as the callbacks see them.
#pragma once

#include <atomic>
#include <bit>
#include <cstdint>

#include "core/trace/journal.h"
#include "plugin/record/event_pool.h"
#include "plugin/record/nccl_library.h"
#include "plugin/record/sequence_numbers.h"
#include "plugin/record/stamp_guard.h"

namespace nccl_profiler {

// Slots are reused but never freed, since a context may outlive its finalize.
struct CommSlot {
  // Whether NCCL has ever left out its calls, so that the plugin's own counts are short.
  bool has_unseen_calls(Coverage coverage) const {
    return coverage.blind_spells != blind_spells_before.load(std::memory_order_relaxed);
  }

  // Whether it is recorded, under NCCL's stamps, and nothing about what NCCL reports has changed since its start.
  bool is_usual() const {
    const NcclLibrary& nccl = *library.load(std::memory_order_relaxed);
    const Coverage now = nccl.coverage();
    return std::bit_cast<uint64_t>(now) == usual_coverage.load(std::memory_order_relaxed) && nccl.mask() == now.mask;
  }

  static constexpr uint64_t kNeverUsual = UINT64_MAX;

  std::atomic<uint64_t> context = 0;  // 0 while the slot is free
  std::atomic<NcclLibrary*> library = nullptr;
  std::atomic<uint64_t> usual_coverage = kNeverUsual;  // the bits of a Coverage
  std::atomic<EventPool*> events = nullptr;            // under the CUDA timer
  std::atomic<int32_t> comm_rank = -1;
  // For the journal. Before ABI v4, the id and the rank come with the first operation.
  std::atomic<uint64_t> id = 0;
  std::atomic<int32_t> named_rank = -1, size = -1;
  std::atomic<uint16_t> blind_spells_before = 0;
  std::atomic<uint8_t> rank = 0;
  std::atomic<bool> recorded = false;
  std::atomic<bool> identified = false;
  std::atomic<bool> used = false;
  std::atomic<bool> latest_call_eager = false;
  StampGuard guard;
  SerialCounter launches{}, deferred_launches{}, deferred_hand_overs{};  // see LaunchMarker
  SequenceNumbers numbers;
};

struct alignas(64) RankCounters {
  void count_drop(bool whole_op) {
    if (whole_op) dropped_ops.fetch_add(1, std::memory_order_relaxed);
    dropped_records.fetch_add(1, std::memory_order_relaxed);
  }

  std::atomic<int64_t> orders = 0;
  std::atomic<int64_t> kernels = 0;
  std::atomic<int64_t> captures = 0;
  std::atomic<int64_t> dropped_ops = 0;
  std::atomic<int64_t> dropped_records = 0;
  std::atomic<Journal*> journal = nullptr;
  std::atomic<bool> unseen_self_send = false;  // one was captured in a graph whose replays NCCL does not report
  std::atomic<bool> shares_a_thread = false;   // its latest group also had calls for another GPU
};

}  // namespace nccl_profiler
