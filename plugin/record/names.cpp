#include "plugin/record/names.h"

#include <algorithm>
#include <cstring>

namespace nccl_profiler {

Names::Names() {
  for (const char* name : {"Send", "Recv", "Broadcast", "Reduce", "Gather", "Scatter"}) find_or_add(name);
}

NameId Names::learn(const char* text) {
  if (text == nullptr) return kNone;
  constexpr size_t kProbes = 4;
  const auto address = reinterpret_cast<uintptr_t>(text);
  std::atomic<uint64_t>* vacant = nullptr;
  for (size_t probe = 0; probe < kProbes && vacant == nullptr; ++probe) {
    // Slot 0 stays empty: it is the null string's.
    const size_t slot = (slot_of(address) + probe) % kSlots;
    const uint64_t entry = by_address_[slot].load(std::memory_order_acquire);
    if (entry >> 8 == address) return static_cast<NameId>(entry);
    if (entry == 0 && slot != 0) vacant = &by_address_[slot];
  }
  const NameId id = find_or_add({text, strnlen(text, sizeof Text::bytes)});
  if (vacant != nullptr) vacant->store(address << 8 | id, std::memory_order_release);
  return id;
}

NameId Names::find_or_add(std::string_view wanted) {
  if (wanted.empty()) return kNone;
  const size_t used = std::min(used_.load(std::memory_order_relaxed), kCount);
  for (size_t id = 1; id < used; ++id)
    if (text(id) == wanted) return id;
  const size_t id = used_.fetch_add(1, std::memory_order_relaxed);
  if (id >= kCount) return kNone;
  wanted.copy(texts_[id].bytes, wanted.size());
  texts_[id].size.store(wanted.size(), std::memory_order_release);
  return id;
}

}  // namespace nccl_profiler
