// Vectors of the target's width, through GCC and Clang vector extensions.

#define KME_INLINE inline __attribute__((always_inline))
#define KME_UNROLL _Pragma("GCC unroll 32")
#define KME_UNROLL_4 _Pragma("GCC unroll 4")

template <class T>
struct VectorTypes {
  using Bit = std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>;
  typedef T Values __attribute__((vector_size(KME_VECTOR_BYTES)));
  typedef T Unaligned __attribute__((vector_size(KME_VECTOR_BYTES), aligned(sizeof(T))));
  typedef Bit Bits __attribute__((vector_size(KME_VECTOR_BYTES)));
};
template <class T>
using Vec = typename VectorTypes<T>::Values;
template <class T>
using Bits = typename VectorTypes<T>::Bits;
template <class T>
constexpr int kLanes = KME_VECTOR_BYTES / sizeof(T);

template <class T>
KME_INLINE Vec<T> load(const T* source) {
  return *reinterpret_cast<const typename VectorTypes<T>::Unaligned*>(source);
}

template <class T>
KME_INLINE void store(T* target, Vec<T> values) {
  *reinterpret_cast<typename VectorTypes<T>::Unaligned*>(target) = values;
}

template <class T>
KME_INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};
}

template <class T>
KME_INLINE double sum_lanes(Vec<T> values) {
  double total = 0;
  KME_UNROLL for (int lane = 0; lane < kLanes<T>; ++lane) total += values[lane];
  return total;
}

// The two operations that have no operator. cap(limit, x) is min(limit, x), and keeps a NaN in x.
#if defined(KME_X86)
KME_INLINE Vec<float> root(Vec<float> x) { return KME_X86(sqrt_ps)(x); }
KME_INLINE Vec<double> root(Vec<double> x) { return KME_X86(sqrt_pd)(x); }
KME_INLINE Vec<float> cap(Vec<float> limit, Vec<float> x) { return KME_X86(min_ps)(limit, x); }
KME_INLINE Vec<double> cap(Vec<double> limit, Vec<double> x) { return KME_X86(min_pd)(limit, x); }
#else
template <class V>
KME_INLINE V root(V x) {
  KME_UNROLL for (std::size_t lane = 0; lane < sizeof x / sizeof x[0]; ++lane) x[lane] = std::sqrt(x[lane]);
  return x;
}
template <class V>
KME_INLINE V cap(V limit, V x) {
  return limit < x ? limit : x;
}
#endif

// Several vectors in step. A polynomial is one long dependency chain; interleaving a few fills the pipes.
// Do not declare local ones const: GCC would then keep them in memory.
template <class T>
struct Wide {
  static constexpr int kVectors = 4, kSize = kVectors * kLanes<T>;
  Vec<T> part[kVectors];

#define KME_EACH(expression)                                                          \
  Wide<T> result;                                                                     \
  KME_UNROLL for (int i = 0; i < Wide<T>::kVectors; ++i) result.part[i] = expression; \
  return result
#define KME_OPERATOR(op)                                                                       \
  KME_INLINE Wide operator op(const Wide& other) const { KME_EACH(part[i] op other.part[i]); } \
  KME_INLINE Wide operator op(T other) const { KME_EACH(part[i] op other); }

  KME_OPERATOR(+)
  KME_OPERATOR(-)
  KME_OPERATOR(*)
  KME_OPERATOR(/)

  static KME_INLINE Wide all(T value) { KME_EACH(splat(value)); }
  static KME_INLINE Wide from(const T* source) { KME_EACH(load(source + i * kLanes<T>)); }
  KME_INLINE void write(T* target) const {
    KME_UNROLL for (int i = 0; i < kVectors; ++i) store(target + i * kLanes<T>, part[i]);
  }

  KME_INLINE Wide times_plus(const Wide& factor, T addend) const { KME_EACH(part[i] * factor.part[i] + addend); }
  KME_INLINE Wide sqrt() const { KME_EACH(root(part[i])); }
  KME_INLINE Wide at_most(T limit) const { KME_EACH(cap(splat(limit), part[i])); }
  KME_INLINE Wide inverse_or_zero() const { KME_EACH(Vec<T>(Bits<T>(T(1) / part[i]) & Bits<T>(part[i] != 0))); }
};

// Transposing a square of kLanes vectors: interleave within 128-bit groups, then exchange whole groups.
template <class T, int kStep, int kHigh, std::size_t... kLane>
KME_INLINE Vec<T> mix(Vec<T> a, Vec<T> b, std::index_sequence<kLane...>) {
  constexpr int kGroup = 16 / sizeof(T), kAll = kLanes<T>;
#define KME_SOURCE                                                                                   \
  (kStep == 0 ? kLane / kGroup * kGroup + kLane % kGroup / 2 + kHigh * kGroup / 2 + kLane % 2 * kAll \
              : (kLane & kStep ? kAll + kLane - kStep : kLane) + kHigh * kStep)
#if defined(__clang__)
  return __builtin_shufflevector(a, b, KME_SOURCE...);
#else
  return __builtin_shuffle(a, b, Bits<T>{KME_SOURCE...});
#endif
}

template <class T, int kStep>
KME_INLINE void exchange_groups(Vec<T>* rows) {
  if constexpr (kStep < kLanes<T>) {
    constexpr auto lanes = std::make_index_sequence<kLanes<T>>();
    KME_UNROLL for (int i = 0; i < kLanes<T>; ++i) {
      if (i & kStep) continue;
      const Vec<T> a = rows[i], b = rows[i + kStep];
      rows[i] = mix<T, kStep, 0>(a, b, lanes);
      rows[i + kStep] = mix<T, kStep, 1>(a, b, lanes);
    }
    exchange_groups<T, 2 * kStep>(rows);
  }
}

template <class T>
KME_INLINE void transpose_square(const T* source, std::int64_t stride, T* target, std::int64_t target_stride) {
  constexpr int kGroup = 16 / sizeof(T);
  constexpr auto lanes = std::make_index_sequence<kLanes<T>>();
  Vec<T> rows[kLanes<T>], mixed[kLanes<T>];
  KME_UNROLL for (int i = 0; i < kLanes<T>; ++i) rows[i] = load(source + i * stride);
  KME_UNROLL for (int round = 0; round < kGroup / 2; ++round) {
    KME_UNROLL for (int i = 0; i < kLanes<T>; i += 2) {
      const int a = i / kGroup * kGroup + i % kGroup / 2, b = a + kGroup / 2;
      mixed[i] = mix<T, 0, 0>(rows[a], rows[b], lanes);
      mixed[i + 1] = mix<T, 0, 1>(rows[a], rows[b], lanes);
    }
    KME_UNROLL for (int i = 0; i < kLanes<T>; ++i) rows[i] = mixed[i];
  }
  exchange_groups<T, kGroup>(rows);
  KME_UNROLL for (int i = 0; i < kLanes<T>; ++i) store(target + i * target_stride, rows[i]);
}
