#include "core/load/native/line_indexer.h"

#include <bit>
#include <map>
#include <utility>

#include "core/load/native/early_ends.h"
#include "core/load/native/known_ops.h"
#include "core/trace/digest.h"
#include "core/trace/read/fast_op_parser.h"
#include "core/trace/read/line_decoder.h"

namespace nccl_profiler {
namespace {

// The second pass holds operations back until those called before them have come. A line that comes more than this
// many calls late is kept in the index, so that the second pass need not hold so many. Where such lines are as many as
// that, waiting for them takes less memory, and so the limit doubles.
constexpr int64_t kFirstFarthestWait = 4096;
// Operations this long may have been ended by an abort. is_brief_op() rests on the same limit, eight digits.
constexpr int64_t kLongOpNs = 100'000'000;
constexpr size_t kMostLongOps = 16;  // an abort is at the end of a trace, so only the last few matter
// Each kind of operation has 16 to 32 samples, enough for medians that ignore the odd wild one.
constexpr int64_t kSamplesPerOp = 32;
constexpr size_t kMostP2pSamples = 256;   // an all-to-all would otherwise add that many for every peer
constexpr size_t kMostStackSamples = 64;  // enough to tell what a communicator is for

// One writer's index while its file is read.
struct OpenWriter {
  WriterIndex index;
  int64_t clock_error_ns = 0;
  int64_t farthest_wait = kFirstFarthestWait;
  std::string pending_text;  // lines not yet decoded, since most are soon replaced
  size_t pending_text_limit = 0;
  std::vector<const Frame*> frames;             // by their `id`
  std::vector<std::string> last_op_text;        // by communicator
  std::vector<std::string_view> newer_op_text;  // likewise, while it still lies in the chunk that is being read
};

class Indexer final : public LineIndexer, TraceVisitor {
 public:
  Indexer(const SharedFile& file, int64_t first_order, DamageLog& damage)
      : file_(file), first_order_(first_order), damage_(damage) {}

  bool read(LineReader& reader, size_t bytes, bool is_whole) override {
    forget_known_ops();
    const bool more =
        reader.read(thread_buffer(), bytes, UINT64_MAX, is_whole, [&](const TextLine& line) { take(line); });
    end_chunk(reader);
    return more;
  }

  void read_segment(LineReader& reader) override {
    constexpr size_t kUsualSegmentBytes = 48 << 10;
    forget_known_ops();
    bool ended = false;
    const auto visit = [&](const TextLine& line) {
      ended |= line.start.offset > 0 && line.text.starts_with(kDigestBeginning);
      if (!ended) take_any(line);
    };
    while (!ended && reader.read(thread_buffer(), kUsualSegmentBytes, UINT64_MAX, false, visit)) end_chunk(reader);
  }

  void skip_to(const Position& rest) override {
    // The clocks are aligned by the calls that follow. Those of long ago would say nothing of their drift since.
    for (auto& [src, writer] : writers_) {
      writer.index.ranges[0].start = rest;
      writer.index.ranges[0].end_offset = 0;
      writer.index.open_transfers.clear();
      for (CommIndex& comm : writer.index.comms) comm.samples = {}, comm.sample_stride = 1, comm.sampled_of_late = 0;
    }
  }

  void settle(bool was_readable, int64_t read_unix_ns) override {
    for (auto& [src, writer] : writers_) {
      decode_kept_text(writer);
      writer.index.damaged = damaged_ || !was_readable;
      writer.index.read_unix_ns = read_unix_ns;
    }
  }

  void for_each_writer(const std::function<void(WriterIndex&)>& visit) override {
    for (auto& [src, writer] : writers_) visit(writer.index);
  }

 private:
  void end_chunk(LineReader& reader) {
    for (const auto& [writer, comm] : in_chunk_)
      writer->last_op_text[comm] = std::exchange(writer->newer_op_text[comm], {});
    in_chunk_.clear();
    if (const std::string cause = reader.source().take_damage(); !cause.empty())
      report_damage(reader.position().line, "compressed data is damaged or cut off near here (" + cause + ")");
  }

