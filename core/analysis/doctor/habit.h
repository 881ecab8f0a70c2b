// Tells whether a rank has left the pattern of calls that it repeated. Where the sides of a disagreement are equal,
// that says where to start. It proves nothing: the others may be the ones that failed to leave it.
#pragma once

#include <cstdint>
#include <vector>

namespace nccl_profiler::doctor {

enum class Habit : uint8_t { kKept, kBroken, kNone };

// `calls` holds a hash of each, oldest first.
Habit habit_of(const std::vector<uint32_t>& calls);

}  // namespace nccl_profiler::doctor
