#include "core/trace/encoder.h"

#include <array>
#include <bit>
#include <cstring>

#include "core/base/json_text.h"
#include "core/trace/operations.h"

namespace nccl_profiler {
namespace {

// Bytes that stand for themselves in a JSON string.
constexpr auto kPlain = [] {
  std::array<bool, 256> table{};
  for (int byte = ' '; byte < 0x7f; ++byte) table[byte] = byte != '"' && byte != '\\' && byte != '<';
  return table;
}();

// Holds every key and number of the longest line, and its short texts.
using Scratch = char[2560];
constexpr size_t kShortText = 64, kShortRaw = 512;

static_assert(std::endian::native == std::endian::little);

// The digits of a number below 10^8, one in each byte. It is split into fours, pairs and ones, side by side.
[[gnu::always_inline]] constexpr uint64_t spread_digits(uint64_t value) {
  const uint64_t fours = value / 10'000 | value % 10'000 << 32;
  const uint64_t hundreds = fours * 10'486 >> 20 & 0x0000007f0000007f;
  const uint64_t pairs = hundreds | (fours - 100 * hundreds) << 16;
  const uint64_t tens = pairs * 103 >> 10 & 0x000f000f000f000f;
  return tens | (pairs - 10 * tens) << 8;
}

constexpr uint64_t kBlock = 100'000'000, kZeros = 0x3030303030303030;

[[gnu::always_inline]] inline char* put_block(char* at, uint64_t value, bool with_leading_zeros) {
  const uint64_t digits = spread_digits(value);
  const int left_out = with_leading_zeros ? 0 : std::countr_zero(digits) / 8;
  const uint64_t text = (digits | kZeros) >> 8 * left_out;
  memcpy(at, &text, sizeof text);
  return at + sizeof text - left_out;
}

char* put_long_number(char* at, uint64_t value) {
  const uint64_t high = value / (kBlock * kBlock), middle = value / kBlock % kBlock;
  if (high >= 100 && high < 1000) [[likely]] {  // as in every time since 2001
    *at++ = static_cast<char>('0' + high / 100);
    *at++ = static_cast<char>('0' + high / 10 % 10);
    *at++ = static_cast<char>('0' + high % 10);
    return put_block(put_block(at, middle, true), value % kBlock, true);
  }
  if (high > 0) at = put_block(at, high, false);
  return put_block(put_block(at, middle, high > 0), value % kBlock, true);
}

// Numbers are most of the work of writing a line, and std::to_chars takes their digits one pair after another. This may
// write up to 7 bytes past the number's end.
[[gnu::always_inline]] inline char* put_number(char* at, uint64_t value) {
  if (value < 10) return *at = static_cast<char>('0' + value), at + 1;
  return value < kBlock ? put_block(at, value, false) : put_long_number(at, value);
}

// Copies short text that needs no escapes. Anything else goes through `out`, with what the scratch holds so far.
char* put_text(char* at, std::string_view text, char* scratch, std::string& out) {
  bool plain = text.size() <= kShortText;
  if (plain) {
    *at = '"';
    for (size_t i = 0; i < text.size(); ++i) {
      at[i + 1] = text[i];
      plain &= kPlain[static_cast<unsigned char>(text[i])];
    }
    at[text.size() + 1] = '"';
  }
  if (plain) return at + text.size() + 2;
  append_json_string(out.append(scratch, at - scratch), text);
  return scratch;
}

// One line under construction. The plugin makes one for every operation, so it is built on the stack with no checks
// of length, and its functions are inlined to turn the keys into constants.
class Line {
 public:
  [[gnu::always_inline]] Line(Scratch& scratch, std::string& out) : scratch_(scratch), at_(scratch), out_(out) {}
  [[gnu::always_inline]] Line(Scratch& scratch, std::string& out, std::string_view type, std::string_view src)
      : Line(scratch, out) {
    begin(type, src);
  }
  [[gnu::always_inline]] void begin(std::string_view type, std::string_view src) {
    raw("{\"type\":\"").raw(type).raw("\"").key("src").string(src);
  }
  [[gnu::always_inline]] void close() {
    raw("}\n");
    out_.append(scratch_, at_ - scratch_);
  }

