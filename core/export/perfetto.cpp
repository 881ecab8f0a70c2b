// Writes a job as a Perfetto trace. Each rank is a process, with a track for the host's calls and tracks for each
// communicator's operations and bandwidth. Arrows lead from a call to its operation, and from a Send to its Recv.
#include <fmt/core.h>

#include <cmath>
#include <map>

#include "core/base/hash.h"
#include "core/export/export.h"
#include "core/export/kernel_facts.h"
#include "core/export/perfetto_writer.h"
#include "core/model/call_key.h"
#include "core/trace/operations.h"

namespace nccl_profiler {
namespace {

using Track = PerfettoWriter::Track;
using Event = PerfettoWriter::Event;

// The order of a rank's tracks. Each communicator takes two positions: its operations, and its bandwidth.
constexpr int kStepsPosition = 0, kCallsPosition = 1, kComputePosition = 2, kFirstCommPosition = 3;

bool is_unfinished(const Op& op) { return op.state != State::kDone && op.state != State::kUnknown; }

// The number of the arrow from a Send to its Recv. It is a hash, so that each end can work it out alone. Its top bit
// sets it apart from the arrows of calls, which are counted.
uint64_t message_flow(const Op& op) {
  const CallSeries series = CallSeries::of(op);
  uint64_t hash = 0;
  for (const int64_t part : std::initializer_list<int64_t>{series.comm, series.sender, series.receiver, op.seq}) {
    hash = scatter_bits(hash + static_cast<uint64_t>(part) + 1);
    hash ^= hash >> 29;
  }
  return hash | uint64_t{1} << 63;
}

class PerfettoExport : public MatchSink {
 public:
  PerfettoExport(const Job& job, const ExportSelection& selection, OutputFile& out)
      : job_(job), selection_(selection), writer_(out), groups_(group_texts(job)), ranks_(job.ranks.size()) {
    for (const Rank& rank : job.ranks)
      if (rank.traced && selection.has_rank(rank.rank)) add_rank(rank);
  }

  void on_match(const Match& match) override {
    if (match.op == kSend && match.ops.size() == 2 && selection_.has_rank(match.ops[0]->rank) &&
        selection_.has_rank(match.ops[1]->rank))
      if (const std::optional<Interval> time = gpu_time(*match.ops[0])) send_starts_[match.id] = time->start_ns;
  }

  void on_launch(const Launch& launch) override {
    if (!selection_.has_rank(launch.rank)) return;
    for (const Op& op : launch.ops) add_op(op);
    add_bandwidth(launch);
    send_starts_.clear();
  }

  ExportResult finish() {
    writer_.flush();
    return result_;
  }

 private:
  struct BookedTrack {
    Track track = 0;
    int64_t free_ns = 0;  // the end of the last thing on it
  };
  struct CommTracks {
    std::vector<BookedTrack> operations;  // slices must nest, so operations that overlap in time need a track each
    BookedTrack bandwidth;
  };
  struct RankTracks {
    Track process = 0, calls = 0;
    std::map<int, CommTracks> comms;
  };

  void add_rank(const Rank& rank) {
    std::string place = rank.node();
    if (!rank.gpu.empty()) place += fmt::format("{}GPU {}", place.empty() ? "" : ", ", rank.gpu);
    // Viewers sort by name, so the number is padded.
    const std::string name = fmt::format("Rank {:0{}}", rank.rank, std::to_string(job_.ranks.size() - 1).size());
    RankTracks& tracks = ranks_[rank.rank];
    tracks.process = writer_.add_process(rank.rank + 1, place.empty() ? name : fmt::format("{} ({})", name, place));
    tracks.calls = writer_.add_track(tracks.process, "Host calls", kCallsPosition);

    Track steps = 0, compute = 0;
    const auto add_slice = [&](Track& track, std::string_view track_name, int position, Interval time,
                               const Event& event) {
      if (!selection_.touches(time.start_ns, time.end_ns)) return;
      if (track == 0) track = writer_.add_track(tracks.process, track_name, position);
      writer_.begin(track, time.start_ns, event);
      writer_.end(track, time.end_ns);
    };
    for (const Step& step : rank.steps)
      add_slice(steps, "Steps", kStepsPosition, step.time, {"step", fmt::format("Step {}", step.number)});
    for (const Interval& time : rank.compute)
      add_slice(compute, "Compute", kComputePosition, time, {"compute", "Compute"});
  }

