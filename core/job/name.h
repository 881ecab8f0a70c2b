// A short word from a trace, such as an operation or a type, held as a number so that operations stay small.
#pragma once

#include <cstdint>
#include <string_view>

namespace nccl_profiler {

class Name {
 public:
  constexpr Name() = default;
  explicit Name(std::string_view text) : id_(text.empty() ? 0 : find(text)) {}  // thread-safe
  static constexpr Name known(uint16_t id) {
    Name name;
    name.id_ = id;
    return name;
  }

  std::string_view text() const;
  constexpr uint16_t id() const { return id_; }
  constexpr bool empty() const { return id_ == 0; }
  constexpr bool operator==(const Name&) const = default;

 private:
  static uint16_t find(std::string_view text);

  uint16_t id_ = 0;
};

inline constexpr Name kAllReduce = Name::known(1), kAllGather = Name::known(2), kReduceScatter = Name::known(3),
                      kBroadcast = Name::known(4), kReduce = Name::known(5), kSend = Name::known(6),
                      kRecv = Name::known(7), kAlltoAll = Name::known(8), kGather = Name::known(9),
                      kScatter = Name::known(10);

constexpr bool is_p2p(Name op) { return op == kSend || op == kRecv; }

// No rank can finish these before every rank has started, so all end at about one moment.
constexpr bool ends_together(Name op) {
  return op == kAllReduce || op == kAllGather || op == kReduceScatter || op == kAlltoAll;
}

}  // namespace nccl_profiler
