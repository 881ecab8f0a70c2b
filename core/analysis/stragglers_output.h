// The stragglers' verdict in words, tables and JSON.
#pragma once

#include <string>
#include <vector>

#include "core/analysis/slow_links.h"
#include "core/analysis/stragglers.h"
#include "core/text/json_writer.h"

namespace nccl_profiler {

// Both parts may hold users' text.
struct Statement {
  enum class Tone : uint8_t { kFine, kUnknown, kSlow };
  Tone tone = Tone::kFine;
  std::string headline;
  std::string detail;
};

// Gravest first; never empty.
std::vector<Statement> straggler_statements(const Job& job, const StragglerVerdict& verdict, const LinkVerdict& links);

// With more than `most_ranks` ranks, the table shows those that caused the most delay.
std::string stragglers_text(const Job& job, const StragglerVerdict& verdict, const LinkVerdict& links,
                            size_t most_ranks);

// One object.
void write_stragglers_json(JsonWriter& json, const Job& job, const StragglerVerdict& verdict, const LinkVerdict& links);

}  // namespace nccl_profiler
