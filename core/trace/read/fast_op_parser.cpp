#include "core/trace/read/fast_op_parser.h"

#include <array>
#include <cstring>
#include <memory>

#include "core/trace/operations.h"
#include "core/trace/read/line_reader.h"

namespace nccl_profiler {
namespace {

// Reads the keys from `comm_rank` to `stream` into a blank line. Returns their length; 0 on a surprise.
size_t scan_call(std::string_view text, OpLine& line) {
  line = {};
  Scanner scan(text);
  scan.number(R"(,"comm_rank":)", line.comm_rank);
  scan.number(R"(,"comm_size":)", line.comm_size);
  scan.word(R"(,"op":")", line.op);
  scan.number(R"(,"count":)", line.count);
  scan.word(R"(,"dtype":")", line.dtype);
  scan.number(R"(,"bytes":)", line.bytes);
  scan.number(R"(,"peer":)", line.peer);
  scan.number(R"(,"root":)", line.root);
  scan.word(R"(,"algo":")", line.algo);
  scan.word(R"(,"proto":")", line.proto);
  scan.word(R"(,"variant":")", line.variant);
  scan.number(R"(,"channels":)", line.channels);
  scan.number(R"(,"stream":)", line.stream);
  return scan.ok() ? text.size() - scan.rest().size() : 0;
}

// The same, from memory where it can: a job makes the same few calls over and over.
size_t read_call(std::string_view text, OpLine& line) {
  struct Known {
    size_t size = 0;
    char text[256 + kLinePadding] = {};
    OpLine line;
  };
  constexpr int kSlotBits = 7;
  thread_local const auto known = std::make_unique<std::array<Known, 1 << kSlotBits>>();
  // In most lines the first k after that of "comm_rank" begins "kernel".
  const size_t size = text.find('k', std::size(R"(,"comm_rank")")) - 2;
  if (size < kShortestArguments || size > sizeof(Known::text) - kLinePadding || text[size] != ',')
    return scan_call(text, line);
  Known& slot = (*known)[hash_of_arguments(text.substr(0, size)) >> (64 - kSlotBits)];
  if (slot.size != size || memcmp(slot.text, text.data(), size) != 0) {
    memcpy(slot.text, text.data(), size + 1);
    slot.size = scan_call({slot.text, size}, slot.line) == size ? size : 0;
    if (slot.size == 0) return scan_call(text, line);
  }
  line = slot.line;
  return size;
}

// Reads the keys with which a sign of life begins. False if the line is of another type, or names no writer.
template <size_t N>
bool scan_type_and_time(Scanner& scan, const char (&beginning)[N], std::string_view& src, int64_t& time_ns) {
  if (!scan.skip(beginning)) return false;
  scan.word(R"(,"src":")", src);
  scan.number(R"(,"time_ns":)", time_ns);
  return !src.empty();
}

bool scan_end(Scanner& scan) { return scan.skip("}") && scan.ok() && scan.rest().empty(); }

}  // namespace

bool parse_op_head(std::string_view text, OpLineHead& head) {
  Scanner scan(text);
  head.pending = !scan.skip(R"({"type":"op")");
  if (head.pending && !scan.skip(R"({"type":"pending")")) return false;
  head.src = {};
  scan.word(R"(,"src":")", head.src);
  return !head.src.empty() && scan_order_and_seq(scan, head.order, head.seq) && scan_comm(scan, head);
}

bool parse_op_line(const OpLineHead& head, OpLine& line) {
  const size_t call_size = read_call(head.rest, line);
  if (call_size == 0) return false;
  line.type = head.pending ? OpLine::Type::kPending : OpLine::Type::kOp;
  line.state = head.pending ? State::kEnqueued : State::kDone;
  line.key = head.key;
  line.order = head.order;
  line.seq = head.seq;
  Scanner scan(head.rest.substr(call_size));
  scan.number(R"(,"kernel":)", line.kernel);
  scan.number(R"(,"graph":)", line.graph);
  scan.number(R"(,"stack":)", line.stack);
  if (scan.skip(R"(,"tag":)")) line.tag = scan.any_number();
  scan.number(R"(,"call_ns":)", line.call_ns);
  scan.number(R"(,"start_ns":)", line.start_ns);
  scan.number(R"(,"dur_ns":)", line.dur_ns);
  if (!scan.skip("}")) {
    scan.number(R"(,"min_dur_ns":)", line.min_dur_ns);
    scan.number(R"(,"launch_ns":)", line.launch_ns);
    scan.word(R"(,"timer":")", line.timer);
    std::string_view state = state_name(line.state);
    scan.word(R"(,"state":")", state);
    line.state = parse_state(state).value_or(State::kUnknown);
    scan.word(R"(,"untimed":")", line.untimed);
    line.connecting = scan.skip(R"(,"connecting":true)");
    line.partial = scan.skip(R"(,"partial":true)");
    line.repaired = scan.skip(R"(,"repaired":true)");
    scan.number(R"(,"seen_start_ns":)", line.seen_start_ns);
    scan.number(R"(,"seen_end_ns":)", line.seen_end_ns);
    scan.number(R"(,"raw_start":)", line.raw_start);
    scan.number(R"(,"raw_end":)", line.raw_end);
    if (!scan.skip("}")) return false;
  }
  return scan.ok() && scan.rest().empty();
}

bool parse_alive_line(std::string_view text, std::string_view& src, AliveLine& line) {
  Scanner scan(text);
  if (!scan_type_and_time(scan, R"({"type":"alive")", src, line.time_ns)) return false;
  scan.number(R"(,"every_ns":)", line.every_ns);
  return scan_end(scan) && line.every_ns <= kLongestDuration;
}

bool parse_heartbeat_line(std::string_view text, std::string_view& src, HeartbeatLine& line) {
  Scanner scan(text);
  if (!scan_type_and_time(scan, R"({"type":"heartbeat")", src, line.time_ns)) return false;
  scan.number(R"(,"unix_ns":)", line.unix_ns);
  scan.number(R"(,"calls":)", line.calls);
  scan.number(R"(,"oldest_queued":)", line.oldest_queued);
  return scan_end(scan);
}

bool parse_queued_line(std::string_view text, std::string_view& src, QueuedLine& line) {
  Scanner scan(text);
  if (!scan_type_and_time(scan, R"({"type":"queued")", src, line.time_ns)) return false;
  line.newest.clear();
  for (bool more = scan.skip(R"(,"newest":[)"); more; more = scan.ok() && scan.skip(",")) {
    BriefCall& call = line.newest.emplace_back();
    std::string_view op, dtype;
    scan.word(R"({"op":")", op);
    if (!scan.skip(R"(,"comm":"0x)")) return false;
    call.key.comm = scan.hex();
    scan.number(R"(,"comm_n":)", call.key.comm_n);
    scan.number(R"(,"order":)", call.order);
    scan.number(R"(,"seq":)", call.seq);
    scan.number(R"(,"count":)", call.count);
    scan.word(R"(,"dtype":")", dtype);
    scan.number(R"(,"peer":)", call.peer);
    scan.number(R"(,"root":)", call.root);
    scan.number(R"(,"stream":)", call.stream);
    scan.number(R"(,"kernel":)", call.kernel);
    scan.number(R"(,"graph":)", call.graph);
    scan.number(R"(,"stack":)", call.stack);
    scan.number(R"(,"call_ns":)", call.call_ns);
    if (!scan.skip("}") || !scan.ok() || op.empty() || call.order < 0 || std::max(call.peer, call.root) > kLargestRank)
      return false;
    call.op = op;
    call.dtype = dtype;
  }
  return !line.newest.empty() && scan.skip("]") && scan_end(scan);
}

}  // namespace nccl_profiler
