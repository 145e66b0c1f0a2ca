// Profiles on a tile. A shape is one component: q -> (weight g(rate q), gain g'(rate q)).
// A shape that decays also gives both from its tail, which is weight exp(-decay_at(q)) or any multiple of that.

template <class T>
struct Component {
  Wide<T> value, slope;

  template <bool kSlope>
  KME_INLINE void add(bool first, T* values, T* slopes) const {
    if (first) {
      value.write(values);
      if (kSlope) slope.write(slopes);
    } else {
      (value + Wide<T>::from(values)).write(values);
      if (kSlope) (slope + Wide<T>::from(slopes)).write(slopes);
    }
  }
};

template <class T>
struct ExpShape {
  Decay<T> decay;
  T rate, slope_ratio;

  ExpShape(const Profile&, double rate, double weight, double gain)
      : decay(rate, weight), rate(rate), slope_ratio(-gain / weight) {}

  KME_INLINE Wide<T> decay_at(const Wide<T>& q) const { return q * rate; }

  template <bool kSlope>
  KME_INLINE Component<T> with_tail(const Wide<T>&, const Wide<T>&, const Wide<T>& tail) const {
    return {tail, tail * slope_ratio};
  }

  template <bool kSlope>
  KME_INLINE Component<T> at(const Wide<T>& q) const {
    return with_tail<kSlope>(q, q, decay(q));
  }
};

template <class T>
KME_INLINE Wide<T> times_power(Wide<T> value, const Wide<T>& base, int power) {
  for (int i = 0; i < power; ++i) value = value * base;
  return value;
}

// Whole and half powers, by multiplication.
template <class T>
struct PowerShape {
  T rate, offset, weight, gain;
  int whole;  // the power, rounded down
  bool half;

  PowerShape(const Profile& profile, double rate, double weight, double gain)
      : rate(rate),
        offset(profile.offset),
        weight(weight),
        gain(gain * profile.power),
        whole(std::floor(profile.power)),
        half(whole != profile.power) {}

  template <bool kSlope>
  KME_INLINE Component<T> at(const Wide<T>& q) const {
    Wide<T> base = q * rate + offset;
    if (half && whole < 0) base = base.at_most(std::numeric_limits<T>::max());  // or a far point gives inf times 0
    Wide<T> start = half ? base.sqrt() : Wide<T>::all(1);
    if (whole > 0) {
      Wide<T> lower = times_power(start, base, whole - 1);
      return {lower * base * weight, lower * gain};
    }
    if (whole == 0 && !kSlope) return {start * weight, start};
    Wide<T> inverse = base.inverse_or_zero(), value = times_power(start, inverse, -whole);
    return {value * weight, value * inverse * gain};
  }
};

// Any negative power of 1 + z.
template <class T>
struct LogPowerShape {
  Decay<T> decay;
  T rate, steepness, slope_ratio;

  LogPowerShape(const Profile& profile, double rate, double weight, double gain)
      : decay(-profile.power, weight),
        rate(rate),
        steepness(-profile.power),
        slope_ratio(gain * profile.power / weight) {}

  KME_INLINE Wide<T> decay_at(const Wide<T>& q) const { return log_one_plus(q * rate) * steepness; }

  template <bool kSlope>
  KME_INLINE Component<T> with_tail(const Wide<T>& q, const Wide<T>&, const Wide<T>& tail) const {
    return {tail, tail * slope_ratio / (q * rate + T(1))};
  }

  template <bool kSlope>
  KME_INLINE Component<T> at(const Wide<T>& q) const {
    return with_tail<kSlope>(q, q, decay(log_one_plus(q * rate)));
  }
};

template <class T>
struct MaternShape {
  const Profile& profile;
  Decay<T> decay;
  T rate, slope_ratio;

  MaternShape(const Profile& profile, double rate, double weight, double gain)
      : profile(profile), decay(1, weight), rate(rate), slope_ratio(-0.5 * gain / weight) {}

  KME_INLINE Wide<T> decay_at(const Wide<T>& q) const { return (q * rate).sqrt(); }

  // The limit keeps the polynomial finite. Beyond it, the decay's rounding outweighs the polynomial.
  template <bool kSlope>
  KME_INLINE Component<T> with_tail(const Wide<T>&, const Wide<T>& u, const Wide<T>& tail) const {
    return from_root<kSlope>(u.at_most(1 / std::numeric_limits<T>::epsilon()), tail);
  }

  template <bool kSlope>
  KME_INLINE Component<T> at(const Wide<T>& q) const {
    Wide<T> u = decay_at(q).at_most(decay.limit);
    return from_root<kSlope>(u, decay(u));
  }

  template <bool kSlope>
  KME_INLINE Component<T> from_root(const Wide<T>& u, const Wide<T>& tail) const {
    Wide<T> inverse = (kSlope ? profile.lower_matern : profile.matern).pole ? u.inverse_or_zero() : u;
    return {rational(profile.matern, tail, u, inverse),
            kSlope ? rational(profile.lower_matern, tail * slope_ratio, u, inverse) : tail};
  }

  static KME_INLINE Wide<T> rational(const MaternForm& form, Wide<T> value, const Wide<T>& u, const Wide<T>& inverse) {
    if (const int degree = form.polynomial.size() - 1; degree > 0) {
      Wide<T> sum = u + T(form.polynomial[degree - 1]);  // the leading coefficient is 1
      for (int i = degree - 2; i >= 0; --i) sum = sum.times_plus(u, T(form.polynomial[i]));
      value = value * sum;
    }
    return times_power(value, inverse, form.pole);
  }
};

template <bool kSlope, class Shape, class T>
void add_component(const Shape shape, const bool first, const T* q, T* values, T* slopes, int size) {
  for (int at = 0; at < size; at += Wide<T>::kSize) {
    Component<T> part = shape.template at<kSlope>(Wide<T>::from(q + at));
    part.template add<kSlope>(first, values + at, kSlope ? slopes + at : nullptr);
  }
}

template <class Shape, class T>
void mix_components(const Profile& profile, double stretch, const T* q, T* values, T* slopes, int size) {
  for (std::size_t s = 0; s < profile.rates.size(); ++s) {
    const double rate = profile.rates[s], weight = profile.weights[s];
    const Shape shape(profile, rate * stretch, weight, weight * rate);
    (slopes ? add_component<true, Shape, T> : add_component<false, Shape, T>)(shape, s == 0, q, values, slopes, size);
  }
}

// values = f(stretch q), and slopes = f'(stretch q) unless null, on the first `rows` rows of a tile.
template <class T>
void evaluate_profile(const Profile& profile, double stretch, const T* q, T* values, T* slopes, int rows) {
  const int size = rows * kTile;
  if (profile.family == Family::kExp) return mix_components<ExpShape<T>>(profile, stretch, q, values, slopes, size);
  if (profile.family == Family::kMatern)
    return mix_components<MaternShape<T>>(profile, stretch, q, values, slopes, size);
  // A large power would magnify the rounding of 1 + z.
  const bool by_logarithm = profile.offset == 1 && (profile.power < -4 || std::fmod(profile.power, 0.5) != 0);
  if (by_logarithm) return mix_components<LogPowerShape<T>>(profile, stretch, q, values, slopes, size);
  mix_components<PowerShape<T>>(profile, stretch, q, values, slopes, size);
}
