#include "core/export/annotate.h"

#include <fmt/core.h>
#include <zlib.h>

#include <map>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "core/base/parallel.h"
#include "core/export/kernel_facts.h"
#include "core/load/kineto/json_scanner.h"
#include "core/trace/read/byte_source.h"

namespace nccl_profiler {
namespace {

namespace fs = std::filesystem;

constexpr size_t kPieceBytes = 64 << 10;  // files are read and written in pieces, since they may not fit in memory

// Keeps the launches that have a kernel in PyTorch's traces.
class LaunchCollector : public MatchSink {
 public:
  LaunchCollector(const Job& job, const Join& join) : kept_(job.ranks.size()) {
    for (const std::vector<JoinedKernel>& kernels : join.kernels)
      for (const JoinedKernel& kernel : kernels)
        if (kernel.rank >= 0) kept_[kernel.rank][kernel.order];
  }

  void on_launch(const Launch& launch) override {
    for (const Op& op : launch.ops) {
      const auto wanted = kept_[launch.rank].find(op.order);
      if (wanted == kept_[launch.rank].end()) continue;
      Kept& kept = wanted->second = {launch, {launch.ops.begin(), launch.ops.end()}};
      kept.launch.ops = kept.ops;
    }
  }

  const Launch* find(const JoinedKernel& kernel) const {
    if (kernel.rank < 0) return nullptr;
    const Kept& kept = kept_[kernel.rank].at(kernel.order);
    return kept.ops.empty() ? nullptr : &kept.launch;
  }

 private:
  struct Kept {
    Launch launch;
    std::vector<Op> ops;
  };
  std::vector<std::unordered_map<int64_t, Kept>> kept_;  // by rank and order
};

// One file of the output, with gzip if its name says so.
class TraceCopy {
 public:
  // Level 3 favours speed over size, and "T" makes zlib write the bytes as they are.
  TraceCopy(const OutputFolder& folder, const fs::path& name)
      : folder_(folder),
        name_(name),
        file_(gzdopen(folder.open_for_appending(name), name.extension() == ".gz" ? "wb3" : "wbT"), gzclose) {
    if (file_ == nullptr) throw std::bad_alloc();
    gzbuffer(file_.get(), kPieceBytes);
  }

  void write(std::string_view text) {
    if (gzwrite(file_.get(), text.data(), text.size()) != std::ssize(text)) folder_.refuse(name_, errno);
  }
  void close() {
    if (gzclose(file_.release()) != Z_OK) folder_.refuse(name_, errno);
  }

 private:
  const OutputFolder& folder_;
  fs::path name_;
  std::unique_ptr<gzFile_s, int (*)(gzFile)> file_;
};

// Gives a file's bytes in portions of any size. A trace has many small events, and a read for each would be slow.
class BufferedSource {
 public:
  explicit BufferedSource(const fs::path& file) : source_(file.string()) {}

  // Fewer bytes only where the file ends. They are valid until the next call.
  std::string_view take(size_t bytes) {
    if (buffer_.size() - used_ < bytes) {
      buffer_.erase(0, std::exchange(used_, 0));
      const size_t kept = buffer_.size();
      buffer_.resize(std::max(bytes, kept + kPieceBytes));
      buffer_.resize(kept + source_.read(buffer_.data() + kept, buffer_.size() - kept));
    }
    const std::string_view taken = std::string_view(buffer_).substr(used_, bytes);
    used_ += taken.size();
    return taken;
  }

