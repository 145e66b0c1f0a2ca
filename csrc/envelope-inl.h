// Terms with shifts, whose factors may underflow where their product does not. Each decaying factor is split into
// exp(-decay) and a remainder of moderate size. The envelope is the one exponential of all decays and shifts.

// A zero weight may hide an entry far above the others of its row. Its envelope must stay finite.
template <class T>
constexpr T kLargestExponent = 0.92 * kExponentBias<T> * kLn2;

// Adds one component, over exp(-decay of the slowest one), which comes first and writes `decays`.
template <bool kSlope, bool kSlowest, class Shape, class T>
void add_remainder(const Shape shape, T weight, const T* q, T* decays, T* values, T* slopes, int size) {
  constexpr T kMax = std::numeric_limits<T>::max();  // both decays may have overflowed
  const Decay<T> relative(1, weight);
  for (int at = 0; at < size; at += Wide<T>::kSize) {
    Wide<T> argument = Wide<T>::from(q + at), decay = shape.decay_at(argument);
    if (kSlowest) decay.write(decays + at);
    Wide<T> tail = kSlowest ? Wide<T>::all(weight) : relative(decay - Wide<T>::from(decays + at).at_most(kMax));
    Component<T> part = shape.template with_tail<kSlope>(argument, decay, tail);
    part.template add<kSlope>(kSlowest, values + at, kSlope ? slopes + at : nullptr);
  }
}

template <class Shape, bool kSlope, class T>
void mix_remainders(const Profile& profile, double stretch, const T* q, T* decays, T* values, T* slopes, int size) {
  const std::size_t count = profile.rates.size();
  const std::size_t slowest = std::min_element(profile.rates.begin(), profile.rates.end()) - profile.rates.begin();
  for (std::size_t step = 0; step < count; ++step) {
    const double rate = profile.rates[(slowest + step) % count], weight = profile.weights[(slowest + step) % count];
    const Shape shape(profile, rate * stretch, weight, weight * rate);
    const auto add = step == 0 ? add_remainder<kSlope, true, Shape, T> : add_remainder<kSlope, false, Shape, T>;
    add(shape, weight, q, decays, values, slopes, size);
  }
}

// As evaluate_profile, with the values and slopes divided by exp(-decays).
template <class T>
void split_profile(const Profile& profile, double stretch, const T* q, T* decays, T* values, T* slopes, int rows) {
  const auto mix =
      profile.family == Family::kExp
          ? (slopes ? mix_remainders<ExpShape<T>, true, T> : mix_remainders<ExpShape<T>, false, T>)
      : profile.family == Family::kMatern
          ? (slopes ? mix_remainders<MaternShape<T>, true, T> : mix_remainders<MaternShape<T>, false, T>)
          : (slopes ? mix_remainders<LogPowerShape<T>, true, T> : mix_remainders<LogPowerShape<T>, false, T>);
  mix(profile, stretch, q, decays, values, slopes, rows * kTile);
}

template <class T>
class Envelope {
 public:
  Envelope(const Call& call, const Gradients& gradients, const Block& block, Scratch& scratch)
      : block_(block), gradients_(gradients), tile_(scratch.take<T>(kTileSize)) {
    sides_[0] = read_side(call, scratch, block.x, &Shift::x);
    sides_[1] = read_side(call, scratch, block.y, &Shift::y);
  }

  // A tile's exponents start with its shifts, lose the decays, and end with what rounding took from the shifts.
  // Without that, the rows of a normalised matrix would miss a sum of 1 by all of it.
  void start(int x_tile, int y_tile, int rows) {
    const T *x = sides_[0].shifts[x_tile], *y = sides_[1].shifts[y_tile];
    for (int j = 0; j < rows; ++j) {
      KME_UNROLL for (int i = 0; i < kTile; i += kLanes<T>) store(tile_ + j * kTile + i, -y[j] - load(x + i));
    }
  }