  // What is known of its time on the GPU. One that never finished lasts until its rank's last sign of life.
  std::optional<Interval> gpu_time(const Op& op) const {
    if (op.end_ns() >= 0) return Interval{op.start_ns, op.end_ns()};
    const int64_t start_ns = op.start_ns >= 0 ? op.start_ns : op.call_ns;
    if (!is_unfinished(op) || start_ns < 0) return std::nullopt;
    const Comm& comm = job_.comms[op.comm];
    const bool closed = op.comm_rank >= 0 && op.comm_rank < comm.size() && comm.members[op.comm_rank].closed_ns >= 0;
    return Interval{start_ns,
                    std::max(start_ns, closed ? comm.members[op.comm_rank].closed_ns : job_.ranks[op.rank].last_ns)};
  }

  std::string name_of(const Op& op) const {
    if (!is_p2p(op.op)) return std::string(op.op.text());
    const int peer = job_.comms[op.comm].global_rank(op.peer);
    return fmt::format("{} {}{}{}", op.op.text(), op.rank, op.op == kSend ? "->" : "<-",
                       peer < 0 ? "?" : std::to_string(peer));
  }

  void annotate(const Op& op, Event& event) const {
    const Comm& comm = job_.comms[op.comm];
    event.annotations = {{"group", comm.full_label}, {"comm", comm.id}};
    add_text(event, "members", groups_[op.comm].ranks);
    add_number(event, "peer", comm.global_rank(op.peer));
    add_number(event, "root", comm.global_rank(op.root));
    add_number(event, "count", op.count);
    add_text(event, "dtype", op.dtype.text());
    add_number(event, "bytes", op.bytes);
    add_number(event, "seq", op.seq);
    add_number(event, "graph", op.graph);
    add_text(event, "call_site", op.stack->call_site);
    add_text(event, "api", op.stack->api);
    add_number(event, "torch_seq", op.torch_seq);
    add_text(event, "untimed", op.untimed.text());
    if (op.state != State::kDone) add_text(event, "state", state_name(op.state));
  }

  static void add_number(Event& event, std::string_view name, int64_t number) {
    if (number >= 0) event.annotations.push_back({name, number});
  }
  static void add_text(Event& event, std::string_view name, std::string_view text) {
    if (!text.empty()) event.annotations.push_back({name, text});
  }

  void add_op(const Op& op) {
    const std::optional<Interval> time = gpu_time(op);
    if (!time && op.call_ns < 0) return;
    if (!(time && selection_.touches(time->start_ns, time->end_ns)) &&
        !(op.call_ns >= 0 && selection_.touches(op.call_ns, op.call_ns)))
      return;
    ++result_.ops;
    const std::string name = name_of(op);
    Event event = {"call", name};
    annotate(op, event);
    if (op.call_ns >= 0) {
      if (time) event.flows = {++last_flow_};
      // The error of the GPU's clock must not turn the arrow round.
      writer_.instant(ranks_[op.rank].calls, time ? std::min(op.call_ns, time->start_ns) : op.call_ns, event);
    }
    if (time) add_gpu_slice(op, *time, std::move(event));
  }

