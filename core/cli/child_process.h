// Runs a command as if this program were not in between.
#pragma once

#include <string>
#include <vector>

namespace nccl_profiler {

struct Ending {
  int code = 0;    // a shell's: 127 or 126 if it could not be started, 128 + N after signal N
  int signal = 0;  // the one that killed it
};

// Passes signals on until the command has ended.
Ending run_child(const std::vector<std::string>& command);

// Dies of the same signal, so that the caller sees what it would have seen; else returns the code.
int end_like(const Ending& ending);

}  // namespace nccl_profiler
