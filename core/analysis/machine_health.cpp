#include "core/analysis/machine_health.h"

#include <fmt/core.h>

#include <set>

#include "core/base/words.h"
#include "core/trace/health_readings.h"

namespace nccl_profiler {
namespace {

// By NVIDIA's catalogue of Xid errors. The first are mostly a program's bad kernel or bad address. The others call for
// a reset of the GPU or of the machine.
constexpr int64_t kProgramXids[] = {13, 31, 43};
constexpr int64_t kHardwareXids[] = {46, 48, 62, 64, 74, 79, 95, 119, 120, 140, 143};

int64_t value_in(const HealthLine& line, const char* name) { return reading::value_in(line.readings, name); }

class DeviceSigns {
 public:
  DeviceSigns(const Rank& rank, std::vector<const HealthLine*> lines, std::vector<HealthSign>& out)
      : rank_(rank), lines_(std::move(lines)), out_(out) {}

  void add_gpu() {
    using enum HealthEffect;
    if (value_in(*lines_.back(), reading::kLost) > 0)
      add({.reading = reading::kLost, .after = 1, .time_ns = lines_.back()->time_ns, .lasts = true, .effect = kBroken},
          "no longer answers, and has probably fallen off the bus");
    add_rise(reading::kEccUncorrected, kBroken, "had uncorrected memory errors");
    add_fall(reading::kNvlinksUp, kBroken, "lost an NVLink");
    add_rise(reading::kNvlinkErrors, kUnclear, "had errors on its NVLinks");
    add_xids();
    add_throttling();
  }

  void add_port() {
    using enum HealthEffect;
    const bool went_down = add_fall(reading::kActive, kBroken, "went down");
    add_rise(reading::kLinkDowned, kBroken, went_down ? "counted a lost link" : "went down");
    if (!went_down) add_fall(reading::kGbps, kSlowed, "fell to a lower rate");
    for (const char* counter : reading::kPortErrors) add_rise(counter, kUnclear, "had errors");
  }

 private:
  void add(HealthSign sign, const std::string& what) {
    sign.rank = rank_.rank;
    sign.device = lines_[0]->device;
    const std::string who = sign.is_of_gpu() ? fmt::format("The GPU of rank {}", rank_.rank) : "Port " + sign.device;
    sign.message = fmt::format("{} on {} {}, as seen at {}.", who, rank_.node(), what, time_text(sign.time_ns));
    out_.push_back(std::move(sign));
  }

  // From the first sample to the last change in that direction.
  HealthSign change_of(const char* name, int direction) const {
    HealthSign sign{.reading = name};
    int64_t latest = kAbsent;
    for (const HealthLine* line : lines_) {
      const int64_t value = value_in(*line, name);
      if (value < 0) continue;
      if (latest < 0) sign.before = value;
      if (latest >= 0 && (direction > 0 ? value > latest : value < std::min(latest, sign.before)))
        std::tie(sign.after, sign.time_ns) = std::pair(value, line->time_ns);
      latest = value;
    }
    sign.lasts = direction < 0 && latest < sign.before;
    return sign;
  }

  bool add_change(const char* name, int direction, HealthEffect effect, std::string_view what) {
    HealthSign sign = change_of(name, direction);
    sign.effect = effect;
    if (sign.after >= 0) add(sign, fmt::format("{} ({} went from {} to {})", what, name, sign.before, sign.after));
    return sign.after >= 0;
  }
  void add_rise(const char* name, HealthEffect effect, std::string_view what) { add_change(name, 1, effect, what); }
  bool add_fall(const char* name, HealthEffect effect, std::string_view what) {
    return add_change(name, -1, effect, what);
  }

