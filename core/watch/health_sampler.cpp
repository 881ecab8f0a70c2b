#include "core/watch/health_sampler.h"

#include <filesystem>

#include "core/trace/health_readings.h"
#include "core/trace/pid_space.h"

namespace nccl_profiler {
namespace {

// Each counter of errors is a query to the device's firmware, so those are read less often than the states.
constexpr int64_t kSampleEveryNs = 5 * kSecond, kCountEveryNs = 30 * kSecond;
// A counter that keeps rising gets a line after this long, and then ever more seldom.
constexpr int64_t kFirstPatienceNs = 10 * kSecond, kLongestPatienceNs = 600 * kSecond;

std::vector<std::filesystem::path> entries_of(const std::filesystem::path& folder) {
  std::vector<std::filesystem::path> paths;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error))
    paths.push_back(entry->path());
  return paths;
}

// By names such as "mlx5_0/1". The files are those of the kernel's Documentation/ABI/stable/sysfs-class-infiniband.
std::map<std::string, Readings> read_ports(bool errors) {
  const char* root = getenv("NCCL_PROFILER_SYSFS");
  std::map<std::string, Readings> ports;
  for (const auto& adapter :
       entries_of(std::filesystem::path(root != nullptr ? root : "/sys") / "class" / "infiniband")) {
    for (const auto& port : entries_of(adapter / "ports")) {
      const std::string state = first_line_of((port / "state").c_str());  // "4: ACTIVE"
      if (state.empty()) continue;
      Readings& readings = ports[adapter.filename().string() + '/' + port.filename().string()];
      readings[reading::kActive] = state.find("ACTIVE") != std::string::npos ? 1 : 0;
      const auto read = [&](const char* name, const std::filesystem::path& file) {
        const std::string text = first_line_of(file.c_str());
        if (!text.empty() && isdigit(static_cast<unsigned char>(text[0])) != 0)
          readings[name] = strtoll(text.c_str(), nullptr, 10);
      };
      read(reading::kGbps, port / "rate");
      read(reading::kLinkDowned, port / "counters" / reading::kLinkDowned);
      for (const char* counter : reading::kPortErrors)
        if (errors) read(counter, port / "counters" / counter);
    }
  }
  return ports;
}

bool differ_in(const Readings& before, const Readings& after, const auto& names) {
  return std::ranges::any_of(names, [&](const char* name) {
    return after.contains(name) && reading::value_in(before, name) != after.at(name);
  });
}

// Without the bits that come and go in every healthy GPU.
int64_t throttle_of(const Readings& readings) {
  const bool is_slow = reading::value_in(readings, reading::kSmMhz) <=
                       reading::kLowClockShare * reading::value_in(readings, reading::kMaxSmMhz);
  const int64_t if_slow = is_slow ? reading::kHardwareSlowdown | reading::kPowerCap : 0;
  return reading::value_in(readings, reading::kThrottle) & (reading::kHeat | reading::kPowerBrake | if_slow);
}

}  // namespace

void HealthSampler::write_if_due(WatchedRank& rank, const std::string& device, const Readings& readings, bool wanted) {
  using namespace reading;
  LastLine& last = written_[rank.src][device];
  const int64_t age_ns = monotonic_ns() - last.mono_ns;
  const bool is_urgent = last.readings.empty() || throttle_of(last.readings) != throttle_of(readings) ||
                         differ_in(last.readings, readings,
                                   std::array{kLost, kXids, kEccUncorrected, kNvlinksUp, kActive, kGbps, kLinkDowned});
  const bool counts_on =
      differ_in(last.readings, readings, kPortErrors) || differ_in(last.readings, readings, std::array{kNvlinkErrors});
  if (!is_urgent && !(counts_on && (wanted || age_ns >= last.patience_ns)) && !(wanted && device == kGpu)) return;
  rank.file.write(HealthLine{.device = device, .readings = readings});
  for (const auto& [name, value] : readings) last.readings[name] = value;
  last.mono_ns = monotonic_ns();
  last.patience_ns = std::clamp(counts_on ? 2 * last.patience_ns : 0, kFirstPatienceNs, kLongestPatienceNs);
}

void HealthSampler::update(const WatchedRanks& ranks) {
  std::erase_if(written_, [&](const auto& entry) {
    return std::ranges::none_of(ranks, [&](auto& one) { return one->src == entry.first; });
  });
  std::vector<bool> wanted;
  for (const auto& rank : ranks) wanted.push_back(rank->wants_health || !written_.contains(rank->src));
  const bool is_wanted = std::ranges::count(wanted, true) > 0;
  if (ranks.empty() || (!is_wanted && monotonic_ns() - sampled_ns_ < kSampleEveryNs)) return;
  const bool counts = is_wanted || monotonic_ns() - counted_ns_ >= kCountEveryNs;
  sampled_ns_ = monotonic_ns();
  if (counts) counted_ns_ = sampled_ns_;

  // The ports come first, in case a GPU does not answer.
  for (const auto& [port, readings] : read_ports(counts))
    for (size_t at = 0; at < ranks.size(); ++at) write_if_due(*ranks[at], port, readings, wanted[at]);
  if (!nvml_) nvml_.emplace();
  std::map<std::string, std::vector<Readings>> gpus;  // ranks may share one
  for (size_t at = 0; at < ranks.size(); ++at) {
    const std::string& uuid = ranks[at]->header.gpu_uuid;
    if (!gpus.contains(uuid)) gpus[uuid] = nvml_->sample(uuid, counts);
    for (const Readings& readings : gpus[uuid]) write_if_due(*ranks[at], reading::kGpu, readings, wanted[at]);
    written_.try_emplace(ranks[at]->src);
    if (wanted[at]) ranks[at]->wants_health = false;
  }
}

}  // namespace nccl_profiler
