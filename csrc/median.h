#pragma once

#include "problem.h"

namespace kme {

// For each float64 row of `sorted`, up to its first value that is not finite: the positions of two values whose
// difference is the lower median of the positive differences, or (0, 0) if there are none. `pairs` is int64.
void median_gaps(const Array& sorted, const Array& pairs, const Threads& threads);

}  // namespace kme
