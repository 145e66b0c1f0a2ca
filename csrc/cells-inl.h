// Many points on a small grid of one or two axes. Within a cell the field is one polynomial, so a point needs no
// splines: only that polynomial, or its own powers. A cell's coefficients have a row for each power of the first of two
// axes.

template <int kAxes, int kOrder>
class CellPolynomials {
 public:
  static constexpr int kRows = kAxes == 2 ? kOrder : 1, kSize = kRows * kOrder, kLast = kAxes - 1;

  static bool suits(const GridCall& call, std::int64_t points) {
    return call.grids.rows == 1 && call.class_count == 1 && call.grids.width * kSize <= kMostCoefficients &&
           points >= 2 * kRows * call.grids.width;
  }

  // The table has one more cell, for the points that are passed over.
  CellPolynomials(const GridCall& call, std::int64_t batch, Scratch& scratch)
      : call_(call),
        batch_(batch),
        table_(scratch.take_zeros<double>((call.grids.width + 1) * kSize)),
        placed_(call, kStep, scratch) {}

  void spread(std::int64_t first, std::int64_t last, double* grid) {
    for (; first < last; first += kStep) {
      for (int i = 0, count = start(first, last); i < count; i += kDoubles) add_moments(i);
    }
    const Splines<kOrder>& splines = kSplines<kOrder>;
    for_each_cell([&](std::int64_t cell, std::int64_t step) {
      alignas(64) double half[kSize] = {}, block[kSize] = {};
      add_product(table_ + cell * kSize, splines.weight, kOrder, kAxes == 2 ? half : block);
      if (kAxes == 2) add_product(splines.by_node, half, kOrder, block);
      // Number by number, as the blocks of neighbouring cells overlap.
      for (int at = 0; at < kSize; ++at) grid[cell + at / kOrder * step + at % kOrder] += block[at];
    });
  }

  void gather(std::int64_t first, std::int64_t last) {
    const Splines<kOrder>& splines = kSplines<kOrder>;
    const double* field = call_.grids.row<const double>(batch_);
    for_each_cell([&](std::int64_t cell, std::int64_t step) {
      alignas(64) double half[kSize] = {};
      if (kAxes == 2) add_product(splines.weight, field + cell, step, half);
      add_product(kAxes == 2 ? half : field + cell, splines.by_node, kOrder, table_ + cell * kSize);
    });
    for (; first < last; first += kStep) {
      const int count = start(first, last);
      for (int i = 0; i < count; i += kDoubles) evaluate(i);
      call_.is_double ? write<double>(first, count) : write<float>(first, count);
    }
  }

 private:
  static constexpr int kStep = 512, kMostCoefficients = 1 << 17;

  // Places the next points and reads their weights. Returns how many there are.
  int start(std::int64_t first, std::int64_t last) {
    const int count = std::min<std::int64_t>(kStep, last - first);
    placed_.place(batch_, first, count);
    placed_.pad_to(ceil_div(count, kDoubles) * kDoubles);
    if (!call_.weights.address) {
      std::fill_n(weights_, kStep, 1.0);
    } else if (call_.is_double) {
      std::copy_n(call_.weights.row<const double>(batch_, first), count, weights_);
    } else {
      std::copy_n(call_.weights.row<const float>(batch_, first), count, weights_);
    }
    return count;
  }

  // For a vector of points. Their powers are made across the lanes, and transposed into one vector for each point.
  KME_INLINE void add_moments(int i) const {
    alignas(64) double outer[kRows][kDoubles];
    const Doubles first = load(placed_.fractions(0) + i), fraction = load(placed_.fractions(kLast) + i);
    Doubles power = splat(1.0);
    KME_UNROLL for (int p = 0; p < kRows; ++p, power *= first) store(outer[p], power);
    power = load(weights_ + i);
    for (int q = 0; q < kOrder; q += kDoubles) {
      alignas(64) double square[kDoubles * kDoubles];
      KME_UNROLL for (int r = 0; r < kDoubles; ++r, power *= fraction) store(square + r * kDoubles, power);
      transpose_square(square, kDoubles, square, kDoubles);
      KME_UNROLL for (int r = 0; r < kDoubles; ++r) {
        double* sums = cell_of(i + r) + q;
        const Doubles powers = load(square + r * kDoubles);
        KME_UNROLL for (int p = 0; p < kRows; ++p, sums += kOrder)
            store(sums, load(sums) + powers * (p ? outer[p][r] : 1));
      }
    }
  }

