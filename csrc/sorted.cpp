#include "sorted.h"

#include <cmath>

#include "tasks.h"

namespace kme {
namespace {

constexpr double kPointsPerThread = 4000;
constexpr double kLongestGap = 1000;  // exp(-u) is 0 beyond it, and the polynomial must stay finite

int threads_for(double points, double bytes_a_task, const Threads& threads) {
  return affordable_threads(bytes_a_task, std::clamp<double>(points / kPointsPerThread, 1, threads.count));
}

// The step from one point to the next in order.
struct Step {
  double length, decay;
  double moves;  // 1, or 0 between ties
};

// The sums of weight * u^k * decay(u) over the points passed, with those that tie with the current one kept apart.
template <int kDegree>
struct Moments {
  double zeroth = 0, first = 0, second = 0, tied = 0;

  void advance(const Step& step) {
    const double mass = zeroth + step.moves * tied, u = step.length;
    tied *= 1 - step.moves;
    if (kDegree > 1) second = step.decay * (second + u * (2 * first + u * mass));
    if (kDegree > 0) first = step.decay * (first + u * mass);
    zeroth = step.decay * mass;
  }
  double dot(const std::array<double, 3>& c) const {
    return c[0] * zeroth + (kDegree > 0 ? c[1] * first : 0) + (kDegree > 1 ? c[2] * second : 0);
  }
};

// One pass up and one down. steps[i] leads from point i - 1 to point i.
template <int kDegree>
void add_component(const LineComponent& component, double rate, const Step* steps, const double* weights,
                   std::int64_t n, double* values, double* slopes) {
  const std::array<double, 3> c = component.polynomial;
  const double decay = component.decays;
  const std::array<double, 3> derivative = {rate * (c[1] - decay * c[0]), rate * (2 * c[2] - decay * c[1]),
                                            -rate * decay * c[2]};
  Moments<kDegree> below, above;
  for (std::int64_t i = 0, j = n - 1; i < n; ++i, --j) {  // together, as each is one long dependency chain
    below.advance(steps[i]);
    below.tied += weights[i];
    values[i] += below.dot(c) + c[0] * below.tied;
    slopes[i] += below.dot(derivative);
    values[j] += above.dot(c) + c[0] * above.tied;
    slopes[j] -= above.dot(derivative);
    above.tied += weights[j];
    above.advance(steps[j]);
  }
}

void line_task(const LineCall& call, std::int64_t batch, std::int64_t column, Scratch& scratch) {
  const std::int64_t n = call.weights.width, *order = call.x.order.row<const std::int64_t>(batch);
  const double *positions = call.x.positions.row<const double>(batch), *classes = call.classes.row<const double>(batch);
  double *gaps = scratch.take<double>(n), *weights = scratch.take<double>(n);
  double *values = scratch.take_zeros<double>(n), *slopes = scratch.take_zeros<double>(n);
  Step* steps = scratch.take<Step>(n);
  for (std::int64_t i = 0; i < n; ++i) {
    const std::int64_t own = order[i], before = order[i - (i > 0)];
    weights[i] = call.weights.row<const double>(batch, column)[own];
    gaps[i] = call.classes.address && classes[own] != classes[before] ? -1 : positions[own] - positions[before];
  }
  for (const LineComponent& component : call.components) {
    const double rate = component.rate * *call.scale.row<const double>(batch);
    for (std::int64_t i = 0; i < n; ++i) {
      const double u = component.decays && rate * gaps[i] > kLongestGap ? kLongestGap : rate * gaps[i];
      steps[i] = gaps[i] < 0 ? Step{0, 0, 1} : Step{u, component.decays ? std::exp(-u) : 1, double(gaps[i] != 0)};
    }
    const std::array<double, 3>& c = component.polynomial;
    const auto add = c[2] ? add_component<2> : c[1] ? add_component<1> : add_component<0>;
    add(component, rate, steps, weights, n, values, slopes);
  }
  for (std::int64_t i = 0; i < n; ++i) call.values.row<double>(batch, column)[order[i]] = values[i];
  for (std::int64_t i = 0; call.slopes.address && i < n; ++i)
    call.slopes.row<double>(batch, column)[order[i]] = slopes[i];
}

// The weighted sums of 1, x, y and x y over some points.
struct alignas(32) Sums {
  double one, x, y, xy;

