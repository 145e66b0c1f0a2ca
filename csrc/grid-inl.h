// Spreading weights onto a grid, and gathering a field from it.
//
// A point touches a block of nodes. Its last axis lies along the vector lanes, the one before along the rows of a
// plane, and any others number the planes.

constexpr int kLongestRun = 48;  // of points in one cell whose splines are held at once
constexpr int kPointsAtOnce = 8;
constexpr std::int64_t kFewestPlaced = 1 << 11, kMostPlaced = 1 << 16, kCachedNodes = 1 << 16;
constexpr double kWorkPerThread = 2e5, kLongestTask = 2e9;  // in nodes touched

template <int kAxes, int kOrder>
class GridBlocks {
 public:
  static constexpr int kRows = kAxes > 1 ? kOrder : 1, kRowsAtOnce = std::min(kRows, 8);
  static constexpr int kOuterAxes = std::max(kAxes - 2, 0), kRowAxis = kOuterAxes, kLaneAxis = kAxes - 1;
  static constexpr int kPlanes = kOuterAxes == 0 ? 1 : kOuterAxes == 1 ? kOrder : kOrder * kOrder;
  static constexpr int kPlanesAtOnce = kPlanes > 1 && KME_VECTOR_BYTES == 64 ? 2 : 1;  // with 32 registers
  using Stencil = double[kAxes][kOrder];

  GridBlocks(const GridCall& call, std::int64_t batch, std::int64_t first, std::int64_t last, Scratch& scratch)
      : call_(call),
        strides_(strides_of<kAxes>(call)),
        batch_(batch),
        first_(first),
        last_(last),
        step_(std::min(last - first, std::clamp(4 * call.grids.width, kFewestPlaced, kMostPlaced))),
        placed_(call, step_, scratch),
        block_(scratch.take<double>(kPlanes * kRows * kOrder)) {}

  void spread(double* grids) {
    for (; first_ < last_; first_ += step_) {
      const int count = std::min(step_, last_ - first_);
      placed_.place(batch_, first_, count);
      placed_.sort();
      for (int rank = 0; rank < count && placed_.cell(rank) < call_.grids.width;) rank = spread_run(rank, count, grids);
    }
  }

  template <bool kSlopes>
  void gather() {
    for (; first_ < last_; first_ += step_) {
      const int count = std::min(step_, last_ - first_);
      placed_.place(batch_, first_, count);
      if (kAxes > 2 || call_.grids.rows * call_.grids.width > kCachedNodes) placed_.sort();
      for (int rank = 0; rank < count;) rank = gather_run<kSlopes>(rank, count);
    }
  }

 private:
  static constexpr int node_of(int plane, int axis) { return axis == kOuterAxes - 1 ? plane % kOrder : plane / kOrder; }

  KME_INLINE std::int64_t offset_of(int plane) const {
    std::int64_t offset = 0;
    KME_UNROLL for (int axis = 0; axis < kOuterAxes; ++axis) offset += node_of(plane, axis) * strides_[axis];
    return offset;
  }

  KME_INLINE double weight(std::uint32_t point, std::int64_t column) const {
    const Array& weights = call_.weights;
    if (!weights.address) return 1;
    return call_.is_double ? weights.row<const double>(batch_, first_ + point)[column]
                           : weights.row<const float>(batch_, first_ + point)[column];
  }

  KME_INLINE void write(const Array& result, std::uint32_t point, std::int64_t column, double value) const {
    if (call_.is_double) {
      result.row<double>(batch_, first_ + point)[column] = value;
    } else {
      result.row<float>(batch_, first_ + point)[column] = value;
    }
  }

  // The points of one cell are summed in registers, and the grid is written once. Returns the rank after them.
  KME_INLINE int spread_run(int rank, int count, double* grids) const {
    const std::int64_t cell = placed_.cell(rank);
    alignas(64) Stencil splines[kLongestRun];
    double weights[kLongestRun];
    int length = 0;
    for (; length < kLongestRun && rank + length < count && placed_.cell(rank + length) == cell; ++length) {
      KME_UNROLL for (int axis = 0; axis < kAxes; ++axis) {
        write_spline<kOrder>(placed_.fraction(axis, placed_.point(rank + length)), splines[length][axis]);
      }
    }
    for (std::int64_t column = 0; column < call_.grids.rows; ++column) {
      for (int p = 0; p < length; ++p) weights[p] = weight(placed_.point(rank + p), column);
      for (int plane = 0; plane < kPlanes; plane += kPlanesAtOnce) {
        add_to_planes(splines, weights, length, plane, grids + column * call_.grids.width + cell);
      }
    }
    return rank + length;
  }

