// The checks that let the sweeps read their operands without looking.
#pragma once

#include <cstdint>
#include <vector>

#include "problem.h"

namespace kme {

struct Shape {
  std::int64_t rows, columns;
};

// Throws std::invalid_argument unless each term's operands fit together. Returns the shape of the first term, which
// outside a form all terms must have.
Shape checked_shape(const Program& program, const std::vector<Array>& operands, Reduction reduction);

void require(bool holds, const char* message);
void require_shape(const Array& array, std::int64_t rows, std::int64_t width, const char* role);

}  // namespace kme
