// Bindings of the inner loops of the grid and the sorted route. Every array has a batch axis, and its shape is checked.
#include <pybind11/stl.h>

#include <tuple>

#include "grid.h"
#include "runner.h"
#include "shapes.h"
#include "sorted.h"

namespace kme {
namespace {

constexpr double kMostNodes = 1 << 30;

bool is_double(py::handle array) { return py::isinstance<py::array_t<double>>(array); }

Array read_optional(Arrays& arrays, py::handle given, bool is_double, std::int64_t rows, std::int64_t width,
                    const char* role) {
  if (given.is_none()) return {};
  const Array array = arrays.read(given, is_double);
  require_shape(array, rows, width == kAbsent ? array.width : width, role);
  return array;
}

// The batch, the order, the nodes of each axis, the count of classes, the origin and the scale.
using Layout = std::tuple<std::int64_t, int, std::vector<std::int64_t>, std::int64_t, py::array, py::array>;

class Routes : public Runner {
 public:
  using Runner::Runner;

  py::object bounds(std::int64_t batch, py::array points) const {
    Arrays arrays = batched(batch);
    BoundsCall call{batch, is_double(points), arrays.read(points, is_double(points))};
    require(call.points.rows > 0 && 0 < call.points.width && call.points.width <= kMostAxes,
            "Bounds need narrow points.");
    call.bounds = arrays.make({2, call.points.width}, real(true));
    without_gil([&](const Threads&) { target_.bounds(call); });
    return arrays.results[0];
  }

  py::object spread(const Layout& layout, py::array points, py::handle classes, py::handle weights) const {
    Arrays arrays = batched(std::get<0>(layout));
    GridCall call = read_grid(arrays, layout, points, classes, weights);
    call.grids = arrays.make({weights.is_none() ? 1 : call.weights.width, call.grids.width}, real(true));
    without_gil([&](const Threads& threads) { target_.spread(call, threads); });
    return arrays.results[0];
  }

  py::tuple gather(const Layout& layout, py::array points, py::handle classes, py::handle weights, py::array fields,
                   bool values, bool slopes) const {
    Arrays arrays = batched(std::get<0>(layout));
    GridCall call = read_grid(arrays, layout, points, classes, weights);
    const Array grids = arrays.read(fields, true);
    require_shape(grids, weights.is_none() ? grids.rows : call.weights.width, call.grids.width, "fields");
    call.grids = grids;
    if (values) call.values = arrays.make({call.points.rows, grids.rows}, real(call.is_double));
    if (slopes) call.slopes = arrays.make({call.points.rows, call.points.width}, real(call.is_double));
    without_gil([&](const Threads& threads) { target_.gather(call, threads); });
    return py::make_tuple(values ? py::object(arrays.results[0]) : py::none(),
                          slopes ? py::object(arrays.results[values]) : py::none());
  }

  py::list line_sums(std::int64_t batch, const std::vector<std::tuple<std::array<double, 3>, double, bool>>& components,
                     py::array positions, py::array order, py::array scale, py::handle classes, py::array weights,
                     bool slopes) const {
    Arrays arrays = batched(batch);
    LineCall call{batch};
    for (const auto& [polynomial, rate, decays] : components) call.components.push_back({polynomial, rate, decays});
    call.weights = arrays.read(weights, true);
    call.x = read_sorted(arrays, positions, order, call.weights.width);
    call.scale = read_optional(arrays, scale, true, 1, 1, "scale");
    call.classes = read_optional(arrays, classes, true, 1, call.weights.width, "classes");
    call.values = like(arrays, call.weights);
    if (slopes) call.slopes = like(arrays, call.weights);
    without_gil([&](const Threads& threads) { kme::line_sums(call, threads); });
    return arrays.results;
  }

  py::list plane_sums(std::int64_t batch, py::array x, py::array x_order, py::array y, py::array y_order,
                      py::array weights, bool slopes) const {
    Arrays arrays = batched(batch);
    PlaneCall call{batch};
    call.weights = arrays.read(weights, true);
    call.x = read_sorted(arrays, x, x_order, call.weights.width);
    call.y = read_sorted(arrays, y, y_order, call.weights.width);
    call.values = like(arrays, call.weights);
    if (slopes) call.x_slopes = like(arrays, call.weights), call.y_slopes = like(arrays, call.weights);
    without_gil([&](const Threads& threads) { kme::plane_sums(call, threads); });
    return arrays.results;
  }

 private:
  static Arrays batched(std::int64_t batch) {
    require(batch >= 0, "A batch cannot be negative.");
    return Arrays(batch);
  }

  static Array like(Arrays& arrays, const Array& other) { return arrays.make({other.rows, other.width}, real(true)); }

  static SortedScalars read_sorted(Arrays& arrays, py::handle positions, py::handle order, std::int64_t n) {
    const SortedScalars sorted{read_optional(arrays, positions, true, 1, n, "scalars"), arrays.read_indices(order, n)};
    require_shape(sorted.order, 1, n, "order");
    return sorted;
  }

  // Of the grids, only the width is set.
  static GridCall read_grid(Arrays& arrays, const Layout& layout, py::handle points, py::handle classes,
                            py::handle weights) {
    const auto& [batch, order, nodes, class_count, origin, scale] = layout;
    GridCall call{batch, is_double(points), order};
    call.points = arrays.read(points, call.is_double);
    const std::int64_t axes = nodes.size();
    require(0 < axes && axes <= kMostAxes && axes == call.points.width,
            "A grid needs an axis for each of a few columns.");
    double size = call.class_count = class_count;
    for (std::int64_t axis = 0; axis < axes; ++axis) {
      require((order == 8 || order == 16) && nodes[axis] >= order, "A grid is narrower than its splines.");
      size *= call.nodes[axis] = nodes[axis];
    }
    require(0 < size && size <= kMostNodes, "A grid is empty, or too large.");
    call.grids.width = size;
    call.origin = read_optional(arrays, origin, true, 1, axes, "origin");
    call.scale = read_optional(arrays, scale, true, 1, axes, "scale");
    call.classes = read_optional(arrays, classes, true, call.points.rows, 1, "classes");
    call.weights = read_optional(arrays, weights, call.is_double, call.points.rows, kAbsent, "weights");
    return call;
  }
};

}  // namespace

void bind_routes(py::module_& module) {
  py::class_<Routes>(module, "Routes")
      .def(py::init<std::string, std::uintptr_t, py::function>())
      .def("bounds", &Routes::bounds)
      .def("spread", &Routes::spread)
      .def("gather", &Routes::gather)
      .def("line_sums", &Routes::line_sums)
      .def("plane_sums", &Routes::plane_sums);
}

}  // namespace kme
