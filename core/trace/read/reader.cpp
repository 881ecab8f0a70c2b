#include "nccl_profiler/reader.h"

#include "core/trace/read/line_decoder.h"

namespace nccl_profiler {

void read_trace(const std::filesystem::path& file, TraceVisitor& visitor) {
  const std::string path = file.string();
  LineReader reader(path);
  LineDecoder decoder;
  std::string buffer;
  for (bool more = true; more;) {
    more = reader.read(buffer, 256 << 10, UINT64_MAX, true,
                       [&](const TextLine& line) { decoder.decode(line, path, visitor); });
    if (const std::string damage = reader.source().take_damage(); !damage.empty())
      visitor.on_damage(reader.position().line, "damaged compressed data: " + damage);
  }
}

}  // namespace nccl_profiler
