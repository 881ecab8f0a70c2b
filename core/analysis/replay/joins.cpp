// Finds out which earlier launches a rank's computation waits for.
//
// The candidates are the last three launches, and the last ones on the same and on another stream. The computation is
// taken to wait for each of them, unless the samples of a place show one of three things.
//
// - The launch starts while the candidate still runs.
// - Whenever the candidate took long, the launch followed it much sooner than usual. So it was ready.
// - A candidate that happens to end 1 ms later leaves a gap that is 1 ms shorter. So the work went on beside it.
//
// A candidate that always ends well before the launch, after the same time, shows none of these, and the third can show
// by chance. So for the launch just before it, a place follows most places between the same two kinds of launch, unless
// its own evidence is clear. FSDP's first layer, which computes while the second one's weights arrive, needs that.
#include <map>

#include "core/analysis/replay/launch_graph.h"

namespace nccl_profiler {
namespace {

constexpr size_t kCandidates = 5;
using Candidates = std::array<int32_t, kCandidates>;

// A clock's correction or an odd step can make a few samples look otherwise.
constexpr double kStrayShare = 0.02;
// The slope is 0 if the computation waits and -1 if it does not, so this is half-way. It must also be this many
// standard errors, from this many samples.
constexpr double kSlopeOfOverlap = -0.5, kErrorsOfSlope = 3, kFewestForSlope = 8;
// More samples than this add nothing but time.
constexpr size_t kMostSamples = 1024;

std::vector<Candidates> list_candidates(const LaunchGraph& graph) {
  std::vector<Candidates> all(graph.nodes.size());
  for (const LaunchGraph::Run& run : graph.runs) {
    int32_t other_stream = kNoNode;
    for (int32_t at = run.first; at < run.end; ++at) {
      if (at > run.first && graph.nodes[at - 1].launch->stream != graph.nodes[at].launch->stream) other_stream = at - 1;
      const auto back = [&](int32_t launches) { return at - launches >= run.first ? at - launches : kNoNode; };
      all[at] = {back(1), back(2), back(3), graph.nodes[at].ahead, other_stream};
    }
  }
  return all;
}

// The slope of y on x, with z held constant, from deviations within groups of samples.
class PartialSlope {
 public:
  struct Sample {
    double x, y, z;
  };

  void add_group(std::span<const Sample> group) {
    if (group.size() < 2) return;
    const auto size = static_cast<double>(group.size());
    Sample mean{};
    for (const auto& [x, y, z] : group) mean = {mean.x + x / size, mean.y + y / size, mean.z + z / size};
    for (const Sample& sample : group) {
      const double x = sample.x - mean.x, y = sample.y - mean.y, z = sample.z - mean.z;
      xx_ += x * x, xy_ += x * y, xz_ += x * z, yy_ += y * y, yz_ += y * z, zz_ += z * z;
    }
    freedom_ += size - 1;
  }

  bool shows_overlap() const {
    const double xx = xx_ - xz_ * xz_ / zz_, xy = xy_ - xz_ * yz_ / zz_, yy = yy_ - yz_ * yz_ / zz_;
    if (freedom_ < kFewestForSlope || xx <= 0) return false;
    const double slope = xy / xx, error = std::sqrt(std::max(yy - slope * xy, 0.0) / (freedom_ - 2) / xx);
    return slope < kSlopeOfOverlap && -slope > kErrorsOfSlope * error;
  }

 private:
  double xx_ = 0, xy_ = 0, xz_ = 0, yy_ = 0, yz_ = 0, zz_ = 1, freedom_ = 0;
};

// What the samples of a place say about a candidate.
enum class Sign : uint8_t { kClearJoin, kNone, kLikelyOverlap, kClearOverlap };

class JoinFinder {
 public:
  explicit JoinFinder(LaunchGraph& graph) : graph_(graph), candidates_(list_candidates(graph)) {}

  Sign find_sign(std::span<const int32_t> place, size_t slot) {
    place = without_misplaced(place);
    if (runs_beside(place, slot)) return Sign::kClearOverlap;
    if (is_called_after(place, slot)) return Sign::kClearJoin;
    if (was_ready_earlier(place, slot)) return Sign::kClearOverlap;
    if (needs_data(place, slot)) return Sign::kClearJoin;
    return gap_shrinks(place, slot) ? Sign::kLikelyOverlap : Sign::kNone;
  }

