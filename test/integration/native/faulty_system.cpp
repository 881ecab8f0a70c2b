#include "test/integration/native/faulty_system.h"

#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

namespace faulty_system {

std::atomic<Disk> disk = Disk::kGood;
std::atomic<int64_t> shm_mebibytes = 1 << 20;
std::atomic<int64_t> syncs = 0;
std::atomic<int64_t> blocked_writes = 0;

}  // namespace faulty_system

using faulty_system::Disk;
using faulty_system::disk;

extern "C" {

// A disk that fills up takes a part of one write, and fails the next.
[[gnu::visibility("default")]] ssize_t write(int file, const void* bytes, size_t size) {
  static bool half_written = false;
  if (file <= STDERR_FILENO) return syscall(SYS_write, file, bytes, size);
  faulty_system::blocked_writes += disk == Disk::kBlocked;
  while (disk == Disk::kBlocked) usleep(2000);
  if (disk == Disk::kFull && half_written) {
    half_written = false;
    errno = ENOSPC;
    return -1;
  }
  half_written = disk == Disk::kFull;
  return syscall(SYS_write, file, bytes, half_written ? (size + 1) / 2 : size);
}

[[gnu::visibility("default")]] int statvfs(const char* path, struct statvfs* status) noexcept {
  *status = {.f_frsize = 1 << 20, .f_blocks = 1 << 20};
  status->f_bavail = strcmp(path, "/dev/shm") == 0 ? faulty_system::shm_mebibytes.load()
                     : disk == Disk::kNearlyFull   ? 100
                                                   : status->f_blocks;
  return 0;
}

[[gnu::visibility("default")]] int fdatasync(int /*file*/) {
  ++faulty_system::syncs;
  return 0;
}
}
