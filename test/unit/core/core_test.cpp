// The small parts under the job model, mostly against a plain way of doing the same.
#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <random>
#include <set>

#include "core/analysis/summary/duration_histogram.h"
#include "core/base/interval_set.h"
#include "core/base/json_text.h"
#include "core/base/words.h"
#include "core/model/comm_labels.h"
#include "core/trace/digest.h"
#include "core/trace/encoder.h"
#include "core/trace/read/line_decoder.h"
#include "core/trace/read/plain_op_parser.h"
#include "test/unit/catch.h"

namespace nccl_profiler {
namespace {

// What the decoder makes of a line, encoded again; or "damaged".
std::string decoded(std::string text) {
  struct Echo : TraceVisitor {
    std::string out;
    void on_op(std::string_view src, const OpLine& line) override { Encoder(std::string(src)).append(out, line); }
    void on_queued(std::string_view src, const QueuedLine& line) override {
      Encoder(std::string(src)).append(out, line);
    }
    void on_heartbeat(std::string_view src, const HeartbeatLine& line) override {
      Encoder(std::string(src)).append(out, line);
    }
    void on_damage(int64_t, std::string_view) override { out = "damaged"; }
  } echo;
  const size_t size = text.size();
  text.append(kLinePadding, '7');
  thread_decoder().decode({.text = {text.data(), size}}, "file", echo);
  return echo.out;
}

OpLine random_op(std::mt19937_64& random) {
  const auto pick = [&](std::initializer_list<std::string_view> words) {
    return words.begin()[random() % words.size()];
  };
  const auto maybe = [&](int bits) {
    return random() % 4 == 0 ? kAbsent : static_cast<int64_t>(random() >> (64 - bits) >> random() % bits);
  };
  OpLine line{.type = random() % 2 == 0 ? OpLine::Type::kOp : OpLine::Type::kPending,
              .state = random() % 2 == 0 ? State::kStarted : State::kUnknown,
              .connecting = random() % 2 == 0,
              .partial = random() % 2 == 0,
              .repaired = random() % 2 == 0,
              .key = {random(), static_cast<int64_t>(random() % 2)},
              .order = static_cast<int64_t>(random() % 100'000),
              .comm_rank = static_cast<int64_t>(random() % 9),
              .op = pick({"AllReduce", "Send", "ReduceScatter"}),
              .dtype = pick({"", "float32", "float8_e4m3", "kind"}),
              .algo = pick({"", "RING"}),
              .proto = pick({"", "LL128"}),
              .variant = pick({"", "AllReduce_RSxLDMC_AGxSTMC"}),
              .untimed = pick({"", "level_calls"})};
  if (line.type == OpLine::Type::kOp && random() % 2 == 0) line.state = State::kDone;
  for (int64_t* small : {&line.comm_size, &line.peer, &line.root, &line.channels, &line.stream, &line.graph})
    *small = maybe(20);
  for (int64_t* large : {&line.seq, &line.count, &line.bytes, &line.kernel, &line.call_ns, &line.start_ns,
                         &line.seen_start_ns, &line.seen_end_ns, &line.raw_start, &line.raw_end})
    *large = maybe(61);
  for (int64_t* duration : {&line.dur_ns, &line.min_dur_ns, &line.launch_ns}) *duration = maybe(50);
  line.tag = random() % 2 == 0 ? 0 : random() >> random() % 64;
  line.timer = pick({"", "cuda"});
  return line;
}

// A space after the brace makes the decoder ask simdjson.
void check_spoilt_copies(std::string text, std::mt19937_64& random) {
  for (int spoilt = 0; spoilt < 3; ++spoilt) {
    constexpr std::string_view kBytes = "0123456789\",:\\-.ekF }]\x01\xff";
    text[1 + random() % (text.size() - 1)] = kBytes[random() % kBytes.size()];
    REQUIRE(decoded(text) == decoded("{ " + text.substr(1)));
  }
}

TEST_CASE("the short cut reads every op and pending line of the encoder, and agrees with simdjson on spoilt ones") {
  std::mt19937_64 random(1);
  for (int i = 0; i < 3000; ++i) {
    std::string whole;
    Encoder("0a1b2c3d4e").append(whole, random_op(random));
    std::string text = whole.substr(0, whole.size() - 1);
    const std::string padded = text + std::string(kLinePadding, '7');
    OpLineHead head;
    OpLine line;
    REQUIRE((parse_op_head({padded.data(), text.size()}, head) && parse_op_line(head, line)));
    REQUIRE(decoded(text) == whole);
    check_spoilt_copies(text, random);
  }
}

template <typename Line>
void check_short_cut(bool (*parse)(std::string_view, std::string_view&, Line&), Line line, std::mt19937_64& random) {
  std::string whole;
  Encoder("0a1b2c3d4e").append(whole, line);
  const std::string text = whole.substr(0, whole.size() - 1), padded = text + std::string(kLinePadding, '7');
  std::string_view src;
  REQUIRE(parse({padded.data(), text.size()}, src, line));
  REQUIRE(decoded(text) == whole);
  check_spoilt_copies(text, random);
}

TEST_CASE("so does the short cut for queued lines") {
  std::mt19937_64 random(1);
  for (int i = 0; i < 1000; ++i) {
    QueuedLine line{.time_ns = i};
    for (int call = 0; call <= i % 3; ++call) line.newest.push_back(brief_call(random_op(random)));
    check_short_cut(parse_queued_line, line, random);
  }
}

TEST_CASE("so does the short cut for heartbeats") {
  std::mt19937_64 random(1);
  for (int i = 0; i < 1000; ++i) {
    const OpLine numbers = random_op(random);
    const HeartbeatLine line{false, numbers.call_ns, numbers.start_ns, numbers.count, kAbsent, numbers.seq};
    check_short_cut(parse_heartbeat_line, line, random);
  }
}

// Its times mostly lie close to `time_ns`, which moves on.
OpLine random_plain_op(std::mt19937_64& random, int64_t& time_ns) {
  const auto number = [&](int bits) {
    return static_cast<int64_t>(random() >> (64 - bits) >> random() % 2 * (random() % bits));
  };
  const auto maybe = [&](int bits) { return random() % 3 == 0 ? kAbsent : number(bits); };
  time_ns = random() % 8 == 0 ? kLargestNumber / 4 + number(61) : time_ns + number(26);
  return {.key = {random(), number(1)},
          .order = number(40),
          .seq = maybe(40),
          .comm_rank = 0,
          .kernel = number(40),
          .graph = maybe(30),
          .call_ns = time_ns,
          .start_ns = time_ns + number(28),
          .dur_ns = number(53),
          .op = "Send",
          .stack = maybe(30)};
}

TEST_CASE("a plain line's numbers are read whatever their length, and only for its own writer") {
  std::mt19937_64 random(1);
  PlainOpParser parser;
  int64_t time_ns = kLargestNumber / 4;
  for (int i = 0; i < 3000; ++i) {
    const OpLine line = random_plain_op(random, time_ns);
    const std::string src = std::string("0123456789abcdefghij").substr(0, 1 + i % 20);
    const std::string other_src = src.substr(0, src.size() - 1) + "z";
    std::string text, arguments;
    Encoder(src).append(text, line);
    Encoder::arguments_text(arguments, line);
    const size_t size = text.size() - 1;
    const std::string_view padded(text.append(kLinePadding, '7').data(), size);
    PlainOpLine plain;
    REQUIRE(parser.parse(padded, src, plain));
    REQUIRE(plain.arguments == arguments);
    REQUIRE(plain.has_numbers_of(line));
    REQUIRE(!parser.parse(padded, other_src, plain));
    OpLineHead head;
    REQUIRE(parse_op_head_of(src, padded, head));
    REQUIRE(std::tie(head.order, head.seq, head.key) == std::tie(line.order, line.seq, line.key));
    REQUIRE(is_brief_op(head) == (line.dur_ns < 100'000'000 && head.rest.size() >= 160));
    REQUIRE(!parse_op_head_of(other_src, padded, head));
  }
}

TEST_CASE("a spoilt line is plain only if the encoder would have written it so") {
  std::mt19937_64 random(2);
  PlainOpParser parser;
  int64_t time_ns = kLargestNumber / 4;
  int taken = 0;
  for (int i = 0; i < 20'000; ++i) {
    OpLine line = random_plain_op(random, time_ns);
    std::string text, arguments, written;
    const Encoder encoder("0a1b2c3d4e");
    encoder.append(text, line);
    Encoder::arguments_text(arguments, line);
    constexpr std::string_view kBytes = "0123456789\",:\\-.ek }\x01\x8a\xff";
    text.replace(random() % (text.size() - 1), random() % 2, random() % 2, kBytes[random() % kBytes.size()]);
    const std::string padded = text + std::string(kLinePadding, '7');
    PlainOpLine plain;
    if (!parser.parse({padded.data(), text.size() - 1}, encoder.src(), plain) || plain.arguments != arguments) continue;
    std::tie(line.order, line.seq, line.kernel, line.graph, line.stack, line.call_ns, line.start_ns, line.dur_ns) =
        std::tie(plain.order, plain.seq, plain.kernel, plain.graph, plain.stack, plain.call_ns, plain.start_ns,
                 plain.dur_ns);
    encoder.append(written, line);
    REQUIRE(written == text);
    REQUIRE(decoded(text.substr(0, text.size() - 1)) == text);
    ++taken;
  }
  CHECK(taken > 1000);
}

TEST_CASE("a file that is opened before its first bytes are written is still known to be compressed") {
  using namespace std::string_view_literals;
  // A zstd frame with one raw block.
  constexpr std::string_view kFrame = "\x28\xb5\x2f\xfd\x20\x05\x29\x00\x00line\n"sv;
  const size_t early = GENERATE(0, 3);
  const auto path = std::filesystem::temp_directory_path() / fmt::format("unit-core-{}.jsonl.zst", getpid());
  std::ofstream file(path);
  file << kFrame.substr(0, early) << std::flush;
  ByteSource source(path);
  std::filesystem::remove(path);
  char text[64];
  CHECK(source.read(text, sizeof text) == 0);
  file << kFrame.substr(early) << std::flush;
  CHECK(std::string_view(text, source.read(text, sizeof text)) == "line\n");
}

TEST_CASE("an IntervalSet holds what a set does") {
  std::mt19937_64 random(2);
  IntervalSet ranges;
  std::set<int64_t> plain;
  for (int i = 0; i < 300; ++i) {
    const auto first = static_cast<int64_t>(random() % 1000), last = first + static_cast<int64_t>(random() % 4);
    first == last ? ranges.add(first) : ranges.add({first, last + 1});
    for (int64_t order = first; order <= last; ++order) plain.insert(order);
    const auto probe = static_cast<int64_t>(random() % 1010);
    REQUIRE(ranges.next(probe) == (plain.lower_bound(probe) == plain.end() ? INT64_MAX : *plain.lower_bound(probe)));
  }
  for (const IntervalSet::Range hole : ranges.holes({0, 1010}))
    for (int64_t order = hole.begin; order < hole.end; ++order) REQUIRE(plain.insert(order).second);
  REQUIRE(plain.size() == 1010);
}

TEST_CASE("percentiles of many durations are within 0.025%") {
  std::mt19937_64 random(3);
  DurationHistogram histogram, other;
  std::vector<int64_t> all;
  for (int i = 0; i < 100'000; ++i) {
    all.push_back(static_cast<int64_t>(random() >> 28 >> random() % 20));
    (i % 3 == 0 ? other : histogram).add(all.back());
  }
  histogram.merge(other);
  std::sort(all.begin(), all.end());
  for (const int percent : {1, 50, 90, 99, 100})
    REQUIRE(static_cast<double>(histogram.percentile(percent)) == Approx(all[percent * 1000 - 1]).epsilon(0.00025));
}

TEST_CASE("names that differ only in their middle or their length stay apart") {
  for (const char* text : {"a", "aa", "aaa", "aba", "aaaaaaaa", "aaaaaaaaa", "aaaaaaaaXaaaaaaaa", "aaaaaaaaYaaaaaaaa"})
    REQUIRE(Name(text).text() == text);
  REQUIRE(Name("Scatter") == kScatter);
}

TEST_CASE("members are written short and in order") {
  const auto text = [](std::initializer_list<int> ranks) {
    Comm comm;
    for (const int rank : ranks) comm.members.push_back({rank});
    return members_text(comm);
  };
  REQUIRE(text({0, 1, 2, 3, 8, 9}) == "0-3,8-9");
  REQUIRE(text({0, 8, 16, 24, 32}) == "0,8,..,32");
  REQUIRE(text({3, 2}) == "3,2");
  REQUIRE(text({kNoRank, 0, 1, kNoRank}) == "?,0-1,?");
}

TEST_CASE("users' text stays text") {
  const std::string hostile = "\x1b[0m\xc2\x9b\xff\"<é\xed\xa0\x80";
  REQUIRE(printable(hostile) == "\\x1b[0m\\xc2\\x9b\\xff\"<é\\xed\\xa0\\x80");
  std::string json;
  append_json_string(json, hostile);
  REQUIRE(json == "\"\\u001b[0m\\u009b\\ufffd\\\"\\u003cé\\ufffd\\ufffd\\ufffd\"");
  REQUIRE(shell_quoted("it's") == "'it'\\''s'");
  REQUIRE(csv_field("=1,2") == "\"'=1,2\"");
}

TEST_CASE("figures keep four digits and choose their unit after rounding") {
  REQUIRE(duration_text(12'340) == "12.3 us");
  REQUIRE(duration_text(999'960) == "1.000 ms");
  REQUIRE(duration_text(61.27e9) == "61.27 s");
  REQUIRE(bytes_text(1536) == "1.50 KiB");
  REQUIRE(count_text(-123'456) == "-123,456");
  REQUIRE(rank_ranges({7, 1, 0, 2, 9}, 2) == "0-2,7,...");
}

TEST_CASE("numbers of every length are written as the standard library writes them") {
  std::mt19937_64 random(1);
  std::vector<uint64_t> values = {UINT64_MAX};
  for (uint64_t power = 1; power < UINT64_MAX / 10; power *= 10)
    values.insert(values.end(), {power - 1, power, power + 1});
  for (int i = 0; i < 20'000; ++i) values.push_back(random() >> random() % 64);
  for (const uint64_t value : values) {
    std::string text;
    Encoder("s").append(text, OpLine{.key = {value}, .count = static_cast<int64_t>(value >> 1), .tag = value | 1});
    REQUIRE(text == fmt::format(R"({{"type":"op","src":"s","comm":"0x{:016x}","count":{},"tag":{}}})"
                                "\n",
                                value, value >> 1, value | 1));
  }
}

TEST_CASE("the hashes in digests never change, since traces hold them") {
  CHECK(hash_of_call("ReduceScatter", "bfloat16", 4096, kAbsent, "RING", "LL") == 0x28d5b491899e3999U);
  CHECK(hash_of_call("Send", "int8", 1, kAbsent, "", "") == 0x4fc44d9b2d414af5U);
  CHECK(hash_of_call("Send", "int8", 1, kAbsent, "", "") == hash_of_call("Recv", "int8", 1, kAbsent, "", ""));
  CHECK(hash_on(7, hash_of_frame("train_step", 12)) == 0x538d03d4f74c34f3U);
}

}  // namespace
}  // namespace nccl_profiler
