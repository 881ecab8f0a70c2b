// Carries records from one thread to the drain thread, with no lock and no waiting.
//
// A record is a run of 64-bit words whose first word has a non-zero top byte. Blocks circulate: the producer takes
// one from the pool and links to it with a jump word, and the consumer gives it back once read.
#pragma once

#include <atomic>
#include <cstdint>

#include "plugin/record/block_pool.h"

namespace nccl_profiler {

class Ring {
 public:
  explicit Ring(BlockPool& pool) : pool_(pool) {}
  Ring(const Ring&) = delete;
  Ring& operator=(const Ring&) = delete;

  // Producer: publishes a record of one word, if the current block has room.
  bool try_push(uint64_t word) {
    uint64_t* at = head_.load(std::memory_order_relaxed);
    if (reinterpret_cast<uintptr_t>(at) == limit_) [[unlikely]]
      return false;
    *at = word;
    publish(at + 1);
    return true;
  }

  // Producer: room for `words` in the current block, or nullptr.
  uint64_t* try_reserve(size_t words) {
    uint64_t* at = head_.load(std::memory_order_relaxed);
    if (at == nullptr) __builtin_unreachable();
    if (reinterpret_cast<uintptr_t>(at) + words * sizeof *at > limit_) [[unlikely]]
      return nullptr;
    // The drain has read these lines, so they are in another core's cache.
    prefetch_to_write(reinterpret_cast<uintptr_t>(at) + BlockPool::kPrefetchBytes);
    prefetch_to_write(reinterpret_cast<uintptr_t>(at) + BlockPool::kPrefetchBytes + 64);
    return at;
  }

  // Producer: room for `words`, or nullptr if the pool is dry and the record must be dropped.
  uint64_t* reserve(size_t words, Priority priority) {
    uint64_t* at = try_reserve(words);
    return at != nullptr ? at : take_block(priority);
  }

  // Producer: makes everything before `end` visible.
  void publish(uint64_t* end) { head_.store(end, std::memory_order_release); }

  // Consumer: fixes how far `front` will go, and says whether there is anything to read.
  bool snapshot() {
    end_ = head_.load(std::memory_order_acquire);
    return tail_ != end_;
  }

  // Consumer: the next record of the snapshot, or nullptr. It stays valid until `release`.
  const uint64_t* front() {
    while (tail_ != end_) {
      if (*tail_ >> 56 != 0) [[likely]]
        return tail_;
      tail_ = block_ = pool_.block_at(*tail_);
    }
    return nullptr;
  }
  // Consumer: where the snapshot ends. If that is in a later block, a jump word comes first, and is of no record's
  // type.
  const uint64_t* end() const { return end_; }
  void pop(size_t words) { tail_ += words; }

  // Consumer: gives back the blocks that have been read to their end.
  void release() {
    while (oldest_ != block_) {
      const bool pooled = oldest_ != &origin_;
      const uint64_t* next = pool_.block_at(pooled ? oldest_[BlockPool::kBlockWords - 1] : origin_);
      if (pooled) pool_.give_back(oldest_);
      oldest_ = next;
    }
  }

 private:
  [[gnu::noinline, gnu::cold]] uint64_t* take_block(Priority priority) {
    uint64_t* block = pool_.take(priority);
    if (block == nullptr) return nullptr;
    // The link also goes in the block's last word, where `release` finds it without reading the records.
    *head_.load(std::memory_order_relaxed) = *reinterpret_cast<uint64_t*>(limit_) = pool_.index_of(block);
    limit_ = reinterpret_cast<uintptr_t>(block + BlockPool::kBlockWords - 1);
    publish(block);
    return block;
  }

  BlockPool& pool_;
  uint64_t origin_ = 0;  // room for the first jump, so that an unused ring holds no block
  std::atomic<uint64_t*> head_ = &origin_;
  uintptr_t limit_ = reinterpret_cast<uintptr_t>(&origin_);

  alignas(64) const uint64_t* tail_ = &origin_;
  const uint64_t* end_ = &origin_;
  const uint64_t* block_ = &origin_;
  const uint64_t* oldest_ = &origin_;
};

}  // namespace nccl_profiler
