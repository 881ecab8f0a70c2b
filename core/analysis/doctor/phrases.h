// The words that the doctor's messages share.
#pragma once

#include <string>
#include <vector>

#include "core/analysis/doctor/diagnosis.h"

namespace nccl_profiler::doctor {

std::string ranks_text(const std::vector<int>& ranks);                    // "rank 3", "ranks 0-2,4"
std::string placed_ranks(const Job& job, const std::vector<int>& ranks);  // "rank 3 (node-1, GPU 3)"
std::string call_on(const Job& job, const CallView& call);                // call_text, and "on world"
std::string seconds_text(int64_t ns);                                     // "31.2 s"
std::string capitalised(std::string text);

// The form of a word that suits one rank or several.
inline const char* form(const std::vector<int>& ranks, const char* one, const char* several) {
  return ranks.size() == 1 ? one : several;
}

// Sorted, each once.
std::vector<int> united(std::vector<int> a, const std::vector<int>& b);
std::vector<int> without(std::vector<int> ranks, const std::vector<int>& sorted);

// Of the ranks without a trace, those that NCCL_PROFILER_RANKS told not to write one.
std::vector<int> left_out_ranks(const Job& job);

}  // namespace nccl_profiler::doctor