  [[gnu::always_inline]] Line& raw(std::string_view text) {
    memcpy(at_, text.data(), text.size());
    at_ += text.size();
    return *this;
  }
  // The same for text of any length, at most twice in a line.
  [[gnu::always_inline]] Line& any_raw(std::string_view text) {
    if (text.size() <= kShortRaw) [[likely]]
      return raw(text);
    spill();
    out_ += text;
    return *this;
  }
  [[gnu::always_inline]] Line& key(std::string_view name) { return raw(",\"").raw(name).raw("\":"); }
  [[gnu::always_inline]] Line& digits(uint64_t value) {
    at_ = put_number(at_, value);
    return *this;
  }
  [[gnu::always_inline]] Line& string(std::string_view value) {
    at_ = put_text(at_, value, scratch_, out_);
    return *this;
  }

  [[gnu::always_inline]] Line& number(std::string_view name, int64_t value) {
    return value < 0 ? *this : key(name).digits(value);
  }
  [[gnu::always_inline]] Line& nonzero(std::string_view name, int64_t value) {
    return value == 0 ? *this : number(name, value);
  }
  Line& signed_number(std::string_view name, int64_t value) {
    return value < 0 ? key(name).raw("-").digits(-static_cast<uint64_t>(value)) : number(name, value);
  }
  [[gnu::always_inline]] Line& text(std::string_view name, std::string_view value) {
    return value.empty() ? *this : key(name).string(value);
  }
  [[gnu::always_inline]] Line& flag(std::string_view name, bool value) { return value ? key(name).raw("true") : *this; }
  [[gnu::always_inline]] Line& hex(std::string_view name, uint64_t value) {
    char* const first = key(name).raw("\"0x").at_;
#pragma GCC unroll 16
    for (int digit = 0; digit < 16; ++digit) first[digit] = "0123456789abcdef"[value >> (60 - 4 * digit) & 15];
    at_ += 16;
    return raw("\"");
  }
  [[gnu::always_inline]] Line& comm(const CommKey& key) { return hex("comm", key.comm).nonzero("comm_n", key.comm_n); }

  // Makes room for as much again.
  [[gnu::always_inline]] void spill() {
    out_.append(scratch_, at_ - scratch_);
    at_ = scratch_;
  }

