// Puts the project's declarations into debug information, under NCCL's names.
#include "nccl_profiler/nccl_abi.h"

#define DECLARE_VERSION(V)                                                      \
  using ncclProfiler_v##V##_t = nccl_profiler::abi::Table<V>;                   \
  using ncclProfilerEventDescr_v##V##_t = nccl_profiler::abi::Descriptor<V>;    \
  using ncclProfilerEventStateArgs_v##V##_t = nccl_profiler::abi::StateArgs<V>; \
  ncclProfiler_v##V##_t table##V;                                               \
  ncclProfilerEventDescr_v##V##_t descriptor##V;                                \
  ncclProfilerEventStateArgs_v##V##_t arguments##V

DECLARE_VERSION(1);
DECLARE_VERSION(2);
DECLARE_VERSION(3);
DECLARE_VERSION(4);
DECLARE_VERSION(5);
DECLARE_VERSION(6);
DECLARE_VERSION(7);

using ncclProfilerEvent_t = nccl_profiler::abi::Event;
using ncclProfilerEventState_t = nccl_profiler::abi::EventState;
ncclProfilerEvent_t event;
ncclProfilerEventState_t state;
