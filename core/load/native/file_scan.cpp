#include "core/load/native/file_scan.h"

#include <utility>

#include "core/load/native/file_kind.h"
#include "core/load/native/range_reader.h"

namespace nccl_profiler {

FileScan::FileScan(std::string path, DamageLog& damage)
    : file_(std::make_shared<InputFile>(std::move(path))), damage_(damage) {}

void FileScan::begin_anew(ReadPlan plan) {
  plan_ = std::move(plan);
  reader_.reset();
  if (indexer_) indexer_ = make_line_indexer(file_, plan_.first_order, damage_);
}

void FileScan::scan(bool is_whole) {
  if (foreign_) return;
  if (indexer_) {
    if (!is_whole) file_->close();
  } else {
    const FileKind kind = kind_of_file(file_, damage_);
    foreign_ = kind == FileKind::kForeign;
    if (kind != FileKind::kTrace) return file_->close();
    indexer_ = make_line_indexer(file_, plan_.first_order, damage_);
  }
  const bool readable = read_new_lines(is_whole);
  if (is_whole && readable) file_->end_at(reader_->source().file_offset());
  read_unix_ns_ = std::min(unix_now_ns(), is_whole ? read_unix_ns_ : INT64_MAX);
  indexer_->settle(readable, read_unix_ns_);
  if (is_whole) reader_.reset();
}

// After a read error, the next scan goes on from the same place.
bool FileScan::read_new_lines(bool is_whole) try {
  if (!reader_) {
    for (const Position& start : plan_.context) {
      LineReader segment(file_, start);
      indexer_->read_segment(segment);
    }
    reader_ = std::make_unique<LineReader>(file_, plan_.rest);
    if (!plan_.context.empty()) indexer_->skip_to(plan_.rest);
  }
  while (indexer_->read(*reader_, kChunkBytes, is_whole)) {
  }
  return true;
} catch (const ReadError& error) {
  damage_.report(error.what());
  return false;
}

void FileScan::for_each_writer(const std::function<void(WriterIndex&)>& visit) {
  if (indexer_) indexer_->for_each_writer(visit);
}

}  // namespace nccl_profiler
