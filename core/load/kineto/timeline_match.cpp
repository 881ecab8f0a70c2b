#include "core/load/kineto/timeline_match.h"

#include <algorithm>
#include <cmath>
#include <optional>

namespace nccl_profiler {
namespace {

// None of the thresholds in this file is derived. They are values with which the simulated runs of test/unit/pytorch
// give no wrong pair and few missing ones. Looser ones risk pairs that are a step off, and stricter ones pair less.

// How far from its predicted time an event is looked for. Drift adds to this.
constexpr int64_t kToleranceNs = 15'000;
// A miss smaller than this says no more than one of this size, so one lucky hit cannot decide.
constexpr int64_t kResolutionNs = 500;
// The clocks may drift apart by 100 parts in a million.
constexpr int64_t kNsPerDriftNs = 10'000;
// How far the offset may jump when PyTorch or the plugin corrects its mapping of the GPU's timer to the host's clock.
constexpr int64_t kMostJumpNs = 5'000'000;
// PyTorch times the whole kernel, which runs a little before NCCL's first stamp and after its last. So its duration
// may be longer by this much, and either duration may be off by the slack.
constexpr int64_t kMostOverheadNs = 30'000, kDurationSlackNs = 3000;
// A trial follows half of PyTorch's events, within these bounds. Longer ones are surer, but slower.
constexpr int kShortestTrial = 8, kLongestTrial = 32;
// At this fit, both the start and the duration of a typical event are within about 2 us.
constexpr double kCloseFit = 3.5;

// How much a hit that misses by `residual_ns` speaks for its offset. It is the logarithm of how much closer it is than
// chance would put it: 3.4 for an exact hit, 2.3 at 1 us, and 0.4 at 10 us. Such figures can be added up.
double evidence(int64_t residual_ns, int64_t tolerance_ns) {
  return std::max(
      0.0, std::log(static_cast<double>(tolerance_ns) / static_cast<double>(kResolutionNs + std::abs(residual_ns))));
}

class TimelineMatcher {
 public:
  TimelineMatcher(std::vector<TimelineEvent> torch, std::vector<TimelineEvent> plugin,
                  const std::function<bool(int, int)>& can_pair)
      : torch_(std::move(torch)), plugin_(std::move(plugin)), can_pair_(can_pair), partners_(plugin_.size(), -1) {
    for (auto* timeline : {&torch_, &plugin_})
      std::stable_sort(timeline->begin(), timeline->end(), [](auto& a, auto& b) { return a.time_ns < b.time_ns; });
  }

  std::vector<EventPair> match() {
    if (torch_.empty() || plugin_.empty()) return {};
    const std::optional<Winner> early = search_half(1), late = search_half(-1);
    if (!early && !late) return match_by_clock();
    std::vector<SyncPoint> early_hits, late_hits;
    const double early_fit = early ? trial(early->sync, early->sync.torch, 1, trial_length(), &early_hits).fit : 0;
    const double late_fit = late ? trial(late->sync, late->sync.torch, -1, trial_length(), &late_hits).fit : 0;
    const Winner winner = late && late_fit > early_fit ? *late : early.value_or(Winner{});
    const double fit = std::max(early_fit, late_fit);
    const double wrong_fit = std::max(early ? early->wrong_fit : 0, late ? late->wrong_fit : 0);
    follow(winner.sync, 1, fit, wrong_fit);
    follow(winner.sync, -1, fit, wrong_fit);
    // Luck may favour a wrong offset for a while, but hardly the same one in both halves. If only one half vouches for
    // it, that must fit closely where wrong offsets do not, and the other half must not fit as closely at another.
    const auto kept = [&](const std::vector<SyncPoint>& hits) {
      return std::count_if(hits.begin(), hits.end(), [&](SyncPoint hit) { return partners_[hit.plugin] == hit.torch; });
    };
    const auto lost = [&](const std::vector<SyncPoint>& hits) {
      return std::any_of(hits.begin(), hits.end(), [&](SyncPoint hit) { return partners_[hit.plugin] >= 0; }) &&
             kept(hits) == 0;
    };
    const bool confirmed = 2 * kept(early_hits) > std::ssize(early_hits) && 2 * kept(late_hits) > std::ssize(late_hits);
    const bool disputed = std::min(early_fit, late_fit) >= kCloseFit && (lost(early_hits) || lost(late_hits));
    if (!confirmed && (fit < kCloseFit || wrong_fit >= kCloseFit || disputed)) return {};
    const int expected = plugin_events_between(winner.sync, 0, static_cast<int>(torch_.size()) - 1);
    std::vector<EventPair> pairs;
    for (int j = 0; j < std::ssize(plugin_); ++j)
      if (are_in_step(j, j - 1) || are_in_step(j, j + 1)) pairs.push_back(pair_of({partners_[j], j}));
    return 2 * std::ssize(pairs) >= expected ? pairs : std::vector<EventPair>();
  }

