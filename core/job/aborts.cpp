#include "core/job/aborts.h"

#include <algorithm>
#include <set>

namespace nccl_profiler {
namespace {

constexpr int64_t kTeardownNs = 5'000'000'000;  // from the abort flag to `finalize`
constexpr int64_t kSlackNs = 1'000'000;

bool closed_soon_after(const CommIndex& comm, int64_t time_ns) {
  return comm.closed_ns >= 0 && std::abs(comm.closed_ns - time_ns) <= kTeardownNs;
}

// The operation that ran past the limit, after which the program made no more calls and closed the communicator.
const Op* suspect(const CommIndex& comm, int64_t stall_ns) {
  for (const Op& op : comm.long_ops) {
    const bool went_on = comm.last_op.call_ns > op.end_ns();
    if (op.state == State::kDone && op.dur_ns >= stall_ns && closed_soon_after(comm, op.end_ns()) && !went_on)
      return &op;
  }
  return nullptr;
}

bool same_call(const Op& a, const Op& b) {
  const bool partners =
      is_p2p(a.op) ? is_p2p(b.op) && a.op != b.op && a.comm_rank == b.peer : a.op == b.op && a.root == b.root;
  return partners && a.seq == b.seq && a.bytes == b.bytes && b.state == State::kDone;
}

// A last barrier that waited for a slow rank looks the same on the ranks that waited. But then every peer
// finished the same calls at about that time, and the slow one was stuck nowhere.
bool released_by_late_peer(const Seat& seat, const Op& stuck, const SharedComm& comm,
                           const std::set<const WriterIndex*>& suspects,
                           const std::map<std::string, Placement>& placements) {
  const Op& last = seat.comm->last_op;
  const int64_t halfway_ns = placements.at(seat.writer->src).common_ns(stuck.start_ns + stuck.dur_ns / 2);
  bool late_peer = false;
  for (const Seat& peer : comm) {
    if (peer.comm == seat.comm || (is_p2p(last.op) && peer.comm_rank() != last.peer)) continue;
    const Op& theirs = peer.comm->last_op;
    // The last of a group of sends and receives need not be the partner of ours.
    const bool both_exchanged =
        is_p2p(last.op) && is_p2p(theirs.op) && theirs.state == State::kDone && theirs.seq >= last.seq;
    if (!same_call(last, theirs) && !both_exchanged) return false;
    if (placements.at(peer.writer->src).common_ns(theirs.end_ns()) < halfway_ns && theirs.end_ns() >= 0) return false;
    late_peer |= !suspects.contains(peer.writer);
  }
  return late_peer;
}

}  // namespace

std::map<const CommIndex*, int64_t> find_aborts(const WriterGroup& group,
                                                const std::map<std::string, Placement>& placements, int64_t stall_ns) {
  std::set<const WriterIndex*> suspects;
  for (const WriterIndex* writer : group.writers)
    for (const CommIndex& comm : writer->comms)
      if (suspect(comm, stall_ns) != nullptr) suspects.insert(writer);

  std::map<const CommIndex*, int64_t> aborts;
  for (const SharedComm& comm : group.comms) {
    for (const Seat& seat : comm) {
      const Op* stuck = suspect(*seat.comm, stall_ns);
      if (stuck == nullptr || released_by_late_peer(seat, *stuck, comm, suspects, placements)) continue;
      const int64_t abort_ns = stuck->end_ns() - std::min(kSlackNs, stuck->dur_ns / 2);
      for (const CommIndex& own : seat.writer->comms) {
        if (!closed_soon_after(own, abort_ns) && &own != seat.comm) continue;
        int64_t& known = aborts.try_emplace(&own, abort_ns).first->second;
        known = std::min(known, abort_ns);
      }
    }
  }
  return aborts;
}

}  // namespace nccl_profiler
