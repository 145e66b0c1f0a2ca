// Threading and scratch memory.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "problem.h"

namespace kme {

// What all threads of a call may use between them, and what stays for the next call.
constexpr std::size_t kScratchBytes = 192 << 20, kKeptScratchBytes = 32 << 20;

// Aligned buffers that are handed out again after reset(), so that steady state allocates nothing.
class Scratch {
 public:
  Scratch() = default;
  explicit Scratch(std::size_t mapped_from) : mapped_from_(mapped_from) {}

  void reset() { used_ = 0; }
  std::size_t bytes() const;

  template <class T>
  T* take(std::int64_t count) {
    return static_cast<T*>(take_bytes(count * sizeof(T), false));
  }
  template <class T>
  T* take_zeros(std::int64_t count) {
    return static_cast<T*>(take_bytes(count * sizeof(T), true));
  }

 private:
  // Large ones come straight from the system, which gives pages only once they are written, and takes them back.
  struct Release {
    std::size_t size;
    bool is_mapped;
    void operator()(void* memory) const;
  };
  using Buffer = std::unique_ptr<void, Release>;
  void* take_bytes(std::size_t size, bool zeroed);

  std::vector<Buffer> buffers_;
  std::size_t used_ = 0, mapped_from_ = 1 << 18;
};

// A task is computed into private state in one of a few workspaces, by whichever thread is free, and then
// committed to the shared totals. Commits happen one at a time in task order, so results are reproducible.
struct OrderedTasks {
  std::function<bool(int workspace)> claim;  // gives it the next task, or returns false; runs one at a time
  std::function<void(int workspace, Scratch&)> compute;
  std::function<void(int workspace)> commit;
};

// Two workspaces a thread, so that a short task does not wait for a long one before it.
inline int workspace_count(int threads) { return 2 * threads; }

// How many threads can work within the scratch limit, if a workspace takes so much. One always may.
inline int affordable_threads(double workspace_bytes, int wanted) {
  return std::clamp<double>(kScratchBytes / (workspace_count(1) * workspace_bytes), 1, wanted);
}

void run_in_order(const OrderedTasks& tasks, int thread_count, const Threads& threads);

}  // namespace kme
