#include "core/live/growing_folder.h"

#include "core/live/growing_cursor.h"
#include "core/load/native/claimed_sizes.h"
#include "core/load/native/job_builder.h"

namespace nccl_profiler {

// Keeps only what does not grow with the number of parts.
void GrowingFolder::FollowedWriter::retire(const WriterIndex& part) {
  retired.merge(part);
  retired.ranges.clear();
  retired.watchers_files.clear();
  retired.watched.health.clear();
  retired.late_lines.clear();
  for (CommIndex& comm : retired.comms) comm.samples = {}, comm.long_ops = {};
  std::erase_if(retired.lost, [&](const LostLine& line) {
    return line.records == 0 && retired.finished.contains({line.first_order, line.last_order + 1});
  });
  retired.settle();
}

// At the first refresh no growth has been seen yet, so the host's own clock must do. The time that the scan took is
// added, or the ranks of a large job would look silent only because reading their files was slow.
void GrowingFolder::FollowedWriter::note_sign_of_life(WriterIndex& writer, int64_t scan_began_ns) {
  const int64_t now = unix_now_ns();
  if (last_ns == kAbsent) {
    seen_unix_ns = std::min(now, writer.last_unix_ns() + (now - scan_began_ns));
  } else if (writer.last_ns > last_ns) {
    seen_unix_ns = now;
  }
  last_ns = writer.last_ns;
  writer.last_heartbeat.unix_ns = seen_unix_ns;
}

void GrowingFolder::retire_files_except(const std::set<std::string>& listed) {
  for (auto file = scan_.files.begin(); file != scan_.files.end();) {
    // A listing can fail for a moment, as on a shared file system, so the file itself is asked too.
    std::error_code error;
    const bool is_gone = !listed.contains(file->first) && !std::filesystem::exists(file->first, error) && !error;
    if (is_gone) file->second.for_each_writer([&](const WriterIndex& part) { followed_[part.src].retire(part); });
    file = is_gone ? scan_.files.erase(file) : std::next(file);
  }
}

void GrowingFolder::order_as_first_seen(std::vector<TracedComm>& comms) {
  std::multimap<size_t, TracedComm> placed;
  for (TracedComm& comm : comms) {
    size_t place = comms_seen_++;
    for (const TracedMember& member : comm) {
      const CommKey& key = member.comm->line.key;
      auto& places = followed_[member.writer->src].comm_places;
      place = std::min(place, places.try_emplace({key.comm, key.comm_n}, place).first->second);
    }
    placed.emplace(place, std::move(comm));
  }
  comms.clear();
  for (auto& [place, comm] : placed) comms.push_back(std::move(comm));
}

void GrowingFolder::refresh() {
  const int64_t began_ns = unix_now_ns();
  const std::set<std::string> listed = scan_.list_files();
  retire_files_except(listed);
  scan_.plan_to_read_ends(listed);
  scan_.options.latest_calls = 0;  // whatever comes later is read whole
  scan_.scan(listed, /*are_whole=*/false);
  std::vector<const WriterIndex*> writers;
  for (auto& [src, writer] : scan_.writers) {
    if (writer.ranges.empty()) continue;  // all its files have gone
    FollowedWriter& followed = followed_[src];
    if (!followed.retired.src.empty()) writer.merge(followed.retired);
    writer.settle();
    followed.note_sign_of_life(writer, began_ns);
    writers.push_back(&writer);
  }
  jobs_.clear();
  for (WriterGroup& group : group_into_jobs(std::move(writers))) {
    if (!trim_claims(group, scan_.damage)) continue;
    order_as_first_seen(group.comms);
    jobs_.push_back(build_job(group, scan_.options.stall_ns, open_growing_cursor, mappings_, scan_.damage));
  }
}

}  // namespace nccl_profiler
