#include "core/trace/read/line_decoder.h"

#include <simdjson.h>

#include <algorithm>

#include "core/trace/operations.h"
#include "core/trace/read/fast_op_parser.h"
#include "core/trace/read/line_keys.h"

namespace nccl_profiler {
namespace {

static_assert(kLinePadding >= simdjson::SIMDJSON_PADDING);

HeaderLine header_line(Keys& keys) {
  keys.require("format");
  return {.format = keys.number("format"),
          .part = keys.number("part", 0),
          .time_ns = keys.number("time_ns"),
          .mono_ns = keys.number("mono_ns"),
          .rank = keys.rank("rank"),
          .world_size = keys.rank("world_size"),
          .local_rank = keys.rank("local_rank"),
          .pid = keys.number("pid"),
          .device = keys.number("device"),
          .abi = keys.number("abi"),
          .launcher = keys.text("launcher"),
          .rendezvous = keys.text("rendezvous"),
          .job = keys.text("job"),
          .host = keys.text("host"),
          .node = keys.text("node"),
          .gpu_uuid = keys.text("gpu_uuid"),
          .gpu_pci = keys.text("gpu_pci"),
          .gpu_name = keys.text("gpu_name"),
          .nccl_version = keys.text("nccl_version"),
          .profiler_version = keys.text("profiler_version"),
          .level = keys.text("level"),
          .settings = keys.texts("settings"),
          .timer = keys.text("timer"),
          .python = keys.text("python"),
          .attempt = keys.number("attempt"),
          .pid_space = keys.text("pid_space"),
          .visible_devices = keys.text("visible_devices"),
          .driver = keys.text("driver"),
          .cuda_driver = keys.text("cuda_driver"),
          .network = keys.text("network"),
          .rdma_ports = keys.number("rdma_ports"),
          .rdma_gbps = keys.number("rdma_gbps"),
          .pid_start = keys.number("pid_start"),
          .journal_fd = keys.number("journal_fd"),
          .digests = keys.flag("digests")};
}

CommLine comm_line(Keys& keys) {
  keys.require("comm_rank");
  return {.key = keys.comm(),
          .comm_rank = keys.rank("comm_rank"),
          .comm_size = keys.rank("comm_size"),
          .nodes = keys.rank("nodes"),
          .time_ns = keys.number("time_ns"),
          .context = keys.hex("context"),
          .name = keys.text("name")};
}

OpLine op_line(Keys& keys, OpLine::Type type) {
  if (type != OpLine::Type::kCapture) keys.require("order");
  const std::string_view state = keys.word("state");
  const State usual = type == OpLine::Type::kPending ? State::kEnqueued : State::kDone;
  const auto raw = [&](std::string_view key) { return std::max(kAbsent, static_cast<int64_t>(keys.opaque(key, -1))); };
  return {.type = type,
          .state = state.empty() ? usual : parse_state(state).value_or(State::kUnknown),
          .connecting = keys.flag("connecting"),
          .partial = keys.flag("partial"),
          .repaired = keys.flag("repaired"),
          .key = keys.comm(),
          .order = keys.number("order"),
          .seq = keys.number("seq"),
          .comm_rank = keys.number("comm_rank"),
          .comm_size = keys.number("comm_size"),
          .count = keys.number("count"),
          .bytes = keys.number("bytes"),
          .peer = keys.number("peer"),
          .root = keys.number("root"),
          .channels = keys.number("channels"),
          .stream = keys.number("stream"),
          .kernel = keys.number("kernel"),
          .graph = keys.number("graph"),
          .call_ns = keys.number("call_ns"),
          .start_ns = keys.number("start_ns"),
          .dur_ns = keys.number("dur_ns"),
          .seen_start_ns = keys.number("seen_start_ns"),
          .seen_end_ns = keys.number("seen_end_ns"),
          .raw_start = raw("raw_start"),
          .raw_end = raw("raw_end"),
          .tag = keys.opaque("tag", 0),
          .op = keys.word("op"),
          .dtype = keys.word("dtype"),
          .algo = keys.word("algo"),
          .proto = keys.word("proto"),
          .variant = keys.word("variant"),
          .untimed = keys.word("untimed"),
          .min_dur_ns = keys.number("min_dur_ns"),
          .launch_ns = keys.number("launch_ns"),
          .timer = keys.word("timer"),
          .replays_unseen = keys.flag("replays_unseen"),
          .stack = keys.number("stack")};
}

FrameLine frame_line(Keys& keys) {
  keys.require("id");
  return {keys.number("id", kAbsent, kMostFrames - 1), keys.number("line"), keys.text("file"), keys.text("function")};
}

StackLine stack_line(Keys& keys) {
  keys.require("id");
  return {keys.number("id", kAbsent, kMostStacks - 1), keys.numbers("frames"), keys.text("thread"),
          keys.flag("truncated")};
}

NetLine net_line(Keys& keys) {
  const uint64_t context = keys.hex("context");
  return {.key = context == 0 ? CommKey{keys.hex("comm"), keys.number("comm_n", 0)} : CommKey{},
          .context = context,
          .order = keys.number("order"),
          .peer = keys.rank("peer"),
          .channel = keys.rank("channel"),
          .send = keys.word("dir") == "send",
          .bytes = keys.amount("bytes"),
          .steps = keys.amount("steps"),
          .open_steps = keys.amount("open_steps"),
          .gpu_wait_ns = keys.amount("gpu_wait_ns"),
          .peer_wait_ns = keys.amount("peer_wait_ns"),
          .wire_ns = keys.amount("wire_ns"),
          .time_ns = keys.number("time_ns"),
          .waiting = keys.word("waiting")};
}

ClockLine clock_line(Keys& keys) {
  return {keys.number("time_ns"),      static_cast<int64_t>(keys.opaque("gpu_ns", -1)),
          keys.number("mono_ns"),      keys.number("unix_ns"),
          keys.number("drift_ppb", 0), keys.number("error_ns")};
}

LostLine lost_line(Keys& keys) {
  return {keys.number("first_order"), keys.number("last_order"), keys.amount("ops"),
          keys.amount("records"),     keys.number("time_ns"),    keys.text("reason")};
}

CoverageLine coverage_line(Keys& keys) {
  keys.require("calls");
  return {keys.number("time_ns"), keys.number("calls"), keys.number("mask"),
          keys.text("level"),     keys.text("timer"),   keys.text("reason")};
}

FrameLine dumped_frame(Keys& keys) { return {kAbsent, keys.number("line"), keys.text("file"), keys.text("function")}; }

BriefCall listed_call(Keys& keys) {
  keys.require("op");
  keys.require("order");
  return {keys.comm(),          keys.number("order"), keys.number("seq"),     keys.number("count"),
          keys.rank("peer"),    keys.rank("root"),    keys.number("stream"),  keys.number("kernel"),
          keys.number("graph"), keys.number("stack"), keys.number("call_ns"), keys.text("op"),
          keys.text("dtype")};
}

SeriesDigest series_digest(Keys& keys) {
  return {listed_call(keys), keys.amount("calls"), keys.hex("hash"), keys.hex("sites"), keys.lists("stacks")};
}

DigestLine digest_line(Keys& keys) {
  keys.require("highest_order");
  return {keys.number("time_ns"),
          keys.number("unix_ns"),
          keys.amount("calls"),
          keys.number("highest_order"),
          keys.amount("longest_pause_ns"),
          {keys.number("alive_ns"), keys.number("every_ns", kAbsent, kLongestDuration)},
          keys.amount("alive_gap_ns"),
          keys.amount("line"),
          keys.number("offset"),
          keys.amount("previous_offset"),
          keys.amount("context_offset"),
          keys.objects("series", series_digest)};
}

std::string_view damage_of(const OpLine& line) {
  if (line.op.empty()) return "\"op\" is missing";
  if (line.comm_rank < 0) return "\"comm_rank\" is missing";
  if (std::max({line.comm_rank, line.comm_size, line.peer, line.root}) > kLargestRank) return "a rank is out of range";
  if (line.dur_ns > kLongestDuration) return "\"dur_ns\" is out of range";
  if (line.min_dur_ns > kLongestDuration) return "\"min_dur_ns\" is out of range";
  return {};
}

}  // namespace

struct LineDecoder::Parser {
  simdjson::dom::parser json;
  OpLine fast_line;
  std::string damage;

