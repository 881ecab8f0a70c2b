// The seven tables that NCCL looks for. Each is the same thin adapter, compiled for one version's layouts.
#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>

#include "nccl_profiler/nccl_abi.h"
#include "plugin/record/usual_path.h"
#include "plugin/session.h"

namespace nccl_profiler {
namespace {

// ABI v1 gives codes where later versions give these strings.
constexpr std::array kOpNames = {"Broadcast", "Reduce",   "AllGather", "ReduceScatter",
                                 "AllReduce", "SendRecv", "Send",      "Recv"};
constexpr std::array kDtypeNames = {"ncclInt8",   "ncclUint8",   "ncclInt32",   "ncclUint32",  "ncclInt64",
                                    "ncclUint64", "ncclFloat16", "ncclFloat32", "ncclFloat64", "ncclBfloat16"};
constexpr std::array kAlgoNames = {"TREE", "RING", "COLLNET_DIRECT", "COLLNET_CHAIN", "NVLS", "NVLS_TREE", "PAT"};
constexpr std::array kProtoNames = {"LL", "LL128", "SIMPLE"};

template <size_t N>
const char* name_of(uint8_t code, const std::array<const char*, N>& names) {
  return code < N ? names[code] : nullptr;
}

template <size_t N>
const char* name_of(const char* name, const std::array<const char*, N>& /*names*/) {
  return name;
}

// Reads one of NCCL's bools without trusting it to be 0 or 1.
bool is_set(const bool& flag) { return *reinterpret_cast<const uint8_t*>(&flag) != 0; }

// NCCL's state for the calling thread, on the releases with Quirks::call_mask_is_reachable. The handle that it asks for
// with a call's event is one of these members.
struct ApiState {
  int group_depth, call_mask, group_state;
  void *group, *p2p, *collective;
};

int* call_mask_beside(void** handle, size_t offset) {
  return reinterpret_cast<int*>(reinterpret_cast<uintptr_t>(handle) - offset + offsetof(ApiState, call_mask));
}

// The functions that start an event are out of line and store the handle themselves. So start_event can jump to them,
// and saves no registers for kernel channels, which make most callbacks.

uint64_t token_of(void* context) { return reinterpret_cast<uintptr_t>(context); }

abi::Result give(void** handle, Handle value) {
  *handle = value.pointer();
  return abi::kSuccess;
}

template <int V, bool kP2p>
CallEvent describe_call(void** handle, const abi::Descriptor<V>& descriptor) {
  const auto describe = [&](const auto& api, int root, size_t handle_offset) {
    return CallEvent{.op = api.func,
                     .dtype = api.datatype,
                     .count = api.count,
                     .root = root,
                     .stream = api.stream,
                     .tag = V >= 7 ? api.userTag : 0,
                     .captured = is_set(api.graphCaptured),
                     .call_mask = call_mask_beside(handle, handle_offset)};
  };
  return kP2p ? describe(descriptor.p2pApi, 0, offsetof(ApiState, p2p))
              : describe(descriptor.collApi, descriptor.collApi.root, offsetof(ApiState, collective));
}

template <int V, bool kP2p>
[[gnu::noinline]] abi::Result start_any_call(void* context, void** handle, const abi::Descriptor<V>& descriptor,
                                             Recorder& recorder, Producer* producer) noexcept {
  return give(handle, recorder.call(producer, token_of(context), describe_call<V, kP2p>(handle, descriptor)));
}

template <int V, bool kP2p>
[[gnu::noinline, gnu::flatten]] abi::Result start_call(void* context, void** handle,
                                                       const abi::Descriptor<V>& descriptor,
                                                       Producer& producer) noexcept {
  Recorder& recorder = producer.recorder;
  const Handle call =
      recorder.try_usual_call(producer, token_of(context), [&] { return describe_call<V, kP2p>(handle, descriptor); });
  if (call.bits == 0) [[unlikely]]
    return start_any_call<V, kP2p>(context, handle, descriptor, recorder, &producer);
  return give(handle, call);
}

// What Coll and P2p have in common.
template <int V, class Task>
LaunchEvent describe_task(const Task& task, int root_or_peer) {
  LaunchEvent event{.op = name_of(task.func, kOpNames),
                    .dtype = name_of(task.datatype, kDtypeNames),
                    .count = task.count,
                    .root_or_peer = root_or_peer};
  if constexpr (V >= 4) event.channels = task.nChannels;
  if constexpr (V >= 7) event.tag = task.userTag;
  return event;
}

template <int V>
LaunchEvent describe_collective(const abi::Descriptor<V>& descriptor) {
  const auto& coll = descriptor.coll;
  LaunchEvent event = describe_task<V>(coll, coll.root);
  event.algo = name_of(coll.algo, kAlgoNames);
  event.proto = name_of(coll.proto, kProtoNames);
  event.nccl_seq = static_cast<int64_t>(coll.seqNumber & (INT64_MAX >> 1));
  if constexpr (V >= 7) {
    event.variant = coll.kernelVariant;
    if (is_set(coll.isSymColl)) event.flags = LaunchRecord::kSymmetric;
  }
  return event;
}

template <int V>
[[gnu::noinline]] abi::Result start_any_collective(void* context, void** handle, const abi::Descriptor<V>& descriptor,
                                                   Producer& producer) noexcept {
  Recorder& recorder = producer.recorder;
  if constexpr (V < 4) recorder.identify(producer, token_of(context), descriptor.coll.commHash, descriptor.rank);
  return give(handle, recorder.launch(producer, token_of(context), Handle::from(descriptor.parentObj),
                                      describe_collective(descriptor)));
}

template <int V>
[[gnu::noinline, gnu::flatten]] abi::Result start_collective(void* context, void** handle,
                                                             const abi::Descriptor<V>& descriptor,
                                                             Producer& producer) noexcept {
  Recorder& recorder = producer.recorder;
  if constexpr (V >= 5) {
    const Handle operation = recorder.try_usual_launch(producer, token_of(context), Handle::from(descriptor.parentObj),
                                                       [&] { return describe_collective(descriptor); });
    if (operation.bits != 0) [[likely]]
      return give(handle, operation);
  }
  return start_any_collective<V>(context, handle, descriptor, producer);
}

// Sends and receives, the copy engine, and the network.
template <int V>
[[gnu::noinline]] abi::Result start_transfer(void* context, void** handle, const abi::Descriptor<V>& descriptor,
                                             Producer& producer) noexcept {
  Recorder& recorder = producer.recorder;
  const Handle parent = Handle::from(descriptor.parentObj);
  const uint64_t type = descriptor.type;
  if (type == abi::kP2p) {
    const auto& p2p = descriptor.p2p;
    if constexpr (V < 4) recorder.identify(producer, token_of(context), p2p.commHash, descriptor.rank);
    LaunchEvent event = describe_task<V>(p2p, p2p.peer);
    event.p2p = true;
    return give(handle, recorder.launch(producer, token_of(context), parent, event));
  }
  if (type == abi::kProxyStep) return give(handle, recorder.step_start(parent, descriptor.proxyStep.step));
  if (type == abi::kProxyOp) {
    const abi::ProxyOp& transfer = descriptor.proxyOp;
    return give(handle, recorder.transfer_start(producer, token_of(context), parent, transfer.peer, transfer.channelId,
                                                transfer.isSend != 0));
  }
  if constexpr (V >= 6) {
    if (type == abi::kCeColl) {
      const auto& coll = descriptor.ceColl;
      recorder.launch(producer, token_of(context), parent,
                      {.op = coll.func,
                       .dtype = coll.datatype,
                       .count = coll.count,
                       .root_or_peer = coll.root,
                       .algo = "COPY_ENGINE",
                       .flags = LaunchRecord::kCopyEngine});
    }
  }
  return give(handle, {});
}

template <int V>
uint64_t start_stamp(const abi::Descriptor<V>& descriptor) {
  return V >= 4 ? descriptor.kernelCh.pTimer : 0;
}

[[gnu::noinline]] abi::Result record_any_channel(Handle channel, uint64_t stamp, bool end) noexcept {
  Recorder* recorder = active_recorder.load(std::memory_order_acquire);
  if (recorder != nullptr && recorder->owns(channel, Handle::kChannel)) recorder->record_channel(channel, stamp, end);
  return abi::kSuccess;
}

template <int V>
[[gnu::noinline]] abi::Result start_first_channel(Producer& producer, void** handle,
                                                  const abi::Descriptor<V>& descriptor) noexcept {
  const Recorder& recorder = producer.recorder;
  const Handle operation = Handle::from(descriptor.parentObj);
  const unsigned id = descriptor.kernelCh.channelId;
  if (!recorder.owns(operation, Handle::kOperation) || operation.detail() != 0 || id >= kMaxChannels) [[unlikely]]
    return give(handle, {});
  const Handle channel{operation.first_channel().bits | id};
  give(handle, channel);
  if (!recorder.try_first_channel<false>(producer, channel, start_stamp(descriptor))) [[unlikely]]
    return record_any_channel(channel, start_stamp(descriptor), false);
  return abi::kSuccess;
}

template <int V>
[[gnu::always_inline]] inline abi::Result start_by_type(void* context, void** handle,
                                                        const abi::Descriptor<V>& descriptor,
                                                        Producer& producer) noexcept {
  const uint64_t type = descriptor.type;
  if constexpr (V >= 3) {
    if (type == abi::kKernelCh) [[likely]] {
      const uint64_t id = descriptor.kernelCh.channelId;
      if (Handle::from(descriptor.parentObj).bits != producer.starting ||
          !Recorder::try_next_channel<false>(producer, id, start_stamp(descriptor))) [[unlikely]]
        return start_first_channel<V>(producer, handle, descriptor);
      return give(handle, {producer.runs[0].first_channel + id});
    }
  }
  if (type == abi::kColl) return start_collective<V>(context, handle, descriptor, producer);
  Recorder& recorder = producer.recorder;
  if (type == abi::kGroup) {
    // Before v5, a graph's replay shows in one way only: from the second on, NCCL's plan still holds our handle. And
    // NCCL reports no operation under a null group there.
    const bool repeated = V < 5 && *handle == recorder.inert_handle().pointer();
    give(handle, V < 5 ? recorder.inert_handle() : Handle());
    recorder.begin_hand_over(producer, token_of(context), repeated, handle);
    return abi::kSuccess;
  }
  if constexpr (V >= 5) {
    if (type == abi::kCollApi) return start_call<V, false>(context, handle, descriptor, producer);
    if (type == abi::kGroupApi) {
      give(handle, recorder.group_handle());
      recorder.begin_group(producer, descriptor.groupApi.groupDepth);
      return abi::kSuccess;
    }
    if (type == abi::kKernelLaunch) {
      give(handle, {});
      recorder.before_kernel(producer, token_of(context), descriptor.kernelLaunch.stream);
      return abi::kSuccess;
    }
    if (type == abi::kP2pApi) return start_call<V, true>(context, handle, descriptor, producer);
  }
  return start_transfer<V>(context, handle, descriptor, producer);
}

template <int V>
[[gnu::noinline]] abi::Result start_any_event(void* context, void** handle,
                                              const abi::Descriptor<V>* descriptor) noexcept {
  if (handle == nullptr) return abi::kSuccess;
  Recorder* recorder = active_recorder.load(std::memory_order_acquire);
  if (recorder == nullptr || descriptor == nullptr) return give(handle, {});
  if (Producer* producer = recorder->producers.get()) return start_by_type<V>(context, handle, *descriptor, *producer);
  // There is no memory to record with, but the job must still be guarded.
  if constexpr (V >= 5) {
    if (descriptor->type == abi::kCollApi)
      return start_any_call<V, false>(context, handle, *descriptor, *recorder, nullptr);
    if (descriptor->type == abi::kP2pApi)
      return start_any_call<V, true>(context, handle, *descriptor, *recorder, nullptr);
  }
  return give(handle, {});
}

template <int V>
abi::Result start_event(void* context, void** handle, abi::Descriptor<V>* descriptor) noexcept {
  Producer* producer = Producers::find();
  // Two addresses nearly always have a bit in common, so this one test stands for two against null.
  if (producer == nullptr || (token_of(handle) & token_of(descriptor)) == 0) [[unlikely]]
    return start_any_event<V>(context, handle, descriptor);
  return start_by_type<V>(context, handle, *descriptor, *producer);
}

[[gnu::noinline]] abi::Result end_first_channel(Handle channel, Producer& producer, uint64_t stamp) noexcept {
  const Recorder& recorder = producer.recorder;
  if (recorder.owns(channel, Handle::kChannel) && recorder.try_first_channel<true>(producer, channel, stamp)) [[likely]]
    return abi::kSuccess;
  return record_any_channel(channel, stamp, true);
}

[[gnu::noinline]] abi::Result stop_any_event(Handle handle) noexcept {
  Recorder* active = active_recorder.load(std::memory_order_acquire);
  if (active == nullptr) return abi::kSuccess;
  Recorder& recorder = *active;
  if (recorder.owns(handle, Handle::kGroup)) {
    if (Producer* producer = recorder.producers.get()) recorder.end_group(*producer);
  } else if (recorder.owns(handle, Handle::kHandOver)) {
    if (Producer* producer = recorder.producers.get()) recorder.end_hand_over(*producer);
  } else if (recorder.owns(handle, Handle::kStep)) {
    recorder.transfer_event(handle, TransferEventRecord::kStepStop, 0);
  } else if (recorder.owns(handle, Handle::kTransfer)) {
    recorder.transfer_event(handle, TransferEventRecord::kTransferStop, 0);
  }
  return abi::kSuccess;
}

template <int V>
abi::Result stop_event(void* pointer) noexcept {
  const Handle handle = Handle::from(pointer);
  // The stop of a call or an operation means only "enqueued", and from v4 a channel's follows its end stamp.
  if (V == 3 && handle.kind() == Handle::kChannel) return record_any_channel(handle, 0, true);
  if (!handle.has_telling_stop()) [[likely]]
    return abi::kSuccess;
  Producer* producer = Producers::find();
  if (producer != nullptr && handle.bits == producer->recorder.group_handle().bits &&
      Recorder::try_end_group(*producer)) [[likely]]
    return abi::kSuccess;
  return stop_any_event(handle);
}

template <int V>
[[gnu::noinline]] abi::Result record_transfer_state(Handle handle, int state, const abi::StateArgs<V>* args) noexcept {
  Recorder* active = active_recorder.load(std::memory_order_acquire);
  if (active == nullptr) return abi::kSuccess;
  Recorder& recorder = *active;
  const bool of_step = (state >= abi::kProxyStepSendGpuWait && state <= abi::kProxyStepRecvGpuWait) ||
                       state == abi::kProxyStepSendPeerWait;
  uint64_t bytes = 0;
  if constexpr (V >= 4) {
    // At other states the size may be another step's.
    const bool sized = state == abi::kProxyStepSendWait || state == abi::kProxyStepRecvFlushWait;
    if (sized && args != nullptr) bytes = args->proxyStep.transSize;
  } else {
    const bool has_total = state == abi::kProxyOpSendPosted || state == abi::kProxyOpSendDone ||
                           state == abi::kProxyOpRecvPosted || state == abi::kProxyOpRecvReceived ||
                           state == abi::kProxyOpRecvDone;
    if ((has_total || state == abi::kProxyOpSendRemFifoWait) && recorder.owns(handle, Handle::kTransfer))
      recorder.transfer_event(handle, state, has_total && args != nullptr ? args->proxyOp.transSize : 0);
  }
  if (of_step && recorder.owns(handle, Handle::kStep)) recorder.transfer_event(handle, state, bytes);
  return abi::kSuccess;
}

template <int V>
abi::Result record_state(void* pointer, int state, abi::StateArgs<V>* args) noexcept {
  const Handle handle = Handle::from(pointer);
  if constexpr (V >= 4) {
    if (state == abi::kKernelChStop) [[likely]] {
      Producer* producer = Producers::find();
      if (producer == nullptr || args == nullptr) [[unlikely]]
        return record_any_channel(handle, args != nullptr ? args->kernelCh.pTimer : 0, true);
      const uint64_t channel = handle.bits - producer->runs[1].first_channel, stamp = args->kernelCh.pTimer;
      if (!Recorder::try_next_channel<true>(*producer, channel, stamp)) [[unlikely]]
        return end_first_channel(handle, *producer, stamp);
      return abi::kSuccess;
    }
  }
  return state > abi::kKernelChStop ? abi::kSuccess : record_transfer_state<V>(handle, state, args);
}

// A failed init makes NCCL crash or unload the library under its own threads, so it always succeeds.
abi::Result init(void** context, int* mask, const CommInit& comm) noexcept {
  const uint64_t token = open_communicator(comm, mask);
  if (context != nullptr) *context = reinterpret_cast<void*>(token);
  return abi::kSuccess;
}

template <int V>
abi::Result init_v1(void** context, int* mask) noexcept {
  return init(context, mask, {.abi = V});
}

abi::Result init_v4(void** context, int* mask, const char* name, uint64_t id, int nodes, int size, int rank,
                    abi::Logger /*logger*/) noexcept {
  return init(context, mask, {4, id, name, nodes, size, rank});
}

template <int V>
abi::Result init_v5(void** context, uint64_t id, int* mask, const char* name, int nodes, int size, int rank,
                    abi::Logger /*logger*/) noexcept {
  return init(context, mask, {V, id, name, nodes, size, rank});
}

abi::Result finalize(void* context) noexcept {
  close_communicator(reinterpret_cast<uintptr_t>(context));
  return abi::kSuccess;
}

// Stops and states have not changed since v4.
template <int V, class Init>
constexpr abi::Table<V> make_table(Init init_function) {
  return {"nccl-profiler", init_function, start_event<V>, stop_event<std::min(V, 4)>, record_state<std::min(V, 4)>,
          finalize};
}

}  // namespace

extern "C" {
#define NCCL_PROFILER_TABLE(V, init) \
  [[gnu::visibility("default")]] extern constinit const abi::Table<V> ncclProfiler_v##V = make_table<V>(init)
NCCL_PROFILER_TABLE(1, init_v1<1>);
NCCL_PROFILER_TABLE(2, init_v1<2>);
NCCL_PROFILER_TABLE(3, init_v1<3>);
NCCL_PROFILER_TABLE(4, init_v4);
NCCL_PROFILER_TABLE(5, init_v5<5>);
NCCL_PROFILER_TABLE(6, init_v5<6>);
NCCL_PROFILER_TABLE(7, init_v5<7>);
}

}  // namespace nccl_profiler
