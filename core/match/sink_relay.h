// Runs sinks on a thread of their own, so that the analyses do not hold up the matching.
#pragma once

#include <future>
#include <variant>
#include <vector>

#include "core/match/op_matcher.h"

namespace nccl_profiler {

// The sinks get copies of all that it is told, in the same order, and never two calls at once.
class SinkRelay : public MatchSink {
 public:
  explicit SinkRelay(std::vector<MatchSink*> sinks) : sinks_(std::move(sinks)) {}

  void on_match(const Match& match) override;
  void on_launch(const Launch& launch) override;
  void on_gap(int rank, const Gap& gap) override { filling_.events.emplace_back(RankGap(rank, gap)); }
  // Returns once the sinks have had everything. Rethrows what they threw.
  void flush();

 private:
  using RankGap = std::pair<int, Gap>;
  struct Batch {
    std::vector<std::variant<Match, Launch, RankGap>> events;  // of their `ops`, only the size holds
    std::vector<Op> ops;
  };

  void send_if_full();
  void send();
  void deliver();

  std::vector<MatchSink*> sinks_;
  Batch filling_, sent_;
  std::future<void> delivery_;  // last, as its destructor waits for the thread
};

}  // namespace nccl_profiler
