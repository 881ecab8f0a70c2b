#include "core/trace/read/input_file.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <utility>

namespace nccl_profiler {
namespace {

std::atomic<uint64_t> kept_open = 0;

bool may_keep_one_more() {
  rlimit limit{};
  return getrlimit(RLIMIT_NOFILE, &limit) == 0 && kept_open < limit.rlim_cur / 2;
}

}  // namespace

ReadError::ReadError(const std::string& path, int code)
    : InputError(path + ": " + strerror(code) + ". Give a regular file that you may read."), code(code) {}

void InputFile::make_room_for(size_t files) {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  if (limit.rlim_cur < 2 * files) {
    limit.rlim_cur = std::min<rlim_t>(2 * files, limit.rlim_max);
    setrlimit(RLIMIT_NOFILE, &limit);
  }
  // Linux doubles its table of descriptors as it fills. Where there are threads, each doubling stops all opens for
  // milliseconds. Taking one high descriptor now grows the table in one go.
  constexpr size_t kOtherDescriptors = 64;
  const size_t highest = std::min<size_t>(files, limit.rlim_cur / 2) + kOtherDescriptors;
  if (const int high = fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, static_cast<int>(highest)); high >= 0) ::close(high);
}

// `use` returns a negative number where it fails.
template <typename Use>
auto InputFile::with_descriptor(Use use) {
  std::unique_lock lock(mutex_);
  const bool was_open = descriptor_ >= 0;
  const int file = was_open ? descriptor_ : open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (file < 0) throw ReadError(path_, errno);
  const bool kept = was_open || may_keep_one_more();
  if (kept && !was_open) descriptor_ = file, ++kept_open;
  lock.unlock();
  const int64_t result = use(file);
  const int error = errno;
  if (!kept) ::close(file);
  if (result < 0) throw ReadError(path_, error);
  return static_cast<uint64_t>(result);
}

size_t InputFile::read(uint64_t offset, char* out, size_t size) {
  size = std::min<uint64_t>(size, end_ - std::min(offset, end_));
  return with_descriptor([&](int file) {
    size_t done = 0;
    ssize_t got = 1;
    while (got > 0 && done < size) {
      got = pread(file, out + done, size - done, static_cast<off_t>(offset + done));
      done += std::max<ssize_t>(got, 0);
    }
    return got < 0 ? got : static_cast<int64_t>(done);
  });
}

uint64_t InputFile::size() {
  return with_descriptor([](int file) {
    struct stat status {};
    return fstat(file, &status) == 0 ? status.st_size : -1;
  });
}

void InputFile::close() {
  if (descriptor_ < 0) return;
  ::close(std::exchange(descriptor_, -1));
  --kept_open;
}

}  // namespace nccl_profiler
