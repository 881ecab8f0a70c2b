#include "core/load/clock_alignment.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <utility>

namespace nccl_profiler {
namespace {

struct Estimate {
  HostClock::Point point;
  int64_t bound_ns = 0;  // how wrong it can be for known reasons
};

template <typename Value>
int64_t quantile(std::vector<Estimate>::const_iterator first, std::vector<Estimate>::const_iterator last,
                 double fraction, Value value) {
  std::vector<int64_t> values;
  std::transform(first, last, std::back_inserter(values), value);
  // Between two values it takes the middle, so that the median time goes with the median of a falling offset too.
  const double at = fraction * static_cast<double>(values.size() - 1);
  const auto upper = values.begin() + static_cast<ptrdiff_t>(std::ceil(at));
  std::nth_element(values.begin(), upper, values.end());
  return std::midpoint(at == std::ceil(at) ? *upper : *std::max_element(values.begin(), upper), *upper);
}

// Medians of stretches of time follow a drift and ignore the odd wild reading.
void fit(HostClock& clock, std::vector<Estimate>& estimates) {
  // A point needs enough estimates for a median, and enough time for a drift to exceed their scatter.
  constexpr int64_t kMostPoints = 16, kEstimatesPerPoint = 7, kNsPerPoint = 2'000'000'000;
  std::sort(estimates.begin(), estimates.end(),
            [](const auto& a, const auto& b) { return a.point.host_ns < b.point.host_ns; });
  const auto count = static_cast<int64_t>(estimates.size());
  const int64_t span_ns = estimates.back().point.host_ns - estimates.front().point.host_ns;
  const int64_t points =
      std::clamp<int64_t>(std::min(count / kEstimatesPerPoint, span_ns / kNsPerPoint), 1, kMostPoints);
  for (int64_t i = 0; i < points; ++i) {
    const auto first = estimates.cbegin() + count * i / points, last = estimates.cbegin() + count * (i + 1) / points;
    clock.points.push_back({quantile(first, last, 0.5, [](const Estimate& e) { return e.point.host_ns; }),
                            quantile(first, last, 0.5, [](const Estimate& e) { return e.point.offset_ns; })});
  }
  const auto residual = [&](const Estimate& e) {
    return std::abs(e.point.offset_ns - clock.offset_at(e.point.host_ns)) / 2;
  };
  // The stated error is the scatter that nine estimates in ten stay within, plus the bound of the better estimates:
  // those of short transfers. Halving and capping keep the nonsense of a damaged trace from overflowing.
  constexpr int64_t kUselessNs = 1'000'000'000'000;
  const int64_t scatter = 2 * std::min(quantile(estimates.begin(), estimates.end(), 0.9, residual), kUselessNs);
  const int64_t bound =
      quantile(estimates.begin(), estimates.end(), 0.25, [](const Estimate& e) { return e.bound_ns; });
  clock.error_ns = std::min(scatter + bound, kUselessNs);
  const auto common_ns = [&](const Estimate& e) { return on_common_clock(e.point.host_ns, e.point.offset_ns); };
  clock.measured = {common_ns(estimates.front()), common_ns(estimates.back())};
}

// Aligns the clocks that share a moment with one that is aligned already. False if there is none.
bool align_neighbours(std::vector<HostClock>& clocks, const std::vector<SharedEnd>& ends, bool by_pairs) {
  std::map<int, std::vector<Estimate>> estimates;
  for (const SharedEnd& end : ends) {
    if (end.pair != by_pairs) continue;
    const auto error = [&](const SharedEnd::OnHost& host) { return clocks[host.clock].error_ns + host.error_ns; };
    const SharedEnd::OnHost* known = nullptr;
    for (const SharedEnd::OnHost& host : end.hosts)
      if (clocks[host.clock].error_ns >= 0 && (known == nullptr || error(host) < error(*known))) known = &host;
    if (known == nullptr) continue;
    const int64_t common_ns = on_common_clock(known->end_ns, clocks[known->clock].offset_at(known->end_ns));
    for (const SharedEnd::OnHost& host : end.hosts) {
      if (clocks[host.clock].error_ns >= 0) continue;
      estimates[host.clock].push_back(
          {{host.end_ns, common_ns - host.end_ns}, error(*known) + host.error_ns + end.transfer_ns});
    }
  }
  for (auto& [clock, own] : estimates) fit(clocks[clock], own);
  return !estimates.empty();
}

}  // namespace

void align_clocks(std::vector<HostClock>& clocks, const std::vector<SharedEnd>& ends) {
  if (clocks.empty()) return;
  clocks[0].error_ns = 0;
  while (align_neighbours(clocks, ends, false) || align_neighbours(clocks, ends, true)) {
  }
}

void correct_wrong_clocks(std::vector<HostClock>& clocks, const std::vector<StartSeries>& series) {
  std::vector<bool> settled;
  settled.reserve(clocks.size());
  for (const HostClock& clock : clocks) settled.push_back(clock.error_ns >= 0);
  for (bool more = true; std::exchange(more, false);) {
    for (const auto& [clock, other, starts] : series) {
      if (settled[clock] || !settled[other] || starts.size() < 2) continue;
      settled[clock] = more = true;
      std::vector<int64_t> offsets;
      offsets.reserve(starts.size());
      for (const auto& [seq, own_ns, other_ns] : starts)
        offsets.push_back(on_common_clock(other_ns, clocks[other].offset_at(other_ns)) - own_ns);
      const auto middle = offsets.begin() + std::ssize(offsets) / 2;
      std::nth_element(offsets.begin(), middle, offsets.end());
      const int64_t period_ns = (starts.back().own_ns - starts[0].own_ns) / (starts.back().seq - starts[0].seq);
      // The median of many waits can be twice their mean, and no more.
      if (std::abs(*middle) / 2 > period_ns) clocks[clock].points = {{starts[0].own_ns, *middle}};
    }
  }
}

}  // namespace nccl_profiler
