// Lines up calls that must agree: the collectives of one communicator, or one rank's Sends and its peer's Recvs.
//
// NCCL pairs calls by their place in the sequence, and so does a lane, one round at a time. Where they differ it looks
// ahead for the slip that explains it and lines them up again, so that one slip is one disagreement. `seq` serves only
// to find a rank's place again after a hole in its trace.
#pragma once

#include <span>

#include "core/analysis/doctor/edit.h"

namespace nccl_profiler::doctor {

struct Attendee {
  int rank = kNoRank;
  Call call;
};

struct Absentee {
  int rank = kNoRank;
  bool unsure = false;    // the call may be missing from the trace only
  bool moved_on = false;  // the trace has later ones
};

// One round that did not plainly finish.
struct Meeting {
  const Lane* lane = nullptr;  // none for Sends and Recvs whose peer is not known yet
  int64_t round = 0;
  Call call;  // the majority's
  std::vector<Attendee> present;
  std::vector<Absentee> absent;
  int disagreement = -1;  // of the lane, if one explains it
};

struct Disagreement {
  Edit edit;
  bool decided = false;     // the first side is a majority
  bool stuck = false;       // a call of that round is unfinished
  bool unseen = false;      // or NCCL gave no sign of one's progress
  std::vector<Side> sides;  // the largest first
  int64_t time_ns = kAbsent;
  int64_t occurrences = 1;
};

// One participant of a lane.
struct Seat {
  std::span<Call> calls() { return std::span(queue).subspan(head); }
  bool empty() const { return head == queue.size(); }

  int rank = kNoRank;
  RankLog* log = nullptr;   // none without a trace
  std::vector<Call> queue;  // from `head` on, the calls not yet lined up
  size_t head = 0;
  int64_t last_order = kAbsent;  // of those lined up
  size_t skipping = 0;           // rounds that it is known to have left out
  bool adrift = false;           // its place is not known
  bool left_behind = false;      // rounds went on without it
  bool queued_on_record = false;
  int64_t missed_done_ns = kAbsent;  // when the last round began that finished, and needed it, and has no call of it
  Call enqueued, started, finished;  // the last of each
};

class Lane {
 public:
  // A pair's seats are the sender and then the receiver.
  Lane(int comm, bool pair, std::vector<Seat> seats);

  void add(size_t seat, const Call& call);
  // Lines up all that is left.
  void finish();

  int comm() const { return comm_; }
  bool is_pair() const { return pair_; }
  const std::vector<Seat>& seats() const { return seats_; }
  const Seat* seat_of(int rank) const;
  const std::vector<Meeting>& meetings() const { return meetings_; }
  const std::vector<Disagreement>& disagreements() const { return disagreements_; }
  // The last calls of the rounds that all its traced ranks made, oldest first.
  std::vector<Call> history() const { return history_.oldest_first(); }

 private:
  using Party = std::vector<Seat*>;  // seats whose next calls agree

  bool take_plain_round();
  void take_doubtful_round();
  Party find_places();
  bool find_place(Seat& seat, const Call& wanted);
  bool resolve(std::vector<Party>& parties, Party& taking);
  int note(const Edit& edit, bool decided, const std::vector<const Party*>& parties, std::span<const Call> history);
  void take(const Party& taking, bool others_absent);
  void record(const Party& taking, bool others_absent);
  void pop(Seat& seat, size_t calls);

  int comm_;
  bool pair_;
  std::vector<Seat> seats_;
  Party traced_;
  size_t empty_seats_ = 0;
  size_t short_seats_ = 0;  // with too few calls to explain a difference
  bool in_doubt_ = false;   // the next round is not plain
  bool at_end_ = false;
  int64_t round_ = 0;
  int64_t disturbed_until_ = 0;  // the last disagreement explains rounds before this one
  int last_disagreement_ = -1;
  Recent<Call> history_;
  std::vector<Meeting> meetings_;
  std::vector<Disagreement> disagreements_;
};

// Fills in the last calls of the side's first rank.
void add_progress(Side& side, const Lane& lane);
std::string state_text(const Call& call);

}  // namespace nccl_profiler::doctor
