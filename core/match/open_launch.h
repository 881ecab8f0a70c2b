// A launch whose operations are being matched with their peers'.
//
// The problem: NCCL runs a group of calls as one kernel, and takes one start and one end time for each batch of them.
// If every operation counted its whole interval, a group of ten would count the same GPU time ten times.
//
// The idea: operations whose intervals overlap form a batch. The batch waits as long as its longest wait, and its time
// is shared among its operations by the bytes that each moves over the links.
//
// For example, AllReduces of 1 MB and 3 MB both run from 0 to 10 ms, and their last peer starts at 6 ms. The batch has
// 6 ms of waiting and 4 ms of transfer, of which the two get 1 ms and 3 ms.
#pragma once

#include <span>
#include <vector>

#include "core/match/op_matcher.h"
#include "core/match/start_order.h"
#include "core/match/wait_split.h"

namespace nccl_profiler {

struct PendingMatch;

// No GPU holds 4 TiB. Capping what a damaged line claims keeps the sums over a communicator from overflowing.
inline constexpr int64_t kLargestMessage = int64_t{1} << 42;

// What a launch's sends and receives amount to, and what their partners need to know of it.
struct P2pGroup {
  Name shape;  // kAlltoAll; kGather or kScatter at the root; else empty
  bool timed = false;
  GpuInterval interval;
  bool uneven = false;
  int64_t sent_bytes = 0, received_bytes = 0;
  int64_t linked_bytes = 0;  // sent to other ranks
  size_t ops = 0;
};

// The other half of a Send or Recv. It is a copy, because its own launch may be delivered first.
struct Partner {
  bool found = false;  // or else the rest means nothing
  Op op;
  int64_t own_wait_ns = 0;
  P2pGroup group;
};

inline bool only_sends(Name op, bool is_root) {
  return op == kSend || (is_root ? op == kBroadcast || op == kScatter : op == kReduce || op == kGather);
}

inline int64_t share_of(int64_t ns, const Op& op) {
  return op.share == 1 ? ns : static_cast<int64_t>(static_cast<double>(ns) * op.share);
}

struct OpenLaunch {
  static constexpr int64_t kWaitUnknown = -1, kPeersUntraced = -2;

  // One for each operation.
  struct Detail {
    GpuInterval interval;  // of its whole batch
    size_t batch = 0;      // the index of the batch's first operation
    bool shared = false;
    int64_t own_wait_ns = kWaitUnknown;  // as its own peers show it
    // Where a participant has only a lower bound: how long before the last one the launch started.
    int64_t lead_ns = kAbsent;
    StartOrder start_order;
  };

  int unmatched = 0;
  int rank = kNoRank;
  OpenLaunch* next = nullptr;  // of its rank
  std::vector<Op> ops;
  std::vector<PendingMatch*> pending;  // for each operation, while it is unmatched
  std::vector<Detail> details;
  bool has_p2p = false;
  std::vector<Partner> partners;  // for each operation, if `has_p2p`
  P2pGroup group;
  GpuInterval seen;  // over all operations with a true start; its rank is kNoRank if there is none

  // Also sets what the times are worked out from: the batches, `seen` and `group`.
  void open(const Job& job, std::span<const Op> launched);
  static Launch without_times(std::span<const Op> ops) {
    return {.rank = ops[0].rank, .comm = ops[0].comm, .ops = ops};
  }
  // Once all are matched: gives each batch its longest wait, and each operation its share.
  Launch close();
  // After close(): the batch's time less its wait; kAbsent where that wait is unknown.
  int64_t transfer_ns(size_t index) const;

 private:
  void find_batches(int comm_size);
  void describe_group(int comm_size);
  // Nearly every launch has one operation. So these are compiled once more for that count, which removes their loops.
  template <size_t kCount>
  void open_all(const Job& job, std::span<const Op, kCount> launched);
  template <size_t kCount>
  Launch close_all(std::span<Op, kCount> own);
  void add_leads(Launch& launch, size_t count) const;
};

}  // namespace nccl_profiler
