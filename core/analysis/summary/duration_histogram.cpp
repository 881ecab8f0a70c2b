#include "core/analysis/summary/duration_histogram.h"

#include <algorithm>
#include <bit>

namespace nccl_profiler {
namespace {

// Times are shown with four digits, which is about what this many bits hold.
constexpr int kKeptBits = 12;
// This many bins take 64 KB, which is about what rounded times take when they vary by a factor of four.
constexpr size_t kMostExact = 4096;

int64_t rounded(int64_t ns) {
  const int dropped = static_cast<int>(std::bit_width(static_cast<uint64_t>(ns))) - kKeptBits;
  return dropped <= 0 ? ns : (ns + (int64_t{1} << (dropped - 1))) >> dropped << dropped;
}

}  // namespace

void DurationHistogram::merge(DurationHistogram other) {
  if (!other.unsorted_.empty() || other.bins_.size() > kMostExact) other.compact();
  rounded_ |= bins_.size() + other.bins_.size() > kMostExact;
  take_in(other.bins_);
  if (!unsorted_.empty()) compact();
}

void DurationHistogram::compact() {
  rounded_ |= bins_.size() > kMostExact;
  std::sort(unsorted_.begin(), unsorted_.end());
  std::vector<Bin> added;
  added.reserve(unsorted_.size());
  for (const int64_t ns : unsorted_) added.push_back({ns, 1});
  unsorted_.clear();
  take_in(added);
}

void DurationHistogram::take_in(const std::vector<Bin>& sorted) {
  std::vector<Bin> merged(bins_.size() + sorted.size());
  std::ranges::merge(bins_, sorted, merged.begin(), {}, &Bin::ns, &Bin::ns);
  size_t kept = 0;
  for (Bin bin : merged) {
    if (rounded_) bin.ns = rounded(bin.ns);
    if (kept > 0 && merged[kept - 1].ns == bin.ns) bin.count += merged[--kept].count;
    merged[kept++] = bin;
  }
  bins_.assign(merged.begin(), merged.begin() + static_cast<ptrdiff_t>(kept));
}

int64_t DurationHistogram::percentile(int percent) {
  if (!unsorted_.empty()) compact();
  int64_t total = 0;
  for (const Bin& bin : bins_) total += bin.count;
  int64_t needed = (total * percent + 99) / 100;
  for (const Bin& bin : bins_)
    if ((needed -= bin.count) <= 0) return bin.ns;
  return bins_.back().ns;
}

}  // namespace nccl_profiler
