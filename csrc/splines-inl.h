// Where points fall on a grid, and their B-spline weights there. All of it is float64: in float32, a sum over
// repeated rows would drift, and a position far from the origin would lose its fraction.

using Doubles = Vec<double>;
constexpr int kDoubles = kLanes<double>;

// The weight of each node, and its derivative, as polynomials in the distance from the middle of a point's cell.
template <int kOrder>
struct Splines {
  alignas(64) double weight[kOrder * kOrder] = {}, slope[kOrder * kOrder] = {};  // by power, then node
  alignas(64) double by_node[kOrder * kOrder] = {};                              // the weights, transposed

  constexpr Splines() {
    double piece[kOrder][kOrder] = {{1}};  // piece[i] is the spline on [i, i + 1]; de Boor's rule raises its order
    for (int order = 2; order <= kOrder; ++order) {
      for (int i = order - 1; i >= 0; --i) {
        for (int p = order - 1; p >= 0; --p) {
          const double own = (i + 0.5) * piece[i][p] + (p ? piece[i][p - 1] : 0);
          const double before = i ? (order - i - 0.5) * piece[i - 1][p] - (p ? piece[i - 1][p - 1] : 0) : 0;
          piece[i][p] = (own + before) / (order - 1);
        }
      }
    }
    for (int node = 0; node < kOrder; ++node) {
      for (int p = 0; p < kOrder; ++p)
        by_node[node * kOrder + p] = weight[p * kOrder + node] = piece[kOrder - 1 - node][p];
      for (int p = 1; p < kOrder; ++p) slope[(p - 1) * kOrder + node] = p * weight[p * kOrder + node];
    }
  }
};
template <int kOrder>
constexpr Splines<kOrder> kSplines;

template <int kOrder, bool kSlope = false>
KME_INLINE void write_spline(double fraction, double* target) {
  const auto& coefficients = kSlope ? kSplines<kOrder>.slope : kSplines<kOrder>.weight;
  constexpr int kDegree = kOrder - 1 - kSlope;
  KME_UNROLL for (int node = 0; node < kOrder; node += kDoubles) {
    Doubles value = load(coefficients + kDegree * kOrder + node);
    KME_UNROLL for (int p = kDegree - 1; p >= 0; --p) value = value * fraction + load(coefficients + p * kOrder + node);
    store(target + node, value);
  }
}

// The distances between neighbouring nodes along each axis, and last the size of one class's grid.
template <int kAxes>
std::array<std::int64_t, kAxes + 1> strides_of(const GridCall& call) {
  std::array<std::int64_t, kAxes + 1> strides;
  strides[kAxes] = 1;
  for (int axis = kAxes - 1; axis >= 0; --axis) strides[axis] = strides[kAxes], strides[kAxes] *= call.nodes[axis];
  return strides;
}

// A run of consecutive points on the grid.
template <int kAxes>
class Placement {
 public:
  Placement(const GridCall& call, std::int64_t capacity, Scratch& scratch)
      : call_(call),
        capacity_(capacity),
        fractions_(scratch.take<double>(kAxes * capacity)),
        keys_(scratch.take<std::uint64_t>(capacity)),
        spare_(scratch.take<std::uint64_t>(capacity)) {}

  // Those that are passed over get the cell after the last.
  void place(std::int64_t batch, std::int64_t first, int count) {
    count_ = count;
    call_.is_double ? place_as<double>(batch, first) : place_as<float>(batch, first);
  }

  // Adds points that are passed over, to fill a vector.
  void pad_to(int count) {
    for (int i = count_; i < count; ++i) {
      keys_[i] = std::uint64_t(call_.grids.width) << 32;
      for (int axis = 0; axis < kAxes; ++axis) fractions_[axis * capacity_ + i] = 0;
    }
  }

  // A stable radix sort by cell, after which the points of one cell are neighbours and the grid is read in order.
  void sort() {
    const int bits = 64 - __builtin_clzll(call_.grids.width), passes = ceil_div(bits, kDigitBits);
    const int digit = ceil_div(bits, passes), mask = (1 << digit) - 1;
    for (int shift = 32; shift < 32 + bits; shift += digit, std::swap(keys_, spare_)) {
      std::uint32_t starts[1 << kDigitBits];
      std::fill_n(starts, mask + 1, 0);
      for (int i = 0; i < count_; ++i) ++starts[keys_[i] >> shift & mask];
      for (std::uint32_t bin = 0, total = 0; bin <= std::uint32_t(mask); ++bin)
        total += std::exchange(starts[bin], total);
      for (int i = 0; i < count_; ++i) spare_[starts[keys_[i] >> shift & mask]++] = keys_[i];
    }
  }

