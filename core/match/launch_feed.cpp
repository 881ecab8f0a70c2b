#include "core/match/launch_feed.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "core/base/parallel.h"

namespace nccl_profiler {
namespace {

// Such a launch is part of a large all-to-all, in which all ranks together have their number squared.
constexpr size_t kLargeLaunch = 256;

// Sorts by kernel; an operation with none goes behind those called before it.
void sort_by_kernel(std::vector<Op>& ops) {
  int64_t highest = kAbsent;
  const auto in_place = [&](const Op& op) {
    const bool rising = op.kernel >= highest || op.kernel < 0;
    highest = std::max(highest, op.kernel);
    return rising;
  };
  const auto splits_kernel = [](const Op& a, const Op& b) { return a.kernel < 0 && b.kernel >= 0; };
  if (std::all_of(ops.begin(), ops.end(), in_place) &&
      std::adjacent_find(ops.begin(), ops.end(), splits_kernel) == ops.end())
    return;
  std::vector<std::tuple<int64_t, bool, size_t>> keys;
  highest = kAbsent;
  for (const Op& op : ops) {
    highest = std::max(highest, op.kernel);
    keys.emplace_back(op.kernel >= 0 ? op.kernel : highest, op.kernel < 0, keys.size());
  }
  std::sort(keys.begin(), keys.end());
  std::vector<Op> sorted;
  sorted.reserve(ops.size());
  for (const auto& key : keys) sorted.push_back(ops[std::get<2>(key)]);
  ops.swap(sorted);
}

// The calls of one group may alternate between communicators, so the latest kernels may not be whole yet.
int64_t first_open_kernel(const std::vector<Op>& in_call_order) {
  int64_t kernel = INT64_MAX;
  for (const Op& op : std::span(in_call_order).last(std::min(kKernelReach, in_call_order.size())))
    if (op.kernel >= 0) kernel = std::min(kernel, op.kernel);
  return kernel;
}

}  // namespace

LaunchFeed::LaunchFeed(const Job& job, std::function<void(int, const Gap&)> on_skip)
    : job_(job), on_skip_(std::move(on_skip)), sources_(job.ranks.size()) {
  for (const Rank& rank : job.ranks) {
    if (rank.open) sources_[rank.rank].cursor = rank.open();
    sources_[rank.rank].skipped = SkippedOrders(rank.unread.calls);
  }
  for (size_t i = 1; i < std::min(usable_cores(), job.ranks.size() + 1); ++i) {
    readers_.emplace_back([this] {
      std::unique_lock lock(mutex_);
      for (;;) {
        queued_.wait(lock, [this] { return stopping_ || !queue_.empty(); });
        if (stopping_) return;
        read_one(lock);
      }
    });
  }
}

LaunchFeed::~LaunchFeed() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  queued_.notify_all();
  for (std::thread& reader : readers_) reader.join();
}

void LaunchFeed::read_ahead(Source& source) {
  // Bounds the memory where the kernel that is waited for never comes, because its lines were lost.
  constexpr size_t kMostHeld = 8192;
  std::vector<Op>& ops = source.ahead;
  for (bool more = true; more && ops.empty();) {
    ops.assign(source.held.begin(), source.held.end());
    more = source.cursor->read(ops);
    for (const Op& op : std::span(ops).subspan(source.held.size())) source.skipped.see(op, source.skips);
    const int64_t open_kernel = more && source.held.size() < kMostHeld ? first_open_kernel(ops) : INT64_MAX;
    sort_by_kernel(ops);
    // A graph's replay is numbered when it runs, so its kernel may belong before those of calls that were read already.
    const auto must_wait = [&](const Op& op) {
      if (op.kernel < 0 || open_kernel == INT64_MAX) return false;
      if (op.kernel >= open_kernel || (source.has_graphs && op.kernel > source.last_kernel + 1)) return true;
      source.last_kernel = std::max(source.last_kernel, op.kernel);
      return false;
    };
    for (size_t at = kLargeLaunch; at < ops.size(); at += kLargeLaunch / 2)
      source.has_large_launches |= ops[at].kernel >= 0 && ops[at].kernel == ops[at - kLargeLaunch / 2].kernel;
    const auto first_held = std::find_if(ops.begin(), ops.end(), must_wait);
    source.held = std::vector(first_held, ops.end());
    ops.erase(first_held, ops.end());
    for (const Op& op : ops) source.last_kernel = std::max(source.last_kernel, op.kernel);
  }
  if (source.has_large_launches) ops.shrink_to_fit();
}