 private:
  // A pair from which the next is predicted. Its events are given as positions in the sorted timelines.
  struct SyncPoint {
    int torch = 0, plugin = 0;
    int64_t noise_ns = 0;  // the part of the pair's own offset that is taken for chance
  };
  struct Winner {
    SyncPoint sync;
    double wrong_fit = 0;  // the fit of the best rival in the first trial
  };
  struct Candidate {
    int plugin = -1;
    double evidence = 0;
    bool unambiguous = true;
  };

  int64_t offset(SyncPoint sync) const {
    return torch_[sync.torch].time_ns - plugin_[sync.plugin].time_ns - sync.noise_ns;
  }
  int64_t overhead(SyncPoint sync) const { return torch_[sync.torch].dur_ns - plugin_[sync.plugin].dur_ns; }
  int64_t drift(SyncPoint sync, int i) const {
    return std::abs(torch_[i].time_ns - torch_[sync.torch].time_ns) / kNsPerDriftNs;
  }
  int trial_length() const { return std::clamp(static_cast<int>(torch_.size() / 2), kShortestTrial, kLongestTrial); }
  bool exists(int i) const { return i >= 0 && i < std::ssize(torch_); }

  // The plugin's first event at or after that time. It is found in doubling strides from the one at `near`, so that the
  // cost does not grow with the job's length.
  int first_from(int64_t time_ns, int near) const {
    const auto is_before = [&](const TimelineEvent& each) { return each.time_ns < time_ns; };
    const int size = static_cast<int>(plugin_.size());
    int low = near, high = near;
    for (int stride = 1; low > 0 && !is_before(plugin_[low]); stride *= 2) low = std::max(0, low - stride);
    for (int stride = 1; high < size && is_before(plugin_[high]); stride *= 2) high = std::min(size, high + stride);
    return static_cast<int>(std::partition_point(plugin_.begin() + low, plugin_.begin() + high, is_before) -
                            plugin_.begin());
  }
  // How many of the plugin's events `sync` puts between PyTorch's a-th and b-th.
  int plugin_events_between(SyncPoint sync, int a, int b) const {
    return first_from(torch_[std::max(a, b)].time_ns - offset(sync) + 1, sync.plugin) -
           first_from(torch_[std::min(a, b)].time_ns - offset(sync), sync.plugin);
  }

  bool fits(SyncPoint pair) const {
    if (const int64_t dur_ns = plugin_[pair.plugin].dur_ns; dur_ns >= 0) {
      const int64_t slack_ns = kDurationSlackNs + dur_ns / kNsPerDriftNs;
      if (overhead(pair) < -slack_ns || overhead(pair) > kMostOverheadNs + slack_ns) return false;
    }
    return partners_[pair.plugin] < 0 && can_pair_(torch_[pair.torch].index, plugin_[pair.plugin].index);
  }

  // The sync point after a hit. The true offset is steady but for drift, whereas a wrong one wanders, so following it
  // slowly tells them apart. It moves by an eighth of the miss, and by more the longer the clocks had time to drift.
  SyncPoint advanced(SyncPoint sync, int i, int j) const {
    constexpr int64_t kSteadyNs = 4000;  // once the drift may be near this, the offset moves by the whole miss
    const int64_t residual_ns = offset({i, j}) - offset(sync);
    return {i, j, residual_ns * std::max<int64_t>(0, kSteadyNs * 7 / 8 - drift(sync, i)) / kSteadyNs};
  }

  // The plugin's event that fits best where `sync` predicts PyTorch's i-th.
  Candidate best_candidate(SyncPoint sync, int i) const {
    constexpr double kLeastLead = 1.5;  // the second best misses by about 4.5 times as much
    const int64_t predicted_ns = torch_[i].time_ns - offset(sync), tolerance_ns = kToleranceNs + drift(sync, i);
    Candidate best;
    double second = -1;
    for (int j = first_from(predicted_ns - tolerance_ns, sync.plugin);
         j < std::ssize(plugin_) && plugin_[j].time_ns <= predicted_ns + tolerance_ns; ++j) {
      if ((j == sync.plugin && i != sync.torch) || !fits({i, j})) continue;
      double sum = evidence(plugin_[j].time_ns - predicted_ns, tolerance_ns);
      if (plugin_[j].dur_ns >= 0) sum += evidence(overhead({i, j}) - overhead(sync), kToleranceNs);
      second = std::max(second, best.plugin < 0 ? -1 : std::min(sum, best.evidence));
      if (best.plugin < 0 || sum > best.evidence) best = {j, sum};
    }
    best.unambiguous = second < 0 || best.evidence - second > kLeastLead;
    return best;
  }