  KME_INLINE void add_to_planes(const Stencil* splines, const double* weights, int length, int first_plane,
                                double* corner) const {
    for (int first_row = 0; first_row < kRows; first_row += kRowsAtOnce) {
      for (int lane = 0; lane < kOrder; lane += kDoubles) {
        Doubles sums[kPlanesAtOnce][kRowsAtOnce] = {};
        for (int p = 0; p < length; ++p) {
          const Doubles weighted = load(splines[p][kLaneAxis] + lane) * weights[p];
          KME_UNROLL for (int k = 0; k < kPlanesAtOnce; ++k) {
            Doubles along = weighted;
            KME_UNROLL for (int axis = 0; axis < kOuterAxes; ++axis) along *=
                splines[p][axis][node_of(first_plane + k, axis)];
            KME_UNROLL for (int r = 0; r < kRowsAtOnce; ++r) {
              sums[k][r] += kAxes > 1 ? along * splines[p][kRowAxis][first_row + r] : along;
            }
          }
        }
        KME_UNROLL for (int k = 0; k < kPlanesAtOnce; ++k) {
          KME_UNROLL for (int r = 0; r < kRowsAtOnce; ++r) {
            double* target = corner + offset_of(first_plane + k) + (first_row + r) * strides_[kRowAxis] + lane;
            store(target, load(target) + sums[k][r]);
          }
        }
      }
    }
  }

  // A few points at a time, so that each step has several in flight. Returns the rank after the last one read.
  template <bool kSlopes>
  KME_INLINE int gather_run(int rank, int count) const {
    const std::int64_t cell = placed_.cell(rank);
    int end = rank + 1;
    if (kAxes > 2 && call_.grids.rows == 1 && cell < call_.grids.width) {
      while (end < count && placed_.cell(end) == cell) ++end;
    }
    const bool is_copied = end - rank > 2;  // the grid's own rows straddle two cache lines
    if (is_copied) copy_block(call_.grids.row<const double>(batch_) + cell);
    if (kAxes <= 2) end = std::min(count, rank + kPointsAtOnce);
    for (; rank < end; rank += kPointsAtOnce) {
      alignas(64) Stencil spline[kPointsAtOnce], slope[kPointsAtOnce];
      const int length = std::min(kPointsAtOnce, end - rank);
      for (int p = 0; p < length; ++p) {
        KME_UNROLL for (int axis = 0; axis < kAxes; ++axis) {
          const double fraction = placed_.fraction(axis, placed_.point(rank + p));
          write_spline<kOrder>(fraction, spline[p][axis]);
          if (kSlopes) write_spline<kOrder, true>(fraction, slope[p][axis]);
        }
      }
      for (int p = 0; p < length; ++p) {
        if (kAxes > 2 && is_copied) {
          gather_point<kSlopes, (kAxes > 2)>(rank + p, spline[p], slope[p]);
        } else {
          gather_point<kSlopes, false>(rank + p, spline[p], slope[p]);
        }
      }
    }
    return end;
  }

  void copy_block(const double* corner) const {
    for (int row = 0; row < kPlanes * kRows; ++row) {
      const double* source = corner + offset_of(row / kRows) + row % kRows * strides_[kRowAxis];
      KME_UNROLL for (int lane = 0; lane < kOrder; lane += kDoubles)
          store(block_ + row * kOrder + lane, load(source + lane));
    }
  }

  template <bool kSlopes, bool kCopied>
  KME_INLINE void gather_point(int rank, const Stencil& spline, const Stencil& slope) const {
    const std::int64_t cell = placed_.cell(rank);
    const std::uint32_t point = placed_.point(rank);
    Doubles gradient[kAxes] = {};
    for (std::int64_t column = 0; column < call_.grids.rows; ++column) {
      Doubles value = {};
      if (cell < call_.grids.width) {
        const double* corner = kCopied ? block_ : call_.grids.row<const double>(batch_, column) + cell;
        value = contract<kSlopes, kCopied>(corner, spline, slope, kSlopes ? weight(point, column) : 1, gradient);
      }
      if (call_.values.address) write(call_.values, point, column, add_lanes(value));
    }
    KME_UNROLL for (int axis = 0; kSlopes && axis < kAxes; ++axis) {
      write(call_.slopes, point, axis, add_lanes(gradient[axis]) * call_.scale.row<const double>(batch_)[axis]);
    }
  }

  // The field at a point, and `factor` times its gradient, each still to be summed over the lanes.
  template <bool kSlopes, bool kCopied>
  KME_INLINE Doubles contract(const double* corner, const Stencil& spline, const Stencil& slope, double factor,
                              Doubles* gradient) const {
    Doubles value = {};
    const std::int64_t row_step = kCopied ? kOrder : strides_[kRowAxis];
    for (int lane = 0; lane < kOrder; lane += kDoubles) {
      Doubles level = {}, rise[kAxes] = {};
      KME_UNROLL_4 for (int plane = 0; plane < kPlanes; ++plane) {
        const double* row = corner + (kCopied ? plane * kRows * kOrder : offset_of(plane)) + lane;
        Doubles flat = kAxes > 1 ? Doubles{} : load(row), sloped = {};
        KME_UNROLL for (int r = 0; kAxes > 1 && r < kRows; ++r, row += row_step) {
          const Doubles field = load(row);
          flat += field * spline[kRowAxis][r];
          if (kSlopes) sloped += field * slope[kRowAxis][r];
        }
        const double first = kOuterAxes > 0 ? spline[0][node_of(plane, 0)] : 1;
        const double second = kOuterAxes > 1 ? spline[1][node_of(plane, 1)] : 1;
        level += flat * (first * second);
        if constexpr (kSlopes && kAxes > 1) rise[kRowAxis] += sloped * (first * second);
        if constexpr (kSlopes && kOuterAxes > 0) rise[0] += flat * (slope[0][node_of(plane, 0)] * second);
        if constexpr (kSlopes && kOuterAxes > 1) rise[1] += flat * (slope[1][node_of(plane, 1)] * first);
      }
      const Doubles along = load(spline[kLaneAxis] + lane);
      value += level * along;
      if (!kSlopes) continue;
      KME_UNROLL for (int axis = 0; axis < kLaneAxis; ++axis) gradient[axis] += rise[axis] * (along * factor);
      gradient[kLaneAxis] += level * (load(slope[kLaneAxis] + lane) * factor);
    }
    return value;
  }

