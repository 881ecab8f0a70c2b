#include "test/cpu_gpu/idle.h"

#include <linux/futex.h>
#include <poll.h>
#include <sched.h>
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
std::atomic<bool> polling_paused{false};

// What the calling thread has seen since it last made progress.
struct Spin {
  uint32_t gpu_writes = 0;
  int64_t since_ns = 0;
  int64_t longest_sleep_ns = INT64_MAX;
  int socket = -1;
  int empty_reads = 0;
};
thread_local Spin spin;

bool should_sleep(const void* caller) {
  static const bool keep_spinning = setting("CPUGPU_SPIN", 0) != 0;
  return !keep_spinning && is_nccl_code(caller);
}

void wait_for_gpu() {
  while (polling_paused) sleep_ns(1'000'000);
  spin.empty_reads = 0;  // this thread serves more than one socket, so it must not sleep on one
  if (const uint32_t writes = gpu_wrote.rings(); writes != spin.gpu_writes || !spin.since_ns) {
    spin = {.gpu_writes = writes, .since_ns = true_now_ns()};
    return;
  }
  const int64_t limit = std::exchange(spin.longest_sleep_ns, INT64_MAX);
  gpu_wrote.wait(spin.gpu_writes, std::min(limit, poll_interval_ns(true_now_ns() - spin.since_ns)));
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

extern "C" {

// Holds NCCL's polling threads at their next idle moment, as a busy host would.
void cpuGpuPausePolling(int paused) { polling_paused = paused != 0; }

int sched_yield() noexcept {
  if (!should_sleep(__builtin_return_address(0))) return static_cast<int>(syscall(SYS_sched_yield));
  wait_for_gpu();
  return 0;
}

// From 2.31 a thread of its own polls the GPU's stamps, with sleeps of a few microseconds.
int nanosleep(const timespec* duration, timespec* left) {
  static auto* const real = hidden_function<int(const timespec*, timespec*)>("nanosleep");
  const bool is_poll = duration->tv_sec == 0 && duration->tv_nsec <= 20'000;
  if (!is_poll || !should_sleep(__builtin_return_address(0))) return real(duration, left);
  wait_for_gpu();
  return 0;
}

ssize_t recv(int socket, void* buffer, size_t size, int flags) {
  static auto* const real = hidden_function<ssize_t(int, void*, size_t, int)>("recv");
  const ssize_t result = real(socket, buffer, size, flags);
  if (should_sleep(__builtin_return_address(0))) after_read(socket, result < 0 && errno == EAGAIN);
  return result;
}

int accept(int socket, sockaddr* address, socklen_t* size) {
  static auto* const real = hidden_function<int(int, sockaddr*, socklen_t*)>("accept");
  const int result = real(socket, address, size);
  if (should_sleep(__builtin_return_address(0))) after_read(socket, result < 0 && errno == EAGAIN);
  return result;
}

}  // extern "C"
}  // namespace cpu_gpu
