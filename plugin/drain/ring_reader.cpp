#include "plugin/drain/ring_reader.h"

#include <algorithm>

#include "plugin/timer/stamp_timer.h"

namespace nccl_profiler {
namespace {

size_t words_of_call(RecordType type) {
  if (type == RecordType::kCall) return kWords<CallRecord>;
  if (type == RecordType::kLaunch) return kWords<LaunchRecord>;
  if (type == RecordType::kReturn) return kWords<ReturnRecord>;
  if (type == RecordType::kCoverage) return kWords<CoverageRecord>;
  return type == RecordType::kIdentity ? kWords<IdentityRecord> : kWords<MarkRecord>;
}

// Whether the record was made at a launch. All others were made before the launch whose number they have.
bool is_at_launch(const uint64_t* record) {
  const RecordType type = record_type(*record);
  return type == RecordType::kLaunch || type == RecordType::kHandOver ||
         (type == RecordType::kCall && (record_extra(*record) & CallRecord::kAtLaunch) != 0);
}

// How far the record's launch is from the first that the pass must not read.
int64_t kernel_distance(const uint64_t* record, const RankTrace& rank) {
  const auto header = read_record<CallHeader>(record);
  return static_cast<int32_t>(header.kernel - static_cast<uint32_t>(rank.kernels_at_start()));
}

// Beyond this no sum or difference of times is safe, and no timer gets there before the year 2116.
int64_t checked_stamp(uint64_t stamp) { return stamp >> 62 == 0 ? static_cast<int64_t>(stamp) : 0; }

}  // namespace

void RingReader::snapshot_progress() {
  with_progress_.clear();
  for (Producer* producer = recorder_.producers.first(); producer != nullptr; producer = producer->next)
    if (producer->progress.snapshot()) with_progress_.push_back(producer);
}

void RingReader::snapshot_calls() {
  with_calls_.clear();
  for (Producer* producer = recorder_.producers.first(); producer != nullptr; producer = producer->next)
    if (producer->calls.snapshot()) with_calls_.push_back(producer);
}

// Returns the record's size.
size_t RingReader::read_stack_record(const uint64_t* record, uint16_t thread) {
  if (record_type(*record) == RecordType::kFrame) {
    stacks_.add_frame(thread, record);
    return read_record<FrameRecord>(record).words();
  }
  stacks_.add_stack(thread, read_record<StackRecord>(record));
  return kWords<StackRecord>;
}

size_t RingReader::list_calls(Producer& producer) {
  Ring& ring = producer.calls;
  size_t words = 0;
  while (const uint64_t* record = ring.front()) {
    const RecordType type = record_type(*record);
    if (type == RecordType::kFrame || type == RecordType::kStack) [[unlikely]] {
      const size_t size = read_stack_record(record, producer.index);
      ring.pop(size);
      words += size;
      continue;
    }
    const RankTrace* rank = ranks_[Handle{*record}.rank()].get();
    // A later launch may have predecessors on other threads that this pass cannot see.
    if (rank != nullptr && kernel_distance(record, *rank) >= (is_at_launch(record) ? 0 : 1)) break;
    const StackSlot slot = type == RecordType::kCall ? read_record<CallRecord>(record).stack : kNoStack;
    if (rank != nullptr) calls_.push_back({record, stacks_.find(producer.index, slot)});
    ring.pop(words_of_call(type));
    words += words_of_call(type);
  }
  return words;
}

size_t RingReader::read() {
  size_t words = 0;
  calls_.clear();
  next_call_ = 0;
  for (Producer* producer : with_calls_) words += list_calls(*producer);
  if (with_calls_.size() > 1) {
    const auto position = [&](const uint64_t* record) {
      return 2 * kernel_distance(record, *ranks_[Handle{*record}.rank()]) + is_at_launch(record);
    };
    std::stable_sort(calls_.begin(), calls_.end(),
                     [&](auto one, auto other) { return position(one.record) < position(other.record); });
  }
  for (Producer* producer : with_progress_) words += read_progress(*producer);
  while (read_next_call()) {
  }
  for (Producer* producer : with_calls_) producer->calls.release();
  return words * sizeof(uint64_t);
}

bool RingReader::read_next_call() {
  if (next_call_ == calls_.size()) return false;
  const auto [record, stack] = calls_[next_call_++];
  RankTrace& rank = *ranks_[Handle{*record}.rank()];
  switch (record_type(*record)) {
    case RecordType::kCall:
      rank.tracker().add(read_record<CallRecord>(record), stack);
      break;
    case RecordType::kLaunch:
      rank.tracker().add(read_record<LaunchRecord>(record));
      break;
    case RecordType::kReturn:
      rank.tracker().add(read_record<ReturnRecord>(record));
      break;
    case RecordType::kIdentity:
      rank.add(read_record<IdentityRecord>(record));
      break;
    case RecordType::kCoverage:
      rank.add(read_record<CoverageRecord>(record));
      break;
    default:
      rank.add(read_record<MarkRecord>(record));
  }
  return true;
}

// Calls are read only as far as progress needs them, so that few operations are open and they stay in the cache.
RingReader::Cursor RingReader::locate(Handle handle) {
  RankTrace* rank = ranks_[handle.rank()].get();
  if (rank == nullptr) return {};
  Tracker& tracker = rank->tracker();
  const int64_t order = tracker.order_of(handle);
  Operation* op = tracker.find(order);
  if (op != nullptr && op->stage() == Stage::kAwaitingStamps) [[likely]] {
    // The next in the queue is likely to report next, and has long left the cache if the host is far ahead.
    if (op->next != nullptr) prefetch_operation(op->next);
    return {rank, op, order};
  }
  // A call that was dropped has no events, so one that is unknown is either still to be read or long finished.
  const auto is_launched = [&] {
    op = tracker.find(order);
    return op != nullptr ? op->stage() != Stage::kCalled : tracker.gaps().has_seen(order);
  };
  while (!is_launched() && read_next_call()) {
  }
  // The rest of its kernel, and some more, tell how its events are to be judged.
  for (int ahead = 0; ahead < 256 && read_next_call(); ++ahead) {
  }
  return {rank, tracker.find(order), order};
}

template <bool kEnd>
[[gnu::always_inline]] inline void RingReader::add_channel_event(const Cursor& cursor, unsigned channel,
                                                                 uint64_t stamp) {
  Operation* op = cursor.op;
  if (op != nullptr && op->order == cursor.order && op->stage() == Stage::kAwaitingStamps) [[likely]] {
    StampTimer& timer = StampTimer::of(*op);
    kEnd ? timer.end(*op, channel, checked_stamp(stamp)) : timer.start(*op, channel, checked_stamp(stamp));
  } else if (kEnd && cursor.rank != nullptr) {
    StampTimer::note_stray_end(cursor.rank->timers(), checked_stamp(stamp));
  }
}

// Reads the one-word records that follow each other from `first` on, up to `end` at most. Returns their number.
template <bool kEnd>
size_t RingReader::continue_run(const uint64_t* first, const uint64_t* end, const Producer& producer, Cursor cursor) {
  constexpr RecordType kType = kEnd ? RecordType::kNextChannelEnd : RecordType::kNextChannelStart;
  const uint64_t base = producer.drained_runs[kEnd].base;
  const uint64_t* record = first;
  for (; record != end && record_type(*record) == kType; ++record)
    add_channel_event<kEnd>(cursor, Handle{*record}.detail(), base + Handle{*record}.number());
  return record - first;
}

// Returns the record's size.
template <bool kEnd>
size_t RingReader::begin_run(const uint64_t* record, Producer& producer, Cursor& cursor) {
  const auto event = read_record<ChannelRecord>(record);
  const Handle handle{event.head};
  const bool timed = record_extra(event.head) != 0;
  if (timed) producer.drained_time_ns = clock_.from_ticks(record[kWords<ChannelRecord>]);
  producer.drained_runs[kEnd] = {handle.without_detail().payload(), event.base()};
  cursor = locate(handle);
  if (cursor.op != nullptr && cursor.op->stage() == Stage::kAwaitingStamps) {
    StampTimer& timer = StampTimer::of(*cursor.op);
    timer.sight(*cursor.op, producer.drained_time_ns, kEnd);
    if (timed) timer.time_stamp(*cursor.op, checked_stamp(event.stamp), producer.drained_time_ns);
  }
  add_channel_event<kEnd>(cursor, handle.detail(), event.stamp);
  if (cursor.rank != nullptr) cursor.rank->tracker().pass_on_some_finished();
  return kWords<ChannelRecord> + timed;
}

size_t RingReader::read_progress(Producer& producer) {
  Ring& ring = producer.progress;
  std::array<Cursor, 2> cursors;
  std::array<Producer::Run, 2>& runs = producer.drained_runs;
  for (const bool end : {false, true})
    if (runs[end].first_channel != Producer::kNoRun) cursors[end] = locate({runs[end].first_channel});
  size_t words = 0, released = 0;
  while (const uint64_t* record = ring.front()) {
    const RecordType type = record_type(*record);
    size_t size = 0;
    if (type == RecordType::kNextChannelStart) {
      size = continue_run<false>(record, ring.end(), producer, cursors[0]);
    } else if (type == RecordType::kNextChannelEnd) {
      size = continue_run<true>(record, ring.end(), producer, cursors[1]);
    } else if (type == RecordType::kChannelStart) {
      size = begin_run<false>(record, producer, cursors[0]);
    } else if (type == RecordType::kChannelEnd) {
      size = begin_run<true>(record, producer, cursors[1]);
    } else if (type == RecordType::kTransferStart) {
      start_transfer(read_record<TransferStartRecord>(record));
      size = kWords<TransferStartRecord>;
    } else {
      const auto event = read_record<TransferEventRecord>(record);
      transfers_.add(static_cast<uint32_t>(event.head >> 16), static_cast<uint16_t>(event.head),
                     record_extra(event.head), event.bytes, clock_.from_ticks(event.ticks));
      size = kWords<TransferEventRecord>;
    }
    ring.pop(size);
    words += size;
    if (words - released > 8 * BlockPool::kBlockWords) {
      ring.release();
      released = words;
    }
  }
  ring.release();
  return words;
}

void RingReader::start_transfer(const TransferStartRecord& record) {
  unsigned carrier = record_extra(record.head);
  while (carrier < kMaxRanks && ranks_[carrier] == nullptr) ++carrier;
  if (carrier == kMaxRanks) return;
  NetLine line{.peer = record.peer, .channel = record.channel, .send = record.send};
  const Handle parent{record.parent};
  if (Context::same_process(record.context, recorder_.context_salt)) {
    if (parent.bits != 0) line.order = locate(parent).order;
    const Comm* comm = ranks_[carrier]->tracker().comm(Context::slot(record.context));
    if (comm == nullptr || comm->line.context != record.context) return;
    line.key = comm->line.key;
  } else {
    line.context = record.context != 0 ? record.context : 1;
    if (parent.bits != 0) line.order = static_cast<int64_t>(parent.number());
  }
  transfers_.start(static_cast<uint32_t>(record.head >> 16), carrier, record.context, line,
                   clock_.from_ticks(record.ticks));
}

}  // namespace nccl_profiler
