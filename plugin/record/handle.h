// Event handles and contexts. They are salted integers, never pointers, because NCCL hands back stale ones, repeats
// them, and under PXN passes those of another process.
#pragma once

#include <cstdint>

namespace nccl_profiler {

inline constexpr unsigned kMaxRanks = 64;  // GPUs in one process
inline constexpr unsigned kMaxChannels = 64;

// From the top: a set bit, which no pointer has | salt 12 | kind 3 | rank 6 | number 36 | detail 6.
// The low 48 bits are the payload. A transfer's is its id 32 | step 16.
struct Handle {
  // The stop of those before kGroup tells nothing, so one bit says whether a stop must be looked at.
  enum Kind : uint64_t { kInert, kCall, kOperation, kChannel, kGroup, kTransfer, kStep, kHandOver };

  // The detail of a kCall handle. That of a kChannel handle is the channel.
  enum CallDetail : unsigned { kNumbered = 1, kCaptured = 2, kIgnored = 4 };

  static constexpr uint64_t kNumberMask = (uint64_t{1} << 36) - 1;
  static constexpr uint64_t kDetailMask = 63;
  static constexpr uint64_t kPayloadMask = (uint64_t{1} << 48) - 1;

  static uint64_t make_salt(uint64_t random) { return (random << 51) | uint64_t{1} << 63; }
  static uint64_t payload(unsigned rank, unsigned detail, uint64_t number) {
    return uint64_t{rank} << 42 | (number & kNumberMask) << 6 | detail;
  }
  static Handle make(uint64_t salt, Kind kind, uint64_t payload = 0) { return {salt | uint64_t{kind} << 48 | payload}; }
  static Handle from(const void* pointer) { return {reinterpret_cast<uintptr_t>(pointer)}; }

  bool is(uint64_t salt, Kind kind) const { return (bits ^ salt) >> 48 == kind; }
  bool looks_like(Kind wanted) const { return bits >> 63 != 0 && kind() == wanted; }  // whatever its salt
  uint64_t kind() const { return bits >> 48 & 7; }
  bool has_telling_stop() const { return (bits >> 48 & kGroup) != 0; }
  unsigned rank() const { return bits >> 42 & 63; }
  unsigned detail() const { return bits & kDetailMask; }
  uint64_t number() const { return bits >> 6 & kNumberMask; }
  uint64_t payload() const { return bits & kPayloadMask; }
  Handle without_detail() const { return {bits & ~kDetailMask}; }
  // The handle of an operation's channel 0. Those of its other channels follow it.
  Handle first_channel() const { return {bits + (uint64_t{kChannel - kOperation} << 48)}; }
  Handle operation() const { return {without_detail().bits - (uint64_t{kChannel - kOperation} << 48)}; }  // a channel's
  void* pointer() const { return reinterpret_cast<void*>(bits); }

  // The whole number nearest to `near` that has this handle's low bits.
  int64_t number_near(int64_t near) const {
    return near + (static_cast<int64_t>((number() - static_cast<uint64_t>(near)) << 28) >> 28);
  }

  uint64_t bits = 0;
};

// From the top: a set bit | salt of the process 35 | generation 14 | slot 14.
struct Context {
  static constexpr unsigned kSlots = 1 << 14;

  static uint64_t make(uint64_t random, uint64_t generation, unsigned slot) {
    return uint64_t{1} << 63 | random << 28 | generation % kSlots << 14 | slot;
  }
  static unsigned slot(uint64_t context) { return context % kSlots; }
  static bool same_process(uint64_t one, uint64_t other) { return (one ^ other) >> 28 == 0; }
};

}  // namespace nccl_profiler
