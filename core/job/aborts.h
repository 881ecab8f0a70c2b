// Finds the hangs that an abort ended. NCCL reports them as operations that finished, and an abort as a destroy.
#pragma once

#include <map>

#include "core/job/job_grouping.h"
#include "core/job/placement.h"

namespace nccl_profiler {

// For each aborted seat, the time on its host's clock from which operations ended by the abort.
std::map<const CommIndex*, int64_t> find_aborts(const WriterGroup& group,
                                                const std::map<std::string, Placement>& placements, int64_t stall_ns);

}  // namespace nccl_profiler
