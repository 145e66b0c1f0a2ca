// Python bindings. torchkme/_backends/cpu.py is the only caller, and vouches for every pointer and shape.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <string>
#include <utility>

#include "median.h"
#include "problem.h"

namespace py = pybind11;

namespace kme {
namespace {

using Sizes = std::vector<std::int64_t>;
using Descriptions = std::vector<std::pair<std::uintptr_t, Sizes>>;  // the address and shape of contiguous tensors
using Numbers = std::vector<double>;

// Scalars and vectors count as one row.
std::vector<Array> arrays(const Descriptions& descriptions, bool batched) {
  std::vector<Array> result;
  result.reserve(descriptions.size());
  for (const auto& [address, shape] : descriptions) {
    const std::size_t axes = shape.size() - batched;
    const std::int64_t rows = axes > 1 ? shape[batched] : 1, width = axes > 0 ? shape.back() : 1;
    result.push_back({address, rows * width, rows, width});
  }
  return result;
}

Target find_target([[maybe_unused]] const std::string& instruction_set) {
#if defined(__x86_64__)
  if (instruction_set == "AVX512") return avx512_target();
  if (instruction_set == "AVX2") return avx2_target();
#endif
  return baseline_target();
}

void check_signals() {
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

class Core {
 public:
  Core(const std::string& instruction_set, std::uintptr_t parallel_for)
      : target_(find_target(instruction_set)), parallel_for_(reinterpret_cast<ParallelFor>(parallel_for)) {}

  // Without a batch axis there are no batch strides.
  template <Reduction kReduction>
  void reduce(const Program& program, const Descriptions& operands, const Descriptions& results,
              const Sizes& batch_strides, bool is_double, int threads) const {
    const bool batched = !batch_strides.empty();
    Call call{kReduction, program, arrays(operands, batched), arrays(results, batched),
              batched ? results[0].second[0] : 1};
    for (std::size_t i = 0; i < batch_strides.size(); ++i) call.operands[i].batch_stride = batch_strides[i];
    target_.reduce[is_double](call, {parallel_for_, threads, check_signals});
  }

  void fourier_sums(const Descriptions& descriptions, bool is_double, int threads) const {
    const std::vector<Array> all = arrays(descriptions, false);
    const Array weights = all.size() > 4 ? all[4] : Array{};
    target_.fourier_sums[is_double]({all[0], all[1], all[2], all[3], weights}, {parallel_for_, threads, check_signals});
  }

  void median_gaps(const Descriptions& sorted_and_pairs, int threads) const {
    const std::vector<Array> both = arrays(sorted_and_pairs, false);
    kme::median_gaps(both[0], both[1], {parallel_for_, threads, check_signals});
  }

 private:
  Target target_;
  ParallelFor parallel_for_;
};

}  // namespace
}  // namespace kme

PYBIND11_MODULE(_simd, module) {
  using namespace kme;
  py::enum_<Family>(module, "Family")
      .value("exp", Family::kExp)
      .value("power", Family::kPower)
      .value("matern", Family::kMatern);
  py::enum_<Argument>(module, "Argument")
      .value("distance", Argument::kDistance)
      .value("cross", Argument::kCross)
      .value("dot", Argument::kDot)
      .value("matrix", Argument::kMatrix);
  py::enum_<Pairs>(module, "Pairs")
      .value("all", Pairs::kAll)
      .value("distinct", Pairs::kDistinct)
      .value("upper", Pairs::kUpper)
      .value("lower", Pairs::kLower);

  py::class_<MaternForm>(module, "MaternForm").def(py::init<Numbers, int>());
  py::class_<Profile>(module, "Profile")
      .def(py::init<Family, double, double, Numbers, Numbers, MaternForm, MaternForm>());
  py::class_<Factor>(module, "Factor").def(py::init<Argument, Profile, int, int, int, int, int, int, int>());
  py::class_<Term>(module, "Term").def(py::init<std::vector<Factor>, int, double, Pairs, int, bool>());
  py::class_<Program>(module, "Program").def(py::init<std::vector<Term>, std::vector<int>, std::vector<int>>());

  const py::call_guard<py::gil_scoped_release> without_gil;
  py::class_<Core>(module, "Core")
      .def(py::init<std::string, std::uintptr_t>())
      .def("product", &Core::reduce<Reduction::kProduct>, without_gil)
      .def("form", &Core::reduce<Reduction::kForm>, without_gil)
      .def("dense", &Core::reduce<Reduction::kDense>, without_gil)
      .def("fourier_sums", &Core::fourier_sums, without_gil)
      .def("median_gaps", &Core::median_gaps, without_gil);
}