  // Most lines are finished operations of the writer before. The rest is kept out of line, so that this stays small.
  [[gnu::flatten]] void take(const TextLine& line) {
    OpLineHead head;
    if (expected_ == nullptr || line.cut_off || !parse_op_head_of(expected_->index.src, line.text, head)) [[unlikely]]
      return take_any(line);
    expected_->index.ranges[0].end_offset = line.end_offset;
    if (!take_unread(*expected_, head, line.text)) [[unlikely]]
      decode_op(line, head);
  }

  // Of the writer `expected_`. A short job has a third of its lines sampled, so it pays to remember their arguments.
  [[gnu::noinline]] void decode_op(const TextLine& line, const OpLineHead& head) {
    line_ = &line;
    WriterIndex& index = expected_->index;
    PlainOpLine plain;
    const KnownOps::Slot* slot = known_writer_ == expected_ ? known_->find(line.text, index.src, plain) : nullptr;
    CommIndex* comm = index.find_comm(head.key);
    if (slot == nullptr || comm == nullptr) return thread_decoder().decode(line, path_, *this, &head);
    current_ = expected_;
    UnmappedOp unmapped{head.key, slot->op};
    set_numbers(unmapped.op, plain, current_->clock_error_ns, index);
    take_op(index, *comm, OpLine::Type::kOp, unmapped);
  }

  // They hold for one writer with one header, and only until this thread reads something else.
  void forget_known_ops() {
    known_ = &KnownOps::emptied();
    known_writer_ = nullptr;
  }

  [[gnu::noinline]] void take_any(const TextLine& line) {
    line_ = &line;
    // What stands before them is as good as the trace of a killed rank, so this does not count as damage.
    if (line.cut_off && line.text.ends_with('\0'))
      damage_.report(path_ + ": it ends in NUL bytes, as when its machine has crashed. All before them is read.");
    OpLineHead head;
    if (parse_op_head(line.text, head)) {
      expected_ = &writer_of(head.src);
      if (!take_unread(*expected_, head, line.text)) decode_op(line, head);
    } else if (first_order_ != 0 || !is_only_a(kDigestBeginning, line.text)) {
      thread_decoder().decode(line, path_, *this);
    }
  }

  // Notes a line by its first keys. False if the whole line is needed now.
  bool take_unread(OpenWriter& writer, const OpLineHead& head, std::string_view text) {
    WriterIndex& index = writer.index;
    const CommIndex* comm = index.find_comm(head.key);
    if (comm == nullptr) return false;
    if (head.pending) {
      if (head.rest.find('{') != std::string_view::npos) return false;
      writer.pending_text.append(text) += '\n';
      if (writer.pending_text.size() > writer.pending_text_limit) drop_replaced_pending_text(writer);
      return true;
    }
    if (comm->is_sampled(head.seq) || head.order < index.finished.highest() - writer.farthest_wait ||
        !is_brief_op(head))
      return false;
    index.finished.add(head.order);
    std::string_view& newer = writer.newer_op_text[comm - index.comms.data()];
    if (newer.empty()) in_chunk_.emplace_back(&writer, comm - index.comms.data());
    newer = text;
    return true;
  }

  template <typename Visit>
  static void for_each_kept_line(std::string text, Visit visit) {
    const size_t size = text.size();
    text.append(kLinePadding, '\n');
    for (size_t at = 0, end = 0; at < size; at = end + 1) {
      end = text.find('\n', at);
      OpLineHead head;
      const std::string_view line = std::string_view(text).substr(at, end - at);
      if (parse_op_head(line, head)) visit(head, line);
    }
  }

  static void drop_replaced_pending_text(OpenWriter& writer) {
    for_each_kept_line(std::exchange(writer.pending_text, {}), [&](const OpLineHead& head, std::string_view line) {
      if (!writer.index.finished.contains(head.order)) writer.pending_text.append(line) += '\n';
    });
    // Growing the limit with what is left keeps this from being quadratic while a job hangs.
    writer.pending_text_limit = 4 * writer.pending_text.size() + (64 << 10);
  }

