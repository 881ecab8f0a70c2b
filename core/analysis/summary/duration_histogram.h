// Percentiles of any number of durations, in bounded memory.
//
// A row of the summary may have a billion calls, so it cannot keep each one's time. It keeps each distinct time with a
// count, which is exact, and small because a GPU's clock ticks coarsely. Once there are too many distinct times, all
// are rounded to their 12 leading bits: 1,000,001 ns and 1,000,060 ns both become 999,936 ns. That is right to 0.025%,
// and leaves at most 2,048 times between one power of two and the next.
#pragma once

#include <cstdint>
#include <vector>

namespace nccl_profiler {

class DurationHistogram {
 public:
  void add(int64_t ns) {
    unsorted_.push_back(ns);
    // Compacting goes through all bins. Waiting for as many new values keeps its cost for each value low.
    if (unsorted_.size() > kSmallestBatch + bins_.size()) compact();
  }
  void merge(DurationHistogram other);
  // Sorts the new values into the bins. The other functions do that when they must.
  void compact();

  // The least value that is at or above `percent` of all values. At least one must have been added.
  int64_t percentile(int percent);

 private:
  // This takes 8 KB a row, and spares the matcher's thread all sorting in a short job.
  static constexpr size_t kSmallestBatch = 1024;

  struct Bin {
    int64_t ns = 0;
    int64_t count = 0;
  };

  void take_in(const std::vector<Bin>& sorted);

  std::vector<int64_t> unsorted_;
  std::vector<Bin> bins_;  // sorted, and all different
  bool rounded_ = false;
};

}  // namespace nccl_profiler
