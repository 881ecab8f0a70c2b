// Puts into words what the lanes and the wait-for graph have found.
#pragma once

#include "core/analysis/doctor/waits.h"

namespace nccl_profiler::doctor {

// Calls that disagree, whether or not they hung the job.
std::vector<Finding> mismatch_findings(const Ledger& ledger, const Waits& waits);
Finding root_finding(const Ledger& ledger, const Waits& waits, const Root& root);
Finding cycle_finding(const Ledger& ledger, const Waits& waits, const Cycle& cycle);

// Where the application's calls are at fault and nobody is blamed, names the one suspect that has changed its habit.
void add_hint(const Ledger& ledger, Finding& finding);

std::vector<DoctorWarning> warnings_of(const Ledger& ledger, const Waits& waits, const std::vector<Finding>& findings);
std::vector<std::string> unchecked_in(const Job& job);

// Shared by the above.

inline constexpr const char* kGroupingAdvice =
    "A Send may wait for its Recv. Put the Sends and Recvs of an exchange between ncclGroupStart and ncclGroupEnd "
    "(in PyTorch, batch_isend_irecv), or let one side receive first.";

// The members of a meeting, grouped by how far they got; `apart` (sorted) get sides of their own, and come first.
std::vector<Side> sides_of(const Ledger& ledger, const Meeting& meeting, const std::vector<int>& apart);
// Sets `blocked` and `waited_ns`, once `culprits` is set.
void add_victims(Finding& finding, const Victims& victims);
void add_caveat(Finding& finding, Certainty at_most, std::string text);
// Where the calls before a meeting look like it, the one that a rank left out may be any of them.
void add_place_caveat(Finding& finding, const Meeting& meeting);

}  // namespace nccl_profiler::doctor
