// The DIR and --job arguments that the analysing commands share.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/cli/command.h"
#include "core/job/trace_folder.h"

namespace nccl_profiler {

class Input {
 public:
  // The shared flags, followed by the command's own.
  std::vector<Flag> flags(const std::vector<Flag>& own);

  // The job that --job names, else the newest. Says so where there are several, prints the warnings about
  // the input, and throws InputError where there is no job.
  Job& newest_job(FolderOptions options = {});
  // The same, but without --job all live jobs, if there are any.
  std::vector<Job*> live_jobs(FolderOptions options = {});

  const std::string& path() const { return path_; }

 private:
  std::vector<Job*> select(FolderOptions options, bool all_live);

  std::string path_;
  std::string job_;
  std::unique_ptr<TraceFolder> folder_;
};

// Of `jobs`, oldest first and not empty: the newest that `wanted` names by id or name, else the newest or,
// with `all_live`, all live ones. Throws InputError if `wanted` names none.
std::vector<Job*> choose_jobs(std::vector<Job>& jobs, const std::string& wanted, bool all_live);

}  // namespace nccl_profiler
