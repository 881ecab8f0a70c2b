#include <cstdlib>

#include "core/cli/attachment.h"
#include "core/cli/child_process.h"

namespace nccl_profiler {
namespace {

class RunCommand : public Command {
 public:
  std::vector<Flag> flags() override {
    std::vector<Flag> all = attachment_.flags();
    all.push_back(
        {.names = "COMMAND", .target = &command_, .help = "The job's command line, after --", .required = true});
    return all;
  }

  int run() override {
    for (const auto& [name, value] : attachment_.variables()) setenv(name.c_str(), value.c_str(), 1);
    setenv("NCCL_PROFILER_DIR", attachment_.trace_folder().c_str(), 1);
    return end_like(run_child(command_));
  }

 private:
  Attachment attachment_;
  std::vector<std::string> command_;
};

const bool kRegistered =
    register_command<RunCommand>({.position = 10,
                                  .name = "run",
                                  .summary = "Run a command with the plugin attached",
                                  .examples = {"run -- torchrun --nproc-per-node 8 train.py",
                                               "run --dir /scratch/traces --level network -- ./job"}});

}  // namespace
}  // namespace nccl_profiler
