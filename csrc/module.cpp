// Python bindings: NumPy arrays in, new NumPy arrays out. Every shape is checked here, before any sweep reads it.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <stdexcept>
#include <string>
#include <utility>

#include "arrays.h"
#include "median.h"
#include "problem.h"
#include "runner.h"
#include "shapes.h"

namespace kme {
namespace {

using Numbers = std::vector<double>;

bool contains(const std::vector<int>& slots, int slot) {
  return std::find(slots.begin(), slots.end(), slot) != slots.end();
}

class Core : public Runner {
 public:
  Core(const std::string& instruction_set, std::uintptr_t parallel_for, py::function thread_count,
       py::function may_round)
      : Runner(instruction_set, parallel_for, std::move(thread_count)), may_round_(std::move(may_round)) {}

  py::list form(const Program& program, bool is_double, std::int64_t batch, const py::list& operands) const {
    Arrays arrays(batch);
    Call call = read(Reduction::kForm, program, is_double, batch, operands, operands.size(), arrays);
    checked_shape(program, call.operands, call.reduction);
    call.results.push_back(arrays.make({}, real(is_double)));
    for (const int slot : program.wanted) call.results.push_back(arrays.make(arrays.shape_of(slot), real(is_double)));
    run(call, is_double);
    return arrays.results;
  }

  // A product or a softmax. The last operand is the vectors.
  template <Reduction kReduction>
  py::object product(const Program& program, bool is_double, std::int64_t batch, const py::list& operands) const {
    if (operands.empty()) throw std::invalid_argument("A product needs vectors.");
    Arrays arrays(batch);
    Call call = read(kReduction, program, is_double, batch, operands, operands.size() - 1, arrays);
    return multiply(call, arrays.read(operands[operands.size() - 1], is_double), is_double, arrays);
  }

  py::object row_sums(const Program& program, bool is_double, std::int64_t batch, const py::list& operands) const {
    Arrays arrays(batch);
    Call call = read(Reduction::kProduct, program, is_double, batch, operands, operands.size(), arrays);
    const std::int64_t m = checked_shape(program, call.operands, call.reduction).columns;
    const std::vector<double> wide(is_double ? m : 0, 1);
    const std::vector<float> narrow(is_double ? 0 : m, 1);
    const void* ones = is_double ? static_cast<const void*>(wide.data()) : narrow.data();
    return multiply(call, {reinterpret_cast<std::uintptr_t>(ones), 0, m, 1}, is_double, arrays);
  }

  py::object dense(const Program& program, bool is_double, std::int64_t batch, const py::list& operands) const {
    Arrays arrays(batch);
    Call call = read(Reduction::kDense, program, is_double, batch, operands, operands.size(), arrays);
    const Shape shape = checked_shape(program, call.operands, call.reduction);
    call.results.push_back(arrays.make({shape.columns, shape.rows}, real(is_double)));
    run(call, is_double);
    return arrays.results[0];
  }

  py::object fourier_sums(py::handle points, py::handle origin, py::handle frequencies, py::handle weights,
                          bool is_double) const {
    Arrays arrays(kUnbatched);
    FourierCall call{{},
                     arrays.read(points, is_double),
                     arrays.read(origin, is_double),
                     arrays.read(frequencies, is_double),
                     weights.is_none() ? Array{} : arrays.read(weights, is_double)};
    require_shape(call.origin, 1, std::max<std::int64_t>(call.points.width, 1), "origin");
    require_shape(call.frequencies, call.frequencies.rows, call.points.width, "frequencies");
    if (!weights.is_none()) require_shape(call.weights, 1, call.points.rows, "weights");
    call.totals = arrays.make({2, call.frequencies.rows}, real(true));
    std::fill_n(call.totals.row<double>(0), 2 * call.frequencies.rows, 0.0);
    without_gil([&](const Threads& threads) { target_.fourier_sums[is_double](call, threads); });
    return arrays.results[0];
  }

  py::object median_gaps(py::handle sorted) const {
    Arrays arrays(kUnbatched);
    const Array values = arrays.read(sorted, true),
                pairs = arrays.make({values.rows, 2}, py::dtype::of<std::int64_t>());
    without_gil([&](const Threads& threads) { kme::median_gaps(values, pairs, threads); });
    return arrays.results[0];
  }

