// Dot products by the instruction that multiplies pairs of bfloat16 numbers, exactly, and adds them in float32.
// A panel of pairs holds two features in each of its floats.

// Whether the points of a span are all bfloat16 numbers, whatever their dtype was. Other data fails at its first row.
template <class T>
bool holds_bfloat16(const Array& array, std::int64_t batch, const Span& span) {
  for (std::int64_t i = 0; i < span.size(); ++i) {
    const T* point = array.row<const T>(batch, span.first_point(0) + i);
    std::uint32_t seen = 0, bits;
    for (std::int64_t k = 0; k < array.width; ++k) std::memcpy(&bits, point + k, sizeof bits), seen |= bits;
    if (seen & 0xFFFF) return false;
  }
  return true;
}

template <class T>
double squared_norm(const T* values, std::int64_t count) {
  Vec<T> sums = {};
  std::int64_t k = 0;
  for (; k + kLanes<T> <= count; k += kLanes<T>) sums += load(values + k) * load(values + k);
  for (; k < count; ++k) sums[0] += values[k] * values[k];
  return sum_lanes<T>(sums);
}

#if KME_VECTOR_BYTES == 64
// AMD's processors issue the instruction as often as a multiply-add. Others have it at a lower rate.
template <class T>
bool pairs_pay(std::int64_t width) {
  return std::is_same_v<T, float> && width >= kLeastPairedWidth && __builtin_cpu_supports("avx512bf16") &&
         __builtin_cpu_is("amd");
}

struct PairMultiplyAdd : MultiplyAdd {
  template <class T>
  KME_INLINE Vec<T> operator()(Vec<T> sum, T left, Vec<T> right) const {
    if constexpr (std::is_same_v<T, float>)
      return _mm512_dpbf16_ps(sum, __m512bh(_mm512_set1_ps(left)), __m512bh(right));
    return sum;
  }
};

// Rounds to nearest. An odd last feature is paired with 0.
template <class T>
void pair_features(const T* panel, std::int64_t width, T* pairs) {
  if constexpr (std::is_same_v<T, float>) {
    for (std::int64_t k = 0; k < width; k += 2, panel += 2 * kTile, pairs += kTile) {
      KME_UNROLL for (int i = 0; i < kTile; i += kLanes<T>) {
        const Vec<T> second = k + 1 < width ? load(panel + kTile + i) : Vec<T>{};
        const Bits<T> low = Bits<T>(_mm512_cvtepu16_epi32(__m256i(_mm512_cvtneps_pbh(load(panel + i)))));
        const Bits<T> high = Bits<T>(_mm512_cvtepu16_epi32(__m256i(_mm512_cvtneps_pbh(second))));
        store(pairs + i, Vec<T>(low | high << 16));
      }
    }
  }
}
#else
template <class T>
constexpr bool pairs_pay(std::int64_t) {
  return false;
}

using PairMultiplyAdd = MultiplyAdd;

template <class T>
void pair_features(const T*, std::int64_t, T*) {}
#endif
