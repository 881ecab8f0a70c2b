// The launches of some of a job's steps, on all ranks, kept in memory so that they can be replayed.
//
// A small job is kept whole. Of a large one, a few *windows* of consecutive steps are kept, spread evenly over its
// time. The first step of each window is not measured. It only brings the ranks into the state in which the others
// begin.
//
// With 10,000 ranks even two steps can be too much. The collectives inside one node, which are most of the launches,
// are then *folded*: they are not kept, and so count as part of their ranks' own work.
#pragma once

#include <set>

#include "core/analysis/step_times.h"
#include "core/model/gap_log.h"

namespace nccl_profiler {

// One rank's part in a call.
struct SampledCall {
  int64_t match = 0;
  int32_t participants = 0;
  bool must_wait = false;  // it cannot end before all participants have started
};

struct SampledLaunch {
  int64_t start_ns = 0, end_ns = 0;
  int64_t call_ns = 0;
  uint64_t route = 0;  // Route::hash of its largest operation
  float wait_ns = 0;
  float bytes = 0;
  uint32_t kind = 0;        // equal for launches of one operation, on communicators of one family, in one direction
  uint32_t exact_kind = 0;  // the same, if the size and the line of code are equal too
  int32_t clock_error_ns = 0;
  int32_t comm = -1, stream = kAbsent, seq = 0;
  uint32_t first_call = 0, calls = 0;  // in its track's `calls`
  bool receives = false;
  bool after_unseen = false;  // the time before it may hide a wait
};

// One rank in one window.
struct Track {
  int rank = kNoRank;
  std::vector<SampledLaunch> launches;  // in the order of the calls
  std::vector<SampledCall> calls;
};

struct Window {
  size_t first_period = 0, end_period = 0;
  Interval time;
  std::vector<Track> tracks;  // by rank
};

class StepSample : public MatchSink {
 public:
  // How many operations the windows should hold. If it is 0, that follows from the size of the job.
  // The job and the times must outlive the sample.
  StepSample(const Job& job, const StepTimes& times, int64_t budget = 0);

  void on_launch(const Launch& launch) override;
  void on_gap(int rank, const Gap& gap) override { gaps_.add(rank, gap); }

  const std::vector<Window>& windows() const { return windows_; }
  int64_t steps_per_window() const { return steps_per_window_; }
  bool is_whole() const { return is_whole_; }
  bool overflowed() const { return overflowed_; }
  bool is_folded(int comm) const { return folded_[comm]; }
  bool has_true_ends() const { return true_ends_; }
  bool has_aligned_clocks() const {
    return job_.clocks.size() < 2 ||
           std::ranges::none_of(job_.clocks, [](const HostClock& clock) { return clock.error_ns < 0; });
  }
  // The ranks with which each rank exchanges messages as a pipeline's stage does.
  const std::vector<std::set<int>>& neighbours() const { return neighbours_; }
  // By communicator: the launches of collectives and all-to-alls, and those of other messages.
  const std::vector<int64_t>& collectives() const { return collectives_; }
  int64_t messages() const { return messages_; }

 private:
  struct RankState {
    size_t window = 0;
    int64_t last_order = kAbsent;
    bool unseen = false;
  };

  void plan_windows(double affordable_periods);
  void skip_doubtful_start(const Launch& launch, Window& window);
  void note_layout(const Launch& launch);
  void keep(const Launch& launch, bool after_unseen, Track& track);

  const Job& job_;
  const std::vector<Period>& periods_;
  GapLog gaps_{job_};
  std::vector<Window> windows_;
  std::vector<RankState> ranks_;
  std::vector<int> families_;  // by communicator
  std::vector<bool> folded_, fair_starts_;
  std::vector<std::set<int>> neighbours_;
  std::vector<int64_t> collectives_;
  int64_t steps_per_window_ = 0, messages_ = 0, kept_ops_ = 0;
  bool is_whole_ = false, overflowed_ = false, true_ends_ = true;
};

}  // namespace nccl_profiler