 private:
  char* const scratch_;
  char* at_;
  std::string& out_;
};

// Leaves the object open.
void begin_call(Line& json, const BriefCall& call) {
  json.raw("{\"op\":").string(call.op).comm(call.key).number("order", call.order).number("seq", call.seq);
  json.number("count", call.count).text("dtype", call.dtype).number("peer", call.peer).number("root", call.root);
  json.number("stream", call.stream).number("kernel", call.kernel).number("graph", call.graph);
  json.number("stack", call.stack).number("call_ns", call.call_ns);
}

template <class Items, class Write>
void write_each(Line& json, const Items& items, Write write) {
  std::string_view separator = "";
  for (const auto& item : items) {
    json.raw(separator).spill();
    write(item);
    separator = ",";
  }
}

void write_numbers(Line& json, const std::vector<int64_t>& numbers) {
  write_each(json.raw("["), numbers, [&](int64_t number) { json.digits(number); });
  json.raw("]");
}

}  // namespace

Encoder::Encoder(std::string src) : src_(std::move(src)) {
  Scratch scratch;
  Line(scratch, op_beginning_, "op", src_).spill();
}

void Encoder::append(std::string& out, const HeaderLine& line) const {
  Scratch scratch;
  Line json(scratch, out, "header", src_);
  json.number("format", line.format).number("part", line.part).number("time_ns", line.time_ns);
  json.number("mono_ns", line.mono_ns).number("rank", line.rank).number("world_size", line.world_size);
  json.number("local_rank", line.local_rank).text("launcher", line.launcher).text("rendezvous", line.rendezvous);
  json.text("job", line.job).text("host", line.host).text("node", line.node).number("pid", line.pid);
  json.number("device", line.device).text("gpu_uuid", line.gpu_uuid).text("gpu_pci", line.gpu_pci);
  json.text("gpu_name", line.gpu_name).text("nccl_version", line.nccl_version).number("abi", line.abi);
  json.text("profiler_version", line.profiler_version).text("level", line.level).text("timer", line.timer);
  json.text("python", line.python).number("attempt", line.attempt).text("pid_space", line.pid_space);
  json.text("visible_devices", line.visible_devices).text("driver", line.driver).text("cuda_driver", line.cuda_driver);
  json.text("network", line.network).number("rdma_ports", line.rdma_ports).number("rdma_gbps", line.rdma_gbps);
  json.number("pid_start", line.pid_start).number("journal_fd", line.journal_fd).flag("digests", line.digests);
  write_each(json.key("settings").raw("{"), line.settings,
             [&](const auto& setting) { json.string(setting.first).raw(":").string(setting.second); });
  json.raw("}");
  json.close();
}

void Encoder::append(std::string& out, const CommLine& line) const {
  Scratch scratch;
  Line json(scratch, out, "comm", src_);
  json.comm(line.key).number("comm_rank", line.comm_rank).number("comm_size", line.comm_size);
  json.number("nodes", line.nodes).text("name", line.name).number("time_ns", line.time_ns);
  if (line.context != 0) json.hex("context", line.context);
  json.close();
}

void Encoder::append(std::string& out, const CommEndLine& line) const {
  Scratch scratch;
  Line json(scratch, out, "comm_end", src_);
  json.comm(line.key).number("time_ns", line.time_ns);
  json.close();
}

void Encoder::arguments_text(std::string& text, const OpLine& line) {
  text.clear();
  Scratch scratch;
  Line json(scratch, text);
  json.comm(line.key).number("comm_rank", line.comm_rank).number("comm_size", line.comm_size).text("op", line.op);
  json.number("count", line.count).text("dtype", line.dtype).number("bytes", line.bytes);
  json.number("peer", line.peer).number("root", line.root).text("algo", line.algo).text("proto", line.proto);
  json.text("variant", line.variant).number("channels", line.channels).number("stream", line.stream);
  json.spill();
}

void Encoder::append(std::string& out, const OpLine& line) const {
  std::string arguments;
  arguments_text(arguments, line);
  append(out, line, arguments);
}

void Encoder::append(std::string& out, const OpLine& line, std::string_view arguments) const {
  Scratch scratch;
  Line json(scratch, out);
  if (line.type == OpLine::Type::kOp) [[likely]] {
    json.any_raw(op_beginning_);
  } else {
    json.begin(line.type == OpLine::Type::kPending ? "pending" : "capture", src_);
  }
  json.number("order", line.order).number("seq", line.seq).any_raw(arguments);
  json.number("kernel", line.kernel).number("graph", line.graph).number("stack", line.stack);
  if (line.tag != 0) json.key("tag").digits(line.tag);
  json.number("call_ns", line.call_ns).number("start_ns", line.start_ns).number("dur_ns", line.dur_ns);
  json.number("min_dur_ns", line.min_dur_ns).number("launch_ns", line.launch_ns).text("timer", line.timer);
  if (line.state != State::kDone) json.text("state", state_name(line.state));
  json.text("untimed", line.untimed).flag("connecting", line.connecting);
  json.flag("partial", line.partial).flag("repaired", line.repaired).flag("replays_unseen", line.replays_unseen);
  json.number("seen_start_ns", line.seen_start_ns).number("seen_end_ns", line.seen_end_ns);
  json.number("raw_start", line.raw_start).number("raw_end", line.raw_end);
  json.close();
}

void Encoder::append(std::string& out, const FrameLine& line) const {
  Scratch scratch;
  Line json(scratch, out, "frame", src_);
  json.number("id", line.id).text("file", line.file).number("line", line.line).text("function", line.function);
  json.close();
}

void Encoder::append(std::string& out, const StackLine& line) const {
  Scratch scratch;
  Line json(scratch, out, "stack", src_);
  json.number("id", line.id).text("thread", line.thread).flag("truncated", line.truncated);
  write_numbers(json.key("frames"), line.frames);
  json.close();
}

void Encoder::append(std::string& out, const NetLine& line) const {
  Scratch scratch;
  Line json(scratch, out, "net", src_);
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
  json.close();
}

void Encoder::append(std::string& out, const ClockLine& line) const {
  Scratch scratch;
  Line json(scratch, out, "clock", src_);
  json.number("time_ns", line.time_ns).number("gpu_ns", line.gpu_ns).number("mono_ns", line.mono_ns);
  json.number("unix_ns", line.unix_ns).signed_number("drift_ppb", line.drift_ppb).number("error_ns", line.error_ns);
  json.close();
}

void Encoder::append(std::string& out, const HeartbeatLine& line) const {
  Scratch scratch;
  Line json(scratch, out, line.end ? "end" : "heartbeat", src_);
  json.number("time_ns", line.time_ns).number("unix_ns", line.unix_ns).number("calls", line.calls);
  json.number("status", line.status).number("oldest_queued", line.oldest_queued);
  json.close();
}

void Encoder::append(std::string& out, const AliveLine& line) const {
  Scratch scratch;
  Line json(scratch, out, "alive", src_);
  json.number("time_ns", line.time_ns).number("every_ns", line.every_ns);
  json.close();
}

void Encoder::append(std::string& out, const LostLine& line) const {
  Scratch scratch;
  Line json(scratch, out, "lost", src_);
  json.number("first_order", line.first_order).number("last_order", line.last_order).number("ops", line.ops);
  json.number("records", line.records).text("reason", line.reason).number("time_ns", line.time_ns);
  json.close();
}

void Encoder::append(std::string& out, const CoverageLine& line) const {
  Scratch scratch;
  Line json(scratch, out, "coverage", src_);
  json.number("time_ns", line.time_ns).number("calls", line.calls).text("level", line.level).text("timer", line.timer);
  json.number("mask", line.mask).text("reason", line.reason);
  json.close();
}

void Encoder::append(std::string& out, const NoteLine& line) const {
  Scratch scratch;
  Line json(scratch, out, "note", src_);
  json.text("code", line.code).text("message", line.message).number("time_ns", line.time_ns);
  json.close();
}

void Encoder::append(std::string& out, const QueuedLine& line) const {
  Scratch scratch;
  Line json(scratch, out, "queued", src_);
  write_each(json.number("time_ns", line.time_ns).key("newest").raw("["), line.newest, [&](const BriefCall& call) {
    begin_call(json, call);
    json.raw("}");
  });
  json.raw("]").close();
}

void Encoder::append(std::string& out, const DigestLine& line) const {
  Scratch scratch;
  Line json(scratch, out, "digest", src_);
  json.number("time_ns", line.time_ns).number("unix_ns", line.unix_ns).number("calls", line.calls);
  json.number("highest_order", line.highest_order).number("longest_pause_ns", line.longest_pause_ns);
  json.number("alive_ns", line.alive.time_ns).number("every_ns", line.alive.every_ns);
  json.number("alive_gap_ns", line.alive_gap_ns).number("line", line.line).number("offset", line.offset);
  json.number("previous_offset", line.previous_offset).number("context_offset", line.context_offset);
  write_each(json.key("series").raw("["), line.series, [&](const SeriesDigest& series) {
    begin_call(json, series.last);
    json.number("calls", series.calls).hex("hash", series.hash);
    if (series.sites != 0) json.hex("sites", series.sites);
    if (!series.stacks.empty()) {
      write_each(json.key("stacks").raw("{"), series.stacks,
                 [&](const auto& used) { write_numbers(json.string(used.first).raw(":"), used.second); });
      json.raw("}");
    }
    json.raw("}");
  });
  json.raw("]").close();
}

}  // namespace nccl_profiler
