// What each rank and communicator did in each period: transfer, waiting, delay caused and bandwidth.
#pragma once

#include <array>
#include <vector>

#include "core/analysis/steps.h"
#include "core/analysis/stragglers.h"
#include "core/text/json_writer.h"

namespace nccl_profiler {

class Activity : public ReplaySink {
 public:
  explicit Activity(const Job& job);

  void on_match(const Match& match) override;
  void on_launch(const Launch& launch) override;
  void on_delay(const Delay& delay);

  const Steps& steps() const { return steps_; }
  // The keys `steps`, `activity` and `bandwidth`.
  void write_fields(JsonWriter& json, const StragglerVerdict& verdict) const;

 private:
  enum Part : uint8_t { kTransfer, kWait, kUnsplit, kCollectiveDelay, kPairDelay, kParts };
  using Row = std::vector<std::array<double, kParts>>;  // by period; empty until something happens

  // Finds periods by time, starting from the last one found.
  struct Calendar {
    const std::vector<Interval>* times = nullptr;
    size_t at = 0;

    size_t first_ending_after(int64_t ns);
    // times->size() if none does.
    size_t holding(int64_t ns);
  };
  struct RankActivity {
    Calendar calendar;
    std::vector<Interval> own_times;
    int64_t busy_until_ns = 0;
    Row row;
    std::vector<std::pair<int, Row>> comm_rows;
  };
  struct Bandwidth {
    Name op;
    std::vector<double> bus_bytes, transfer_ns;
  };

  Row* comm_row(RankActivity& rank, int comm);
  void spread(RankActivity& rank, Row& row, Part part, int64_t start_ns, int64_t end_ns);
  void write_row(JsonWriter& json, const Row& row, Evidence evidence) const;

  const Job& job_;
  std::vector<bool> detailed_;  // by communicator: whether it gets rows of its own
  Steps steps_;
  std::vector<Interval> times_;
  Calendar calendar_{&times_};
  std::vector<RankActivity> ranks_;
  std::vector<std::vector<Bandwidth>> bandwidth_;  // by communicator
};

}  // namespace nccl_profiler
