#include "core/job/trace_folder.h"

#include <algorithm>
#include <mutex>

#include "core/job/file_scan.h"
#include "core/job/job_builder.h"
#include "core/job/parallel.h"
#include "nccl_profiler/reader.h"

namespace nccl_profiler {
namespace {

namespace fs = std::filesystem;

// Linked folders are followed, each once.
void list_files(const fs::path& path, std::set<fs::path>& seen, std::set<std::string>& files, DamageLog& damage) {
  std::error_code error;
  const fs::file_status status = fs::status(path, error);
  if (fs::is_regular_file(status)) files.insert(path.string());
  if (!fs::is_directory(status) || !seen.insert(fs::canonical(path, error)).second) return;
  for (fs::directory_iterator entry(path, error), end; !error && entry != end; entry.increment(error))
    list_files(entry->path(), seen, files, damage);
  if (error) damage.report(path.string() + ": skipped: " + error.message() + ". Make it readable if it holds traces.");
}

// Whether indices into `a` mean the same in `b`.
bool same_shape(const Job& a, const Job& b) {
  const auto same_rank = [](const Rank& x, const Rank& y) { return x.src == y.src && x.comms == y.comms; };
  const auto same_comm = [](const Comm& x, const Comm& y) { return x.id == y.id && x.size() == y.size(); };
  return a.id == b.id && std::equal(a.ranks.begin(), a.ranks.end(), b.ranks.begin(), b.ranks.end(), same_rank) &&
         std::equal(a.comms.begin(), a.comms.end(), b.comms.begin(), b.comms.end(), same_comm);
}

}  // namespace

struct TraceFolder::Contents {
  fs::path path;
  FolderOptions options;
  DamageLog damage{options.warn};
  std::map<std::string, FileScan> files;
  std::map<std::string, WriterIndex> writers;
  std::map<std::string, Placement> placements;
  std::vector<Job> jobs;

  void scan_files() {
    std::set<fs::path> seen;
    std::set<std::string> found;
    list_files(path, seen, found, damage);
    std::vector<FileScan*> scans;
    scans.reserve(found.size());
    for (const std::string& file : found) scans.push_back(&files.try_emplace(file, file, damage).first->second);
    std::mutex mutex;
    size_t done = 0;
    parallel_for(scans.size(), [&](size_t i) {
      scans[i]->scan(options.follow);
      const std::lock_guard lock(mutex);
      if (options.progress) options.progress(static_cast<double>(++done) / static_cast<double>(scans.size()));
    });
  }

  std::vector<Job> build_jobs() {
    for (auto& [src, writer] : writers) writer = {};
    for (const auto& [name, file] : files)
      file.for_each_writer([&](const WriterIndex& part) { writers[part.src].merge(part); });
    if (!options.follow) files.clear();
    std::vector<const WriterIndex*> all;
    for (auto& [src, writer] : writers) {
      writer.settle();
      all.push_back(&writer);
    }
    std::vector<Job> built;
    for (const WriterGroup& group : group_into_jobs(all))
      built.push_back(build_job(group, options, placements, damage));
    return built;
  }
};

TraceFolder::TraceFolder(const fs::path& path, FolderOptions options)
    : contents_(new Contents{path, std::move(options)}) {
  std::error_code error;
  const fs::file_status status = fs::status(path, error);
  if (!fs::is_directory(status) && !fs::is_regular_file(status)) {
    throw InputError(path.string() + ": " + (error ? error.message() : "neither a folder nor a regular file") +
                     ". Give the folder that the job wrote to: NCCL_PROFILER_DIR, by default nccl-traces.");
  }
  refresh();
}

TraceFolder::~TraceFolder() = default;

std::vector<Job>& TraceFolder::jobs() { return contents_->jobs; }

bool TraceFolder::refresh() {
  contents_->scan_files();
  std::vector<Job> built = contents_->build_jobs();
  std::vector<Job>& jobs = contents_->jobs;
  const bool changed = !std::equal(jobs.begin(), jobs.end(), built.begin(), built.end(), same_shape);
  if (changed) {
    jobs = std::move(built);
  } else {
    std::move(built.begin(), built.end(), jobs.begin());
  }
  return changed;
}

}  // namespace nccl_profiler
