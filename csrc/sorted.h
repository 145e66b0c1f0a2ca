// Sums over all pairs of scalars, from their order. Everything is float64, and each vector of the points is a row.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "problem.h"

namespace kme {

// polynomial(u), times exp(-u) if it decays, at u = rate |x - y|.
struct LineComponent {
  std::array<double, 3> polynomial;
  double rate;
  bool decays;
};

struct SortedScalars {
  Array positions, order;  // the int64 order sorts the positions, within any classes
};

// values[c][i] = sum_j weights[c][j] f(scale |x_i - x_j|), over the j of i's class. The slopes are its derivative in
// x_i, to which ties add nothing. Classes and slopes may be at address 0.
struct LineCall {
  std::int64_t batch;
  std::vector<LineComponent> components;
  SortedScalars x;
  Array scale, classes, weights, values, slopes;
};

// values[c][i] = sum_j weights[c][j] |x_i - x_j| |y_i - y_j|, and its derivatives in x_i and y_i unless at address 0.
struct PlaneCall {
  std::int64_t batch;
  SortedScalars x, y;
  Array weights, values, x_slopes, y_slopes;
};

void line_sums(const LineCall& call, const Threads& threads);
void plane_sums(const PlaneCall& call, const Threads& threads);

}  // namespace kme