  struct Trial {
    double evidence = 0;
    double fit = 0;      // the mean evidence of the events that should have been found
    bool sound = false;  // it found enough of them
  };

  // Follows `sync` through the `length` events of PyTorch's after the i-th. `direction` is 1 or -1.
  Trial trial(SyncPoint sync, int i, int direction, int length, std::vector<SyncPoint>* found = nullptr) const {
    const int last = std::clamp<int>(i + direction * length, 0, static_cast<int>(torch_.size()) - 1);
    const int expected = plugin_events_between(sync, i, last);
    Trial result;
    int hits = 1;
    while (i != last) {
      const Candidate hit = best_candidate(sync, i += direction);
      if (hit.plugin < 0) continue;
      sync = advanced(sync, i, hit.plugin);
      if (found != nullptr) found->push_back(sync);
      result.evidence += hit.evidence;
      ++hits;
    }
    result.fit = result.evidence / std::max(1, std::max(hits, expected) - 1);
    constexpr int kFewestHits = 3;  // and it must find over two thirds of the plugin's events in that time
    result.sound = hits >= kFewestHits && 3 * hits > 2 * expected;
    return result;
  }

  struct Contender {
    int plugin = 0;
    Trial trial;
  };

  // Tries each contender as the partner of PyTorch's i-th event, and puts the `best` with the most evidence first.
  void rank_by_trial(std::vector<Contender>& contenders, size_t best, int i, int direction, int length) const {
    for (Contender& each : contenders) each.trial = trial({i, each.plugin}, i, direction, length);
    std::ranges::partial_sort(contenders, contenders.begin() + std::min<ptrdiff_t>(best, std::ssize(contenders)),
                              std::greater(), [](const Contender& each) { return each.trial.evidence; });
  }

  // Which of the plugin's events from `first` up to `end` is PyTorch's i-th. Its trial must have a clear lead over all
  // others, and over the evidence `rival`. Failing that, the best may meet again in trials of up to `longest` events.
  std::optional<Winner> search(int i, int direction, int first, int end, double rival, int longest) const {
    constexpr double kLeastLead = 6, kLeastRatio = 1.5;  // a lead of 6 is worth about two exact hits
    std::vector<Contender> contenders;
    for (int j = first; j < end; ++j)
      if (fits({i, j})) contenders.push_back({j});
    if (contenders.empty()) return std::nullopt;
    rank_by_trial(contenders, survivors(contenders), i, direction, trial_length());
    const Trial best = contenders[0].trial, second = contenders.size() > 1 ? contenders[1].trial : Trial{};
    rival = std::max(rival, second.evidence);
    const bool leads = best.evidence >= rival + kLeastLead && best.evidence >= rival * kLeastRatio;
    if (!best.sound || !(leads || wins_run_off(contenders, i, direction, longest))) return std::nullopt;
    return Winner{{i, contenders[0].plugin}, second.fit};
  }

  static size_t survivors(const std::vector<Contender>& contenders) {
    return std::min(contenders.size(), std::max<size_t>(8, contenders.size() / 8));
  }

  // Where the GPU sets the pace, steps repeat to a few microseconds, and many offsets fit closely. The true one still
  // fits a little better. The luck of the others shrinks with the root of a trial's length, so the best are tried
  // again, ever fewer over ever more events. The winner is left first.
  bool wins_run_off(std::vector<Contender>& contenders, int i, int direction, int longest) const {
    constexpr double kLeastLead = 6;  // in fit, times the root of the length
    for (int length = trial_length(); length < longest && contenders.size() > 1;) {
      if (contenders[0].trial.fit < kCloseFit) return false;
      length = std::min(4 * length, longest);
      contenders.resize(survivors(contenders));
      rank_by_trial(contenders, survivors(contenders), i, direction, length);
      const Trial &best = contenders[0].trial, &second = contenders[1].trial;
      if (best.sound && best.fit >= kCloseFit && (best.fit - second.fit) * std::sqrt(length) >= kLeastLead) return true;
    }
    return false;
  }

  // Searches from one end of PyTorch's timeline. The plugin may lack an event, so others are tried, up to the middle.
  std::optional<Winner> search_half(int direction) const {
    constexpr int kMostProbes = 16;  // each goes through all of the plugin's events
    const int size = static_cast<int>(torch_.size());
    const int starts = std::max((size + 1) / 2 - trial_length() / 2, std::min(size, 2)),
              probes = std::min(starts, kMostProbes);
    for (int probe = 0; probe < probes; ++probe) {
      const int from_end = static_cast<int>(int64_t{probe} * starts / probes);
      const int i = direction > 0 ? from_end : size - 1 - from_end;
      if (const auto winner = search(i, direction, 0, static_cast<int>(plugin_.size()), 0, size / 2 - from_end))
        return winner;
    }
    return std::nullopt;
  }

