#include "core/analysis/replay/sample.h"

#include "core/analysis/route.h"
#include "core/model/comm_family.h"

namespace nccl_profiler {
namespace {

// Replaying an operation costs about three times as much as reading it, so a sixteenth of the job adds a fifth to the
// time. A job below the first limit is replayed whole, and the second keeps the memory near 200 MB.
constexpr int64_t kSampleIsOneIn = 16, kSmallestBudget = 200'000, kLargestBudget = 1'000'000;
// The two steps of a single window may exceed the budget by this factor before collectives are folded.
constexpr int64_t kFoldAbove = 4;
// Beyond this, which takes about 2 GB, there is no replay.
constexpr int64_t kMostKeptOps = 12'000'000;
// More windows follow changes over time better, but each spends a step on its warm-up.
constexpr size_t kPeriodsPerWindow = 3, kMostWindows = 16;
// An error of the GPU's clock that stays the same moves all of a rank's starts alike, and does no harm. A start is
// doubtful if its error is this many times the usual one, and could change a price by a hundredth.
constexpr int64_t kDoubtfulTimesUsual = 4, kDoubtfulIsOneIn = 100;
// The smallest cause that is named costs this share of a step, so skipped steps must not hide more.
constexpr double kMostSkippedShare = 0.02;

bool spans_one_node(const Job& job, const Comm& comm) {
  return std::ranges::all_of(comm.members, [&](const Member& member) {
    return member.traced && job.ranks[member.rank].node() == job.ranks[comm.members[0].rank].node();
  });
}

// By period: whether the steps after it can stand for the job. They must be half of it, and as long on average.
std::vector<bool> find_fair_starts(const StepTimes& times) {
  const std::vector<Period>& periods = times.steps.periods;
  std::vector<bool> fair(periods.size() + 1);
  Moments later;
  for (size_t at = periods.size(); at-- > 0;) {
    fair[at] = 2 * (at + 1) <= periods.size() && later.count > 0 &&
               std::abs(later.mean() - times.usual_ns) <= kMostSkippedShare * times.usual_ns;
    if (times.is_usual[at]) later.add(periods[at].step_ns());
  }
  return fair;
}

}  // namespace

StepSample::StepSample(const Job& job, const StepTimes& times, int64_t budget)
    : job_(job),
      periods_(times.steps.periods),
      ranks_(job.ranks.size()),
      families_(job.comms.size()),
      folded_(job.comms.size()),
      neighbours_(job.ranks.size()),
      collectives_(job.comms.size()) {
  const std::vector<CommFamily> families = comm_families(job);
  for (size_t family = 0; family < families.size(); ++family)
    for (const int comm : families[family]) families_[comm] = static_cast<int>(family);
  if (times.steps.periods.size() < 2) return;

  double ops = 0;
  for (const Rank& rank : job.ranks) ops += static_cast<double>(rank.calls);
  if (budget == 0)
    budget = static_cast<int64_t>(std::clamp<double>(ops / kSampleIsOneIn, kSmallestBudget, kLargestBudget));
  const double ops_per_period = ops * times.steps.share_of_calls / static_cast<double>(times.steps.periods.size());
  if (2 * ops_per_period > static_cast<double>(kFoldAbove * budget))
    for (size_t comm = 0; comm < job.comms.size(); ++comm)
      folded_[comm] = job.comms[comm].members.size() < job.ranks.size() && spans_one_node(job, job.comms[comm]);
  plan_windows(static_cast<double>(budget) / std::max(ops_per_period, 1.0));
  if (is_whole_) fair_starts_ = find_fair_starts(times);
}

void StepSample::plan_windows(double affordable_periods) {
  const auto kept = static_cast<size_t>(std::clamp(affordable_periods, 2.0, static_cast<double>(periods_.size())));
  is_whole_ = kept == periods_.size();
  // Windows must not touch, so a sample of most of the job is a single one.
  const size_t count = 2 * kept > periods_.size() ? 1 : std::clamp<size_t>(kept / kPeriodsPerWindow, 1, kMostWindows);
  const size_t length = kept / count;
  steps_per_window_ = static_cast<int64_t>(length) * periods_[0].steps;
  for (size_t at = 0; at < count; ++at) {
    const size_t first = std::min((2 * at + 1) * periods_.size() / (2 * count) - length / 2, periods_.size() - length);
    const Period& last = periods_[first + length - 1];
    // The last calls of the step need their partners, which may be late or whose clocks may be a little off. A job that
    // is kept whole has no further step that would take up room, so it can wait longer for them.
    const int64_t slack_ns = (last.time.end_ns - last.time.start_ns) / (is_whole_ ? 1 : 4);
    Window& window = windows_.emplace_back(
        Window{first, first + length, {periods_[first].time.start_ns, last.time.end_ns + slack_ns}});
    if (first == 0) window.time.start_ns = 0;
    for (const Rank& rank : job_.ranks) window.tracks.push_back({rank.rank});
  }
}

void StepSample::on_launch(const Launch& launch) {
  RankState& state = ranks_[launch.rank];
  const int64_t order = launch.ops.back().order;
  if (order - state.last_order != std::ssize(launch.ops))
    state.unseen |= gaps_.overlaps(launch.rank, state.last_order + 1, order - 1);
  state.unseen |= job_.ranks[launch.rank].was_blind_between(state.last_order, order);
  state.last_order = std::max(state.last_order, order);
  const int64_t start_ns = launch.seen.start_ns;
  if (start_ns == kAbsent) {
    state.unseen |= !std::ranges::all_of(launch.ops, is_to_self);
    return;
  }

  if (is_whole_) skip_doubtful_start(launch, windows_[0]);
  // Streams that run side by side can take a rank's launches a little back in time.
  while (state.window > 0 && start_ns <= windows_[state.window - 1].time.end_ns) --state.window;
  while (state.window < windows_.size() && start_ns > windows_[state.window].time.end_ns) ++state.window;
  if (state.window == windows_.size() || start_ns < windows_[state.window].time.start_ns || overflowed_) {
    state.unseen = false;
    return;
  }
  note_layout(launch);
  if (folded_[launch.comm] && !is_p2p(launch.ops[0].op)) return;
  keep(launch, state.unseen, windows_[state.window].tracks[launch.rank]);
  state.unseen = launch.may_wait_longer;
}

// The plugin has few sightings by which to place a job's first starts, and on a busy host they can be whole steps late.
// Such a launch would hold back every replay. So the window begins after it, if the rest can stand for the job.
void StepSample::skip_doubtful_start(const Launch& launch, Window& window) {
  const int64_t error_ns = launch.ops[0].clock_error_ns;
  if (error_ns <= kDoubtfulTimesUsual * job_.ranks[launch.rank].gpu_clock_error_ns ||
      error_ns < (window.time.end_ns - periods_[0].time.start_ns) / kDoubtfulIsOneIn)
    return;
  const auto start_of = [](const Period& period) { return period.time.start_ns; };
  const size_t first = std::ranges::upper_bound(periods_, launch.seen.end_ns, {}, start_of) - periods_.begin();
  if (first <= window.first_period || !fair_starts_[first]) return;

  window.first_period = first;
  window.time.start_ns = periods_[first].time.start_ns;
  steps_per_window_ = static_cast<int64_t>(window.end_period - first) * periods_[0].steps;
  for (Track& track : window.tracks)
    std::erase_if(track.launches, [&](const SampledLaunch& kept) { return kept.start_ns < window.time.start_ns; });
}

// A pipeline must fill and drain, so its stages sometimes only send or only receive. The ring of context parallelism
// and an all-to-all always do both.
void StepSample::note_layout(const Launch& launch) {
  const Op& op = launch.ops[0];
  if (!is_p2p(op.op) || !launch.shape.empty()) return void(++collectives_[launch.comm]);
  ++messages_;
  const int peer = job_.comms[op.comm].global_rank(op.peer);
  const auto is_alike = [&](const Op& other) { return other.op == op.op && other.peer == op.peer; };
  if (peer == kNoRank || peer == op.rank || !std::ranges::all_of(launch.ops, is_alike)) return;
  neighbours_[op.rank].insert(peer);
}

void StepSample::keep(const Launch& launch, bool after_unseen, Track& track) {
  SampledLaunch kept{.start_ns = launch.seen.start_ns,
                     .end_ns = launch.seen.end_ns,
                     .call_ns = launch.call_ns,
                     .wait_ns = static_cast<float>(launch.least_wait_ns),
                     .clock_error_ns = launch.ops[0].clock_error_ns,
                     .comm = launch.comm,
                     .stream = launch.ops[0].stream,
                     .seq = static_cast<int32_t>(launch.ops[0].seq),
                     .first_call = static_cast<uint32_t>(track.calls.size()),
                     .after_unseen = after_unseen};
  const Op* largest = launch.ops.data();
  int64_t directions = 0;
  double bytes = 0;
  for (const Op& op : launch.ops) {
    if (op.bytes > largest->bytes) largest = &op;
    if (op.op != kRecv) bytes += static_cast<double>(op.bytes);
    kept.receives |= op.op == kRecv;
    if (is_to_self(op)) continue;
    true_ends_ &= !op.lower_bound;
    if (is_p2p(op.op)) directions |= int64_t{1} << ((op.op == kSend ? 0 : 2) + (op.peer > op.comm_rank ? 1 : 0));
    track.calls.push_back(
        {op.match, is_p2p(op.op) ? 2 : job_.comms[op.comm].size(), ends_together(op.op) || op.op == kRecv});
  }
  kept.calls = static_cast<uint32_t>(track.calls.size()) - kept.first_call;

  const bool is_message = is_p2p(largest->op) && launch.shape.empty();
  const Name op = launch.shape.empty() ? largest->op : launch.shape;
  kept.route = (launch.shape.empty() ? Route::of(*largest, launch.ops.size() > 1) : Route{launch.comm, op}).hash();
  kept.bytes = static_cast<float>(is_message ? static_cast<double>(largest->bytes) : bytes);
  kept.kind = (is_message ? hash_of({directions}) : hash_of({families_[launch.comm], op.id(), 0})) >> 32;
  kept.exact_kind = hash_of({kept.kind, launch.shape.empty() ? largest->bytes : 0, largest->stack->place}) >> 32;
  track.launches.push_back(kept);
  overflowed_ = (kept_ops_ += std::ssize(launch.ops)) > kMostKeptOps;
}

}  // namespace nccl_profiler