  void decode_kept_text(OpenWriter& writer) {
    std::string text = std::exchange(writer.pending_text, {});
    for (std::string& last : writer.last_op_text) text.append(std::exchange(last, {})) += '\n';
    line_ = nullptr;
    for_each_kept_line(std::move(text), [&](const OpLineHead& head, std::string_view line) {
      if (!head.pending || !writer.index.finished.contains(head.order))
        thread_decoder().decode({.text = line}, path_, *this);
    });
    WriterIndex& index = writer.index;
    std::erase_if(index.pending, [&](const auto& entry) { return index.finished.contains(entry.first); });
    index.ranges[0].highest_order = index.finished.highest();
  }

  OpenWriter& writer_of(std::string_view src) {
    if (current_ == nullptr || current_->index.src != src) current_ = &writers_[std::string(src)];
    WriterIndex& index = current_->index;
    if (line_ == nullptr) return *current_;
    if (index.ranges.empty()) {
      index.src = src;
      index.ranges.push_back({file_, line_->start});
    }
    index.ranges[0].end_offset = line_->end_offset;
    return *current_;
  }

  WriterIndex& index_of(std::string_view src, int64_t time_ns) {
    WriterIndex& index = writer_of(src).index;
    index.saw_time(time_ns);
    return index;
  }

  // The `comm` line may be lost. An operation's line then tells enough of its communicator to go on.
  CommIndex& comm_of(WriterIndex& index, const CommLine& line) {
    if (CommIndex* known = index.find_comm(line.key)) return *known;
    current_->last_op_text.emplace_back();
    current_->newer_op_text.emplace_back();
    return index.add_comm({.line = line});
  }

  void on_header(std::string_view src, const HeaderLine& line) override {
    WriterIndex& index = index_of(src, line.time_ns);
    if (std::exchange(index.has_header, true)) return;
    forget_known_ops();
    index.header = line;
    index.trusted_ends = trusted_ends(line);
  }

  void on_comm(std::string_view src, const CommLine& line) override {
    comm_of(index_of(src, line.time_ns), line).line = line;
  }

  void on_comm_end(std::string_view src, const CommEndLine& line) override {
    comm_of(index_of(src, line.time_ns), {.key = line.key}).closed_ns = line.time_ns;
  }

  void on_op(std::string_view src, const OpLine& line) override {
    WriterIndex& index = writer_of(src).index;
    CommIndex& comm = comm_of(index, {.key = line.key});
    if (comm.line.comm_rank < 0) comm.line = {line.key, line.comm_rank, line.comm_size};
    const UnmappedOp unmapped{line.key, make_op(line, current_->clock_error_ns, index)};
    if (line_ != nullptr && line.type == OpLine::Type::kOp) {
      if (known_writer_ != current_) forget_known_ops();
      known_writer_ = current_;
      known_->remember(line_->text, src, line, unmapped.op);
    }
    take_op(index, comm, line.type, unmapped);
  }

  void take_op(WriterIndex& index, CommIndex& comm, OpLine::Type type, const UnmappedOp& unmapped) {
    const Op& op = unmapped.op;
    index.saw_time(op.call_ns);
    if (op.has_true_start()) index.saw_time(op.end_ns());
    if (!op.stack.empty() && comm.stacks.size() < kMostStackSamples) comm.stacks.insert(op.stack);
    if (type == OpLine::Type::kCapture) return index.captures.push_back(unmapped);
    note_progress(index, comm, op);
    if (type == OpLine::Type::kPending) return index.add_pending(unmapped);
    if (op.order > comm.last_op.order) comm.last_op = op;
    if (line_ == nullptr) return;
    if (op.order < index.finished.highest() - current_->farthest_wait) index.late_lines.emplace(op.order, unmapped);
    if (std::ssize(index.late_lines) >= current_->farthest_wait) current_->farthest_wait *= 2;
    index.finished.add(op.order);
    index.pending.erase(op.order);
    if (op.dur_ns >= kLongOpNs) comm.long_ops.push_back(op);
    if (comm.long_ops.size() > kMostLongOps) comm.long_ops.erase(comm.long_ops.begin());
    sample(comm, op);
  }

