// A part of a job's time, to which an analysis is confined.
//
// The matcher still goes through the whole job, because a cut in its input would part calls from their peers. A call
// belongs to the stretch in which it ends, as that is about one moment on all its ranks.
#pragma once

#include "core/match/op_matcher.h"

namespace nccl_profiler {

// On the common clock.
struct Stretch {
  int64_t from_ns = INT64_MIN, to_ns = INT64_MAX;

  bool is_whole() const { return from_ns == INT64_MIN && to_ns == INT64_MAX; }
  bool holds(int64_t ns) const { return from_ns <= ns && ns <= to_ns; }
  bool holds(const Op& op) const { return holds(op.has_true_start() ? op.end_ns() : op.call_ns); }
  Interval within(const Job& job) const { return {std::max(from_ns, job.first_ns), std::min(to_ns, job.last_ns)}; }
};

// Passes on the calls and launches of a stretch.
class StretchFilter : public MatchSink {
 public:
  StretchFilter(Stretch stretch, std::vector<MatchSink*> sinks) : stretch_(stretch), sinks_(std::move(sinks)) {}

  void on_match(const Match& match) override;
  void on_launch(const Launch& launch) override;
  void on_gap(int rank, const Gap& gap) override;
  bool wants_own_thread() const override { return want_own_thread(sinks_); }

 private:
  Stretch stretch_;
  std::vector<MatchSink*> sinks_;
};

// "4.2 s into the trace".
std::string into_trace(const Job& job, int64_t time_ns);

// Like match_ops, through a StretchFilter.
void match_stretch(const Job& job, Stretch stretch, std::vector<MatchSink*> sinks, Progress progress = {});

}  // namespace nccl_profiler