  void decide(std::span<const int32_t> place, bool overlaps_last) {
    for (size_t slot = 0; slot < kCandidates; ++slot) {
      if (std::ranges::none_of(place, [&](int32_t node) { return would_add(node, slot); })) continue;
      if (slot > 0 && find_sign(place, slot) >= Sign::kLikelyOverlap) continue;
      for (const int32_t node : place)
        if (!overlaps_last || candidates_[node][slot] != candidates_[node][0]) join(node, slot);
    }
  }

  // With nothing to compare, it joins whatever had ended.
  void decide_alone(int32_t node) {
    for (size_t slot = 0; slot < kCandidates; ++slot) join(node, slot);
  }

 private:
  // In a short job, one such sample would be more than the stray share. The result is valid until the next call.
  std::span<const int32_t> without_misplaced(std::span<const int32_t> place) {
    trusted_.clear();
    std::ranges::remove_copy_if(place, std::back_inserter(trusted_),
                                [&](int32_t at) { return graph_.nodes[at].misplaced; });
    return trusted_.empty() ? place : trusted_;
  }

  // A join also holds for all that was ahead of it.
  bool would_add(int32_t node, size_t slot) const {
    const int32_t candidate = candidates_[node][slot];
    return candidate != kNoNode && std::ranges::none_of(graph_.nodes[node].joins, [&](int32_t join) {
             return join >= candidate && graph_.nodes[join].launch->stream == graph_.nodes[candidate].launch->stream &&
                    graph_.end_ns(join) >= graph_.end_ns(candidate);
           });
  }

  void join(int32_t node, size_t slot) {
    const int32_t candidate = candidates_[node][slot];
    if (!would_add(node, slot) || !graph_.ends_before(candidate, node)) return;
    const auto end_ns = [&](int32_t join) { return join == kNoNode ? INT64_MIN : graph_.end_ns(join); };
    int32_t& earliest = *std::ranges::min_element(graph_.nodes[node].joins, {}, end_ns);
    if (end_ns(candidate) > end_ns(earliest)) earliest = candidate;
  }

  bool runs_beside(std::span<const int32_t> place, size_t slot) const {
    const auto overlaps = [&](int32_t node) {
      return candidates_[node][slot] != kNoNode && !graph_.ends_before(candidates_[node][slot], node);
    };
    return static_cast<double>(std::ranges::count_if(place, overlaps)) > kStrayShare * std::ssize(place);
  }

  // The host itself has waited for it.
  bool is_called_after(std::span<const int32_t> place, size_t slot) const {
    const auto is_earlier = [&](int32_t node) {
      const int32_t candidate = candidates_[node][slot];
      return candidate != kNoNode && graph_.nodes[node].launch->call_ns < graph_.end_ns(candidate);
    };
    return static_cast<double>(std::ranges::count_if(place, is_earlier)) <= kStrayShare * std::ssize(place);
  }

  // The last moment at which the computation was seen before this launch. A queued launch's start does not show it.
  int64_t last_seen_ns(int32_t node) const {
    constexpr int kMostLaunches = 16;
    int32_t earlier = graph_.nodes[node].last_ready;
    for (int launches = 0; launches < kMostLaunches && earlier != kNoNode && graph_.nodes[earlier].queued; ++launches) {
      if (graph_.nodes[earlier].last_ready == kNoNode) break;
      earlier = graph_.nodes[earlier].last_ready;
    }
    return std::max(earlier == kNoNode ? kAbsent : graph_.start_ns(earlier), graph_.joined_ns(graph_.nodes[node]));
  }

  // Whether the candidate ended later in the samples that `is_behind`, and left less than this share of the usual gap.
  bool gap_closes(std::span<const int32_t> place, size_t slot, double share, auto is_behind) const {
    struct Times {
      Moments until_end, after_end;  // of the candidate
    } behind, free;
    for (const int32_t at : place) {
      const int32_t candidate = candidates_[at][slot];
      if (candidate == kNoNode) continue;
      Times& times = is_behind(at, candidate) ? behind : free;
      times.until_end.add(static_cast<double>(graph_.end_ns(candidate) - last_seen_ns(at)));
      times.after_end.add(static_cast<double>(graph_.start_ns(at) - graph_.end_ns(candidate)));
    }
    constexpr double kLonger = 1.25;
    return free.after_end.count > 0 && behind.after_end.count > kStrayShare * free.after_end.count &&
           behind.until_end.mean() > kLonger * std::max(free.until_end.mean(), 0.0) &&
           behind.after_end.mean() < share * free.after_end.mean();
  }

