#include "plugin/session.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <list>
#include <map>
#include <mutex>
#include <vector>

#include "core/trace/trace_places.h"
#include "plugin/drain/drain.h"
#include "plugin/process/identity.h"
#include "plugin/process/messages.h"
#include "plugin/process/settings.h"
#include "plugin/process/shared_memory.h"
#include "plugin/record/journal_writer.h"
#include "plugin/record/recorder.h"
#include "plugin/timer/timer_choice.h"

namespace nccl_profiler {

constinit std::atomic<Recorder*> active_recorder = nullptr;

namespace {

constexpr uint64_t kUntracedContext = 1;
constexpr size_t kPeersWhenUnknown = 1 << 15;
constexpr size_t kMostPeers = 1 << 20;
constexpr size_t kLongestCommName = 256;

void finish_cuda_timer();

// Never destroyed: NCCL's threads still call in while static destructors run.
class Session {
 public:
  Session()
      : settings_(read_settings(messages_)),
        recorder_(settings_.buffer_bytes * 8 + Context::kSlots * BlockPool::kBlockBytes, random_bits(), find_python()),
        poller_([this](uint64_t context) { return recorder_.find_comm(context) != nullptr; }, recorder_.cpu_counter),
        drain_(settings_, recorder_, messages_, poller_) {}

  Recorder& recorder() { return recorder_; }
  Drain& drain() { return drain_; }
  EventPoller& poller() { return poller_; }

