#include "core/cli/input.h"

#include <fmt/core.h>

#include "core/cli/console.h"
#include "core/text/words.h"
#include "nccl_profiler/reader.h"

namespace nccl_profiler {
namespace {

// The newest few.
std::string job_list(const std::vector<Job>& jobs) {
  constexpr size_t kMostListed = 8;
  std::string text;
  for (size_t age = 0; age < jobs.size(); ++age) {
    if (age == kMostListed) return text + fmt::format(" and {} older", jobs.size() - age);
    const Job& job = jobs[jobs.size() - 1 - age];
    text += fmt::format("{}{} ({}, began {})", age == 0 ? "" : "; ", job.id,
                        counted(static_cast<int64_t>(job.ranks.size()), "rank"), time_text(job.first_ns));
  }
  return text;
}

}  // namespace

std::vector<Job*> choose_jobs(std::vector<Job>& jobs, const std::string& wanted, bool all_live) {
  std::vector<Job*> chosen;
  for (Job& job : jobs) {
    if (!wanted.empty() && job.id == wanted) return {&job};
    if (!wanted.empty() && job.name == wanted) chosen = {&job};
    if (wanted.empty() && all_live && job.is_live()) chosen.push_back(&job);
  }
  if (!chosen.empty()) return chosen;
  if (wanted.empty()) return {&jobs.back()};
  throw InputError(fmt::format("there is no job '{}'. --job takes one of: {}.", wanted, job_list(jobs)));
}

std::vector<Flag> Input::flags(const std::vector<Flag>& own) {
  std::vector<Flag> all = {
      {.names = "DIR", .target = &path_, .help = "The folder of traces, or one file", .required = true},
      {"--job", &job_, "Which job, by id or name, where the folder holds several", "JOB"}};
  all.insert(all.end(), own.begin(), own.end());
  return all;
}

Job& Input::newest_job(FolderOptions options) { return *select(std::move(options), false).front(); }

std::vector<Job*> Input::live_jobs(FolderOptions options) { return select(std::move(options), true); }

std::vector<Job*> Input::select(FolderOptions options, bool all_live) {
  options.progress = progress_meter("Indexing traces");
  options.warn = warn;
  folder_ = std::make_unique<TraceFolder>(path_, std::move(options));
  std::vector<Job>& jobs = folder_->jobs();
  if (jobs.empty()) {
    throw InputError(fmt::format(
        "{}: no trace found. Give the folder that the job wrote to: NCCL_PROFILER_DIR, by default nccl-traces in the "
        "job's working folder. If it is empty, start the job with `nccl-profiler run -- COMMAND`.",
        path_));
  }
  std::vector<Job*> chosen = choose_jobs(jobs, job_, all_live);
  if (jobs.size() > 1 && (chosen.size() > 1 || chosen[0]->id != job_)) {
    const std::string which = chosen.size() > 1           ? fmt::format("the {} live ones", chosen.size())
                              : !job_.empty()             ? fmt::format("the newest of that name, {}", chosen[0]->id)
                              : chosen[0] == &jobs.back() ? fmt::format("the newest, {}", chosen[0]->id)
                                                          : fmt::format("the live one, {}", chosen[0]->id);
    inform(fmt::format("{} holds {} jobs; showing {}. --job takes: {}.", path_, jobs.size(), which, job_list(jobs)));
  }
  for (const Job* job : chosen)
    for (const std::string& warning : job->warnings) warn(warning);
  return chosen;
}

}  // namespace nccl_profiler
