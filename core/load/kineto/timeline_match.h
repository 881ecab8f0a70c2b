// Pairs the events of two timelines of one rank, PyTorch's and the plugin's, which were taken with different clocks.
//
// The clocks may be any distance apart, drift, and jump a little. So only the gaps between events and their durations
// can be compared. Training repeats itself, which makes an offset that is one step off fit almost as well as the true
// one. But it does not repeat itself to the microsecond:
//
//   the plugin saw kernels start at   0   1,000   2,030   3,010   4,050 us
//   PyTorch saw kernels start at          7,000   8,031   9,010 us
//
// If PyTorch's first kernel is the plugin's first, the offset is 7,000 us, and the next two miss by 31 and 20 us. If it
// is the plugin's second, the offset is 6,000 us, and they miss by 1 and 0 us. The closer a hit, the more evidence it
// gives for its offset. There are three stages:
//
// 1. Search. An event of PyTorch's is tried against every event of the plugin's, by the evidence of the next few. One
//    must win by a clear lead. Where steps repeat so closely that none does, the best meet again in longer trials.
//    This is done once in each half of PyTorch's timeline.
// 2. Follow. From the better of the two winners, each pair predicts the next, in both directions. That tracks drift.
//    Where the predictions keep failing, a search nearby looks for a jump of the clock.
// 3. Check. The pairs must agree with both searches, or else fit very closely, and they must take in at least half of
//    the plugin's events of that time. Otherwise nothing is paired.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

namespace nccl_profiler {

struct TimelineEvent {
  int64_t time_ns = 0;
  int64_t dur_ns = -1;  // negative: not compared
  int index = 0;        // the caller's
};

struct EventPair {
  int torch = 0, plugin = 0;  // TimelineEvent::index
  int64_t offset_ns = 0;      // PyTorch's time less the plugin's
};

// `torch` is a window of the run with little missing inside it. `plugin` may reach far beyond that, and may have holes.
// `can_pair` takes the index of an event of each, in that order, and says whether all but their times agree.
std::vector<EventPair> match_timelines(std::vector<TimelineEvent> torch, std::vector<TimelineEvent> plugin,
                                       const std::function<bool(int, int)>& can_pair);

}  // namespace nccl_profiler
