// Seeded runs, seen once as the plugin would and once as PyTorch would. A kernel may stay unmatched, but must never
// get another's launch.
#include <algorithm>
#include <functional>
#include <random>

#include "core/load/kineto/kernel_alignment.h"
#include "core/load/kineto/kernel_match.h"
#include "core/load/kineto/torch_names.h"
#include "test/unit/catch.h"

namespace nccl_profiler {
namespace {

constexpr int64_t kUs = 1000, kMs = 1000 * kUs, kEpochNs = 1'700'000'000'000'000'000;

class Dice {
 public:
  explicit Dice(uint64_t seed) : engine_(seed) {}
  int64_t between(int64_t low, int64_t high) { return low + static_cast<int64_t>(engine_() % (high - low + 1)); }
  bool percent(int chance) { return between(0, 99) < chance; }

 private:
  std::mt19937_64 engine_;
};

struct Ran {
  Name op;
  int64_t call_ns, launch_ns;
  Interval time;
};

// Steps of a few operations, repeated with `jitter_ns` of play in every gap. The program depends on `program` alone.
std::vector<Ran> run_program(uint64_t program, Dice& dice, int count, int64_t jitter_ns) {
  struct Call {
    Name op;
    int64_t gap_ns, dur_ns;
  };
  Dice plan(program);
  std::vector<Call> step(plan.between(1, 12));
  for (Call& call : step)
    call = {plan.percent(70) ? kAllReduce : kAllGather, plan.between(40, 3000) * kUs, plan.between(10, 900) * kUs};
  std::vector<Ran> ran;
  int64_t host_ns = kEpochNs, gpu_ns = kEpochNs;
  for (int i = 0; i < count; ++i) {
    const Call& call = step[i % step.size()];
    const int64_t call_ns = host_ns += call.gap_ns + dice.between(0, jitter_ns);
    host_ns += 20 * kUs + (jitter_ns == 0 ? 0 : dice.percent(3) ? dice.between(0, 2 * kMs) : dice.between(0, 6 * kUs));
    const int64_t start_ns = std::max(gpu_ns + 3 * kUs, host_ns + 8 * kUs);
    gpu_ns = start_ns + call.dur_ns + dice.between(0, jitter_ns);
    ran.push_back({call.op, call_ns, host_ns, {start_ns, gpu_ns}});
  }
  return ran;
}

// A job whose GPU sets the pace repeats itself to within a few microseconds, and the host's pauses do not show in it.
std::vector<Ran> run_steadily(uint64_t program, Dice& dice, int count, int64_t jitter_ns) {
  std::vector<Ran> ran = run_program(program, dice, count, 0);
  for (int64_t late_ns = 0; Ran & each : ran) {
    each.time.start_ns += late_ns += dice.between(0, jitter_ns);
    each.time.end_ns += late_ns += dice.between(0, jitter_ns / 2);
  }
  return ran;
}

struct Faults {
  int untimed_percent = 0;  // of ours
  int dropped_percent = 0;  // of PyTorch's kernels
  bool lost = false;        // a stretch of ours
  bool jumps = false;       // in our mapping of the GPU's timer
};

struct Outcome {
  int kernels = 0, right = 0, wrong = 0;
};

// `ours` and `theirs` are the same run, unless the test is about another.
Outcome join(const std::vector<Ran>& ours, const std::vector<Ran>& theirs, const Faults& faults, Dice& dice) {
  const int64_t count = std::ssize(ours);
  const int64_t lost_from = faults.lost ? dice.between(0, count) : count, lost_to = lost_from + dice.between(1, 30);
  PluginLaunches recorded = {.complete_at_end = lost_to < count || !faults.lost};
  int64_t error_ns = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (i >= lost_from && i < lost_to) continue;
    if (faults.jumps && dice.percent(2)) error_ns = dice.between(-300, 300) * kUs;
    Op op = {.call_ns = ours[i].call_ns, .op = ours[i].op};
    if (!dice.percent(faults.untimed_percent)) {
      op.start_ns = ours[i].time.start_ns + 2 * kUs + dice.between(0, kUs) + error_ns;
      op.dur_ns = ours[i].time.end_ns - ours[i].time.start_ns - 4 * kUs - dice.between(0, kUs);
    }
    recorded.launches.emplace_back(PluginLaunch{.first_order = i, .comm = 0, .after_gap = i == lost_to}).add(op);
  }

