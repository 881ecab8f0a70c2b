// A file that is opened once for all who read it, because an open can take milliseconds on NFS or Lustre.
//
// A job can have more files than a process may have open. Those beyond half of that limit are opened for each read.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <string>

#include "nccl_profiler/error.h"

namespace nccl_profiler {

// The system refused a read. No byte is lost by that, so a later read may go on.
struct ReadError : InputError {
  ReadError(const std::string& path, int code);
  int code;  // an errno
};

class InputFile {
 public:
  explicit InputFile(std::string path) : path_(std::move(path)) {}
  ~InputFile() { close(); }

  // Prepares the process to keep this many open, and raises its limit if need be.
  static void make_room_for(size_t files);

  // Fills `out` unless the file ends first. Both are thread-safe, and throw ReadError.
  size_t read(uint64_t offset, char* out, size_t size);
  uint64_t size();
  // On a shared file system, only a new open is sure to show what another host has added. Nobody may be reading.
  void close();

  // From now on it seems to end there, however it grows. Nobody may be reading.
  void end_at(uint64_t size) { end_ = size; }

  const std::string& path() const { return path_; }

 private:
  template <typename Use>
  auto with_descriptor(Use use);

  const std::string path_;
  std::mutex mutex_;
  int descriptor_ = -1;
  uint64_t end_ = UINT64_MAX;
};

using SharedFile = std::shared_ptr<InputFile>;

}  // namespace nccl_profiler
