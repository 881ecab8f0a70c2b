// Writes to many files by turns, in bounded memory. An export has a file for each rank and gets a little for each in
// turn. Opening a file for each such piece would be slow, and a job may have more ranks than a process may open files.
#pragma once

#include <algorithm>
#include <deque>

#include "core/base/output_file.h"

namespace nccl_profiler {

class FolderBuffers {
 public:
  FolderBuffers(const OutputFolder& folder, size_t ranks)
      : folder_(folder), most_held_(std::max(kLeastInAll, ranks * kPerRank)) {}

  // Returns the file's number.
  size_t add(std::string name) {
    files_.push_back({std::move(name), {}});
    return files_.size() - 1;
  }

  void write(size_t file, std::string_view bytes) {
    files_[file].unwritten += bytes;
    held_ += bytes.size();
    if (files_[file].unwritten.size() > kMostPerFile) flush(files_[file]);
    if (held_ <= most_held_) return;
    // This frees at least half, and spares the files that get little an open for every few bytes.
    const size_t least_bytes = held_ / files_.size() / 2;
    for (File& each : files_)
      if (each.unwritten.size() >= least_bytes) flush(each);
  }

  void flush(size_t file) { flush(files_[file]); }
  void flush() {
    for (File& file : files_) flush(file);
  }

 private:
  static constexpr size_t kMostPerFile = 256 << 10;  // beside writing this much, opening the file costs little
  // The memory grows with the ranks. Otherwise the pieces would shrink, and the opens grow with the ranks squared.
  static constexpr size_t kLeastInAll = 64 << 20, kPerRank = 64 << 10;

  struct File {
    std::string name, unwritten;
  };

  void flush(File& file) {
    if (!file.unwritten.empty()) folder_.append(file.name, file.unwritten);
    held_ -= file.unwritten.size();
    std::string().swap(file.unwritten);
  }

  const OutputFolder& folder_;
  size_t most_held_;
  std::deque<File> files_;
  size_t held_ = 0;
};

}  // namespace nccl_profiler
