// Finds the operations of different ranks that are one call, and splits their time into waiting and transfer.
//
// The problem: each rank's trace holds only its own side of a call, the traces may be far larger than memory, and the
// hosts' clocks differ, so the traces cannot simply be merged by time.
//
// The idea: go through the job as it ran. A rank takes its next launch only when its peers have reached its current
// one. So only about one launch of each rank is in memory at a time, and no clock is needed to keep the ranks in step.
//
// For example, rank 0 is in AllReduce #7 for 9 ms and rank 1 for 2 ms. The matcher reads rank 0's launch and stops that
// rank until rank 1's has been read. The sinks then get one Match with 2 ms of transfer, whose `last_rank` is 1, and
// two Launches, of which rank 0's has 7 ms of waiting.
#pragma once

#include <functional>
#include <memory>
#include <span>

#include "core/base/progress.h"
#include "core/model/job.h"

namespace nccl_profiler {

// A kernel that starts this soon after the last one on its stream was queued behind it. A GPU needs a few microseconds
// to go from one to the next, and hardly any computation is that short.
inline constexpr int64_t kQueuedWithinNs = 20'000;

// One collective across its ranks, or one Send with its Recv. Matched by communicator, operation and `seq` alone:
// in a faulty job the members' arguments may differ.
struct Match {
  int64_t id = 0;
  int comm = -1;
  Name op;                         // kSend for a pair, or kRecv where its Send is not in the traces
  std::span<const Op* const> ops;  // those found: in no set order, or the Send and then the Recv
  bool complete = false;           // every participant was found
  // An all-to-all, gather or scatter that is made of pairs, which are delivered too. `ops` has one for each rank.
  bool composite = false;
  bool shared = false;  // its kernel interval carried other operations too
  int64_t bytes = kAbsent;
  // Free of waiting; kAbsent unless all traced participants are found, timed and agree on the size. If not `complete`,
  // it may still hold a wait for the untraced ones. Collectives that shared an interval have their share of it; a pair
  // has it whole.
  int64_t transfer_ns = kAbsent;
  int64_t counted_ns = kAbsent;  // `transfer_ns` for adding up: no interval is in it twice
  int64_t wait_ns = kAbsent;     // mean over the participants, for adding up
  int64_t end_ns = kAbsent;
  int last_rank = kNoRank;     // the last to start
  bool in_all_to_all = false;  // a pair that is part of one
  // Of an all-to-all whose shares differ: the most that one rank sends or receives. `bytes` is the mean.
  int64_t busiest_bytes = kAbsent;
  int64_t linked_bytes = kAbsent;  // of such a call: what the mean rank sends to other ranks
  int64_t launch_ns = 0;           // the most by which the host's time to launch it has lengthened `transfer_ns`
};

// The operations of one rank that shared a kernel: most often just one.
struct Launch {
  int rank = kNoRank;
  int comm = -1;
  std::span<const Op> ops;
  int64_t call_ns = kAbsent;   // of its last call
  int64_t start_ns = kAbsent;  // the rest is absent if no operation is timed
  int64_t end_ns = kAbsent;
  int64_t wait_ns = kAbsent;  // absent too if no participant's time could be compared
  int64_t transfer_ns = kAbsent;
  int waited_for = kNoRank;  // who caused its longest wait

  // When the GPU was surely in it. That is from `start_ns` to `end_ns`, unless an operation has only a lower bound.
  Interval seen{kAbsent, kAbsent};
  // How long it is known to have waited for its last peer. That is `wait_ns`, or else it follows from the starts, or is
  // absent.
  int64_t least_wait_ns = kAbsent;
  bool may_wait_longer = false;  // after `seen`, for a peer whose start could not be compared
  Name shape;                    // kAlltoAll, kGather or kScatter, if its sends and receives amount to that
};

// A rank keeps its turn for this many launches, while it and its closest peers are in the processor's cache. So ranks
// that do not wait for each other may be delivered this far apart.
inline constexpr unsigned kLaunchesPerTurn = 96;

// An analysis that is fed by the matcher. It gets one call at a time, though not always on the same thread. What the
// arguments point to is valid only during the call.
class MatchSink {
 public:
  virtual ~MatchSink() = default;

  // Every operation with a `seq` is in exactly one Match that is not composite. A collective comes before the launches
  // that hold it, with the members' Op::wait_ns and transfer_ns set; a pair comes just before its Recv's launch.
  virtual void on_match(const Match&) {}
  // Every operation is in exactly one Launch. A rank's launches come in the order of their `kernel`;
  // ranks are interleaved in about the order in which they ran.
  virtual void on_launch(const Launch&) {}
  // A gap that the Job does not list, before any later operation of that rank. Add it to a GapLog.
  virtual void on_gap(int /*rank*/, const Gap&) {}

  // If no sink needs them, no Match is made and launches come at once, without times, which is quicker.
  virtual bool needs_times() const { return true; }
  // One that works about as hard as the matcher gains from another thread, although all must be copied for that. So do
  // several sinks together.
  virtual bool wants_own_thread() const { return false; }
};

inline bool want_own_thread(const std::vector<MatchSink*>& sinks) {
  return sinks.size() > 1 || (sinks.size() == 1 && sinks[0]->wants_own_thread());
}

class OpMatcher {
 public:
  OpMatcher(const Job& job, std::vector<MatchSink*> sinks, Progress progress = {});
  ~OpMatcher();

  // For a job that still runs: delivers what can be matched so far. Call it again after GrowingFolder::refresh.
  void advance();
  // Delivers all that is left, matched or not.
  void finish();

 private:
  class Scheduler;
  std::unique_ptr<Scheduler> scheduler_;
};

inline void match_ops(const Job& job, std::vector<MatchSink*> sinks, Progress progress = {}) {
  OpMatcher(job, std::move(sinks), std::move(progress)).finish();
}

}  // namespace nccl_profiler
