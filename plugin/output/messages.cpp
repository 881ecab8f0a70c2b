#include "plugin/output/messages.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/sink.h>
#include <unistd.h>

#include <algorithm>

#include "core/trace/json_text.h"

namespace nccl_profiler {
namespace {

// One write a message, past stdio: its lock is the program's, and lines of several ranks must not mix.
class StderrSink final : public spdlog::sinks::sink {
 public:
  void log(const spdlog::details::log_msg& message) override {
    std::string line = message.level == spdlog::level::warn ? "nccl-profiler: warning: " : "nccl-profiler: ";
    line.append(message.payload.data(), message.payload.size()) += '\n';
    [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, line.data(), line.size());
  }
  void flush() override {}
  void set_pattern(const std::string& /*pattern*/) override {}
  void set_formatter(std::unique_ptr<spdlog::formatter> /*formatter*/) override {}
};

void print(spdlog::level::level_enum level, std::string_view message, const char* cause = nullptr) noexcept {
  try {
    // Never destroyed, and not in spdlog's registry, which is gone by the time the trace is finished at exit.
    static auto* const logger = new spdlog::logger("nccl-profiler", std::make_shared<StderrSink>());
    std::string text(message);
    if (cause != nullptr) text.append(": ").append(cause);
    logger->log(level, spdlog::string_view_t(text));
  } catch (const std::exception&) {
    return;  // out of memory: there is no way left to say so
  }
}

}  // namespace

void Messages::warn(std::string_view code, std::string_view message) {
  const std::lock_guard lock(mutex_);
  if (std::none_of(notes_.begin(), notes_.end(), [&](const NoteLine& note) { return note.code == code; }))
    notes_.push_back({.code = std::string(code), .message = std::string(message)});
}

std::vector<NoteLine> Messages::since(size_t known) const {
  const std::lock_guard lock(mutex_);
  return {notes_.begin() + static_cast<ptrdiff_t>(known), notes_.end()};
}

void print_info(std::string_view message) noexcept { print(spdlog::level::info, message); }
void print_warning(std::string_view message) noexcept { print(spdlog::level::warn, message); }
void print_failure(const char* what, const std::exception& error) noexcept {
  print(spdlog::level::warn, what, error.what());
}

std::string quoted(std::string_view text) {
  std::string result;
  append_json_string(result, text);
  return result;
}

std::string shell_word(std::string_view path) {
  constexpr std::string_view kPlain = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789/._-+,:@=";
  if (path.find_first_not_of(kPlain) == std::string_view::npos) return std::string(path);
  std::string word = "'";
  for (const char letter : path) {
    if (letter == '\'') {
      word += "'\\''";
    } else {
      word += static_cast<unsigned char>(letter) < ' ' || letter == '\x7f' ? '?' : letter;
    }
  }
  return word + "'";
}

}  // namespace nccl_profiler
