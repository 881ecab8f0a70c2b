// Replaces a few functions of the C library in this process, so that a test can give the plugin a bad disk.
#pragma once

#include <atomic>
#include <cstdint>

namespace faulty_system {

enum class Disk : uint8_t { kGood, kFull, kNearlyFull, kBlocked };

extern std::atomic<Disk> disk;
extern std::atomic<int64_t> shm_mebibytes;  // free in /dev/shm
extern std::atomic<int64_t> syncs;
extern std::atomic<int64_t> blocked_writes;

}  // namespace faulty_system
