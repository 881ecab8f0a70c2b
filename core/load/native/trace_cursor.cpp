#include "core/load/native/trace_cursor.h"

#include <algorithm>

#include "core/load/native/known_ops.h"
#include "core/load/native/range_reader.h"

namespace nccl_profiler {
namespace {

class TraceCursor : public OpCursor, TraceVisitor {
 public:
  TraceCursor(const RankMapping& mapping, DamageLog& damage, AwaitsLine awaits_line)
      : mapping_(mapping), reader_(damage), awaits_line_(std::move(awaits_line)) {}

  bool read(std::vector<Op>& out) override {
    // Every rank holds a chunk's operations at once, so in a large job the chunks are smaller.
    constexpr size_t kBytesOfAllRanks = 64 << 20, kSmallestChunk = 16 << 10, kLargestChunk = 64 << 10;
    const size_t chunk_bytes = std::clamp(kBytesOfAllRanks / mapping_.job_ranks, kSmallestChunk, kLargestChunk);
    const size_t before = out.size();
    out_ = &out;
    // The mapping may have changed since the last call.
    known_ = &KnownOps::emptied();
    clock_line_ = {};
    for (bool more = true; more && out.size() == before;) {
      more = reader_.read(writer().ranges, chunk_bytes, [&](const TextLine& line) { take(line); });
      release(!more);
    }
    return out.size() > before;
  }

 private:
  const WriterIndex& writer() const { return *mapping_.writer; }

  // All that it calls is inlined, but for the rare work, which is marked `noinline`.
  [[gnu::flatten]] void take(const TextLine& line) {
    PlainOpLine plain;
    const KnownOps::Slot* slot = known_->find(line.text, writer().src, plain);
    if (slot == nullptr || plain.order < next_) [[unlikely]]
      return decode(line);
    const bool is_next = plain.order == next_;
    Op& op = (is_next ? *out_ : early_).emplace_back(slot->op);
    set_numbers(op, plain, clock_error_ns_, writer());
    mapping_.map(*slot->membership, op, clock_line_);
    note_added(is_next);
  }

  [[gnu::noinline]] void decode(const TextLine& line) {
    if (!line.text.starts_with(R"({"type":"op")")) {
      constexpr std::string_view kNotNeeded[] = {R"({"type":"pending")", R"({"type":"alive")",     R"({"type":"net")",
                                                 R"({"type":"queued")",  R"({"type":"heartbeat")", R"({"type":"comm")",
                                                 R"({"type":"header")",  kDigestBeginning};
      for (const std::string_view beginning : kNotNeeded)
        if (is_only_a(beginning, line.text)) return;
    }
    line_ = &line;
    reader_.decode(line, *this);
  }

  void on_clock(std::string_view src, const ClockLine& line) override {
    if (src == writer().src && line.error_ns >= 0) clock_error_ns_ = line.error_ns;
  }

  void on_op(std::string_view src, const OpLine& line) override {
    if (line.type != OpLine::Type::kOp || line.order < next_ || src != writer().src) return;
    Op op = make_op(line, clock_error_ns_, writer());
    const RankMapping::Membership* membership = mapping_.membership_of(line.key, op);
    if (membership == nullptr) return on_damage(line_->start.line, "it contradicts its `comm` line");
    known_->remember(line_->text, src, line, op, membership);
    mapping_.map(*membership, op, clock_line_);
    (op.order == next_ ? *out_ : early_).push_back(op);
    note_added(op.order == next_);
  }

  // The first pass may have counted the line by its first keys; it must not be waited for.
  void on_damage(int64_t line, std::string_view cause) override {
    OpLineHead head;
    if (parse_op_head(line_->text, head) && !head.pending && head.src == writer().src) unreadable_.add(head.order);
    reader_.report(line, cause);
  }

  // After an operation has joined the output, or else `early_`.
  void note_added(bool is_next) {
    if (!is_next) return sort_in_early();
    ++next_;
    if (!early_.empty()) release(false);
  }

  [[gnu::noinline]] void sort_in_early() { std::push_heap(early_.begin(), early_.end(), later); }

  static bool later(const Op& a, const Op& b) { return a.order > b.order; }

  // Moves on for as long as the next operation is at hand, or will not come.
  [[gnu::noinline]] void release(bool no_more_lines) {
    for (;;) {
      while (!early_.empty() && early_.front().order <= next_) {
        std::pop_heap(early_.begin(), early_.end(), later);
        if (early_.back().order == next_) {
          out_->push_back(early_.back());
          ++next_;
        }
        early_.pop_back();
      }
      if (!pass_next(no_more_lines)) return;
    }
  }

  // Deals with the next call, whose line is not at hand. False if it must be waited for.
  bool pass_next(bool no_more_lines) {
    if (const auto found = writer().late_lines.find(next_); found != writer().late_lines.end())
      return give(found->second);
    const auto pending = writer().pending.lower_bound(next_);
    const int64_t next_pending = pending == writer().pending.end() ? INT64_MAX : pending->first;
    if (next_pending == next_) return !awaits_line(&pending->second.op) && give(pending->second);
    int64_t next_known = std::min(writer().finished.next(next_), next_pending);
    if (next_known == next_) {
      if (!no_more_lines && !unreadable_.contains(next_)) return false;
      next_known = next_ + 1;
    } else if (next_known == INT64_MAX || awaits_line(nullptr)) {
      return false;
    }
    next_ = next_known;
    return true;
  }

  bool awaits_line(const Op* pending) const { return awaits_line_ && awaits_line_(next_, pending); }

  bool give(UnmappedOp unmapped) {
    if (mapping_.map(unmapped.key, unmapped.op)) out_->push_back(unmapped.op);
    ++next_;
    return true;
  }

  const RankMapping& mapping_;
  RangeReader reader_;
  AwaitsLine awaits_line_;
  int64_t next_ = writer().unread.calls;
  int64_t clock_error_ns_ = writer().unread.clock_error_ns;
  std::vector<Op> early_;  // a heap by `order`
  IntervalSet unreadable_;
  std::vector<Op>* out_ = nullptr;
  KnownOps* known_ = nullptr;
  HostClock::Line clock_line_;
  const TextLine* line_ = nullptr;
};

}  // namespace

std::unique_ptr<OpCursor> open_trace_cursor(const RankMapping& mapping, DamageLog& damage, AwaitsLine awaits_line) {
  return std::make_unique<TraceCursor>(mapping, damage, std::move(awaits_line));
}

}  // namespace nccl_profiler
