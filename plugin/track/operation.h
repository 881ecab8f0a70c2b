// An operation between its first record and its `op` line, and the stages that it goes through:
//
//                      +--> kAwaitingStamps --> kHeld --+--> kRepairing --+
//                      |                                +-----------------+
//   call --> kCalled --+--> kFollowing -----------------------------------+--> kFinished --> its line
//                      +--> kAwaitingEvents ------------------------------+
//                      +---------------- no timer, or never launched -----+
//
// Each stage is a list with one owner, and only the owner moves an operation on.
#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <vector>

#include "nccl_profiler/trace.h"
#include "plugin/record/block_pool.h"
#include "plugin/record/names.h"
#include "plugin/record/untimed.h"

namespace nccl_profiler {

struct Comm;
class OperationList;

enum class Stage : uint8_t {
  kCalled,          // UnlaunchedCalls: NCCL has not launched it
  kAwaitingStamps,  // StampTimer: launched, and not all its channels have ended
  kHeld,            // StampTimer: ended, and waiting for proof that the stamps were not overwritten
  kRepairing,       // StampTimer: waiting for its stamps to come with a later operation
  kFollowing,       // StampTimer: waiting for the first operation of its symmetric kernel, which gets all stamps
  kAwaitingEvents,  // EventTimer: launched
  kFinished,        // Tracker: its line can be written
};

// The earliest start and the latest end among some GPU stamps.
struct Span {
  void add_start(int64_t stamp) { start = stamp < start ? stamp : start; }
  void add_end(int64_t stamp) { end = stamp > end ? stamp : end; }
  bool has_start() const { return start != INT64_MAX; }
  bool has_end() const { return end != kAbsent; }

  int64_t start = INT64_MAX;
  int64_t end = kAbsent;
};

// What the caller passed. A graph's replays share their capture's.
struct Arguments {
  int64_t count = kAbsent;
  uint64_t tag = 0;
  int32_t root_or_peer = -1;
  int32_t stream = -1;
  int32_t stack = -1;  // its number in the StackTable
  NameId op = Names::kNone, dtype = Names::kNone;
};

struct Operation {
  static constexpr uint64_t kAllChannels = ~uint64_t{0};

  Stage stage() const;
  bool is_p2p() const { return Names::is_p2p(arguments.op); }
  uint64_t clean(uint64_t some_channels) const { return some_channels & ~doubted; }
  // The first reason stands.
  void doubt(Untimed reason) { untimed = untimed == Untimed::kNo ? reason : untimed; }

  Operation *previous = nullptr, *next = nullptr, *next_in_bucket = nullptr;
  OperationList* list = nullptr;
  Comm* comm = nullptr;

  int64_t order = kAbsent;
  int64_t seq = kAbsent;
  int64_t kernel = kAbsent;
  int64_t index = kAbsent;  // among its communicator's launches
  Arguments arguments;

  int64_t call_ns = 0;
  int64_t not_before_ns = 0;  // before ABI v5 the call shows only after its kernel may have started
  int64_t active_ns = 0;      // when the drain last had news of it
  int64_t seen_start_ns = kAbsent, seen_end_ns = kAbsent;

  Span gpu_time;             // on the GPU's timer
  int32_t inflation_ns = 0;  // the most by which the host's time to launch it has lengthened that

  // NCCL's kernel events, with a bit for each channel.
  uint64_t started = 0, ended = 0;
  uint64_t doubted = 0;  // channels whose events belong to other work
  Span doubted_time;

  int32_t graph = -1;
  uint16_t thread = 0;
  NameId algo = Names::kNone, proto = Names::kNone, variant = Names::kNone;
  uint8_t channels = 0;  // 0 if NCCL does not say
  uint8_t ended_channels = 0;
  Untimed untimed = Untimed::kNo;
  State state = State::kEnqueued;  // once it has left the running operations, or before it joins them
  uint8_t announced = 0;           // what its latest `pending` line said; 0 if there is none

