// The shortest cut of all, for a reader who remembers what the arguments of a call stand for. It takes the line of an
// operation that finished with a time and has nothing else to say, and reads only the numbers at its two ends.
#pragma once

#include <tuple>
#include <utility>

#include "core/trace/read/fast_op_parser.h"

namespace nccl_profiler {

struct PlainOpLine {
  std::string_view arguments;  // from `comm` to `stream`; not checked, and at least kShortestArguments long
  int64_t order = kAbsent, seq = kAbsent, kernel = kAbsent, graph = kAbsent, stack = kAbsent;
  int64_t call_ns = kAbsent, start_ns = kAbsent, dur_ns = kAbsent;

  bool has_numbers_of(const OpLine& line) const {
    return std::tie(order, seq, kernel, graph, stack, call_ns, start_ns, dur_ns) ==
           std::tie(line.order, line.seq, line.kernel, line.graph, line.stack, line.call_ns, line.start_ns,
                    line.dur_ns);
  }
};

class PlainOpParser {
 public:
  // False unless the line is plain and of that writer. `text` must be followed by kLinePadding readable bytes.
  [[gnu::always_inline]] bool parse(std::string_view text, std::string_view src, PlainOpLine& line) {
    constexpr size_t kLongestEnding = 176;  // more than all that is stripped below
    Scanner head(text);
    if (text.size() < kLongestEnding || !skip_start_of_op(head, src) || !scan_order_and_seq(head, line.order, line.seq))
        [[unlikely]]
      return false;
    BackScanner tail(text);
    tail.require("}");
    line.dur_ns = tail.number();
    tail.require(R"(,"dur_ns":)");
    if (!tail.ok()) [[unlikely]]
      return false;
    line.start_ns = tail.time(start_);
    tail.require(R"(,"start_ns":)");
    line.call_ns = tail.time(call_);
    tail.require(R"(,"call_ns":)");
    line.graph = line.stack = kAbsent;
    line.kernel = tail.number();
    if (tail.strip(R"(,"stack":)")) line.stack = std::exchange(line.kernel, tail.number());
    if (tail.strip(R"(,"graph":)")) line.graph = std::exchange(line.kernel, tail.number());
    tail.require(R"(,"kernel":)");
    const char* first = head.rest().data();
    if (!tail.ok() || tail.position() < first + kShortestArguments) [[unlikely]]
      return false;
    line.arguments = {first, tail.position()};
    return true;
  }

 private:
  BackScanner::KnownTime call_, start_;
};

}  // namespace nccl_profiler