  std::int64_t cell(int rank) const { return keys_[rank] >> 32; }
  std::uint32_t point(int rank) const { return std::uint32_t(keys_[rank]); }
  const double* fractions(int axis) const { return fractions_ + axis * capacity_; }
  double fraction(int axis, std::uint32_t point) const { return fractions_[axis * capacity_ + point]; }

 private:
  static constexpr int kDigitBits = 11;

  // Cells are counted in float64 and read from its low bits, so that this loop is vectorised on every target.
  template <class T>
  void place_as(std::int64_t batch, std::int64_t first) {
    const auto strides = strides_of<kAxes>(call_);
    const T* __restrict points = call_.points.row<const T>(batch, first);
    double* __restrict cells = reinterpret_cast<double*>(spare_);
    const double none = call_.grids.width, class_size = strides[kAxes], class_count = call_.class_count;
    const int count = count_;
    std::fill_n(cells, count, 0.0);
    if (call_.classes.address) {
      const double* classes = call_.classes.row<const double>(batch, first);
      for (int i = 0; i < count; ++i) {
        const double own = classes[i] + kRounder<double> - kRounder<double>;
        cells[i] = (own >= 0) & (own < class_count) ? own * class_size : none;
      }
    }
    for (int axis = 0; axis < kAxes; ++axis) {
      const double origin = call_.origin.row<const double>(batch)[axis], stride = strides[axis];
      const double scale = call_.scale.row<const double>(batch)[axis], last = call_.nodes[axis] - call_.order;
      double* __restrict fractions = fractions_ + axis * capacity_;
      for (int i = 0; i < count; ++i) {
        const double position = (points[i * kAxes + axis] - origin) * scale;
        const double nearest = position + kRounder<double> - kRounder<double>;
        const bool is_on_grid = (nearest >= 0) & (nearest <= last);
        fractions[i] = is_on_grid ? position - nearest : 0;
        cells[i] += is_on_grid ? nearest * stride : none;
      }
    }
    std::uint64_t* __restrict keys = keys_;
    for (int i = 0; i < count; ++i) {
      const double rounded = (cells[i] < none ? cells[i] : none) + kRounder<double>;
      std::uint64_t bits;
      std::memcpy(&bits, &rounded, sizeof bits);
      keys[i] = bits << 32 | std::uint32_t(i);
    }
  }

  const GridCall& call_;
  const std::int64_t capacity_;
  double* fractions_;
  std::uint64_t *keys_, *spare_;  // the cell above the point's number
  int count_ = 0;
};

template <class T>
void find_bounds(const BoundsCall& call) {
  constexpr int kSpan = 3 * kLanes<T>;  // every width up to kMostAxes divides it, where a vector has four lanes
  constexpr int kPeriod = kSpan % 4 ? 2 * kSpan : kSpan, kVectors = kPeriod / kLanes<T>;
  const std::int64_t width = call.points.width, size = call.points.rows * width;
  for (std::int64_t batch = 0; batch < call.batch; ++batch) {
    const T* values = call.points.row<const T>(batch);
    T tail[kPeriod], least[kPeriod], greatest[kPeriod];
    const std::int64_t whole = size / kPeriod * kPeriod;
    for (int i = 0; i < kPeriod; ++i) tail[i] = values[whole + i < size ? whole + i : i % width];
    Vec<T> low[kVectors], negated_high[kVectors], zero[kVectors];
    KME_UNROLL for (int v = 0; v < kVectors; ++v) {
      low[v] = load(tail + v * kLanes<T>), negated_high[v] = -low[v], zero[v] = low[v] * T(0);
    }
    for (std::int64_t at = 0; at < whole; at += kPeriod) {
      KME_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Vec<T> next = load(values + at + v * kLanes<T>);
        low[v] = cap(low[v], next), negated_high[v] = cap(negated_high[v], -next), zero[v] += next * T(0);
      }
    }
    for (int v = 0; v < kVectors; ++v) {
      store(least + v * kLanes<T>, low[v] + zero[v]), store(greatest + v * kLanes<T>, zero[v] - negated_high[v]);
    }
    double *lower = call.bounds.row<double>(batch, 0), *upper = call.bounds.row<double>(batch, 1);
    for (int i = 0; i < kPeriod; ++i) {
      const int axis = i % width;
      if (i < width || least[i] < lower[axis] || least[i] != least[i]) lower[axis] = least[i];
      if (i < width || greatest[i] > upper[axis] || greatest[i] != greatest[i]) upper[axis] = greatest[i];
    }
  }
}

void bounds(const BoundsCall& call) { call.is_double ? find_bounds<double>(call) : find_bounds<float>(call); }
