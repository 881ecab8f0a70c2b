#include "test/cpu_gpu/shared_memory.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "test/cpu_gpu/host.h"
#include "test/cpu_gpu/nccl_binary.h"

namespace cpu_gpu {
namespace {

// NCCL reserves and clears tens of megabytes of shared memory for each communicator. These two leave it sparse.
int reserve_nothing(int file, int /*mode*/, off_t offset, off_t bytes) { return ftruncate(file, offset + bytes); }

void* fill_shared_memory(void* to, int value, size_t bytes) {
  size_t pages = value == 0 && bytes >= 1 << 20 ? bytes / 4096 * 4096 : 0;
  // One advice is for shared memory and the other for private; both need an aligned address.
  if (pages && madvise(to, pages, MADV_REMOVE) != 0 && madvise(to, pages, MADV_DONTNEED) != 0) pages = 0;
  memset(static_cast<char*>(to) + pages, value, bytes - pages);
  return to;
}

// A killed job leaves these files behind, so the launcher gets a list of them.
int create_and_list(char* path) {
  const int file = mkstemp(path);
  if (FILE* list = file >= 0 ? fopen(job_file("shared-memory.txt").c_str(), "ae") : nullptr) {
    fprintf(list, "%s\n", path);
    fclose(list);
  }
  return file;
}

}  // namespace

void take_over_shared_memory() {
  replace_import("fallocate", reinterpret_cast<void*>(&reserve_nothing));
  replace_import("memset", reinterpret_cast<void*>(&fill_shared_memory));
  replace_import("mkstemp", reinterpret_cast<void*>(&create_and_list));
}

}  // namespace cpu_gpu

// The plugin does without kernel events where /dev/shm looks too small for them.
extern "C" int statvfs(const char* path, struct statvfs* space) noexcept {
  static auto* const real = reinterpret_cast<int (*)(const char*, struct statvfs*)>(dlsym(RTLD_NEXT, "statvfs"));
  const int result = real(path, space);
  if (result == 0 && strcmp(path, "/dev/shm") == 0) {
    const auto bytes = static_cast<fsblkcnt_t>(cpu_gpu::setting("CPUGPU_SHM_MIB", 65536)) << 20;
    space->f_blocks = space->f_bfree = space->f_bavail = bytes / space->f_frsize;
  }
  return result;
}
