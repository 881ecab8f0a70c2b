// The operations around the job's worst delays and at its end, for the page's timeline.
//
// A page has room for a few thousand operations, and which ones matter is known only once they have gone by. So each
// rank's latest operations are kept in a ring. When a delay is among the worst so far, it gets a *window*: a snapshot
// of the rings of the late rank and of its peers. A worse delay takes the window away again. What the rings hold at the
// end shows a hang, or else the job's last operations. Memory does not grow with the job's length.
//
// Say that rings hold 256 operations, and rank 5 is late for its operation 1,000. Its snapshot is taken once a third
// of the ring is newer than the delay, and so holds about 830 to 1,085: what led up to it, and what followed from it.
#pragma once

#include "core/analysis/doctor/diagnosis.h"
#include "core/analysis/stragglers/stragglers.h"
#include "core/base/json_writer.h"

namespace nccl_profiler {

class TimelineWindows : public MatchSink {
 public:
  explicit TimelineWindows(const Job& job);

  void on_match(const Match& match) override;
  void on_launch(const Launch& launch) override;
  void on_delay(const Delay& delay);

  // The key `moments` has each window. Its operations are arrays, whose places `moment_keys` names, and whose texts are
  // indices into `moment_words`.
  void write_fields(JsonWriter& json, const StragglerVerdict& verdict, const Diagnosis& diagnosis) const;

 private:
  // What the timeline shows of an Op, in about half the room.
  struct TimelineOp {
    int64_t match, seq, count, bytes, call_ns, start_ns, dur_ns, wait_ns;
    float algbw_gbs;  // of the whole collective or pair; 0 if unknown
    int32_t clock_error_ns, comm, peer_or_root, waited_for;
    Stack stack;
    Name op, dtype, algo, proto, untimed;
    uint16_t kernel_ops;
    State state;
    bool lower_bound;
  };
  // The counts of one rank's ring, whose operations are in `ops_`.
  struct Ring {
    size_t added = 0;
    size_t next_snapshot = SIZE_MAX;  // the least `added` at which one may be due
    size_t queued = 0;                // how many launches in a row never started
  };
  struct Snapshot {
    int rank = kNoRank;
    std::vector<TimelineOp> ops;  // empty until it is due
  };
  struct DelayWindow {
    Delay delay;
    std::vector<Snapshot> snapshots;
  };
  // The few texts that thousands of operations repeat.
  using StringTable = std::vector<std::string>;

  // Ranks advance together, so their newest operations are stored side by side.
  size_t slot(int rank, size_t number) const { return (number & (ring_size_ - 1)) * rings_.size() + rank; }
  TimelineOp bar_of(const Launch& launch, const Op& op) const;
  TimelineOp bar_of_whole(const Launch& launch) const;
  std::vector<TimelineOp> latest_ops(int rank) const;
  void take_due_snapshots(int rank);
  std::vector<Snapshot> plan_snapshots(const std::vector<int>& ranks, int comm) const;
  void write_snapshots(JsonWriter& json, const std::vector<Snapshot>& snapshots, StringTable& strings) const;
  void write_op(JsonWriter& json, const TimelineOp& op, StringTable& strings) const;

  const Job& job_;
  size_t ring_size_;  // a power of two
  std::vector<Ring> rings_;
  std::vector<TimelineOp> ops_;
  // A call's bandwidth comes with its Match, and waits here for the launches. The place is Match::id modulo the size.
  std::vector<std::pair<int64_t, float>> algbw_gbs_;
  // By Evidence, since only the verdict tells which kind counts for a rank.
  std::array<std::vector<DelayWindow>, 2> worst_;
};

}  // namespace nccl_profiler
