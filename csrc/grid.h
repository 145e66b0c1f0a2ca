// Moving weights between points and a uniform grid. torchkme/_backends/routes/grid.py says why.
#pragma once

#include <cstdint>

#include "problem.h"

namespace kme {

constexpr int kMostAxes = 4;

// A point lies at (point - origin) * scale, in units of the spacing, and touches `order` nodes an axis from there on.
// Each class has a grid of its own. Points off the grid or of no class are passed over.
struct GridCall {
  std::int64_t batch;
  bool is_double;  // of the points, the weights and what a gather writes; the rest is float64
  int order;       // of the B-splines: 8 or 16
  std::int64_t nodes[kMostAxes], class_count;
  Array points, origin, scale;
  Array classes, weights;  // at address 0, every class is 0 and every weight 1
  Array grids;             // one row for each column of weights
  Array values, slopes;    // of a gather, each unless at address 0; the slopes are summed under the weights
};

// Rows 0 and 1 of the float64 `bounds` get the least and the greatest of each column, or NaN if one is not finite.
struct BoundsCall {
  std::int64_t batch;
  bool is_double;
  Array points, bounds;
};

}  // namespace kme
