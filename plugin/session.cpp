#include "plugin/session.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <vector>

#include "nccl_profiler/nccl_abi.h"
#include "plugin/drain/drain.h"
#include "plugin/output/messages.h"
#include "plugin/record/recorder.h"
#include "plugin/setup/identity.h"
#include "plugin/setup/settings.h"
#include "plugin/setup/shared_memory.h"

namespace nccl_profiler {

constinit std::atomic<Recorder*> active_recorder = nullptr;

namespace {

constexpr uint64_t kUntracedContext = 1;
constexpr size_t kPeersWhenUnknown = 1 << 15;
constexpr size_t kMostPeers = 1 << 20;
constexpr size_t kLongestCommName = 256;

int event_mask(int abi, Level level, bool kernel_events) {
  int mask = abi::kGroup | abi::kColl | abi::kP2p;
  if (abi >= 3 && kernel_events) mask |= abi::kKernelCh;
  if (abi >= 5) mask |= abi::kGroupApi | abi::kCollApi | abi::kP2pApi | abi::kKernelLaunch;
  if (abi >= 6) mask |= abi::kCeColl;
  if (level == Level::kNetwork) mask |= abi::kProxyOp | abi::kProxyStep;
  return mask;
}

// Never destroyed: NCCL's threads still call in while static destructors run.
class Session {
 public:
  Session()
      : settings_(read_settings(messages_)),
        recorder_(settings_.buffer_bytes * 8 + Context::kSlots * BlockPool::kBlockBytes, random_bits()),
        drain_(settings_, recorder_, messages_) {
    if (settings_.level == Level::kCalls) recorder_.kernel_events = KernelEvents::kOff;
  }

  Recorder& recorder() { return recorder_; }
  Drain& drain() { return drain_; }

  uint64_t open(const CommInit& init, int* mask) {
    // Outside the lock: these take the loader's and the driver's.
    const Gpu gpu = current_gpu();
    const int nccl_version = nccl_version_at(mask);
    const std::lock_guard lock(mutex_);
    const Launcher launcher = read_launcher();
    configure_events(init, launcher, mask);
    const int rank = find_or_add_rank(init, launcher, gpu, nccl_version);
    const int slot = take_slot();
    if (slot < 0) return kUntracedContext;

    const bool recorded = rank >= 0 && ranks_[rank].recorded;
    const uint64_t context = Context::make(recorder_.context_salt >> 28, ++generation_, slot);
    prepare_slot(slot, init, std::max(rank, 0), recorded);
    live_[context] = {init.id, init.rank, init.size, rank};
    if (recorded) {
      CommLine line{.key = {init.id}, .comm_rank = init.rank, .comm_size = init.size, .nodes = init.nodes};
      line.context = context;
      if (init.name != nullptr) line.name.assign(init.name, strnlen(init.name, kLongestCommName));
      drain_.add_comm(rank, std::move(line));
    }
    recorder_.comms[slot].load()->context.store(context, std::memory_order_release);
    return context;
  }

  void close(uint64_t context) {
    {
      const std::lock_guard lock(mutex_);
      CommSlot* comm = recorder_.find_comm(context);
      if (comm == nullptr) return;
      comm->context = 0;
      live_.erase(context);
      if (!comm->recorded) {
        free_slots_.push_back(Context::slot(context));
        return;
      }
    }
    drain_.close_comm(context);
  }

 private:
  struct Rank {
    int device;
    bool recorded;
  };
  struct LiveComm {
    uint64_t id;
    int comm_rank, size, rank;
  };

  // The mask is one for the process, and must be alike on all ranks, those left out of the trace too.
  void configure_events(const CommInit& init, const Launcher& launcher, int* mask) {
    recorder_.broadcast_is_unreported = init.abi >= 6 && settings_.allgatherv;
    recorder_.every_broadcast_spoils_stamps = init.abi >= 7;
    if (recorder_.kernel_events == KernelEvents::kOn) {
      const auto unused = std::count_if(live_.begin(), live_.end(), [&](const auto& entry) {
        return entry.second.size != 1 && !recorder_.find_comm(entry.first)->used;
      });
      if (const std::string problem = shared_memory_problem(init, launcher, unused); !problem.empty()) {
        recorder_.kernel_events = KernelEvents::kOff;
        messages_.warn("small_shm", problem);
      }
    }
    if (mask == nullptr) return;
    recorder_.mask = mask;
    std::atomic_ref<int>(*mask).store(
        event_mask(init.abi, settings_.level, recorder_.kernel_events == KernelEvents::kOn));
    if (recorder_.kernel_events != KernelEvents::kOn)
      recorder_.stop_kernel_events(KernelEvents::kOff);  // a late Broadcast
  }

  // With no driver to name the GPU, two ranks of one communicator are still two GPUs.
  bool holds_another_rank_of(int rank, const CommInit& init) const {
    return std::any_of(live_.begin(), live_.end(), [&](const auto& entry) {
      return entry.second.rank == rank && entry.second.id == init.id && entry.second.comm_rank != init.rank;
    });
  }

