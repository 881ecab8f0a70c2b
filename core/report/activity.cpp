#include "core/report/activity.h"

#include <algorithm>

#include "core/job/bandwidth.h"
#include "core/report/series.h"

namespace nccl_profiler {
namespace {

// A cell takes about 9 bytes of the page.
constexpr size_t kCells = 560'000;
constexpr size_t kFewestPeriods = 8, kMostPeriods = 240;

// A job that keeps making communicators has rows only for the earlier ones.
std::vector<bool> detailed_comms(const Job& job) {
  const size_t most_rows = 12 * job.ranks.size() + 4096;
  std::vector<bool> detailed;
  size_t rows = 0;
  for (const Comm& comm : job.comms) {
    rows += comm.members.size();
    detailed.push_back(rows <= most_rows);
  }
  return detailed;
}

size_t affordable_periods(const Job& job, const std::vector<bool>& detailed) {
  size_t rows = 1;
  for (const Rank& rank : job.ranks) rows += rank.compute.empty() ? 1 : 3;
  for (size_t comm = 0; comm < job.comms.size(); ++comm)
    rows += detailed[comm] ? job.comms[comm].members.size() + 2 : 0;
  return std::clamp(kCells / rows, kFewestPeriods, kMostPeriods);
}

}  // namespace

size_t Activity::Calendar::first_ending_after(int64_t ns) {
  while (at > 0 && (*times)[at - 1].end_ns > ns) --at;
  while (at < times->size() && (*times)[at].end_ns <= ns) ++at;
  return at;
}

size_t Activity::Calendar::holding(int64_t ns) {
  return first_ending_after(ns) < times->size() && (*times)[at].start_ns <= ns ? at : times->size();
}

Activity::Activity(const Job& job)
    : job_(job),
      detailed_(detailed_comms(job)),
      steps_(find_steps(job, affordable_periods(job, detailed_))),
      times_(period_times(steps_, {})),
      ranks_(job.ranks.size()),
      bandwidth_(job.comms.size()) {
  for (size_t index = 0; index < ranks_.size(); ++index) {
    RankActivity& rank = ranks_[index];
    if (!job.ranks[index].steps.empty()) rank.own_times = period_times(steps_, job.ranks[index]);
    rank.calendar.times = rank.own_times.empty() ? &times_ : &rank.own_times;
    rank.row.resize(times_.size());
  }
}

Activity::Row* Activity::comm_row(RankActivity& rank, int comm) {
  if (comm < 0 || !detailed_[comm]) return nullptr;
  for (auto& [known, row] : rank.comm_rows)
    if (known == comm) return &row;
  return &rank.comm_rows.emplace_back(comm, Row(times_.size())).second;
}

void Activity::spread(RankActivity& rank, Row& row, Part part, int64_t start_ns, int64_t end_ns) {
  if (end_ns <= start_ns) return;
  const std::vector<Interval>& times = *rank.calendar.times;
  for (size_t at = rank.calendar.first_ending_after(start_ns); at < times.size() && times[at].start_ns < end_ns; ++at)
    row[at][part] += static_cast<double>(std::min(end_ns, times[at].end_ns) - std::max(start_ns, times[at].start_ns));
}

void Activity::on_launch(const Launch& launch) {
  if (launch.start_ns == kAbsent) return;
  RankActivity& rank = ranks_[launch.rank];
  const int64_t met_ns = std::min(launch.start_ns + std::max<int64_t>(launch.wait_ns, 0), launch.end_ns);
  const auto add = [&](Row& row, int64_t from_ns) {
    spread(rank, row, kWait, from_ns, met_ns);
    spread(rank, row, launch.wait_ns == kAbsent ? kUnsplit : kTransfer, std::max(from_ns, met_ns), launch.end_ns);
  };
  // Kernels on different streams may run at once; a rank's own row counts each moment once.
  add(rank.row, std::max(launch.start_ns, rank.busy_until_ns));
  rank.busy_until_ns = std::max(rank.busy_until_ns, launch.end_ns);
  if (Row* row = comm_row(rank, launch.comm)) add(*row, launch.start_ns);
}

void Activity::on_delay(const Delay& delay) {
  RankActivity& rank = ranks_[delay.rank];
  const size_t at = rank.calendar.holding(delay.time_ns);
  if (at == times_.size()) return;
  const Part part = delay.evidence == Evidence::kPairs ? kPairDelay : kCollectiveDelay;
  rank.row[at][part] += static_cast<double>(delay.new_ns);
  if (Row* row = comm_row(rank, delay.comm)) (*row)[at][part] += static_cast<double>(delay.ns);
}

void Activity::on_match(const Match& match) {
  if (match.comm < 0 || !detailed_[match.comm] || match.transfer_ns <= 0 || match.bytes <= 0) return;
  const size_t at = calendar_.holding(match.end_ns - match.transfer_ns / 2);
  if (at == times_.size()) return;
  std::vector<Bandwidth>& known = bandwidth_[match.comm];
  auto series = std::find_if(known.begin(), known.end(), [&](const Bandwidth& one) { return one.op == match.op; });
  if (series == known.end())
    series = known.insert(series, {match.op, std::vector<double>(times_.size()), std::vector<double>(times_.size())});
  series->bus_bytes[at] += static_cast<double>(match.bytes) * bus_factor(match.op, job_.comms[match.comm].size());
  series->transfer_ns[at] += static_cast<double>(match.transfer_ns);
}

void Activity::write_row(JsonWriter& json, const Row& row, Evidence evidence) const {
  const std::pair<std::string_view, Part> parts[] = {
      {"transfer", kTransfer},
      {"wait", kWait},
      {"unsplit", kUnsplit},
      {"delay", evidence == Evidence::kPairs ? kPairDelay : kCollectiveDelay}};
  std::vector<double> values(times_.size());
  for (const auto& [name, part] : parts) {
    for (size_t at = 0; at < row.size(); ++at) values[at] = row[at][part];
    write_series(json, name, values);
  }
}

void Activity::write_fields(JsonWriter& json, const StragglerVerdict& verdict) const {
  constexpr std::array<std::string_view, 3> kSources = {"pattern", "pytorch", "slices"};
  json.object("steps").field("source", kSources[static_cast<int>(steps_.source)]).field("rank", steps_.rank);
  json.field("calls", steps_.calls_per_step).field("count", steps_.count).array("periods");
  for (const Period& period : steps_.periods) {
    json.object().field("first", period.first_step).field("steps", period.steps);
    json.field("start", period.time.start_ns - job_.first_ns).field("end", period.time.end_ns - job_.first_ns).end();
  }
  json.end().end().array("activity");
  for (size_t index = 0; index < ranks_.size(); ++index) {
    const RankActivity& rank = ranks_[index];
    write_row(json.object(), rank.row, verdict.evidence[index]);
    std::vector<double> lengths;
    lengths.reserve(rank.own_times.size());
    for (const Interval& time : rank.own_times) lengths.push_back(static_cast<double>(time.end_ns - time.start_ns));
    write_series(json, "span", lengths);
    json.array("comms");
    for (const auto& [comm, row] : rank.comm_rows) {
      write_row(json.object().field("comm", comm), row, verdict.evidence[index]);
      json.end();
    }
    json.end().end();
  }
  json.end().field("detailed_comms", std::count(detailed_.begin(), detailed_.end(), true)).array("bandwidth");
  for (size_t comm = 0; comm < bandwidth_.size(); ++comm) {
    for (const Bandwidth& series : bandwidth_[comm]) {
      json.object().field("comm", comm).field("op", series.op.text());
      write_series(json, "bus_bytes", series.bus_bytes);
      write_series(json, "transfer", series.transfer_ns);
      json.end();
    }
  }
  json.end();
}

}  // namespace nccl_profiler
