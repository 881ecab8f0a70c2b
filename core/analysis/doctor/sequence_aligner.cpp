#include "core/analysis/doctor/sequence_aligner.h"

namespace nccl_profiler::doctor {
namespace {

// The rounds remembered for the forecast, which needs more than one period of the program. A job can have as many
// pairs as its ranks squared, so a pair gets few.
constexpr size_t kCommHistory = 256, kPairHistory = 8;
// After one trace ends early, every later round lacks a rank. The first few of them tell as much as all would.
constexpr size_t kMostIncomplete = 16;

}  // namespace

SequenceAligner::SequenceAligner(int comm, bool pair, std::vector<CallQueue> queues)
    : comm_(comm), pair_(pair), queues_(std::move(queues)), history_(pair ? kPairHistory : kCommHistory) {
  for (CallQueue& queue : queues_)
    if (queue.log != nullptr) traced_.push_back(&queue);
  empty_queues_ = short_queues_ = traced_.size();
  if (!pair) drift_ = std::make_unique<SiteDrift>();
}

void SequenceAligner::note_last(CallQueue& queue, const Call& call) {
  queue.last_enqueued = call;
  if (call.phase == Phase::kDone) queue.last_finished = call;
  if (call.phase == Phase::kStarted || call.start_seen) queue.last_started = call;
}

void SequenceAligner::begin_after(size_t queue_index, int64_t calls, const Call& last) {
  CallQueue& queue = queues_[queue_index];
  queue.calls_added = calls;
  queue.last_order = last.order;
  if (calls > 0) note_last(queue, last);
  if (calls > 0 && last.phase == Phase::kDone) queue.last_started = last;
  if (earliest_ != nullptr && earliest_->calls_added <= calls) return;
  earliest_ = &queue;
  history_ = LastItems<Call>(history_.capacity());
  if (calls > 0) history_.add(last);
}

void SequenceAligner::add_early(size_t queue_index, const Call& call) {
  CallQueue& queue = queues_[queue_index];
  ++queue.calls_added;
  queue.last_order = call.order;
  note_last(queue, call);
  if (&queue == earliest_) history_.add(call);
}

std::optional<Parting> SequenceAligner::parting(const OpenRound& round, const Call& made, int short_rank,
                                                bool known_short) const {
  return parting_in(round.id.second, made, short_rank, known_short);
}

std::optional<Parting> SequenceAligner::parting_in(int64_t round, const Call& made, int short_rank,
                                                   bool known_short) const {
  constexpr int64_t kRoundsToSeeAShift = 8;
  if (!drift_) return std::nullopt;
  const std::optional<Parting> found = drift_->parting(round, made, short_rank, known_short);
  may_have_parted_earlier_ |= found || round < kRoundsToSeeAShift;
  return found;
}

void SequenceAligner::add(size_t queue_index, const Call& call) {
  CallQueue& queue = queues_[queue_index];
  ++queue.calls_added;
  if (queue.log == nullptr) return;
  if (queue.left_behind) {
    // Its calls were only late to arrive, so the rounds that went on without it prove nothing against it.
    queue.left_behind = false;
    queue.lost_place = true;
    for (OpenRound& round : open_rounds_)
      for (MissingRank& missing : round.missing)
        if (missing.rank == queue.rank) missing.unsure = missing.moved_on = true;
  }
  note_last(queue, call);
  queue.buffer.push_back(call);
  empty_queues_ -= queue.size() == 1 ? 1 : 0;
  short_queues_ -= queue.size() == kLookahead ? 1 : 0;

  while (true) {
    if (take_agreeing_round()) continue;
    if (short_queues_ > 0 && queue.size() < kMostQueued) return;
    take_irregular_round();
  }
}

void SequenceAligner::finish() {
  at_end_ = true;
  while (empty_queues_ < traced_.size())
    if (!take_agreeing_round()) take_irregular_round();
}

// The quick path, which a sound job never leaves: every traced rank has made the same call.
bool SequenceAligner::take_agreeing_round() {
  if (empty_queues_ > 0 || irregular_) return false;
  const Call& first = traced_[0]->next();
  for (const CallQueue* queue : traced_) {
    irregular_ = !agree(queue->next(), first) || queue->next().seq != first.seq || queue->rounds_to_skip > 0;
    if (irregular_) return false;
  }
  if (drift_) drift_->add(round_, traced_);
  take_round(traced_);
  return true;
}

// Takes a round in which calls differ or are missing. It may instead only put queues right for the next attempt.
void SequenceAligner::take_irregular_round() {
  irregular_ = false;
  std::vector<QueueGroup> groups = group_by_next_call(queues_in_round());
  // A difference in an order that the program did not choose is no mismatch. Either of the two largest groups may hold
  // the call that the others have further back.
  for (size_t leader = 0; leader < 2 && groups.size() > 1; ++leader) {
    const Call wanted = groups[leader][0]->next();
    QueueGroup all;
    for (const QueueGroup& group : groups) all.insert(all.end(), group.begin(), group.end());
    for (const QueueGroup& group : groups)
      for (CallQueue* queue : group)
        if (&group != &groups[leader]) queue->bring_forward(wanted);
    groups = group_by_next_call(all);
  }
  if (groups.empty()) return;
  const QueueGroup callers = groups.size() == 1 ? groups[0] : repair(groups);
  if (callers.empty()) return;
  for (CallQueue* queue : traced_) {
    if (queue->rounds_to_skip > 0) --queue->rounds_to_skip;
    if (queue->empty() && !at_end_) queue->left_behind = true;
  }
  take_round(callers);
}

// The queues whose next call belongs to this round. A hole in a trace must never look like a skipped call, so a queue
// that comes out of one takes part only once `seq` has shown that this is its round.
QueueGroup SequenceAligner::queues_in_round() {
  QueueGroup placed, lost;
  for (CallQueue* queue : traced_) {
    if (queue->empty() || queue->rounds_to_skip > 0) continue;
    queue->lost_place |= queue->log->has_hole(queue->last_order, queue->next().order);
    (queue->lost_place ? lost : placed).push_back(queue);
  }
  // Nobody is left to make the rounds that were to be skipped.
  if (placed.empty() && lost.empty())
    for (CallQueue* queue : traced_) queue->rounds_to_skip = 0;
  if (lost.empty()) return placed;
  const Call wanted =
      (placed.empty() ? *std::ranges::min_element(lost, comes_before) : group_by_next_call(placed)[0][0])->next();
  // A rank that has called the wrong collective numbers its calls differently, so most must agree on the number.
  const auto has_it_next = [&](const CallQueue* queue) {
    return queue->next().op == wanted.op && queue->next().seq == wanted.seq;
  };
  if (!placed.empty() && 2 * std::ranges::count_if(placed, has_it_next) <= std::ssize(placed)) return placed;
  for (CallQueue* queue : lost)
    if (find_place(*queue, wanted)) placed.push_back(queue);
  return placed;
}

// Drops the queue's calls whose round has gone by, and says whether its next call then is the `wanted` one.
bool SequenceAligner::find_place(CallQueue& queue, const Call& wanted) {
  for (size_t at = 0; at < std::min(queue.size(), kLookahead);) {
    const Call call = queue.calls()[at++];
    if (!same_op(call.op, wanted.op)) continue;
    // A call that has no `seq` yet can only be placed if it is the next, and neither it nor the other has finished.
    if (call.seq < 0 || wanted.seq < 0)
      return at == 1 && (call.seq == wanted.seq || (call.phase != Phase::kDone && wanted.phase != Phase::kDone));
    if (call.seq > wanted.seq) return false;
    pop(queue, call.seq == wanted.seq ? at - 1 : at);
    if (call.seq == wanted.seq) return true;
    at = 0;
  }
  return false;
}

// Explains how each group differs from the largest, records that, and undoes it. Returns the queues that take part in
// this round, or none if it took a group's extra calls and the round is still to come.
QueueGroup SequenceAligner::repair(std::vector<QueueGroup>& groups) {
  size_t voters = 0;
  for (const QueueGroup& group : groups) voters += group.size();
  const bool has_majority = 2 * groups[0].size() > voters;
  const std::vector<Call> past = history();
  const auto is_known = [&](const QueueGroup& group) {
    return std::ranges::any_of(past, [&](const Call& call) { return agree(call, group[0]->next()); });
  };
  const auto [usual, usual_are_all] = next_calls(groups[0]);
  const std::vector<Call> expected = with_forecast(past, usual);

  // Among three or more groups without a majority, no sequence is the usual one. Their calls count as changed.
  std::vector<Edit> edits(groups.size());
  for (size_t at = 1; at < groups.size() && (has_majority || groups.size() == 2); ++at) {
    const auto [odd, odd_are_all] = next_calls(groups[at]);
    const bool at_end = at_end_ && usual_are_all && odd_are_all;
    // A call that has never been made is no guide to what follows. So if only the odd one is known, and it may be the
    // same call of the program or has as many ranks, the other is explained by it.
    const bool same_call = same_op(odd[0].op, usual[0].op) && (pair_ || odd[0].stack->place == usual[0].stack->place);
    if (is_known(groups[at]) && !is_known(groups[0]) && (same_call || !has_majority)) {
      edits[at] = likeliest_edit({usual, odd, with_forecast(past, odd), false, at_end}).mirrored();
      // Putting calls in order takes the largest group's.
      if (edits[at].calls > expected.size()) edits[at] = {};
    } else {
      edits[at] = likeliest_edit({odd, usual, expected, is_known(groups[at]), at_end});
    }
    if (edits[at].kind != Edit::Kind::kAdded) continue;
    // A mirrored edit may count calls that were only forecast.
    edits[at].calls = std::min(edits[at].calls, odd.size());
    mismatches_.add(round_, mismatch_of(edits[at], has_majority, groups[0], groups[at]), {groups[0], groups[at]}, past);
    for (size_t taken = 0; taken < edits[at].calls; ++taken) {
      std::erase_if(groups[at], std::mem_fn(&CallQueue::empty));
      take_round(groups[at], /*extra=*/true);
    }
    return {};
  }

  QueueGroup callers = groups[0];
  std::vector<QueueGroup> changed = {groups[0]};  // these make one mismatch together
  for (size_t at = 1; at < groups.size(); ++at) {
    const Edit& edit = edits[at];
    if (edit.kind == Edit::Kind::kChanged) {
      changed.push_back(groups[at]);
    } else {
      mismatches_.add(round_, mismatch_of(edit, has_majority, groups[0], groups[at]), {groups[0], groups[at]}, past);
    }
    for (CallQueue* queue : groups[at]) {
      if (edit.kind == Edit::Kind::kReordered) queue->put_in_order(std::span(expected).first(edit.calls));
      queue->rounds_to_skip = edit.kind == Edit::Kind::kSkipped ? edit.calls : 0;
      if (queue->rounds_to_skip == 0) callers.push_back(queue);
    }
  }
  if (changed.size() > 1)
    mismatches_.add(round_, mismatch_of(Edit(), has_majority, changed[0], changed[1]), changed, past);
  return callers;
}

// The arguments differ from this round on, but a call may have been left out or added long before.
Mismatch SequenceAligner::mismatch_of(Edit edit, bool has_majority, const QueueGroup& usual, const QueueGroup& odd) {
  Mismatch mismatch{edit, has_majority};
  // Two calls from one line that differ in an argument are no shift.
  if (!drift_ || edit.kind == Edit::Kind::kReordered || usual[0]->next().stack->place == odd[0]->next().stack->place)
    return mismatch;
  // Where a host stops at the first difference, the edit is a guess, and the lines know better.
  for (const bool skipped : {edit.kind != Edit::Kind::kAdded, edit.kind == Edit::Kind::kAdded}) {
    const Edit::Kind kind = skipped ? Edit::Kind::kSkipped : Edit::Kind::kAdded;
    mismatch.parting = parting_in(round_, (skipped ? usual : odd)[0]->next(), (skipped ? odd : usual)[0]->rank,
                                  /*known_short=*/true);
    if (!mismatch.parting) continue;
    mismatch.edit = {kind, mismatch.parting->calls};
    break;
  }
  return mismatch;
}

// Calls that differ in an argument, or follow such calls in a group, may well get different protocols.
void SequenceAligner::note_protocols(const QueueGroup& callers) {
  if (!std::ranges::all_of(mismatches(), &Mismatch::in_protocol)) return;
  std::map<std::pair<uint16_t, uint16_t>, QueueGroup> by_choice;
  size_t voters = 0;
  for (CallQueue* queue : callers)
    if (const Call& call = queue->next(); !call.proto.empty())
      by_choice[{call.algo.id(), call.proto.id()}].push_back(queue), ++voters;
  std::vector<QueueGroup> groups;
  groups.reserve(by_choice.size());
  for (auto& [choice, group] : by_choice) groups.push_back(std::move(group));
  std::ranges::sort(groups, {}, [](const QueueGroup& group) { return std::pair(-std::ssize(group), group[0]->rank); });
  mismatches_.add(round_, {.has_majority = 2 * groups[0].size() > voters, .in_protocol = true}, groups, history());
}

// Makes one round of the next calls of the `callers`, and removes those from their queues. This is the last that is
// seen of a call, so all that the diagnosis may need of it is saved here. An `extra` round is made of calls that only
// the callers added, so nobody is missing from it.
void SequenceAligner::take_round(const QueueGroup& callers, bool extra) {
  bool all_done = true, shows_a_wait = false, protocols_differ = false;
  const Call* launched = &callers[0]->next();
  for (CallQueue* queue : callers) {
    const Call& call = queue->next();
    if (launched->proto.empty()) launched = &call;
    protocols_differ |= chose_differently(call, *launched);
    queue->lost_place = false;
    if (call.phase == Phase::kDone) {
      queue->enqueued_kept = false;
      continue;
    }
    all_done = false;
    // A hung rank may have a thousand calls enqueued. Only the first says where its GPU stopped.
    shows_a_wait |= call.waits() || (call.phase == Phase::kEnqueued && !queue->enqueued_kept);
    queue->enqueued_kept |= call.phase == Phase::kEnqueued;
    if (call.phase == Phase::kUnknown) queue->log->unseen.add({call, {this, round_}});
  }
  if (protocols_differ) note_protocols(callers);
  const bool complete = callers.size() == traced_.size();
  if (!complete && !extra) {
    // If the round finished, a rank that has no more calls took part all the same, and its trace ends too early.
    const auto proof = std::ranges::find_if(callers, &Call::proves_all_started, &CallQueue::next);
    for (CallQueue* queue : traced_)
      if (proof != callers.end() && queue->empty()) queue->missed_round_ns = (*proof)->next().start_ns;
  }
  if (!all_done || !complete || !open_rounds_.empty()) keep_if_open(callers, extra, all_done, shows_a_wait);
  // The last rounds, which only some ranks reached, are not what the program usually does.
  if (complete || (!extra && !at_end_)) history_.add(callers[0]->next());
  ++round_;
  for (CallQueue* queue : callers) pop(*queue, 1);
}

// Keeps the round that is being taken if a rank may be waiting in it, and forgets those in which none can be any more.
void SequenceAligner::keep_if_open(const QueueGroup& callers, bool extra, bool all_done, bool shows_a_wait) {
  const bool complete = callers.size() == traced_.size();
  if (all_done && complete) {
    // What was launched before a round that finished cannot be stuck.
    std::erase_if(open_rounds_, [&](const OpenRound& round) {
      return round.calls[0].launch < queue_of(round.calls[0].rank).next().launch;
    });
  }
  const bool suspect = !complete || (!all_done && mismatches_.affecting(round_) != nullptr);
  if (suspect && open_rounds_.size() >= kMostIncomplete) {
    std::erase_if(open_rounds_, [](const OpenRound& round) {
      return std::ranges::none_of(round.calls, &Call::unfinished) &&
             std::ranges::all_of(round.missing, &MissingRank::moved_on);
    });
  }
  // One trace that ends early must not crowd out the round that a further rank misses.
  const bool has_room = open_rounds_.size() < kMostIncomplete || callers.size() < open_rounds_.back().calls.size();
  if (!shows_a_wait && !(suspect && has_room)) return;

  OpenRound round = {.id = {this, round_}, .call = callers[0]->next(), .mismatch = mismatches_.affecting(round_)};
  std::vector<bool> called(queues_.size());
  for (const CallQueue* queue : callers) {
    called[queue - queues_.data()] = true;
    round.calls.push_back(queue->next());
  }
  for (const CallQueue& queue : queues_) {
    if (called[&queue - queues_.data()] || (extra && queue.log != nullptr)) continue;
    const bool unsure = queue.log == nullptr || !queue.empty() || queue.log->has_hole(queue.last_order);
    round.missing.push_back({queue.rank, unsure, !queue.empty()});
  }
  open_rounds_.push_back(std::move(round));
}

// The buffer is compacted once half of it is spent, so a call is moved about once.
void SequenceAligner::pop(CallQueue& queue, size_t calls) {
  if (calls == 0) return;
  short_queues_ += queue.size() >= kLookahead && queue.size() - calls < kLookahead ? 1 : 0;
  for (; calls > 0; --calls) queue.last_order = std::max(queue.last_order, queue.buffer[queue.head++].order);
  empty_queues_ += queue.empty() ? 1 : 0;
  if (2 * queue.head < queue.buffer.size()) return;
  queue.buffer.erase(queue.buffer.begin(), queue.buffer.begin() + queue.head);
  queue.head = 0;
}

}  // namespace nccl_profiler::doctor
