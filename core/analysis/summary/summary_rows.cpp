#include "core/analysis/summary/summary_rows.h"

#include <bit>
#include <set>
#include <span>

#include "core/base/parallel.h"

namespace nccl_profiler {
namespace {

// This leaves room for a sweep over every power of two, as nccl-tests makes, or for a model's gradient buckets. With
// more, ever-changing sizes would only cost more memory before they are put into ranges.
constexpr int kMostSizes = 64;

int64_t power_of_two(int64_t bytes) { return static_cast<int64_t>(std::bit_width(static_cast<uint64_t>(bytes))); }

// Makes the row's sizes and protocol hold for further calls.
void widen(SummaryRow& row, int64_t least_bytes, int64_t most_bytes, Name proto) {
  row.bytes = std::min(row.bytes, least_bytes);
  row.bytes_max = std::max(row.bytes_max, most_bytes);
  if (row.proto != proto) row.proto = {};
}

}  // namespace

void RowBuilder::OpenRow::merge(const OpenRow& other) {
  widen(row, other.row.bytes, other.row.bytes_max, other.row.proto);
  row.totals += other.row.totals;
  for (double SummaryRow::*sum : {&SummaryRow::uneven_bytes, &SummaryRow::busiest_bytes, &SummaryRow::all_ranks_bytes})
    row.*sum += other.row.*sum;
  times.merge(other.times);
}

void RowBuilder::OpenRow::merge_comm(const OpenRow& other) {
  merge(other);
  ++row.comms;
  const SummaryRow& theirs = other.row;
  if (theirs.slowest_comm < 0 || (row.slowest_comm >= 0 && row.slowest_busbw_gbs <= theirs.slowest_busbw_gbs)) return;
  row.slowest_comm = theirs.slowest_comm;
  row.slowest_busbw_gbs = theirs.slowest_busbw_gbs;
}

RowBuilder::OpenRow& RowBuilder::row_for(const Match& match, RowKind kind) {
  const Op& op = *match.ops[0];
  const bool sized = match.bytes >= 0;
  Key key{match.comm,
          match.op,
          op.algo,
          kind,
          sized ? SizeUnit::kBytes : SizeUnit::kElements,
          sized ? match.bytes : op.count,
          match.in_all_to_all        ? AllToAllPart::kPair
          : match.busiest_bytes >= 0 ? AllToAllPart::kUneven
                                     : AllToAllPart::kNone};
  if (const auto found = rows_.find(key); found != rows_.end()) return found->second;
  if (int& sizes = sizes_seen_[{match.comm, match.op.id()}]; sizes < kMostSizes || !sized) {
    ++sizes;
  } else {
    key.unit = SizeUnit::kPowerOfTwo;
    key.size = power_of_two(match.bytes);
  }
  const SummaryRow blank{match.comm, kind,        match.op,    op.algo,
                         op.proto,   match.bytes, match.bytes, sized ? kAbsent : op.count};
  return rows_.try_emplace(key, OpenRow{blank}).first->second;
}

void RowBuilder::add(const Match& match, RowKind kind) {
  auto& [row, times] = row_for(match, kind);
  widen(row, match.bytes, match.bytes, match.ops[0]->proto);
  row.totals += CallTotals::of(job_, match);
  if (match.transfer_ns >= 0) times.add(match.transfer_ns);
  if (match.busiest_bytes < 0) return;
  row.uneven_bytes += static_cast<double>(match.bytes);
  row.busiest_bytes += static_cast<double>(match.busiest_bytes);
  row.all_ranks_bytes += static_cast<double>(match.bytes) * static_cast<double>(match.ops.size());
}

// Where an operation had too many sizes, its first ones now join their ranges too, so that no two rows overlap.
std::vector<RowBuilder::SortedRows> RowBuilder::sorted_by_comm(AllToAllRows all_to_alls) const {
  std::set<std::pair<int, uint16_t>> in_ranges;
  std::set<int> with_all_to_alls;
  for (const auto& [key, open] : rows_) {
    if (key.unit == SizeUnit::kPowerOfTwo) in_ranges.emplace(key.comm, key.op.id());
    if (key.op == kAlltoAll && all_to_alls == AllToAllRows::kBrief) with_all_to_alls.insert(key.comm);
  }
  std::vector<SortedRows> by_comm(job_.comms.size());
  for (const auto& [key, open] : rows_) {
    const AllToAllPart part = with_all_to_alls.contains(key.comm) ? key.part : AllToAllPart::kNone;
    if (part == AllToAllPart::kPair) continue;
    const bool ranged = key.unit != SizeUnit::kElements && in_ranges.contains({key.comm, key.op.id()});
    SortedRows::key_type place{key.op.text(), ranged ? SizeUnit::kPowerOfTwo : key.unit, key.kind,
                               ranged ? power_of_two(open.row.bytes) : key.size, key.algo.text()};
    if (part == AllToAllPart::kUneven) place = {key.op.text(), SizeUnit::kAnySize, key.kind, 0, key.algo.text()};
    if (const auto [found, is_new] = by_comm[key.comm].try_emplace(place, open); !is_new) found->second.merge(open);
  }
  return by_comm;
}

SummaryRow RowBuilder::closed(OpenRow& open, const Hardware& hardware) const {
  SummaryRow row = open.row;
  if (row.bytes_max == row.bytes) row.bytes_max = kAbsent;
  if (row.totals.timed_calls == 0) return row;
  row.min_ns = open.times.percentile(0);
  row.p50_ns = open.times.percentile(50);
  row.p90_ns = open.times.percentile(90);
  row.p99_ns = open.times.percentile(99);
  row.max_ns = open.times.percentile(100);
  const Throughput& all = row.totals.throughput;
  if (row.p50_ns == 0 || all.ns == 0 || row.kind == RowKind::kUnmatched) return row;
  row.algbw_gbs = row.bytes_max >= 0 ? algbw_gbs(all.bytes, all.ns)
                                     : algbw_gbs(static_cast<double>(row.bytes), static_cast<double>(row.p50_ns));
  const double factor = bus_factor(row.op, job_.comms[row.comm].size());
  row.busbw_gbs = row.algbw_gbs * (row.skew() >= 0 && all.bytes > 0 ? all.bus_bytes / all.bytes : factor);
  const double bytes = all.bytes / static_cast<double>(row.totals.timed_calls);
  if (const auto expected = hardware.expect(row.comm, row.op, bytes); expected && row.skew() < 0) {
    if (expected->ns > 0) row.expected_busbw_gbs = algbw_gbs(bytes, expected->ns) * factor;
    row.latency_bound = expected->latency_bound;
    row.is_large = expected->is_large && !row.inflated() && row.totals.incomplete_calls == 0;
  }
  return row;
}

void RowBuilder::finish(const std::vector<CommFamily>& families, AllToAllRows all_to_alls,
                        std::vector<SummaryRow>& comm_rows, std::vector<SummaryRow>& family_rows) const {
  const Hardware hardware(job_);
  std::vector<SortedRows> by_comm = sorted_by_comm(all_to_alls);
  parallel_for(by_comm.size(), [&](size_t comm) {
    for (auto& [place, open] : by_comm[comm]) open.times.compact();
  });
  for (SortedRows& rows : by_comm) {
    for (auto& [place, open] : rows) {
      open.row.hides_sends =
          all_to_alls == AllToAllRows::kBrief && open.row.op == kAlltoAll && open.row.kind == RowKind::kComposite;
      open.row.slowest_busbw_gbs = comm_rows.emplace_back(closed(open, hardware)).busbw_gbs;
      if (open.row.slowest_busbw_gbs >= 0) open.row.slowest_comm = open.row.comm;
    }
  }

  std::vector<std::vector<const OpenRow*>> alike;  // for each row of a family, its communicators' rows
  for (const CommFamily& family : families) {
    std::map<SortedRows::key_type, std::vector<const OpenRow*>> by_place;
    for (const int comm : family)
      for (const auto& [place, open] : by_comm[comm]) by_place[place].push_back(&open);
    for (auto& [place, rows] : by_place) alike.push_back(std::move(rows));
  }
  std::vector<OpenRow> merged(alike.size());
  parallel_for(alike.size(), [&](size_t at) {
    merged[at] = *alike[at][0];
    for (const OpenRow* open : std::span(alike[at]).subspan(1)) merged[at].merge_comm(*open);
  });
  for (OpenRow& open : merged) family_rows.push_back(closed(open, hardware));
}

}  // namespace nccl_profiler
