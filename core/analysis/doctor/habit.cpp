#include "core/analysis/doctor/habit.h"

#include <array>
#include <cstddef>
#include <map>

namespace nccl_profiler::doctor {

// A slip leaves a few neighbouring triples of calls that occur only once. The first quarter may hold a program's
// set-up.
Habit habit_of(const std::vector<uint32_t>& calls) {
  constexpr std::size_t kFewestCalls = 16, kLongestSlip = 8;
  if (calls.size() < kFewestCalls) return Habit::kNone;
  const auto triple = [&](std::size_t at) { return std::array{calls[at - 2], calls[at - 1], calls[at]}; };
  std::map<std::array<uint32_t, 3>, int> counts;
  for (std::size_t at = 2; at < calls.size(); ++at) ++counts[triple(at)];
  std::vector<std::size_t> novel;
  for (std::size_t at = calls.size() / 4; at < calls.size(); ++at)
    if (counts[triple(at)] == 1) novel.push_back(at);
  if (novel.empty()) return Habit::kKept;
  return novel.front() > calls.size() * 2 / 3 && novel.back() - novel.front() < kLongestSlip ? Habit::kBroken
                                                                                             : Habit::kNone;
}

}  // namespace nccl_profiler::doctor
