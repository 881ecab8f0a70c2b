// Makes a WriterIndex of each process that wrote to one file, from the lines that the first pass reads.
//
// Nearly all lines are ordinary finished operations, and the index needs only their `order`. So only the first keys of
// those are read. A line is decoded whole if it may matter for more: it is unfinished or long, it comes far out of
// order, or its `seq` is one of the few that are sampled to align the hosts' clocks.
#pragma once

#include <functional>
#include <memory>

#include "core/load/damage_log.h"
#include "core/load/native/writer_index.h"

namespace nccl_profiler {

class LineIndexer {
 public:
  virtual ~LineIndexer() = default;

  // As LineReader::read.
  virtual bool read(LineReader& reader, size_t bytes, bool is_whole) = 0;
  // Reads up to the next `digest` line.
  virtual void read_segment(LineReader& reader) = 0;
  // Says that what has been read is only context, and that the operations begin at `rest`.
  virtual void skip_to(const Position& rest) = 0;
  // Brings the indices up to date with all that has been read. More may be read afterwards.
  virtual void settle(bool was_readable, int64_t read_unix_ns) = 0;
  virtual void for_each_writer(const std::function<void(WriterIndex&)>& visit) = 0;
};

// Digests stand in for the calls before `first_order`.
std::unique_ptr<LineIndexer> make_line_indexer(const SharedFile& file, int64_t first_order, DamageLog& damage);

}  // namespace nccl_profiler