  // By halves, which takes fewer steps than one lane after another.
  static KME_INLINE double add_lanes(Doubles values) {
    constexpr auto lanes = std::make_index_sequence<kDoubles>();
    if constexpr (kDoubles > 4) values += mix<double, 4, 1>(values, values, lanes);
    if constexpr (kDoubles > 2) values += mix<double, 2, 1>(values, values, lanes);
    return values[0] + values[1];
  }

  const GridCall& call_;
  const std::array<std::int64_t, kAxes + 1> strides_;
  const std::int64_t batch_;
  std::int64_t first_;
  const std::int64_t last_, step_;
  Placement<kAxes> placed_;
  double* const block_;  // an aligned copy of the field around one cell
};

// Each problem's points, cut into equal parts for the threads.
struct Parts {
  std::int64_t points, count;
  int threads;

  Parts(const GridCall& call, int most_threads) : points(call.points.rows) {
    const double work = double(points) * call.grids.rows * (std::pow(call.order, call.points.width) + 32);
    threads = std::clamp<double>(call.batch * work / kWorkPerThread, 1, most_threads);
    const std::int64_t rounds = std::ceil(work / (threads * kLongestTask));
    count = std::clamp<std::int64_t>(ceil_div(threads * rounds, std::max<std::int64_t>(call.batch, 1)), 1,
                                     std::max<std::int64_t>(points, 1));
  }
  std::int64_t first(std::int64_t task) const { return task % count * points / count; }
  std::int64_t last(std::int64_t task) const { return (task % count + 1) * points / count; }
};

template <int kAxes, int kOrder>
void spread_as(const GridCall& call, const Threads& threads) {
  const std::int64_t size = call.grids.rows * call.grids.width;
  const Parts parts(call, affordable_threads(size * sizeof(double), threads.count));
  const auto compute = [&](std::int64_t task, Scratch& scratch) -> const double* {
    double* result = call.grids.row<double>(task / parts.count);
    double* grids = task % parts.count ? scratch.take<double>(size) : result;  // the first part needs no copy
    std::fill_n(grids, size, 0.0);
    const std::int64_t batch = task / parts.count, first = parts.first(task), last = parts.last(task);
    if constexpr (kAxes <= 2) {
      using Cells = CellPolynomials<kAxes, kOrder>;
      if (Cells::suits(call, last - first)) return Cells(call, batch, scratch).spread(first, last, grids), grids;
    }
    GridBlocks<kAxes, kOrder>(call, batch, first, last, scratch).spread(grids);
    return grids;
  };
  run_tasks(call.batch * parts.count, parts.threads, threads, compute, [&](std::int64_t task, const double* grids) {
    double* result = call.grids.row<double>(task / parts.count);
    for (std::int64_t i = 0; grids != result && i < size; ++i) result[i] += grids[i];
  });
}

template <int kAxes, int kOrder>
void gather_as(const GridCall& call, const Threads& threads) {
  const Parts parts(call, threads.count);
  run_tasks(call.batch * parts.count, parts.threads, threads, [&](std::int64_t task, Scratch& scratch) {
    const std::int64_t batch = task / parts.count, first = parts.first(task), last = parts.last(task);
    if constexpr (kAxes <= 2) {
      using Cells = CellPolynomials<kAxes, kOrder>;
      if (Cells::suits(call, last - first)) return Cells(call, batch, scratch).gather(first, last);
    }
    GridBlocks<kAxes, kOrder> blocks(call, batch, first, last, scratch);
    call.slopes.address ? blocks.template gather<true>() : blocks.template gather<false>();
  });
}

#define KME_BY_AXES_AND_ORDER(name)                                                        \
  void name(const GridCall& call, const Threads& threads) {                                \
    constexpr decltype(&name) table[kMostAxes][2] = {{name##_as<1, 8>, name##_as<1, 16>},  \
                                                     {name##_as<2, 8>, name##_as<2, 16>},  \
                                                     {name##_as<3, 8>, name##_as<3, 16>},  \
                                                     {name##_as<4, 8>, name##_as<4, 16>}}; \
    table[call.points.width - 1][call.order == 16](call, threads);                         \
  }
KME_BY_AXES_AND_ORDER(spread)
KME_BY_AXES_AND_ORDER(gather)