  bool was_ready_earlier(std::span<const int32_t> place, size_t slot) const {
    const std::vector<LaunchNode>& nodes = graph_.nodes;
    const auto is_right_behind = [&](int32_t at) {
      return nodes[at].queued && nodes[at].ahead == candidates_[at][slot];
    };
    if (std::ranges::all_of(place, is_right_behind)) return true;
    if (needs_data(place, slot)) return false;
    // Where only the candidate was queued, the gap may be shorter because that rank is quicker, but hardly fourfold.
    return gap_closes(place, slot, 0.9, [&](int32_t at, int32_t) { return nodes[at].queued; }) ||
           gap_closes(place, slot, 0.25, [&](int32_t, int32_t candidate) { return nodes[candidate].queued; });
  }

  // A rank that is quick in this step waits longer and also has a shorter gap, without any overlap. So each rank is
  // compared only with itself, and its gaps before the candidate are held constant.
  bool gap_shrinks(std::span<const int32_t> place, size_t slot) {
    PartialSlope slope;
    const auto rank_of = [&](int32_t node) { return graph_.nodes[node].rank; };
    for_each_group(place.first(std::min(place.size(), kMostSamples)), rank_of, [&](std::span<const int32_t> own) {
      samples_.clear();
      for (const int32_t at : own) {
        const LaunchNode& node = graph_.nodes[at];
        const int32_t candidate = candidates_[at][slot];
        if (candidate == kNoNode || node.queued || node.last_ready == kNoNode) continue;
        const int64_t otherwise_ns = last_seen_ns(at), end_ns = graph_.end_ns(candidate);
        if (otherwise_ns == kAbsent || end_ns <= otherwise_ns) continue;
        samples_.push_back({static_cast<double>(end_ns - otherwise_ns),
                            static_cast<double>(node.launch->start_ns - end_ns), gaps_before_ns(candidate)});
      }
      slope.add_group(samples_);
    });
    return slope.shows_overlap();
  }

  // The gaps between a rank's launches, since its last one on the same communicator.
  double gaps_before_ns(int32_t node) const {
    constexpr int kMostLaunches = 32;
    const int comm = graph_.nodes[node].launch->comm;
    int64_t ns = 0;
    for (int launches = 0; launches < kMostLaunches && graph_.nodes[node].ahead != kNoNode; ++launches) {
      const int32_t ahead = graph_.nodes[node].ahead;
      ns += graph_.start_ns(node) - graph_.end_ns(ahead);
      node = ahead;
      if (graph_.nodes[node].launch->comm == comm) break;
    }
    return static_cast<double>(ns);
  }

  // What a pipeline or an all-to-all has just received is the input of the next computation.
  bool needs_data(std::span<const int32_t> place, size_t slot) const {
    return slot == 0 && graph_.nodes[candidates_[place[0]][0]].launch->receives;
  }

  LaunchGraph& graph_;
  std::vector<Candidates> candidates_;
  std::vector<int32_t> trusted_;
  std::vector<PartialSlope::Sample> samples_;
};

}  // namespace

void find_joins(LaunchGraph& graph) {
  JoinFinder finder(graph);
  std::vector<Sign> signs;       // about the launch just before
  std::map<uint64_t, int> lead;  // by place_kinds: how many more places overlap that launch than do not
  for (size_t at = 0; at < graph.places.size(); ++at) {
    signs.push_back(finder.find_sign(graph.places[at], 0));
    lead[graph.place_kinds[at]] += signs[at] >= Sign::kLikelyOverlap ? 1 : -1;
  }
  for (size_t at = 0; at < graph.places.size(); ++at) {
    const int likes = lead[graph.place_kinds[at]];
    const Sign needed = likes > 0 ? Sign::kNone : likes < 0 ? Sign::kClearOverlap : Sign::kLikelyOverlap;
    finder.decide(graph.places[at], signs[at] >= needed);
  }
  for (int32_t node = 0; node < std::ssize(graph.nodes); ++node)
    if (graph.nodes[node].place < 0) finder.decide_alone(node);
}

}  // namespace nccl_profiler
