// Remembers the operation that a line's arguments stood for, since a job makes the same few calls over and over. A
// later line with the same arguments then needs only its numbers read.
#pragma once

#include <array>
#include <cstring>
#include <memory>

#include "core/load/native/rank_mapping.h"
#include "core/trace/read/plain_op_parser.h"

namespace nccl_profiler {

class KnownOps {
 public:
  struct Slot {
    Op op;  // as make_op gave it
    const RankMapping::Membership* membership = nullptr;
    uint64_t round = 0;
    size_t size = 0;
    char arguments[256] = {};
  };

  // One for each thread, which stays in its cache however many ranks it reads. It holds nothing at first.
  static KnownOps& emptied() {
    thread_local const auto known = std::make_unique<KnownOps>();
    ++known->round_;
    return *known;
  }

  Slot& slot_for(std::string_view arguments) { return slots_[hash_of_arguments(arguments) >> (64 - kSlotBits)]; }
  bool holds(const Slot& slot, std::string_view arguments) const {
    return slot.round == round_ && std::string_view(slot.arguments, slot.size) == arguments;
  }
  void remember(Slot& slot, std::string_view arguments, const Op& op, const RankMapping::Membership& membership) const {
    if (arguments.size() > sizeof slot.arguments) return;
    slot.op = op;
    slot.membership = &membership;
    slot.round = round_;
    slot.size = arguments.copy(slot.arguments, arguments.size());
  }

 private:
  static constexpr int kSlotBits = 8;

  std::array<Slot, 1 << kSlotBits> slots_;
  uint64_t round_ = 0;
};

}  // namespace nccl_profiler
