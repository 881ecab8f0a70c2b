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
    Op op;                                                // as make_op gave it
    const RankMapping::Membership* membership = nullptr;  // not known yet in the first pass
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

  // What is known of a plain `op` line of that writer, whose numbers are then in `plain`. Null for any other line.
  [[gnu::always_inline]] const Slot* find(std::string_view text, std::string_view src, PlainOpLine& plain) {
    if (!parser_.parse(text, src, plain)) [[unlikely]]
      return nullptr;
    const Slot& slot = slot_for(plain.arguments);
    return slot.round == round_ && std::string_view(slot.arguments, slot.size) == plain.arguments ? &slot : nullptr;
  }

  // `line` is the result of decoding `text` in full, and `op` that of make_op.
  void remember(std::string_view text, std::string_view src, const OpLine& line, const Op& op,
                const RankMapping::Membership* membership = nullptr) {
    // Another program may have written its keys in another order, and the numbers among the arguments.
    PlainOpLine plain;
    if (!parser_.parse(text, src, plain) || !plain.has_numbers_of(line)) return;
    Slot& slot = slot_for(plain.arguments);
    if (plain.arguments.size() > sizeof slot.arguments) return;
    slot.op = op;
    slot.membership = membership;
    slot.round = round_;
    slot.size = plain.arguments.copy(slot.arguments, plain.arguments.size());
  }

 private:
  static constexpr int kSlotBits = 8;

  [[gnu::always_inline]] Slot& slot_for(std::string_view arguments) {
    return slots_[hash_of_arguments(arguments) >> (64 - kSlotBits)];
  }

  PlainOpParser parser_;
  std::array<Slot, 1 << kSlotBits> slots_;
  uint64_t round_ = 0;
};

}  // namespace nccl_profiler
