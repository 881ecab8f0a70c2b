#include "core/match/start_order.h"

#include <algorithm>
#include <numeric>
#include <vector>

namespace nccl_profiler {
namespace {

constexpr int64_t kUnaligned = INT64_MAX / 4;  // an error that hides everything, and can still be added to another
constexpr int64_t kUsableErrorNs = 1'000'000;  // lateness that such an error could hide costs a job little

struct Host {
  std::span<GpuInterval*> intervals;  // by start
  int64_t start_ns = 0;               // of its middle rank
  int64_t error_ns = 0;
};

int64_t if_beyond(int64_t error_ns, int64_t ns) { return std::abs(ns) > error_ns ? ns : 0; }

// A host's start is corroborated if a rank elsewhere ran for that much longer, and ended with it. Then the wall clocks
// and a GPU's timer say the same. Below 5 ms, the usual difference between a tree's root and its leaves could match the
// usual error of NTP by chance.
int64_t corroborated_ns(const Host& host, int64_t late_ns, std::span<const GpuInterval> all) {
  constexpr int64_t kLeastNs = 5'000'000;
  if (late_ns < kLeastNs) return 0;
  const int64_t slack_ns = late_ns / 4;  // the durations are lower bounds, so they agree only roughly
  const auto shorter = [](const GpuInterval* a, const GpuInterval* b) { return a->dur_ns < b->dur_ns; };
  const GpuInterval& own = **std::max_element(host.intervals.begin(), host.intervals.end(), shorter);
  for (const GpuInterval& other : all) {
    const int64_t longer_ns = other.dur_ns - own.dur_ns;
    if (std::abs(longer_ns - late_ns) <= slack_ns && std::abs(other.end_ns() - own.end_ns()) <= slack_ns)
      return std::min(late_ns, longer_ns);
  }
  return 0;
}

void group_by_host(const Job& job, std::span<GpuInterval*> intervals, std::vector<Host>& hosts) {
  const auto clock = [&](const GpuInterval* interval) { return job.ranks[interval->rank].clock; };
  std::sort(intervals.begin(), intervals.end(), [&](const GpuInterval* a, const GpuInterval* b) {
    return std::pair(clock(a), a->start_ns) < std::pair(clock(b), b->start_ns);
  });
  hosts.clear();
  for (size_t first = 0, last = 0; first < intervals.size(); first = last) {
    const int own = clock(intervals[first]);
    while (last < intervals.size() && clock(intervals[last]) == own) ++last;
    const int64_t start_ns = intervals[std::midpoint(first, last - 1)]->start_ns;
    const int64_t error_ns = own < 0 ? kAbsent : job.clocks[own].error_at(start_ns);
    hosts.push_back({intervals.subspan(first, last - first), start_ns, error_ns < 0 ? kUnaligned : error_ns});
  }
}

}  // namespace

[[gnu::noinline]] std::optional<StartOrder> compare_starts(const Job& job, std::span<GpuInterval> intervals) {
  thread_local std::vector<GpuInterval*> sorted;
  thread_local std::vector<Host> hosts;
  sorted.clear();
  for (GpuInterval& interval : intervals) sorted.push_back(&interval);
  group_by_host(job, sorted, hosts);
  std::sort(hosts.begin(), hosts.end(), [](const Host& a, const Host& b) { return a.start_ns < b.start_ns; });
  const Host& usual = hosts[(hosts.size() - 1) / 2];

  // Until the last step, `wait_ns` holds how much later than usual the rank has started.
  StartOrder order;
  int64_t latest_ns = INT64_MIN;
  for (const Host& host : hosts) {
    const int64_t error_ns = &host == &usual ? 0 : host.error_ns + usual.error_ns;
    int64_t late_ns = if_beyond(error_ns, host.start_ns - usual.start_ns);
    if (&host == &hosts.back() && late_ns == 0)
      late_ns = corroborated_ns(host, host.start_ns - usual.start_ns, intervals);
    order.across_hosts &= error_ns <= kUsableErrorNs;
    const GpuInterval& middle = *host.intervals[(host.intervals.size() - 1) / 2];
    for (GpuInterval* interval : host.intervals) {
      // A GPU's timer is placed by when its stamps are seen, so its error can only make a start seem later.
      const int64_t after_ns = late_ns + interval->start_ns - middle.start_ns;
      interval->wait_ns = if_beyond((after_ns > 0 ? *interval : middle).clock_error_ns + kTimerTicksNs, after_ns);
      if (interval->wait_ns == 0 && std::abs(after_ns) > kUsableErrorNs) return std::nullopt;
      if (interval->wait_ns <= latest_ns) continue;
      latest_ns = interval->wait_ns;
      order.last_rank = interval->rank;
    }
  }
  if (latest_ns == 0) order.last_rank = kNoRank;
  for (GpuInterval& interval : intervals) interval.wait_ns = latest_ns - interval.wait_ns;
  return order;
}

}  // namespace nccl_profiler
