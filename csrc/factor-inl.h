// One factor on one block: its packed operands, its current tile, and its private gradient sums.

// Up to this width, differences are about as fast as a matrix product, and cancellation is frequent.
constexpr int kNarrowWidth = 12;
constexpr int kCentreRows = 16;

template <class T>
class FactorBlock {
 public:
  // The current tile, zero outside its region. The slopes are f' up to a constant; null ones are all 1.
  const T *values, *slopes;
  std::optional<FormulaBlock<T>> formula;  // which keeps its own operands and gradients

  // A factor that decays leaves that part to the envelope, if there is one.
  FactorBlock(const Factor& factor, const Call& call, const Gradients& gradients, const Block& block, Scratch& scratch,
              Envelope<T>* envelope)
      : factor_(factor),
        envelope_(factor.decays ? envelope : nullptr),
        block_(block),
        operand_(call.operands[factor.x]),
        width_(factor.argument == Argument::kMatrix || factor.formula ? 0 : operand_.width),
        metric_gradient_(gradients[factor.metric]) {
    if (factor.formula) formula.emplace(*factor.formula, call, gradients, block, scratch);
    read_metric(call, scratch);
    x_ = read_side(call, gradients, scratch, block.x, factor.x, factor.u, factor.x_offset);
    y_ = block.has_one_side() ? x_ : read_side(call, gradients, scratch, block.y, factor.y, factor.v, factor.y_offset);
    const bool may_pair = pairs_pay<T>(width_) && !general_, is_exact = may_pair && is_bfloat16(call);
    bool is_moved = false;
    if (factor.argument == Argument::kDistance && width_ > kNarrowWidth) is_moved = centre(scratch, is_exact);
    // An envelope would magnify the rounding by its exponents.
    if ((is_exact && !is_moved) || (may_pair && call.may_round && !envelope)) {
      x_.pairs = paired(x_, scratch);
      y_.pairs = block.has_one_side() ? x_.pairs : paired(y_, scratch);
    }
    if (metric_gradient_) moments_ = scratch.take_zeros<double>(width_);

    const Profile& profile = factor.profile;
    const bool single = profile.rates.size() == 1;
    identity_ = single && profile.family == Family::kPower && profile.power == 1 && profile.offset == 0 &&
                profile.weights[0] == 1 && profile.rates[0] == 1 && stretch_ == 1;
    own_slope_ = single && profile.family == Family::kExp;
    // Each step overwrites the tile of the step before, where it can, to stay in L1.
    q_ = scratch.take<T>(kTileSize);
    raw_ = identity_ || (single && !metric_gradient_) ? q_ : scratch.take<T>(kTileSize);
    slopes_ = needs_slopes() && !identity_ && !own_slope_ ? scratch.take<T>(kTileSize) : nullptr;
    values_ = x_.offsets && (needs_slopes() || identity_) ? scratch.take<T>(kTileSize) : raw_;
    spare_ = scratch.take<T>(kTileSize);
    values = values_;
    slopes = own_slope_ ? raw_ : slopes_;
  }

  int repeats() const { return factor_.repeats; }
  bool needs_slopes() const { return x_.needs_slopes() || y_.needs_slopes() || metric_gradient_; }
  bool needs_slopes(bool on_y) const { return (on_y ? y_ : x_).needs_slopes(); }
  bool needs_offset_sums(bool on_y) const { return bool((on_y ? y_ : x_).offset_sums); }

  void evaluate(int x_tile, int y_tile, const Region& region) {
    fill_argument(x_tile, y_tile, region.lanes, region.rows);
    if (envelope_) {
      split_profile(factor_.profile, stretch_, q_, spare_, raw_, slopes_, region.rows);
      envelope_->subtract(spare_, factor_.repeats, region.rows);
    } else if (!identity_) {
      evaluate_profile(factor_.profile, stretch_, q_, raw_, slopes_, region.rows);
    }
    if (x_.offsets) subtract_offsets(raw_, x_.offsets[x_tile], y_.offsets[y_tile], values_, region.rows);
    zero_outside(region, values_);
    if (slopes && slopes != values) zero_outside(region, own_slope_ ? raw_ : slopes_);
  }

  // The weights are the slopes times the other factors.
  void add_point_gradients(bool on_y, const Oriented<T>& tile) {
    const Side &own = on_y ? y_ : x_, &other = on_y ? x_ : y_;
    const auto [weights, lanes, rows, i, j] = tile;
    if (factor_.argument == Argument::kDot) {
      add_weighted_points(weights, lanes, rows, other.points[j], width_, own.point_sums[i]);
    } else if (expanded_) {
      const T* apart = meets_itself_ ? without_diagonal(weights, rows, spare_) : weights;
      add_weighted_points(apart, lanes, rows, other.centred[j], width_, own.point_sums[i]);
      add_rows(apart, rows, own.weight_sums[i]);
    } else {
      if (own.point_sums)
        add_weighted_gaps(weights, rows, own.partners[i], other.partners[j], width_, own.point_sums[i]);
      if (own.partner_sums)
        add_weighted_gaps(weights, rows, own.points[i], other.points[j], width_, own.partner_sums[i]);
    }
  }

