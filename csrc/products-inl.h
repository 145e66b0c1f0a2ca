// Register-blocked matrix products between panels and tiles.

// The accumulators of one block: all but a few of the 16 or 32 vector registers.
constexpr int kBlockRows = KME_VECTOR_BYTES == 64 ? 8 : 6, kBlockVectors = KME_VECTOR_BYTES == 64 ? 3 : 2;
// Features per pass: two panels of this depth and a tile stay in L1, and float32 sums stay short.
constexpr int kDepth = 64;

// Beyond this width, the panels of a row of tiles no longer stay in L2.
constexpr int kCachedWidth = 512;

// One step of a product along its depth.
struct MultiplyAdd {
  template <class T>
  KME_INLINE Vec<T> operator()(Vec<T> sum, T left, Vec<T> right) const {
    return sum + left * right;
  }
  KME_INLINE void advance() {}
};

// A pass reads all of its two panels in its first sixth. This fetches those of the next pass evenly over this one.
template <class Step, class T>
struct Prefetching : Step {
  const T *x, *y;

  KME_INLINE void advance() {
    constexpr int kStride = kBlockRows * kBlockVectors * kLanes<T> / kTile;
    __builtin_prefetch(x += kStride, 0, 2);
    __builtin_prefetch(y += kStride, 0, 2);
  }
};

// c[r][lanes] (+)= sum over k of a[r * kRowStep + k * kDepthStep] * b[k][lanes], on rows [first, last).
// Whole blocks beyond the first `lanes` are left alone.
template <int kRows, int kVectors, int kRowStep, int kDepthStep, class T, class Step = MultiplyAdd>
KME_INLINE void multiply_blocks(const T* a, const T* b, int depth, int lanes, bool add, T* c, std::int64_t first,
                                std::int64_t last, Step step = {}) {
  for (std::int64_t row = first; row < last; row += kRows) {
    for (int lane = 0; lane < lanes; lane += kVectors * kLanes<T>) {
      Vec<T> sums[kRows][kVectors] = {};
      const T *left = a + row * kRowStep, *right = b + lane;
      KME_UNROLL_4 for (int k = 0; k < depth; ++k, left += kDepthStep, right += kTile) {
        step.advance();
        KME_UNROLL for (int r = 0; r < kRows; ++r) {
          KME_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] =
              step(sums[r][v], left[r * kRowStep], load(right + v * kLanes<T>));
        }
      }
      KME_UNROLL for (int r = 0; r < kRows; ++r) {
        KME_UNROLL for (int v = 0; v < kVectors; ++v) {
          T* target = c + (row + r) * kTile + lane + v * kLanes<T>;
          store(target, add ? load(target) + sums[r][v] : sums[r][v]);
        }
      }
    }
  }
}

// tile[j][i] = x_i . y_j
template <class Step = MultiplyAdd, class T>
void dot_products(const T* x, const T* y, std::int64_t width, int lanes, int rows, T* tile) {
  if (lanes < kTile) std::fill_n(tile, rows * kTile, T(0));
  for (std::int64_t k = 0; k < width; k += kDepth) {
    const int depth = std::min<std::int64_t>(kDepth, width - k);
    const T *left = y + k * kTile, *right = x + k * kTile;
    // Narrower vectors leave no load slot to spare.
    if (KME_VECTOR_BYTES == 64 && width > kCachedWidth && k + 2 * kDepth <= width) {
      const Prefetching<Step, T> step{{}, right + kDepth * kTile, left + kDepth * kTile};
      multiply_blocks<kBlockRows, kBlockVectors, 1, kTile>(left, right, depth, lanes, k > 0, tile, 0, rows, step);
    } else {
      multiply_blocks<kBlockRows, kBlockVectors, 1, kTile>(left, right, depth, lanes, k > 0, tile, 0, rows, Step{});
    }
  }
}

// sums_i += sum over j of tile[j][i] y_j
template <class T>
void add_weighted_points(const T* tile, int lanes, int rows, const T* y, std::int64_t width, T* sums) {
  const std::int64_t blocked = width / kBlockRows * kBlockRows, paired = width / 2 * 2;
  multiply_blocks<kBlockRows, kBlockVectors, kTile, 1>(y, tile, rows, lanes, true, sums, 0, blocked);
  multiply_blocks<2, kBlockVectors == 2 ? 6 : 3, kTile, 1>(y, tile, rows, lanes, true, sums, blocked, paired);
  multiply_blocks<1, kRowVectors<T>, kTile, 1>(y, tile, rows, lanes, true, sums, paired, width);
}
