// One rank's trace: joins its records into operations (rank_trace.cpp) and writes its lines (rank_trace_lines.cpp).
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <unordered_map>
#include <vector>

#include "plugin/drain/call_judge.h"
#include "plugin/drain/line_maker.h"
#include "plugin/drain/order_gaps.h"
#include "plugin/drain/stamp_judge.h"
#include "plugin/output/trace_stream.h"
#include "plugin/record/recorder.h"

namespace nccl_profiler {

// What all ranks of the process share.
struct Services {
  const Settings& settings;
  Recorder& recorder;
  Messages& messages;
  Writer& writer;
  const TraceClock& clock;
  const std::vector<NoteLine>& notes;
};

class RankTrace {
 public:
  // `known_rank` is the number that NCCL_PROFILER_RANKS goes by; kAbsent until the first operation tells it.
  RankTrace(const Services& services, unsigned rank, HeaderLine header, int64_t known_rank);

  // Before the rings of calls are read, in each pass.
  void begin_pass(int64_t now);
  int64_t kernels_at_start() const { return kernels_; }

  void add_comm(CommLine line);
  void close_comm(unsigned slot);
  Comm* comm(unsigned slot) const { return slot < by_slot_.size() ? by_slot_[slot] : nullptr; }

  void add(const CallRecord& record);
  void add(const LaunchRecord& record);
  void add(const ReturnRecord& record);
  void add(const IdentityRecord& record);
  void add(const NetLine& line) { write(line); }
  void add(const NoteLine& line);

  int64_t order_of(Handle handle) const { return handle.number_near(gaps_.next()); }
  Operation* find(int64_t order) const { return operations_.find(order); }
  bool has_seen(int64_t order) const { return gaps_.has_seen(order); }
  StampJudge& stamps() { return stamps_; }

  // In batches, so that the clock has had some sightings before it maps a stamp.
  void write_some_finished() {
    if (finished_.size() >= 64) write_finished();
  }

  void transfer_records_lost(int64_t records) { unreported_records_ += records; }

  // After all records of the pass: timers, `pending` lines and heartbeats.
  void review();
  void flush(Batch::Ending ending) { stream_.flush(ending); }

  int64_t known_rank() const { return left_out_ ? kAbsent : known_rank_; }
  bool has_timers() const { return has_timers_; }
  bool awaits_events() const;
  void finish();

 private:
  struct Capture {
    Arguments arguments;
    int64_t number, call_ns;
    const Comm* comm;  // null once that has ended
  };

  void identify(Comm& comm, int64_t time_ns);
  Arguments arguments_of(const CallRecord& record);
  void add_capture(Comm& comm, const CallRecord& record);
  void make_room(Comm& comm);
  void route_launch(Operation& op, uint8_t flags);
  void cut_short(Comm& comm, bool closed);
  void note_dropped_records();

  template <class Line>
  void write(const Line& line, const Tally& accounts_for = {}) {
    if (left_out_) return;
    if (stream_.needs_new_part()) [[unlikely]]
      begin_part();
    stream_.account(accounts_for);
    stream_.append(line);
  }
  void begin_part();
  void write_finished();
  void write_operation(Operation& op);
  void refresh_clock(int64_t stamp);
  ClockLine clock_line() const;
  void announce(Operation& op);
  void announce(Comm& comm);
  void warn_of_stall(const Operation& op);
  void write_losses(bool at_end);
  void write_heartbeat(bool end);

  const Services services_;
  RankCounters& counters_;
  HeaderLine header_;
  int64_t known_rank_;
  bool left_out_;  // or not yet known to be in
  TraceStream stream_;

  GpuClock gpu_clock_;
  OperationTable operations_;
  OperationList finished_;
  StampJudge stamps_;
  CallJudge calls_;
  LineMaker lines_;

  std::vector<std::unique_ptr<Comm>> comms_;
  std::vector<Comm*> by_slot_;
  std::map<uint64_t, int64_t> times_seen_;  // by communicator id
  std::unordered_map<uint64_t, int32_t> streams_;
  std::deque<Capture> captures_;  // by number
  std::vector<NoteLine> own_notes_;
  size_t notes_written_ = 0;

  int64_t now_ = 0;
  int64_t orders_ = 0, kernels_ = 0;  // the callbacks' counters when the pass began
  OrderGaps gaps_;
  int64_t dropped_records_ = 0, unreported_records_ = 0, reported_ops_ = 0;
  int64_t heartbeat_ns_ = 0;
  int64_t written_ns_ = 0;  // of the latest `op` or `pending` line
  int64_t synced_ns_ = 0;
  bool synced_this_stall_ = true;
  bool stalled_ = false;
  bool has_timers_ = false;
};

}  // namespace nccl_profiler
