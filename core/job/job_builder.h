// Builds the model of one job from what the first pass learnt about its writers.
#pragma once

#include <map>
#include <string>

#include "core/job/damage_log.h"
#include "core/job/job_grouping.h"
#include "core/job/placement.h"
#include "core/job/trace_folder.h"

namespace nccl_profiler {

// Fills in the writers' entries of `placements`, by `src`. The job goes on using those and `damage`.
Job build_job(const WriterGroup& group, const FolderOptions& options, std::map<std::string, Placement>& placements,
              DamageLog& damage);

}  // namespace nccl_profiler
