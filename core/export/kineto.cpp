// Writes a job as PyTorch's profiler would have, for Holistic Trace Analysis (HTA) and TensorBoard.
//
// Both find a collective by following links from the host to the GPU. So each kernel becomes five events with one id:
// an annotation such as `nccl:all_reduce`, a cudaLaunchKernel, the kernel, and the two ends of an arrow between them.
//
// HTA reads rank-N.json, which has all of a rank's kernels. TensorBoard pairs the ranks' operations by their order
// alone, and shows nothing unless all files of a "run" hold equally many. So each communicator gets a folder as well,
// which TensorBoard takes for a run, with only the collectives that all its ranks timed.
#include <fmt/core.h>

#include <map>
#include <set>

#include "core/export/export.h"
#include "core/export/folder_buffers.h"
#include "core/export/kernel_facts.h"

namespace nccl_profiler {
namespace {

std::string annotation_name(std::span<const Op> ops) {
  const Op& op = ops[0];
  if (ops.size() > 1) return "nccl:coalesced";
  if (op.op == kSend && op.peer >= 0) return fmt::format("nccl:send {}->{}", op.comm_rank, op.peer);
  if (op.op == kRecv && op.peer >= 0) return fmt::format("nccl:recv {}<-{}", op.comm_rank, op.peer);
  if (op.op == kAlltoAll) return "nccl:all_to_all";
  const std::string_view known = spelling_of(op.op).tensorboard;
  return known.empty() ? fmt::format("nccl:{}", op.op.text()) : std::string(known);
}

// HTA's search for stragglers fails on NCCL's newer prefix, ncclDevKernel.
std::string kernel_name(const Op& op) {
  std::string name = fmt::format("ncclKernel_{}", is_p2p(op.op) ? "SendRecv" : op.op.text());
  for (const Name part : {op.algo, op.proto})
    if (!part.empty()) name += fmt::format("_{}", part.text());
  return name;
}

// TensorBoard knows the sizes of these types only, so any other is given as bytes.
void write_input_shape(JsonWriter& json, const Comm& comm, const Op& op) {
  constexpr std::pair<std::string_view, std::string_view> kTypes[] = {{"float32", "float"},
                                                                      {"int32", "int"},
                                                                      {"int64", "long int"},
                                                                      {"float16", "c10::Half"},
                                                                      {"bfloat16", "c10::BFloat16"}};
  int64_t elements = buffer_sizes(comm, op).in;
  if (elements < 0 || op.bytes < 0) return;
  const auto* type =
      std::find_if(std::begin(kTypes), std::end(kTypes), [&](auto& each) { return each.first == op.dtype.text(); });
  if (type == std::end(kTypes)) elements = op.op == kAllGather ? op.bytes / comm.size() : op.bytes;
  json.array("Input Dims").array().value(elements).end().end();
  json.array("Input type").value(type == std::end(kTypes) ? "unsigned char" : type->second).end();
}

// Users' text as part of a file's name, with nothing in it that could lead to another folder.
std::string file_name_part(std::string_view text, std::string_view otherwise) {
  constexpr size_t kMostLetters = 80;
  std::string name;
  for (const unsigned char letter : text.substr(0, kMostLetters)) {
    if (isalnum(letter) != 0) {
      name += static_cast<char>(letter);
    } else if (!name.empty() && name.back() != '-' && name.back() != '_') {
      name += letter == '_' ? '_' : '-';
    }
  }
  if (name.ends_with('-')) name.pop_back();
  return name.empty() ? std::string(otherwise) : name;
}

class KinetoExport : public MatchSink {
 public:
  KinetoExport(const Job& job, const ExportSelection& selection, const OutputFolder& out)
      : job_(job),
        selection_(selection),
        buffers_(out, job.ranks.size()),
        groups_(group_texts(job)),
        runs_(job.comms.size()) {}

  void on_launch(const Launch& launch) override {
    if (!selection_.has_rank(launch.rank)) return;
    if (launch.start_ns < 0) {
      if (selection_.touches(launch.call_ns, launch.call_ns)) result_.left_out += std::ssize(launch.ops);
      return;
    }
    if (!selection_.touches(launch.start_ns, launch.end_ns)) return;
    if (!rank_files_.contains(launch.rank)) open(rank_files_, launch.rank, fmt::format("rank-{}.json", launch.rank));
    write_kernel(rank_files_.at(launch.rank), launch);
    result_.ops += std::ssize(launch.ops);
  }