  // False if the line is not as the plugin writes it.
  bool decode_op(const OpLineHead& head, TraceVisitor& visitor) {
    if (!parse_op_line(head, fast_line)) return false;
    if (const std::string_view cause = damage_of(fast_line); cause.empty()) {
      visitor.on_op(head.src, fast_line);
    } else {
      damage = cause;
    }
    return true;
  }

  // False if the text is not a whole JSON object.
  bool decode(std::string_view text, const std::string& file, TraceVisitor& visitor) {
    OpLineHead head;
    if (parse_op_head(text, head) && decode_op(head, visitor)) return true;
    if (AliveLine alive; parse_alive_line(text, head.src = {}, alive)) return visitor.on_alive(head.src, alive), true;
    if (HeartbeatLine beat; parse_heartbeat_line(text, head.src = {}, beat))
      return visitor.on_heartbeat(head.src, beat), true;
    if (QueuedLine queued; parse_queued_line(text, head.src = {}, queued))
      return visitor.on_queued(head.src, queued), true;
    simdjson::dom::object object;
    if (json.parse(text.data(), text.size(), false).get(object) != simdjson::SUCCESS) return false;
    Keys keys(object);
    visit(keys, file, visitor);
    return true;
  }

  void visit(Keys& keys, const std::string& file, TraceVisitor& visitor) {
    keys.require("type");
    const std::string_view type = keys.word("type"), src = keys.word("src");
    damage = keys.damage();
    const auto give = [&]<typename Line>(void (TraceVisitor::*handler)(std::string_view, const Line&),
                                         const Line& line) {
      keys.require("src");
      damage = keys.damage();
      if constexpr (std::is_same_v<Line, OpLine>)
        if (damage.empty()) damage = damage_of(line);
      if (damage.empty()) (visitor.*handler)(src, line);
    };
    if (type == "op") return give(&TraceVisitor::on_op, op_line(keys, OpLine::Type::kOp));
    if (type == "pending") return give(&TraceVisitor::on_op, op_line(keys, OpLine::Type::kPending));
    if (type == "capture") return give(&TraceVisitor::on_op, op_line(keys, OpLine::Type::kCapture));
    if (type == "net") return give(&TraceVisitor::on_net, net_line(keys));
    if (type == "frame") return give(&TraceVisitor::on_frame, frame_line(keys));
    if (type == "stack") return give(&TraceVisitor::on_stack, stack_line(keys));
    if (type == "clock") return give(&TraceVisitor::on_clock, clock_line(keys));
    if (type == "comm") return give(&TraceVisitor::on_comm, comm_line(keys));
    if (type == "comm_end") return give(&TraceVisitor::on_comm_end, CommEndLine{keys.comm(), keys.number("time_ns")});
    if (type == "lost") return give(&TraceVisitor::on_lost, lost_line(keys));
    if (type == "coverage") return give(&TraceVisitor::on_coverage, coverage_line(keys));
    if (type == "digest") return give(&TraceVisitor::on_digest, digest_line(keys));
    if (type == "queued")
      return give(&TraceVisitor::on_queued, QueuedLine{keys.number("time_ns"), keys.objects("newest", listed_call)});
    if (type == "note")
      return give(&TraceVisitor::on_note,
                  NoteLine{keys.number("time_ns"), keys.text("code"), keys.text("message"), keys.number("hung_ns")});
    if (type == "heartbeat" || type == "end") {
      return give(&TraceVisitor::on_heartbeat,
                  HeartbeatLine{type == "end", keys.number("time_ns"), keys.number("unix_ns"), keys.number("calls"),
                                keys.number("status"), keys.number("oldest_queued")});
    }
    if (type == "alive")
      return give(&TraceVisitor::on_alive,
                  AliveLine{keys.number("time_ns"), keys.number("every_ns", kAbsent, kLongestDuration)});
    if (type == "watcher" || type == "death")
      return give(&TraceVisitor::on_watch, WatchLine{type == "death", keys.number("time_ns"), keys.number("calls")});
    if (type == "dump")
      return give(&TraceVisitor::on_dump,
                  DumpLine{keys.number("time_ns"), keys.number("calls"), keys.text("thread"), keys.flag("main"),
                           keys.flag("native"), keys.objects("frames", dumped_frame)});
    if (type == "health")
      return give(&TraceVisitor::on_health,
                  HealthLine{keys.number("time_ns"), keys.text("device"), keys.readings("readings")});
    if (type != "header") return;
    if (const int64_t format = keys.number("format"); format > kFormatVersion && !src.empty()) {
      throw InputError(file + ": the trace has format version " + std::to_string(format) +
                       ", and this release reads up to " + std::to_string(kFormatVersion) + ". Upgrade nccl-profiler.");
    }
    give(&TraceVisitor::on_header, header_line(keys));
  }
};

LineDecoder::LineDecoder() : parser_(std::make_unique<Parser>()) {}
LineDecoder::~LineDecoder() = default;

LineDecoder& thread_decoder() {
  thread_local LineDecoder decoder;
  return decoder;
}

std::string& thread_buffer() {
  thread_local std::string buffer;
  return buffer;
}

void LineDecoder::decode(const TextLine& line, const std::string& file, TraceVisitor& visitor, const OpLineHead* head) {
  parser_->damage.clear();
  if ((head == nullptr || !parser_->decode_op(*head, visitor)) && !parser_->decode(line.text, file, visitor)) {
    // Where files were concatenated, a whole line may follow a cut-off one.
    const size_t inner = line.text.rfind(R"({"type":")");
    if (inner != 0 && inner != std::string_view::npos) parser_->decode(line.text.substr(inner), file, visitor);
    if (!line.cut_off) parser_->damage = "not a whole JSON object";
  }
  if (!parser_->damage.empty()) visitor.on_damage(line.start.line, parser_->damage);
}

}  // namespace nccl_profiler
