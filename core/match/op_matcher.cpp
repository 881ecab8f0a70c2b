#include "core/match/op_matcher.h"

#include <algorithm>
#include <deque>
#include <map>
#include <unordered_map>
#include <utility>

#include "core/base/hash.h"
#include "core/match/launch_feed.h"
#include "core/match/match_builder.h"
#include "core/match/sink_relay.h"
#include "core/model/call_key.h"

namespace nccl_profiler {

struct SeriesState;

// A call that some of its participants have reached.
struct PendingMatch {
  SeriesState* series = nullptr;
  int64_t seq = 0;
  std::vector<LaunchOp> participants;
  size_t settled = 0;  // the participants before this one have come, or never will
};
using PendingMatches = std::map<int64_t, PendingMatch>;  // by `seq`

// What the matcher knows of one CallSeries.
struct SeriesState {
  struct Member {
    int rank = kNoRank;      // kNoRank if it has no trace
    int64_t gone_below = 0;  // it will not come for a lower `seq`
  };
  std::vector<Member> members;  // in communicator order, or the sender and the receiver
  size_t traced = 0;
  PendingMatches pending;
};

// Decides which rank advances next, and when a call has all the participants that it will get.
class OpMatcher::Scheduler {
 public:
  Scheduler(const Job& job, std::vector<MatchSink*> sinks, Progress progress)
      : job_(job),
        needs_times_(std::any_of(sinks.begin(), sinks.end(), std::mem_fn(&MatchSink::needs_times))),
        relay_(want_own_thread(sinks) ? std::make_unique<SinkRelay>(sinks) : nullptr),
        sinks_(relay_ ? std::vector<MatchSink*>{relay_.get()} : std::move(sinks)),
        gaps_(job),
        feed_(job, [this](int rank, const Gap& gap) { note_gap(rank, gap); }),
        builder_(job, sinks_),
        progress_(std::move(progress)),
        ranks_(job.ranks.size()),
        most_open_(std::clamp(kMostOpenInAll / std::max<size_t>(job.ranks.size(), 1), kFewestOpen, kMostOpen)) {}

  void run(bool to_the_end) {
    to_the_end_ = to_the_end;

    total_ops_ = 1;
    for (const Rank& rank : job_.ranks) {
      total_ops_ += static_cast<double>(rank.calls - rank.unread.calls - lost_ops(rank.gaps));
      ranks_[rank.rank].at_end = false;
      ranks_[rank.rank].lacks_calls = gaps_.has_any(rank.rank) || !rank.blind_spells.empty();
      wake(rank.rank);
    }
    feed_.start();
    do {
      while (queue_woken(), !ready_.empty()) {
        const int rank = ready_.front();
        ready_.pop_front();
        step(rank);
      }
    } while (break_standstill());
    feed_.pause();
    if (relay_) relay_->flush();
    if (progress_) progress_(1);
  }

 private:
  // How many launches a rank may run ahead of an unmatched one. The sum bounds the memory for a job whose ranks
  // disagree. A rank's share must still cover the sends that NCCL can buffer while their receiver is elsewhere.
  static constexpr size_t kMostOpenInAll = 512 << 10, kFewestOpen = 256, kMostOpen = 64 << 10;

  static constexpr size_t kCommonCollectives = kReduce.id() + 1;

  struct RankState {
    OpenLaunch *oldest = nullptr, *newest = nullptr;  // a list of `open` launches
    size_t open = 0;
    unsigned steps = 0;
    bool ready = false;
    bool at_end = false;       // of what its trace holds now
    bool finished = false;     // and the trace will not grow
    bool lacks_calls = false;  // its trace has a gap or a blind spell; a copy, as the Rank is seldom in the cache

    bool blocked() const { return open > 0 && newest->unmatched > 0; }
  };

  static constexpr int kRecentBits = 3;
  using RecentSeries = std::array<std::pair<CallSeries, SeriesState*>, 1 << kRecentBits>;

