// Credits network transfers to the ranks that own them, whichever process carried them.
#pragma once

#include <vector>

#include "core/job/damage_log.h"
#include "core/job/placement.h"

namespace nccl_profiler {

// Sets the job's links and stuck transfers, and each rank's `read_transfers`, which goes on using the arguments.
void attach_transfers(Job& job, const std::vector<const Placement*>& placements, DamageLog& damage);

}  // namespace nccl_profiler