  void end(int x_tile, int y_tile, int rows) {
    if (block_.term->shifts.empty()) return;
    subtract_offsets(tile_, sides_[0].residues[x_tile], sides_[1].residues[y_tile], tile_, rows);
  }

  void subtract(const T* decays, T times, int rows) {
    for (int at = 0; at < rows * kTile; at += kLanes<T>)
      store(tile_ + at, load(tile_ + at) - times * load(decays + at));
  }

  // Raises each lane's peak to the logarithm of its largest entry, to within log 2, and takes it from the exponents.
  // `others` is the product of the remainders and of the factors that do not decay.
  void subtract_peaks(const T* others, int rows, T* peaks) {
    const Vec<T> lowest = splat(std::numeric_limits<T>::lowest());
    for (int i = 0; i < kTile; i += kLanes<T>) {
      Vec<T> highest[2] = {load(peaks + i), lowest};  // two chains, as one would wait for each comparison
      const auto raise = [&](Vec<T>& peak, int at) {
        const Vec<T> rest = load(others + at), size = load(tile_ + at) + binary_exponent<T>(rest) * T(kLn2);
        peak = -cap(rest > 0 ? -size : -lowest, -peak);
      };
      for (int j = 0; j < rows; j += 2) {
        raise(highest[0], j * kTile + i);
        raise(highest[1], std::min(j + 1, rows - 1) * kTile + i);
      }
      const Vec<T> peak = -cap(-highest[0], -highest[1]);
      store(peaks + i, peak);
      for (int at = i; at < rows * kTile; at += kTile) store(tile_ + at, load(tile_ + at) - peak);
    }
  }

  // Turns the exponents into the envelope, which is zero outside the region.
  const T* exponentiate(const Region& region) {
    const Decay<T> decay(1);
    for (int at = 0; at < region.rows * kTile; at += Wide<T>::kSize)
      decay(Wide<T>::from(tile_ + at).at_most(kLargestExponent<T>) * T(-1)).write(tile_ + at);
    zero_outside(region, tile_);
    return tile_;
  }

  const T* values() const { return tile_; }
  bool needs_sums(bool on_y) const { return bool(sides_[on_y].sums); }

  // The weights are the whole term.
  void add_gradient(bool on_y, const Oriented<T>& tile) {
    add_rows(tile.weights, tile.rows, sides_[on_y].sums[tile.own_tile]);
  }

  void commit(double scale) const {
    const double gain = block_.term->symmetric ? -2 * scale : -scale;  // each point is on both sides
    for (const Shift& shift : block_.term->shifts) {
      if (Totals* totals = gradients_[shift.x]) totals->add(block_.batch, block_.x, sides_[0].sums, gain);
      if (Totals* totals = gradients_[shift.y]) totals->add(block_.batch, block_.y, sides_[1].sums, gain);
    }
  }

 private:
  struct Side {
    Panels<T> shifts, residues, sums;
  };

  Side read_side(const Call& call, Scratch& scratch, const Span& span, int Shift::* role) const {
    Side side{zero_panels<T>(scratch, span, 1), zero_panels<T>(scratch, span, 1)};
    const std::vector<Shift>& shifts = block_.term->shifts;
    if (std::any_of(shifts.begin(), shifts.end(), [&](const Shift& shift) { return gradients_[shift.*role]; }))
      side.sums = zero_panels<T>(scratch, span, 1);
    for (std::int64_t i = 0, count = span.size(); i < count; ++i) {
      double total = 0;
      for (const Shift& shift : shifts) {
        const double own = *call.operands[shift.*role].row<const double>(block_.batch, span.first_point(0) + i);
        total += std::isinf(own) ? std::abs(own) : own;
      }
      side.shifts.data[i] = total;
      side.residues.data[i] = std::isinf(T(total)) ? 0 : total - T(total);
    }
    return side;
  }

  const Block& block_;
  const Gradients& gradients_;
  T* const tile_;
  Side sides_[2];
};