  void note_gap(int rank, const Gap& gap) {
    if (!gaps_.add(rank, gap)) return;
    ranks_[rank].lacks_calls = true;
    for (MatchSink* sink : sinks_) sink->on_gap(rank, gap);
  }

  void wake(int rank) {
    if (!std::exchange(ranks_[rank].ready, true)) woken_.push_back(rank);
  }

  void queue_woken() {
    // Delivering can wake more ranks, so the list may grow during the loop.
    for (size_t i = 0; i < woken_.size(); ++i) deliver_matched(ranks_[woken_[i]]);
    for (const int rank : woken_)
      ++ranks_[rank].steps % kLaunchesPerTurn == 0 ? ready_.push_back(rank) : ready_.push_front(rank);
    woken_.clear();
  }

  void step(int rank) {
    RankState& state = ranks_[rank];
    state.ready = false;
    deliver_matched(state);
    if (!state.blocked() && !state.at_end) open_next(rank);
  }

  void deliver_matched(RankState& state) {
    while (state.open > 0) {
      OpenLaunch& oldest = *state.oldest;
      if (oldest.unmatched > 0 && state.open > 1) recheck(oldest, state.open > most_open_);
      if (oldest.unmatched > 0) return;
      if (needs_times_) builder_.deliver(oldest);
      state.oldest = std::exchange(oldest.next, spare_launches_);
      spare_launches_ = &oldest;
      --state.open;
    }
  }

  OpenLaunch& add_launch(RankState& state) {
    OpenLaunch& launch = spare_launches_ != nullptr ? *spare_launches_ : launches_.emplace_back();
    spare_launches_ = std::exchange(launch.next, nullptr);
    (state.open++ == 0 ? state.oldest : state.newest->next) = &launch;
    return *(state.newest = &launch);
  }

  // All that it calls is inlined, but for the rare work, which is marked `noinline`.
  [[gnu::flatten]] void open_next(int rank) {
    RankState& state = ranks_[rank];
    const std::span<const Op> ops = feed_.next(rank);
    if (ops.empty()) {
      state.at_end = true;
      state.finished = to_the_end_ || job_.ranks[rank].ended;
      return;
    }
    OpenLaunch& launch = add_launch(state);
    launch.rank = rank;
    if (needs_times_) {
      launch.open(job_, ops);
    } else {
      // The launch stays open only to keep its rank in step, and for that one of its operations will do.
      builder_.tell(OpenLaunch::without_times(ops));
      launch.ops.assign(1, ops.back());
    }
    launch.pending.assign(ops.size(), nullptr);
    for (size_t i = 0; i < ops.size(); ++i) join_call({&launch, i}, ops[i]);
    for (PendingMatch* pending : launch.pending)
      if (pending != nullptr) settle(*pending);
    feed_.release(rank);
    if (launch.unmatched == 0 || state.open > most_open_) wake(rank);
    read_ops_ += static_cast<double>(ops.size());
    constexpr uint64_t kLaunchesPerReport = 4096;  // a few milliseconds of work
    if (progress_ && ++launches_read_ % kLaunchesPerReport == 0) progress_(std::min(read_ops_ / total_ops_, 0.999));
  }

  // A rank takes part in a few series, and the table of all is far larger than the processor's cache.
  SeriesState& state_of(const CallSeries& key, int rank) {
    if (!key.is_pair() && key.op.id() < kCommonCollectives) {
      if (static_cast<size_t>(key.comm) >= collectives_.size()) collectives_.resize(key.comm + 1);
      SeriesState*& series = collectives_[key.comm][key.op.id()];
      return series != nullptr ? *series : *(series = &state_of(key));
    }
    auto& [known_key, known] = recent_series_[rank][scatter_bits(CallSeries::Hash()(key)) >> (64 - kRecentBits)];
    if (known == nullptr || known_key != key) std::tie(known_key, known) = std::pair(key, &state_of(key));
    return *known;
  }