  uint64_t open(const CommInit& init, int* mask) {
    // Outside the lock: these take the loader's and the driver's.
    const Gpu gpu = current_gpu();
    const NcclBuild build = describe_nccl(init.abi, mask);
    const bool mask_lives_on = is_in_loaded_library(mask);
    const std::optional<CudaDriver> driver = settings_.timer == TimerSetting::kCuda ? CudaDriver::find() : std::nullopt;

    std::unique_lock lock(mutex_);
    const Launcher launcher = read_launcher();
    NcclLibrary& nccl = find_or_add_library(build, mask, mask_lives_on, driver.has_value());
    check_shared_memory(nccl, init, launcher);
    nccl.set_mask();
    const int rank = find_or_add_rank(init, launcher, gpu, build, nccl.coverage());
    const int slot = take_slot();
    if (slot < 0) return kUntracedContext;

    const bool recorded = rank >= 0 && ranks_[rank].recorded;
    const uint64_t context = Context::make(recorder_.context_salt >> 28, ++generation_, slot);
    CommSlot& comm = prepare_slot(slot, init, nccl, std::max(rank, 0), recorded);
    live_[context] = {init.id, init.rank, init.size, rank};
    const TimerKind timer = nccl.coverage().timer;
    if (recorded) {
      CommLine line{.key = {init.id}, .comm_rank = init.rank, .comm_size = init.size, .nodes = init.nodes};
      line.context = context;
      if (init.name != nullptr) line.name.assign(init.name, strnlen(init.name, kLongestCommName));
      drain_.add_comm({static_cast<unsigned>(rank), std::move(line), nccl.quirks, timer});
    }
    comm.context.store(context, std::memory_order_release);
    lock.unlock();
    if (recorded && timer == TimerKind::kCuda && driver) start_cuda_timer(comm, *driver);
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
    poller_.catch_up();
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

  std::optional<python::Interpreter> find_python() {
    if (!settings_.call_sites) return std::nullopt;
    std::optional<python::Interpreter> found = python::Interpreter::find();
    if (!found && !python_version_.empty())
      messages_.warn("unknown_python",
                     "The trace will not say which line of Python made each call. That needs CPython 3.10 to 3.14 with "
                     "the GIL, and this is another build (" +
                         quoted_text(python_version_) + "). NCCL_PROFILER_CALL_SITES=0 turns this warning off.");
    return found;
  }

  // A process can hold two copies of NCCL, each with its own mask. It is set alike on all ranks, those left out of the
  // trace too.
  NcclLibrary& find_or_add_library(const NcclBuild& build, int* mask, bool mask_lives_on, bool has_driver) {
    for (NcclLibrary& known : libraries_)
      if (known.has_mask(mask)) return known;
    const TimerChoice choice = choose_timer(settings_, build, has_driver);
    if (!choice.code.empty()) messages_.warn(choice.code, choice.warning);
    const bool transfers = settings_.level == Level::kNetwork && !build.is_rccl;
    NcclLibrary& added = libraries_.emplace_back(quirks_of(build), mask, choice.timer, choice.why_untimed, transfers);
    added.set_mask();
    if (added.quirks.mask_can_be_rewritten && mask_lives_on) drain_.watch(added);
    return added;
  }

  void check_shared_memory(NcclLibrary& nccl, const CommInit& init, const Launcher& launcher) {
    if (nccl.coverage().timer != TimerKind::kNccl || !nccl.quirks.stamps_need_shared_memory) return;
    const auto unused = std::count_if(live_.begin(), live_.end(), [&](const auto& entry) {
      return entry.second.size != 1 && !recorder_.find_comm(entry.first)->used;
    });
    const std::string problem = shared_memory_problem(init, launcher, unused);
    if (problem.empty()) return;
    messages_.warn("small_shm", problem);
    recorder_.report(nccl.stop_timer(Untimed::kSmallShm));
  }

  // Gives the communicator the events of the calling thread's context, which its first communicator creates.
  void start_cuda_timer(CommSlot& comm, const CudaDriver& driver) {
    void* context = nullptr;
    unsigned long long id = 0;
    CudaDriver::Result result = driver.current_context(&context);
    if (result == CudaDriver::kSuccess && driver.context_id != nullptr) result = driver.context_id(context, &id);
    const std::lock_guard lock(event_pools_mutex_);
    if (event_pools_.empty()) {
      // Handlers run in reverse order, so this one comes before CUDA's own, which take the driver down.
      atexit(finish_cuda_timer);
      poller_.start();
    }
    auto pool = std::find_if(event_pools_.begin(), event_pools_.end(), [&](const EventPool& known) {
      return known.context == context && known.context_id == id;
    });
    if (pool == event_pools_.end()) {
      // Without an id, nothing would show whether events are this context's.
      pool = event_pools_.emplace(pool, driver, context, id, result == CudaDriver::kSuccess ? EventPool::kPairs : 0);
      pool->check(result);
      poller_.add(*pool);
    }
    comm.events = &*pool;
    recorder_.uses_cuda_timer = true;
  }

  // With no driver to name the GPU, two ranks of one communicator are still two GPUs.
  bool holds_another_rank_of(int rank, const CommInit& init) const {
    return std::any_of(live_.begin(), live_.end(), [&](const auto& entry) {
      return entry.second.rank == rank && entry.second.id == init.id && entry.second.comm_rank != init.rank;
    });
  }

  int find_or_add_rank(const CommInit& init, const Launcher& launcher, const Gpu& gpu, const NcclBuild& build,
                       Coverage coverage) {
    const int count = static_cast<int>(ranks_.size());
    for (int rank = 0; rank < count; ++rank)
      if (ranks_[rank].device == gpu.device && (gpu.device >= 0 || !holds_another_rank_of(rank, init))) return rank;
    if (count == kMaxRanks) {
      messages_.warn("too_many_gpus", "This process uses more than 64 GPUs. Only the first 64 are traced.");
      return -1;
    }
    // Before ABI v4 the rank may still be unknown; the drain then decides at the first operation.
    const int64_t known_rank =
        settings_.ranks.ranges.empty() && launcher.rank >= 0 ? launcher.rank : rank_to_select_by(launcher, init);
    const bool recorded = known_rank < 0 || settings_.ranks.contains(known_rank);
    if (recorded) {
      HeaderLine header = make_header(settings_, launcher, gpu, build);
      header.python = python_version_;
      header.level = level_name(coverage);
      header.timer = timer_name(coverage.timer);
      header.journal_fd = create_journal(recorder_.ranks[count].journal, recorder_.cpu_counter);
      const bool first = recorder_.pool.total_bytes() < settings_.buffer_bytes;
      recorder_.pool.grow(first ? settings_.buffer_bytes : settings_.buffer_bytes / 2);
      drain_.add_rank({static_cast<unsigned>(count), std::move(header), std::max(known_rank, kAbsent), coverage});
      recorder_.traced_ranks |= uint64_t{1} << count;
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

  CommSlot& prepare_slot(unsigned slot, const CommInit& init, NcclLibrary& nccl, int rank, bool recorded) {
    CommSlot& comm = *recorder_.comms[slot].load();
    comm.library = &nccl;
    comm.events = nullptr;
    comm.rank = rank;
    comm.recorded = recorded;
    comm.identified = comm.used = comm.latest_call_eager = false;
    comm.comm_rank = comm.named_rank = init.rank;
    comm.id = init.id;
    comm.size = init.size;
    const Coverage coverage = nccl.coverage();
    comm.blind_spells_before = coverage.blind_spells / 2 * 2;  // a spell that is still going on counts against it
    const bool usual = recorded && recorder_.cpu_counter && coverage.timer == TimerKind::kNccl && coverage.sees_calls();
    comm.usual_coverage = usual ? std::bit_cast<uint64_t>(coverage) : CommSlot::kNeverUsual;
    comm.guard.restart();
    for (SerialCounter* counter : {&comm.launches, &comm.deferred_launches, &comm.deferred_hand_overs}) counter->set(0);
    const size_t peers = !recorded ? 0 : init.size > 0 ? std::min<size_t>(init.size, kMostPeers) : kPeersWhenUnknown;
    SerialCounter* counters = nullptr;
    if (peers > peer_capacity_[slot]) {
      counters = static_cast<SerialCounter*>(calloc(2 * peers, sizeof(SerialCounter)));
      if (counters == nullptr) throw std::bad_alloc();
      peer_capacity_[slot] = peers;
    }
    if (SerialCounter* replaced = comm.numbers.restart(peers, counters)) outgrown_.push_back(replaced);
    return comm;
  }

  Messages messages_;
  const Settings settings_;
  const std::string python_version_ = python::Interpreter::find_version();
  Recorder recorder_;
  EventPoller poller_;
  Drain drain_;

  std::mutex event_pools_mutex_;  // apart, since it is held in the driver
  std::list<EventPool> event_pools_;

  std::mutex mutex_;
  std::list<NcclLibrary> libraries_;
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
constinit std::atomic<int64_t> exit_status = kAbsent;

// A forked child has the session's memory but not its threads, and its locks may be held. It records nothing.
Session* own_session() { return session_pid == getpid() ? session.load() : nullptr; }

void start_session() {
  try {
    if (is_turned_off()) return;
    session_pid = getpid();
    session = new Session;
    pthread_atfork(nullptr, nullptr, [] {
      active_recorder = nullptr;
      Producers::forget_threads();
    });
    on_exit([](int status, void*) { exit_status = status & 0xff; }, nullptr);
    active_recorder = &session.load()->recorder();
  } catch (const std::exception& error) {
    print_failure("Cannot start, so this process is not traced", error);
  }
}

void finish_cuda_timer() {
  if (Session* current = own_session()) current->poller().finish();
}

// Later than the program's own exit handlers, which may still use NCCL. The library is never unloaded.
[[gnu::destructor]] void finish_session() {
  try {
    if (Session* current = own_session()) current->drain().finish(exit_status);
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
