// Who this process is, as its launcher, the GPU driver and NCCL tell it.
#pragma once

#include <cstdint>
#include <string>

#include "nccl_profiler/trace.h"
#include "plugin/setup/settings.h"

namespace nccl_profiler {

struct Launcher {
  std::string name;
  int64_t rank = kAbsent;
  int64_t world_size = kAbsent;
  int64_t local_rank = kAbsent;
  int64_t local_size = kAbsent;
};

struct Gpu {
  int device = -1;
  std::string uuid, pci, name;
};

// Read at each communicator, since some launchers set their variables inside the running process.
Launcher read_launcher();

// The calling thread's GPU; empty if the program has not loaded the driver.
Gpu current_gpu();

// Such as 22809, from the library that holds `address`; 0 if unknown.
int nccl_version_at(const void* address);

uint64_t random_bits();

HeaderLine make_header(const Settings& settings, const Launcher& launcher, const Gpu& gpu, int abi, int nccl_version);

}  // namespace nccl_profiler
