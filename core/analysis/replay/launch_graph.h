// What each sampled launch had to wait for, and how much work its rank did before it.
//
// A launch starts once it is *ready* and the launch ahead of it on its stream has ended. It ends a *transfer* after its
// last partner has started. The rank's computation is not in the trace, but it is what makes launches ready: after the
// last launch became ready, it waits for the launches whose results it needs, which are its *joins*, and then *works*.
//
//     ready = max(the last launch's ready, the ends of its joins) + work
//     start = max(ready, the end of the launch ahead)
//     end   = max(the starts of all partners) + transfer
//
// A tensor-parallel AllReduce is joined by the next launch. One of DDP's buckets is not, since the backward pass goes
// on beside it. Which of the two it is shows only across many samples, so launches are sorted into *places*: the same
// point of the program in every step and on every replica. places.cpp finds those, and joins.cpp and work.cpp the rest.
#pragma once

#include "core/analysis/replay/layout.h"
#include "core/match/wait_split.h"

namespace nccl_profiler {

inline constexpr int32_t kNoNode = -1;

struct LaunchNode {
  const SampledLaunch* launch = nullptr;
  int32_t rank = kNoRank;
  int32_t place = -1;  // -1 if its work is not to be compared or changed
  int32_t cycle = 0;   // equal for the launches of one step, on all replicas
  // Earlier launches of its rank.
  int32_t ahead = kNoNode, last_ready = kNoNode;
  std::array<int32_t, 2> joins = {kNoNode, kNoNode};
  float queue_ns = 0;      // from the end of the launch ahead to its start, if it was queued
  bool queued = false;     // it started as soon as the launch ahead had ended, so it may have been ready long before
  bool misplaced = false;  // it or the launch ahead has a wrong start, so the gap between them says nothing
  bool measured = false;   // it lies in a step that counts
};

// The times that a replay may change, by node.
struct Durations {
  std::vector<float> work_ns, transfer_ns;
};

struct LaunchGraph {
  struct Run {
    const Track* track = nullptr;
    int32_t first = 0, end = 0;
  };

  std::vector<LaunchNode> nodes;             // window by window, rank by rank, in the order of the calls
  std::vector<Run> runs;                     // one for each track
  std::vector<std::vector<int32_t>> places;  // the nodes of each, rising
  std::vector<uint64_t> place_kinds;  // equal for places of one stage that lie between the same two kinds of launch
  Durations real;

  int64_t start_ns(int32_t node) const { return nodes[node].launch->start_ns; }
  int64_t end_ns(int32_t node) const { return nodes[node].launch->end_ns; }
  // Times that were rounded, or that two clocks gave, can make one launch seem to begin a little before another ends.
  bool seems_to_overlap(int32_t earlier, int32_t node) const {
    constexpr int64_t kMostOverlapNs = 500'000;
    const int64_t ns = std::clamp((end_ns(earlier) - start_ns(earlier)) / 4, kTimerTicksNs, kMostOverlapNs);
    return end_ns(earlier) > start_ns(node) + ns;
  }
  // A stream runs one kernel at a time, so there a correction of the GPU's clock explains a larger overlap too.
  bool ends_before(int32_t earlier, int32_t node) const {
    const SampledLaunch &one = *nodes[earlier].launch, &next = *nodes[node].launch;
    return !seems_to_overlap(earlier, node) ||
           (one.stream == next.stream && one.stream != kAbsent &&
            one.end_ns - next.start_ns <= int64_t{one.clock_error_ns} + next.clock_error_ns);
  }
  // When the last of its joins ended.
  int64_t joined_ns(const LaunchNode& node) const;
};

// The graph points into the sample.
LaunchGraph build_graph(const StepSample& sample, const StepTimes& times, const ParallelLayout& layout);

// Its stages, in this order.
void find_places(LaunchGraph& graph, const StepSample& sample, const ParallelLayout& layout);
void find_joins(LaunchGraph& graph);
void find_work(LaunchGraph& graph);

// Calls `visit` with each run of neighbouring `nodes` that have an equal `key`.
void for_each_group(std::span<const int32_t> nodes, auto key, auto visit) {
  for (size_t first = 0, end = 0; first < nodes.size(); first = end) {
    while (end < nodes.size() && key(nodes[end]) == key(nodes[first])) ++end;
    visit(nodes.subspan(first, end - first));
  }
}

}  // namespace nccl_profiler
