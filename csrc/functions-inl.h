// exp, log, sin and cos, each accurate to about one rounding, and NaN for NaN.

constexpr double kLn2 = 0.693147180559945309, kPi = 3.14159265358979324;

template <class T>
constexpr int kMantissaBits = std::numeric_limits<T>::digits - 1;
template <class T>
constexpr int kExponentBias = std::numeric_limits<T>::max_exponent - 1;
// Adding this rounds to a whole number, and leaves that number in the low bits.
template <class T>
constexpr T kRounder = T(3ULL << (kMantissaBits<T> - 1));

template <class T, std::size_t kCount>
KME_INLINE Wide<T> polynomial(const Wide<T>& x, const std::array<T, kCount>& coefficients) {
  Wide<T> value = Wide<T>::all(coefficients[kCount - 1]);
  KME_UNROLL for (int i = kCount - 2; i >= 0; --i) value = value.times_plus(x, coefficients[i]);
  return value;
}

// The Taylor coefficients sign^i scale^k / k! for k = first, first + step, ...
template <class T, std::size_t kCount>
constexpr std::array<T, kCount> taylor(double scale, int first, int step, double sign) {
  std::array<T, kCount> coefficients{};
  double term = 1;
  for (int k = 0, i = 0; i < int(kCount); term *= scale / ++k) {
    if (k == first + i * step) coefficients[i++] = T(term), term *= sign;
  }
  return coefficients;
}

// 2^f on [-1/2, 1/2], exactly 1 at 0. The float32 one is a minimax fit, within 9.2e-8.
template <class T>
constexpr auto kExp2 = taylor<T, 13>(kLn2, 0, 1, 1);
template <>
constexpr std::array<float, 6> kExp2<float> = {
    1, 0.6931469776f, 0.2402224209f, 0.05550733737f, 0.00967151264f, 0.00132647291f};

// q -> weight * exp(-rate q) short of overflow. Underflow gives exactly 0.
template <class T>
struct Decay {
  T slope, limit;
  std::remove_const_t<decltype(kExp2<T>)> coefficients = kExp2<T>;

  explicit Decay(double rate, double weight = 1) : slope(-rate / kLn2), limit(kExponentBias<T> * kLn2 / rate) {
    for (T& coefficient : coefficients) coefficient *= weight;
  }

  KME_INLINE Wide<T> operator()(const Wide<T>& argument) const {
    constexpr T kShift = kRounder<T> + kExponentBias<T>;
    Wide<T> q = argument.at_most(limit), rounded = q.times_plus(Wide<T>::all(slope), kShift);
    Wide<T> whole = rounded - kShift;
    return polynomial(fraction(q, whole), coefficients) * power_of_two(rounded);
  }

 private:
  KME_INLINE Wide<T> fraction(const Wide<T>& q, const Wide<T>& whole) const {
    KME_EACH(q.part[i] * slope - whole.part[i]);
  }
  static KME_INLINE Wide<T> power_of_two(const Wide<T>& rounded) {
    KME_EACH(Vec<T>(Bits<T>(rounded.part[i]) << kMantissaBits<T>));
  }
};

template <class T>
KME_INLINE Vec<T> binary_exponent(Vec<T> x) {
  return Vec<T>(Bits<T>(x) >> kMantissaBits<T> | Bits<T>(splat(kRounder<T>))) - (kRounder<T> + kExponentBias<T>);
}

template <class T>
KME_INLINE Wide<T> binary_exponent(const Wide<T>& x) {
  KME_EACH(binary_exponent<T>(x.part[i]));
}

template <class T>
KME_INLINE Wide<T> power_of_two_below(const Wide<T>& x) {
  KME_EACH(Vec<T>(Bits<T>(x.part[i]) >> kMantissaBits<T> << kMantissaBits<T>));
}

template <class T, std::size_t kCount>
constexpr std::array<T, kCount> twice_atanh_series() {
  std::array<T, kCount> coefficients{};
  for (std::size_t i = 0; i < kCount; ++i) coefficients[i] = T(2.0 / (2 * i + 1));
  return coefficients;
}

// log(1 + z) for z >= 0. With 1 + z = m 2^e and m near 1, log m = 2 atanh((m - 1) / (m + 1)).
template <class T>
KME_INLINE Wide<T> log_one_plus(const Wide<T>& argument) {
  constexpr auto kSeries = twice_atanh_series<T, sizeof(T) == 4 ? 5 : 11>();
  Wide<T> z = argument.at_most(std::numeric_limits<T>::max() / 4), stretched = (z + T(1)) * T(1.4142135623730951);
  Wide<T> power = power_of_two_below(stretched);
  Wide<T> ratio = (z - (power - T(1))) / (z + (power + T(1)));  // 1 + z is never rounded when e = 0
  return polynomial(ratio * ratio, kSeries) * ratio + binary_exponent(stretched) * T(kLn2);
}

// sin(pi t) and cos(pi t), up to a common sign: all that the double-angle formulas need.
template <class T>
KME_INLINE std::pair<Wide<T>, Wide<T>> half_angle(const Wide<T>& turns) {
  constexpr auto kSine = taylor<T, sizeof(T) == 4 ? 6 : 11>(kPi, 1, 2, -1);
  constexpr auto kCosine = taylor<T, sizeof(T) == 4 ? 7 : 11>(kPi, 0, 2, -1);
  Wide<T> t = turns - ((turns + kRounder<T>)-kRounder<T>), square = t * t;
  return {polynomial(square, kSine) * t, polynomial(square, kCosine)};
}
