#include "core/analysis/doctor/comm_order.h"

#include <algorithm>

namespace nccl_profiler::doctor {

void CommOrder::note(int rank, const Place& from, const Place& to) {
  Switches& switches =
      by_comms_[static_cast<uint64_t>(std::min(from.comm, to.comm)) << 32 | std::max(from.comm, to.comm)];
  for (Switch& known : switches.recent) {
    if (known.from.comm == from.comm && known.from.number == from.number && known.to.number == to.number)
      return known.ranks.push_back(rank);
  }
  if (conflict_[0] != nullptr) return;
  Switch& added = switches.recent[switches.next++ % kKept];
  added.from = from;
  added.to = to;
  added.ranks.assign(1, rank);
  for (const Switch& known : switches.recent) {
    if (known.from.comm == to.comm && known.from.number >= to.number && known.to.number <= from.number)
      conflict_ = {&known, &added};
  }
}

std::optional<std::array<CommOrder::Switch, 2>> CommOrder::conflict() const {
  if (conflict_[0] == nullptr) return std::nullopt;
  return std::array{*conflict_[0], *conflict_[1]};
}

}  // namespace nccl_profiler::doctor
