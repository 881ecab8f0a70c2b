// Writes Perfetto's native trace format, as far as the export needs it. A trace is a series of protobuf packets, each
// of which describes a track or an event on one.
#pragma once

#include <unordered_map>
#include <variant>

#include "core/base/output_file.h"

namespace nccl_profiler {

class PerfettoWriter {
 public:
  using Track = uint64_t;

  struct Annotation {
    std::string_view name;
    std::variant<int64_t, std::string_view> value;
  };
  struct Event {
    std::string_view category, name;
    std::vector<Annotation> annotations;
    // Events that share a number are joined by an arrow, from the earlier to the later.
    std::vector<uint64_t> flows;
  };

  explicit PerfettoWriter(OutputFile& out) : out_(out) {}

  Track add_process(int pid, std::string_view name);
  // Tracks stand in the order of `position`, and those of one name are shown as one. One with a `unit` is a counter.
  Track add_track(Track process, std::string_view name, int position, std::string_view unit = {});

  // The slices of a track must nest.
  void begin(Track track, int64_t time_ns, const Event& event) { write_event(kBegin, track, time_ns, event); }
  void end(Track track, int64_t time_ns) { write_event(kEnd, track, time_ns, {}); }
  void instant(Track track, int64_t time_ns, const Event& event) { write_event(kInstant, track, time_ns, event); }
  void count(Track track, int64_t time_ns, double value);

  void flush();

 private:
  enum EventType { kBegin = 1, kEnd = 2, kInstant = 3, kCounter = 4 };  // as Perfetto numbers them

  struct TextHash : std::hash<std::string_view> {
    using is_transparent = void;  // a view can be looked up without a copy
  };
  // Text is written once and then named by number.
  struct Dictionary {
    uint32_t field = 0;  // its number in Perfetto's message InternedData
    std::unordered_map<std::string, uint64_t, TextHash, std::equal_to<>> numbers;
  };

  uint64_t intern(Dictionary& dictionary, std::string_view text);
  void write_event(EventType type, Track track, int64_t time_ns, const Event& event);
  void write_packet(uint32_t field, int64_t time_ns);

  OutputFile& out_;
  std::string buffer_, message_, interned_;
  Track last_track_ = 0;
  bool started_ = false;
  Dictionary categories_{1}, names_{2}, annotation_names_{3}, annotation_texts_{29};
};

}  // namespace nccl_profiler
