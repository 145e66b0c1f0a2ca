#include "schedule.h"

#include <sys/mman.h>

#include <atomic>
#include <chrono>
#include <cstring>
#include <deque>
#include <exception>
#include <mutex>
#include <new>
#include <stdexcept>
#include <thread>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace kme {

constexpr std::align_val_t kLine{64};

void Scratch::Release::operator()(void* memory) const {
  if (!is_mapped) return ::operator delete(memory, kLine);
  munmap(memory, size);
}

std::size_t Scratch::bytes() const {
  std::size_t total = 0;
  for (const Buffer& buffer : buffers_) total += buffer ? buffer.get_deleter().size : 0;
  return total;
}

void* Scratch::take_bytes(std::size_t size, bool zeroed) {
  if (used_ == buffers_.size()) buffers_.emplace_back(nullptr, Release{0, false});
  Buffer& buffer = buffers_[used_++];
  if (const std::size_t padded = size / 64 * 64 + 64; !buffer || buffer.get_deleter().size < padded) {
    buffer.reset();
    const bool is_mapped = padded >= mapped_from_;
    void* memory = is_mapped ? mmap(nullptr, padded, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
                             : std::memset(::operator new(padded, kLine), 0, padded);
    if (memory == MAP_FAILED) throw std::bad_alloc();
    buffer = Buffer(memory, Release{padded, is_mapped});
  } else if (zeroed) {
    std::memset(buffer.get(), 0, size);
  }
  return buffer.get();
}

namespace {

using Clock = std::chrono::steady_clock;
constexpr auto kInterruptInterval = std::chrono::milliseconds(50);

// Far tails underflow, and x86 multiplies denormals a hundred times more slowly than zeros.
class FlushDenormals {
#if defined(__x86_64__)
 public:
  FlushDenormals() { _mm_setcsr(saved_ | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_ = _mm_getcsr();
#endif
};

// It is held for microseconds, less than a sleeping mutex takes to wake.
class SpinLock {
 public:
  void lock() {
    while (held_.exchange(true, std::memory_order_acquire)) {
      for (int spins = 0; held_.load(std::memory_order_relaxed); ++spins) {
        if (spins > 4096) std::this_thread::yield();
      }
    }
  }
  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> held_{false};
};

class Queue {
 public:
  Queue(const OrderedTasks& tasks, int workspaces, const Threads& threads)
      : tasks_(tasks),
        threads_(threads),
        scratch_(callers_scratch(workspaces)),
        states_(workspaces, State::kFree),
        order_(workspaces) {}

  ~Queue() {
    std::size_t kept = 0;
    for (Scratch& scratch : scratch_) {
      if ((kept += scratch.bytes()) > kKeptScratchBytes) scratch = Scratch();
    }
  }

  void work(int worker) noexcept {
    try {
      for (int workspace = claim(worker); workspace != kAbsent; workspace = claim(worker)) {
        {
          [[maybe_unused]] const FlushDenormals flush;
          scratch_[workspace].reset();
          tasks_.compute(workspace, scratch_[workspace]);
        }
        finish(workspace);
        poll_interrupt();
      }
    } catch (...) {
      const std::lock_guard<SpinLock> guard(lock_);
      error_ = std::current_exception();
    }
  }

  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  static std::deque<Scratch>& callers_scratch(std::size_t workspaces) {
    thread_local std::deque<Scratch> scratch;
    if (scratch.size() < workspaces) scratch.resize(workspaces);
    return scratch;
  }

  // A worker keeps to its own workspaces, and to the first if it can, whose scratch is still in its cache.
  int claim(int worker) {
    for (;; std::this_thread::yield()) {
      const std::lock_guard<SpinLock> guard(lock_);
      if (error_) return kAbsent;
      const int workspace = 2 * worker + (states_[2 * worker] != State::kFree);
      if (states_[workspace] != State::kFree) continue;
      if (!tasks_.claim(workspace)) return kAbsent;
      states_[workspace] = State::kComputing;
      order_[claimed_++ % order_.size()] = workspace;
      return workspace;
    }
  }

  // One thread at a time commits whatever is next in order, while the others go on computing.
  void finish(int workspace) {
    std::unique_lock<SpinLock> guard(lock_);
    states_[workspace] = State::kComputed;
    if (committing_) return;
    committing_ = true;
    for (; committed_ < claimed_; ++committed_) {
      const int next = order_[committed_ % order_.size()];
      if (states_[next] != State::kComputed) break;
      guard.unlock();
      tasks_.commit(next);
      guard.lock();
      states_[next] = State::kFree;
    }
    committing_ = false;
  }

  void poll_interrupt() {
    if (std::this_thread::get_id() != caller_ || Clock::now() < last_poll_ + kInterruptInterval) return;
    threads_.check_interrupt();
    last_poll_ = Clock::now();
  }

  const OrderedTasks& tasks_;
  const Threads& threads_;
  std::deque<Scratch>& scratch_;
  const std::thread::id caller_ = std::this_thread::get_id();
  Clock::time_point last_poll_ = Clock::now();

  SpinLock lock_;
  enum class State { kFree, kComputing, kComputed };
  std::vector<State> states_;  // by workspace
  std::vector<int> order_;     // the workspaces of the uncommitted tasks, as a ring
  std::size_t claimed_ = 0, committed_ = 0;
  bool committing_ = false;
  std::exception_ptr error_;
};

}  // namespace

void run_in_order(const OrderedTasks& tasks, int thread_count, const Threads& threads) {
  Queue queue(tasks, workspace_count(thread_count), threads);
  const auto work = [](std::int64_t worker, std::int64_t, void* shared) { static_cast<Queue*>(shared)->work(worker); };
  if (thread_count == 1) {
    queue.work(0);
  } else if (threads.parallel_for(0, thread_count, 1, work, &queue) != 0) {
    throw std::runtime_error("torch could not start its threads");
  }
  queue.rethrow();
}

}  // namespace kme
