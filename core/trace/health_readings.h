// The keys in the `readings` of a `health` line. docs/reference/trace-format.md explains each.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "nccl_profiler/trace.h"

namespace nccl_profiler::reading {

inline constexpr const char* kGpu = "gpu";  // the `device` of the rank's own GPU

inline constexpr const char *kSmMhz = "sm_mhz", *kMaxSmMhz = "max_sm_mhz", *kTemperature = "temperature_c",
                            *kThrottle = "throttle", *kEccUncorrected = "ecc_uncorrected", *kXid = "xid",
                            *kXids = "xids", *kNvlinksUp = "nvlinks_up", *kNvlinkErrors = "nvlink_errors",
                            *kLost = "lost";

// NVML's bits in `throttle`.
inline constexpr int64_t kPowerCap = 0x4, kHardwareSlowdown = 0x8, kHeat = 0x20 | 0x40, kPowerBrake = 0x80;
// A healthy GPU under full load runs at its power cap, but above this share of its highest clock.
inline constexpr double kLowClockShare = 0.6;

inline constexpr const char *kActive = "active", *kGbps = "gbps", *kLinkDowned = "link_downed";
// These are also the names of the kernel's files.
inline constexpr const char* kPortErrors[] = {"link_error_recovery", "symbol_error", "port_rcv_errors",
                                              "local_link_integrity_errors"};

// kAbsent if there is none of that name.
inline int64_t value_in(const std::map<std::string, int64_t>& readings, const char* name) {
  const auto found = readings.find(name);
  return found == readings.end() ? kAbsent : found->second;
}

}  // namespace nccl_profiler::reading
