// The memory behind all rings.
//
// NCCL calls from a thread per communicator, and nobody knows in advance which will be busy. Rings therefore borrow
// small blocks from one pool, so that memory does not grow with the threads and a busy one can use it all.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace nccl_profiler {

// For x86-64, compilers make of their own prefetch one for reading, after which the write must still wait for the line.
inline void prefetch_to_write(uintptr_t address) {
#if defined(__x86_64__)
  asm volatile("prefetchw %0" : : "m"(*reinterpret_cast<const char*>(address)));
#else
  __builtin_prefetch(reinterpret_cast<void*>(address), 1);
#endif
}

// As the pool runs dry, times are given up first, then new calls, and last what completes a recorded call.
enum class Priority : uint8_t { kProgress, kCall, kCompletion };

// A lock-free stack of blocks. Any thread may call any function.
class BlockPool {
 public:
  static constexpr size_t kBlockBytes = 4096;
  static constexpr size_t kBlockWords = kBlockBytes / sizeof(uint64_t);
  static constexpr size_t kPrefetchBytes = 256;  // how far a ring looks ahead

  // Reserves address space only; throws std::bad_alloc if there is none.
  explicit BlockPool(size_t most_bytes);
  BlockPool(const BlockPool&) = delete;
  BlockPool& operator=(const BlockPool&) = delete;
  ~BlockPool();

  // Adds blocks and touches them, so that no callback takes their first page fault.
  void grow(size_t bytes) noexcept;

  uint64_t* take(Priority priority) noexcept;  // nullptr if none is left at this priority
  void give_back(const uint64_t* block) noexcept;

  uint32_t index_of(const uint64_t* block) const { return (block - memory_) / kBlockWords; }
  uint64_t* block_at(uint32_t index) const { return memory_ + size_t{index} * kBlockWords; }
  size_t total_bytes() const { return total_.load(std::memory_order_relaxed) * kBlockBytes; }
  size_t free_bytes() const { return free_.load(std::memory_order_relaxed) * kBlockBytes; }

 private:
  static constexpr uint32_t kNone = UINT32_MAX;

  void prefetch_start_of(uint32_t index) const;
  size_t mapped_bytes() const { return capacity_ * (kBlockBytes + sizeof(uint32_t)); }
  std::atomic_ref<uint32_t> next_of(uint32_t index) const { return std::atomic_ref(links_[index]); }

  const size_t capacity_;
  uint64_t* memory_ = nullptr;
  uint32_t* links_ = nullptr;
  std::atomic<size_t> total_ = 0;
  // The top block's index, under a count of changes that keeps a stale compare-and-swap from succeeding.
  alignas(64) std::atomic<uint64_t> top_ = kNone;
  std::atomic<size_t> free_ = 0;
};

}  // namespace nccl_profiler
