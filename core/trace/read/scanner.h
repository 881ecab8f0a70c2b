// Reads keys and numbers that are known to come next in a line, eight bytes at a time.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cstring>
#include <string_view>

#include "core/base/hash.h"

namespace nccl_profiler {

// Larger numbers are damage. Below these, sums of a few times cannot overflow.
inline constexpr int64_t kLargestNumber = 4'000'000'000'000'000'000;
inline constexpr int64_t kLongestDuration = 10'000'000'000'000'000;
inline constexpr int64_t kLargestRank = 1 << 20;

// Eight bytes of text as one number, with the first in its lowest bits.
namespace eight_bytes {

static_assert(std::endian::native == std::endian::little);

inline constexpr uint64_t kEach = 0x0101010101010101, kHighBits = kEach * 0x80, kZeros = kEach * '0';

[[gnu::always_inline]] inline uint64_t load(const char* at) {
  uint64_t block = 0;
  memcpy(&block, at, sizeof block);
  return block;
}

// Compilers call memcmp wherever they guess that code seldom runs, and they guess that of all that follows a few tests.
template <size_t N>
[[gnu::always_inline]] inline bool equal(const char* at, const char (&literal)[N]) {
  constexpr size_t kSize = N - 1;
  if constexpr (kSize < 8) {
    uint64_t wanted = 0, found = 0;
#pragma GCC unroll 8
    for (size_t byte = 0; byte < kSize; ++byte) wanted |= uint64_t{static_cast<uint8_t>(literal[byte])} << 8 * byte;
    memcpy(&found, at, std::bit_ceil(kSize));
    return (found ^ wanted) << (64 - 8 * kSize) == 0;
  } else {
    uint64_t differences = load(at + kSize - 8) ^ load(literal + kSize - 8);
#pragma GCC unroll 8
    for (size_t first = 0; first + 8 < kSize; first += 8) differences |= load(at + first) ^ load(literal + first);
    return differences == 0;
  }
}

// How many come before the first that ends a plain word: a quote, a backslash, a space, a control or a non-ASCII byte.
constexpr int plain_count(uint64_t block) {
  return std::countr_zero(((block - kEach * '#') | ((block ^ kEach * '\\') - kEach) | block) & kHighBits) / 8;
}

// Sets the high bit of each byte that is not a digit.
[[gnu::always_inline]] constexpr uint64_t other_than_digits(uint64_t block) {
  block ^= kZeros;
  return ((block + kEach * 0x76) | block) & kHighBits;
}

// The number that bytes of 0 to 9 spell. Neighbours are joined into pairs, then fours, then one, side by side.
[[gnu::always_inline]] constexpr uint64_t value_of(uint64_t block) {
  block = (block * (10 << 8 | 1) >> 8) & 0x00ff00ff00ff00ff;
  block = (block * (100 << 16 | 1) >> 16) & 0x0000ffff0000ffff;
  return block * (uint64_t{10'000} << 32 | 1) >> 32;
}

// That of the first or the last `count` bytes, which are digits.
[[gnu::always_inline]] constexpr uint64_t value_of_first(uint64_t block, int count) {
  return count == 0 ? 0 : value_of((block ^ kZeros) << (64 - 8 * count));
}
[[gnu::always_inline]] constexpr uint64_t value_of_last(uint64_t block, int count) {
  return count == 0 ? 0 : value_of((block ^ kZeros) & ~uint64_t{0} << (64 - 8 * count));
}

}  // namespace eight_bytes

// It may look a little past the end, into the line's padding, but never succeeds there.
class Scanner {
 public:
  explicit Scanner(std::string_view text) : at_(text.data()), end_(at_ + text.size()) {}

  template <size_t N>
  [[gnu::always_inline]] bool sees(const char (&literal)[N]) const {
    return at_ + N - 1 <= end_ && eight_bytes::equal(at_, literal);
  }

  template <size_t N>
  [[gnu::always_inline]] bool skip(const char (&literal)[N]) {
    if (!sees(literal)) return false;
    at_ += N - 1;
    return true;
  }

  // The same for text that is nearly always there.
  template <size_t N>
  [[gnu::always_inline]] bool expect(const char (&literal)[N]) {
    if (!sees(literal)) [[unlikely]]
      return false;
    at_ += N - 1;
    return true;
  }

  [[gnu::always_inline]] bool expect(std::string_view text) {
    using eight_bytes::load;
    // This spares a writer's name the call of memcmp.
    if (const size_t last = text.size() - 8; last <= 8 && at_ + text.size() <= end_) [[likely]] {
      if (((load(at_) ^ load(text.data())) | (load(at_ + last) ^ load(&text[last]))) != 0) [[unlikely]]
        return false;
    } else if (!rest().starts_with(text)) {
      return false;
    }
    at_ += text.size();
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
    for (int count = 8; count == 8 && at_ < end_; at_ += count)
      count = eight_bytes::plain_count(eight_bytes::load(at_));
    out = {first, static_cast<size_t>(at_ - first)};
    ok_ &= expect("\"");
  }

  [[gnu::always_inline]] int64_t digits() {
    const uint64_t block = eight_bytes::load(at_), others = eight_bytes::other_than_digits(block);
    const int count = std::countr_zero(others) / 8;
    if (others == 0) [[unlikely]]
      return many_digits();
    if (count == 0 || (*at_ == '0' && count > 1)) [[unlikely]]
      return ok_ = false, 0;
    at_ += count;
    return static_cast<int64_t>(eight_bytes::value_of_first(block, count));
  }

  // Sixteen digits and a quote. A file holds few different ones, so they are remembered.
  [[gnu::always_inline]] uint64_t hex() {
    struct Known {
      uint64_t high = eight_bytes::kZeros, low = eight_bytes::kZeros, value = 0;
    };
    static thread_local constinit std::array<Known, 64> known{};
    const uint64_t high = eight_bytes::load(at_), low = eight_bytes::load(at_ + 8);
    Known& slot = known[scatter_bits(high ^ low) >> 58];
    if (((slot.high ^ high) | (slot.low ^ low)) != 0) [[unlikely]] {
      uint64_t value = 0;
      ok_ &= std::from_chars(at_, at_ + 16, value, 16).ptr == at_ + 16;
      if (ok_) slot = {high, low, value};
    }
    at_ += 16;
    ok_ &= expect("\"");
    return slot.value;
  }

  // For a number that may use all 64 bits.
  uint64_t any_number() {
    uint64_t value = 0;
    const auto [end, error] = std::from_chars(at_, std::max(at_, end_), value);
    ok_ &= error == std::errc() && (*at_ != '0' || end == at_ + 1);
    at_ = end;
    return value;
  }

  bool ok() const { return ok_ && at_ <= end_; }
  std::string_view rest() const { return {at_, static_cast<size_t>(end_ - at_)}; }

 private:
  [[gnu::always_inline]] int64_t many_digits() {
    static constexpr uint64_t kPowers[] = {1, 10, 100, 1000, 10'000, 100'000, 1'000'000, 10'000'000, 100'000'000};
    const char* first = at_;
    uint64_t value = 0;
#pragma GCC unroll 3
    for (int blocks = 0; blocks < 3; ++blocks) {
      const uint64_t block = eight_bytes::load(at_);
      const int count = std::countr_zero(eight_bytes::other_than_digits(block)) / 8;
      value = value * kPowers[count] + eight_bytes::value_of_first(block, count);
      at_ += count;
      if (count < 8) break;
    }
    if (at_ - first > 19 || *first == '0' || value > kLargestNumber) [[unlikely]]
      ok_ = false;
    return static_cast<int64_t>(value);
  }

  const char* at_;
  const char* end_;
  bool ok_ = true;
};

// Reads a line from its end. It does not watch for the line's start, so the caller must know the line to be longer than
// all that it strips, by eight bytes.
class BackScanner {
 public:
  // The digits of a time that change only every 0.1 s, and their value.
  struct KnownTime {
    uint64_t high = eight_bytes::kZeros + 1, middle = eight_bytes::kZeros;
    int64_t value = 1'000'000'000'000'000'000;
  };

  explicit BackScanner(std::string_view text) : at_(text.data() + text.size()) {}

  template <size_t N>
  [[gnu::always_inline]] bool strip(const char (&literal)[N]) {
    if (!eight_bytes::equal(at_ - (N - 1), literal)) return false;
    at_ -= N - 1;
    return true;
  }

  // The same for text that must be there.
  template <size_t N>
  [[gnu::always_inline]] void require(const char (&literal)[N]) {
    at_ -= N - 1;
    if (!eight_bytes::equal(at_, literal)) [[unlikely]]
      ok_ = false;
  }

  // False if there is none.
  [[gnu::always_inline]] bool strip_up_to_eight_digits() {
    const int count = last_digits();
    at_ -= count;
    return count > 0;
  }

  // Of up to 16 digits. If there are more, the key before it will not be found.
  [[gnu::always_inline]] int64_t number() {
    const int count = last_digits();
    uint64_t value = take(count);
    if (count == 8) [[unlikely]]
      value += take(last_digits()) * 100'000'000;
    if (count == 0 || (*at_ == '0' && count > 1)) [[unlikely]]
      ok_ = false;
    return static_cast<int64_t>(value);
  }

  // Of 19 digits, as every time since 2001 has, and not above kLargestNumber.
  [[gnu::always_inline]] int64_t time(KnownTime& known) {
    using namespace eight_bytes;
    at_ -= 19;
    const uint64_t high = load(at_), middle = load(at_ + 3), low = load(at_ + 11);
    if (((high ^ known.high) | (middle ^ known.middle)) != 0) [[unlikely]] {
      if (*at_ < '1' || *at_ > '3' || (other_than_digits(high) | other_than_digits(middle)) != 0) return ok_ = false, 0;
      const uint64_t value = value_of_first(high, 3) * 100'000'000 + value_of(middle ^ kZeros);
      known = {high, middle, static_cast<int64_t>(value * 100'000'000)};
    }
    if (other_than_digits(low) != 0) [[unlikely]]
      return ok_ = false, 0;
    return known.value + static_cast<int64_t>(value_of(low ^ kZeros));
  }

  bool ok() const { return ok_; }
  const char* position() const { return at_; }

 private:
  [[gnu::always_inline]] int last_digits() const {
    return std::countl_zero(eight_bytes::other_than_digits(eight_bytes::load(at_ - 8))) / 8;
  }

  [[gnu::always_inline]] uint64_t take(int count) {
    const uint64_t value = eight_bytes::value_of_last(eight_bytes::load(at_ - 8), count);
    at_ -= count;
    return value;
  }

  const char* at_;
  bool ok_ = true;
};

}  // namespace nccl_profiler