  static void note_progress(const WriterIndex& index, CommIndex& comm, const Op& op) {
    const bool was_running = op.state == State::kStarted || (op.state == State::kAborted && op.start_ns >= 0);
    if (op.kernel < 0 || !(op.has_true_start() || op.may_be_running() || was_running)) return;
    // The first exchange with each peer has `seq` 0, so all its lines come here.
    const Op& last = comm.last_started;
    comm.p2p_ends_early |= !index.trusted_ends.after_p2p && !op.timed_by_events && op.kernel == last.kernel &&
                           op.order != last.order && is_p2p(op.op) && is_p2p(last.op);
    if (std::pair(op.kernel, op.order) >= std::pair(last.kernel, last.order)) comm.last_started = op;
  }

  // The stride doubles as `seq` grows, so the samples stay few and evenly spread, and ranks keep the same ones.
  void sample(CommIndex& comm, const Op& op) const {
    const bool counts = first_order_ > 0 && comm.is_sampled(op.seq);
    const int64_t progress = first_order_ == 0 ? op.seq : counts ? comm.sampled_of_late += comm.sample_stride : 0;
    if (progress / kSamplesPerOp >= comm.sample_stride) {
      comm.sample_stride = static_cast<int64_t>(std::bit_ceil<uint64_t>(progress / kSamplesPerOp + 1));
      std::erase_if(comm.samples, [&](const SampledOp& sample) { return !comm.is_sampled(sample.seq); });
    }
    if (!comm.is_sampled(op.seq)) return;
    if (op.timed() && (ends_together(op.op) || (is_p2p(op.op) && comm.samples.size() < kMostP2pSamples)))
      comm.samples.push_back({op.seq, op.end_ns(), op.dur_ns, op.clock_error_ns, op.peer, op.op});
    if (op.lower_bound && ends_together(op.op))
      comm.samples.push_back({op.seq, op.start_ns, kAbsent, op.clock_error_ns, op.peer, op.op});
  }

  void on_frame(std::string_view src, const FrameLine& line) override {
    std::vector<const Frame*>& frames = writer_of(src).frames;
    frames.resize(std::max<size_t>(frames.size(), line.id + 1));
    frames[line.id] = shared_frame({line.file, line.function, line.line});
  }

  // With a frame missing, another would be taken for the call site. So such a stack is left out.
  void on_stack(std::string_view src, const StackLine& line) override {
    OpenWriter& writer = writer_of(src);
    std::vector<const Frame*> frames;
    for (const uint64_t id : line.frames)
      if (frames.emplace_back(id < writer.frames.size() ? writer.frames[id] : nullptr) == nullptr) return;
    std::vector<Stack>& stacks = writer.index.stacks;
    stacks.resize(std::max<size_t>(stacks.size(), line.id + 1));
    stacks[line.id] = Stack(frames, line.thread, line.truncated);
  }

  void on_net(std::string_view src, const NetLine& line) override {
    WriterIndex& index = index_of(src, line.time_ns);
    const std::pair key(link_key(line), line.order);
    const Transfer transfer = make_transfer(line);
    if (!line.waiting.empty()) {
      index.open_transfers[key] = transfer;
      return;
    }
    // A transfer's `waiting` line may be in the file before this one. So the first few that finish are remembered, and
    // replace that line when the files are merged.
    constexpr size_t kRemembered = 256;
    index.open_transfers.erase(key);
    if (index.header.part > 0 && index.open_transfers.size() < kRemembered) index.open_transfers[key] = transfer;
    add_transfer(index.links[key.first], transfer);
    index.unresolved_transfers += line.order < 0 ? 1 : 0;
  }

  void on_clock(std::string_view src, const ClockLine& line) override {
    OpenWriter& writer = writer_of(src);
    if (line.error_ns >= 0) writer.clock_error_ns = line.error_ns;
  }