  void add_xids() {
    std::map<int64_t, int64_t> times;  // by Xid
    for (size_t at = 1; at < lines_.size(); ++at)
      if (value_in(*lines_[at], reading::kXids) > std::max<int64_t>(value_in(*lines_[at - 1], reading::kXids), 0))
        times[value_in(*lines_[at], reading::kXid)] = lines_[at]->time_ns;
    for (const auto& [xid, time_ns] : times) {
      const bool by_program = std::ranges::count(kProgramXids, xid) > 0;
      const HealthEffect effect = by_program                                   ? HealthEffect::kProgramsFault
                                  : std::ranges::count(kHardwareXids, xid) > 0 ? HealthEffect::kBroken
                                                                               : HealthEffect::kUnclear;
      add({.reading = reading::kXid, .after = xid, .time_ns = time_ns, .effect = effect},
          fmt::format("reported Xid {}{}", xid,
                      by_program ? ", which a faulty kernel of the program usually causes" : ""));
    }
  }

  static std::string_view throttled_by(const HealthLine& line) {
    const int64_t bits = std::max<int64_t>(value_in(line, reading::kThrottle), 0),
                  mhz = value_in(line, reading::kSmMhz);
    if ((bits & reading::kHeat) != 0) return "heat";
    if ((bits & reading::kPowerBrake) != 0) return "the power supply";
    // The hardware also reports a slowdown while it merely changes its clock.
    if (mhz < 0 || mhz > reading::kLowClockShare * value_in(line, reading::kMaxSmMhz)) return {};
    return (bits & reading::kHardwareSlowdown) != 0 ? "its hardware"
           : (bits & reading::kPowerCap) != 0       ? "its power cap"
                                                    : "";
  }

  void add_throttling() {
    const auto last =
        std::find_if(lines_.rbegin(), lines_.rend(), [](auto* one) { return !throttled_by(*one).empty(); });
    if (last == lines_.rend()) return;
    const HealthLine& line = **last;
    const int64_t mhz = value_in(line, reading::kSmMhz), most = value_in(line, reading::kMaxSmMhz);
    std::string what = fmt::format("was throttled by {}", throttled_by(line));
    if (mhz >= 0 && most >= 0) what += fmt::format(" to {} of {} MHz", mhz, most);
    if (const int64_t celsius = value_in(line, reading::kTemperature); celsius >= 0)
      what += fmt::format(", at {} C", celsius);
    // A power cap is a setting, which all GPUs of the job may have.
    add({.reading = reading::kSmMhz,
         .before = most,
         .after = mhz,
         .time_ns = line.time_ns,
         .lasts = last == lines_.rbegin(),
         .effect = throttled_by(line) == "its power cap" ? HealthEffect::kUnclear : HealthEffect::kSlowed},
        what);
  }

  const Rank& rank_;
  std::vector<const HealthLine*> lines_;
  std::vector<HealthSign>& out_;
};

}  // namespace

bool HealthSign::is_of_gpu() const { return device == reading::kGpu; }

std::vector<HealthSign> health_signs(const Job& job, const std::vector<int>& ranks) {
  std::vector<HealthSign> signs;
  std::set<std::tuple<std::string, std::string, std::string>> of_ports;
  for (const int number : ranks) {
    const Rank& rank = job.ranks[number];
    std::map<std::string_view, std::vector<const HealthLine*>> devices;
    for (const HealthLine& line : rank.watched.health) devices[line.device].push_back(&line);
    std::vector<HealthSign> own;
    for (auto& [device, lines] : devices) {
      DeviceSigns of_device(rank, std::move(lines), own);
      device == reading::kGpu ? of_device.add_gpu() : of_device.add_port();
    }
    for (HealthSign& sign : own)
      if (sign.is_of_gpu() || of_ports.emplace(rank.node(), sign.device, sign.reading).second)
        signs.push_back(std::move(sign));
  }
  std::ranges::stable_sort(signs, {}, &HealthSign::effect);
  return signs;
}

bool gpu_was_sampled(const Rank& rank, int64_t since_ns) {
  return std::ranges::any_of(rank.watched.health, [&](const HealthLine& line) {
    return line.device == reading::kGpu && line.time_ns >= since_ns;
  });
}

std::string health_text(const std::vector<HealthSign>& signs) {
  constexpr size_t kMostDescribed = 3;
  std::string text;
  for (size_t at = 0; at < std::min(signs.size(), kMostDescribed); ++at) text += ' ' + signs[at].message;
  return text;
}

}  // namespace nccl_profiler