  void add_gpu_slice(const Op& op, Interval time, Event event) {
    const std::string name = is_unfinished(op) ? fmt::format("{} (unfinished: {})", event.name, state_name(op.state))
                             : op.lower_bound  ? fmt::format("{} (or longer)", event.name)
                                               : std::string(event.name);
    event.name = name;
    if (op.lower_bound) add_number(event, "min_dur_ns", op.dur_ns);
    if (op.launch_ns > 0) add_number(event, "launch_ns", op.launch_ns);
    event.category = is_unfinished(op) ? "unfinished" : op.timed() ? "gpu" : "untimed";
    add_text(event, "algo", op.algo.text());
    add_text(event, "proto", op.proto.text());
    add_number(event, "channels", op.channels);
    add_number(event, "wait_ns", op.wait_ns);
    add_number(event, "transfer_ns", op.transfer_ns);
    // Perfetto points an arrow at the slice that starts later. A Recv that came first gets a mark at its end for it.
    const auto send = op.op == kRecv && op.peer != op.comm_rank ? send_starts_.find(op.match) : send_starts_.end();
    const bool came_first = send != send_starts_.end() && time.start_ns <= send->second;
    if (op.op == kSend ? op.seq >= 0 : send != send_starts_.end() && !came_first)
      event.flows.push_back(message_flow(op));

    const Track track = free_track(op, time);
    writer_.begin(track, time.start_ns, event);
    if (op.wait_ns > 0 && op.share > 0) {
      // `wait_ns` is only this operation's share of a kernel's wait, and the slice shows the whole kernel.
      const int64_t wait_ns = std::llround(static_cast<double>(op.wait_ns) / op.share);
      writer_.begin(track, time.start_ns,
                    {"wait", op.waited_for < 0 ? "Waiting" : fmt::format("Waiting for rank {}", op.waited_for)});
      writer_.end(track, std::min(time.start_ns + wait_ns, time.end_ns));
    }
    if (came_first)
      writer_.instant(track, std::max(time.end_ns, send->second + 1), {"mark", name + " ends", {}, {message_flow(op)}});
    writer_.end(track, time.end_ns);
  }

  Track free_track(const Op& op, Interval time) {
    RankTracks& tracks = ranks_[op.rank];
    std::vector<BookedTrack>& operations = tracks.comms[op.comm].operations;
    auto booked = std::find_if(operations.begin(), operations.end(),
                               [&](const BookedTrack& each) { return each.free_ns <= time.start_ns; });
    if (booked == operations.end()) {
      const Track track =
          writer_.add_track(tracks.process, "GPU: " + job_.comms[op.comm].full_label, kFirstCommPosition + 2 * op.comm);
      booked = operations.insert(booked, {track});
    }
    booked->free_ns = time.end_ns;
    return booked->track;
  }

  void add_bandwidth(const Launch& launch) {
    const Comm& comm = job_.comms[launch.comm];
    const std::optional<KernelBandwidth> bandwidth = bandwidth_of(comm, launch.ops, launch.transfer_ns);
    if (!bandwidth || !selection_.touches(launch.start_ns, launch.end_ns)) return;
    RankTracks& tracks = ranks_[launch.rank];
    BookedTrack& counter = tracks.comms[launch.comm].bandwidth;
    if (counter.track == 0)
      counter.track = writer_.add_track(tracks.process, "busbw: " + comm.full_label,
                                        kFirstCommPosition + 2 * launch.comm + 1, "GB/s");
    writer_.count(counter.track, std::max(launch.end_ns - launch.transfer_ns, counter.free_ns), bandwidth->busbw_gbs);
    counter.free_ns = std::max(launch.end_ns, counter.free_ns);
    writer_.count(counter.track, counter.free_ns, 0);
  }

  const Job& job_;
  const ExportSelection& selection_;
  PerfettoWriter writer_;
  std::vector<GroupText> groups_;
  std::vector<RankTracks> ranks_;
  std::map<int64_t, int64_t> send_starts_;  // by match, for the Recvs of the next launch
  uint64_t last_flow_ = 0;
  ExportResult result_;
};

}  // namespace

ExportResult export_perfetto(const Job& job, const ExportSelection& selection, OutputFile& out,
                             const Progress& progress) {
  PerfettoExport sink(job, selection, out);
  match_ops(job, {&sink}, progress);
  return sink.finish();
}

}  // namespace nccl_profiler
