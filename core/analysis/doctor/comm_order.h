// Notices ranks that call two communicators in opposite orders. That works until a synchronisation falls between.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <unordered_map>
#include <vector>

namespace nccl_profiler::doctor {

class CommOrder {
 public:
  // A collective, by how many its rank has made on its communicator.
  struct Place {
    int comm = -1;
    int64_t number = 0;
  };
  // Ranks that made one collective right after another, on another communicator.
  struct Switch {
    Place from, to;
    std::vector<int> ranks;
  };

  void note(int rank, const Place& from, const Place& to);
  // The first two switches that contradict each other.
  std::optional<std::array<Switch, 2>> conflict() const;

 private:
  static constexpr size_t kKept = 4;
  struct Switches {
    std::array<Switch, kKept> recent;
    size_t next = 0;
  };

  std::unordered_map<uint64_t, Switches> by_comms_;
  std::array<const Switch*, 2> conflict_{};
};

}  // namespace nccl_profiler::doctor