  void on_match(const Match& match) override {
    if (match.composite || spelling_of(match.op).tensorboard.empty()) return;
    std::vector<const Op*> ops;
    std::copy_if(match.ops.begin(), match.ops.end(), std::back_inserter(ops),
                 [&](const Op* op) { return selection_.has_rank(op->rank) && op->timed(); });
    TensorBoardRun& run = runs_[match.comm];
    if (run.folder.empty()) plan_run(match.comm);
    if (ops.size() != run.ranks || std::none_of(ops.begin(), ops.end(), [&](const Op* op) {
          return selection_.touches(op->start_ns, op->end_ns());
        }))
      return;
    for (const Op* op : ops) {
      if (!run.files.contains(op->rank)) {
        const std::string host = file_name_part(job_.ranks[op->rank].node(), "host");
        open(run.files, op->rank, fmt::format("{}/{}_{}.pt.trace.json", run.folder, host, op->rank));
      }
      Launch alone = {op->rank, op->comm, {op, 1}, op->call_ns, op->start_ns, op->end_ns()};
      alone.wait_ns = op->wait_ns;
      alone.transfer_ns = op->transfer_ns;
      alone.waited_for = op->waited_for;
      write_kernel(run.files.at(op->rank), alone);
    }
  }

  ExportResult finish() {
    for (auto& [rank, file] : rank_files_) close(file);
    for (TensorBoardRun& run : runs_) {
      for (auto& [rank, file] : run.files) close(file);
      result_.tensorboard_runs += run.files.empty() ? 0 : 1;
    }
    buffers_.flush();
    return result_;
  }

 private:
  static constexpr int64_t kSecondNs = 1'000'000'000;

  // A communicator runs one kernel at a time, but a correction of the GPU's clock can make two seem to overlap.
  // The viewers would count that time once, so the later one is moved.
  struct KernelQueue {
    int64_t kernel = kAbsent, delay_ns = 0, free_ns = 0;

    void place(Launch& launch) {
      if (launch.ops[0].kernel < 0 || launch.ops[0].kernel != kernel)
        delay_ns = std::max<int64_t>(0, free_ns - launch.start_ns);
      kernel = launch.ops[0].kernel;
      launch.start_ns += delay_ns;
      launch.end_ns += delay_ns;
      free_ns = std::max(free_ns, launch.end_ns);
    }
  };
  struct RankFile {
    JsonWriter json;  // writes to `text_`
    size_t buffer = 0;
    int64_t pid = 0, device = 0;
    int64_t last_id = 1;  // 1 is the step's
    int64_t last_call_ns = 0;
    std::map<int, KernelQueue> queues;  // by communicator
  };
  struct TensorBoardRun {
    std::string folder;
    size_t ranks = 0;  // that are exported
    std::map<int, RankFile> files;
  };

  void plan_run(int index) {
    const Comm& comm = job_.comms[index];
    TensorBoardRun& run = runs_[index];
    run.ranks = std::count_if(comm.members.begin(), comm.members.end(),
                              [&](const Member& member) { return member.traced && selection_.has_rank(member.rank); });
    run.folder = file_name_part(comm.full_label, "comm");
    while (!folders_.insert(run.folder).second) run.folder += fmt::format("-{}", index);
  }

  // Kineto shows the host as a process, and each GPU as another, whose threads are its streams.
  struct EventPlace {
    int64_t pid, tid, time_ns;
  };

  // Leaves the event's object open.
  JsonWriter& begin_event(JsonWriter& json, std::string_view phase, std::string_view category, std::string_view name,
                          EventPlace place) const {
    json.new_line().object().field("ph", phase).field("cat", category).field("name", name);
    json.field("pid", place.pid).field("tid", place.tid);
    return json.key("ts").raw(microseconds_text(std::max<int64_t>(0, place.time_ns - base_ns_)));
  }

  void flush_text(const RankFile& file) {
    buffers_.write(file.buffer, text_);
    text_.clear();
  }

