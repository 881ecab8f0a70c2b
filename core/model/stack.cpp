#include "core/model/stack.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <set>

#include "core/model/stack_facts.h"

namespace nccl_profiler {
namespace {

std::string_view base_name(std::string_view file) { return file.substr(file.rfind('/') + 1); }

class StackTable {
 public:
  StackTable() { facts_[0] = new StackFacts; }

  const Frame* find(Frame frame) {
    const std::lock_guard lock(mutex_);
    return &*frames_.insert(std::move(frame)).first;
  }

  uint32_t find(const std::vector<const Frame*>& frames, const std::string& thread, bool truncated) {
    const std::lock_guard lock(mutex_);
    std::tuple key(frames, thread, truncated);
    if (const auto known = ids_.find(key); known != ids_.end()) return known->second;
    StackFacts facts = read_stack_facts(frames, thread, truncated);
    if ((frames.empty() && !facts.from_pytorch) || ids_.size() + 1 == facts_.size()) return 0;
    // Nodes may have the same program in different folders.
    std::string place = facts.own_frames.empty() ? fmt::format("{} {}", facts.pass, facts.torch_call) : "";
    for (const Frame* frame : facts.own_frames) place += line_text(*frame) + '\n';
    facts.place = number_of(place);
    const auto id = static_cast<uint32_t>(ids_.size() + 1);
    facts_[id] = new StackFacts(std::move(facts));
    return ids_[std::move(key)] = id;
  }

  // Needs no lock: an entry is written once, before its id is handed out.
  const StackFacts& facts(uint32_t id) const { return *facts_[id]; }

 private:
  // It follows from the text, and not from which thread came first, because analyses break ties by it.
  uint32_t number_of(const std::string& place) {
    auto number = static_cast<uint32_t>(std::hash<std::string>()(place));
    while (number == 0 || places_.try_emplace(number, place).first->second != place) ++number;
    return number;
  }

  std::mutex mutex_;
  std::set<Frame> frames_;
  std::map<std::tuple<std::vector<const Frame*>, std::string, bool>, uint32_t> ids_;
  std::map<uint32_t, std::string> places_;
  std::array<const StackFacts*, 1 << 20> facts_;  // only the entries in use take memory
};

StackTable& stack_table() {
  static StackTable& instance = *new StackTable;
  return instance;
}

}  // namespace

const Frame* shared_frame(Frame frame) { return stack_table().find(std::move(frame)); }

Stack::Stack(const std::vector<const Frame*>& frames, const std::string& thread, bool truncated)
    : id_(stack_table().find(frames, thread, truncated)) {}

const StackFacts& Stack::operator*() const { return stack_table().facts(id_); }

std::string line_text(const Frame& frame) {
  return frame.line < 0 ? std::string(base_name(frame.file)) : fmt::format("{}:{}", base_name(frame.file), frame.line);
}

std::string line_text(Stack stack) {
  if (!stack->own_frames.empty()) return line_text(*stack->own_frames[0]);
  return stack->pass.empty() ? "" : fmt::format("the {} pass", stack->pass);
}

bool is_gradient_bucket(Name op, Stack stack) {
  const auto is_hook = [](const Frame* frame) { return frame->file.find("/ddp_comm_hooks/") != std::string::npos; };
  return op == kAllReduce && stack->pass == kBackward &&
         (stack->frames.empty() || std::ranges::any_of(stack->frames, is_hook));
}

std::string purpose_text(Name op, Stack stack) {
  if (is_gradient_bucket(op, stack)) return "gradient bucket";
  // Without a line, line_text has said all that is known of the caller.
  if (stack->own_frames.empty()) return stack->torch_call;
  const std::string &call = stack->torch_call, &api = stack->api;
  const std::string_view outer = api != call ? std::string_view(api) : stack->pass;
  return call.empty() ? api : outer.empty() ? call : fmt::format("{} in {}", call, outer);
}

std::string site_text(Name op, Stack stack) {
  const std::string line = line_text(stack), purpose = purpose_text(op, stack);
  return line.empty() || purpose.empty() ? line + purpose : fmt::format("{} ({})", line, purpose);
}

}  // namespace nccl_profiler