  void add_metric_gradient(const Oriented<T>& tile, int copies) {
    const auto [weights, lanes, rows, i, j] = tile;
    if (!metric_gradient_) return;
    if (!general_) {
      moments_[0] += copies * dot_with_distances(weights, q_, rows);
    } else {
      add_moments(weights, rows, x_.points[i], y_.points[j], x_.partners[i], y_.partners[j], width_, copies, moments_);
    }
  }

  // The weights are the other factors.
  void add_offset_gradient(bool on_y, const Oriented<T>& tile) {
    add_rows(tile.weights, tile.rows, (on_y ? y_ : x_).offset_sums[tile.own_tile]);
  }

  void finish() {
    finish_side(x_);
    if (!block_.has_one_side()) finish_side(y_);
  }

  void commit(double scale) const {
    const double sloped = own_slope_ ? -scale * factor_.profile.rates[0] : scale;
    if (formula) formula->commit(scale);
    commit_side(x_, scale, sloped);
    if (!block_.has_one_side()) commit_side(y_, scale, sloped);
    for (std::int64_t k = 0; metric_gradient_ && k < width_; ++k) {
      metric_gradient_->add(block_.batch, per_feature_ ? k : 0, sloped * moments_[k]);
    }
  }

 private:
  struct Side {
    Span span;
    LazyPanels<T> points, partners, offsets;  // the partners are u or v; of a distance, the points again
    Panels<T> centred, scaled, norms;         // for the expansion; scaled is centred times the metric
    Panels<T> pairs;                          // the centred points, or those of a dot product, in bfloat16
    Panels<T> point_sums, partner_sums, offset_sums, weight_sums;
    Totals *point_totals, *partner_totals, *offset_totals;

    bool needs_slopes() const { return point_sums || partner_sums; }
  };

  // A scalar metric of a distance moves into the profile's rates, which saves a multiplication per feature.
  void read_metric(const Call& call, Scratch& scratch) {
    const Array* given = factor_.metric == kAbsent ? nullptr : &call.operands[factor_.metric];
    per_feature_ = given && given->width > 1;
    general_ = per_feature_ || factor_.argument == Argument::kCross;
    metric_ = scratch.take<T>(width_);
    for (std::int64_t k = 0; k < width_; ++k)
      metric_[k] = given ? T(given->row<const double>(block_.batch)[per_feature_ ? k : 0]) : 1;
    stretch_ = general_ || !given ? 1 : metric_[0];
  }

  Side read_side(const Call& call, const Gradients& gradients, Scratch& scratch, const Span& span, int point,
                 int partner, int offset) const {
    Side side{span};
    if (factor_.argument == Argument::kMatrix) return side;
    if (offset != kAbsent) side.offsets = LazyPanels<T>(scratch, call.operands[offset], block_.batch, span);
    if ((side.offset_totals = gradients[offset])) side.offset_sums = zero_panels<T>(scratch, span, 1);
    if (formula) return side;
    side.partners = side.points = LazyPanels<T>(scratch, call.operands[point], block_.batch, span);
    if (partner != kAbsent) side.partners = LazyPanels<T>(scratch, call.operands[partner], block_.batch, span);
    if ((side.point_totals = gradients[point])) side.point_sums = zero_panels<T>(scratch, span, width_);
    if ((side.partner_totals = gradients[partner])) side.partner_sums = zero_panels<T>(scratch, span, width_);
    return side;
  }

  // Moves both sides by the mean of the first few points of x, which keeps the norms near the distances. Returns
  // whether it did: bfloat16 points would no longer be so, and stay unless that mean has half their squared norm.
  bool centre(Scratch& scratch, bool is_exact) {
    const T* first_rows = operand_.row<const T>(block_.batch, block_.x.first_point(0));
    T* middle = scratch.take<T>(width_);
    const int count = std::min(x_.span.count(0), kCentreRows);
    std::fill_n(middle, width_, T(0));
    for (int i = 0; i < count; ++i) {
      for (std::int64_t k = 0; k < width_; ++k) middle[k] += first_rows[i * width_ + k] * (T(1) / count);
    }
    const bool stays = is_exact && 2 * count * squared_norm(middle, width_) < squared_norm(first_rows, count * width_);
    if (stays) std::fill_n(middle, width_, T(0));
    x_ = centred(x_, middle, scratch);
    y_ = block_.has_one_side() ? x_ : centred(y_, middle, scratch);
    return !stays;
  }

  bool is_bfloat16(const Call& call) const {
    return holds_bfloat16<T>(operand_, block_.batch, block_.x) &&
           (block_.has_one_side() || holds_bfloat16<T>(call.operands[factor_.y], block_.batch, block_.y));
  }

  Panels<T> paired(const Side& side, Scratch& scratch) const {
    const Panels<T> pairs = blank_panels<T>(scratch, side.span, ceil_div(width_, 2));
    for (int tile = 0; tile < side.span.tiles; ++tile)
      pair_features(side.centred ? side.centred[tile] : side.points[tile], width_, pairs[tile]);
    return pairs;
  }