  const int64_t shift_ns = dice.between(-3'600'000, 3'600'000) * kMs, drift_ppm = dice.between(-40, 40);
  const auto seen = [&](int64_t ns) { return ns + shift_ns + (ns - kEpochNs) * drift_ppm / 1'000'000; };
  TorchTrace trace;
  std::vector<int64_t> truth;
  for (int64_t i = dice.between(1, count / 3), end = count - dice.between(1, count / 3); i < end; ++i) {
    if (dice.percent(faults.dropped_percent)) continue;
    truth.push_back(i);
    trace.kernels.push_back({.time = {seen(theirs[i].time.start_ns), seen(theirs[i].time.end_ns)},
                             .launch_ns = seen(theirs[i].launch_ns),
                             .kernel_op = theirs[i].op});
  }
  std::vector<const TorchKernel*> kernels(truth.size());
  for (size_t i = 0; i < kernels.size(); ++i) kernels[i] = &trace.kernels[i];
  Job job;
  job.comms.emplace_back();
  const std::vector<KernelMatch> matches = match_kernels(job, recorded, trace, kernels);
  Outcome outcome = {static_cast<int>(kernels.size())};
  for (size_t i = 0; i < matches.size(); ++i)
    if (matches[i].launch >= 0)
      ++(recorded.launches[matches[i].launch].first_order == truth[i] ? outcome.right : outcome.wrong);
  return outcome;
}

constexpr int kSeeds = 200;

// The share of kernels that were matched.
double join_many(int seeds, const std::function<Outcome(int seed)>& join_one) {
  Outcome sum;
  for (int seed = 0; seed < seeds; ++seed) {
    const Outcome outcome = join_one(seed);
    CAPTURE(seed, outcome.right);
    CHECK(outcome.wrong == 0);
    sum.kernels += outcome.kernels;
    sum.right += outcome.right;
  }
  return static_cast<double>(sum.right) / sum.kernels;
}

double join_many(const Faults& faults) {
  return join_many(kSeeds, [&](int seed) {
    Dice dice(seed + 1'000'000);
    const std::vector<Ran> ran =
        run_program(seed, dice, static_cast<int>(dice.between(60, 400)), dice.between(20, 300) * kUs);
    return join(ran, ran, faults, dice);
  });
}

TEST_CASE("a window of PyTorch's is found on a shifted, drifting clock") { CHECK(join_many({}) == 1); }
TEST_CASE("untimed launches are placed among timed ones") { CHECK(join_many({.untimed_percent = 40}) > 0.99); }
TEST_CASE("with no GPU times the calls' rhythm decides") { CHECK(join_many({.untimed_percent = 100}) > 0.9); }
TEST_CASE("jumps of the GPU's clock are followed") { CHECK(join_many({.jumps = true}) > 0.99); }
TEST_CASE("holes on both sides shift no match") {
  CHECK(join_many({.untimed_percent = 30, .dropped_percent = 5, .lost = true, .jumps = true}) > 0.8);
  CHECK(join_many({.untimed_percent = 100, .dropped_percent = 5, .lost = true}) > 0.7);
}

TEST_CASE("another run of the same program matches nothing") {
  for (int seed = 0; seed < kSeeds; ++seed) {
    Dice dice(seed + 1'000'000);
    const int64_t jitter_ns = dice.between(20, 300) * kUs;
    const int count = static_cast<int>(dice.between(12, 300));
    const std::vector<Ran> first = run_program(seed, dice, count, jitter_ns),
                           second = run_program(seed, dice, count, jitter_ns);
    const Outcome outcome = join(first, second, {.untimed_percent = seed % 2 * 100}, dice);
    CAPTURE(seed, jitter_ns, outcome.kernels);
    CHECK(outcome.right + outcome.wrong == 0);
  }
}

TEST_CASE("steps that repeat exactly are never taken for each other") {
  for (int seed = 0; seed < kSeeds / 4; ++seed) {
    Dice dice(seed + 1'000'000);
    const std::vector<Ran> ran = run_program(seed, dice, 200, 0);
    CAPTURE(seed);
    CHECK(join(ran, ran, {.untimed_percent = seed % 2 * 100}, dice).wrong == 0);
  }
}

Outcome join_steady(int seed, const Faults& faults, bool same_run = true) {
  Dice dice(seed + 1'000'000);
  const int count = static_cast<int>(dice.between(600, 3000));
  const int64_t jitter_ns = dice.between(2, 8) * kUs;
  const std::vector<Ran> ran = run_steadily(seed, dice, count, jitter_ns);
  return join(ran, same_run ? ran : run_steadily(seed, dice, count, jitter_ns), faults, dice);
}

constexpr int kSteadySeeds = 16;  // these runs are ten times as long

TEST_CASE("steps that repeat to a few microseconds are told apart over many kernels") {
  const auto share_matched = [](const Faults& faults) {
    return join_many(kSteadySeeds, [&](int seed) { return join_steady(seed, faults); });
  };
  CHECK(share_matched({}) == 1);
  CHECK(share_matched({.untimed_percent = 30, .dropped_percent = 5, .lost = true}) > 0.9);
}

TEST_CASE("a jump of the clock in a steady job shifts no match") {
  // In the first, a wrong step fits well after a jump. In the others, a jump puts a similar kernel in another's place.
  for (const int seed : {46, 81, 108, 605}) {
    const Outcome outcome = join_steady(seed, {.dropped_percent = 5, .lost = true, .jumps = true});
    CAPTURE(seed);
    CHECK(outcome.wrong == 0);
    CHECK(2 * outcome.right > outcome.kernels);
  }
}

TEST_CASE("another run of a steady program matches nothing") {
  CHECK(join_many(kSteadySeeds, [](int seed) { return join_steady(seed, {}, /*same_run=*/false); }) == 0);
}

TEST_CASE("two ranks' windows are lined up rightly or not at all") {
  int aligned = 0;
  for (int seed = 0; seed < kSeeds; ++seed) {
    Dice dice(seed + 1'000'000);
    const std::vector<Ran> ran =
        run_program(seed, dice, static_cast<int>(dice.between(30, 200)), dice.between(100, 900) * kUs);
    const int64_t skew_ns = dice.between(-20'000, 20'000) * kUs, firsts[] = {dice.between(0, 5), dice.between(0, 5)};
    std::vector<TorchKernel> kernels[2];
    KernelSequence runs[2];
    for (int rank = 0; rank < 2; ++rank) {
      for (int64_t i = firsts[rank], end = std::ssize(ran) - dice.between(0, 5); i < end; ++i) {
        const int64_t end_ns = ran[i].time.end_ns + rank * skew_ns + dice.between(0, 5 * kUs);
        kernels[rank].push_back({.time = {ran[i].time.start_ns + rank * skew_ns, end_ns}, .op = ran[i].op});
      }
      for (const TorchKernel& kernel : kernels[rank]) runs[rank].push_back(&kernel);
    }
    const std::optional<int64_t> shift = find_shift(runs[0], runs[1]);
    CAPTURE(seed);
    CHECK(shift.value_or(firsts[1] - firsts[0]) == firsts[1] - firsts[0]);
    aligned += shift ? 1 : 0;

    // A kernel that is missing in the middle would pair half of them wrongly.
    runs[1].erase(runs[1].begin() + std::ssize(runs[1]) / 2);
    CHECK_FALSE(find_shift(runs[0], runs[1]));
  }
  CHECK(aligned == kSeeds);
}

TEST_CASE("a list of ranks that PyTorch cut short is completed only by a constant stride") {
  CHECK(parse_rank_list("[3, 1]", 2) == std::vector{3, 1});
  CHECK(parse_rank_list("[0, 2, 4, ..., 10]", 6) == std::vector{0, 2, 4, 6, 8, 10});
  CHECK(parse_rank_list("[0, 2, 4, ...]", 4) == std::vector{0, 2, 4, 6});
  for (const char* text : {"[0, 2, 4, ..., 11]", "[0, 2, 5, ...]", "[]", "[0, 1]", "[0, 99999999999, 2, 3, 4, 5]"})
    CHECK(parse_rank_list(text, 6).empty());
}

}  // namespace
}  // namespace nccl_profiler
