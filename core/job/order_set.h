// A set of `order` numbers, held as ranges: a whole trace is one.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace nccl_profiler {

class OrderSet {
 public:
  struct Range {
    int64_t first = 0;
    int64_t last = 0;
  };

  void add(int64_t order) {
    if (!ranges_.empty() && ranges_.back().last + 1 == order) {
      ranges_.back().last = order;
    } else {
      add(Range{order, order});
    }
  }

  void add(Range range) {
    const auto first = at_or_after(range.first - 1);
    auto last = first;
    for (; last != ranges_.end() && last->first <= range.last + 1; ++last)
      range = {std::min(range.first, last->first), std::max(range.last, last->last)};
    ranges_.insert(ranges_.erase(first, last), range);
  }

  // The least member that is not below `order`; INT64_MAX if there is none.
  int64_t next(int64_t order) const {
    const auto range = at_or_after(order);
    return range == ranges_.end() ? INT64_MAX : std::max(order, range->first);
  }
  bool contains(int64_t order) const { return next(order) == order; }
  int64_t highest() const { return ranges_.empty() ? -1 : ranges_.back().last; }
  const std::vector<Range>& ranges() const { return ranges_; }

  // The parts of `within` that are not in the set.
  std::vector<Range> holes(Range within) const {
    std::vector<Range> holes;
    for (auto range = at_or_after(within.first); range != ranges_.end() && range->first <= within.last; ++range) {
      if (range->first > within.first) holes.push_back({within.first, range->first - 1});
      within.first = range->last + 1;
    }
    if (within.first <= within.last) holes.push_back(within);
    return holes;
  }

 private:
  std::vector<Range>::const_iterator at_or_after(int64_t order) const {
    return std::partition_point(ranges_.begin(), ranges_.end(), [&](const Range& range) { return range.last < order; });
  }

  std::vector<Range> ranges_;
};

}  // namespace nccl_profiler
