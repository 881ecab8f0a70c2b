// NCCL waits by spinning on sockets and on the GPU's memory, which suits a core per thread. With more ranks than cores
// the spinners starve the threads that they wait for, so the stand-in turns those spins into short sleeps.
#pragma once

#include <atomic>
#include <cstdint>

namespace cpu_gpu {

// A counter that threads sleep on. It works across processes where it lies in shared memory.
class Doorbell {
 public:
  uint32_t rings() const { return rings_; }
  void ring();
  // Returns once the bell has rung more than `seen` times, or after the timeout.
  void wait(uint32_t seen, int64_t timeout_ns);

 private:
  std::atomic<uint32_t> rings_{0};
};

void turn_spins_into_sleeps();

// Tells NCCL's polling threads that the GPU has written something.
void wake_pollers();

// Keeps the calling thread's next sleep from lasting longer than this.
void wake_poller_within(int64_t duration_ns);

// How long to sleep between two looks at something that last changed `quiet_ns` ago.
int64_t poll_interval_ns(int64_t quiet_ns);

}  // namespace cpu_gpu
