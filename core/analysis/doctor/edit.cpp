#include "core/analysis/doctor/edit.h"

#include <cmath>

namespace nccl_profiler::doctor {
namespace {

constexpr size_t kMostReordered = 8;

// Lower is likelier. `odd_used` and `usual_used` calls are explained by the edit itself.
double doubt(const Difference& difference, size_t odd_used, size_t usual_used) {
  const auto odd = difference.odd.subspan(odd_used), expected = difference.expected.subspan(usual_used);
  const size_t compared = std::min({odd.size(), expected.size(), kCallsCompared});
  size_t run = 0;
  while (run < compared && agree(odd[run], expected[run])) ++run;
  // A forecast that fails proves less than real calls that differ.
  if (run < compared) return (usual_used + run < difference.usual.size() ? 100.0 : 40.0) - static_cast<double>(run);
  // Hosts that run ahead stop at the same place in the program.
  const bool ran_ahead = difference.odd.size() > 1 || difference.usual.size() > 1;
  const bool level = odd.size() + usual_used == difference.usual.size();
  return difference.at_end && ran_ahead && !level ? 0.5 : 0;
}

}  // namespace

std::vector<Call> with_forecast(const std::vector<Call>& history, std::span<const Call> usual) {
  constexpr size_t kWanted = 2 * kCallsCompared;
  if (usual.size() >= kWanted) return {usual.begin(), usual.begin() + kWanted};
  std::vector<Call> calls = history;
  calls.insert(calls.end(), usual.begin(), usual.end());
  size_t period = history.empty() ? 0 : calls.size();  // nothing has repeated yet: the program may be in its first step
  for (size_t shift = 1, longest = 0; shift + longest < calls.size(); ++shift) {
    size_t run = 0;
    while (run + shift < calls.size() && agree(calls[calls.size() - 1 - run], calls[calls.size() - 1 - run - shift]))
      ++run;
    if (run <= longest) continue;
    longest = run;
    period = shift;
  }
  while (period > 0 && calls.size() < history.size() + kWanted) calls.push_back(Call(calls[calls.size() - period]));
  return {calls.begin() + std::ssize(history), calls.end()};
}

Edit explain(const Difference& difference) {
  const auto odd = difference.odd, expected = difference.expected;
  Edit best;
  double least = (difference.odd_call_is_known ? 1.7 : 1.0) + doubt(difference, 1, 1);
  const auto consider = [&](Edit::Kind kind, size_t calls, double cost) {
    if (cost >= least) return;
    least = cost;
    best = {kind, calls};
  };
  for (size_t calls = 2; calls <= std::min({kMostReordered, odd.size(), expected.size()}); ++calls) {
    if (!std::is_permutation(odd.begin(), odd.begin() + calls, expected.begin(), agree)) continue;
    consider(Edit::Kind::kReordered, calls, 0.9 + 0.1 * static_cast<double>(calls) + doubt(difference, calls, calls));
    break;
  }
  for (size_t calls = 1; calls <= kCallsCompared; ++calls) {
    const double cost = 1.15 + 0.5 * std::log2(calls);
    if (calls < expected.size() && agree(odd[0], expected[calls]))
      consider(Edit::Kind::kSkipped, calls, cost + doubt(difference, 0, calls));
    if (calls < odd.size() && agree(odd[calls], expected[0]))
      consider(Edit::Kind::kAdded, calls, cost + 0.05 + doubt(difference, calls, 0));
  }
  return best;
}

}  // namespace nccl_profiler::doctor
