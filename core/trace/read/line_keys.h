// Reads the keys of one parsed line by their names. The first that is wrong makes the line damaged.
#pragma once

#include <simdjson.h>

#include <algorithm>
#include <charconv>
#include <map>
#include <string>
#include <vector>

#include "core/trace/read/scanner.h"
#include "nccl_profiler/trace.h"

namespace nccl_profiler {

class Keys {
 public:
  explicit Keys(simdjson::dom::object object) : object_(object) {}

  // Tools that read numbers as doubles write large ones with an exponent.
  int64_t number(std::string_view key, int64_t fallback = kAbsent, int64_t largest = kLargestNumber) {
    simdjson::dom::element value;
    if (!find(key, value)) return fallback;
    int64_t whole = 0;
    double real = 0;
    if (value.get(whole) != simdjson::SUCCESS) {
      if (value.get(real) != simdjson::SUCCESS) return wrong(key, "is not a number"), fallback;
      whole = static_cast<int64_t>(std::clamp(real, -9e18, 9e18));
    }
    if (whole > largest || whole < (key == "drift_ppb" ? -largest : 0)) return wrong(key, "is out of range"), fallback;
    return whole;
  }

  template <typename T>
  T get(std::string_view key, std::string_view complaint) {
    simdjson::dom::element value;
    T content{};
    if (find(key, value) && value.get(content) != simdjson::SUCCESS) wrong(key, complaint);
    return content;
  }
  std::string_view word(std::string_view key) { return get<std::string_view>(key, "is not a string"); }
  std::string text(std::string_view key) { return std::string(word(key)); }
  bool flag(std::string_view key) { return get<bool>(key, "is not true or false"); }
  int64_t rank(std::string_view key) { return number(key, kAbsent, kLargestRank); }
  int64_t amount(std::string_view key) { return number(key, 0, kLongestDuration); }

  // For numbers that are only passed on, and may use all 64 bits.
  uint64_t opaque(std::string_view key, uint64_t fallback) {
    uint64_t value = 0;
    return object_[key].get(value) == simdjson::SUCCESS ? value : fallback;
  }

  uint64_t hex(std::string_view key) {
    const std::string_view digits = word(key);
    const char* end = digits.data() + digits.size();
    uint64_t value = 0;
    if (digits.empty()) return 0;
    if (!digits.starts_with("0x") || digits.size() > 18 ||
        std::from_chars(digits.data() + 2, end, value, 16).ptr != end)
      wrong(key, "is not 0x and 16 hex digits");
    return value;
  }

  CommKey comm() { return require("comm"), CommKey{hex("comm"), number("comm_n", 0)}; }

  std::map<std::string, std::string> texts(std::string_view key) {
    std::map<std::string, std::string> texts;
    simdjson::dom::object inner;
    if (object_[key].get(inner) != simdjson::SUCCESS) return texts;
    for (const auto [name, value] : inner)
      if (std::string_view text; value.get(text) == simdjson::SUCCESS) texts.emplace(name, text);
    return texts;
  }

  std::map<std::string, int64_t> readings(std::string_view key) {
    std::map<std::string, int64_t> readings;
    simdjson::dom::object inner;
    if (object_[key].get(inner) != simdjson::SUCCESS) return readings;
    for (const auto [name, value] : inner)
      if (int64_t number = 0; value.get(number) == simdjson::SUCCESS && number >= 0) readings.emplace(name, number);
    return readings;
  }

  // `read` is given the Keys of each object in the list.
  template <typename Read>
  auto objects(std::string_view key, Read read) {
    std::vector<std::invoke_result_t<Read, Keys&>> all;
    simdjson::dom::array items;
    if (object_[key].get(items) != simdjson::SUCCESS) return wrong(key, "is not a list"), all;
    for (const simdjson::dom::element item : items) {
      simdjson::dom::object object;
      if (item.get(object) != simdjson::SUCCESS) return wrong(key, "is not a list of objects"), all;
      Keys inner(object);
      all.push_back(read(inner));
      if (damage_.empty()) damage_ = inner.damage_;
    }
    return all;
  }

  std::map<std::string, std::vector<int64_t>> lists(std::string_view key) {
    std::map<std::string, std::vector<int64_t>> lists;
    simdjson::dom::object inner;
    if (object_[key].get(inner) != simdjson::SUCCESS) return lists;
    for (const auto [name, value] : inner) lists.emplace(name, Keys(inner).numbers(name));
    return lists;
  }

  std::vector<int64_t> numbers(std::string_view key) {
    std::vector<int64_t> numbers;
    simdjson::dom::array items;
    if (object_[key].get(items) != simdjson::SUCCESS) return wrong(key, "is not a list"), numbers;
    for (const simdjson::dom::element item : items)
      if (item.get(numbers.emplace_back()) != simdjson::SUCCESS) wrong(key, "is not a list of numbers");
    return numbers;
  }

  void require(std::string_view key) {
    if (simdjson::dom::element value; !find(key, value)) wrong(key, "is missing");
  }
  const std::string& damage() const { return damage_; }

 private:
  bool find(std::string_view key, simdjson::dom::element& value) {
    return object_[key].get(value) == simdjson::SUCCESS && !value.is_null();
  }
  void wrong(std::string_view key, std::string_view complaint) {
    if (damage_.empty()) damage_.append("\"").append(key).append("\" ").append(complaint);
  }

  simdjson::dom::object object_;
  std::string damage_;
};

}  // namespace nccl_profiler
