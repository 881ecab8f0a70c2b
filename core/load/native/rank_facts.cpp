#include "core/load/native/rank_facts.h"

#include <cerrno>
#include <csignal>

#include "core/load/native/coverage.h"
#include "core/load/native/early_ends.h"
#include "core/trace/operations.h"
#include "core/trace/pid_space.h"

namespace nccl_profiler {
namespace {

int64_t calls_made(const WriterIndex& writer) {
  int64_t calls = std::max({writer.last_heartbeat.calls, writer.finished.highest() + 1,
                            writer.pending.empty() ? 0 : writer.pending.rbegin()->first + 1});
  for (const LostLine& lost : writer.lost) calls = std::max(calls, lost.last_order + 1);
  return calls;
}

std::vector<Gap> find_gaps(const WriterIndex& writer, int64_t calls) {
  IntervalSet known = writer.finished;
  for (const auto& [order, unmapped] : writer.pending) known.add(order);
  std::vector<Gap> gaps;
  const auto explain = [&](IntervalSet::Range range, Name reason) {
    if (range.begin < 0 || range.length() <= 0) return;
    for (const IntervalSet::Range hole : known.holes(range)) gaps.push_back({hole.begin, hole.end - 1, reason});
    known.add(range);
  };
  for (const LostLine& lost : writer.lost) explain({lost.first_order, lost.last_order + 1}, Name(lost.reason));
  explain({0, std::min(writer.settled_calls, calls)}, gap::kMissing);
  explain({0, calls}, gap::kUnwritten);
  std::ranges::sort(gaps, {}, &Gap::first_order);
  return gaps;
}

// By the host's own clock. One `alive` line may be late or lost with the process, but not two. On a busy host the
// plugin's thread may have been later than that before, and is then given as long again.
int64_t dead_by_ns(const WriterIndex& writer) {
  const AliveLine& alive = writer.last_alive;
  const int64_t patience_ns = std::max(alive.every_ns * 9 / 5, writer.longest_alive_gap_ns);
  constexpr int64_t kExitNs = 25'000'000;  // ranks that exit together are this far apart
  if (writer.last_heartbeat.end) return writer.last_ns + kExitNs;
  if (alive.every_ns > 0 && writer.last_ns <= alive.time_ns + patience_ns) return alive.time_ns + patience_ns;
  return writer.last_ns + kHeartbeatSlackNs;
}

// Signal 0 is not sent. It only asks whether the process exists.
bool is_known_to_be_gone(const HeaderLine& header) {
  static const std::string own_space = own_pid_space();
  return !own_space.empty() && header.pid_space == own_space && header.pid > 0 && header.pid <= INT32_MAX &&
         kill(static_cast<pid_t>(header.pid), 0) != 0 && errno == ESRCH;
}

void describe_life(Rank& rank, const RankMapping& mapping) {
  const WriterIndex& writer = *mapping.writer;
  if (rank.first_ns < 0) rank.first_ns = mapping.common_ns(writer.first_ns);
  rank.last_ns = mapping.common_ns(writer.last_ns);
  rank.last_unix_ns = writer.last_unix_ns();
  rank.dead_by_ns = mapping.common_ns(dead_by_ns(writer));
  // A launcher ends its ranks one after the other, so a death is given the same allowance as an `alive` line.
  constexpr int64_t kEndedTogetherNs = 90'000'000;
  if (writer.watched.death_ns >= 0)
    rank.dead_by_ns = std::min(rank.dead_by_ns, mapping.common_ns(writer.watched.death_ns + kEndedTogetherNs));
  rank.ended = writer.last_heartbeat.end;
  rank.exit_status = writer.last_heartbeat.status;
  rank.gone = writer.watched.death_ns >= 0 || is_known_to_be_gone(writer.header);
  constexpr int64_t kSilenceNs = 10'000'000'000;  // ten heartbeats, so that a slow file system does not count
  rank.running = !rank.ended && !rank.gone && rank.last_unix_ns > writer.read_unix_ns - kSilenceNs;
  // The note has the time of the first lines that did not fit. If there are later ones, the trace has been resumed.
  rank.disk_full = !rank.ended && std::ranges::any_of(writer.notes, [&](const NoteLine& note) {
    return note.code == kDiskFull && note.time_ns >= writer.last_heartbeat.time_ns;
  });
  rank.damaged |= writer.damaged;
}

void describe_watched(Rank& rank, const RankMapping& mapping) {
  const WriterIndex& writer = *mapping.writer;
  rank.files.insert(rank.files.end(), writer.watchers_files.begin(), writer.watchers_files.end());
  Watched& watched = rank.watched = writer.watched;
  // Stacks from an earlier pause say nothing of this one.
  if (watched.dump.calls < calls_made(writer)) watched.dump = {};
  watched.dump.time_ns = mapping.common_ns(watched.dump.time_ns);
  watched.death_ns = mapping.common_ns(watched.death_ns);
  for (HealthLine& line : watched.health) line.time_ns = mapping.common_ns(line.time_ns);
}

void describe_calls(Rank& rank, const RankMapping& mapping) {
  const WriterIndex& writer = *mapping.writer;
  const int64_t calls = calls_made(writer);
  for (const Gap& gap : find_gaps(writer, calls))
    rank.gaps.push_back({gap.first_order + rank.calls, gap.last_order + rank.calls, gap.reason});
  rank.calls += calls;
  rank.unread = {writer.unread.calls, mapping.common_ns(writer.unread.time_ns), writer.unread.longest_pause_ns,
                 mapping.unread};
  for (const LostLine& lost : writer.lost) rank.lost_records += lost.records;

  const auto add = [&](UnmappedOp unmapped, std::vector<Op>& to) {
    if (mapping.map(unmapped.key, unmapped.op)) mapping.continue_numbers(to.emplace_back(unmapped.op));
  };
  for (const auto& [order, unmapped] : writer.pending) add(unmapped, rank.unfinished);
  for (const UnmappedOp& unmapped : writer.captures) add(unmapped, rank.captures);
  for (const Op& op : rank.unfinished) rank.last_call_ns = std::max(rank.last_call_ns, op.call_ns);
  for (const CommIndex& comm : writer.comms) {
    rank.last_call_ns = std::max(rank.last_call_ns, mapping.common_ns(comm.last_op.call_ns));
    UnmappedOp last{comm.line.key, comm.last_started};
    if (last.op.kernel < 0 || comm.last_op.kernel > last.op.kernel) continue;
    if (comm.has_only_lower_bound(last.op)) mark_lower_bound(last.op, untimed::kEarlyEnd);
    add(last, rank.last_started);
  }
}

int64_t typical_gpu_clock_error_ns(const WriterIndex& writer) {
  std::vector<int64_t> errors;
  for (const CommIndex& comm : writer.comms) {
    for (const SampledOp& op : comm.samples) errors.push_back(op.clock_error_ns);
    if (comm.last_op.has_true_start()) errors.push_back(comm.last_op.clock_error_ns);
  }
  std::erase(errors, 0);  // no `clock` line
  const auto middle = errors.begin() + std::ssize(errors) / 2;
  std::ranges::nth_element(errors, middle);
  return errors.empty() ? kAbsent : *middle;
}

// CUDA numbers only the GPUs that CUDA_VISIBLE_DEVICES lists, from 0.
bool has_machines_number(const HeaderLine& header) {
  std::string_view list = header.visible_devices;
  for (int64_t place = 0; place < header.device && !list.empty(); ++place)
    list.remove_prefix(std::min(list.find(','), list.size() - 1) + 1);
  return header.visible_devices.empty() || list.substr(0, list.find(',')) == std::to_string(header.device);
}

}  // namespace

void describe_process(Rank& rank, RankMapping& mapping) {
  const WriterIndex& writer = *mapping.writer;
  rank.src.empty() ? void(rank.src = writer.src) : void(++rank.processes);
  mapping.first_order = rank.calls;
  for (const FileRange& range : writer.ranges) rank.files.push_back(range.file->path());
  describe_life(rank, mapping);
  describe_watched(rank, mapping);
  describe_calls(rank, mapping);
  describe_coverage(rank, mapping);
  rank.notes.insert(rank.notes.end(), writer.notes.begin(), writer.notes.end());
  rank.gpu_clock_error_ns = typical_gpu_clock_error_ns(writer);
}

// Containers number their GPUs anew too. That shows where two GPUs of a node have one number.
void name_gpus(Job& job) {
  std::map<std::pair<std::string_view, int64_t>, std::string_view> addresses;
  std::set<std::string_view> renumbered;
  for (const Rank& rank : job.ranks) {
    const HeaderLine& header = rank.header;
    const auto known = addresses.try_emplace({rank.node(), header.device}, header.gpu_pci).first;
    if (known->second != header.gpu_pci || !has_machines_number(header)) renumbered.insert(rank.node());
  }
  for (Rank& rank : job.ranks)
    if (rank.header.device >= 0)
      rank.gpu = renumbered.contains(rank.node()) ? rank.header.gpu_pci : std::to_string(rank.header.device);
}

}  // namespace nccl_profiler
