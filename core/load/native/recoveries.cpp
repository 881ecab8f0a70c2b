#include "core/load/native/recoveries.h"

namespace nccl_profiler {
namespace {

// One process's use of one communicator. Times are on its host's clock.
struct Use {
  const CommIndex* index;
  const RankMapping::Membership* membership;
  Op last;  // its last call, finished or not
};

std::vector<Use> uses_of(const RankMapping& mapping) {
  std::vector<Op> last_pending(mapping.comms.size());  // by membership
  for (const auto& [order, pending] : mapping.writer->pending)
    if (const RankMapping::Membership* membership = mapping.find(pending.key))
      last_pending[membership - mapping.comms.data()] = pending.op;
  std::vector<Use> uses;
  for (const CommIndex& comm : mapping.writer->comms) {
    const RankMapping::Membership* membership = mapping.find(comm.line.key);
    if (membership == nullptr) continue;
    const Op& pending = last_pending[membership - mapping.comms.data()];
    uses.push_back({&comm, membership, pending.order > comm.last_op.order ? pending : comm.last_op});
  }
  return uses;
}

class RecoveryFinder {
 public:
  RecoveryFinder(Job& job, int64_t stall_ns) : job_(job), lasting_ns_(stall_ns / 2) {}

  void add(const RankMapping& mapping) {
    const Rank& rank = job_.ranks[mapping.rank];
    const bool was_replaced = rank.processes > 1 && mapping.common_ns(mapping.writer->last_ns) < rank.last_ns;
    const std::vector<Use> uses = uses_of(mapping);
    // The proof is sought among the communicators that were called last, which keeps this linear in their number.
    constexpr size_t kMostTried = 16;
    std::vector<Use> latest = uses;
    std::ranges::sort(latest, std::greater(), [](const Use& use) { return use.last.order; });
    latest.resize(std::min(latest.size(), kMostTried));
    for (const Use& old : uses) {
      const auto proves_it = [&](const Use& next) { return went_on(rank, old, next); };
      job_.comms[old.membership->comm].members[old.membership->comm_rank].moved_on =
          was_replaced || std::ranges::any_of(latest, proves_it);
    }
  }

  // Every communicator of such a rank has been given up by its other members, as far as they still run.
  void find_ranks_left_behind() {
    std::vector<int> stayers(job_.comms.size()), leavers(job_.comms.size());
    for (size_t comm = 0; comm < job_.comms.size(); ++comm)
      for (const Member& member : job_.comms[comm].members)
        if (member.traced) member.moved_on ? ++leavers[comm] : stayers[comm] += survived(member.rank);
    for (Rank& rank : job_.ranks) {
      const int itself = survived(rank.rank) ? 1 : 0;
      const auto given_up = [&](int comm) {
        return stayers[comm] <= (job_.member(comm, rank.rank)->moved_on ? 0 : itself);
      };
      const auto was_excluded = [&](int comm) {
        return !job_.member(comm, rank.rank)->moved_on && leavers[comm] > 0 && replaced_.contains(comm);
      };
      rank.left_behind = std::ranges::any_of(rank.comms, was_excluded) && std::ranges::all_of(rank.comms, given_up);
    }
  }

 private:
  // Whether it was still there when the job made its newest communicator.
  bool survived(int rank) const { return job_.ranks[rank].running || job_.ranks[rank].last_ns >= last_opened_ns_; }

  bool went_on(const Rank& rank, const Use& old, const Use& next) {
    const int64_t closed_ns = old.index->closed_ns, opened_ns = next.index->line.time_ns;
    const int64_t since_ns =
        std::max({old.last.call_ns, old.index->line.time_ns, closed_ns, old.membership->aborted_ns});
    if (next.last.call_ns <= since_ns) return false;
    const Op& started = next.index->last_started;
    const bool stream_is_free = old.last.stream >= 0 && started.stream == old.last.stream && started.call_ns > since_ns;
    const bool lasted = rank.exit_status == 0 || next.last.call_ns - std::max(since_ns, opened_ns) >= lasting_ns_;
    // A watchdog that aborts without closing frees the stream too, but it then kills the process.
    if (opened_ns <= std::max(old.last.call_ns, old.index->line.time_ns))
      return lasted && (closed_ns >= 0 || (stream_is_free && (rank.running || rank.exit_status == 0)));
    // Creating a communicator takes all its members, so it is no last act of a dying process.
    const int comm = old.membership->comm;
    if (closed_ns < 0 && !stream_is_free && !lasted && !holds_the_survivors(next.membership->comm, comm)) return false;
    replaced_.insert(comm);
    return true;
  }

  // Whether some members of the old one had stopped when the new one was made, and all the others are in it.
  bool holds_the_survivors(int fresh, int old) {
    const auto [known, is_new] = survivors_.try_emplace({fresh, old});
    if (!is_new) return known->second;
    std::set<int> members;
    int64_t opened_ns = kAbsent;
    for (const Member& member : job_.comms[fresh].members) {
      members.insert(member.rank);
      opened_ns = std::max(opened_ns, member.opened_ns);
    }
    bool lost_one = false;
    for (const Member& member : job_.comms[old].members) {
      if (!member.traced) continue;
      const Rank& rank = job_.ranks[member.rank];
      const bool stopped = rank.processes > 1 || (!rank.running && rank.last_ns < opened_ns);
      if (!stopped && !members.contains(member.rank)) return false;
      lost_one |= stopped;
    }
    return known->second = lost_one;
  }

  static int64_t last_opened_ns(const Job& job) {
    int64_t last_ns = kAbsent;
    for (const Comm& comm : job.comms)
      for (const Member& member : comm.members) last_ns = std::max(last_ns, member.opened_ns);
    return last_ns;
  }

  Job& job_;
  int64_t lasting_ns_;
  int64_t last_opened_ns_ = last_opened_ns(job_);
  std::map<std::pair<int, int>, bool> survivors_;
  std::set<int> replaced_;  // communicators from which a member moved on to a newer one
};

}  // namespace

void find_recoveries(Job& job, const std::vector<RankMapping*>& mappings, int64_t stall_ns) {
  RecoveryFinder finder(job, stall_ns);
  for (const RankMapping* mapping : mappings) finder.add(*mapping);
  finder.find_ranks_left_behind();
}

}  // namespace nccl_profiler
