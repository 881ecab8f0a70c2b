// The variables that attach the plugin to a job, shared by `run` and `env`.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "core/cli/command.h"

namespace nccl_profiler {

// Launchers may start one `run` a rank. Only rank 0's then speaks, or reads the traces.
bool speaks_for_job();

class Attachment {
 public:
  std::vector<Flag> flags();

  // Names and values, built on this process's environment. Says what it changes of NCCL's own settings.
  std::vector<std::pair<std::string, std::string>> variables() const;
  // Absolute, so that ranks that change their working folder write to one place.
  std::string trace_folder() const;

 private:
  std::string dir_;
  std::string level_;
};

}  // namespace nccl_profiler
