// What the first pass learns about one writer, which is one rank's process: everything but its ordinary finished
// operations. Its lines may be spread over several files, whose indices are merged. Times are still on its host's
// clock.
#pragma once

#include <map>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "core/base/interval_set.h"
#include "core/load/native/comm_places.h"
#include "core/model/job.h"
#include "core/trace/digest.h"
#include "core/trace/end_stamps.h"
#include "core/trace/read/line_reader.h"
#include "core/trace/read/plain_op_parser.h"

namespace nccl_profiler {

// An operation whose communicator has no place in a job yet.
struct UnmappedOp {
  CommKey key;
  Op op;
};

struct WriterIndex;

Op make_op(const OpLine& line, int64_t clock_error_ns, const WriterIndex& writer);
// Turns the result of make_op for another plain line with the same arguments into that for this one.
void set_numbers(Op& op, const PlainOpLine& line, int64_t clock_error_ns, const WriterIndex& writer);
Op make_op(const BriefCall& call, State state, const WriterIndex& writer);

// A finished operation, kept to align clocks. All ranks keep the same few values of `seq`.
struct SampledOp {
  int64_t seq = 0;
  int64_t end_ns = 0;
  int64_t dur_ns = 0;  // kAbsent where only a lower bound is known; `end_ns` is then its start
  int32_t clock_error_ns = 0;
  int32_t peer = kNoRank;
  Name op;
};

struct CommIndex {
  CommLine line;
  int64_t closed_ns = kAbsent;
  int64_t sample_stride = 1;       // a power of two
  int64_t sampled_of_late = 0;     // counts in place of `seq` where the first calls are not read
  std::vector<SampledOp> samples;  // those whose `seq` is a multiple of the stride
  std::vector<Op> long_ops;        // the last few that ran for 0.1 s or more
  std::set<Stack> stacks;          // of some of its calls, among them the first few of each kind
  Op last_op;                      // of those with an `op` line
  Op last_started;                 // of the last kernel that is known to have started
  Op newest_queued;                // of those in `queued` lines
  bool p2p_ends_early = false;     // it has run groups of sends and receives, and their lines do not mark the ends

  bool is_sampled(int64_t seq) const { return seq >= 0 && (seq & (sample_stride - 1)) == 0; }
  bool has_only_lower_bound(const Op& op) const { return op.lower_bound || (p2p_ends_early && is_p2p(op.op)); }
};

// The stretch of one file that holds a writer's lines.
struct FileRange {
  SharedFile file;
  Position start;
  uint64_t end_offset = 0;
  int64_t highest_order = kAbsent;
};

struct LinkKey {
  uint64_t comm = 0;
  int64_t comm_n = 0;
  uint64_t context = 0;
  int64_t peer = 0;
  int64_t channel = 0;
  bool send = false;

  auto fields() const { return std::tie(comm, comm_n, context, peer, channel, send); }
  bool operator<(const LinkKey& other) const { return fields() < other.fields(); }
};

// What the digests say of a writer's first calls, if those are not read.
struct UnreadCalls {
  int64_t calls = 0;
  int64_t time_ns = kAbsent;  // all had finished by then
  int64_t longest_pause_ns = 0;
  int64_t clock_error_ns = 0;
  std::map<SeriesKey, SeriesDigest> series;

  // Keeps the digest that is further on.
  void add(const SeriesDigest& digest);
};

struct WriterIndex {
  std::string src;
  HeaderLine header;
  bool has_header = false;
  EndBarriers trusted_ends;       // see early_ends.h
  std::vector<FileRange> ranges;  // in the order of their operations
  std::vector<CommIndex> comms;
  CommPlaces comm_places;
  UnreadCalls unread;
  IntervalSet finished;                      // has an `op` line
  std::map<int64_t, UnmappedOp> pending;     // by `order`: has only `pending` lines
  std::map<int64_t, UnmappedOp> late_lines;  // by `order`: its line comes too late to wait for
  std::vector<UnmappedOp> captures;
  std::vector<Stack> stacks;  // by their `id`
  std::vector<LostLine> lost;
  std::vector<NoteLine> notes;
  std::vector<CoverageLine> coverage;
  std::map<LinkKey, Transfer> links;
  std::map<std::pair<LinkKey, int64_t>, Transfer> open_transfers;  // by link and `order`; done if `waiting` is empty
  int64_t unresolved_transfers = 0;
  Watched watched;
  bool has_watchers_lines = false;
  std::vector<std::string> watchers_files;  // these have no finished operations, and so are not among the `ranges`
  HeartbeatLine last_heartbeat;
  AliveLine last_alive;
  int64_t longest_alive_gap_ns = 0;  // of late
  int64_t read_unix_ns = 0;          // when this machine last read to the end of one of its files
  bool damaged = false;
  int64_t settled_calls = 0;  // every call below this has had the time to get its line
  int64_t first_ns = INT64_MAX;
  int64_t last_ns = kAbsent;

  CommIndex* find_comm(const CommKey& key) {
    return comm_places.find(comms, key, [](const CommIndex& comm) { return comm.line.key; });
  }
  CommIndex& add_comm(const CommIndex& comm) {
    comm_places.add(comm.line.key);
    return comms.emplace_back(comm);
  }
  void saw_time(int64_t time_ns);
  // Its last sign of life by its host's wall clock, which may have been stepped since the trace began.
  int64_t last_unix_ns() const { return last_heartbeat.unix_ns >= 0 ? last_heartbeat.unix_ns : last_ns; }
  // Keeps the state that is further on.
  void add_pending(const UnmappedOp& unmapped);
  void add_dump(const DumpLine& dump);
  // Takes in what another file holds of the same writer.
  void merge(const WriterIndex& other);
  // The same for an index that is no longer needed, whose bulk is then moved instead of copied.
  void absorb(WriterIndex& other);
  // After the last merge.
  void settle();
};

LinkKey link_key(const NetLine& line);
Transfer make_transfer(const NetLine& line);
void add_transfer(Transfer& sum, const Transfer& more);

}  // namespace nccl_profiler
