// Elementwise work on tiles. tile[j * kTile + i] pairs point i of x (a lane) with point j of y (a row).

// The vectors that a pass along one row keeps in registers.
template <class T>
constexpr int kRowVectors = std::min(6, kTile / kLanes<T>);

// The part of a tile that belongs to a term.
struct Region {
  int lanes, rows;
  Pairs pairs;  // kAll off the diagonal

  bool whole_rows() const { return lanes == kTile && pairs == Pairs::kAll; }
};

// A tile of weights as one side sees it: that side's points along the lanes, the other's along the rows.
template <class T>
struct Oriented {
  const T* weights;
  int lanes, rows, own_tile, other_tile;
};

template <class T>
void zero_outside(const Region& region, T* tile) {
  if (region.whole_rows()) return;
  for (int j = 0; j < region.rows; ++j) {
    T* row = tile + j * kTile;
    std::fill(row + (region.pairs == Pairs::kUpper ? std::min(j, region.lanes) : region.lanes), row + kTile, T(0));
    if (region.pairs == Pairs::kLower) std::fill(row, row + j + 1, T(0));
    if (region.pairs == Pairs::kDistinct) row[j] = 0;
  }
}

template <class T>
void zero_diagonal(T* tile, int rows) {
  for (int j = 0; j < rows; ++j) tile[j * kTile + j] = 0;
}

template <class T>
const T* without_diagonal(const T* tile, int rows, T* copy) {
  std::copy_n(tile, rows * kTile, copy);
  zero_diagonal(copy, rows);
  return copy;
}

template <class T>
void transpose_tile(const T* tile, T* transposed) {
  for (int j = 0; j < kTile; j += kLanes<T>) {
    for (int i = 0; i < kTile; i += kLanes<T>)
      transpose_square(tile + j * kTile + i, kTile, transposed + i * kTile + j, kTile);
  }
}

template <class T>
void multiply_tiles(const T* a, const T* b, T* product, int rows) {
  for (int j = 0; j < rows * kTile; j += kTile) {
    KME_UNROLL for (int i = 0; i < kTile; i += kLanes<T>) store(product + j + i, load(a + j + i) * load(b + j + i));
  }
}

template <class T>
void subtract_offsets(const T* tile, const T* x_offsets, const T* y_offsets, T* result, int rows) {
  for (int j = 0; j < rows; ++j) {
    const T y_offset = y_offsets[j];
    KME_UNROLL for (int i = 0; i < kTile; i += kLanes<T>) {
      store(result + j * kTile + i, load(tile + j * kTile + i) - load(x_offsets + i) - y_offset);
    }
  }
}

// sums[i] += the sum over rows j of entry(j, i). Each entry is a vector of lanes from i on.
template <class T, class Entry>
KME_INLINE void add_over_rows(int rows, T* sums, const Entry entry) {
  for (int first = 0; first < kTile; first += kRowVectors<T> * kLanes<T>) {
    Vec<T> partial[kRowVectors<T>] = {};
    KME_UNROLL_4 for (int j = 0; j < rows; ++j) {
      KME_UNROLL for (int v = 0; v < kRowVectors<T>; ++v) partial[v] += entry(j, first + v * kLanes<T>);
    }
    KME_UNROLL for (int v = 0; v < kRowVectors<T>; ++v) {
      T* target = sums + first + v * kLanes<T>;
      store(target, load(target) + partial[v]);
    }
  }
}

template <class T, class Entry>
KME_INLINE double sum_entries(int rows, const Entry entry) {
  alignas(64) T sums[kTile] = {};
  add_over_rows(rows, sums, entry);
  Vec<T> total = {};
  KME_UNROLL for (int i = 0; i < kTile; i += kLanes<T>) total += load(sums + i);
  return sum_lanes<T>(total);
}

template <class T>
void add_rows(const T* tile, int rows, T* sums) {
  add_over_rows(rows, sums, [=](int j, int i) { return load(tile + j * kTile + i); });
}

template <class T>
double sum_tile(const T* tile, int rows) {
  return sum_entries<T>(rows, [=](int j, int i) { return load(tile + j * kTile + i); });
}

template <class T>
double dot_tiles(const T* a, const T* b, int rows) {
  return sum_entries<T>(rows, [=](int j, int i) { return load(a + j * kTile + i) * load(b + j * kTile + i); });
}

// The squared distance of a far point may have overflowed. Its weight is then 0, and must stay so.
template <class T>
double dot_with_distances(const T* weights, const T* q, int rows) {
  const Vec<T> largest = splat(std::numeric_limits<T>::max());
  return sum_entries<T>(
      rows, [=](int j, int i) { return load(weights + j * kTile + i) * cap(largest, load(q + j * kTile + i)); });
}
