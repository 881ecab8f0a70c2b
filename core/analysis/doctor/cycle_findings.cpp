// If the program has one right order of calls, then in a ring of waits all ranks of at least one link have left it.
// So the smallest link is blamed, where there is just one.
#include <fmt/core.h>

#include "core/analysis/doctor/findings.h"
#include "core/analysis/doctor/phrases.h"

namespace nccl_profiler::doctor {
namespace {

// A link, as its first rank sees it.
struct Leg {
  const std::vector<int>& ranks;
  const Meeting& held;  // the meeting that they hold up
  const Call& waiting;
  const Call* owed;  // their call in `held`, if they made it
};

// One side made both calls, and the other only the second: that is a call left out or added, not two in a wrong order.
void write_one_sided(const Ledger& ledger, const Leg& lacking, const Leg& making, Finding& finding) {
  const Job& job = ledger.job();
  const bool extra = finding.culprits == making.ranks;
  finding.kind = is_p2p(making.waiting.op) ? FindingKind::kUnmatchedP2p
                 : extra                   ? FindingKind::kExtraCall
                                           : FindingKind::kMissingCall;
  finding.call = making.waiting.view();
  const std::string call = call_on(job, finding.call), next = call_on(job, lacking.waiting.view());
  if (finding.culprits == lacking.ranks) {
    finding.message = fmt::format("{} left out {}, which {} made, and went on to {}.", placed_ranks(job, lacking.ranks),
                                  call, ranks_text(making.ranks), next);
  } else {
    finding.message =
        fmt::format("{} called {}; {} made no matching call and went on to {}.", placed_ranks(job, making.ranks), call,
                    extra ? ranks_text(lacking.ranks) : placed_ranks(job, lacking.ranks), next);
  }
  finding.advice =
      "Look for a branch around this call that depends on the rank or its data: an early return, a caught "
      "exception or a skipped batch.";
  finding.sides = sides_of(ledger, lacking.held, finding.culprits);
  add_place_caveat(finding, lacking.held);
}

void write_deadlock(const Job& job, const std::vector<Leg>& legs, const Leg& smallest, Finding& finding) {
  const auto all = [&](auto test) { return std::all_of(legs.begin(), legs.end(), test); };
  finding.kind = FindingKind::kDeadlock;
  finding.call = smallest.waiting.view();
  const std::string who = placed_ranks(job, smallest.ranks);
  if (!all([](const Leg& leg) { return leg.owed == nullptr || leg.owed->launch >= leg.waiting.launch; })) {
    finding.message =
        "Deadlock, although the calls agree: the GPUs started the kernels of different communicators in different "
        "orders.";
    finding.advice =
        "The application's arguments are not at fault. Keep these communicators from running at the same time: "
        "put them on one stream, or order them with events or NCCL_LAUNCH_ORDER_IMPLICIT=1.";
  } else if (all([](const Leg& leg) { return is_p2p(leg.waiting.op); })) {
    const bool same = all([&](const Leg& leg) { return leg.waiting.op == smallest.waiting.op; });
    finding.message =
        fmt::format("Deadlock: {} each wait in a {} that the next cannot get to answer.",
                    placed_ranks(job, finding.suspects), same ? smallest.waiting.op.text() : "Send or Recv");
    finding.advice = kGroupingAdvice;
  } else {
    finding.message =
        fmt::format("Deadlock: {} {} in {} and so {} to {}, where {} {}.", who, form(smallest.ranks, "waits", "wait"),
                    call_on(job, smallest.waiting.view()), form(smallest.ranks, "never gets", "never get"),
                    call_on(job, smallest.held.call.view()),
                    ranks_text(legs[(&smallest - legs.data() + legs.size() - 1) % legs.size()].ranks),
                    form(legs[(&smallest - legs.data() + legs.size() - 1) % legs.size()].ranks, "waits", "wait"));
    finding.advice = fmt::format(
        "All ranks must use their communicators in one order. Look for a branch on {} that swaps or leaves out one of "
        "these calls.",
        ranks_text(finding.culprits.empty() ? finding.suspects : finding.culprits));
  }
}

}  // namespace

Finding cycle_finding(const Ledger& ledger, const Waits& waits, const Cycle& cycle) {
  const size_t length = cycle.links.size();
  std::vector<Leg> legs;
  std::vector<int> meetings;
  Finding finding;
  for (size_t at = 0; at < length; ++at) {
    const Link& link = cycle.links[at];
    const Meeting& held = waits.meetings()[cycle.links[(at + length - 1) % length].meeting];
    legs.push_back(
        {link.ranks, held, *call_in(waits.meetings()[link.meeting], link.ranks[0]), call_in(held, link.ranks[0])});
    meetings.push_back(link.meeting);
    finding.cycle.push_back({link.ranks, legs.back().waiting.view(), cycle.links[(at + 1) % length].ranks});
  }
  const Leg& smallest = *std::min_element(legs.begin(), legs.end(),
                                          [](const Leg& a, const Leg& b) { return a.ranks.size() < b.ranks.size(); });
  size_t equals = 0;
  for (const Leg& leg : legs) {
    if (cycle.sure && leg.ranks.size() > smallest.ranks.size()) continue;
    ++equals;
    finding.suspects = united(finding.suspects, leg.ranks);
  }
  if (equals == 1) std::swap(finding.culprits, finding.suspects);
  finding.time_ns = smallest.waiting.call_ns;

  const bool overtaken = std::any_of(legs.begin(), legs.end(),
                                     [](const Leg& leg) { return leg.owed && leg.owed->launch < leg.waiting.launch; });
  if (length == 2 && cycle.sure && !overtaken && (legs[0].owed == nullptr) != (legs[1].owed == nullptr)) {
    const size_t lacking = legs[0].owed == nullptr ? 0 : 1;
    write_one_sided(ledger, legs[lacking], legs[1 - lacking], finding);
  } else {
    write_deadlock(ledger.job(), legs, smallest, finding);
    finding.sides = sides_of(ledger, smallest.held, smallest.ranks);
  }
  finding.message = capitalised(finding.message);
  if (finding.culprits.empty() && cycle.sure) finding.message += " No side is a minority, so none is blamed.";
  if (!cycle.sure)
    add_caveat(finding, Certainty::kLow, "The traces do not show every step of this cycle, so nobody is blamed.");
  add_victims(finding, waits.victims(meetings));
  if (std::any_of(legs.begin(), legs.end(), [](const Leg& leg) { return leg.waiting.inferred; }))
    finding.certainty = std::max(finding.certainty, Certainty::kMedium);
  return finding;
}

}  // namespace nccl_profiler::doctor