  int find_or_add_rank(const CommInit& init, const Launcher& launcher, const Gpu& gpu, int nccl_version) {
    const int count = static_cast<int>(ranks_.size());
    for (int rank = 0; rank < count; ++rank)
      if (ranks_[rank].device == gpu.device && (gpu.device >= 0 || !holds_another_rank_of(rank, init))) return rank;
    if (count == kMaxRanks) {
      messages_.warn("too_many_gpus", "This process uses more than 64 GPUs. Only the first 64 are traced.");
      return -1;
    }
    // Before ABI v4 the rank may still be unknown; the drain then decides at the first operation.
    const int64_t known_rank = launcher.rank >= 0 ? launcher.rank : init.rank;
    const bool recorded = known_rank < 0 || settings_.ranks.contains(known_rank);
    if (recorded) {
      HeaderLine header = make_header(settings_, launcher, gpu, init.abi, nccl_version);
      if (recorder_.kernel_events == KernelEvents::kOff && settings_.level == Level::kKernel) header.level = "calls";
      const bool first = recorder_.pool.total_bytes() < settings_.buffer_bytes;
      recorder_.pool.grow(first ? settings_.buffer_bytes : settings_.buffer_bytes / 2);
      drain_.add_rank(count, std::move(header), known_rank < 0 ? kAbsent : known_rank);
    }
    ranks_.push_back({gpu.device, recorded});
    return count;
  }

  int take_slot() {
    for (const unsigned slot : drain_.take_closed_slots()) free_slots_.push_back(slot);
    // A slot rests before its reuse, so that a callback which raced with finalize cannot land in the next communicator.
    constexpr size_t kResting = 32;
    if (free_slots_.size() > kResting || (slots_ == Context::kSlots && !free_slots_.empty())) {
      const unsigned slot = free_slots_.front();
      free_slots_.pop_front();
      return static_cast<int>(slot);
    }
    if (slots_ == Context::kSlots) {
      messages_.warn("too_many_comms", "More than 16,384 communicators are open. Further ones are not traced.");
      return -1;
    }
    peer_capacity_.push_back(0);
    recorder_.comms[slots_] = new CommSlot;
    return static_cast<int>(slots_++);
  }

  void prepare_slot(unsigned slot, const CommInit& init, int rank, bool recorded) {
    CommSlot& comm = *recorder_.comms[slot].load();
    comm.rank = rank;
    comm.recorded = recorded;
    comm.identified = comm.used = comm.latest_call_eager = comm.may_be_shifted = false;
    comm.comm_rank = init.rank;
    comm.captured_ops = 0;
    comm.grouped_broadcast_root = -1;
    for (SerialCounter& counter : comm.seq) counter.set(0);
    for (size_t i = 0; i < 2 * size_t{comm.peers}; ++i)
      if (comm.p2p_seq.load()[i].peek() != 0) comm.p2p_seq.load()[i].set(0);  // untouched pages stay free
    const size_t peers = !recorded ? 0 : init.size > 0 ? std::min<size_t>(init.size, kMostPeers) : kPeersWhenUnknown;
    if (peers > peer_capacity_[slot]) {
      void* counters = calloc(2 * peers, sizeof(SerialCounter));
      if (counters == nullptr) throw std::bad_alloc();
      outgrown_.push_back(comm.p2p_seq.exchange(static_cast<SerialCounter*>(counters)));
      peer_capacity_[slot] = peers;
    }
    comm.peers = peers;
  }

  Messages messages_;
  const Settings settings_;
  Recorder recorder_;
  Drain drain_;

  std::mutex mutex_;
  std::vector<Rank> ranks_;
  std::map<uint64_t, LiveComm> live_;
  std::deque<unsigned> free_slots_;
  std::vector<size_t> peer_capacity_;
  std::vector<SerialCounter*> outgrown_;  // a stale callback may still hold one
  unsigned slots_ = 0;
  uint64_t generation_ = 0;
};

constinit std::atomic<Session*> session = nullptr;
constinit std::atomic<pid_t> session_pid = 0;

// A forked child has the session's memory but not its threads, and its locks may be held. It records nothing.
Session* own_session() { return session_pid == getpid() ? session.load() : nullptr; }

void start_session() {
  try {
    session_pid = getpid();
    session = new Session;
    pthread_atfork(nullptr, nullptr, [] { active_recorder = nullptr; });
    active_recorder = &session.load()->recorder();
  } catch (const std::exception& error) {
    print_failure("Cannot start, so this process is not traced", error);
  }
}

// Later than the program's own exit handlers, which may still use NCCL. The library is never unloaded.
[[gnu::destructor]] void finish_session() {
  try {
    if (Session* current = own_session()) current->drain().finish();
  } catch (const std::exception& error) {
    print_failure("Cannot finish the trace", error);
  }
}

}  // namespace

uint64_t open_communicator(const CommInit& init, int* mask) noexcept {
  static constinit pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, start_session);
  try {
    if (Session* current = own_session()) return current->open(init, mask);
  } catch (const std::exception& error) {
    print_failure("Cannot trace a communicator", error);
  }
  return kUntracedContext;
}

void close_communicator(uint64_t context) noexcept {
  try {
    if (Session* current = own_session()) current->close(context);
  } catch (const std::exception& error) {
    print_failure("Cannot close a communicator's trace", error);
  }
}

}  // namespace nccl_profiler
