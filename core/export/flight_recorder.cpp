// Writes a job as the dumps of PyTorch's Flight Recorder, one for each rank, for its analyser torchfrtrace.
//
// torchfrtrace reads only pickles. A pickle is a program for a small stack machine, and one that only builds lists and
// dicts is simple to write: the dict {"a": 1} is "}(", the text "a", the integer 1, and "u". Nothing in these pickles
// names a class or a function, so loading them runs no code.
#include <fmt/ranges.h>

#include <map>
#include <memory>

#include "core/base/words.h"
#include "core/export/export.h"
#include "core/export/folder_buffers.h"
#include "core/export/kernel_facts.h"
#include "core/load/kineto/torch_names.h"

namespace nccl_profiler {
namespace {

// Pickle protocol 2. Each function returns one value.
namespace pickle {

constexpr std::string_view kStart = "\x80\x02", kStop = ".", kNone = "N";
constexpr std::string_view kOpenList = "](", kCloseList = "e", kOpenDict = "}(", kCloseDict = "u";

std::string little_endian(std::string_view opcode, uint64_t number, int bytes) {
  std::string out(opcode);
  for (int i = 0; i < bytes; ++i) out += static_cast<char>(number >> (8 * i));
  return out;
}

std::string integer(int64_t number) { return little_endian("\x8a\x08", number, 8); }
std::string known(int64_t number) { return number < 0 ? std::string(kNone) : integer(number); }
std::string boolean(bool flag) { return flag ? "\x88" : "\x89"; }
// It must be valid UTF-8.
std::string text(std::string_view value) { return little_endian("X", value.size(), 4).append(value); }
std::string list(std::string_view items) { return fmt::format("{}{}{}", kOpenList, items, kCloseList); }
std::string remembered(const std::string& value, size_t place) { return value + little_endian("r", place, 4); }
std::string recalled(size_t place) { return little_endian("j", place, 4); }

std::string dict(std::initializer_list<std::pair<std::string_view, std::string>> members) {
  std::string out(kOpenDict);
  for (const auto& [name, value] : members) out += text(name) + value;
  return out.append(kCloseDict);
}

}  // namespace pickle

class RecorderExport : public MatchSink {
 public:
  RecorderExport(const Job& job, const ExportSelection& selection, const OutputFolder& out)
      : job_(job), buffers_(out, job.ranks.size()), groups_(group_texts(job)), members_(job.comms.size()) {
    // Two communicators may be one group to PyTorch, and their calls are counted apart here.
    std::map<std::pair<std::string, std::string>, int> uses;
    for (GroupText& group : groups_)
      if (const int earlier = uses[{group.name, group.ranks}]++; earlier > 0) group.name += fmt::format("-{}", earlier);
    for (const Rank& rank : job.ranks) {
      if (!rank.traced || !selection.has_rank(rank.rank)) continue;
      RankDump& dump = dumps_[rank.rank] = {buffers_.add(fmt::format("trace_{}", rank.rank))};
      // The list of entries stays open until finish(). The version is that of the dump's format.
      buffers_.write(dump.buffer,
                     fmt::format("{}{}{}{}{}{}", pickle::kStart, pickle::kOpenDict, pickle::text("version"),
                                 pickle::text("2.10"), pickle::text("entries"), pickle::kOpenList));
    }
  }

  void on_launch(const Launch& launch) override {
    const auto dump = dumps_.find(launch.rank);
    if (dump == dumps_.end()) return;
    // NCCL sorts the calls of a group; the recorder has them as the program made them.
    std::vector<const Op*> ops;
    for (const Op& op : launch.ops) ops.push_back(&op);
    std::sort(ops.begin(), ops.end(), [](const Op* a, const Op* b) { return a->order < b->order; });
    for (const Op* op : ops) {
      if (is_p2p(op->op) && op->peer == op->comm_rank) continue;
      const bool added = is_p2p(op->op) ? add_message(dump->second, *op) : add_collective(dump->second, *op);
      ++(added ? result_.ops : result_.left_out);
    }
  }

  void on_gap(int rank, const Gap&) override { result_.found_gaps |= dumps_.contains(rank); }

  ExportResult finish() {
    for (auto& [rank, dump] : dumps_) {
      for (const int comm : job_.ranks[rank].comms)
        if (!groups_[comm].ranks.empty()) group_of_comm(dump, comm);
      using namespace pickle;
      buffers_.write(dump.buffer, fmt::format("{}{}{}", kCloseList, text("pg_config"), kOpenDict));
      for (const auto& [name, group] : dump.groups) {
        buffers_.write(
            dump.buffer,
            text(name) + dict({{"name", text(name)}, {"desc", text(group.description)}, {"ranks", *group.ranks}}));
      }
      buffers_.write(dump.buffer, fmt::format("{}{}{}", kCloseDict, kCloseDict, kStop));
      buffers_.flush(dump.buffer);
    }
    return result_;
  }

 private:
  // Every dump lists all members of its groups. With many ranks that is much of the output, so each list is made once.
  using MemberList = std::shared_ptr<const std::string>;
  static MemberList member_list(const std::vector<int>& ranks) {
    return std::make_shared<std::string>(pickle::text(fmt::format("{}", ranks)));
  }

