#include "core/base/output_file.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <random>
#include <utility>

#include "nccl_profiler/error.h"

namespace nccl_profiler {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail(const fs::path& path, int error) {
  const char* cure = error == ENOENT                      ? "Create its folder, or give another path"
                     : error == ENOSPC || error == EDQUOT ? "Free some space, or give another path"
                                                          : "Give another path";
  throw InputError(fmt::format("cannot write {}: {}. {}.", path.string(), strerror(error), cure));
}

// Follows symbolic links, so that the file behind a link is replaced and the link itself stays.
fs::path resolved(const fs::path& path) {
  if (path.empty()) throw InputError("the output path is empty. Give one with -o.");
  std::error_code error;
  const fs::path real = fs::weakly_canonical(fs::absolute(path), error);
  if (error) fail(path, error.value());
  return real.has_filename() ? real : real.parent_path();
}

// Hidden and with an ending of its own, so that nothing that watches the folder takes it for a result.
fs::path draft_of(const fs::path& target) {
  return target.parent_path() / fmt::format(".nccl-profiler-{:08x}.partial", std::random_device()());
}

// Returns 0, or the `errno` of the failure.
int write_all(int descriptor, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) return errno;
    if (written > 0) bytes.remove_prefix(written);
  }
  return 0;
}

}  // namespace

OutputFile::OutputFile(const fs::path& path, const std::vector<std::string>& inputs) : path_(path) {
  std::error_code ignored;
  const fs::file_status status = fs::status(path, ignored);
  if (fs::is_directory(status)) fail(path, EISDIR);
  if (fs::exists(status)) {
    for (const std::string& input : inputs)
      if (fs::equivalent(path, input, ignored))
        throw InputError(fmt::format("{} is one of the traces being read. Give another output path.", path.string()));
  }
  if (fs::exists(status) && !fs::is_regular_file(status)) {
    descriptor_ = open(path.c_str(), O_WRONLY | O_CLOEXEC);
  } else {
    target_ = resolved(path);
    draft_ = draft_of(target_);
    descriptor_ = open(draft_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  }
  if (descriptor_ < 0) fail(path, errno);
}

OutputFile::~OutputFile() {
  if (descriptor_ >= 0) close(descriptor_);
  if (!draft_.empty()) unlink(draft_.c_str());
}

void OutputFile::write(std::string_view bytes) {
  if (const int error = write_all(descriptor_, bytes)) fail(path_, error);
}

void OutputFile::commit() {
  if (close(std::exchange(descriptor_, -1)) != 0) fail(path_, errno);
  if (!draft_.empty() && rename(draft_.c_str(), target_.c_str()) != 0) fail(path_, errno);
  draft_.clear();
}

OutputFolder::OutputFolder(const fs::path& path) : path_(path), target_(resolved(path)) {
  std::error_code error;
  if (fs::exists(target_, error) && !(fs::is_directory(target_, error) && fs::is_empty(target_, error)))
    throw InputError(fmt::format("{} exists and is not an empty folder. Give a new one, or remove it.", path.string()));
  // A folder that exists is filled in place: it may be a mount point, or someone's working folder.
  draft_ = draft_of(fs::exists(target_, error) ? target_ / "any" : target_);
  if (!fs::create_directory(draft_, error)) fail(path, error ? error.value() : EEXIST);
}

OutputFolder::~OutputFolder() {
  std::error_code ignored;
  if (!draft_.empty()) fs::remove_all(draft_, ignored);
}

void OutputFolder::refuse(const fs::path& name, int error) const { fail(path_ / name, error); }

int OutputFolder::open_for_appending(const fs::path& name) const {
  const fs::path file = draft_ / name;
  const auto open_it = [&] { return open(file.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666); };
  int descriptor = open_it();
  if (descriptor < 0 && errno == ENOENT && name.has_parent_path()) {
    std::error_code ignored;
    fs::create_directories(file.parent_path(), ignored);
    descriptor = open_it();
  }
  if (descriptor < 0) refuse(name, errno);
  return descriptor;
}

void OutputFolder::append(const fs::path& name, std::string_view bytes) const {
  const int descriptor = open_for_appending(name);
  int error = write_all(descriptor, bytes);
  if (close(descriptor) != 0 && error == 0) error = errno;
  if (error != 0) refuse(name, error);
}

void OutputFolder::commit() {
  if (draft_.parent_path() == target_) {
    const std::vector<fs::path> entries{fs::directory_iterator(draft_), fs::directory_iterator()};
    for (const fs::path& entry : entries)
      if (rename(entry.c_str(), (target_ / entry.filename()).c_str()) != 0) fail(path_, errno);
    return;
  }
  if (rename(draft_.c_str(), target_.c_str()) != 0) fail(path_, errno);
  draft_.clear();
}

}  // namespace nccl_profiler
