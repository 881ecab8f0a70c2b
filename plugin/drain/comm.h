// A communicator as the drain knows it.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "plugin/drain/operation.h"
#include "plugin/drain/shift_ledger.h"

namespace nccl_profiler {

struct Comm {
  // The latest stamps of one channel. Receives have their own, since NCCL polls them in another queue.
  struct ChannelHistory {
    int64_t kernel = kAbsent;
    int64_t start = 0;
    int64_t end = 0;
  };

  struct Launch {
    int64_t kernel = kAbsent, index = kAbsent;
  };

  // From this launch on, no event can be believed.
  struct Staleness {
    int64_t kernel = INT64_MAX;
    Untimed reason = Untimed::kNo;
  };

  template <class Visit>
  void for_each_operation(Visit visit) const {
    for (const OperationList* list : {&held, &repairing, &running, &followers, &called}) list->for_each(visit);
  }
  // The running operations, less those that only wait their turn: a host far ahead of its GPU has thousands.
  template <class Visit>
  void for_each_eventful(Visit visit) const {
    for (Operation *op = running.front(), *next = nullptr; op != nullptr; op = next) {
      next = op->next;
      if (next != nullptr && next->index > eventful_index && stale.reason == Untimed::kNo) next = nullptr;
      visit(*op);
    }
  }

  bool has_operations() const {
    return called.size() + running.size() + held.size() + repairing.size() + followers.size() > 0;
  }

  CommLine line;
  bool identified = false;  // before ABI v4, not until its first operation

  // The stages of an operation.
  OperationList called;     // not launched yet
  OperationList running;    // in order of launch
  OperationList held;       // finished, and waiting for proof that the stamp ring was not lapped
  OperationList repairing;  // waiting for its stamps to come with a later operation
  OperationList followers;  // of a symmetric kernel, waiting for their leader's times

  int64_t launches = 0;
  int64_t latest_kernel = kAbsent;
  int64_t latest_kernel_ns = 0, previous_kernel_ns = 0;  // when they were reported
  int64_t latest_called_order = kAbsent;
  int64_t latest_launched_order = kAbsent;  // among eager calls
  bool has_captures = false;
  bool launches_in_place = false;                                 // on the calling thread, as blocking communicators do
  std::array<int64_t, 2> next_self_seq{}, in_place_self_calls{};  // Send, Recv

  std::vector<ChannelHistory> history;
  int64_t ended_kernel = kAbsent, ended_index = kAbsent;  // the latest with a trusted end
  int64_t eventful_index = kAbsent;                       // later launches have had no event
  int64_t announced_order = kAbsent;                      // running operations up to this one have a `pending` line
  int64_t latest_delay_ns = 0;                            // from a stamp to its sighting
  int64_t progress_ns = 0;
  bool may_miscount = false;  // it has had work that NCCL is known to count wrongly at times
  int contradictions = 0;
  int64_t released_start = 0;  // of the latest operation that was believed
  Launch step_back;            // the first possible replay since the last review whose stamps went back in time
  Staleness stale;
  unsigned p2p_width = 0;
  std::unique_ptr<ShiftLedger> ledger;  // from the first send to self
};

}  // namespace nccl_profiler