  struct RecorderGroup {
    std::string description;
    MemberList ranks;
    int64_t id = 0, calls = 0;
  };
  using NamedGroup = std::pair<const std::string, RecorderGroup>;
  struct RankDump {
    size_t buffer = 0;
    int64_t records = 0;
    std::map<std::string, RecorderGroup> groups;
    std::map<Stack, size_t> stacks;  // each with its place in the pickle's memo
  };

  static NamedGroup& group_named(RankDump& dump, const std::string& name, std::string_view description,
                                 const std::function<MemberList()>& members) {
    const auto [entry, added] = dump.groups.try_emplace(name);
    if (added) entry->second = {printable(description), members(), std::ssize(dump.groups) - 1};
    return *entry;
  }

  NamedGroup& group_of_comm(RankDump& dump, int comm) {
    return group_named(dump, groups_[comm].name, groups_[comm].description, [&] {
      return members_[comm] ? members_[comm] : members_[comm] = member_list(ranks_of(job_.comms[comm]));
    });
  }

  bool add_collective(RankDump& dump, const Op& op) {
    if (groups_[op.comm].ranks.empty() || spelling_of(op.op).recorder.empty()) return false;
    NamedGroup& group = group_of_comm(dump, op.comm);
    add_entry(dump, op, group, spelling_of(op.op).recorder, ++group.second.calls);
    return true;
  }

  // torchfrtrace expects every member of a group to join each entry, so each direction of a pair is a group.
  bool add_message(RankDump& dump, const Op& op) {
    const int src = job_.src_rank(op), dst = job_.dst_rank(op);
    if (src < 0 || dst < 0 || op.seq < 0) return false;
    const GroupText& comm = groups_[op.comm];
    const std::string name = fmt::format("{} {}->{}", comm.name, src, dst);
    const auto members = [&] { return member_list({std::min(src, dst), std::max(src, dst)}); };
    const std::string_view description = comm.description;
    const NamedGroup& group = group_named(dump, name, description, members);
    const int own = op.rank == std::min(src, dst) ? 0 : 1;
    add_entry(dump, op, group,
              op.op == kSend ? fmt::format("send {}->{}", own, 1 - own) : fmt::format("recv {}<-{}", own, 1 - own),
              op.seq + 1);
    return true;
  }

  // A stack is spelled out once, and later entries refer to it.
  static std::string frames_of(RankDump& dump, Stack stack) {
    using namespace pickle;
    if (stack.empty()) return list("");
    const auto [known, is_new] = dump.stacks.try_emplace(stack, dump.stacks.size());
    if (!is_new) return recalled(known->second);
    std::string frames;
    for (const Frame* frame : stack->frames)
      frames += dict({{"name", text(printable(frame->function))},
                      {"filename", text(printable(frame->file))},
                      {"line", integer(std::max<int64_t>(frame->line, 0))}});
    return remembered(list(frames), known->second);
  }

  void add_entry(RankDump& dump, const Op& op, const NamedGroup& group, std::string_view name, int64_t number) {
    using namespace pickle;
    const BufferSizes sizes = buffer_sizes(job_.comms[op.comm], op);
    const auto shapes = [](int64_t elements) { return list(list(elements < 0 ? "" : integer(elements))); };
    const std::string_view dtype = dtype_to_torch(op.dtype);
    const std::string dtypes = list(text(dtype.empty() ? printable(op.dtype.text()) : std::string(dtype)));
    // An operation whose progress NCCL does not show counts as completed. With any other state, torchfrtrace would
    // report a mismatch with the ranks for which NCCL does show it.
    const bool completed = op.state == State::kDone || op.state == State::kUnknown;
    const int64_t record = dump.records++;
    buffers_.write(dump.buffer,
                   dict({{"record_id", integer(record)},
                         {"pg_id", integer(group.second.id)},
                         {"process_group", list(text(group.first) + text(group.second.description))},
                         {"collective_seq_id", integer(number)},
                         {"p2p_seq_id", integer(is_p2p(op.op) ? number : 0)},
                         {"op_id", integer(number)},
                         {"is_p2p", boolean(is_p2p(op.op))},
                         {"profiling_name", text(fmt::format("nccl:{}", name))},
                         {"input_sizes", shapes(sizes.in)},
                         {"output_sizes", shapes(sizes.out)},
                         {"input_dtypes", dtypes},
                         {"output_dtypes", dtypes},
                         {"state", text(completed                      ? "completed"
                                        : op.state == State::kEnqueued ? "scheduled"
                                                                       : "started")},
                         {"retired", boolean(completed)},
                         {"time_created_ns", known(op.call_ns)},
                         {"time_discovered_started_ns", known(op.start_ns)},
                         {"time_discovered_completed_ns", known(completed && !op.lower_bound ? op.end_ns() : kAbsent)},
                         {"frames", frames_of(dump, op.stack)}}));
  }

  const Job& job_;
  FolderBuffers buffers_;
  std::vector<GroupText> groups_;
  std::vector<MemberList> members_;  // by communicator
  std::map<int, RankDump> dumps_;    // by rank
  ExportResult result_;
};

}  // namespace

ExportResult export_flight_recorder(const Job& job, const ExportSelection& selection, OutputFolder& out,
                                    const Progress& progress) {
  RecorderExport sink(job, selection, out);
  match_ops(job, {&sink}, progress);
  return sink.finish();
}

}  // namespace nccl_profiler
