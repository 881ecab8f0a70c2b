#include "core/render/page/timeline_windows.h"

#include <bit>

#include "core/model/bandwidth.h"
#include "core/trace/operations.h"

namespace nccl_profiler {
namespace {

// These limits were chosen by looking at pages. They decide what the timeline shows, and no figure depends on them.
// Larger ones make the page bigger and the timeline harder to read, and smaller ones leave out context.
constexpr size_t kMostRanks = 20;         // in one window, so that it fits a screen
constexpr size_t kPeersPerComm = 7;       // with the late rank, a node of 8 GPUs
constexpr size_t kMostWindows = 6;        // for delays
constexpr ptrdiff_t kWindowsPerRank = 2;  // so that one rank does not crowd out the others
// A larger launch, and any all-to-all, is one bar. Its operations would fill a ring, and a row of the page, by
// themselves.
constexpr size_t kOpsPerLaunch = 4, kStuckPerLaunch = 2;
// A host may have queued hundreds of operations behind one that hangs. They would push out what led up to it.
constexpr size_t kMostQueued = 1;
// A shorter delay is not worth looking at, even if it is the job's worst.
constexpr int64_t kSmallestDelayNs = 100'000;
// A delay takes a window only if it is worse by a sixteenth. A steady straggler's delays are all about equal, and each
// slightly worse one would have the rings copied again.
constexpr int64_t kWorseByOneIn = 16;

// All rings together take 12 MB at 1,024 ranks. A small job can afford longer ones.
constexpr size_t ring_size_for(size_t ranks) { return ranks <= 8 ? 512 : ranks <= 256 ? 256 : 128; }
static_assert(ring_size_for(SIZE_MAX) * 3 / 4 >= kLaunchesPerTurn,
              "a peer that is a turn ahead must still hold the delay");

// Room for a few calls of each rank between a Match and its launches. One that is overwritten shows no bandwidth.
size_t recent_calls_for(size_t ranks) { return std::bit_ceil(4 * ranks + 256); }

size_t string_index(std::vector<std::string>& strings, std::string_view text) {
  const size_t index = std::find(strings.begin(), strings.end(), text) - strings.begin();
  if (index == strings.size()) strings.emplace_back(text);
  return index;
}

void add_once(std::vector<int>& ranks, int rank) {
  if (ranks.size() < kMostRanks && std::find(ranks.begin(), ranks.end(), rank) == ranks.end()) ranks.push_back(rank);
}

// The members next to `rank` in the communicator's order.
void add_peers(std::vector<int>& ranks, const Comm& comm, int rank, size_t most) {
  const auto own =
      std::find_if(comm.members.begin(), comm.members.end(), [&](const Member& m) { return m.rank == rank; });
  const size_t size = comm.members.size(), count = std::min(most + 1, size);
  const size_t place = own - comm.members.begin();
  const size_t first = std::min(place - std::min(place, most / 2), size - count);
  for (size_t i = first; i < first + count; ++i)
    if (comm.members[i].traced) add_once(ranks, comm.members[i].rank);
}

}  // namespace

TimelineWindows::TimelineWindows(const Job& job)
    : job_(job),
      ring_size_(ring_size_for(job.ranks.size())),
      rings_(job.ranks.size()),
      ops_(ring_size_ * rings_.size()),
      algbw_gbs_(recent_calls_for(job.ranks.size()), {kAbsent, 0}) {}

void TimelineWindows::on_match(const Match& match) {
  if (match.composite || match.transfer_ns <= 0 || match.bytes <= 0) return;
  const auto gbs =
      static_cast<float>(algbw_gbs(static_cast<double>(match.bytes), static_cast<double>(match.transfer_ns)));
  algbw_gbs_[static_cast<size_t>(match.id) & (algbw_gbs_.size() - 1)] = {match.id, gbs};
  if (match.op != kSend) return;
  // A pair is matched when its Recv is delivered, so the Send may be in its ring already.
  const int sender = match.ops[0]->rank;
  const Ring& ring = rings_[sender];
  for (size_t age = 1; age <= std::min(ring.added, 2 * kOpsPerLaunch); ++age) {
    TimelineOp& op = ops_[slot(sender, ring.added - age)];
    if (op.kernel_ops == 1 && op.match < match.id) break;
    if (op.match != match.id) continue;
    op.algbw_gbs = gbs;
    break;
  }
}

TimelineWindows::TimelineOp TimelineWindows::bar_of(const Launch& launch, const Op& op) const {
  const auto& [match, gbs] = algbw_gbs_[static_cast<size_t>(op.match) & (algbw_gbs_.size() - 1)];
  const bool shared = op.wait_ns > 0 && op.share > 0 && op.share < 1;
  return {.match = op.match,
          .seq = op.seq,
          .count = op.count,
          .bytes = op.bytes,
          .call_ns = op.call_ns,
          .start_ns = op.start_ns,
          // It cannot have ended before its last peer started.
          .dur_ns = op.lower_bound && launch.ops.size() == 1 ? std::max(op.dur_ns, launch.least_wait_ns) : op.dur_ns,
          // A bar spans the whole time that the operation shared with others, so it shows the whole wait.
          .wait_ns = shared ? std::min(static_cast<int64_t>(static_cast<double>(op.wait_ns) / op.share), op.dur_ns)
                            : op.wait_ns,
          .algbw_gbs = match == op.match ? gbs : 0,
          .clock_error_ns = op.clock_error_ns,
          .comm = op.comm,
          .peer_or_root = is_p2p(op.op) ? op.peer : op.root,
          // The longest wait of a launch is not always this operation's own.
          .waited_for = shared ? launch.waited_for : op.waited_for,
          .stack = op.stack,
          .op = op.op,
          .dtype = op.dtype,
          .algo = op.algo,
          .proto = op.proto,
          .untimed = op.untimed,
          .kernel_ops = static_cast<uint16_t>(std::min<size_t>(launch.ops.size(), UINT16_MAX)),
          .state = op.state,
          .lower_bound = op.lower_bound};
}

TimelineWindows::TimelineOp TimelineWindows::bar_of_whole(const Launch& launch) const {
  const auto with_peer = std::ranges::find_if_not(launch.ops, is_to_self);
  TimelineOp bar = bar_of(launch, with_peer == launch.ops.end() ? launch.ops[0] : *with_peer);
  static const Name group("Group");
  const bool alike = std::ranges::all_of(launch.ops, [&](const Op& op) { return op.op == bar.op && !is_p2p(op.op); });
  bar.op = !launch.shape.empty() ? launch.shape : alike ? bar.op : group;
  bar.match = bar.seq = bar.count = bar.peer_or_root = kAbsent;
  bar.algbw_gbs = 0;
  double bytes = 0;
  for (const Op& op : launch.ops)
    bytes += op.op == (launch.shape == kGather ? kSend : kRecv) ? 0 : static_cast<double>(op.bytes);
  bar.bytes = static_cast<int64_t>(std::min(bytes, 9e18));
  if (launch.seen.start_ns == kAbsent) return bar;
  bar.start_ns = launch.seen.start_ns;
  bar.dur_ns = launch.seen.end_ns - launch.seen.start_ns;
  bar.wait_ns = launch.least_wait_ns;
  bar.waited_for = launch.waited_for;
  return bar;
}

void TimelineWindows::on_launch(const Launch& launch) {
  Ring& ring = rings_[launch.rank];
  const auto is_stuck = [](const Op& op) { return op.state == State::kStarted || op.state == State::kAborted; };
  ring.queued = launch.ops.back().state == State::kEnqueued ? ring.queued + 1 : 0;
  if (ring.queued > kMostQueued) return;
  const bool is_large = launch.ops.size() > kOpsPerLaunch || !launch.shape.empty();
  if (is_large && std::ranges::none_of(launch.ops, is_stuck)) {
    ops_[slot(launch.rank, ring.added++)] = bar_of_whole(launch);
  } else {
    // In a large launch that hangs, the operations that are stuck say whom it waits for.
    size_t kept = 0;
    for (const Op& op : launch.ops)
      if (!is_large || (is_stuck(op) && !is_to_self(op) && kept++ < kStuckPerLaunch))
        ops_[slot(launch.rank, ring.added++)] = bar_of(launch, op);
  }
  if (ring.added >= ring.next_snapshot) take_due_snapshots(launch.rank);
}

std::vector<TimelineWindows::TimelineOp> TimelineWindows::latest_ops(int rank) const {
  const Ring& ring = rings_[rank];
  std::vector<TimelineOp> ops;
  for (size_t i = ring.added - std::min(ring.added, ring_size_); i < ring.added; ++i)
    ops.push_back(ops_[slot(rank, i)]);
  return ops;
}

void TimelineWindows::take_due_snapshots(int rank) {
  Ring& ring = rings_[rank];
  ring.next_snapshot = SIZE_MAX;
  for (std::vector<DelayWindow>& windows : worst_) {
    for (DelayWindow& window : windows) {
      for (Snapshot& snapshot : window.snapshots) {
        if (snapshot.rank != rank || !snapshot.ops.empty()) continue;
        size_t newer = 0;  // than the delay
        for (; newer < std::min(ring.added, ring_size_ / 3); ++newer) {
          const TimelineOp& op = ops_[slot(rank, ring.added - newer - 1)];
          if (std::max(op.call_ns, op.start_ns) <= window.delay.time_ns) break;
        }
        if (newer == ring_size_ / 3) {
          snapshot.ops = latest_ops(rank);
        } else {
          ring.next_snapshot = std::min(ring.next_snapshot, ring.added + ring_size_ / 3 - newer);
        }
      }
    }
  }
}

// Chooses the given ranks, and the first one's peers in `comm` and in its other communicators. A small job shows all.
std::vector<TimelineWindows::Snapshot> TimelineWindows::plan_snapshots(const std::vector<int>& ranks, int comm) const {
  std::vector<int> chosen;
  for (const int rank : ranks)
    if (rank >= 0 && rank < std::ssize(job_.ranks) && job_.ranks[rank].traced) add_once(chosen, rank);
  const int centre = chosen.empty() ? kNoRank : chosen[0];
  if (comm >= 0) add_peers(chosen, job_.comms[comm], centre, kPeersPerComm);
  if (centre != kNoRank)
    for (const int other : job_.ranks[centre].comms) add_peers(chosen, job_.comms[other], centre, kPeersPerComm / 2);
  if (job_.ranks.size() <= kMostRanks || chosen.empty())
    for (const Rank& rank : job_.ranks)
      if (rank.traced) add_once(chosen, rank.rank);
  std::sort(chosen.begin(), chosen.end());

  std::vector<Snapshot> snapshots;
  snapshots.reserve(chosen.size());
  for (const int rank : chosen) snapshots.push_back({rank});
  return snapshots;
}

void TimelineWindows::on_delay(const Delay& delay) {
  if (delay.new_ns < kSmallestDelayNs) return;
  // Where there is no room, it competes with the smallest delay, or with the smallest of its own rank.
  std::vector<DelayWindow>& windows = worst_[static_cast<int>(delay.evidence)];
  const auto own = [&](const DelayWindow& window) { return window.delay.rank == delay.rank; };
  const bool rank_full = std::count_if(windows.begin(), windows.end(), own) == kWindowsPerRank;
  DelayWindow* place = nullptr;
  if (rank_full || windows.size() == kMostWindows) {
    for (DelayWindow& window : windows)
      if ((!rank_full || own(window)) && (place == nullptr || window.delay.new_ns < place->delay.new_ns))
        place = &window;
    if (place == nullptr || delay.new_ns <= place->delay.new_ns + place->delay.new_ns / kWorseByOneIn) return;
  }
  // A delay can be reported long after it happened. Then it would have left the ring before the snapshot is taken.
  const Ring& ring = rings_[delay.rank];
  if (ring.added > ring_size_ / 2 && ops_[slot(delay.rank, ring.added - ring_size_ / 2)].start_ns > delay.time_ns)
    return;

  if (place == nullptr) place = &windows.emplace_back();
  *place = {delay, plan_snapshots({delay.rank}, delay.comm)};
  for (const Snapshot& snapshot : place->snapshots) take_due_snapshots(snapshot.rank);
}

// In the order of `moment_keys`; null where unknown.
void TimelineWindows::write_op(JsonWriter& json, const TimelineOp& op, StringTable& strings) const {
  const auto known = [&](auto value) { value >= 0 ? json.value(value) : json.raw("null"); };
  const auto time = [&](int64_t ns) { ns == kAbsent ? json.raw("null") : json.value(ns - job_.first_ns); };
  const Comm* comm = op.comm < 0 ? nullptr : &job_.comms[op.comm];
  const int other = comm == nullptr ? kNoRank : comm->global_rank(op.peer_or_root);
  const double gbs = op.algbw_gbs > 0 ? op.algbw_gbs : -1;
  json.array();
  time(op.call_ns);
  time(op.start_ns);
  for (const int64_t value : {op.dur_ns, op.wait_ns, op.seq, op.count, op.bytes}) known(value);
  for (const int value :
       {op.comm, is_p2p(op.op) ? other : kNoRank, is_p2p(op.op) ? kNoRank : other, op.waited_for, int{op.kernel_ops}})
    known(value);
  known(gbs);
  known(gbs > 0 && comm != nullptr && comm->size() > 0 ? gbs * bus_factor(op.op, comm->size()) : -1);
  for (const Name name : {op.op, op.dtype, op.algo, op.proto, op.untimed})
    json.value(string_index(strings, name.text()));
  json.value(string_index(strings, state_name(op.state))).value(op.lower_bound ? 1 : 0);
  json.value(string_index(strings, site_text(op.op, op.stack)));
  known(op.start_ns == kAbsent ? -1 : op.clock_error_ns);
  json.end();
}

// Also ends the window's object.
void TimelineWindows::write_snapshots(JsonWriter& json, const std::vector<Snapshot>& snapshots,
                                      StringTable& strings) const {
  json.array("tracks");
  for (const Snapshot& snapshot : snapshots) {
    const Rank& rank = job_.ranks[snapshot.rank];
    json.object().field("rank", rank.rank).field("last", rank.last_ns - job_.first_ns).array("ops");
    for (const TimelineOp& op : snapshot.ops.empty() ? latest_ops(snapshot.rank) : snapshot.ops)
      write_op(json, op, strings);
    json.end().end();
  }
  json.end().end();
}

void TimelineWindows::write_fields(JsonWriter& json, const StragglerVerdict& verdict,
                                   const Diagnosis& diagnosis) const {
  StringTable strings;
  json.array("moments");
  const auto hang = std::find_if(diagnosis.findings.begin(), diagnosis.findings.end(),
                                 [](const Finding& finding) { return finding.waited_ns != kAbsent; });
  if (hang != diagnosis.findings.end()) {
    // It shows who is to blame, one rank of each step of a deadlock, and one rank that waits.
    std::vector<int> ranks = hang->culprits.empty() ? hang->suspects : hang->culprits;
    for (const CycleStep& step : hang->cycle)
      if (!step.ranks.empty()) ranks.push_back(step.ranks[0]);
    if (!hang->blocked.empty()) ranks.push_back(hang->blocked[0]);
    write_snapshots(json.object().field("kind", "hang"), plan_snapshots(ranks, hang->call.comm), strings);
  }

  std::vector<const DelayWindow*> shown;
  for (const std::vector<DelayWindow>& windows : worst_)
    for (const DelayWindow& window : windows)
      if (window.delay.evidence == verdict.evidence[window.delay.rank]) shown.push_back(&window);
  // The delays of ranks that the verdict names come first.
  const auto gravity = [&](const DelayWindow* window) {
    const auto same = [&](const Straggler& straggler) { return straggler.rank == window->delay.rank; };
    return std::pair(std::any_of(verdict.stragglers.begin(), verdict.stragglers.end(), same), window->delay.new_ns);
  };
  std::stable_sort(shown.begin(), shown.end(),
                   [&](const DelayWindow* a, const DelayWindow* b) { return gravity(a) > gravity(b); });
  shown.resize(std::min(shown.size(), kMostWindows));
  for (const DelayWindow* window : shown) {
    json.object().field("kind", "delay").field("rank", window->delay.rank).field("delay", window->delay.new_ns);
    write_snapshots(json.field("time", window->delay.time_ns - job_.first_ns), window->snapshots, strings);
  }

  if (hang == diagnosis.findings.end())
    write_snapshots(json.object().field("kind", "end"), plan_snapshots({}, -1), strings);
  json.end().field("moment_words", strings);
  json.field("moment_keys",
             std::vector<std::string_view>{"call",    "start", "duration",    "wait",  "seq",        "count",
                                           "bytes",   "comm",  "peer",        "root",  "waited_for", "kernel_ops",
                                           "algbw",   "busbw", "op",          "dtype", "algo",       "proto",
                                           "untimed", "state", "lower_bound", "site",  "clock_error"});
}

}  // namespace nccl_profiler
