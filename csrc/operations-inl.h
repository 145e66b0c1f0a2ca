// The operations of a formula, over the whole range of their arguments.

template <class T>
KME_INLINE Vec<T> magnitude(Vec<T> x) {
  return Vec<T>(Bits<T>(x) & ~Bits<T>(splat(T(-0.0))));
}

template <class T>
KME_INLINE Vec<T> with_sign_of(Vec<T> size, Vec<T> x) {
  return Vec<T>(Bits<T>(size) | (Bits<T>(x) & Bits<T>(splat(T(-0.0)))));
}

template <class T>
struct Operations {
  using W = Wide<T>;
  static constexpr T kInfinity = std::numeric_limits<T>::infinity(), kNan = std::numeric_limits<T>::quiet_NaN();

  template <Operation kOperation>
  static KME_INLINE W apply(const W& a, const W& b, const W& c) {
    using O = Operation;
    [[maybe_unused]] const Vec<T> zero = {}, one = splat(T(1));
    if constexpr (kOperation == O::copy) return b;
    if constexpr (kOperation == O::add) return a + b;
    if constexpr (kOperation == O::subtract) return a - b;
    if constexpr (kOperation == O::multiply) return a * b;
    if constexpr (kOperation == O::multiply_add) return a * b + c;
    if constexpr (kOperation == O::sqrt) return a.sqrt();
    if constexpr (kOperation == O::rsqrt) return a.sqrt().inverse_or_zero();
    if constexpr (kOperation == O::reciprocal) return W::all(1) / a;
    if constexpr (kOperation == O::exp) return exp(a);
    if constexpr (kOperation == O::log) return log(a, a - T(1));
    if constexpr (kOperation == O::log1p) return log(a + T(1), a);
    if constexpr (kOperation == O::atan) return atan(a);
    if constexpr (kOperation == O::tanh) return tanh(a);
    if constexpr (kOperation == O::sin || kOperation == O::cos) {
      auto [sine, cosine] = half_angle(a * T(0.5 / kPi));
      return kOperation == O::sin ? sine * cosine * T(2) : (sine * T(-2)).times_plus(sine, 1);
    }
#define KME_LANEWISE(name, expression)   \
  if constexpr (kOperation == O::name) { \
    KME_EACH((expression));              \
  }
    KME_LANEWISE(negate, -a.part[i])
    KME_LANEWISE(abs, magnitude<T>(a.part[i]))
    KME_LANEWISE(add_abs, magnitude<T>(a.part[i]) + b.part[i])
    KME_LANEWISE(sign, a.part[i] != 0 ? with_sign_of<T>(one, a.part[i]) : zero)
    KME_LANEWISE(maximum, a.part[i] != a.part[i] ? a.part[i] : -cap(-a.part[i], -b.part[i]))
    KME_LANEWISE(less, a.part[i] < b.part[i] ? one : zero)
    KME_LANEWISE(equal, a.part[i] == b.part[i] ? one : zero)
    KME_LANEWISE(where, a.part[i] != 0 ? b.part[i] : c.part[i])
    __builtin_unreachable();
  }

 private:
  // `low` where x is below the limit or NaN, else `high`.
  static KME_INLINE W below(const W& x, T limit, const W& low, const W& high) {
    KME_EACH(x.part[i] >= limit ? high.part[i] : low.part[i]);
  }
  static KME_INLINE W odd(const W& size, const W& x) { KME_EACH(with_sign_of<T>(size.part[i], x.part[i])); }

  static KME_INLINE W exp(const W& x) {
    return below(x, (kExponentBias<T> + 0.49) * kLn2, Decay<T>(1)(x * T(-1)), W::all(kInfinity));
  }

  // Of x, which is 1 + z. Below 1 it is minus the logarithm of 1 / x.
  static KME_INLINE W log(const W& x, const W& z) {
    W size = log_one_plus(below(z, 0, z * T(-1) / x, z)), finite = below(z, 0, size * T(-1), size);
    W positive = below(x, kInfinity, finite, x);
    KME_EACH(x.part[i] > 0 ? positive.part[i] : x.part[i] == 0 ? splat(-kInfinity) : splat(kNan));
  }

  // Above 1 it is the complement of that of the inverse. Halving the angle twice leaves a short series.
  static KME_INLINE W atan(const W& x) {
    constexpr auto kSeries = twice_atanh_series<T, sizeof(T) == 4 ? 6 : 12>();
    W size = apply<Operation::abs>(x, x, x), t = below(size, 1, size, W::all(1) / size);
    KME_UNROLL for (int round = 0; round < 2; ++round) t = t / (t.times_plus(t, 1).sqrt() + T(1));
    W angle = polynomial(t * t * T(-1), kSeries) * t * T(2);
    return odd(below(size, 1, angle, W::all(kPi / 2) - angle), x);
  }

  // Near 0, where 1 - exp(-2 x) would cancel, it is the ratio of two series.
  static KME_INLINE W tanh(const W& x) {
    constexpr std::size_t kTerms = sizeof(T) == 4 ? 4 : 8;
    constexpr auto kSinh = taylor<T, kTerms>(1, 1, 2, 1), kCosh = taylor<T, kTerms>(1, 0, 2, 1);
    W size = apply<Operation::abs>(x, x, x), square = size * size, tail = Decay<T>(2)(size);
    W above = below(size, 0.3, polynomial(square, kSinh) * size, W::all(1) - tail);
    return odd(above / below(size, 0.3, polynomial(square, kCosh), tail + T(1)), x);
  }
};