  // Horner's rule along the first of two axes for each point, and then along the last across the lanes.
  KME_INLINE void evaluate(int i) {
    const Doubles fraction = load(placed_.fractions(kLast) + i);
    Doubles value = {}, slope = {}, first_slope = {};
    for (int q = kOrder - kDoubles; q >= 0; q -= kDoubles) {
      alignas(64) double levels[kDoubles * kDoubles], rises[kDoubles * kDoubles];
      KME_UNROLL for (int r = 0; r < kDoubles; ++r) {
        const double *coefficients = cell_of(i + r) + q, first = placed_.fractions(0)[i + r];
        Doubles level = load(coefficients + (kRows - 1) * kOrder), rise = level;
        KME_UNROLL for (int p = kRows - 2; p >= 0; --p) {
          level = level * first + load(coefficients + p * kOrder);
          if (p) rise = rise * first + level;
        }
        store(levels + r * kDoubles, level), store(rises + r * kDoubles, rise);
      }
      transpose_square(levels, kDoubles, levels, kDoubles);
      if (kAxes == 2) transpose_square(rises, kDoubles, rises, kDoubles);
      KME_UNROLL for (int r = kDoubles - 1; r >= 0; --r) {
        slope = slope * fraction + value;
        value = value * fraction + load(levels + r * kDoubles);
        if (kAxes == 2) first_slope = first_slope * fraction + load(rises + r * kDoubles);
      }
    }
    const double* scale = call_.scale.row<const double>(batch_);
    store(values_ + i, value);
    if (kAxes == 2) store(slopes_[0] + i, first_slope * load(weights_ + i) * scale[0]);
    store(slopes_[kLast] + i, slope * load(weights_ + i) * scale[kLast]);
  }

  template <class T>
  void write(std::int64_t first, int count) const {
    if (call_.values.address) std::copy_n(values_, count, call_.values.row<T>(batch_, first));
    if (!call_.slopes.address) return;
    T* __restrict slopes = call_.slopes.row<T>(batch_, first);
    for (int i = 0; i < count; ++i) {
      KME_UNROLL for (int axis = 0; axis < kAxes; ++axis) slopes[i * kAxes + axis] = slopes_[axis][i];
    }
  }

  KME_INLINE double* cell_of(int point) const { return table_ + placed_.cell(point) * kSize; }

  // Visits each cell with the distance between the grid's rows.
  template <class Visit>
  KME_INLINE void for_each_cell(Visit visit) const {
    const std::int64_t step = call_.nodes[kLast];
    for (std::int64_t row = 0; row <= (kAxes == 2 ? call_.nodes[0] - kOrder : 0); ++row) {
      for (std::int64_t column = 0; column <= step - kOrder; ++column) visit(row * step + column, step);
    }
  }

  // c += a b, for a dense a and c of kRows rows.
  static KME_INLINE void add_product(const double* a, const double* b, std::int64_t b_step, double* c) {
    for (int row = 0; row < kRows; ++row) {
      for (int lane = 0; lane < kOrder; lane += kDoubles) {
        Doubles sum = {};
        KME_UNROLL for (int k = 0; k < kOrder; ++k) sum += load(b + k * b_step + lane) * a[row * kOrder + k];
        store(c + row * kOrder + lane, load(c + row * kOrder + lane) + sum);
      }
    }
  }

  const GridCall& call_;
  const std::int64_t batch_;
  double* const table_;
  Placement<kAxes> placed_;
  alignas(64) double weights_[kStep] = {}, values_[kStep], slopes_[kAxes][kStep];
};
