#include "core/trace/read/own_line.h"

#include <array>
#include <bit>
#include <cstring>

#include "core/trace/operations.h"

namespace nccl_profiler {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr uint64_t kEachByte = 0x0101010101010101;

constexpr std::array<uint8_t, 256> kHexDigits = [] {
  std::array<uint8_t, 256> digits{};
  digits.fill(0xff);
  for (uint8_t value = 0; value < 16; ++value) digits["0123456789abcdef"[value]] = value;
  return digits;
}();

// It may look a little past the end, into the padding, but never succeeds there.
class Scanner {
 public:
  explicit Scanner(std::string_view text) : at_(text.data()), end_(at_ + text.size()) {}

  template <size_t N>
  [[gnu::always_inline]] bool skip(const char (&literal)[N]) {
    if (at_ + N - 1 > end_ || memcmp(at_, literal, N - 1) != 0) return false;
    at_ += N - 1;
    return true;
  }

  template <size_t N>
  [[gnu::always_inline]] void number(const char (&key)[N], int64_t& out) {
    if (skip(key)) out = digits();
  }

  // The key ends with the opening quote.
  template <size_t N>
  [[gnu::always_inline]] void word(const char (&key)[N], std::string_view& out) {
    if (!skip(key)) return;
    const char* first = at_;
    while (at_ < end_ && *at_ != '"' && *at_ != '\\' && static_cast<signed char>(*at_) >= ' ') ++at_;
    out = {first, static_cast<size_t>(at_ - first)};
    ok_ &= skip("\"");
  }

  uint64_t hex() {
    uint64_t value = 0;
    uint8_t seen = 0;
    for (int i = 0; i < 16; ++i) {
      const uint8_t digit = kHexDigits[static_cast<uint8_t>(at_[i])];
      seen |= digit;
      value = value << 4 | digit;
    }
    at_ += 16;
    ok_ &= seen < 16 && skip("\"");
    return value;
  }

  bool ok() const { return ok_ && at_ <= end_; }
  std::string_view rest() const { return {at_, static_cast<size_t>(end_ - at_)}; }

 private:
  // Eight digits at a time.
  int64_t digits() {
    static constexpr uint64_t kPowers[] = {1, 10, 100, 1000, 10'000, 100'000, 1'000'000, 10'000'000, 100'000'000};
    const char* first = at_;
    uint64_t value = 0;
    for (int count = 8; count == 8 && at_ - first < 24; at_ += count) {
      uint64_t block = 0;
      memcpy(&block, at_, 8);
      block ^= kEachByte * '0';
      count = std::countr_zero(((block + kEachByte * 0x76) | block) & kEachByte * 0x80) / 8;
      if (count == 0) break;
      block <<= 8 * (8 - count);
      block = (block * 10 + (block >> 8)) & 0x00ff00ff00ff00ff;
      block = (block * 100 + (block >> 16)) & 0x0000ffff0000ffff;
      value = value * kPowers[count] + static_cast<uint32_t>(block * 10'000 + (block >> 32));
    }
    const auto length = at_ - first;
    ok_ &= length >= 1 && length <= 19 && (*first != '0' || length == 1) && value <= kLargestNumber;
    return static_cast<int64_t>(value);
  }

  const char* at_;
  const char* end_;
  bool ok_ = true;
};

}  // namespace

bool read_own_head(std::string_view text, OwnLineHead& head) {
  Scanner scan(text);
  head = {};
  if (!scan.skip(R"({"type":"op")") && !(head.pending = scan.skip(R"({"type":"pending")"))) return false;
  scan.word(R"(,"src":")", head.src);
  scan.number(R"(,"order":)", head.order);
  scan.number(R"(,"seq":)", head.seq);
  if (!scan.skip(R"(,"comm":"0x)")) return false;
  head.key.comm = scan.hex();
  scan.number(R"(,"comm_n":)", head.key.comm_n);
  if (!scan.ok() || head.src.empty() || head.order < 0) return false;
  head.rest = scan.rest();
  return head.rest.starts_with(R"(,"comm_rank":)");
}

bool read_own_line(const OwnLineHead& head, OpLine& line) {
  line = {.type = head.pending ? OpLine::Type::kPending : OpLine::Type::kOp,
          .state = head.pending ? State::kEnqueued : State::kDone,
          .key = head.key,
          .order = head.order,
          .seq = head.seq};
  Scanner scan(head.rest);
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
  scan.number(R"(,"kernel":)", line.kernel);
  scan.number(R"(,"graph":)", line.graph);
  scan.number(R"(,"call_ns":)", line.call_ns);
  scan.number(R"(,"start_ns":)", line.start_ns);
  scan.number(R"(,"dur_ns":)", line.dur_ns);
  if (!scan.skip("}")) {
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

bool is_brief_op(const OwnLineHead& head) {
  std::string_view text = head.rest;
  const auto strip = [&](std::string_view suffix) {
    const bool found = text.ends_with(suffix);
    if (found) text.remove_suffix(suffix.size());
    return found;
  };
  if (!strip("}")) return false;
  if (strip(R"("untimed":"level_calls")")) return true;
  strip(R"(,"repaired":true)");
  strip(R"(,"partial":true)");
  for (int digits = 0; digits < 8 && text.back() >= '0' && text.back() <= '9'; ++digits) text.remove_suffix(1);
  return strip(R"(,"dur_ns":)");
}

}  // namespace nccl_profiler
