// CUDA's ordering rules: streams run their work in order; events and graphs link them.
#pragma once

#include <sys/prctl.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace cpu_gpu {

using Work = std::function<void()>;

class Stream;

// Capture order is always a valid order to run in, so a graph is a list of what each launch does to its stream.
struct Graph {
  unsigned long long id;
  bool capturing = true;
  std::vector<std::function<void(Stream&)>> nodes;
  std::vector<Work> destructors;

  void add(Work work);
};

// Never freed, since events and worker threads point at it.
class Stream {
 public:
  void join_capture(Graph* graph) { graph_ = graph; }
  Graph* capture() const { return graph_ && graph_->capturing ? graph_ : nullptr; }

  void submit(Work work) {
    if (capture()) return graph_->add(std::move(work));
    const std::lock_guard lock(mutex_);
    queue_.push_back(std::move(work));
    if (!std::exchange(has_worker_, true)) std::thread([this] { run(); }).detach();
    work_arrived_.notify_one();
  }

  // A position counts the pieces of work submitted before it.
  uint64_t end_position() {
    const std::lock_guard lock(mutex_);
    return finished_ + queue_.size();
  }

  bool has_reached(uint64_t position) {
    const std::lock_guard lock(mutex_);
    return finished_ >= position;
  }

  void wait_for(uint64_t position) {
    std::unique_lock lock(mutex_);
    work_finished_.wait(lock, [&] { return finished_ >= position; });
  }

 private:
  void run() {
    prctl(PR_SET_TIMERSLACK, 1000);  // the default would add 50 us to every kernel
    std::unique_lock lock(mutex_);
    while (work_arrived_.wait_for(lock, std::chrono::seconds(1), [this] { return !queue_.empty(); })) {
      const Work& work = queue_.front();
      lock.unlock();
      work();
      lock.lock();
      queue_.pop_front();
      ++finished_;
      work_finished_.notify_all();
    }
    has_worker_ = false;
  }

  Graph* graph_ = nullptr;
  std::mutex mutex_;
  std::condition_variable work_arrived_;
  std::condition_variable work_finished_;
  std::deque<Work> queue_;
  uint64_t finished_ = 0;
  bool has_worker_ = false;
};

inline void Graph::add(Work work) {
  nodes.emplace_back([work = std::move(work)](Stream& stream) { stream.submit(work); });
}

struct Event {
  Stream* stream = nullptr;
  uint64_t position = 0;
  Graph* graph = nullptr;  // set where it was recorded during a capture

  bool ready() const { return !stream || stream->has_reached(position); }
  void wait() const {
    if (stream) stream->wait_for(position);
  }
};

// The stream behind a handle, which may be one of CUDA's three names for the default stream.
Stream& resolve(Stream* handle);

}  // namespace cpu_gpu
