// Takes operations through the drain's stages, with the time in the test's hands.
#include <memory>
#include <set>

#include "plugin/drain/loss_report.h"
#include "plugin/record/event_pool.h"
#include "plugin/record/records.h"
#include "plugin/timer/event_timer.h"
#include "plugin/timer/stamp_timer.h"
#include "test/unit/catch.h"

namespace nccl_profiler {
namespace {

constexpr NameId kAllReduce = 9;
constexpr int64_t kHostStart = 1000 * kSecond, kGpuAhead = 77 * kSecond;

struct Bench {
  explicit Bench(NcclBuild build = {5, 22809}) : comm({.comm_rank = 0, .comm_size = 2}, quirks_of(build), finished) {}

  Operation& call(NameId kind = kAllReduce, uint8_t channels = 1) {
    Operation& op = operations.create(calls++);
    op.comm = &comm;
    op.arguments = {.root_or_peer = 1, .op = kind};
    op.call_ns = op.not_before_ns = op.active_ns = context.now;
    op.channels = channels;
    return op;
  }
  Operation& launch(int64_t kernel, uint8_t channels = 1, NameId kind = kAllReduce) {
    Operation& op = call(kind, channels);
    op.kernel = kernel;
    comm.timer->launch(op);
    return op;
  }
  void pass(int64_t ns) {
    context.now += ns;
    comm.calls.review(context.now);
    if (comm.timer != nullptr) comm.timer->review();
  }

