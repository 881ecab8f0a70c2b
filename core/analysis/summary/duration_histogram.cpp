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
  const auto theirs = bins_.insert(bins_.end(), other.bins_.begin(), other.bins_.end());
  std::inplace_merge(bins_.begin(), theirs, bins_.end(), [](const Bin& a, const Bin& b) { return a.ns < b.ns; });
  compact();
}

void DurationHistogram::compact() {
  rounded_ |= bins_.size() > kMostExact;
  std::sort(unsorted_.begin(), unsorted_.end());
  std::vector<Bin> merged;
  merged.reserve(bins_.size() + unsorted_.size());
  const auto put = [&](Bin bin) {
    if (rounded_) bin.ns = rounded(bin.ns);
    if (merged.empty() || merged.back().ns != bin.ns) return merged.push_back(bin);
    merged.back().count += bin.count;
  };
  auto bin = bins_.begin();
  for (const int64_t ns : unsorted_) {
    for (; bin != bins_.end() && bin->ns < ns; ++bin) put(*bin);
    put({ns, 1});
  }
  std::for_each(bin, bins_.end(), put);
  bins_.assign(merged.begin(), merged.end());
  unsorted_.clear();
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
