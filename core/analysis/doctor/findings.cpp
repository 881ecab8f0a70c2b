// Gathers the findings of all kinds, and keeps only those that are causes of their own and can be trusted.
#include "core/analysis/doctor/findings.h"

#include <set>
#include <utility>

#include "core/analysis/doctor/doctor.h"
#include "core/analysis/doctor/stops.h"

namespace nccl_profiler::doctor {
namespace {

// A cycle that rests on a hole in a trace adds nothing to another finding.
bool is_doubtful_cycle(const Finding& finding) {
  return !finding.cycle.empty() && finding.certainty == Certainty::kLow;
}

// After calls that disagree, a rank may return early, crash or stall. That is a consequence, and no second cause.
bool follows_mismatch(const Finding& mismatch, const Finding& later) {
  if (mismatch.is_hang() && is_doubtful_cycle(later)) return true;
  // The first cause wins: a mismatch that is still queued behind a stuck call explains nothing.
  if (later.time_ns < mismatch.time_ns) return false;
  // A mismatch that finished can leave data in NCCL's buffers, on which the next calls hang. One that lies further
  // back than the default stall time is taken to be unrelated.
  if (later.kind == FindingKind::kTransportStall)
    return later.call.comm == mismatch.call.comm && later.time_ns - mismatch.time_ns < kDefaultStallNs;
  if (!mismatch.is_hang() || later.kind == FindingKind::kMissingTrace) return false;
  std::vector<int> involved;
  for (const RankGroup& group : mismatch.groups) involved = united(involved, group.ranks);
  return without(later.named_ranks(), involved).empty();
}

// One mistake can close several cycles.
bool is_redundant_cycle(const Finding& first, const Finding& later) {
  const bool shares_a_rank = without(later.named_ranks(), first.named_ranks()).size() < later.named_ranks().size();
  return is_doubtful_cycle(later) || (!later.cycle.empty() && shares_a_rank);
}

// Before NCCL 2.28 and without kernel events, a CUDA graph disturbs what is reported between nodes: a replay looks like
// a call, only on the ranks that use the network, and other calls change places. The plugin notices a graph only from
// its second replay on, so a swapped, skipped or added call that hung nothing is doubted even without that sign.
bool may_be_a_graphs_doing(const Job& job, const Finding& finding) {
  if (finding.kind == FindingKind::kDeadRank || finding.call.comm < 0) return false;
  bool unreliable = false, has_graphs = false;
  std::set<std::string_view> nodes;
  for (const Member& member : job.comms[finding.call.comm].members) {
    if (!member.traced) continue;
    const Rank& rank = job.ranks[member.rank];
    nodes.insert(rank.node());
    unreliable |= rank.header.abi >= 0 && rank.header.abi < kFirstAbiWithCalls && !rank.sees_all_replays;
    for (const NoteLine& note : rank.notes) has_graphs |= note.code == "graph_capture";
  }
  const bool is_about_order = finding.kind >= FindingKind::kOrderMismatch && finding.kind <= FindingKind::kUnmatchedP2p;
  return unreliable && nodes.size() > 1 && (has_graphs || (is_about_order && !finding.is_hang()));
}

void doubt_deaths_beside_untraced_ranks(const Job& job, Finding& finding) {
  if (finding.kind != FindingKind::kDeadRank || finding.culprits.empty() || job.ranks[finding.culprits[0]].ended)
    return;
  const int untraced = untraced_beside(job, finding.culprits);
  if (untraced == kNoRank) return;
  finding.suspects = std::exchange(finding.culprits, {});
  finding.certainty = std::max(finding.certainty, Certainty::kMedium);
  finding.caveats.push_back(
      fmt::format("Rank {} has no trace and may be on the same node. If it crashed, the launcher will have ended the "
                  "ranks that are named here.",
                  untraced));
}

void doubt_damaged_traces(const Job& job, Finding& finding) {
  if (std::ranges::none_of(finding.named_ranks(), [&](int rank) { return job.ranks[rank].damaged; })) return;
  finding.certainty = std::max(finding.certainty, Certainty::kMedium);
  finding.caveats.emplace_back("The trace of a rank that is named here is damaged, so what it shows may be wrong.");
}

}  // namespace

std::vector<Finding> findings_of(const WaitForGraph& graph) {
  std::vector<Finding> findings = mismatch_findings(graph);
  const size_t mismatches = findings.size();
  // A consequence adds its waits to those of its cause.
  const auto add = [&](Finding found) {
    for (size_t at = 0; at < findings.size(); ++at) {
      Finding& cause = findings[at];
      if (!(at < mismatches ? follows_mismatch(cause, found) : is_redundant_cycle(cause, found))) continue;
      cause.blocked = without(united(cause.blocked, found.blocked), cause.culprits);
      cause.waited_ns = std::max(cause.waited_ns, found.waited_ns);
      cause.wait_seen |= found.wait_seen;
      return;
    }
    findings.push_back(std::move(found));
  };
  for (const RootCause& cause : graph.root_causes()) add(root_finding(graph, cause));
  for (const WaitCycle& cycle : graph.cycles()) add(cycle_finding(graph, cycle));
  if (std::ranges::none_of(findings, &Finding::is_hang))
    if (std::optional<Finding> crash = crash_finding(graph)) findings.push_back(std::move(*crash));
  if (findings.empty())
    if (std::optional<Finding> teardown = teardown_finding(graph)) findings.push_back(std::move(*teardown));
  for (Finding& finding : findings) {
    doubt_deaths_beside_untraced_ranks(graph.state().history().job(), finding);
    doubt_damaged_traces(graph.state().history().job(), finding);
    std::string& detail = finding.statement.detail;
    if (const std::string sites = sites_sentence(finding.groups); !sites.empty() && !finding.parting)
      detail += (detail.empty() ? "" : " ") + sites;
    add_watched_evidence(graph.state().history().job(), finding);
  }
  std::ranges::stable_sort(findings, {}, [](const Finding& one) {
    return std::tuple(!one.is_hang() && !one.crashed, one.certainty, one.kind, one.time_ns);
  });
  return findings;
}

void demote_doubtful_findings(const Job& job, Diagnosis& diagnosis) {
  const auto doubtful = [&](const Finding& finding) { return may_be_a_graphs_doing(job, finding); };
  const auto first = std::ranges::find_if(diagnosis.findings, doubtful);
  if (first == diagnosis.findings.end()) return;
  const std::string doubt =
      "The ranks' calls seem to differ. Before NCCL 2.28, using a CUDA graph is enough to make them look so; a newer "
      "NCCL would settle it. If the job uses no CUDA graph, the following is a real fault. ";
  diagnosis.warnings.push_back({WarningKind::kOrderNotVisible, first->named_ranks(), doubt + first->statement.text()});
  std::erase_if(diagnosis.findings, doubtful);
}

}  // namespace nccl_profiler::doctor