 private:
  ByteSource source_;
  std::string buffer_;
  size_t used_ = 0;
};

// Adds the members of `object` after the last one of the object in `text` that ends before `end`.
std::string with_members(std::string text, size_t end, std::string_view object) {
  const std::string members(object.substr(1, object.size() - 2));
  const size_t last = text.find_last_not_of(" \t\r\n", end - 2);
  return text.insert(last + 1, members.empty() || text[last] == '{' || text[last] == ',' ? members : ", " + members);
}

// The value as it stands in the text. JsonScanner gives a string without its quotes.
std::string_view with_quotes(std::string_view value) {
  return *std::prev(value.data()) == '"' ? std::string_view(value.data() - 1, value.size() + 2) : value;
}

// Adds the members of the object `additions` to the event's `args`. PyTorch's own values stand, except that an empty
// name or list of ranks of a group is replaced.
std::string with_args(const std::string& event, std::string_view additions) {
  const std::string_view args = json_member(event, "args");
  std::string missing;  // an object with what the event lacks
  if (args.data() == nullptr) {
    JsonWriter(missing).object().key("args").raw(additions).end();
    return with_members(event, event.size(), missing);
  }
  if (!args.starts_with('{')) return event;
  std::map<std::string_view, std::string_view> had;
  for_each_member(args, [&](std::string_view name, std::string_view value) { had[name] = value; });

  // Our sizes and ranks must not be mixed with PyTorch's where they may mean something else. Before NCCL 2.28 our
  // counts may be in bytes, and a group may have more ranks than the communicator that ran the kernel.
  const bool has_sizes = had.contains("dtype") || had.contains("In msg nelems");
  const std::string_view our_size = json_member(additions, "Group size");
  const bool other_group = !our_size.empty() && had.contains("Group size") && had["Group size"] != our_size;
  JsonWriter json(missing);
  json.object();
  std::map<size_t, std::pair<size_t, std::string_view>, std::greater<>>
      replacements;  // by offset: old length, new text
  for_each_member(additions, [&](std::string_view name, std::string_view value) {
    if (has_sizes && (name == "dtype" || name.starts_with("In ") || name.starts_with("Out "))) return;
    if (other_group && (name == "Process Group Ranks" || name == "Rank")) return;
    if (!had.contains(name)) {
      json.key(name).raw(with_quotes(value));
    } else if (const std::string_view old = with_quotes(had[name]);
               name.starts_with("Process Group") && (old == R"("")" || old == R"("[]")")) {
      replacements[old.data() - event.data()] = {old.size(), with_quotes(value)};
    }
  });
  json.end();

  // The changes go from the back to the front, so that each leaves the offsets of the next as they are.
  std::string result = with_members(event, args.data() + args.size() - event.data(), missing);
  for (const auto& [at, replacement] : replacements) result.replace(at, replacement.first, replacement.second);
  return result;
}

fs::path name_of_copy(const fs::path& file, const fs::path& root) {
  fs::path name = file == root ? file.filename() : file.lexically_relative(root);
  return name.extension() == ".zst" ? name.replace_extension(".gz") : name;
}

[[noreturn]] void refuse_as_changed(const fs::path& file) {
  throw InputError(fmt::format("{} changed while it was read. Wait until PyTorch has written it.", file.string()));
}

// `args_of` takes the index of a kernel. It gives a JSON object, or nothing if the kernel is to stay as it is.
void copy_trace(const TorchTrace& trace, TraceCopy& copy, const std::function<std::string(size_t)>& args_of) {
  std::map<int64_t, size_t> by_offset;
  for (size_t i = 0; i < trace.kernels.size(); ++i) by_offset[trace.kernels[i].file_offset] = i;
  BufferedSource source(trace.file);
  std::string_view piece;
  int64_t position = 0;
  const auto read = [&](int64_t most) {
    piece = source.take(most);
    position += std::ssize(piece);
    return std::ssize(piece) == most;
  };
  for (const auto& [offset, index] : by_offset) {
    const std::string args = args_of(index);
    if (args.empty()) continue;
    while (position < offset) {
      if (!read(std::min<int64_t>(offset - position, kPieceBytes))) refuse_as_changed(trace.file);
      copy.write(piece);
    }
    if (!read(trace.kernels[index].file_length) || !piece.ends_with('}')) refuse_as_changed(trace.file);
    try {
      copy.write(with_args(std::string(piece), args));
    } catch (const JsonScanner::Error&) {
      refuse_as_changed(trace.file);
    }
  }
  for (bool more = true; more; copy.write(piece)) more = read(kPieceBytes);
  copy.close();
}

}  // namespace

void write_annotated(const Job& job, const std::vector<TorchTrace>& traces, const Join& join, const fs::path& root,
                     OutputFolder& out, const Progress& progress) {
  const auto report = [&](double fraction) {
    if (progress) progress(fraction);
  };
  LaunchCollector launches(job, join);
  match_ops(job, {&launches}, [&](double fraction) { report(fraction / 2); });

  const std::vector<GroupText> groups = group_texts(job, join.groups);
  std::mutex progress_mutex;
  double copied = 0;
  parallel_for(traces.size(), [&](size_t i) {
    TraceCopy copy(out, name_of_copy(traces[i].file, root));
    copy_trace(traces[i], copy, [&](size_t kernel) {
      std::string args;
      if (const Launch* launch = launches.find(join.kernels[i][kernel])) {
        JsonWriter json(args);
        write_kernel_args(json.object(), job, groups[launch->comm], *launch);
        json.end();
      }
      return args;
    });
    const std::lock_guard lock(progress_mutex);
    report(0.5 + ++copied / 2 / static_cast<double>(traces.size()));
  });
}

}  // namespace nccl_profiler
