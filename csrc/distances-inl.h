// Distances and their gradients: exactly, from differences, or faster, from |x|^2 + |y|^2 - 2 x.y.

// A squared distance below this share of the squared norms has lost too many bits to cancellation.
constexpr double kCancellationThreshold = 1.0 / 16;

// tile[j][i] = sum over k of metric[k] (x_ik - y_jk) (u_ik - v_jk). Unless kGeneral, u = x, v = y and metric
// = 1.
template <bool kGeneral, class T>
void exact_distances(const T* x, const T* y, const T* u, const T* v, const T* metric, std::int64_t width, int rows,
                     T* tile) {
  constexpr int kRows = kGeneral ? 2 : 3, kVectors = 3;
  for (std::int64_t first = 0; first < width; first += kDepth) {
    const std::int64_t last = std::min(width, first + kDepth);
    for (int j = 0; j < rows; j += kRows) {
      for (int i = 0; i < kTile; i += kVectors * kLanes<T>) {
        Vec<T> sums[kRows][kVectors] = {};
        for (std::int64_t k = first; k < last; ++k) {
          KME_UNROLL for (int r = 0; r < kRows; ++r) {
            KME_UNROLL for (int c = 0; c < kVectors; ++c) {
              const std::int64_t lane = k * kTile + i + c * kLanes<T>, row = k * kTile + j + r;
              const Vec<T> gap = load(x + lane) - y[row];
              sums[r][c] += kGeneral ? gap * metric[k] * (load(u + lane) - v[row]) : gap * gap;
            }
          }
        }
        KME_UNROLL for (int r = 0; r < kRows; ++r) {
          KME_UNROLL for (int c = 0; c < kVectors; ++c) {
            T* target = tile + (j + r) * kTile + i + c * kLanes<T>;
            store(target, first ? load(target) + sums[r][c] : sums[r][c]);
          }
        }
      }
    }
  }
}

// Plain squared distances of so few features that x stays in registers.
template <int kWidth, class T>
void narrow_distances(const T* __restrict x, const T* __restrict y, int rows, T* __restrict tile) {
  constexpr int kVectors = kWidth < 3 ? kRowVectors<T> : 3;
  for (int i = 0; i < kTile; i += kVectors * kLanes<T>) {
    KME_UNROLL_4 for (int j = 0; j < rows; ++j) {
      Vec<T> sums[kVectors];
      KME_UNROLL for (int k = 0; k < kWidth; ++k) {
        KME_UNROLL for (int c = 0; c < kVectors; ++c) {
          const Vec<T> gap = load(x + k * kTile + i + c * kLanes<T>) - y[k * kTile + j];
          sums[c] = k ? sums[c] + gap * gap : gap * gap;
        }
      }
      KME_UNROLL for (int c = 0; c < kVectors; ++c) store(tile + j * kTile + i + c * kLanes<T>, sums[c]);
    }
  }
}

template <class T>
void plain_distances(const T* x, const T* y, std::int64_t width, int rows, T* tile) {
  constexpr decltype(&narrow_distances<1, T>) kNarrow[] = {narrow_distances<1, T>, narrow_distances<2, T>,
                                                           narrow_distances<3, T>, narrow_distances<4, T>};
  if (width <= 4) return kNarrow[width - 1](x, y, rows, tile);
  exact_distances<false, T>(x, y, x, y, nullptr, width, rows, tile);
}

// Turns a tile of dot products into squared distances. Returns false if cancellation spoiled any.
template <class T>
bool expand_distances(const T* x_norms, const T* y_norms, int rows, T* tile) {
  Bits<T> sound = ~Bits<T>{};
  for (int j = 0; j < rows; ++j) {
    const T y_norm = y_norms[j];
    KME_UNROLL for (int i = 0; i < kTile; i += kLanes<T>) {
      const Vec<T> norms = load(x_norms + i) + y_norm, q = norms - T(2) * load(tile + j * kTile + i);
      sound &= Bits<T>(q - T(kCancellationThreshold) * norms >= 0);  // false for NaN and for overflow
      store(tile + j * kTile + i, q);
    }
  }
  for (int lane = 0; lane < kLanes<T>; ++lane) {
    if (!sound[lane]) return false;
  }
  return true;
}

// sums_i += sum over j of tile[j][i] (y_j - x_i)
template <class T>
void add_weighted_gaps(const T* tile, int rows, const T* x, const T* y, std::int64_t width, T* sums) {
  for (std::int64_t k = 0; k < width; ++k, x += kTile, y += kTile) {
    add_over_rows(rows, sums + k * kTile,
                  [=](int j, int i) { return load(tile + j * kTile + i) * (y[j] - load(x + i)); });
  }
}

// moments[k] += copies * sum over i and j of tile[j][i] (x_ik - y_jk) (u_ik - v_jk)
template <class T>
void add_moments(const T* tile, int rows, const T* x, const T* y, const T* u, const T* v, std::int64_t width,
                 int copies, double* moments) {
  for (std::int64_t k = 0; k < width; ++k, x += kTile, y += kTile, u += kTile, v += kTile) {
    moments[k] += copies * sum_entries<T>(rows, [=](int j, int i) {
                    return load(tile + j * kTile + i) * (y[j] - load(x + i)) * (v[j] - load(u + i));
                  });
  }
}
