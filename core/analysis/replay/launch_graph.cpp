#include "core/analysis/replay/launch_graph.h"

#include <utility>

namespace nccl_profiler {
namespace {

// The newest node for each of a few streams or communicators.
class NewestNodes {
 public:
  // Returns the one before.
  int32_t replace(int32_t key, int32_t node) {
    const auto found = std::ranges::find(newest_, key, &std::pair<int32_t, int32_t>::first);
    if (found != newest_.end()) return std::exchange(found->second, node);
    if (newest_.size() == kMostKeys) newest_.erase(newest_.begin());
    newest_.emplace_back(key, node);
    return kNoNode;
  }

 private:
  static constexpr size_t kMostKeys = 32;  // bounds the search in a job that keeps making communicators
  std::vector<std::pair<int32_t, int32_t>> newest_;
};

// NCCL runs the kernels of one communicator in order, whatever their streams.
void find_queues(LaunchGraph& graph, const LaunchGraph::Run& run) {
  NewestNodes streams, comms;
  std::vector<int32_t> started;  // with rising starts
  for (int32_t at = run.first; at < run.end; ++at) {
    LaunchNode& node = graph.nodes[at];
    const int64_t start_ns = node.launch->start_ns;
    for (const int32_t other : {streams.replace(node.launch->stream, at), comms.replace(node.launch->comm, at)}) {
      if (other == kNoNode || !graph.ends_before(other, at)) continue;
      if (node.ahead == kNoNode || graph.end_ns(other) > graph.end_ns(node.ahead)) node.ahead = other;
    }
    node.misplaced = node.ahead != kNoNode && graph.seems_to_overlap(node.ahead, at);
    node.queued = node.ahead != kNoNode && start_ns - graph.end_ns(node.ahead) < kQueuedWithinNs;
    if (node.queued) node.queue_ns = static_cast<float>(start_ns - graph.end_ns(node.ahead));
    // A launch that was called earlier and was not yet ready belongs to other work, such as a stream that loads data.
    while (!started.empty() && graph.start_ns(started.back()) > start_ns && !graph.nodes[started.back()].queued)
      started.pop_back();
    node.last_ready = started.empty() ? kNoNode : started.back();
    started.push_back(at);
  }
}

}  // namespace

int64_t LaunchGraph::joined_ns(const LaunchNode& node) const {
  int64_t ns = kAbsent;
  for (const int32_t join : node.joins)
    if (join != kNoNode) ns = std::max(ns, end_ns(join));
  return ns;
}

LaunchGraph build_graph(const StepSample& sample, const StepTimes& times, const ParallelLayout& layout) {
  LaunchGraph graph;
  const std::vector<Period>& periods = times.steps.periods;
  for (const Window& window : sample.windows()) {
    for (const Track& track : window.tracks) {
      const auto first = static_cast<int32_t>(graph.nodes.size());
      size_t period = window.first_period;
      for (const SampledLaunch& launch : track.launches) {
        while (period > window.first_period && launch.start_ns < periods[period].time.start_ns) --period;
        while (period < window.end_period && launch.start_ns >= periods[period].time.end_ns) ++period;
        const bool measured = period > window.first_period && period < window.end_period && times.is_usual[period];
        graph.nodes.push_back({.launch = &launch, .rank = track.rank, .measured = measured});
        period = std::min(period, window.end_period - 1);
        const auto ns = static_cast<float>(launch.end_ns - launch.start_ns);
        graph.real.transfer_ns.push_back(ns - std::max(launch.wait_ns, 0.0F));
      }
      graph.runs.push_back({&track, first, static_cast<int32_t>(graph.nodes.size())});
      find_queues(graph, graph.runs.back());
    }
  }
  find_places(graph, sample, layout);
  find_joins(graph);
  find_work(graph);
  return graph;
}

}  // namespace nccl_profiler
