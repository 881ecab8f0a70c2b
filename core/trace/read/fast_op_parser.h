// A short cut for `op` and `pending` lines that stand exactly as the encoder wrote them, which nearly all do.
//
// A general parser must find each key and look it up. This one knows which key comes next and only checks that it is
// there, and it remembers the middle of a line, which repeats from call to call. On any surprise it gives up, and
// LineDecoder asks simdjson. test/bench/line_cost.cpp measures the gain. What the two passes do for every line stands
// in this header, so that it is compiled into their loops.
#pragma once

#include <cstddef>
#include <string_view>

#include "core/base/hash.h"
#include "core/trace/read/scanner.h"
#include "nccl_profiler/trace.h"

namespace nccl_profiler {

struct OpLineHead {
  bool pending = false;
  std::string_view src;
  int64_t order = kAbsent;
  int64_t seq = kAbsent;
  CommKey key;
  std::string_view rest;
};

// `text` must be followed by kLinePadding readable bytes.
bool parse_op_head(std::string_view text, OpLineHead& head);
// The text in `line` lasts until this thread reads another.
bool parse_op_line(const OpLineHead& head, OpLine& line);

// The same short cut for the other lines that a trace has many of.
bool parse_alive_line(std::string_view text, std::string_view& src, AliveLine& line);
bool parse_heartbeat_line(std::string_view text, std::string_view& src, HeartbeatLine& line);
bool parse_queued_line(std::string_view text, std::string_view& src, QueuedLine& line);

[[gnu::always_inline]] inline bool scan_order_and_seq(Scanner& scan, int64_t& order, int64_t& seq) {
  if (!scan.expect(R"(,"order":)")) return false;
  order = scan.digits();
  seq = scan.expect(R"(,"seq":)") ? scan.digits() : kAbsent;
  return scan.ok();
}

[[gnu::always_inline]] inline bool scan_comm(Scanner& scan, OpLineHead& head) {
  if (!scan.expect(R"(,"comm":"0x)")) return false;
  head.key = {scan.hex()};
  if (!scan.sees(R"(,"comm_rank":)")) [[unlikely]] {
    scan.number(R"(,"comm_n":)", head.key.comm_n);
    if (!scan.sees(R"(,"comm_rank":)")) return false;
  }
  head.rest = scan.rest();
  return scan.ok();
}

// Passes over the keys before `order`, if this is an `op` line of that writer.
[[gnu::always_inline]] inline bool skip_start_of_op(Scanner& scan, std::string_view src) {
  return scan.expect(R"({"type":"op","src":")") && scan.expect(src) && scan.expect("\"");
}

// parse_op_head for a reader who expects an `op` line of that writer. False for any other.
[[gnu::always_inline]] inline bool parse_op_head_of(std::string_view src, std::string_view text, OpLineHead& head) {
  Scanner scan(text);
  head.pending = false;
  head.src = src;
  return skip_start_of_op(scan, src) && scan_order_and_seq(scan, head.order, head.seq) && scan_comm(scan, head);
}

// Whether the line's last keys show that it has no time, or one under 0.1 s. False when in doubt.
[[gnu::always_inline]] inline bool is_brief_op(const OpLineHead& head) {
  constexpr size_t kLongestEnding = 160;  // more than all that is stripped below
  if (head.rest.size() < kLongestEnding) return false;
  BackScanner scan(head.rest);
  if (!scan.strip("}")) return false;
  if (!scan.strip_up_to_eight_digits()) {
    if (scan.strip(R"("unknown","untimed":"level_calls")") || scan.strip(R"("unknown","untimed":"old_nccl")"))
      return true;
    scan.strip(R"(,"repaired":true)");
    scan.strip(R"(,"partial":true)");
    if (scan.strip(R"(,"untimed":"early_end")")) scan.strip(R"(,"state":"unknown")");
    scan.strip(R"(,"timer":"cuda")");
    scan.strip_up_to_eight_digits();
  }
  if (scan.strip(R"(,"dur_ns":)")) [[likely]]
    return true;
  if (scan.strip(R"(,"launch_ns":)")) scan.strip_up_to_eight_digits();
  return scan.strip(R"(,"dur_ns":)") || scan.strip(R"(,"min_dur_ns":)");
}

inline constexpr size_t kShortestArguments = 32;

// For tables of the texts of calls' arguments. It takes in only their ends and their second 16 bytes, which hold what
// tells calls apart. A fixed number of steps costs less than a loop whose end the processor cannot foresee.
[[gnu::always_inline]] inline uint64_t hash_of_arguments(std::string_view arguments) {
  using Block [[gnu::vector_size(16)]] = uint64_t;
  constexpr ptrdiff_t kBlockBytes = sizeof(Block), kEndBlocks = 8;
  const auto block_at = [&](ptrdiff_t at) {
    Block block;
    memcpy(&block, arguments.data() + at, sizeof block);
    return block;
  };
  Block sum = block_at(kBlockBytes);
#pragma GCC unroll 8
  for (ptrdiff_t back = 1; back <= kEndBlocks; ++back)
    sum = sum + sum + block_at(std::max<ptrdiff_t>(std::ssize(arguments) - back * kBlockBytes, 0));
  const uint64_t hash = sum[0] + std::rotl<uint64_t>(sum[1], 29);
  return scatter_bits(hash ^ hash >> 32);
}

}  // namespace nccl_profiler
