// The plugin's life in a process: set-up at the first communicator, fork, and exit.
#pragma once

#include <atomic>
#include <cstdint>

namespace nccl_profiler {

class Recorder;

// Null before the first communicator, if set-up failed, and in a forked child.
[[gnu::visibility("hidden")]] extern std::atomic<Recorder*> active_recorder;

// What `init` tells; before ABI v4, only the version.
struct CommInit {
  int abi = 0;
  uint64_t id = 0;
  const char* name = nullptr;
  int nodes = -1;
  int size = -1;
  int rank = -1;
};

// Sets NCCL's activation mask and returns the context, which is never 0.
uint64_t open_communicator(const CommInit& init, int* mask) noexcept;

// Returns once the communicator's lines are written, or the disk has taken too long.
void close_communicator(uint64_t context) noexcept;

}  // namespace nccl_profiler