  bool connecting : 1 = false;
  bool returned : 1 = false;        // its group has, without launching it
  bool never_launched : 1 = false;  // NCCL is known to report only the call
  bool overtaken : 1 = false;       // later work on the communicator has got further
  bool records_lost : 1 = false;    // some of its own may be among those dropped
  bool symmetric : 1 = false;
  bool seems_captured : 1 = false;      // see LaunchRecord
  bool follows_eager_call : 1 = false;  // likewise
  bool may_end_early : 1 = false;       // see core/trace/end_stamps.h
  bool timed_by_events : 1 = false;
  bool starts_with_clean_channels : 1 = false;
  bool partial : 1 = false;  // some channels are missing from `gpu_time`
  bool repaired : 1 = false;
};

[[gnu::always_inline]] inline void prefetch_operation(const Operation* op) {
  for (size_t at = 0; at < sizeof(Operation); at += 64) prefetch_to_write(reinterpret_cast<uintptr_t>(op) + at);
}

// Intrusive, in order of insertion. An operation is in one list at a time.
class OperationList {
 public:
  explicit OperationList(Stage stage) : stage(stage) {}
  OperationList(const OperationList&) = delete;
  OperationList& operator=(const OperationList&) = delete;

  Operation* front() const { return first_; }
  Operation* back() const { return last_; }
  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }

  // Takes it out of the list that it was in.
  void push_back(Operation& op) {
    unlink(op);
    op.list = this;
    op.previous = last_;
    op.next = nullptr;
    (last_ != nullptr ? last_->next : first_) = &op;
    last_ = &op;
    ++size_;
  }

  static void unlink(Operation& op) {
    OperationList* list = op.list;
    if (list == nullptr) return;
    (op.previous != nullptr ? op.previous->next : list->first_) = op.next;
    (op.next != nullptr ? op.next->previous : list->last_) = op.previous;
    --list->size_;
    op.list = nullptr;
  }

  // `visit` may move or erase the operation that it is given, but no other.
  template <class Visit>
  void for_each(const Visit& visit) const {
    for (Operation *op = first_, *next = nullptr; op != nullptr; op = next) {
      next = op->next;
      visit(*op);
    }
  }

  const Stage stage;

 private:
  Operation *first_ = nullptr, *last_ = nullptr;
  size_t size_ = 0;
};

inline Stage Operation::stage() const { return list != nullptr ? list->stage : Stage::kFinished; }

// Owns a rank's open operations, and finds them by `order`.
class OperationTable {
 public:
  size_t size() const { return size_; }

  Operation* find(int64_t order) const {
    Operation* op = buckets_[static_cast<uint64_t>(order) % kBuckets];
    while (op != nullptr && op->order != order) op = op->next_in_bucket;
    return op;
  }

  // The lowest `order` among those that have no `pending` line; kAbsent if there is none.
  int64_t oldest_unannounced() const {
    int64_t oldest = INT64_MAX;
    for (auto op = storage_.begin(); size_ > 0 && op != storage_.end(); ++op)
      if (op->order != kAbsent && op->announced == 0) oldest = std::min(oldest, op->order);
    return oldest == INT64_MAX ? kAbsent : oldest;
  }

  Operation& create(int64_t order) {
    Operation* op = free_;
    if (op != nullptr) {
      free_ = op->next_in_bucket;
      if (free_ != nullptr) prefetch_operation(free_);
      *op = {};
    } else {
      op = &storage_.emplace_back();
    }
    op->order = order;
    op->next_in_bucket = bucket(order);
    bucket(order) = op;
    ++size_;
    return *op;
  }

  void erase(Operation& op) {
    OperationList::unlink(op);
    Operation** link = &bucket(op.order);
    while (*link != &op) link = &(*link)->next_in_bucket;
    *link = op.next_in_bucket;
    op.order = kAbsent;
    op.next_in_bucket = free_;
    free_ = &op;
    --size_;
  }

 private:
  static constexpr size_t kBuckets = 1 << 14;

  Operation*& bucket(int64_t order) { return buckets_[static_cast<uint64_t>(order) % kBuckets]; }

  std::vector<Operation*> buckets_ = std::vector<Operation*>(kBuckets);
  std::deque<Operation> storage_;
  Operation* free_ = nullptr;
  size_t size_ = 0;
};

}  // namespace nccl_profiler
