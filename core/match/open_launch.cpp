#include "core/match/open_launch.h"

#include <algorithm>
#include <utility>

#include "core/model/bandwidth.h"

namespace nccl_profiler {
namespace {

GpuInterval interval_of(const Op& op) {
  return {op.rank,
          op.start_ns,
          op.dur_ns,
          op.clock_error_ns,
          OpenLaunch::kPeersUntraced,
          only_sends(op.op, op.comm_rank == op.root)};
}

void widen(GpuInterval& interval, const Op& op) {
  const int64_t end_ns = std::max(interval.end_ns(), op.end_ns());
  interval.start_ns = std::min(interval.start_ns, op.start_ns);
  interval.dur_ns = end_ns - interval.start_ns;
}

// The peers of a launch's Sends, or of its Recvs.
struct PeerSet {
  std::vector<bool> peers;
  int others = 0;
  bool self = false, repeats = false, uneven = false;
  int64_t bytes = kAbsent;

  void add(const Op& op) {
    repeats |= op.peer < 0 || op.peer >= static_cast<int>(peers.size()) || peers[op.peer];
    if (repeats) return;
    peers[op.peer] = true;
    op.peer == op.comm_rank ? void(self = true) : void(++others);
    uneven |= bytes >= 0 && bytes != op.bytes;
    bytes = op.bytes;
  }
};

}  // namespace

template <size_t kCount>
void OpenLaunch::open_all(const Job& job, std::span<const Op, kCount> launched) {
  ops.resize(launched.size());
  details.resize(launched.size());
  unmatched = 0;
  has_p2p = false;
  seen = {};
  for (size_t at = 0; at < launched.size(); ++at) {
    const Op& op = launched[at];
    ops[at] = op;
    details[at] = {interval_of(op), at};
    has_p2p |= is_p2p(op.op);
    if (!op.has_true_start()) continue;
    if (seen.rank == kNoRank) {
      seen = interval_of(op);
    } else {
      widen(seen, op);
    }
  }
  const Comm& comm = job.comms[launched[0].comm];
  if (launched.size() > 1) find_batches(comm.size());
  if (!has_p2p) return;
  partners.resize(ops.size());
  for (Partner& partner : partners) partner.found = false;
  describe_group(comm.size());
}

void OpenLaunch::open(const Job& job, std::span<const Op> launched) {
  launched.size() == 1 ? open_all(job, launched.first<1>()) : open_all(job, launched);
}

[[gnu::noinline]] void OpenLaunch::find_batches(int comm_size) {
  thread_local std::vector<size_t> timed;
  timed.clear();
  for (size_t i = 0; i < ops.size(); ++i)
    if (ops[i].timed()) timed.push_back(i);
  std::sort(timed.begin(), timed.end(), [&](size_t a, size_t b) { return ops[a].start_ns < ops[b].start_ns; });
  const auto weight = [&](size_t i) {
    return std::max(1.0, static_cast<double>(ops[i].bytes) * bus_factor(ops[i].op, comm_size));
  };
  // Batches that follow each other touch, and mapping their starts to the host's clock may round them into each other.
  constexpr int64_t kRoundingNs = 64;
  for (size_t first = 0, last = 0; first < timed.size(); first = last) {
    GpuInterval interval = interval_of(ops[timed[first]]);
    double total = 0;
    const auto overlaps = [&](const Op& op) {
      return op.start_ns == interval.start_ns || op.start_ns < interval.end_ns() - kRoundingNs;
    };
    for (; last < timed.size() && overlaps(ops[timed[last]]); ++last) {
      widen(interval, ops[timed[last]]);
      total += weight(timed[last]);
    }
    for (const size_t i : std::span(timed).subspan(first, last - first)) {
      interval.only_sends = details[i].interval.only_sends;
      details[i] = {interval, timed[first], last - first > 1};
      ops[i].share = static_cast<float>(weight(i) / total);
    }
  }
}

void OpenLaunch::describe_group(int comm_size) {
  group = {.timed = true, .ops = ops.size()};
  bool has_interval = false;
  for (const Op& op : ops) {
    if (is_p2p(op.op))
      (op.op == kSend ? group.sent_bytes : group.received_bytes) += std::clamp<int64_t>(op.bytes, 0, kLargestMessage);
    if (op.op == kSend && !is_to_self(op)) group.linked_bytes += std::clamp<int64_t>(op.bytes, 0, kLargestMessage);
    group.timed &= op.timed() || op.peer == op.comm_rank;
    if (!op.timed()) continue;
    if (!std::exchange(has_interval, true)) group.interval = interval_of(op);
    widen(group.interval, op);
  }
  group.timed &= has_interval;
  if (comm_size < 2 || static_cast<int>(ops.size()) < std::max(2, comm_size - 1)) return;

  PeerSet sends{std::vector<bool>(comm_size)}, recvs = sends;
  for (const Op& op : ops) {
    if (!is_p2p(op.op)) return;
    (op.op == kSend ? sends : recvs).add(op);
  }
  // With two ranks, one Send and one Recv could be an all-to-all or two pipeline stages swapping data. Only an
  // all-to-all also sends to itself, so without that it is taken for a pipeline.
  if (sends.repeats || recvs.repeats || (comm_size == 2 && !sends.self)) return;
  const int all = comm_size - 1;
  if (sends.others == all && recvs.others == all) group.shape = kAlltoAll;
  if (sends.others == 0 && recvs.others == all && !recvs.uneven) group.shape = kGather;
  if (sends.others == all && recvs.others == 0 && !sends.uneven) group.shape = kScatter;
  group.uneven = sends.uneven || recvs.uneven;
  // A program may copy its own share without NCCL; nccl-tests counts it all the same.
  if (!sends.self) group.sent_bytes += group.sent_bytes / all;
}

template <size_t kCount>
Launch OpenLaunch::close_all(std::span<Op, kCount> own) {
  Launch launch = without_times(own);
  if (has_p2p) launch.shape = group.shape;
  for (const Detail& detail : std::span(details.data(), own.size())) {
    int64_t& longest = details[detail.batch].interval.wait_ns;
    const bool unknown = longest == kWaitUnknown || detail.own_wait_ns == kWaitUnknown;
    longest = unknown ? kWaitUnknown : std::max(longest, detail.own_wait_ns);
  }
  int64_t wait_ns = 0, transfer_ns = 0, longest_wait_ns = 0;
  bool compared = true;
  for (size_t i = 0; i < own.size(); ++i) {
    Op& op = own[i];
    launch.call_ns = std::max(launch.call_ns, op.call_ns);
    if (!op.timed()) continue;
    launch.start_ns = launch.start_ns < 0 ? op.start_ns : std::min(launch.start_ns, op.start_ns);
    launch.end_ns = std::max(launch.end_ns, op.end_ns());
    const GpuInterval& interval = details[details[i].batch].interval;
    compared &= interval.wait_ns >= 0;
    op.wait_ns = op.transfer_ns = kAbsent;
    if (interval.wait_ns < 0) continue;
    op.wait_ns = share_of(interval.wait_ns, op);
    op.transfer_ns = share_of(interval.dur_ns - interval.wait_ns, op);
    if (details[i].batch == i) {
      wait_ns += interval.wait_ns;
      transfer_ns += interval.dur_ns - interval.wait_ns;
    }
    if (details[i].own_wait_ns > longest_wait_ns) {
      longest_wait_ns = details[i].own_wait_ns;
      launch.waited_for = op.waited_for;
    }
  }
  if (compared && launch.start_ns >= 0) {
    launch.wait_ns = wait_ns;
    launch.transfer_ns = transfer_ns;
  }
  launch.least_wait_ns = launch.wait_ns;
  if (seen.rank != kNoRank) add_leads(launch, own.size());
  return launch;
}

Launch OpenLaunch::close() {
  return ops.size() == 1 ? close_all(std::span(ops).first<1>()) : close_all(std::span(ops));
}

// Adds the waiting that the starts alone show, for operations whose ends are not known.
void OpenLaunch::add_leads(Launch& launch, size_t count) const {
  launch.seen = {seen.start_ns, seen.end_ns()};
  int64_t longest_send_ns = 0;
  bool has_collective = false;
  for (size_t i = 0; i < count; ++i) {
    const Op& op = ops[i];
    const Detail& detail = details[i];
    if (is_p2p(op.op) && op.peer == op.comm_rank) continue;
    has_collective |= !is_p2p(op.op);
    launch.may_wait_longer |= op.lower_bound && (detail.lead_ns < 0 || !detail.start_order.across_hosts);
    // A Send that seems to have ended before its peer came may have left its data in a buffer, or may have waited.
    const bool may_have_left = op.op == kSend && detail.lead_ns > seen.dur_ns;
    if (may_have_left && op.lower_bound) longest_send_ns = std::max(longest_send_ns, detail.lead_ns);
    const int64_t lead_ns = may_have_left ? 0 : detail.lead_ns;
    if (lead_ns <= launch.least_wait_ns) continue;
    launch.least_wait_ns = lead_ns;
    if (lead_ns > 0) launch.waited_for = detail.start_order.last_rank;
  }
  launch.seen.end_ns = std::max(launch.seen.end_ns, seen.start_ns + launch.least_wait_ns);
  launch.may_wait_longer |= seen.start_ns + longest_send_ns > launch.seen.end_ns;
  // If only some of its pairs could be compared, each rank's wait would be measured against a different peer, and the
  // ranks' waits could not be compared with each other. So none is given.
  if (launch.may_wait_longer && !has_collective) launch.least_wait_ns = launch.wait_ns;
}

int64_t OpenLaunch::transfer_ns(size_t index) const {
  const GpuInterval& interval = details[details[index].batch].interval;
  return interval.wait_ns == kWaitUnknown ? kAbsent : interval.dur_ns - std::max<int64_t>(interval.wait_ns, 0);
}

}  // namespace nccl_profiler
