// What the bindings share: the code of one instruction set, and torch's threads to run it on.
#pragma once

#include <pybind11/pybind11.h>

#include <string>
#include <utility>

#include "arrays.h"
#include "problem.h"

namespace kme {

class Runner {
 public:
  Runner(const std::string& instruction_set, std::uintptr_t parallel_for, py::function thread_count)
      : target_(find_target(instruction_set)),
        parallel_for_(reinterpret_cast<ParallelFor>(parallel_for)),
        thread_count_(std::move(thread_count)) {}

 protected:
  template <class Work>
  void without_gil(const Work& work) const {
    const Threads threads{parallel_for_, thread_count_().cast<int>(), check_signals};
    const py::gil_scoped_release released;
    work(threads);
  }

  Target target_;

 private:
  static Target find_target([[maybe_unused]] const std::string& instruction_set) {
#if defined(__x86_64__)
    if (instruction_set == "AVX512") return avx512_target();
    if (instruction_set == "AVX2") return avx2_target();
#endif
    return baseline_target();
  }

  static void check_signals() {
    const py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  }

  ParallelFor parallel_for_;
  py::function thread_count_;
};

void bind_routes(py::module_& module);

}  // namespace kme
