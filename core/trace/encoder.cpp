#include "core/trace/encoder.h"

#include <charconv>

#include "core/trace/json_text.h"
#include "core/trace/operations.h"

namespace nccl_profiler {
namespace {

// One line under construction; it closes itself.
class Line {
 public:
  Line(std::string& out, std::string_view type, std::string_view src) : out_(out) {
    out_.append("{\"type\":\"").append(type).append("\",\"src\":\"").append(src).append("\"");
  }
  Line(const Line&) = delete;
  Line& operator=(const Line&) = delete;
  ~Line() { out_ += "}\n"; }

  Line& signed_number(std::string_view name, int64_t value) {
    char digits[24];
    key(name).append(digits, std::to_chars(digits, digits + sizeof digits, value).ptr);
    return *this;
  }
  Line& number(std::string_view name, int64_t value) { return value < 0 ? *this : signed_number(name, value); }
  Line& nonzero(std::string_view name, int64_t value) { return value == 0 ? *this : number(name, value); }
  Line& text(std::string_view name, std::string_view value) {
    if (!value.empty()) append_json_string(key(name), value);
    return *this;
  }
  Line& flag(std::string_view name, bool value) {
    if (value) key(name) += "true";
    return *this;
  }
  Line& hex(std::string_view name, uint64_t value) {
    key(name) += "\"0x";
    for (int shift = 60; shift >= 0; shift -= 4) out_ += "0123456789abcdef"[value >> shift & 15];
    out_ += '"';
    return *this;
  }
  Line& comm(const CommKey& key) { return hex("comm", key.comm).nonzero("comm_n", key.comm_n); }
  std::string& key(std::string_view name) { return out_.append(",\"").append(name).append("\":"); }

 private:
  std::string& out_;
};

}  // namespace

void Encoder::append(std::string& out, const HeaderLine& line) const {
  Line json(out, "header", src_);
  json.number("format", line.format).number("part", line.part).number("time_ns", line.time_ns);
  json.number("mono_ns", line.mono_ns).number("rank", line.rank).number("world_size", line.world_size);
  json.number("local_rank", line.local_rank).text("launcher", line.launcher).text("rendezvous", line.rendezvous);
  json.text("job", line.job).text("host", line.host).text("node", line.node).number("pid", line.pid);
  json.number("device", line.device).text("gpu_uuid", line.gpu_uuid).text("gpu_pci", line.gpu_pci);
  json.text("gpu_name", line.gpu_name).text("nccl_version", line.nccl_version).number("abi", line.abi);
  json.text("profiler_version", line.profiler_version).text("level", line.level);
  json.key("settings") += '{';
  for (const auto& [name, value] : line.settings) {
    if (out.back() != '{') out += ',';
    append_json_string(out, name);
    append_json_string(out += ':', value);
  }
  out += '}';
}

void Encoder::append(std::string& out, const CommLine& line) const {
  Line json(out, "comm", src_);
  json.comm(line.key).number("comm_rank", line.comm_rank).number("comm_size", line.comm_size);
  json.number("nodes", line.nodes).text("name", line.name).number("time_ns", line.time_ns);
  if (line.context != 0) json.hex("context", line.context);
}

void Encoder::append(std::string& out, const CommEndLine& line) const {
  Line(out, "comm_end", src_).comm(line.key).number("time_ns", line.time_ns);
}

void Encoder::append(std::string& out, const OpLine& line) const {
  constexpr std::string_view kTypes[] = {"op", "pending", "capture"};
  Line json(out, kTypes[static_cast<size_t>(line.type)], src_);
  json.number("order", line.order).number("seq", line.seq).comm(line.key);
  json.number("comm_rank", line.comm_rank).number("comm_size", line.comm_size).text("op", line.op);
  json.number("count", line.count).text("dtype", line.dtype).number("bytes", line.bytes);
  json.number("peer", line.peer).number("root", line.root).text("algo", line.algo).text("proto", line.proto);
  json.text("variant", line.variant).number("channels", line.channels).number("stream", line.stream);
  json.number("kernel", line.kernel).number("graph", line.graph);
  if (line.tag != 0) {
    char digits[24];
    json.key("tag").append(digits, std::to_chars(digits, digits + sizeof digits, line.tag).ptr);
  }
  json.number("call_ns", line.call_ns).number("start_ns", line.start_ns).number("dur_ns", line.dur_ns);
  if (line.state != State::kDone) json.text("state", state_name(line.state));
  json.text("untimed", line.untimed).flag("connecting", line.connecting);
  json.flag("partial", line.partial).flag("repaired", line.repaired);
  json.number("seen_start_ns", line.seen_start_ns).number("seen_end_ns", line.seen_end_ns);
  json.number("raw_start", line.raw_start).number("raw_end", line.raw_end);
}

void Encoder::append(std::string& out, const NetLine& line) const {
  Line json(out, "net", src_);
  json.number("order", line.order);
  if (line.context != 0) {
    json.hex("context", line.context);
  } else {
    json.comm(line.key);
  }
  json.number("peer", line.peer).number("channel", line.channel).text("dir", line.send ? "send" : "recv");
  json.number("bytes", line.bytes).number("steps", line.steps).nonzero("open_steps", line.open_steps);
  json.number("gpu_wait_ns", line.gpu_wait_ns).number("peer_wait_ns", line.peer_wait_ns);
  json.number("wire_ns", line.wire_ns).number("time_ns", line.time_ns).text("waiting", line.waiting);
}

void Encoder::append(std::string& out, const ClockLine& line) const {
  Line json(out, "clock", src_);
  json.number("time_ns", line.time_ns).number("gpu_ns", line.gpu_ns).number("mono_ns", line.mono_ns);
  json.number("unix_ns", line.unix_ns).signed_number("drift_ppb", line.drift_ppb).number("error_ns", line.error_ns);
}

void Encoder::append(std::string& out, const HeartbeatLine& line) const {
  Line json(out, line.end ? "end" : "heartbeat", src_);
  json.number("time_ns", line.time_ns).number("unix_ns", line.unix_ns).number("calls", line.calls);
}

void Encoder::append(std::string& out, const LostLine& line) const {
  Line json(out, "lost", src_);
  json.number("first_order", line.first_order).number("last_order", line.last_order).number("ops", line.ops);
  json.number("records", line.records).text("reason", line.reason).number("time_ns", line.time_ns);
}

void Encoder::append(std::string& out, const NoteLine& line) const {
  Line(out, "note", src_).text("code", line.code).text("message", line.message).number("time_ns", line.time_ns);
}

}  // namespace nccl_profiler
