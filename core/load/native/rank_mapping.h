// Turns the operations in one writer's lines into the job's: it gives them their global rank, the index of their
// communicator and the common clock, and corrects the states that only the whole trace can tell.
#pragma once

#include <vector>

#include "core/load/native/writer_index.h"

namespace nccl_profiler {

struct RankMapping {
  struct Membership {
    CommKey key;
    int comm = -1;
    int comm_rank = kNoRank;
    int64_t size = kAbsent;  // absent where it cannot be known
    int64_t aborted_ns = kAbsent;
    int64_t stuck_kernel = kAbsent;          // the one that the abort ended, where its own end stamp came long before
    int64_t last_started_kernel = kAbsent;   // a communicator's kernels run in turn, so all before it have ended
    int64_t unnumbered_from_ns = INT64_MAX;  // from here on its members' `seq` differ; by the host's own clock
  };

  const WriterIndex* writer = nullptr;
  int rank = kNoRank;
  size_t job_ranks = 1;
  HostClock clock;
  std::vector<Membership> comms;  // by rising `comm`
  CommPlaces comm_places;
  std::vector<UnreadSeries> unread;
  // A process that takes over a rank counts from 0 again. This is added to its numbers, after every correction.
  int64_t first_order = 0;

  const Membership* find(const CommKey& key) const { return comm_places.find(comms, key, &Membership::key); }
  // Null if the operation is of no known communicator, or claims another rank in it.
  const Membership* membership_of(const CommKey& key, const Op& op) const {
    const Membership* membership = find(key);
    return membership != nullptr && membership->comm_rank == op.comm_rank ? membership : nullptr;
  }
  // The writer must be a member.
  const Membership& in_comm(int comm) const { return *std::ranges::lower_bound(comms, comm, {}, &Membership::comm); }
  int64_t common_ns(int64_t host_ns) const { return on_common_clock(host_ns, clock.offset_at(host_ns)); }
  // False if it has no membership.
  bool map(const CommKey& key, Op& op) const;
  // The same, for an operation that is known to be of this one. `line` is of `clock`, and is kept for the next call.
  void map(const Membership& membership, Op& op, HostClock::Line& line) const;
  void continue_numbers(Op& op) const {
    if (op.order >= 0) op.order += first_order;
    if (op.kernel >= 0)
      op.kernel += first_order;  // a launch has at least one call, so this is past the earlier kernels too
  }
  // For a mapped operation. One whose own end was not seen is done if a later kernel has started.
  void prove_end(Op& op) const;
};

}  // namespace nccl_profiler
