// Finds the smallest slip that explains why one rank's next calls differ from the others'.
#pragma once

#include <span>

#include "core/analysis/doctor/call.h"

namespace nccl_profiler::doctor {

// An explanation is trusted once this many calls after it agree.
inline constexpr size_t kCallsCompared = 32;

struct Edit {
  enum class Kind : uint8_t { kChanged, kReordered, kSkipped, kAdded };

  Kind kind = Kind::kChanged;
  size_t calls = 1;
};

// `usual`, and after it the calls that would follow if the program repeated what it did in `history`.
std::vector<Call> with_forecast(const std::vector<Call>& history, std::span<const Call> usual);

struct Difference {
  std::span<const Call> odd, usual;  // their first calls disagree
  std::span<const Call> expected;    // from with_forecast
  bool odd_call_is_known = false;    // the program has made such a call before
  bool at_end = false;               // no rank makes more calls than these
};

Edit explain(const Difference& difference);

}  // namespace nccl_profiler::doctor