  void keep(SyncPoint pair) { partners_[pair.plugin] = pair.torch; }
  EventPair pair_of(SyncPoint pair) const {
    return {torch_[pair.torch].index, plugin_[pair.plugin].index, offset(pair)};
  }

  // Whether two of the plugin's events are paired at one offset. After a jump that was not followed, a prediction may
  // hit an event that only resembles the right one, but hardly two in a row.
  bool are_in_step(int j, int other) const {
    if (other < 0 || other >= std::ssize(plugin_) || partners_[j] < 0 || partners_[other] < 0) return false;
    const SyncPoint pair = {partners_[j], j};
    return std::abs(offset(pair) - offset({partners_[other], other})) <=
           2 * kToleranceNs + drift(pair, partners_[other]);
  }

  void follow(SyncPoint sync, int direction, double usual_fit, double wrong_fit) {
    // These are shares of `usual_fit`. A hit that fits much worse still moves the offset, but is not kept as a pair. A
    // jump is believed only if the events after it fit nearly as well as usual, and better than a wrong offset can.
    constexpr double kLeastFitOfPair = 0.4, kLeastFitOfJump = 0.75;
    constexpr double kLeadOverWrong = 0.5;
    if (partners_[sync.plugin] < 0) keep(sync);
    for (int i = sync.torch + direction; exists(i); i += direction) {
      if (const Candidate hit = best_candidate(sync, i); hit.plugin >= 0) {
        if (!hit.unambiguous) continue;
        if (plugin_[hit.plugin].dur_ns < 0 || hit.evidence >= usual_fit * kLeastFitOfPair) keep({i, hit.plugin});
        sync = advanced(sync, i, hit.plugin);
        continue;
      }
      const int64_t predicted_ns = torch_[i].time_ns - offset(sync), reach_ns = kMostJumpNs + drift(sync, i);
      const int first = first_from(predicted_ns - reach_ns, sync.plugin),
                end = first_from(predicted_ns + reach_ns, sync.plugin);
      if (first == end) continue;
      // Only times from the GPU can jump. Events without durations were timed by the host.
      if (plugin_[sync.plugin].dur_ns < 0) continue;
      // No need to search where the clocks still agree and only this one is missing.
      if (exists(i + direction) && best_candidate(sync, i + direction).plugin >= 0) continue;
      const Trial unchanged = trial(sync, i, direction, trial_length());
      if (unchanged.sound) continue;
      const std::optional<Winner> found = search(i, direction, first, end, unchanged.evidence, 0);
      if (!found) continue;
      // Beside a hole in the plugin's trace the true partner is missing, and the best may be a step off.
      const Trial jumped = trial(found->sync, i, direction, trial_length());
      if (jumped.fit >= std::max(kLeastFitOfJump * usual_fit, wrong_fit + kLeadOverWrong) &&
          jumped.evidence >= kShortestTrial * usual_fit / 2)
        sync = found->sync;
    }
  }

  // A handful of events has no rhythm to go by. But both timelines claim to be on the host's clock, and that is
  // believed if it puts each event within kAgreementNs of one of the plugin's, with no other within kClearanceNs.
  std::vector<EventPair> match_by_clock() {
    constexpr int kMostEvents = 8;
    constexpr int64_t kAgreementNs = 100'000, kClearanceNs = 2'000'000;
    if (torch_.size() > kMostEvents) return {};
    std::vector<EventPair> pairs;
    for (int i = 0; exists(i); ++i) {
      std::vector<SyncPoint> near;
      for (int j = first_from(torch_[i].time_ns - kClearanceNs, 0); j < first_from(torch_[i].time_ns + kClearanceNs, 0);
           ++j)
        if (fits({i, j})) near.push_back({i, j});
      if (near.size() != 1 || std::abs(offset(near[0])) > kAgreementNs) return {};
      keep(near[0]);
      pairs.push_back(pair_of(near[0]));
    }
    return pairs;
  }

  std::vector<TimelineEvent> torch_, plugin_;
  const std::function<bool(int, int)>& can_pair_;
  std::vector<int> partners_;  // for each of the plugin's events, its position in `torch_`, or -1
};

}  // namespace

std::vector<EventPair> match_timelines(std::vector<TimelineEvent> torch, std::vector<TimelineEvent> plugin,
                                       const std::function<bool(int, int)>& can_pair) {
  return TimelineMatcher(std::move(torch), std::move(plugin), can_pair).match();
}

}  // namespace nccl_profiler
