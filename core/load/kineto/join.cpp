#include "core/load/kineto/join.h"

#include <fmt/core.h>

#include <map>
#include <unordered_map>
#include <unordered_set>

#include "core/base/parallel.h"
#include "core/base/words.h"
#include "core/load/kineto/kernel_match.h"
#include "core/model/comm_labels.h"

namespace nccl_profiler {
namespace {

// PyTorch's kernel times, on the job's clock, for launches that NCCL did not time.
using TorchTimes = std::unordered_map<int64_t, Interval>;  // by launch_key

// A launch is known by its `kernel`. One that has none is a single operation, and gets a negative key from its `order`.
constexpr int64_t launch_key(int64_t kernel, int64_t order) { return kernel >= 0 ? kernel : -1 - order; }

// Delivers a rank's operations with those times filled in.
class TorchTimesCursor : public OpCursor {
 public:
  TorchTimesCursor(std::unique_ptr<OpCursor> inner, std::shared_ptr<const TorchTimes> times)
      : inner_(std::move(inner)), times_(std::move(times)) {}

  bool read(std::vector<Op>& out) override {
    const size_t first = out.size();
    if (!inner_->read(out)) return false;
    for (size_t i = first; i < out.size(); ++i) apply_times(out[i]);
    return true;
  }

 private:
  void apply_times(Op& op) const {
    // The offset may come from the host's times, in which a launch trails its call. This is an allowance for that.
    constexpr int32_t kPlacingErrorNs = 50'000;
    const auto found = times_->find(launch_key(op.kernel, op.order));
    if (found == times_->end() || (op.state != State::kDone && op.state != State::kUnknown)) return;
    if (!op.lower_bound) op.start_ns = found->second.start_ns;
    op.dur_ns = found->second.end_ns - found->second.start_ns;
    op.clock_error_ns = std::max(op.clock_error_ns, kPlacingErrorNs);
    op.state = State::kDone;
    op.untimed = {};
    op.lower_bound = op.repaired = false;
  }