  void open(std::map<int, RankFile>& files, int rank, std::string name) {
    // A GPU's `pid` is its index, so the host's must be above those.
    constexpr int64_t kMostDevices = 64;
    const HeaderLine& header = job_.ranks[rank].header;
    const int64_t pid = header.pid >= kMostDevices ? header.pid : kMostDevices + rank;
    const int64_t device = std::clamp<int64_t>(header.device, 0, kMostDevices - 1);
    RankFile& file =
        files.emplace(rank, RankFile{JsonWriter(text_), buffers_.add(std::move(name)), pid, device}).first->second;
    JsonWriter& json = file.json;
    json.object().field("schemaVersion", 1).object("distributedInfo").field("backend", "nccl");
    // HTA finds the rank with a regular expression, which needs a space after the colon.
    json.key("rank").raw(" " + std::to_string(rank)).field("world_size", job_.ranks.size());
    json.field("nccl_version", header.nccl_version.empty() ? "unknown" : header.nccl_version).end();
    json.array("deviceProperties");
    for (int64_t id = 0; id < device; ++id) json.object().field("id", id).end();
    json.object().field("id", device).field("name", header.gpu_name.empty() ? "GPU" : header.gpu_name).end().end();
    json.field("displayTimeUnit", "ms").field("baseTimeNanoseconds", base_ns_).known("host_name", header.host);
    json.array("traceEvents");
    for (const auto& [process, label] :
         {std::pair(pid, fmt::format("Rank {}", rank)), std::pair(device, fmt::format("GPU {}", device))}) {
      json.new_line().object().field("ph", "M").field("name", "process_name").field("pid", process).field("tid", 0);
      json.object("args").field("name", label).end().end();
    }
    flush_text(file);
  }

  // The host's events last no time, since TensorBoard would count that time as communication.
  void write_kernel(RankFile& file, Launch launch) {
    constexpr int64_t kLeastLeadNs = 1000;  // a launch must come before its kernel, even in whole microseconds
    // Kernels of an unknown group may well run side by side.
    if (launch.ops[0].comm_rank >= 0) file.queues[launch.comm].place(launch);
    const int64_t latest_ns = launch.start_ns - kLeastLeadNs;
    const int64_t call_ns =
        std::min(std::max(launch.call_ns < 0 ? latest_ns : launch.call_ns, file.last_call_ns), latest_ns);
    file.last_call_ns = call_ns;
    span_ = {std::min(span_.start_ns, call_ns), std::max(span_.end_ns, launch.end_ns)};

    const int64_t id = ++file.last_id;
    const int stream = launch.comm + 1;
    const EventPlace on_host = {file.pid, file.pid, call_ns}, on_gpu = {file.device, stream, launch.start_ns};
    JsonWriter& json = file.json;
    begin_event(json, "X", "user_annotation", annotation_name(launch.ops), on_host).field("dur", 0);
    json.object("args").field("External id", id);
    if (launch.ops.size() == 1) write_input_shape(json, job_.comms[launch.comm], launch.ops[0]);
    json.end().end();
    begin_event(json, "X", "cuda_runtime", "cudaLaunchKernel", on_host).field("dur", 0);
    json.object("args").field("External id", id).field("correlation", id).end().end();
    begin_event(json, "X", "kernel", kernel_name(launch.ops[0]), on_gpu);
    json.key("dur").raw(microseconds_text(launch.end_ns - launch.start_ns));
    json.object("args")
        .field("External id", id)
        .field("correlation", id)
        .field("device", file.device)
        .field("stream", stream);
    write_kernel_args(json, job_, groups_[launch.comm], launch);
    json.end().end();
    begin_event(json, "s", "ac2g", "ac2g", on_host).field("id", id).end();
    begin_event(json, "f", "ac2g", "ac2g", on_gpu).field("id", id).field("bp", "e").end();
    flush_text(file);
  }

  // One step holds all the kernels. If there were several steps, HTA would drop the last.
  void close(RankFile& file) {
    constexpr int64_t kMarginNs = 2000;  // keeps the first and the last event inside it, even in whole microseconds
    begin_event(file.json, "X", "user_annotation", "ProfilerStep#1", {file.pid, file.pid, span_.start_ns - kMarginNs});
    file.json.key("dur").raw(microseconds_text(span_.end_ns - span_.start_ns + 2 * kMarginNs));
    file.json.object("args").field("External id", 1).end().end();
    file.json.end().end();  // the events, and the whole trace
    text_ += '\n';
    flush_text(file);
  }

  const Job& job_;
  const ExportSelection& selection_;
  FolderBuffers buffers_;
  std::string text_;  // of the one file that is being written to
  std::vector<GroupText> groups_;
  std::map<int, RankFile> rank_files_;  // by rank
  std::vector<TensorBoardRun> runs_;    // by communicator
  std::set<std::string> folders_;
  // Times count from a whole second before the job, so that a reader's doubles keep their nanoseconds.
  int64_t base_ns_ = std::max<int64_t>(0, job_.first_ns / kSecondNs - 1) * kSecondNs;
  Interval span_ = {INT64_MAX, 0};  // of all events
  ExportResult result_;
};

}  // namespace

ExportResult export_kineto(const Job& job, const ExportSelection& selection, OutputFolder& out,
                           const Progress& progress) {
  KinetoExport sink(job, selection, out);
  match_ops(job, {&sink}, progress);
  return sink.finish();
}

}  // namespace nccl_profiler
