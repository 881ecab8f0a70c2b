// The jobs in a folder of the plugin's traces.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "core/job/job.h"
#include "core/job/replay.h"

namespace nccl_profiler {

struct FolderOptions {
  // An operation that ran this long and ended just before its communicator was closed counts as aborted.
  int64_t stall_ns = 10'000'000'000;
  // The files are still growing: cursors wait a while for a pending operation, and a cut-off line is no damage.
  bool follow = false;
  Progress progress;
  // Told of damaged lines and unreadable files, with file and line; on any thread, one call at a time.
  std::function<void(std::string_view)> warn;
};

class TraceFolder {
 public:
  // `path` is a folder, searched with its subfolders, or one file. Throws InputError.
  explicit TraceFolder(const std::filesystem::path& path, FolderOptions options = {});
  ~TraceFolder();

  // Oldest first; empty if there is no trace. They read through this object, so it must outlive them.
  std::vector<Job>& jobs();

  // Reads what the files have gained, and updates the jobs in place. True if a rank or a communicator appeared:
  // then the jobs were built anew, and no Replay or cursor of the old ones may be used again, other than to destroy it.
  bool refresh();

 private:
  struct Contents;
  std::unique_ptr<Contents> contents_;
};

}  // namespace nccl_profiler
