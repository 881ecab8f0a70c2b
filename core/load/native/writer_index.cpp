#include "core/load/native/writer_index.h"

#include <algorithm>

#include "core/load/native/early_ends.h"
#include "core/trace/operations.h"

namespace nccl_profiler {
namespace {

template <typename T>
void append(std::vector<T>& to, const std::vector<T>& from) {
  to.insert(to.end(), from.begin(), from.end());
}

template <typename T, typename Key>
void sort_unique(std::vector<T>& items, Key key) {
  std::sort(items.begin(), items.end(), [&](const T& a, const T& b) { return key(a) < key(b); });
  items.erase(std::unique(items.begin(), items.end(), [&](const T& a, const T& b) { return key(a) == key(b); }),
              items.end());
}

int32_t small(int64_t value) { return static_cast<int32_t>(std::min<int64_t>(value, INT32_MAX)); }

Stack stack_of(const WriterIndex& writer, int64_t id) {
  return static_cast<uint64_t>(id) < writer.stacks.size() ? writer.stacks[id] : Stack();
}

int64_t capped_sum(int64_t a, int64_t b) { return std::min(a + b, kLargestNumber); }

void merge_comm(CommIndex& comm, const CommIndex& other) {
  if (comm.line.time_ns < 0) comm.line = other.line;
  comm.closed_ns = std::max(comm.closed_ns, other.closed_ns);
  append(comm.samples, other.samples);
  append(comm.long_ops, other.long_ops);
  comm.stacks.insert(other.stacks.begin(), other.stacks.end());
  if (other.last_op.order > comm.last_op.order) comm.last_op = other.last_op;
  if (other.newest_queued.order > comm.newest_queued.order) comm.newest_queued = other.newest_queued;
  const auto progress = [](const Op& op) { return std::tuple(op.kernel, op.order, op.state != State::kStarted); };
  if (progress(other.last_started) > progress(comm.last_started)) comm.last_started = other.last_started;
  comm.p2p_ends_early |= other.p2p_ends_early;
}

}  // namespace

void set_numbers(Op& op, const PlainOpLine& line, int64_t clock_error_ns, const WriterIndex& writer) {
  op.order = line.order;
  op.seq = line.seq;
  op.kernel = line.kernel;
  op.call_ns = line.call_ns;
  op.start_ns = line.start_ns;
  op.dur_ns = line.dur_ns;
  op.clock_error_ns = small(clock_error_ns);
  op.graph = small(line.graph);
  op.stack = stack_of(writer, line.stack);
}

Op make_op(const OpLine& line, int64_t clock_error_ns, const WriterIndex& writer) {
  Op op{.order = line.order,
        .seq = line.seq,
        .count = line.count,
        .bytes = line.bytes,
        .kernel = line.kernel,
        .call_ns = line.call_ns,
        .start_ns = line.start_ns,
        .dur_ns = line.dur_ns,
        .tag = line.tag,
        .clock_error_ns = small(clock_error_ns),
        .launch_ns = small(std::max<int64_t>(line.launch_ns, 0)),
        .comm_rank = small(line.comm_rank),
        .peer = small(line.peer),
        .root = small(line.root),
        .stream = small(line.stream),
        .graph = small(line.graph),
        .stack = stack_of(writer, line.stack),
        .channels = static_cast<int16_t>(std::min<int64_t>(line.channels, INT16_MAX)),
        .op = Name(line.op),
        .dtype = Name(line.dtype),
        .algo = Name(line.algo),
        .proto = Name(line.proto),
        .variant = Name(line.variant),
        .untimed = Name(line.untimed),
        .state = line.state,
        .connecting = line.connecting,
        .repaired = line.repaired,
        .timed_by_events = line.timer == kCudaTimer,
        .replays_unseen = line.replays_unseen};
  if (line.min_dur_ns >= 0 && line.start_ns >= 0 && line.dur_ns < 0) {
    op.dur_ns = std::min(line.min_dur_ns, kLongestDuration);
    op.lower_bound = true;
    if (op.untimed.empty()) op.untimed = Name(untimed::kEarlyEnd);
  } else if (line.partial) {
    mark_lower_bound(op, untimed::kPartial);
  } else if (!op.timed_by_events &&
             collective_may_end_early(writer.trusted_ends, line.op, line.algo, !line.variant.empty())) {
    mark_lower_bound(op, untimed::kEarlyEnd);
  }
  if (line.start_ns < 0 && line.seen_start_ns >= 0) {
    if (op.untimed.empty()) op.untimed = Name(untimed::kMissingStamps);
    op.start_ns = line.seen_start_ns;
    op.dur_ns =
        line.seen_end_ns < 0 ? kAbsent : std::clamp<int64_t>(line.seen_end_ns - op.start_ns, 0, kLongestDuration);
  }
  return op;
}

Op make_op(const BriefCall& call, State state, const WriterIndex& writer) {
  return make_op({.state = state,
                  .order = call.order,
                  .seq = call.seq,
                  .count = call.count,
                  .peer = call.peer,
                  .root = call.root,
                  .stream = call.stream,
                  .kernel = call.kernel,
                  .graph = call.graph,
                  .call_ns = call.call_ns,
                  .op = call.op,
                  .dtype = call.dtype,
                  .stack = call.stack},
                 0, writer);
}

void UnreadCalls::add(const SeriesDigest& digest) {
  const BriefCall& last = digest.last;
  SeriesDigest& known = series[SeriesKey::of(last.key, last.peer, last.op)];
  if (digest.calls > known.calls) known = digest;
}

void WriterIndex::saw_time(int64_t time_ns) {
  if (time_ns < 0) return;
  first_ns = std::min(first_ns, time_ns);
  last_ns = std::max(last_ns, time_ns);
}

void WriterIndex::add_pending(const UnmappedOp& unmapped) {
  const auto progress = [](const Op& op) {
    return std::tuple(!op.connecting, op.untimed.text() != untimed::kRecovered, op.state);
  };
  UnmappedOp& known = pending.try_emplace(unmapped.op.order, unmapped).first->second;
  if (progress(unmapped.op) >= progress(known.op)) known = unmapped;
}

void WriterIndex::add_dump(const DumpLine& dump) {
  if (dump.main && dump.time_ns >= watched.dump.time_ns) watched.dump = dump;
}

void WriterIndex::merge(const WriterIndex& other) {
  // A copy of a file, such as a compressed one beside it, must not double the sums.
  const bool is_copy = !other.finished.ranges().empty() &&
                       std::all_of(other.finished.ranges().begin(), other.finished.ranges().end(),
                                   [&](IntervalSet::Range range) { return finished.contains(range); });
  src = other.src;
  if (other.has_header && (!has_header || other.header.part < header.part)) {
    header = other.header;
    trusted_ends = other.trusted_ends;
  }
  has_header |= other.has_header;
  if (other.has_watchers_lines && !other.has_header && other.finished.ranges().empty()) {
    for (const FileRange& range : other.ranges) watchers_files.push_back(range.file->path());
  } else if (!is_copy) {
    append(ranges, other.ranges);
    for (const auto& [key, sum] : other.links) add_transfer(links[key], sum);
    unresolved_transfers += other.unresolved_transfers;
  }
  for (const CommIndex& comm : other.comms) {
    CommIndex* known = find_comm(comm.line.key);
    known != nullptr ? merge_comm(*known, comm) : void(add_comm(comm));
  }
  for (const IntervalSet::Range range : other.finished.ranges()) finished.add(range);
  for (const auto& [order, unmapped] : other.pending) add_pending(unmapped);
  for (const auto& [key, digest] : other.unread.series) unread.add(digest);
  unread.calls = std::max(unread.calls, other.unread.calls);
  unread.time_ns = std::max(unread.time_ns, other.unread.time_ns);
  unread.longest_pause_ns = std::max(unread.longest_pause_ns, other.unread.longest_pause_ns);
  unread.clock_error_ns = std::max(unread.clock_error_ns, other.unread.clock_error_ns);
  late_lines.insert(other.late_lines.begin(), other.late_lines.end());
  append(captures, other.captures);
  stacks.resize(std::max(stacks.size(), other.stacks.size()));
  for (size_t id = 0; id < other.stacks.size(); ++id)
    if (!other.stacks[id].empty()) stacks[id] = other.stacks[id];
  append(lost, other.lost);
  append(notes, other.notes);
  append(coverage, other.coverage);
  for (const auto& [key, transfer] : other.open_transfers) {
    Transfer& known = open_transfers.try_emplace(key, transfer).first->second;
    if (transfer.time_ns > known.time_ns) known = transfer;
  }
  if (other.last_heartbeat.time_ns > last_heartbeat.time_ns) last_heartbeat = other.last_heartbeat;
  if (other.last_alive.time_ns > last_alive.time_ns) {
    last_alive = other.last_alive;
    longest_alive_gap_ns = other.longest_alive_gap_ns;
  }
  add_dump(other.watched.dump);
  append(watched.health, other.watched.health);
  watched.death_ns = std::max(watched.death_ns, other.watched.death_ns);
  watched.has_all_calls |= other.watched.has_all_calls;
  damaged |= other.damaged;
  read_unix_ns = std::max(read_unix_ns, other.read_unix_ns);
  settled_calls = std::max(settled_calls, other.settled_calls);
  first_ns = std::min(first_ns, other.first_ns);
  last_ns = std::max(last_ns, other.last_ns);
}

void WriterIndex::absorb(WriterIndex& other) {
  if (comms.empty()) {
    comms.swap(other.comms);
    std::swap(comm_places, other.comm_places);
  }
  merge(other);
}

void WriterIndex::settle() {
  if (first_ns > last_ns) first_ns = last_ns = 0;
  finished.add({0, unread.calls});
  for (const auto& [key, digest] : unread.series) {
    CommIndex* comm = find_comm(digest.last.key);
    if (comm == nullptr || digest.last.order <= comm->last_op.order) continue;
    comm->last_op = make_op(digest.last, State::kDone, *this);
    comm->last_op.comm_rank = static_cast<int32_t>(comm->line.comm_rank);
  }
  // A `pending` line of the same call says more.
  for (CommIndex& comm : comms) {
    comm.newest_queued.comm_rank = static_cast<int32_t>(comm.line.comm_rank);
    const auto known = pending.find(comm.newest_queued.order);
    if (comm.newest_queued.order >= 0 && known == pending.end())
      pending[comm.newest_queued.order] = {comm.line.key, comm.newest_queued};
  }
  std::erase_if(pending, [&](const auto& entry) { return finished.contains(entry.first); });
  std::erase_if(open_transfers, [](const auto& entry) { return entry.second.waiting.empty(); });
  std::stable_sort(ranges.begin(), ranges.end(),
                   [](const FileRange& a, const FileRange& b) { return a.highest_order < b.highest_order; });
  sort_unique(captures, [](const UnmappedOp& capture) { return capture.op.graph; });
  sort_unique(lost, [](const LostLine& line) { return std::tuple(line.first_order, line.last_order, line.time_ns); });
  sort_unique(notes, [](const NoteLine& line) { return std::tie(line.time_ns, line.code); });
  sort_unique(watched.health, [](const HealthLine& line) { return std::tie(line.time_ns, line.device); });
  sort_unique(coverage, [](const CoverageLine& line) { return std::tie(line.time_ns, line.mask); });
}

LinkKey link_key(const NetLine& line) {
  return {line.key.comm, line.key.comm_n, line.context, line.peer, line.channel, line.send};
}

Transfer make_transfer(const NetLine& line) {
  return {.order = line.order,
          .channel = static_cast<int>(line.channel),
          .send = line.send,
          .bytes = line.bytes,
          .steps = line.steps,
          .open_steps = line.open_steps,
          .gpu_wait_ns = line.gpu_wait_ns,
          .peer_wait_ns = line.peer_wait_ns,
          .wire_ns = line.wire_ns,
          .time_ns = line.time_ns,
          .waiting = Name(line.waiting)};
}

void add_transfer(Transfer& sum, const Transfer& more) {
  sum.channel = more.channel;
  sum.send = more.send;
  for (int64_t Transfer::*field : {&Transfer::bytes, &Transfer::steps, &Transfer::open_steps, &Transfer::gpu_wait_ns,
                                   &Transfer::peer_wait_ns, &Transfer::wire_ns})
    sum.*field = capped_sum(sum.*field, more.*field);
  sum.time_ns = std::max(sum.time_ns, more.time_ns);
}

}  // namespace nccl_profiler