 private:
  static Call read(Reduction reduction, const Program& program, bool is_double, std::int64_t batch,
                   const py::list& operands, std::size_t count, Arrays& arrays) {
    Call call{reduction, program, {}, {}, batch == kUnbatched ? 1 : batch};
    call.operands.reserve(count + 1);
    for (std::size_t slot = 0; slot < count; ++slot)
      call.operands.push_back(arrays.read(operands[slot], is_double || contains(program.parameters, slot)));
    return call;
  }

  py::object multiply(Call& call, const Array& vectors, bool is_double, Arrays& arrays) const {
    const Shape shape = checked_shape(call.program, call.operands, call.reduction);
    require_shape(vectors, shape.columns, vectors.width, "vectors");
    call.operands.push_back(vectors);
    call.results.push_back(arrays.make({shape.rows, vectors.width}, real(is_double)));
    if (call.reduction == Reduction::kSoftmax) call.results.push_back(arrays.make({shape.rows, 1}, real(true)));
    run(call, is_double);
    if (call.reduction == Reduction::kSoftmax) return arrays.results;
    return arrays.results[0];
  }

  void run(Call& call, bool is_double) const {
    const auto is_wide = [](const Array& operand) { return operand.width >= kLeastPairedWidth; };
    call.may_round =
        !is_double && std::any_of(call.operands.begin(), call.operands.end(), is_wide) && may_round_().cast<bool>();
    without_gil([&](const Threads& threads) { target_.reduce[is_double](call, threads); });
  }

  py::function may_round_;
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
      .value("matrix", Argument::kMatrix)
      .value("formula", Argument::kFormula);
  py::enum_<Pairs>(module, "Pairs")
      .value("all", Pairs::kAll)
      .value("distinct", Pairs::kDistinct)
      .value("upper", Pairs::kUpper)
      .value("lower", Pairs::kLower);

  py::enum_<Extent>(module, "Extent")
      .value("shared", Extent::kShared)
      .value("x", Extent::kX)
      .value("y", Extent::kY)
      .value("strip", Extent::kStrip)
      .value("tile", Extent::kTile);
#define KME_BOUND(name) .value(#name, Operation::name)
  py::enum_<Operation>(module, "Operation") KME_OPERATIONS(KME_BOUND);

  py::class_<Variable>(module, "Variable").def(py::init<Extent, int, int, int>());
  py::class_<Instruction>(module, "Instruction").def(py::init<Operation, int, int, int, int>());
  using Code = std::vector<Instruction>;
  py::class_<Formula>(module, "Formula")
      .def(py::init<std::vector<Extent>, std::vector<Variable>, std::vector<std::pair<int, double>>, Code, Code,
                    Code>());
  py::class_<MaternForm>(module, "MaternForm").def(py::init<Numbers, int>());
  py::class_<Profile>(module, "Profile")
      .def(py::init<Family, double, double, Numbers, Numbers, MaternForm, MaternForm>());
  py::class_<Factor>(module, "Factor")
      .def(py::init<Argument, Profile, int, int, int, int, int, int, int, int, bool, std::optional<Formula>>());
  py::class_<Shift>(module, "Shift").def(py::init<int, int>());
  py::class_<Term>(module, "Term")
      .def(py::init<std::vector<Factor>, int, double, Pairs, int, bool, std::vector<Shift>>());
  using Slots = std::vector<int>;
  py::class_<Program>(module, "Program").def(py::init<std::vector<Term>, Slots, Slots, Slots>());

  module.attr("UNBATCHED") = kUnbatched;
  module.def("view_of", view_of);
  bind_routes(module);
  py::class_<Core>(module, "Core")
      .def(py::init<std::string, std::uintptr_t, py::function, py::function>())
      .def("form", &Core::form)
      .def("product", &Core::product<Reduction::kProduct>)
      .def("softmax", &Core::product<Reduction::kSoftmax>)
      .def("row_sums", &Core::row_sums)
      .def("dense", &Core::dense)
      .def("fourier_sums", &Core::fourier_sums)
      .def("median_gaps", &Core::median_gaps);
}
