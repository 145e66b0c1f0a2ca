// The median distance between sorted scalars, without listing their pairs.
#include "median.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <stdexcept>

namespace kme {
namespace {

constexpr std::int64_t kValuesPerTask = 4096;

struct Gap {
  double size;
  std::int64_t low, high;
};

// How many gaps are at most a limit, and the nearest gap on each side of it.
struct Split {
  std::int64_t count = 0;
  Gap below{0, 0, 0}, above{std::numeric_limits<double>::infinity(), 0, 0};
};

Split split_at(const double* sorted, std::int64_t n, double limit) {
  Split split;
  for (std::int64_t high = 1, low = 0; high < n; ++high) {
    while (sorted[high] - sorted[low] > limit) ++low;
    split.count += high - low;
    if (const double size = sorted[high] - sorted[low]; size > split.below.size) split.below = {size, low, high};
    if (low == 0) continue;
    if (const double size = sorted[high] - sorted[low - 1]; size < split.above.size)
      split.above = {size, low - 1, high};
  }
  return split;
}

// Narrows a bracket of actual gaps. Interpolation takes few steps, and halving the logarithm bounds their number.
Gap median_gap(const double* sorted, std::int64_t n) {
  const Split ties = split_at(sorted, n, 0);
  std::int64_t before = ties.count, through = n * (n - 1) / 2;
  if (before == through) return {0, 0, 0};
  const std::int64_t rank = before + (through - before + 1) / 2;
  Gap least = ties.above, most{sorted[n - 1] - sorted[0], 0, n - 1};
  for (int step = 1; least.size < most.size; ++step) {
    const double share = (rank - before - 0.5) / (through - before);
    double limit =
        step % 4 ? least.size + share * (most.size - least.size) : std::sqrt(least.size) * std::sqrt(most.size);
    if (!(least.size <= limit && limit < most.size)) limit = least.size;
    const Split split = split_at(sorted, n, limit);
    if (split.count >= rank) {
      most = split.below, through = split.count;
    } else {
      least = split.above, before = split.count;
    }
  }
  return least;
}

}  // namespace

void median_gaps(const Array& sorted, const Array& pairs, const Threads& threads) {
  const Array* arrays[] = {&sorted, &pairs};
  const auto work = [](std::int64_t first, std::int64_t last, void* shared) {
    const Array &sorted = *static_cast<const Array**>(shared)[0], &pairs = *static_cast<const Array**>(shared)[1];
    for (std::int64_t row = first; row < last; ++row) {
      const double* values = sorted.row<const double>(0, row);
      const double* end = std::find_if(values, values + sorted.width, [](double x) { return !std::isfinite(x); });
      const Gap gap = median_gap(values, end - values);
      pairs.row<std::int64_t>(0, row)[0] = gap.low, pairs.row<std::int64_t>(0, row)[1] = gap.high;
    }
  };
  const std::int64_t grain = kValuesPerTask / std::max<std::int64_t>(sorted.width, 1) + 1;
  if (threads.count == 1 || sorted.rows <= grain) return work(0, sorted.rows, arrays);
  if (threads.parallel_for(0, sorted.rows, grain, work, arrays) != 0)
    throw std::runtime_error("torch could not start its threads");
}

}  // namespace kme
