// Turns trace lines into JSON Lines text.
#pragma once

#include <string>

#include "nccl_profiler/trace.h"

namespace nccl_profiler {

// Each call appends one whole line to `out`.
//
// Readers skip quickly over `op` and `pending` lines that begin as this encoder's do:
// type, src, order, seq (if known), comm, comm_n (if not 0). Any other order is valid but slower to read.
class Encoder {
 public:
  explicit Encoder(std::string src);

  void append(std::string& out, const HeaderLine& line) const;
  void append(std::string& out, const CommLine& line) const;
  void append(std::string& out, const CommEndLine& line) const;
  void append(std::string& out, const OpLine& line) const;
  // The same, for a caller who keeps the middle of the line, from `comm` to `stream`, as arguments_text sets it.
  void append(std::string& out, const OpLine& line, std::string_view arguments) const;
  static void arguments_text(std::string& text, const OpLine& line);
  void append(std::string& out, const FrameLine& line) const;
  void append(std::string& out, const StackLine& line) const;
  void append(std::string& out, const NetLine& line) const;
  void append(std::string& out, const ClockLine& line) const;
  void append(std::string& out, const HeartbeatLine& line) const;
  void append(std::string& out, const AliveLine& line) const;
  void append(std::string& out, const LostLine& line) const;
  void append(std::string& out, const CoverageLine& line) const;
  void append(std::string& out, const NoteLine& line) const;
  void append(std::string& out, const QueuedLine& line) const;
  void append(std::string& out, const DigestLine& line) const;

  const std::string& src() const { return src_; }

 private:
  std::string src_;
  std::string op_beginning_;  // up to `order`
};

}  // namespace nccl_profiler
