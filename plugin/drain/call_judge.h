// Decides what has become of calls that NCCL has not launched.
//
// Some never will be: Broadcast from 2.29, symmetric kernels, a send to self in place. Others are only late: the
// communicator is non-blocking or still connecting, the group is nested, or a CUDA host function does the hand-over.
#pragma once

#include <cstdint>

#include "plugin/drain/comm.h"

namespace nccl_profiler {

class CallJudge {
 public:
  explicit CallJudge(OperationList& finished) : finished_(finished) {}

  // The group whose first call `thread` made at `first_ns` has returned; `flags` are ReturnRecord's.
  void group_returned(Comm& comm, uint16_t thread, int64_t first_ns, uint8_t flags, int64_t now);

  void review(Comm& comm, int64_t now);

  // The communicator or the process has ended, or memory has run out.
  void cut_short(Operation& op, bool aborted);

 private:
  void finish_unlaunched(Operation& op);

  OperationList& finished_;
};

}  // namespace nccl_profiler
