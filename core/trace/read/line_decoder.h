// Turns the text of a line into the record it stands for.
#pragma once

#include <memory>
#include <string>

#include "core/trace/read/line_reader.h"
#include "nccl_profiler/reader.h"

namespace nccl_profiler {

struct OpLineHead;

class LineDecoder {
 public:
  LineDecoder();
  ~LineDecoder();

  // Calls one of the visitor's functions, or none for a type that this release does not know.
  // Throws InputError, naming `file`, for a newer format version. `head` is the line's, if that is parsed already.
  void decode(const TextLine& line, const std::string& file, TraceVisitor& visitor, const OpLineHead* head = nullptr);

 private:
  struct Parser;
  std::unique_ptr<Parser> parser_;
};

// One for each thread, so that a thousand files need no more than the cores do.
LineDecoder& thread_decoder();
std::string& thread_buffer();

// Whether the line begins like this, such as {"type":"net", and no other line has been glued to it.
inline bool is_only_a(std::string_view beginning, std::string_view text) {
  return text.starts_with(beginning) && text.find(R"({"type":)", 1) == std::string_view::npos;
}
inline constexpr std::string_view kDigestBeginning = R"({"type":"digest")";

}  // namespace nccl_profiler
