// Threading and scratch memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "problem.h"

namespace kme {

// Aligned buffers that are handed out again after reset(), so that steady state allocates nothing.
class Scratch {
 public:
  void reset() { used_ = 0; }

  template <class T>
  T* take(std::int64_t count) {
    return static_cast<T*>(take_bytes(count * sizeof(T), false));
  }
  template <class T>
  T* take_zeros(std::int64_t count) {
    return static_cast<T*>(take_bytes(count * sizeof(T), true));
  }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };
  void* take_bytes(std::size_t size, bool zeroed);

  std::vector<std::vector<Line>> buffers_;
  std::size_t used_ = 0;
};

// A task is computed into private state in one of a few seats, by whichever thread is free, and then
// committed to the shared totals. Commits happen one at a time in task order, so results are reproducible.
struct OrderedTasks {
  std::function<bool(int seat)> claim;  // seats the next task, or returns false; runs one at a time
  std::function<void(int seat, Scratch&)> compute;
  std::function<void(int seat)> commit;
};

// Two seats a thread, so that a short task does not wait for a long one before it.
inline int seat_count(int threads) { return 2 * threads; }

void run_in_order(const OrderedTasks& tasks, int thread_count, const Threads& threads);

}  // namespace kme
