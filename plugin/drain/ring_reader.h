// Reads all threads' rings in an order in which every record's cause comes before it.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "plugin/drain/rank_trace.h"
#include "plugin/record/recorder.h"
#include "plugin/track/stack_table.h"
#include "plugin/track/transfers.h"

namespace nccl_profiler {

using RankTraces = std::array<std::unique_ptr<RankTrace>, kMaxRanks>;

// A pass takes its snapshots against the flow of events: progress, then the ranks' counters of launches, then calls.
// Whatever caused a record in one snapshot was published before it, and so is in the next.
class RingReader {
 public:
  RingReader(Recorder& recorder, const TraceClock& clock, const RankTraces& ranks, Transfers& transfers,
             StackTable& stacks)
      : recorder_(recorder), clock_(clock), ranks_(ranks), transfers_(transfers), stacks_(stacks) {}

  void snapshot_progress();

  // After `RankTrace::begin_pass`.
  void snapshot_calls();

  // After the ranks know every communicator created so far. Returns the bytes that it has read.
  size_t read();

 private:
  // The operation that a ring's one-word records belong to.
  struct Cursor {
    RankTrace* rank = nullptr;
    Operation* op = nullptr;
    int64_t order = kAbsent;
  };

  // A slot may stand for another stack by the time that the record is read, so its stack is looked up when it is
  // listed.
  struct ListedCall {
    const uint64_t* record;
    int32_t stack;
  };

  size_t read_stack_record(const uint64_t* record, uint16_t thread);
  size_t list_calls(Producer& producer);
  bool read_next_call();
  size_t read_progress(Producer& producer);
  Cursor locate(Handle handle);
  template <bool kEnd>
  static void add_channel_event(const Cursor& cursor, unsigned channel, uint64_t stamp);
  template <bool kEnd>
  size_t begin_run(const uint64_t* record, Producer& producer, Cursor& cursor);
  template <bool kEnd>
  static size_t continue_run(const uint64_t* first, const uint64_t* end, const Producer& producer, Cursor cursor);
  void start_transfer(const TransferStartRecord& record);

  Recorder& recorder_;
  const TraceClock& clock_;
  const RankTraces& ranks_;
  Transfers& transfers_;
  StackTable& stacks_;
  std::vector<Producer*> with_progress_, with_calls_;
  std::vector<ListedCall> calls_;
  size_t next_call_ = 0;
};

}  // namespace nccl_profiler
