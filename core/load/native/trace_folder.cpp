#include "core/load/native/trace_folder.h"

#include <numeric>

#include "core/base/parallel.h"
#include "core/load/native/claimed_sizes.h"
#include "core/load/native/file_kind.h"
#include "core/load/native/job_builder.h"
#include "core/load/native/trace_cursor.h"
#include "core/trace/read/line_decoder.h"
#include "nccl_profiler/error.h"

namespace nccl_profiler {
namespace {

namespace fs = std::filesystem;

// Linked folders are followed, each once.
void add_files(const fs::path& path, std::set<fs::path>& seen, std::set<std::string>& files, DamageLog& damage) {
  std::error_code error;
  const fs::file_status status = fs::status(path, error);
  // What cannot be looked at may be a trace. Reading it tells the user why it is missing.
  if (fs::is_regular_file(status) || !fs::status_known(status)) files.insert(path.string());
  if (!fs::is_directory(status) || !seen.insert(fs::canonical(path, error)).second) return;
  for (fs::directory_iterator entry(path, error), end; !error && entry != end; entry.increment(error))
    add_files(entry->path(), seen, files, damage);
  if (error) damage.report(path.string() + ": skipped: " + error.message() + ". Make it readable if it holds traces.");
}

}  // namespace

FolderScan::FolderScan(Paths paths, FolderOptions options) : paths(std::move(paths)), options(std::move(options)) {
  for (const fs::path& path : this->paths) {
    std::error_code error;
    const fs::file_status status = fs::status(path, error);
    if (fs::is_directory(status) || fs::is_regular_file(status)) continue;
    throw InputError(path.string() + ": " + (error ? error.message() : "neither a folder nor a regular file") +
                     ". Give the folder that the job wrote to: NCCL_PROFILER_DIR, by default nccl-traces. " +
                     std::string(kNoTraceAdvice));
  }
}

std::set<std::string> FolderScan::list_files() {
  std::set<fs::path> seen;
  std::set<std::string> found;
  for (const fs::path& path : paths) add_files(path, seen, found, damage);
  return found;
}

std::vector<FileScan*> FolderScan::scans_of(const std::set<std::string>& names) {
  InputFile::make_room_for(names.size());
  std::vector<FileScan*> scans;
  scans.reserve(names.size());
  for (const std::string& name : names) scans.push_back(&files.try_emplace(name, name, damage).first->second);
  return scans;
}

// A trace is read whole if that is at most twice the work.
void FolderScan::Ending::plan() {
  int64_t calls = first_order = 0;
  for (const auto& [scan, chain] : files) calls = std::max(calls, chain.calls());
  if (calls / 2 >= calls_to_read)
    for (const auto& [scan, chain] : files) first_order = std::max(first_order, chain.calls(calls - calls_to_read));
  for (const auto& [scan, chain] : files) scan->begin_anew(first_order > 0 ? chain.plan(first_order) : ReadPlan());
}

void FolderScan::plan_to_read_ends(const std::set<std::string>& names) {
  // The ranks of a job stop within a few dozen calls of each other. Where they do not, more is read later.
  constexpr int64_t kFewestCalls = 64;
  if (options.latest_calls == 0) return;
  const std::vector<FileScan*> scans = scans_of(names);
  std::vector<std::optional<DigestChain>> chains(scans.size());
  parallel_for_files(scans.size(), [&](size_t i) { chains[i].emplace(scans[i]->file()); });
  for (size_t i = 0; i < scans.size(); ++i)
    if (std::optional<DigestChain>& chain = chains[i]; chain && !chain->empty())
      endings_[chain->src()].files.emplace_back(scans[i], *chain);
  std::vector<Ending*> all;
  for (auto& [src, ending] : endings_) {
    ending.calls_to_read = std::max(kFewestCalls, options.latest_calls / std::ssize(endings_));
    all.push_back(&ending);
  }
  parallel_for_files(all.size(), [&](size_t i) { all[i]->plan(); });
}

std::set<std::string> FolderScan::plan_to_read_more(const std::set<std::string>& names, int64_t factor) {
  std::set<std::string> all_names;
  std::vector<Ending*> chosen;
  const auto is_named = [&](const auto& file) { return names.contains(file.first->file()->path()); };
  for (auto& [src, ending] : endings_) {
    if (ending.first_order == 0 || std::ranges::none_of(ending.files, is_named)) continue;
    ending.calls_to_read = ending.calls_to_read > INT64_MAX / factor ? INT64_MAX : ending.calls_to_read * factor;
    for (const auto& [scan, chain] : ending.files) all_names.insert(scan->file()->path());
    chosen.push_back(&ending);
  }
  parallel_for_files(chosen.size(), [&](size_t i) { chosen[i]->plan(); });
  return all_names;
}

void FolderScan::scan(const std::set<std::string>& names, bool are_whole) {
  const std::vector<FileScan*> scans = scans_of(names);
  std::mutex mutex;
  size_t done = 0;
  parallel_for_files(scans.size(), [&](size_t i) {
    scans[i]->scan(are_whole);
    const std::lock_guard lock(mutex);
    if (options.progress) options.progress(static_cast<double>(++done) / static_cast<double>(scans.size()));
  });
  if (!are_whole) endings_.clear();  // they would keep files open that have been deleted
  const bool is_last_scan = are_whole && options.latest_calls == 0;
  // Open cursors point to the entries, so those are emptied and not erased.
  for (auto& [src, writer] : writers) writer = {};
  for (auto& [name, file] : files) {
    const auto holds_it = [&, &name = name](const fs::path& folder) { return name.starts_with(folder.string() + '/'); };
    const bool is_doubtful = std::ranges::any_of(options.doubtful, holds_it);
    file.for_each_writer([&](WriterIndex& part) {
      WriterIndex& writer = writers[part.src];
      is_last_scan ? writer.absorb(part) : writer.merge(part);
      writer.damaged |= is_doubtful;
    });
  }
  if (is_last_scan) files.clear();
}

std::vector<HeaderLine> first_headers(const Paths& paths) {
  struct Collector : TraceVisitor {
    void on_header(std::string_view /*src*/, const HeaderLine& line) override { headers.push_back(line); }
    std::vector<HeaderLine> headers;
  } collector;
  FolderScan scan(paths, {});
  for (const std::string& name : scan.list_files()) {
    const auto file = std::make_shared<InputFile>(name);
    if (kind_of_file(file, scan.damage) != FileKind::kTrace) continue;
    LineReader(file).read(thread_buffer(), 4 << 10, UINT64_MAX, false, [&](const TextLine& line) {
      if (line.start.line == 1) thread_decoder().decode(line, name, collector);
    });
  }
  return collector.headers;
}

TraceFolder::TraceFolder(const Paths& paths, FolderOptions options) : scan_(paths, std::move(options)) {
  read(scan_.list_files());
}

TraceFolder::TraceFolder(const fs::path& path, const std::set<std::string>& files, FolderOptions options)
    : scan_({path}, std::move(options)) {
  read(files);
}

void TraceFolder::read(const std::set<std::string>& files) {
  scan_.plan_to_read_ends(files);
  scan_.scan(files, /*are_whole=*/true);
  jobs_ = build_jobs();
  scan_.options.progress = {};
  // These are lined up by rules that need all their calls.
  const auto is_irregular = [](const Rank& rank) {
    return rank.processes > 1 || !rank.blind_spells.empty() || (!rank.captures.empty() && !rank.sees_all_replays);
  };
  for (const Job& job : jobs_)
    if (std::ranges::any_of(job.ranks, is_irregular)) read_whole(job);
}

std::vector<Job> TraceFolder::build_jobs() {
  std::vector<const WriterIndex*> writers;
  for (auto& [src, writer] : scan_.writers) {
    writer.settle();
    if (!writer.ranges.empty()) writers.push_back(&writer);
  }
  const auto open = [](const RankMapping& mapping, DamageLog& damage) { return open_trace_cursor(mapping, damage); };
  std::vector<Job> jobs;
  for (WriterGroup& group : group_into_jobs(std::move(writers)))
    if (trim_claims(group, scan_.damage))
      jobs.push_back(build_job(group, scan_.options.stall_ns, open, mappings_, scan_.damage));
  return jobs;
}

void TraceFolder::read_more(const Job& job, const std::vector<int>& ranks, int64_t factor) {
  std::set<std::string> names;
  for (const int rank : ranks) names.insert(job.ranks[rank].files.begin(), job.ranks[rank].files.end());
  names = scan_.plan_to_read_more(names, factor);
  if (names.empty()) return;
  scan_.scan(names, /*are_whole=*/true);
  for (Job& built : build_jobs()) {
    const auto known = std::ranges::find(jobs_, built.id, &Job::id);
    if (known == jobs_.end()) continue;
    // The caller may know better than the files which ranks run.
    for (size_t rank = 0; rank < std::min(built.ranks.size(), known->ranks.size()); ++rank)
      built.ranks[rank].running = known->ranks[rank].running;
    *known = std::move(built);
  }
}

void TraceFolder::read_whole(const Job& job) {
  std::vector<int> ranks(job.ranks.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  read_more(job, ranks, INT64_MAX);
}

}  // namespace nccl_profiler