  [[gnu::noinline]] SeriesState& state_of(const CallSeries& key) {
    SeriesState& series = series_[key];
    if (!series.members.empty()) return series;
    const Comm& comm = job_.comms[key.comm];
    const auto add = [&](int comm_rank) {
      const bool traced = comm_rank < comm.size() && comm.members[comm_rank].traced;
      series.members.push_back({traced ? comm.members[comm_rank].rank : kNoRank});
      series.traced += traced ? 1 : 0;
    };
    series.members.reserve(key.is_pair() ? 2 : comm.size());
    if (key.is_pair()) {
      add(key.sender);
      add(key.receiver);
    } else {
      for (int comm_rank = 0; comm_rank < comm.size(); ++comm_rank) add(comm_rank);
    }
    return series;
  }

  PendingMatch& pending_match(SeriesState& series, int64_t seq) {
    const auto place = series.pending.lower_bound(seq);
    if (place != series.pending.end() && place->first == seq) return place->second;
    if (spare_matches_.empty()) spare_matches_.push_back(PendingMatches{{0, {}}}.extract(0));
    PendingMatches::node_type spare = std::move(spare_matches_.back());
    spare_matches_.pop_back();
    spare.key() = seq;
    PendingMatch& pending = series.pending.insert(place, std::move(spare))->second;
    pending.participants.assign(series.members.size(), {});
    return pending = {&series, seq, std::move(pending.participants)};
  }

  // Adds the operation to its call. One that lacks the numbers for that stays unmatched, and holds nobody up.
  void join_call(LaunchOp participant, const Op& op) {
    if (op.seq < 0 || op.in_digest || (is_p2p(op.op) ? op.peer < 0 : op.comm_rank < 0)) return;
    SeriesState& series = state_of(CallSeries::of(op), op.rank);
    const size_t place = is_p2p(op.op) ? (op.op == kSend ? 0 : 1) : op.comm_rank;
    if (place >= series.members.size() || series.members[place].rank != op.rank) return;
    PendingMatch* pending = &pending_match(series, op.seq);
    if (pending->participants[place].launch != nullptr) return;  // a repeated `seq` stays unmatched
    pending->participants[place] = participant;
    participant.launch->pending[participant.index] = pending;
    ++participant.launch->unmatched;
    // If the rank has lost calls, a `seq` that it passed over may be among them, and nobody should wait for it.
    // Otherwise that `seq` is still to come, because NCCL numbers the calls of a group in an order of its own.
    int64_t& gone_below = series.members[place].gone_below;
    if (ranks_[op.rank].lacks_calls) gone_below = std::max(gone_below, op.seq);
  }

  // Whether a rank whose trace still grows will never come to a call that another has finished. Its line may be in a
  // gap, and only a later call of that series would show it, of which there may be none. So time must tell.
  bool has_lost_its_part(int rank, const Op& finished) const {
    constexpr int64_t kPatienceNs = 15'000'000'000;  // far more than a line or an unaligned clock is usually behind
    return ranks_[rank].at_end && gaps_.has_any(rank) && (finished.state == State::kDone || finished.lower_bound) &&
           job_.ranks[rank].last_ns - std::max(finished.call_ns, finished.end_ns()) >= kPatienceNs;
  }

  // The rank that the call still waits for, if any.
  int awaited_rank(PendingMatch& pending) const {
    for (; pending.settled < pending.participants.size(); ++pending.settled) {
      if (pending.participants[pending.settled].launch != nullptr) continue;
      const SeriesState::Member& absent = pending.series->members[pending.settled];
      if (absent.rank != kNoRank && absent.gone_below <= pending.seq && !ranks_[absent.rank].finished)
        return absent.rank;
    }
    return kNoRank;
  }

  void settle(PendingMatch& pending) {
    if (awaited_rank(pending) == kNoRank) close(pending);
  }

