// The first pass over one file. It reads the parts that a ReadPlan names, also as the file grows, into a LineIndexer.
#pragma once

#include <memory>
#include <string>

#include "core/load/damage_log.h"
#include "core/load/native/digest_chain.h"
#include "core/load/native/line_indexer.h"

namespace nccl_profiler {

class FileScan {
 public:
  FileScan(std::string path, DamageLog& damage);

  const SharedFile& file() const { return file_; }
  // Forgets what has been read. The next scan follows this plan, and ends where a whole scan did before. Otherwise the
  // ranks of a running job that are not read again would seem to have fallen silent.
  void begin_anew(ReadPlan plan);
  // Reads on from where the last call stopped. A file that is no trace is left after its first lines.
  // Unless `is_whole`, a last line without its newline is kept for the next call.
  void scan(bool is_whole);
  void for_each_writer(const std::function<void(WriterIndex&)>& visit);

 private:
  bool read_new_lines(bool is_whole);

  SharedFile file_;
  ReadPlan plan_;
  DamageLog& damage_;
  bool foreign_ = false;
  int64_t read_unix_ns_ = INT64_MAX;
  std::unique_ptr<LineReader> reader_;
  std::unique_ptr<LineIndexer> indexer_;
};

}  // namespace nccl_profiler
