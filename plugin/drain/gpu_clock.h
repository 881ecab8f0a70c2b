// Maps a GPU's timer to the trace clock. NCCL relates the two in no way, so two facts must do:
// a stamp is written before the host sees it, and a kernel starts after its call.
#pragma once

#include <cstdint>
#include <deque>

#include "nccl_profiler/trace.h"

namespace nccl_profiler {

class GpuClock {
 public:
  // The host saw `stamp` at `seen_ns`. Returns false if the stamp lies in the future.
  bool observe(int64_t stamp, int64_t seen_ns);

  // The work that began at the trusted `stamp` was not called before `call_ns`.
  void observe_call(int64_t stamp, int64_t call_ns);

  // The time by which `stamp` had certainly been written.
  int64_t latest(int64_t stamp) const {
    return known() ? stamp + ceiling_.offset + ceiling_.leak(stamp) : INT64_MAX / 2;
  }

  // Brings the mapping up to date for a line that ends at `stamp`. Returns whether it has changed.
  bool refresh(int64_t stamp);

  // As the `clock` line says it, so that readers get the same nanosecond.
  int64_t to_host(int64_t stamp) const {
    const int64_t elapsed = stamp - mapping_.gpu_ns;
    return mapping_.time_ns + elapsed + static_cast<int64_t>(static_cast<double>(elapsed) * drift_);
  }
  const ClockLine& mapping() const { return mapping_; }  // `gpu_ns` is absent before the first refresh

  bool known() const { return !floors_.empty(); }
  void reset() { *this = GpuClock(); }

 private:
  // A bound on (host time - stamp) that held at `stamp`. It loosens with distance, as the clocks may drift apart.
  struct Bound {
    int64_t leak(int64_t at) const { return (at > stamp ? at - stamp : stamp - at) >> 12; }  // 244 ppm

    int64_t stamp = 0;
    int64_t offset = 0;
  };

  void fit(int64_t stamp);
  void fit_drift();
  int64_t estimate_error(int64_t stamp, int64_t offset) const;

  Bound ceiling_, floor_of_calls_;
  bool has_calls_ = false;
  int future_stamps_ = 0;     // in a row
  std::deque<Bound> floors_;  // the quickest sighting in each slice of GPU time
  int64_t slice_ = 0;
  bool undercut_ = false;  // a sighting has come before its time on the mapping
  double drift_ = 0;
  ClockLine mapping_;
};

}  // namespace nccl_profiler
