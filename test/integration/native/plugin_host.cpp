// Plays a job at full speed for the plugin's safety tests. Reads `COMMAND [NUMBER]` lines and answers each with a
// number; at the end of its input it returns from main. `commands` below lists them.
#include <dlfcn.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <barrier>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <functional>
#include <iostream>
#include <map>
#include <sstream>
#include <thread>
#include <vector>

#include "nccl_profiler/nccl_abi.h"
#include "test/integration/native/faulty_system.h"

namespace {

using namespace nccl_profiler::abi;

const char* library_path;
void* library;
const Table<5>* plugin;
int mask;
void* world;
std::atomic<uint64_t> comms_made;
std::atomic<int64_t> streamed;
bool is_child;

int64_t now() { return std::chrono::steady_clock::now().time_since_epoch().count(); }

void load() {
  library = dlopen(library_path, RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) exit((fprintf(stderr, "%s\n", dlerror()), 2));
  plugin = static_cast<Table<5>*>(dlsym(library, "ncclProfiler_v5"));
}

void* new_comm() {
  void* context = nullptr;
  if (plugin->init(&context, ++comms_made, &mask, nullptr, 1, 2, 0, nullptr) != kSuccess || context == nullptr) abort();
  return context;
}

void* start(void* comm, Event type, Descriptor<5> event) {
  void* handle = nullptr;
  event.type = type;
  plugin->startEvent(comm, &handle, &event);
  return handle;
}

void stop(void* handle) {
  if (handle != nullptr) plugin->stopEvent(handle);
}

void* call(void* comm) {
  void* handle = start(comm, kCollApi, {.collApi = {"AllReduce", 2, "ncclFloat32"}});
  stop(handle);
  return handle;
}

void* hand_over(void* comm, void* call) {
  void* group = start(comm, kGroup, {});
  void* op = start(comm, kColl, {.parentObj = call, .coll = {{.func = "AllReduce", .nChannels = 2, .algo = "RING"}}});
  stop(op);
  stop(group);
  return op;
}

void* enqueue(void* comm) {
  void* group = start(comm, kGroupApi, {.groupApi = {false, 1}});
  void* op = hand_over(comm, call(comm));
  stop(group);
  return op;
}

// Each operation takes 10 ns on the GPU.
void report(void* comm, void* op, uint64_t stamp, uint8_t channels = 2, bool end = true) {
  for (uint8_t channel = 0; channel < channels; ++channel) {
    void* handle = start(comm, kKernelCh, {.parentObj = op, .kernelCh = {channel, stamp}});
    StateArgs<5> args{.kernelCh = {stamp + 10}};
    if (handle != nullptr && end) plugin->recordEventState(handle, kKernelChStop, &args);
    if (end) stop(handle);
  }
}

void all_reduces(void* comm, int64_t number) {
  for (int64_t i = 0; i < number; ++i) {
    void* op = enqueue(comm);
    report(comm, op, now());
  }
}

// Sends and receives that announce four channels and report one.
void pairs(int64_t number) {
  for (int64_t i = 0; i < number; ++i) {
    void* ops[2];
    const char* names[] = {"Send", "Recv"};
    void* group = start(world, kGroupApi, {.groupApi = {false, 2}});
    for (int side : {0, 1}) ops[side] = start(world, kP2pApi, {.p2pApi = {names[side], 2, "ncclFloat32"}});
    stop(start(world, kGroup, {}));
    for (int side : {0, 1})
      ops[side] =
          start(world, kP2p, {.parentObj = ops[side], .p2p = {{.func = names[side], .peer = 1, .nChannels = 4}}});
    stop(group);
    const int64_t stamp = now();
    for (void* op : ops) report(world, op, stamp, 1);
  }
}

// Two communicators, each with a launching thread and a polling thread. Finalizes them.
void on_four_threads(int64_t number) {
  const auto launch = [&] {
    void* comm = new_comm();
    std::vector<void*> ops(number);
    std::atomic<int64_t> launched = 0;
    std::thread poller([&] {
      for (int64_t i = 0; i < number; ++i) {
        while (launched <= i) std::this_thread::yield();
        report(comm, ops[i], now());
      }
    });
    for (void*& op : ops) {
      op = enqueue(comm);
      ++launched;
    }
    poller.join();
    plugin->finalize(comm);
  };
  std::thread other(launch);
  launch();
  other.join();
}

// As a non-blocking communicator does.
void launch_on_new_threads(int64_t number) {
  for (int64_t i = 0; i < number; ++i) {
    void* group = start(world, kGroupApi, {.groupApi = {false, 1}});
    void *handle = call(world), *op = nullptr;
    stop(group);
    std::thread([&] { op = hand_over(world, handle); }).join();
    report(world, op, now());
  }
}

// All are alive at once, each with a communicator of its own.
void on_many_threads(int64_t number) {
  std::barrier together(number);
  std::vector<std::jthread> threads;
  for (int64_t i = 0; i < number; ++i)
    threads.emplace_back([&, comm = new_comm()] {
      for (int round = 0; round < 2; ++round) {
        all_reduces(comm, 1);
        together.arrive_and_wait();
      }
    });
}

void many_comms(int64_t number) {
  std::vector<void*> comms(number);
  for (void*& comm : comms) all_reduces(comm = new_comm(), 1);
  for (void* comm : comms) plugin->finalize(comm);
}

// Each child uses the plugin and exits in the ordinary way. Returns how many failed.
int64_t fork_children(int64_t number) {
  int64_t failed = 0;
  for (int64_t i = 0; i < number; ++i) {
    const pid_t child = fork();
    if (child == 0) {
      is_child = true;
      close(STDIN_FILENO);
      all_reduces(world, 10);
      all_reduces(new_comm(), 10);
      plugin->finalize(world);
      exit(0);
    }
    int status = -1;
    waitpid(child, &status, 0);
    failed += status != 0;
  }
  return failed;
}

// Goes on through exit, as NCCL's threads do.
void stream_operations(int64_t pause_us) {
  std::thread([pause_us, comm = new_comm()] {
    for (;; ++streamed) {
      all_reduces(comm, 1);
      usleep(pause_us);
    }
  }).detach();
}

int64_t resident_kibibytes() {
  int64_t size = 0, resident = 0;
  std::ifstream("/proc/self/statm") >> size >> resident;
  return resident * getpagesize() / 1024;
}

void set_limit(decltype(RLIMIT_AS) resource, int64_t bytes) {
  const rlimit limit{static_cast<rlim_t>(bytes), RLIM_INFINITY};
  setrlimit(resource, &limit);
}

}  // namespace

