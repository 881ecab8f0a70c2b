// Hands out each rank's operations one kernel at a time, while other threads read ahead.
//
// A cursor gives operations in the order of the calls, and the matcher needs them in the order of the kernels. The two
// differ when a group alternates between communicators: calls on A, B and A become kernel 0 (both on A) and kernel 1.
// So each batch that is read is sorted by kernel, and its last kernels are held back until they are known to be whole.
#pragma once

#include <condition_variable>
#include <deque>
#include <exception>
#include <mutex>
#include <span>
#include <thread>

#include "core/base/prefetch.h"
#include "core/model/gap_log.h"

namespace nccl_profiler {

class LaunchFeed {
 public:
  // `on_skip` is told, from within next(), of the numbers that a rank's operations skip.
  LaunchFeed(const Job& job, std::function<void(int rank, const Gap&)> on_skip);
  ~LaunchFeed();

  // Starts reading; nothing is read between pause() and the next start().
  void start();
  void pause();

  // Valid until the next call for that rank. Empty when its trace holds no more.
  std::span<const Op> next(int rank);
  // Ranks take turns, which the processor's own prefetching cannot follow.
  void prefetch_launch(int rank) const {
    prefetch<kOpsAhead * sizeof(Op)>(sources_[rank].batch.data() + sources_[rank].used);
  }
  // Says that the span is no longer needed.
  void release(int rank);

 private:
  static constexpr size_t kOpsAhead = 3;

  enum class Stage : uint8_t { kIdle, kQueued, kReading, kRead };

  struct alignas(64) Source {
    std::vector<Op> batch;  // being handed out
    size_t used = 0;
    Stage stage = Stage::kIdle;  // of what follows
    std::unique_ptr<OpCursor> cursor;
    std::vector<Op> ahead;
    std::vector<Op> held;  // their kernels may have more to come
    std::vector<Gap> skips;
    SkippedOrders skipped;
    int64_t last_kernel = kAbsent;
    bool has_graphs = false;
    bool has_large_launches = false;
    bool is_due = false;  // its next batch is read when it is needed, and not ahead
  };

  static void read_ahead(Source& source);
  void request(int rank);
  void read_one(std::unique_lock<std::mutex>& lock);
  void take_batch(int rank);

  const Job& job_;
  std::function<void(int rank, const Gap&)> on_skip_;
  std::vector<Source> sources_;
  std::mutex mutex_;
  std::condition_variable queued_, read_;
  std::deque<int> queue_;
  int reading_ = 0;
  bool stopping_ = false;
  std::exception_ptr failure_;
  std::vector<std::thread> readers_;
};

}  // namespace nccl_profiler