  void close(PendingMatch& pending) {
    if (needs_times_) builder_.match(pending.participants, pending.series->traced);
    for (const LaunchOp& participant : pending.participants) {
      if (participant.launch == nullptr) continue;
      participant.launch->pending[participant.index] = nullptr;
      if (--participant.launch->unmatched > 0) continue;
      wake(participant.launch->rank);
      feed_.prefetch_launch(participant.launch->rank);
    }
    spare_matches_.push_back(pending.series->pending.extract(pending.seq));
  }

  // Closes the launch's calls whose missing participants have ended or moved on in the meantime. With `give_up` it
  // closes the others too, unless the missing rank is at the end of a trace that may yet grow.
  void recheck(OpenLaunch& launch, bool give_up) {
    for (size_t at = 0; at < launch.pending.size(); ++at) {
      PendingMatch* pending = launch.pending[at];
      if (pending == nullptr) continue;
      const int awaited = awaited_rank(*pending);
      if (awaited != kNoRank && (!give_up || ranks_[awaited].at_end) &&
          !has_lost_its_part(awaited, launch.ops[needs_times_ ? at : 0]))
        continue;
      for (size_t i = 0; awaited != kNoRank && i < pending->participants.size(); ++i) {
        int64_t& gone_below = pending->series->members[i].gone_below;
        if (pending->participants[i].launch != nullptr) gone_below = std::max(gone_below, pending->seq + 1);
      }
      close(*pending);
    }
  }

  // Called when no rank can advance; false if that is final. It happens in healthy jobs too: two ranks may each send
  // and then receive, because NCCL buffers small sends. Each Send then waits for a Recv that has not been read. So
  // every rank reads one launch more.
  bool break_standstill() {
    for (RankState& state : ranks_) {
      if (state.open == 0) continue;
      recheck(*state.oldest, false);
      recheck(*state.newest, false);
    }
    if (!woken_.empty()) return true;
    bool moved = false;
    for (size_t rank = 0; rank < ranks_.size(); ++rank) {
      if (ranks_[rank].at_end || ranks_[rank].open > most_open_) continue;
      open_next(static_cast<int>(rank));
      moved = true;
    }
    if (moved) return true;
    for (RankState& state : ranks_)
      if (state.open > most_open_) recheck(*state.oldest, true);
    return !woken_.empty();
  }

  const Job& job_;
  bool needs_times_;
  std::unique_ptr<SinkRelay> relay_;
  std::vector<MatchSink*> sinks_;
  GapLog gaps_;
  LaunchFeed feed_;
  MatchBuilder builder_;
  Progress progress_;
  std::unordered_map<CallSeries, SeriesState, CallSeries::Hash> series_;
  std::vector<std::array<SeriesState*, kCommonCollectives>> collectives_;  // by communicator and Name::id
  std::vector<RankState> ranks_;
  std::vector<RecentSeries> recent_series_{ranks_.size()};  // by rank: the pairs that it used last
  std::deque<int> ready_;
  std::vector<int> woken_;
  size_t most_open_;  // launches of one rank; beyond that, the oldest is delivered unmatched
  bool to_the_end_ = false;
  double total_ops_ = 1, read_ops_ = 0;
  uint64_t launches_read_ = 0;
  std::deque<OpenLaunch> launches_;
  OpenLaunch* spare_launches_ = nullptr;  // a list
  std::vector<PendingMatches::node_type> spare_matches_;
};

OpMatcher::OpMatcher(const Job& job, std::vector<MatchSink*> sinks, Progress progress)
    : scheduler_(std::make_unique<Scheduler>(job, std::move(sinks), std::move(progress))) {}

OpMatcher::~OpMatcher() = default;

void OpMatcher::advance() { scheduler_->run(false); }

void OpMatcher::finish() { scheduler_->run(true); }

}  // namespace nccl_profiler
