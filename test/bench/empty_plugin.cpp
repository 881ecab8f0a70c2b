// The least that a plugin can cost: it takes every event and records nothing. For NCCL 2.28 and later.
// With EMPTY_PLUGIN_KERNEL_EVENTS=0 it leaves kernel events off, so that NCCL's own cost for them can be seen.
#include <cstdlib>
#include <string_view>

#include "nccl_profiler/nccl_abi.h"

namespace {

using namespace nccl_profiler::abi;

constexpr int kCalls = kColl | kP2p | kCollApi | kP2pApi;

Result init(void** context, uint64_t, int* mask, const char*, int, int, int, Logger) {
  const char* kernel_events = getenv("EMPTY_PLUGIN_KERNEL_EVENTS");
  *mask = kernel_events != nullptr && std::string_view(kernel_events) == "0" ? kCalls : kCalls | kKernelCh;
  *context = mask;
  return kSuccess;
}

Result start(void*, void** handle, Descriptor<5>* descriptor) {
  *handle = (descriptor->type & (kCalls | kKernelCh)) != 0 ? descriptor : nullptr;
  return kSuccess;
}

Result stop(void*) { return kSuccess; }
Result state(void*, int, StateArgs<5>*) { return kSuccess; }

}  // namespace

extern "C" [[gnu::visibility("default")]] const Table<5> ncclProfiler_v5 = {"empty", init, start, stop, state, stop};