// LeakSanitizer's check at exit takes locks that a parent's thread may have held at the fork.
extern "C" [[gnu::visibility("default")]] int __lsan_is_turned_off() { return is_child; }

int main(int argc, char** argv) {
  if (argc != 2) return fputs("usage: plugin-host PLUGIN\n", stderr), 2;
  library_path = argv[1];
  std::signal(SIGPIPE, SIG_DFL);
  std::signal(SIGXFSZ, SIG_DFL);
  using faulty_system::Disk;
  int64_t number = 0, answer = 0;
  const std::map<std::string, std::function<void()>> commands = {
      {"load", load},
      {"unload", [] { dlclose(library); }},
      {"init", [] { world = new_comm(); }},
      {"finalize", [] { plugin->finalize(world); }},
      {"flush", [] { plugin->finalize(new_comm()); }},
      {"ops", [&] { all_reduces(world, number); }},
      {"hang", [] { report(world, enqueue(world), now(), 2, false); }},
      {"enqueue",
       [&] {
         while (number-- > 0) enqueue(world);
       }},
      {"pairs", [&] { pairs(number); }},
      {"four_threads", [&] { on_four_threads(number); }},
      {"short_threads", [&] { launch_on_new_threads(number); }},
      {"many_threads", [&] { on_many_threads(number); }},
      {"comms", [&] { many_comms(number); }},
      {"fork", [&] { answer = fork_children(number); }},
      {"stream", [&] { stream_operations(number); }},
      {"streamed", [&] { answer = streamed; }},
      {"ops_at_exit", [] { atexit([] { all_reduces(world, 5); }); }},
      {"kernel_events", [&] { answer = (mask & kKernelCh) != 0; }},
      {"resident_kib", [&] { answer = resident_kibibytes(); }},
      {"file_size_limit", [&] { set_limit(RLIMIT_FSIZE, number); }},
      {"memory_limit", [&] { set_limit(RLIMIT_AS, number); }},
      {"shm_mib", [&] { faulty_system::shm_mebibytes = number; }},
      {"syncs", [&] { answer = faulty_system::syncs; }},
      {"blocked_writes", [&] { answer = faulty_system::blocked_writes; }},
      {"disk_good", [] { faulty_system::disk = Disk::kGood; }},
      {"disk_full", [] { faulty_system::disk = Disk::kFull; }},
      {"disk_nearly_full", [] { faulty_system::disk = Disk::kNearlyFull; }},
      {"disk_blocked", [] { faulty_system::disk = Disk::kBlocked; }},
  };
  for (std::string line, command; std::getline(std::cin, line); number = answer = 0) {
    std::istringstream(line) >> command >> number;
    commands.at(command)();
    std::cout << answer << '\n' << std::flush;
  }
}
