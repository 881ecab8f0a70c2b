#include "plugin/drain/gpu_clock.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "plugin/record/ticks.h"

namespace nccl_profiler {
namespace {

constexpr int kSliceBits = 27;  // 134 ms
constexpr size_t kMostSlices = 128;
constexpr int64_t kMappingLife = 250 * kMillisecond;
constexpr int64_t kUndercutTolerance = 2 * kMicrosecond;
constexpr double kMostDrift = 200e-6;

}  // namespace

bool GpuClock::observe(int64_t stamp, int64_t seen_ns) {
  const Bound sighting{stamp, seen_ns - stamp};
  if (has_calls_ && sighting.offset < floor_of_calls_.offset - 4 * floor_of_calls_.leak(stamp) - kMillisecond) {
    constexpr int kEnoughForAStep = 8;
    if (++future_stamps_ < kEnoughForAStep) return false;
    reset();  // the timer itself has been set
  }
  future_stamps_ = 0;
  if (!known() || sighting.offset < ceiling_.offset + ceiling_.leak(stamp)) ceiling_ = sighting;
  if (!known() || stamp >> kSliceBits > slice_) {
    slice_ = stamp >> kSliceBits;
    floors_.push_back(sighting);
    if (floors_.size() > kMostSlices) floors_.pop_front();
  } else if (stamp >> kSliceBits == slice_ && sighting.offset < floors_.back().offset) {
    floors_.back() = sighting;
  }
  undercut_ |= mapping_.gpu_ns != kAbsent && seen_ns < to_host(stamp) - kUndercutTolerance;
  return true;
}

void GpuClock::observe_call(int64_t stamp, int64_t call_ns) {
  const int64_t offset = call_ns - stamp;
  if (!has_calls_ || offset > floor_of_calls_.offset - floor_of_calls_.leak(stamp)) floor_of_calls_ = {stamp, offset};
  has_calls_ = true;
}

bool GpuClock::refresh(int64_t stamp) {
  if (!known()) return false;
  if (mapping_.gpu_ns != kAbsent && !undercut_ && stamp - mapping_.gpu_ns < kMappingLife) return false;
  fit(stamp);
  return true;
}

// The slope of the lower convex hull at the middle of the sightings: the line under all of them that is nearest to
// them.
void GpuClock::fit_drift() {
  const int64_t span = floors_.back().stamp - floors_.front().stamp;
  if (floors_.size() < 8 || span < 2 * kSecond) return;
  const auto slope = [](const Bound& from, const Bound& to) {
    return static_cast<double>(to.offset - from.offset) / static_cast<double>(to.stamp - from.stamp);
  };
  std::vector<Bound> hull;
  for (const Bound& point : floors_) {
    while (hull.size() >= 2 && slope(hull[hull.size() - 2], hull.back()) >= slope(hull.back(), point)) hull.pop_back();
    hull.push_back(point);
  }
  const int64_t middle = floors_.front().stamp + span / 2;
  const auto right =
      std::find_if(hull.begin() + 1, hull.end(), [&](const Bound& point) { return point.stamp >= middle; });
  mapping_.drift_ppb = std::llround(std::clamp(slope(right[-1], *right), -kMostDrift, kMostDrift) * 1e9);
  drift_ = static_cast<double>(mapping_.drift_ppb) / 1e9;
}

void GpuClock::fit(int64_t stamp) {
  fit_drift();
  int64_t offset = ceiling_.offset + ceiling_.leak(stamp);
  for (const Bound& point : floors_)
    offset = std::min(offset, point.offset + static_cast<int64_t>(static_cast<double>(stamp - point.stamp) * drift_));
  if (has_calls_) offset = std::max(offset, floor_of_calls_.offset - floor_of_calls_.leak(stamp));
  mapping_.gpu_ns = stamp;
  mapping_.time_ns = stamp + offset;
  mapping_.error_ns = estimate_error(stamp, offset);
  undercut_ = false;
}

int64_t GpuClock::estimate_error(int64_t stamp, int64_t offset) const {
  // What the two facts prove. It is tight whenever the GPU has had to wait for a call.
  const int64_t above = std::abs(ceiling_.offset + ceiling_.leak(stamp) - offset);
  int64_t error = kSecond;
  if (has_calls_) error = std::max(above, offset - floor_of_calls_.offset + floor_of_calls_.leak(stamp));

  // With the host always far ahead it is not. Quickest sightings that agree slice after slice then show that the
  // polling thread keeps up, and only its least delay is unknown.
  constexpr size_t kWitnesses = 8;
  constexpr int64_t kLeastDelay = 100 * kMicrosecond;
  if (floors_.size() >= kWitnesses) {
    std::vector<int64_t> distances;
    for (auto point = floors_.end() - kWitnesses; point != floors_.end(); ++point)
      distances.push_back(
          std::abs(point->offset + static_cast<int64_t>(static_cast<double>(stamp - point->stamp) * drift_) - offset));
    std::sort(distances.begin(), distances.end());
    error = std::min(error, kLeastDelay + above + 4 * distances[kWitnesses / 2]);
  }
  return error + kUndercutTolerance + Bound{}.leak(kMappingLife);
}

}  // namespace nccl_profiler