  OperationTable operations;
  OperationList finished{Stage::kFinished};
  TimerContext context{.now = kHostStart};
  Comm comm;
  int64_t calls = 0;
};

struct StampBench : Bench {
  explicit StampBench(NcclBuild build = {5, 22809}) : Bench(build) {
    comm.timer = std::make_unique<StampTimer>(comm, context, finished);
    context.now += kMillisecond;
  }
  // The stamps are given from the bench's start, and are seen a millisecond later.
  void report(Operation& op, bool is_end, int64_t after_ns, unsigned channel = 0) {
    StampTimer& timer = StampTimer::of(op);
    const int64_t stamp = kHostStart + kGpuAhead + kMillisecond + after_ns;
    timer.sight(op, kHostStart + 2 * kMillisecond + after_ns, is_end);
    timer.time_stamp(op, stamp, kHostStart + 2 * kMillisecond + after_ns);
    is_end ? timer.end(op, channel, stamp) : timer.start(op, channel, stamp);
  }
};

int64_t duration(const Operation& op) { return op.gpu_time.end - op.gpu_time.start; }

TEST_CASE("an operation goes through its stages, and lasts from its first start to its last end") {
  StampBench bench;
  Operation& op = bench.launch(0, 2);
  CHECK((op.stage() == Stage::kAwaitingStamps && bench.comm.timer->state_of(op) == State::kEnqueued));
  bench.report(op, false, 100, 1);
  bench.report(op, false, 132, 0);
  bench.report(op, true, 5000, 0);
  CHECK(bench.comm.timer->state_of(op) == State::kStarted);
  bench.report(op, true, 4000, 1);
  CHECK(op.stage() == Stage::kHeld);
  bench.pass(kMillisecond);
  CHECK((op.stage() == Stage::kFinished && op.state == State::kDone && op.untimed == Untimed::kNo));
  CHECK(duration(op) == 4900);
}

TEST_CASE("the works of one kernel may be reported in any order") {
  // Each is a work's number and whether it is its end. The first work's stamps are 0 and 9000, the second's 32 and
  // 9032.
  using Order = std::vector<std::pair<int, bool>>;
  const Order order =
      GENERATE(Order{{0, false}, {1, false}, {0, true}, {1, true}}, Order{{0, false}, {0, true}, {1, false}, {1, true}},
               Order{{1, false}, {0, false}, {0, true}, {1, true}}, Order{{1, false}, {1, true}, {0, false}, {0, true}},
               Order{{0, false}, {1, false}, {1, true}, {0, true}});
  StampBench bench({7, 23102});
  Operation* works[] = {&bench.launch(0), &bench.launch(0)};
  for (const auto& [work, is_end] : order) bench.report(*works[work], is_end, 32 * work + (is_end ? 9000 : 0));
  bench.pass(kMillisecond);
  for (const Operation* op : works) CHECK((op->untimed == Untimed::kNo && duration(*op) == 9000));
}

// Runs one operation on channel 0 for each pair of stamps. Returns why each has no time.
std::vector<Untimed> judged(StampBench& bench, const std::vector<std::pair<int64_t, int64_t>>& stamps) {
  std::vector<Operation*> ops;
  ops.reserve(stamps.size());
  while (ops.size() < stamps.size()) ops.push_back(&bench.launch(std::ssize(ops)));
  for (size_t i = 0; i < ops.size(); ++i) {
    bench.report(*ops[i], false, stamps[i].first);
    bench.report(*ops[i], true, stamps[i].second);
  }
  bench.pass(kSecond);
  std::vector<Untimed> reasons;
  for (const Operation* op : ops) {
    CHECK(op->stage() == Stage::kFinished);
    reasons.push_back(op->untimed);
  }
  return reasons;
}

TEST_CASE("a stamp that cannot be the operation's own gives no time, and spoils no later one") {
  using Reasons = std::vector<Untimed>;
  StampBench bench;
  SECTION("a start that repeats the one before") {
    CHECK(judged(bench, {{100, 200}, {100, 200}, {500, 600}}) ==
          Reasons{Untimed::kNo, Untimed::kBadStamps, Untimed::kNo});
  }
  SECTION("an end before its start") {
    CHECK(judged(bench, {{300, 200}, {500, 600}}) == Reasons{Untimed::kBadStamps, Untimed::kNo});
  }
  SECTION("a start long before the call") {
    CHECK(judged(bench, {{-50 * kMillisecond, 200}, {500, 600}}) == Reasons{Untimed::kBadStamps, Untimed::kNo});
  }
}

TEST_CASE("two kernels within one tick of a coarse timer both keep their times") {
  StampBench bench;
  CHECK(judged(bench, {{100, 100}, {100, 1100}}) == std::vector{Untimed::kNo, Untimed::kNo});
}

TEST_CASE("after a send to self that NCCL does not count, no stamp is trusted") {
  const bool miscounts = GENERATE(true, false);
  StampBench bench(miscounts ? NcclBuild{5, 22809} : NcclBuild{7, 23102});
  static_cast<StampTimer&>(*bench.comm.timer).note_unseen_self_send();
  CHECK(judged(bench, {{100, 200}, {500, 600}}) == std::vector(2, miscounts ? Untimed::kAfterSelfSend : Untimed::kNo));
}

TEST_CASE("sends whose other channels never report do not pile up") {
  StampBench bench;
  for (int64_t kernel = 0; kernel < 3000; ++kernel) {
    Operation& op = bench.launch(kernel, 4, Names::kSend);
    bench.report(op, false, 100 * kernel);
    bench.report(op, true, 100 * kernel + 10);
  }
  CHECK(bench.comm.timer->size() < 1500);
  bench.finished.for_each([](const Operation& op) { CHECK((op.untimed == Untimed::kPartial && duration(op) == 10)); });
}

TEST_CASE("a stuck send stays open however much of its own kernel gets past it") {
  StampBench bench;
  Operation& stuck = bench.launch(0, 1, Names::kSend);
  bench.report(stuck, false, 0, 1);
  for (int64_t work = 0; work < 2000; ++work) {
    Operation& op = bench.launch(0, 1, Names::kSend);
    bench.report(op, false, 100 * work);
    bench.report(op, true, 100 * work + 10);
  }
  bench.launch(1);
  bench.pass(kSecond);
  CHECK(bench.comm.timer->state_of(stuck) == State::kStarted);
}

TEST_CASE("an end that may be thread 0's proves nothing, until a later kernel has ended") {
  StampBench bench;
  Operation* ops[] = {&bench.launch(0), &bench.launch(1)};
  for (int64_t at = 0; Operation * op : ops) {
    op->may_end_early = true;
    bench.report(*op, false, at += 1000);
    bench.report(*op, true, at += 1000);
  }
  bench.pass(kMillisecond);
  CHECK((ops[0]->untimed == Untimed::kEarlyEnd && ops[0]->state == State::kDone));
  CHECK((ops[1]->untimed == Untimed::kEarlyEnd && ops[1]->state == State::kUnknown));
}

TEST_CASE("a call is given up only once a later one has been launched") {
  Bench bench;
  Operation &skipped = bench.call(), &later = bench.call();
  bench.comm.calls.add(skipped, true);
  bench.comm.calls.group_returned(0, skipped.call_ns, ReturnRecord::kHandOverDeferred, bench.context.now);
  bench.pass(100 * kSecond);
  CHECK((skipped.stage() == Stage::kCalled && skipped.state == State::kEnqueued));
  bench.comm.calls.note_launch(later, 0);
  bench.pass(1);
  bench.pass(2 * kSecond);
  CHECK((skipped.stage() == Stage::kFinished && skipped.untimed == Untimed::kNoKernelEvents));
}

TEST_CASE("the three parts of a launch meet in any order") {
  std::array<int, 3> parts = {0, 1, 2};
  for (int turns = GENERATE(range(0, 6)); turns > 0; --turns) std::next_permutation(parts.begin(), parts.end());
  Bench bench;
  const TraceClock clock(false);
  auto& timer = static_cast<EventTimer&>(
      *(bench.comm.timer = std::make_unique<EventTimer>(bench.context, clock, bench.finished)));
  const uint64_t ticks = read_ticks(false);
  Operation* op = nullptr;
  for (const int part : parts) {
    if (part == 0) timer.name_launch(5, 40), op = &bench.launch(5);
    if (part == 1) timer.note_marked(40, Untimed::kNo);
    if (part == 2)
      timer.add({.kind = EventReading::Kind::kEnded,
                 .launch = 40,
                 .start = 100,
                 .end = 7100,
                 .ticks_before = ticks,
                 .ticks_after = ticks,
                 .ticks_seen = ticks + kMillisecond});
    bench.pass(kMillisecond);
  }
  CHECK((op->stage() == Stage::kFinished && op->state == State::kDone && duration(*op) == 7000));
  CHECK(timer.size() == 0);
}

TEST_CASE("while the driver is blocked, nothing is said of a launch's progress") {
  Bench bench;
  const TraceClock clock(false);
  auto& timer = static_cast<EventTimer&>(
      *(bench.comm.timer = std::make_unique<EventTimer>(bench.context, clock, bench.finished)));
  timer.name_launch(0, 0);
  Operation& op = bench.launch(0);
  timer.note_marked(0, Untimed::kNo);
  CHECK(timer.state_of(op) == State::kEnqueued);
  bench.context.driver_blocked = true;
  CHECK(timer.state_of(op) == State::kUnknown);
  timer.give_up_all(State::kAborted);
  CHECK((op.untimed == Untimed::kCudaBlocked && op.state == State::kUnknown));
}

TEST_CASE("the event pool lends each pair once, and hands them on in order") {
  static int events = 0;
  events = 0;
  CudaDriver driver{};
  driver.create_event = [](void** event, unsigned) {
    return *event = &events, ++events > 7 ? 2 : CudaDriver::kSuccess;
  };
  EventPool pool(driver, nullptr, 0, 10);
  CHECK(pool.first_error() == 2);
  EventPair* pairs[] = {pool.take(), pool.take(), pool.take()};
  CHECK(std::set<EventPair*>{pairs[0], pairs[1], pairs[2], nullptr}.size() == 4);
  CHECK(pool.take() == nullptr);
  pool.submit(*pairs[2]);
  pool.submit(*pairs[0]);
  EventPair* first = pool.collect();
  CHECK((first == pairs[2] && first->next == pairs[0] && pairs[0]->next == nullptr && pool.collect() == nullptr));
  EventPool::give_back(*pairs[1]);
  CHECK(pool.take() == pairs[1]);
  EventPool::give_back(*pairs[1]);
  pool.close();
  CHECK(pool.take() == nullptr);
}

TEST_CASE("a gap is reported as lost once the callbacks' count accounts for it") {
  RankCounters counters;
  LossReport report(counters);
  OrderGaps gaps;
  for (const int64_t order : {0, 3}) gaps.see(order, kSecond);
  counters.count_drop(true);
  CHECK((report.look() && !report.look()));
  CHECK(report.take_lines(gaps, 4, kSecond, false).at(0).ops == 0);  // the other call may yet be published
  counters.count_drop(true);
  const std::vector<LostLine> lines = report.take_lines(gaps, 4, kSecond, false);
  CHECK((lines.size() == 1 && lines[0].first_order == 1 && lines[0].last_order == 2));
  CHECK(!report.has_unreported_calls());
}

}  // namespace
}  // namespace nccl_profiler
