#include "core/job/name.h"

#include <array>
#include <cstring>
#include <mutex>
#include <string>
#include <unordered_map>

namespace nccl_profiler {
namespace {

class NameTable {
 public:
  NameTable() {
    // In the order of the constants in name.h.
    for (const char* text : {"", "AllReduce", "AllGather", "ReduceScatter", "Broadcast", "Reduce", "Send", "Recv",
                             "AlltoAll", "Gather", "Scatter"})
      find(text);
    overflow_ = find("(other)");
  }

  uint16_t find(std::string_view text) {
    const std::lock_guard lock(mutex_);
    std::string key(text);
    if (const auto found = ids_.find(key); found != ids_.end()) return found->second;
    if (ids_.size() == texts_.size()) return overflow_;
    const auto id = static_cast<uint16_t>(ids_.size());
    texts_[id] = ids_.emplace(std::move(key), id).first->first;
    return id;
  }

  // Needs no lock: an entry is written once, before its id is handed out.
  std::string_view text(uint16_t id) const { return texts_[id]; }

 private:
  std::mutex mutex_;
  std::unordered_map<std::string, uint16_t> ids_;
  std::array<std::string_view, 4096> texts_;
  uint16_t overflow_ = 0;
};

NameTable& table() {
  static NameTable& instance = *new NameTable;
  return instance;
}

}  // namespace

Name::Name(std::string_view text) {
  if (text.empty()) return;
  struct Cached {
    std::string_view text;
    uint16_t id = 0;
  };
  thread_local std::array<Cached, 256> cache;
  const auto byte = [&](size_t at) -> size_t { return static_cast<unsigned char>(text[at]); };
  Cached& slot = cache[(text.size() * 37 + byte(0) * 7 + byte(text.size() - 1)) % cache.size()];
  if (slot.text != text) {
    slot.id = table().find(text);
    slot.text = table().text(slot.id);
  }
  id_ = slot.id;
}

std::string_view Name::text() const { return table().text(id_); }

}  // namespace nccl_profiler
