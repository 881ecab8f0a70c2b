#include "core/analysis/stragglers.h"

#include <algorithm>
#include <cmath>
#include <map>

namespace nccl_profiler {
namespace {

constexpr int64_t kFewestDelays = 3;
constexpr double kTimesTheOthers = 3;
constexpr double kChance = 0.01;
constexpr double kSmallestShare = 0.02;
// Processes are scheduled unevenly by this much on any host, so smaller delays need more proof.
constexpr int64_t kJitterNs = 1'000'000;
constexpr double kSmallestJitterShare = 0.1;
constexpr int64_t kSmallestJitterCostNs = 1'000'000'000;
constexpr int64_t kLesserStraggler = 5;  // a rank that costs under a fifth of the worst is hidden behind it
constexpr int64_t kPauseNs = 3 << 23;    // 25 ms, where a size class begins
constexpr double kSmallestPauseShare = 0.05;
constexpr int kClassesToQuarter = 4;

double ratio(int64_t part, int64_t whole) {
  return static_cast<double>(part) / static_cast<double>(std::max<int64_t>(whole, 1));
}

int64_t lower_median(std::vector<int64_t> values) {
  const auto middle = values.begin() + static_cast<ptrdiff_t>((values.size() - 1) / 2);
  std::nth_element(values.begin(), middle, values.end());
  return *middle;
}

// Minus the logarithm of the chance that one given rank of `ranks` gets `own` of `all` delays that fall at random.
double surprise(double own, double all, double ranks) {
  const double others = all - own;
  return own * std::log(own * ranks / all) + (others > 0 ? others * std::log(others / (all - all / ranks)) : 0);
}

struct Standing {
  double surprise = 0;
  int size_class = 0;
};

// The ranks that have far more delays of some size than chance gives, each with the size at which that is clearest.
// Counting, rather than adding up, keeps one long pause from making or hiding a straggler.
std::map<int, Standing> frequent_ranks(const std::vector<DelayTally>& tallies, const std::vector<int>& ranks) {
  std::map<int, Standing> standings;
  const size_t size = ranks.size();
  std::vector<std::pair<double, int>> counts(size);
  for (int size_class = 0; size_class < DelayTally::kClasses; ++size_class) {
    double below = 0;
    for (size_t i = 0; i < size; ++i) {
      counts[i] = {static_cast<double>(tallies[ranks[i]].from_class(size_class).count), ranks[i]};
      below += counts[i].first;
    }
    if (below < kFewestDelays) break;
    std::sort(counts.begin(), counts.end(), std::greater());
    for (size_t top = 1; top <= size / 2 && counts[top - 1].first >= kFewestDelays; ++top) {
      const double own = counts[top - 1].first;
      const auto others = static_cast<double>(size - top);
      below -= own;
      if (own < 1.5 * counts[top].first || own < kTimesTheOthers * below / others) continue;
      const double found = surprise(own, own + below, others + 1);
      if (found < std::log(static_cast<double>(size) / kChance)) continue;
      for (size_t i = 0; i < top; ++i) {
        Standing& standing = standings[counts[i].second];
        if (found >= standing.surprise) standing = {found, size_class};
      }
    }
  }
  return standings;
}

Cause cause_of(const DelayTally::Sum& sum) {
  if (3 * sum.host_ns > 2 * sum.ns) return Cause::kHost;
  return 3 * sum.gpu_ns > 2 * sum.ns ? Cause::kGpu : Cause::kUnknown;
}

bool matters(const Straggler& straggler) {
  const double share =
      ratio(straggler.cost_ns, straggler.time.end_ns - straggler.time.start_ns + straggler.mean_delay_ns);
  if (straggler.mean_delay_ns >= kJitterNs) return share >= kSmallestShare;
  return share >= kSmallestJitterShare && straggler.cost_ns >= kSmallestJitterCostNs;
}

}  // namespace

Stragglers::Stragglers(const Job& job, std::function<void(const Delay&)> on_delay)
    : job_(job),
      on_delay_(std::move(on_delay)),
      tracker_(job, [this](const Delay& delay) { add(delay); }),
      times_(job.ranks.size()) {
  for (std::vector<DelayTally>& tallies : tallies_) tallies.resize(job.ranks.size());
}

void Stragglers::on_match(const Match& match) {
  if (match.last_rank != kNoRank && !match.composite && match.ops.size() > 1) ++times_[match.last_rank].came_last;
  tracker_.on_match(match);
}

void Stragglers::on_launch(const Launch& launch) {
  tracker_.on_launch(launch);
  (launch.start_ns == kAbsent ? untimed_ops_ : timed_ops_) += static_cast<int64_t>(launch.ops.size());
  if (launch.start_ns == kAbsent) return;
  if (time_.start_ns == kAbsent || launch.start_ns < time_.start_ns) time_.start_ns = launch.start_ns;
  time_.end_ns = std::max(time_.end_ns, launch.end_ns);
  if (first_compared_ns_ == kAbsent &&
      (tracker_.compared(launch.rank, Evidence::kCollectives) || tracker_.compared(launch.rank, Evidence::kPairs))) {
    first_compared_ns_ = launch.start_ns;
  }
  times_[launch.rank].wait_ns += std::max<int64_t>(launch.wait_ns, 0);
  times_[launch.rank].transfer_ns += std::max<int64_t>(launch.transfer_ns, 0);
}

void Stragglers::add(const Delay& delay) {
  const int evidence = static_cast<int>(delay.evidence);
  tallies_[evidence][delay.rank].add(delay);
  if (delay.ns < 0) return;
  times_[delay.rank].delay_ns[evidence] += delay.new_ns;
  if (delay.evidence == Evidence::kCollectives) {
    if (delay.new_ns >= kPauseNs) paused_.add(delay.time_ns - delay.new_ns, delay.time_ns);
    if (delay.new_ns > longest_.new_ns) longest_ = delay;
  }
  if (on_delay_) on_delay_(delay);
}

std::vector<Straggler> Stragglers::outliers(Evidence evidence) const {
  const std::vector<DelayTally>& tallies = tallies_[static_cast<int>(evidence)];
  std::vector<int> ranks;
  for (int rank = 0; rank < static_cast<int>(tallies.size()); ++rank)
    if (tracker_.compared(rank, evidence)) ranks.push_back(rank);

  std::vector<Straggler> found;
  std::map<int, int64_t> noise_ns;  // the typical rank's delays, by the smallest class counted
  for (const auto& [rank, standing] : frequent_ranks(tallies, ranks)) {
    const int cost_class = standing.size_class - kClassesToQuarter;
    const auto [noise, is_new] = noise_ns.try_emplace(cost_class);
    if (is_new) {
      std::vector<int64_t> sums;
      sums.reserve(ranks.size());
      for (const int other : ranks) sums.push_back(tallies[other].from_class(cost_class).ns);
      noise->second = lower_median(std::move(sums));
    }
    const DelayTally& tally = tallies[rank];
    const DelayTally::Sum clear = tally.from_class(standing.size_class), all = tally.from_class(cost_class);
    // As often early as late: its communicator is merely busier or noisier than the others.
    if (2 * clear.early_ns > clear.ns) continue;

    Straggler straggler{.rank = rank, .cost_ns = all.ns - noise->second, .delays = clear.count, .evidence = evidence};
    straggler.mean_delay_ns = clear.ns / clear.count;
    straggler.cause = cause_of(clear);
    straggler.time = {std::min(tally.onset_ns(clear.last_ns), clear.last_ns), clear.last_ns};
    const int64_t interval_ns = (straggler.time.end_ns - straggler.time.start_ns) / (clear.count - 1);
    straggler.from_the_start = straggler.time.start_ns - first_compared_ns_ <= 2 * interval_ns;
    straggler.ongoing = time_.end_ns - clear.last_ns <= std::max<int64_t>(4 * interval_ns, 1'000'000'000);
    if (matters(straggler)) found.push_back(straggler);
  }
  return found;
}

// Against the ranks that do the same work, or against all where it has no such twin.
int64_t Stragglers::own_time_beyond_twins(int rank) const {
  std::vector<int64_t> twins, all;
  for (int other = 0; other < static_cast<int>(job_.ranks.size()); ++other) {
    if (tracker_.role(other) == 0) continue;
    all.push_back(tracker_.reading(other).own_ns);
    if (tracker_.role(other) == tracker_.role(rank)) twins.push_back(all.back());
  }
  const DelayTracker::Reading& own = tracker_.reading(rank);
  return own.own_ns + own.unseen_ns - lower_median(twins.size() > 1 ? twins : all);
}

Pauses Stragglers::pauses_except(const std::vector<bool>& excluded) const {
  Pauses pauses;
  int64_t all_ns = 0, counted_ns = 0;
  for (int rank = 0; rank < static_cast<int>(excluded.size()); ++rank) {
    const DelayTally::Sum sum = tallies_[0][rank].from_class(DelayTally::size_class(kPauseNs));
    all_ns += sum.ns;
    if (excluded[rank] || sum.count == 0) continue;
    pauses.ranks.push_back(rank);
    pauses.count += sum.count;
    counted_ns += sum.ns;
  }
  pauses.mean_ns = counted_ns / std::max<int64_t>(pauses.count, 1);
  pauses.cost_ns = std::llround(static_cast<double>(paused_.ns()) * ratio(counted_ns, all_ns));
  return pauses;
}

StragglerVerdict Stragglers::verdict() const {
  StragglerVerdict verdict{
      .longest = longest_, .untimed_ops = untimed_ops_, .timed_ops = timed_ops_, .time = time_, .ranks = times_};
  const int size = static_cast<int>(job_.ranks.size());
  for (int rank = 0; rank < size; ++rank) {
    const bool in_collectives = tracker_.compared(rank, Evidence::kCollectives);
    verdict.evidence.push_back(in_collectives ? Evidence::kCollectives : Evidence::kPairs);
    if (in_collectives || tracker_.compared(rank, Evidence::kPairs)) ++verdict.compared_ranks;
  }

  std::vector<Straggler>& named = verdict.stragglers;
  std::vector<bool> explained(size);
  for (const Evidence evidence : {Evidence::kCollectives, Evidence::kPairs}) {
    for (Straggler straggler : outliers(evidence)) {
      if (explained[straggler.rank]) continue;
      const int64_t beyond_ns = own_time_beyond_twins(straggler.rank);
      if (3 * beyond_ns < straggler.cost_ns) {
        if (evidence == Evidence::kPairs) continue;  // its neighbour is the odd one, by having little to do
        verdict.uneven_ranks.push_back(straggler.rank);
      } else {
        if (evidence == Evidence::kPairs) straggler.cost_ns = std::min(straggler.cost_ns, beyond_ns);
        named.push_back(straggler);
      }
      explained[straggler.rank] = true;
    }
  }
  std::stable_sort(named.begin(), named.end(), [](const auto& a, const auto& b) { return a.cost_ns > b.cost_ns; });
  while (!named.empty() && named.back().cost_ns * kLesserStraggler < named.front().cost_ns) named.pop_back();

  // Many ranks that are never late at the same moment only take turns.
  const Pauses all_pauses = pauses_except(std::vector<bool>(size));
  if (named.size() >= 3 && 4 * static_cast<int>(named.size()) >= verdict.compared_ranks &&
      named.back().mean_delay_ns >= kPauseNs &&
      ratio(all_pauses.cost_ns, all_pauses.count * all_pauses.mean_ns) > 0.8) {
    for (const Straggler& straggler : named) explained[straggler.rank] = false;
    named.clear();
  }
  for (const Straggler& straggler : named) verdict.evidence[straggler.rank] = straggler.evidence;

  const Pauses& pauses = verdict.pauses = pauses_except(explained);
  int64_t most_of_one_ns = 0;
  for (const int rank : pauses.ranks)
    most_of_one_ns = std::max(most_of_one_ns, tallies_[0][rank].from_class(DelayTally::size_class(kPauseNs)).ns);
  if (!named.empty()) {
    verdict.pattern = Pattern::kConstant;
  } else if (pauses.count > kFewestDelays && ratio(most_of_one_ns, pauses.count * pauses.mean_ns) < 0.75 &&
             ratio(pauses.cost_ns, time_.end_ns - first_compared_ns_) >= kSmallestPauseShare) {
    verdict.pattern = Pattern::kRotating;
  }
  return verdict;
}

}  // namespace nccl_profiler