  std::unique_ptr<OpCursor> inner_;
  std::shared_ptr<const TorchTimes> times_;
};

// The kernels of one GPU in one trace.
struct GpuKernels {
  size_t trace = 0;
  std::vector<const TorchKernel*> kernels;
};

using RanksByPid = std::unordered_multimap<int64_t, const Rank*>;

// The job's rank that these kernels belong to, or kNoRank. The plugin's ranks need not be PyTorch's numbers unless a
// launcher gave them, and containers repeat process ids. So a rank that agrees in both is taken first. After that comes
// the launcher's number, then a process id that only one rank has, and then a number that a communicator gave.
int rank_of(const Job& job, const RanksByPid& by_pid, const TorchTrace& trace, int device, bool several_gpus) {
  const auto same_process = [&](const Rank& rank) {
    return rank.traced && rank.header.pid == trace.pid && (!several_gpus || rank.header.device == device) &&
           (trace.host.empty() || rank.header.host == trace.host);
  };
  const bool numbered = trace.rank >= 0 && trace.rank < std::ssize(job.ranks) && job.ranks[trace.rank].traced;
  if (numbered && same_process(job.ranks[trace.rank])) return trace.rank;
  const bool trusted = numbered && !several_gpus && job.rank_source != RankSource::kHostAndGpu;
  if (job.rank_source == RankSource::kLauncher && trace.rank >= 0 && !several_gpus)
    return trusted ? trace.rank : kNoRank;
  const auto [first, last] = by_pid.equal_range(trace.pid);
  const auto is_same = [&](const auto& entry) { return same_process(*entry.second); };
  if (std::count_if(first, last, is_same) == 1) return std::find_if(first, last, is_same)->second->rank;
  return trusted ? trace.rank : kNoRank;
}

// `offset_ns` is PyTorch's clock less the job's.
void add_moved(const IntervalSet& times, int64_t offset_ns, std::vector<IntervalSet::Range>& out) {
  for (const IntervalSet::Range& range : times.ranges())
    out.push_back({range.begin - offset_ns, range.end - offset_ns});
}

void add_steps(const TorchTrace& trace, int64_t offset_ns, std::vector<Step>& steps) {
  std::unordered_set<int64_t> known;
  for (const Step& step : steps) known.insert(step.number);
  for (const Step& step : trace.steps)
    if (known.insert(step.number).second)
      steps.push_back({step.number, {step.time.start_ns - offset_ns, step.time.end_ns - offset_ns}});
  std::sort(steps.begin(), steps.end(), [](auto& a, auto& b) { return a.time.start_ns < b.time.start_ns; });
}

// For each communicator, the groups that PyTorch gave its kernels, by name.
using GroupsSeen = std::map<int, std::map<std::string, const TorchGroup*>>;

struct RankJoin {
  GroupsSeen groups;
  int64_t clock_gap_ns = 0;  // between the two traces, by the host's own clock
};

RankJoin join_rank(const Job& job, Rank& rank, const std::vector<GpuKernels>& gpus,
                   const std::vector<TorchTrace>& traces, Join& join) {
  const PluginLaunches recorded = read_plugin_launches(rank);
  const auto times = std::make_shared<TorchTimes>();
  RankJoin result;
  std::vector<IntervalSet::Range> compute, communication;
  for (const GpuKernels& gpu : gpus) {
    const TorchTrace& trace = traces[gpu.trace];
    const std::vector<KernelMatch> matches = match_kernels(job, recorded, trace, gpu.kernels);
    std::vector<int64_t> offsets;
    for (size_t i = 0; i < matches.size(); ++i) {
      if (matches[i].launch < 0) continue;
      const TorchKernel& kernel = *gpu.kernels[i];
      const PluginLaunch& launch = recorded.launches[matches[i].launch];
      const int64_t offset_ns = offsets.emplace_back(matches[i].offset_ns);
      join.kernels[gpu.trace][&kernel - trace.kernels.data()] = {rank.rank, launch.first_order};
      if (kernel.group >= 0 && !trace.groups[kernel.group].name.empty())
        result.groups[launch.comm][trace.groups[kernel.group].name] = &trace.groups[kernel.group];
      if (launch.start_ns < 0)
        (*times)[launch_key(launch.kernel, launch.first_order)] = {kernel.time.start_ns - offset_ns,
                                                                   kernel.time.end_ns - offset_ns};
    }
    if (offsets.empty()) continue;
    // All of a trace's steps and kernels move by the median offset, which keeps their lengths exact.
    std::sort(offsets.begin(), offsets.end());
    const int64_t offset_ns = offsets[offsets.size() / 2];
    add_steps(trace, offset_ns, rank.steps);
    add_moved(trace.compute, offset_ns, compute);
    add_moved(trace.communication, offset_ns, communication);
    std::ranges::copy(trace.other_communication, std::back_inserter(rank.other_communication));
    const int64_t host_offset_ns = rank.clock < 0 ? 0 : job.clocks[rank.clock].offset_at(rank.first_ns);
    result.clock_gap_ns = std::max(result.clock_gap_ns, std::abs(offset_ns + host_offset_ns));
  }
  rank.compute = as_intervals(IntervalSet(std::move(compute)));
  rank.communication = as_intervals(IntervalSet(std::move(communication)));
  if (!times->empty())
    rank.open = [open = std::move(rank.open), times] { return std::make_unique<TorchTimesCursor>(open(), times); };
  return result;
}

void name_comms(Job& job, const std::vector<RankJoin>& by_rank, Join& join) {
  GroupsSeen all;
  for (const RankJoin& rank : by_rank)
    for (const auto& [comm, groups] : rank.groups) all[comm].insert(groups.begin(), groups.end());
  join.groups.resize(job.comms.size());
  for (const auto& [comm, groups] : all) {
    if (groups.size() != 1) continue;
    join.groups[comm] = *groups.begin()->second;
    if (job.comms[comm].name.empty()) job.comms[comm].name = join.groups[comm].comm_name();
  }
  label_comms(job);
}

void warn_of_clock_gap(Job& job, const std::vector<RankJoin>& by_rank) {
  // Both traces claim the same host's clock, so a gap this large is no drift.
  constexpr int64_t kSuspiciousNs = 1'000'000'000;
  int64_t gap_ns = 0;
  for (const RankJoin& rank : by_rank) gap_ns = std::max(gap_ns, rank.clock_gap_ns);
  if (gap_ns < kSuspiciousNs) return;
  job.warnings.push_back(
      fmt::format("PyTorch's kernels match the plugin's operations, but their times are {} apart. Check that both "
                  "traces are of the same run.",
                  duration_text(static_cast<double>(gap_ns))));
}

void count_matches(Job& job, const std::vector<TorchTrace>& traces, Join& join) {
  std::vector<std::string> unmatched_files;
  for (size_t i = 0; i < traces.size(); ++i) {
    const std::vector<JoinedKernel>& kernels = join.kernels[i];
    const int64_t matched = std::count_if(kernels.begin(), kernels.end(), [](auto& each) { return each.rank >= 0; });
    join.matched += matched;
    join.unmatched += std::ssize(kernels) - matched;
    if (matched == 0) unmatched_files.push_back(traces[i].file.string());
  }
  if (join.matched == 0 || unmatched_files.empty()) return;
  job.warnings.push_back(
      fmt::format("no NCCL kernel could be matched in {}{}. Such a file may be from another run, or from a rank or a "
                  "time that the plugin's "
                  "traces do not cover.",
                  unmatched_files.front(),
                  unmatched_files.size() > 1 ? " and " + counted(std::ssize(unmatched_files) - 1, "more file") : ""));
}

}  // namespace

Join join_with_pytorch(Job& job, const std::vector<TorchTrace>& traces) {
  Join join;
  RanksByPid by_pid;
  for (const Rank& rank : job.ranks) by_pid.emplace(rank.header.pid, &rank);
  std::vector<std::vector<GpuKernels>> gpus(job.ranks.size());
  for (size_t i = 0; i < traces.size(); ++i) {
    join.kernels.emplace_back(traces[i].kernels.size());
    std::map<int, GpuKernels> by_device;
    for (const TorchKernel& kernel : traces[i].kernels)
      by_device.try_emplace(kernel.device, GpuKernels{i}).first->second.kernels.push_back(&kernel);
    for (auto& [device, gpu] : by_device)
      if (const int rank = rank_of(job, by_pid, traces[i], device, by_device.size() > 1); rank >= 0)
        gpus[rank].push_back(std::move(gpu));
  }
  std::vector<RankJoin> by_rank(job.ranks.size());
  parallel_for(job.ranks.size(), [&](size_t rank) {
    if (!gpus[rank].empty()) by_rank[rank] = join_rank(job, job.ranks[rank], gpus[rank], traces, join);
  });
  name_comms(job, by_rank, join);
  warn_of_clock_gap(job, by_rank);
  count_matches(job, traces, join);
  return join;
}

}  // namespace nccl_profiler