  void on_heartbeat(std::string_view src, const HeartbeatLine& line) override {
    WriterIndex& index = index_of(src, line.time_ns);
    if (line.time_ns < index.last_heartbeat.time_ns) return;
    const int64_t due = line.end ? line.calls : index.last_heartbeat.calls;
    index.settled_calls =
        std::max(index.settled_calls, line.oldest_queued >= 0 ? std::min(due, line.oldest_queued) : due);
    index.last_heartbeat = line;
  }

  void on_queued(std::string_view src, const QueuedLine& line) override {
    WriterIndex& index = index_of(src, line.time_ns);
    for (const BriefCall& call : line.newest)
      if (CommIndex* comm = index.find_comm(call.key); comm != nullptr && call.order > comm->newest_queued.order)
        comm->newest_queued = make_op(call, State::kEnqueued, index);
  }

  // It stands in for the heartbeats and the `alive` lines that are not read.
  void on_digest(std::string_view src, const DigestLine& line) override {
    if (first_order_ == 0 || line.calls > first_order_) return;
    WriterIndex& index = index_of(src, line.time_ns);
    for (const SeriesDigest& series : line.series) index.unread.add(series);
    index.unread.calls = line.calls;
    index.unread.time_ns = line.time_ns;
    index.unread.longest_pause_ns = line.longest_pause_ns;
    index.unread.clock_error_ns = current_->clock_error_ns;
    index.last_alive = line.alive;
    index.longest_alive_gap_ns = line.alive_gap_ns;
    if (line.time_ns > index.last_heartbeat.time_ns)
      index.last_heartbeat = {false, line.time_ns, line.unix_ns, line.calls};
  }

  void on_alive(std::string_view src, const AliveLine& line) override {
    WriterIndex& index = index_of(src, line.time_ns);
    index.longest_alive_gap_ns =
        alive_gap_after(index.longest_alive_gap_ns, std::exchange(index.last_alive, line), line);
  }

  void on_lost(std::string_view src, const LostLine& line) override { writer_of(src).index.lost.push_back(line); }

  void on_note(std::string_view src, const NoteLine& line) override { writer_of(src).index.notes.push_back(line); }

  void on_coverage(std::string_view src, const CoverageLine& line) override {
    writer_of(src).index.coverage.push_back(line);
  }

  void on_watch(std::string_view src, const WatchLine& line) override {
    WriterIndex& index = writer_of(src).index;
    index.has_watchers_lines = true;
    if (!line.death) return;
    index.watched.death_ns = line.time_ns;
    index.watched.has_all_calls = line.calls >= 0;
  }

  void on_dump(std::string_view src, const DumpLine& line) override { writer_of(src).index.add_dump(line); }

  void on_health(std::string_view src, const HealthLine& line) override {
    writer_of(src).index.watched.health.push_back(line);
  }

  void on_damage(int64_t line, std::string_view cause) override {
    if (line_ != nullptr) report_damage(line, cause);
  }

  void report_damage(int64_t line, std::string_view cause) {
    damaged_ = true;
    damage_.report_line(path_, line, cause);
  }

  const SharedFile file_;
  const std::string& path_ = file_->path();
  const int64_t first_order_;
  DamageLog& damage_;
  std::map<std::string, OpenWriter, std::less<>> writers_;
  const TextLine* line_ = nullptr;  // null while kept text is decoded
  OpenWriter* current_ = nullptr;
  OpenWriter* expected_ = nullptr;                        // the latest whose line has taken the short cut
  std::vector<std::pair<OpenWriter*, size_t>> in_chunk_;  // those with a `newer_op_text`
  KnownOps* known_ = nullptr;
  const OpenWriter* known_writer_ = nullptr;  // whose operations those are
  bool damaged_ = false;
};

}  // namespace

std::unique_ptr<LineIndexer> make_line_indexer(const SharedFile& file, int64_t first_order, DamageLog& damage) {
  return std::make_unique<Indexer>(file, first_order, damage);
}

}  // namespace nccl_profiler