  Sums operator+(const Sums& other) const { return {one + other.one, x + other.x, y + other.y, xy + other.xy}; }
  Sums operator-(const Sums& other) const { return {one - other.one, x - other.x, y - other.y, xy - other.xy}; }
};

// Sums by the rank of y, in a Fenwick tree.
class RankedSums {
 public:
  RankedSums(std::int64_t ranks, Scratch& scratch)
      : ranks_(ranks), tree_(scratch.take_zeros<Sums>(ranks + 1)), equal_(scratch.take_zeros<Sums>(ranks)) {}

  void add(std::int64_t rank, const Sums& sums) {
    total_ = total_ + sums, equal_[rank] = equal_[rank] + sums;
    for (std::int64_t node = rank + 1; node <= ranks_; node += node & -node) tree_[node] = tree_[node] + sums;
  }
  Sums below_less_above(std::int64_t rank) const {
    Sums below = {};
    for (std::int64_t node = rank; node > 0; node &= node - 1) below = below + tree_[node];
    return below + below + equal_[rank] - total_;
  }

 private:
  std::int64_t ranks_;
  Sums *tree_, *equal_, total_ = {};
};

// The share of the points whose x is less, or else greater: three numbers for each point, in the order of x.
const double* plane_task(const PlaneCall& call, std::int64_t batch, std::int64_t column, bool descending,
                         Scratch& scratch) {
  struct Point {
    double x, y, weight;
    std::int64_t rank;
  };
  const std::int64_t n = call.weights.width;
  const std::int64_t *by_x = call.x.order.row<const std::int64_t>(batch),
                     *by_y = call.y.order.row<const std::int64_t>(batch);
  const double *x = call.x.positions.row<const double>(batch), *y = call.y.positions.row<const double>(batch);
  std::int64_t* ranks = scratch.take_zeros<std::int64_t>(n);
  std::int64_t rank = 0;
  for (std::int64_t i = 1; i < n; ++i) ranks[by_y[i]] = rank += y[by_y[i]] != y[by_y[i - 1]];
  Point* points = scratch.take<Point>(n);
  for (std::int64_t i = 0; i < n; ++i) {  // about the medians, so that an offset costs no digits
    const std::int64_t own = by_x[descending ? n - 1 - i : i];
    points[i] = {x[own] - x[by_x[n / 2]], y[own] - y[by_y[n / 2]], call.weights.row<const double>(batch, column)[own],
                 ranks[own]};
  }
  RankedSums passed(rank + 1, scratch);
  double* results = scratch.take<double>(3 * n);
  const double sign = descending ? -1 : 1;
  for (std::int64_t i = 0, added = 0; i < n; ++i) {
    const Point& own = points[i];
    for (; added < i && points[added].x != own.x; ++added) {
      const auto [px, py, weight, place] = points[added];
      passed.add(place, {weight, weight * px, weight * py, weight * px * py});
    }
    const Sums sums = passed.below_less_above(own.rank);
    const double x_slope = sign * (own.y * sums.one - sums.y), y_slope = sign * (own.x * sums.one - sums.x);
    double* result = results + 3 * (descending ? n - 1 - i : i);
    result[0] = own.x * x_slope - sign * (own.y * sums.x - sums.xy), result[1] = x_slope, result[2] = y_slope;
  }
  return results;
}

}  // namespace

void line_sums(const LineCall& call, const Threads& threads) {
  const std::int64_t columns = call.weights.rows, tasks = call.batch * columns, n = call.weights.width;
  run_tasks(tasks, threads_for(double(tasks) * n, 56.0 * n + 1, threads), threads,
            [&](std::int64_t task, Scratch& scratch) { line_task(call, task / columns, task % columns, scratch); });
}

void plane_sums(const PlaneCall& call, const Threads& threads) {
  const std::int64_t columns = call.weights.rows, tasks = 2 * call.batch * columns, n = call.weights.width;
  const auto compute = [&](std::int64_t task, Scratch& scratch) {
    return plane_task(call, task / 2 / columns, task / 2 % columns, task % 2, scratch);
  };
  const auto commit = [&](std::int64_t task, const double* shares) {
    const std::int64_t batch = task / 2 / columns, *by_x = call.x.order.row<const std::int64_t>(batch);
    for (const Array* result : {&call.values, &call.x_slopes, &call.y_slopes}) {
      double* sums = result->row<double>(batch, task / 2 % columns);
      for (std::int64_t i = 0; result->address && i < n; ++i)
        sums[by_x[i]] = shares[3 * i] + (task % 2 ? sums[by_x[i]] : 0);
      ++shares;
    }
  };
  run_tasks(tasks, threads_for(4.0 * tasks * n, 64.0 * n + 1, threads), threads, compute, commit);
}

}  // namespace kme
