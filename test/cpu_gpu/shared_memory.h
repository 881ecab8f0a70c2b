// NCCL's files in /dev/shm. The stand-in keeps them sparse, so jobs are cheap and fit in a container's 64 MiB.
#pragma once

namespace cpu_gpu {

void take_over_shared_memory();

}  // namespace cpu_gpu