  void fill_dot_products(int i, int j, int lanes, int rows) {
    if (x_.pairs) return dot_products<PairMultiplyAdd>(x_.pairs[i], y_.pairs[j], x_.pairs.width, lanes, rows, q_);
    if (x_.centred) return dot_products(x_.scaled[i], y_.centred[j], width_, lanes, rows, q_);
    dot_products(x_.points[i], y_.points[j], width_, lanes, rows, q_);
  }

  Side centred(Side side, const T* middle, Scratch& scratch) const {
    side.scaled = side.centred = blank_panels<T>(scratch, side.span, width_);
    if (per_feature_) side.scaled = blank_panels<T>(scratch, side.span, width_);
    side.norms = zero_panels<T>(scratch, side.span, 1);
    if (side.point_sums) side.weight_sums = zero_panels<T>(scratch, side.span, 1);
    for (int tile = 0; tile < side.span.tiles; ++tile) {
      side.points.pack_into(tile, side.centred[tile]);
      for (std::int64_t k = 0; k < width_; k += kDepth) centre_features(side, tile, k, middle);
    }
    return side;
  }

  void centre_features(const Side& side, int tile, std::int64_t first, const T* middle) const {
    const T* metric = per_feature_ ? metric_ + first : nullptr;
    T *centred = side.centred[tile] + first * kTile, *scaled = side.scaled[tile] + first * kTile;
    add_over_rows(std::min<std::int64_t>(kDepth, width_ - first), side.norms[tile], [=](int k, int i) {
      const Vec<T> moved = load(centred + k * kTile + i) - middle[first + k];
      store(centred + k * kTile + i, moved);
      if (!metric) return moved * moved;
      store(scaled + k * kTile + i, moved * metric[k]);
      return moved * metric[k] * moved;
    });
  }

  void fill_argument(int i, int j, int lanes, int rows) {
    if (formula) return formula->evaluate(i, j, rows, q_);
    if (factor_.argument == Argument::kMatrix) {
      const T* corner = operand_.row<const T>(block_.batch, x_.span.first_point(i)) + y_.span.first_point(j);
      return pack_panel(corner, lanes, rows, operand_.width, q_);
    }
    if (factor_.argument == Argument::kDot) return fill_dot_products(i, j, lanes, rows);
    // A point's distance from itself is known, and must not be expanded.
    meets_itself_ = factor_.x == factor_.y && x_.span.first + i == y_.span.first + j;
    expanded_ = x_.centred && patience_ > 0;
    if (expanded_) {
      fill_dot_products(i, j, lanes, rows);
      if (meets_itself_) zero_diagonal(q_, rows);
      expanded_ = expand_distances(x_.norms[i], y_.norms[j], rows, q_);
      if (meets_itself_) zero_diagonal(q_, rows);
      patience_ += expanded_ ? 1 : -2;
    }
    if (expanded_) return;
    if (!general_) return plain_distances(x_.points[i], y_.points[j], width_, rows, q_);
    exact_distances<true>(x_.points[i], y_.points[j], x_.partners[i], y_.partners[j], metric_, width_, rows, q_);
  }

  // Completes sum_j w_ij (y_j - x_i) for the expanded tiles, which added only the y_j.
  void finish_side(const Side& side) const {
    for (int tile = 0; side.weight_sums && tile < side.span.tiles; ++tile) {
      T* sums = side.point_sums[tile];
      const T *centred = side.centred[tile], *weights = side.weight_sums[tile];
      for (std::int64_t k = 0, size = width_ * kTile; k < size; k += kTile) {
        KME_UNROLL for (int i = 0; i < kTile; i += kLanes<T>) {
          store(sums + k + i, load(sums + k + i) - load(weights + i) * load(centred + k + i));
        }
      }
    }
  }

  void commit_side(const Side& side, double scale, double sloped) const {
    const int copies = block_.term->symmetric ? 2 : 1;  // each point is on both sides
    const double gain = copies * sloped *
                        (factor_.argument == Argument::kDot     ? 1
                         : factor_.argument == Argument::kCross ? -1
                                                                : -2);
    if (side.point_sums) side.point_totals->add(block_.batch, side.span, side.point_sums, gain, metric_);
    if (side.partner_sums) side.partner_totals->add(block_.batch, side.span, side.partner_sums, gain, metric_);
    if (side.offset_sums) side.offset_totals->add(block_.batch, side.span, side.offset_sums, -copies * scale);
  }

  const Factor& factor_;
  Envelope<T>* const envelope_;
  const Block& block_;
  const Array& operand_;  // x
  const std::int64_t width_;
  Totals* const metric_gradient_;
  Side x_, y_;
  T* metric_;  // one entry per feature
  double stretch_, *moments_ = nullptr;
  bool per_feature_, general_;
  bool identity_, own_slope_;  // f(q) = q; f' is a multiple of f
  T *q_, *raw_, *values_, *slopes_, *spare_;
  bool expanded_ = false, meets_itself_ = false;  // of the current tile
  int patience_ = 6;  // a block whose expansions keep failing, as on tight clusters, stops trying them
};
