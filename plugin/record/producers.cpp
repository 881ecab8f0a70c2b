#include "plugin/record/producers.h"

#include <new>
#include <system_error>

#include "plugin/record/recorder.h"

namespace nccl_profiler {

constinit Producers::Table Producers::table_{};

Producers::Producers(Recorder& recorder, BlockPool& pool) : recorder_(recorder), pool_(pool) {
  if (const int error = pthread_key_create(&key_, detach)) throw std::system_error(error, std::generic_category());
}

void Producers::forget_threads() {
  for (std::atomic<uintptr_t>& thread : table_.threads) thread.store(0, std::memory_order_relaxed);
}

// At the end of the producer's thread.
void Producers::detach(void* value) {
  Producer& producer = *static_cast<Producer*>(value);
  producer.recorder.end_thread(producer);
  producer.group = {};
  producer.stacks.reset();
  if (find() != nullptr) table_.threads[slot_of(thread_pointer())].store(0, std::memory_order_release);
  producer.taken.store(false, std::memory_order_release);
}

Producer* Producers::attach() {
  auto* producer = static_cast<Producer*>(pthread_getspecific(key_));
  if (producer == nullptr) {
    producer = adopt_or_create();
    if (producer == nullptr) return nullptr;
    if (pthread_setspecific(key_, producer) != 0) {
      producer->taken.store(false, std::memory_order_release);
      return nullptr;
    }
  }
  // A live thread keeps its slot, so that two threads never fight over one.
  const size_t slot = slot_of(thread_pointer());
  uintptr_t nobody = 0;
  if (table_.threads[slot].load(std::memory_order_relaxed) == nobody &&
      table_.threads[slot].compare_exchange_strong(nobody, thread_pointer(), std::memory_order_acquire))
    table_.producers[slot] = producer;
  return producer;
}

Producer* Producers::adopt_or_create() {
  for (Producer* producer = first(); producer != nullptr; producer = producer->next) {
    if (!producer->taken.load(std::memory_order_relaxed) && !producer->taken.exchange(true, std::memory_order_acquire))
      return producer;
  }
  auto* producer = new (std::nothrow) Producer(recorder_, pool_, created_.fetch_add(1, std::memory_order_relaxed));
  if (producer == nullptr) return nullptr;
  pool_.grow(BlockPool::kBlockBytes);  // for the block that even a quiet thread holds
  producer->next = first_.load(std::memory_order_relaxed);
  while (!first_.compare_exchange_weak(producer->next, producer, std::memory_order_acq_rel)) {
  }
  return producer;
}

}  // namespace nccl_profiler