void LaunchFeed::request(int rank) {
  Source& source = sources_[rank];
  if (source.stage != Stage::kIdle || !source.cursor) return;
  source.stage = Stage::kQueued;
  queue_.push_back(rank);
  queued_.notify_one();
}

void LaunchFeed::read_one(std::unique_lock<std::mutex>& lock) {
  Source& source = sources_[queue_.front()];
  queue_.pop_front();
  source.stage = Stage::kReading;
  ++reading_;
  lock.unlock();
  std::exception_ptr failure;
  try {
    read_ahead(source);
  } catch (...) {
    failure = std::current_exception();
  }
  lock.lock();
  if (failure) failure_ = failure;
  source.stage = Stage::kRead;
  --reading_;
  read_.notify_one();
}

void LaunchFeed::start() {
  const std::lock_guard lock(mutex_);
  for (size_t rank = 0; rank < sources_.size(); ++rank) {
    Source& source = sources_[rank];
    source.has_graphs = !job_.ranks[rank].captures.empty();
    source.is_due = false;
    if (source.stage == Stage::kRead && source.ahead.empty()) source.stage = Stage::kIdle;
    request(static_cast<int>(rank));
  }
}

void LaunchFeed::pause() {
  std::unique_lock lock(mutex_);
  for (const int rank : queue_) sources_[rank].stage = Stage::kIdle;
  queue_.clear();
  read_.wait(lock, [this] { return reading_ == 0; });
}

[[gnu::noinline]] void LaunchFeed::take_batch(int rank) {
  Source& source = sources_[rank];
  source.batch.clear();
  source.used = 0;
  std::unique_lock lock(mutex_);
  if (std::exchange(source.is_due, false)) request(rank);
  if (source.stage == Stage::kIdle) return;
  while (source.stage != Stage::kRead) queue_.empty() ? read_.wait(lock) : read_one(lock);
  if (failure_) std::rethrow_exception(failure_);
  source.batch.swap(source.ahead);
  for (const Gap& skip : std::exchange(source.skips, {})) on_skip_(rank, skip);
  source.stage = Stage::kIdle;
  source.is_due = source.has_large_launches && !source.batch.empty();
  if (source.has_large_launches) source.ahead = {};
  if (!source.batch.empty() && !source.is_due) request(rank);
}

void LaunchFeed::release(int rank) {
  Source& source = sources_[rank];
  if (!source.is_due || source.used < kLargeLaunch) return;
  source.batch = std::vector(source.batch.begin() + static_cast<ptrdiff_t>(source.used), source.batch.end());
  source.used = 0;
}

std::span<const Op> LaunchFeed::next(int rank) {
  Source& source = sources_[rank];
  if (source.used == source.batch.size()) take_batch(rank);
  const std::span<const Op> rest = std::span(source.batch).subspan(source.used);
  size_t count = rest.empty() ? 0 : 1;
  while (count < rest.size() && rest[0].kernel >= 0 && rest[count].kernel == rest[0].kernel &&
         rest[count].comm == rest[0].comm)
    ++count;
  source.used += count;
  if (rest.size() > kOpsAhead) prefetch<sizeof(Op)>(&rest[kOpsAhead]);
  return rest.first(count);
}

}  // namespace nccl_profiler
