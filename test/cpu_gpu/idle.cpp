#include "test/cpu_gpu/idle.h"

#include <linux/futex.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <ctime>
#include <utility>

#include "test/cpu_gpu/host.h"
#include "test/cpu_gpu/nccl_binary.h"

namespace cpu_gpu {
namespace {

Doorbell gpu_wrote;
std::atomic<bool> polling_paused{false}, poller_held{false};

// What the calling thread has seen since it last made progress.
struct Spin {
  uint32_t gpu_writes = 0;
  int64_t since_ns = 0;
  int64_t longest_sleep_ns = INT64_MAX;
  int socket = -1;
  int empty_reads = 0;
};
thread_local Spin spin;

int wait_for_gpu() {
  while (polling_paused) {
    poller_held = true;
    sleep_ns(1'000'000);
  }
  spin.empty_reads = 0;  // this thread serves more than one socket, so it must not sleep on one
  if (const uint32_t writes = gpu_wrote.rings(); writes != spin.gpu_writes || !spin.since_ns) {
    spin = {.gpu_writes = writes, .since_ns = true_now_ns()};
    return 0;
  }
  const int64_t limit = std::exchange(spin.longest_sleep_ns, INT64_MAX);
  gpu_wrote.wait(spin.gpu_writes, std::min(limit, poll_interval_ns(true_now_ns() - spin.since_ns)));
  return 0;
}

// Sleeps until the socket is readable once the thread has plainly nothing else to do.
void after_read(int socket, bool would_block) {
  constexpr int kPatience = 16;
  if (!would_block) {
    spin.empty_reads = 0;
    spin.since_ns = 0;
  } else if (++spin.empty_reads > kPatience) {
    const int64_t interval = socket == spin.socket ? std::min(spin.empty_reads, 400) * 5'000 : 20'000;
    const timespec timeout{0, interval};
    pollfd readable{socket, POLLIN, 0};
    ppoll(&readable, 1, &timeout, nullptr);
    errno = EAGAIN;
  }
  spin.socket = socket;
}

// From 2.31 a thread of its own polls the GPU's stamps, with sleeps of a few microseconds.
int sleep_or_wait_for_gpu(const timespec* duration, timespec* left) {
  return duration->tv_sec == 0 && duration->tv_nsec <= 20'000 ? wait_for_gpu() : nanosleep(duration, left);
}

ssize_t patient_recv(int socket, void* buffer, size_t size, int flags) {
  const ssize_t result = recv(socket, buffer, size, flags);
  after_read(socket, result < 0 && errno == EAGAIN);
  return result;
}

int patient_accept(int socket, sockaddr* address, socklen_t* size) {
  const int result = accept(socket, address, size);
  after_read(socket, result < 0 && errno == EAGAIN);
  return result;
}

}  // namespace

void Doorbell::ring() {
  ++rings_;
  syscall(SYS_futex, &rings_, FUTEX_WAKE, INT_MAX);
}

void Doorbell::wait(uint32_t seen, int64_t timeout_ns) {
  const timespec timeout{timeout_ns / 1'000'000'000, timeout_ns % 1'000'000'000};
  if (timeout_ns > 0) syscall(SYS_futex, &rings_, FUTEX_WAIT, seen, &timeout);
}

void wake_pollers() { gpu_wrote.ring(); }

void wake_poller_within(int64_t duration_ns) { spin.longest_sleep_ns = std::min(spin.longest_sleep_ns, duration_ns); }

int64_t poll_interval_ns(int64_t quiet_ns) { return std::clamp<int64_t>(quiet_ns / 8, 10'000, 2'000'000); }

void turn_spins_into_sleeps() {
  replace_import("sched_yield", reinterpret_cast<void*>(&wait_for_gpu));
  replace_import("nanosleep", reinterpret_cast<void*>(&sleep_or_wait_for_gpu));
  replace_import("recv", reinterpret_cast<void*>(&patient_recv));
  replace_import("accept", reinterpret_cast<void*>(&patient_accept));
}

// Holds NCCL's polling threads at their next idle moment, as a busy host would.
extern "C" void cpuGpuPausePolling(int paused) {
  poller_held = false;
  polling_paused = paused != 0;
}

extern "C" int cpuGpuPollerIsHeld() { return poller_held ? 1 : 0; }

}  // namespace cpu_gpu
