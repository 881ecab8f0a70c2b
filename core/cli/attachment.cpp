#include "core/cli/attachment.h"

#include <fmt/core.h>

#include <cstdlib>
#include <filesystem>

#include "core/cli/console.h"
#include "nccl_profiler/reader.h"

namespace nccl_profiler {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPluginFile = "libnccl-profiler.so";

std::string variable(const char* name) {
  const char* value = getenv(name);
  return value == nullptr ? "" : value;
}

// Found from the program's own place, so that an installation can be moved.
std::string plugin_folder() {
  const fs::path programs = fs::read_symlink("/proc/self/exe").parent_path();
  for (const fs::path& folder : {programs, programs.parent_path() / "lib" / "nccl-profiler"}) {
    if (!fs::exists(folder / kPluginFile)) continue;
    if (folder.string().find_first_of(":;") == std::string::npos) return folder.string();
    throw InputError(
        fmt::format("{}: LD_LIBRARY_PATH cannot hold a path with ':' or ';'. Move the installation.", folder.string()));
  }
  throw InputError(
      fmt::format("{} is neither in {} nor in ../lib/nccl-profiler from there. Install nccl-profiler again; "
                  "with pip, use --prefix in place of --target.",
                  kPluginFile, programs.string()));
}

}  // namespace

bool speaks_for_job() {
  for (const char* name : {"RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID"})
    if (const std::string rank = variable(name); !rank.empty()) return rank == "0";
  return true;
}

std::vector<Flag> Attachment::flags() {
  return {{"-d,--dir", &dir_, "Where the traces go (default: NCCL_PROFILER_DIR, else nccl-traces)", "DIR"},
          {.names = "--level",
           .target = &level_,
           .help = "What to record (default: NCCL_PROFILER_LEVEL, else kernel)",
           .value_name = "LEVEL",
           .choices = {"calls", "kernel", "network"}}};
}

std::string Attachment::trace_folder() const {
  const std::string folder = dir_.empty() ? variable("NCCL_PROFILER_DIR") : dir_;
  return fs::absolute(folder.empty() ? "nccl-traces" : folder).string();
}

std::vector<std::pair<std::string, std::string>> Attachment::variables() const {
  // NCCL 2.27.3 refuses a path, and a bare name works on every release.
  const std::string folder = plugin_folder(), path = variable("LD_LIBRARY_PATH");
  const bool leads = path == folder || path.starts_with(folder + ":");
  std::vector<std::pair<std::string, std::string>> variables = {
      {"NCCL_PROFILER_PLUGIN", std::string(kPluginFile)},
      {"LD_LIBRARY_PATH", leads          ? path
                          : path.empty() ? folder
                                         : folder + ":" + path}};
  if (const std::string other = variable("NCCL_PROFILER_PLUGIN");
      !other.empty() && !other.ends_with(kPluginFile) && speaks_for_job())
    warn(fmt::format("NCCL loads one profiler plugin, so this one replaces NCCL_PROFILER_PLUGIN={}.", other));
  if (!dir_.empty()) variables.emplace_back("NCCL_PROFILER_DIR", trace_folder());
  if (!level_.empty()) variables.emplace_back("NCCL_PROFILER_LEVEL", level_);
  if (variable("NCCL_ALLGATHERV_ENABLE").empty()) {
    variables.emplace_back("NCCL_ALLGATHERV_ENABLE", "0");
    if (speaks_for_job())
      inform(
          "setting NCCL_ALLGATHERV_ENABLE=0, which keeps GPU times right around a Broadcast. It must be the same on "
          "all ranks.");
  }
  return variables;
}

}  // namespace nccl_profiler
