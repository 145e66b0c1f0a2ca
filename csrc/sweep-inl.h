// The reductions: each sweeps the tiles of a block, and differs in what it does with their product.

// The results of one call.
struct Outputs {
  std::vector<Totals> totals;  // by result; a dense matrix is written directly
  Gradients gradients;
  std::optional<PeakedTotals> peaked;
  bool overwrite = false;  // no earlier term has written to the dense matrix

  explicit Outputs(const Call& call) : gradients{std::vector<Totals*>(call.operands.size())} {
    if (call.reduction == Reduction::kDense) return;
    if (call.reduction == Reduction::kSoftmax) {
      peaked.emplace(call.results[1], totals.emplace_back(call.results[0], call.batch), call.batch);
      return;
    }
    for (const Array& result : call.results) totals.emplace_back(result, call.batch);
    for (std::size_t i = 0; i < call.program.wanted.size(); ++i)
      gradients.by_slot[call.program.wanted[i]] = &totals[i + 1];
  }
};

template <class T>
class BlockSweep {
 public:
  Block block;

  void compute(const Call& call, Outputs& outputs, Scratch& scratch) {
    const Term& term = *block.term;
    prepare(call, outputs, scratch);
    for (int i = 0; i < block.x.tiles; ++i) {
      for (int j = 0; j < block.y.tiles; ++j) {
        if (!visits(term, block.x.first + i, block.y.first + j)) continue;
        const bool diagonal = block.x.first + i == block.y.first + j;
        region_ = {block.x.count(i), block.y.count(j), diagonal ? term.pairs : Pairs::kAll};
        i_ = i, j_ = j, mirrored_ = term.symmetric && !diagonal;
        if (envelope_) envelope_->start(i, j, region_.rows);
        for (FactorBlock<T>& factor : factors_) factor.evaluate(i, j, region_);
        if (envelope_) envelope_->end(i, j, region_.rows);
        if (call.reduction == Reduction::kSoftmax) {
          add_softmax();
        } else if (envelope_) {
          envelope_->exponentiate(region_);
        }
        if (call.reduction == Reduction::kForm) add_form();
        if (call.reduction == Reduction::kProduct) add_product();
        if (call.reduction == Reduction::kDense) write_dense(call.results[0], outputs.overwrite);
      }
    }
    for (FactorBlock<T>& factor : factors_) factor.finish();
  }

  void commit(const Call& call, Outputs& outputs) const {
    if (call.reduction == Reduction::kProduct) {
      Totals& totals = outputs.totals[0];
      totals.add(block.batch, block.x, x_sums_, scale_ * gain_);
      if (block.term->symmetric) totals.add(block.batch, block.y, y_sums_, scale_ * gain_);
    } else if (call.reduction == Reduction::kForm) {
      outputs.totals[0].add(block.batch, 0, scale_ * gain_ * sum_);
      if (Totals* gain = outputs.gradients[block.term->gain]) gain->add(block.batch, 0, scale_ * sum_);
      for (const FactorBlock<T>& factor : factors_) factor.commit(scale_ * gain_ * factor.repeats());
      if (envelope_) envelope_->commit(scale_ * gain_);
    } else if (call.reduction == Reduction::kSoftmax) {
      outputs.peaked->add(block.batch, block.x, peaked_, scale_ * gain_);
    }
  }

 private:
  void prepare(const Call& call, const Outputs& outputs, Scratch& scratch) {
    const Term& term = *block.term;
    scale_ = term.coefficient / (term.mean == kAbsent ? 1 : double(block.x.points) * (block.y.points - term.mean));
    gain_ = term.gain == kAbsent ? 1 : *call.operands[term.gain].row<const double>(block.batch);
    sum_ = 0;
    product_ = scratch.take<T>(kTileSize);
    transposed_ = scratch.take<T>(kTileSize);
    factors_.clear();
    envelope_.reset();
    if (call.reduction == Reduction::kSoftmax || !term.shifts.empty())
      envelope_.emplace(call, outputs.gradients, block, scratch);
    for (const Factor& factor : term.factors)
      factors_.emplace_back(factor, call, outputs.gradients, block, scratch, envelope_ ? &*envelope_ : nullptr);
    if (!call.has_vectors()) return;
    const Array& vectors = call.operands.back();
    y_vectors_ = LazyPanels<T>(scratch, vectors, block.batch, block.y);
    x_sums_ = zero_panels<T>(scratch, block.x, vectors.width);
    if (call.reduction == Reduction::kSoftmax) peaked_ = PeakedSums<T>(scratch, block.x, x_sums_);
    if (!term.symmetric) return;
    x_vectors_ = LazyPanels<T>(scratch, vectors, block.batch, block.x);
    y_sums_ = zero_panels<T>(scratch, block.y, vectors.width);
  }

  // `tile`, if any, times the values of all factors, with `skipped` once less. The envelope comes last, as it may be
  // huge where another factor is 0.
  const T* product(const T* tile = nullptr, const FactorBlock<T>* skipped = nullptr) {
    tile = product_of_factors(tile, skipped);
    if (!envelope_) return tile;
    multiply_tiles(tile, envelope_->values(), product_, region_.rows);
    return product_;
  }

  const T* product_of_factors(const T* tile, const FactorBlock<T>* skipped) {
    for (const FactorBlock<T>& factor : factors_) {
      for (int left = factor.repeats() - (&factor == skipped); left > 0; --left) {
        if (tile) multiply_tiles(tile, factor.values, product_, region_.rows);
        tile = tile ? product_ : factor.values;
      }
    }
    if (tile) return tile;
    std::fill(product_, product_ + kTileSize, T(1));
    zero_outside(region_, product_);
    return product_;
  }

  Oriented<T> seen_from(bool from_y, const T* tile) {
    if (!from_y) return {tile, region_.lanes, region_.rows, i_, j_};
    transpose_tile(tile, transposed_);
    return {transposed_, region_.rows, region_.lanes, j_, i_};
  }

  void add_form() {
    const int copies = mirrored_ ? 2 : 1;
    sum_ += copies * (envelope_ || (factors_.size() == 1 && factors_[0].repeats() == 1)
                          ? sum_tile(product(), region_.rows)
                          : dot_tiles(factors_[0].values, product(nullptr, &factors_[0]), region_.rows));
    // A diagonal tile of a symmetric term is its own transpose, so its x side is all of it.
    const int sides = block.term->symmetric && !mirrored_ ? 1 : 2;
    for (int side = 0; envelope_ && side < sides; ++side) {
      if (envelope_->needs_sums(side)) envelope_->add_gradient(side, seen_from(side, product_));  // as summed above
    }
    for (FactorBlock<T>& factor : factors_) {
      if (factor.formula && factor.formula->has_gradients())
        factor.formula->add_gradients(product(nullptr, &factor), region_, sides == 2, copies);
      if (factor.needs_slopes()) {
        const T* weights = product(factor.slopes, &factor);
        factor.add_metric_gradient(seen_from(false, weights), copies);
        for (int side = 0; side < sides; ++side) {
          if (factor.needs_slopes(side)) factor.add_point_gradients(side, seen_from(side, weights));
        }
      }
      for (int side = 0; side < sides; ++side) {
        if (factor.needs_offset_sums(side))
          factor.add_offset_gradient(side, seen_from(side, product(nullptr, &factor)));
      }
    }
  }

  void add_product() {
    const T* tile = product();
    add_weighted_points(tile, region_.lanes, region_.rows, y_vectors_[j_], x_sums_.width, x_sums_[i_]);
    if (mirrored_)
      add_weighted_points(seen_from(true, tile).weights, region_.rows, region_.lanes, x_vectors_[i_], y_sums_.width,
                          y_sums_[j_]);
  }

  void add_softmax() {
    const T* others = product_of_factors(nullptr, nullptr);
    T earlier[kTile];
    std::copy_n(peaked_.peaks[i_], kTile, earlier);
    envelope_->subtract_peaks(others, region_.rows, peaked_.peaks[i_]);
    peaked_.rescale(i_, earlier);
    multiply_tiles(others, envelope_->exponentiate(region_), product_, region_.rows);
    add_rows(product_, region_.rows, peaked_.sums[i_]);
    add_weighted_points(product_, region_.lanes, region_.rows, y_vectors_[j_], x_sums_.width, x_sums_[i_]);
  }

  void write_dense(const Array& matrix, bool overwrite) {
    const T *tile = product(), scale = scale_ * gain_;
    const std::int64_t first[] = {block.x.first_point(i_), block.y.first_point(j_)};
    for (int side = 0; side <= mirrored_; ++side) {
      const Oriented<T> seen = seen_from(side, tile);
      for (int row = 0; row < seen.rows; ++row) {
        T* __restrict target = matrix.row<T>(block.batch, first[1 - side] + row) + first[side];
        const T* source = seen.weights + row * kTile;
        for (int i = 0; i < seen.lanes; ++i) target[i] = scale * source[i] + (overwrite ? T(0) : target[i]);
      }
    }
  }

  std::vector<FactorBlock<T>> factors_;
  std::optional<Envelope<T>> envelope_;
  PeakedSums<T> peaked_;
  LazyPanels<T> x_vectors_, y_vectors_;
  Panels<T> x_sums_, y_sums_;
  T *product_, *transposed_;
  double scale_, gain_, sum_;
  // The current tile. A mirrored one stands for its transpose too.
  Region region_;
  int i_, j_;
  bool mirrored_;
};

template <class T>
void sweep(const Call& call, const Term* first, const Term* last, Outputs& outputs, const Threads& threads) {
  BlockCursor cursor(call, first, last, threads.count, sizeof(T));
  std::vector<BlockSweep<T>> workspaces(workspace_count(cursor.threads()));
  run_in_order({[&](int workspace) { return cursor.next(workspaces[workspace].block); },
                [&](int workspace, Scratch& scratch) { workspaces[workspace].compute(call, outputs, scratch); },
                [&](int workspace) { workspaces[workspace].commit(call, outputs); }},
               cursor.threads(), threads);
}

template <class T>
bool all_finite(const T* values, std::int64_t count) {
  int bad = 0;
  for (std::int64_t i = 0; i < count; ++i) bad |= values[i] - values[i] != 0;
  return !bad;
}

// A profile may map an infinite point to 0; the form must show it all the same.
template <class T>
void flag_bad_points(const Call& call, Totals& value) {
  for (const int slot : call.program.points) {
    const Array& operand = call.operands[slot];
    for (std::int64_t batch = 0; batch < call.batch; ++batch) {
      if (!all_finite(operand.row<const T>(batch), operand.rows * operand.width)) value.add(batch, 0, std::nan(""));
    }
  }
}

// Likewise, a softmax is NaN in each row that meets a point that is not finite.
template <class T>
void flag_bad_rows(const Call& call, const Factor& factor, PeakedTotals& totals) {
  const Array &x = call.operands[factor.x], &y = call.operands[factor.y];
  for (std::int64_t batch = 0; batch < call.batch; ++batch) {
    const bool columns_are_finite = all_finite(y.row<const T>(batch), y.rows * y.width);
    if (columns_are_finite && all_finite(x.row<const T>(batch), x.rows * x.width)) continue;
    for (std::int64_t i = 0; i < x.rows; ++i) {
      if (!columns_are_finite || !all_finite(x.row<const T>(batch, i), x.width)) totals.set_nan(batch, i);
    }
  }
}

template <class T>
void reduce(const Call& call, const Threads& threads) {
  const std::vector<Term>& terms = call.program.terms;
  Outputs outputs(call);
  if (call.reduction != Reduction::kDense) {
    sweep<T>(call, terms.data(), terms.data() + terms.size(), outputs, threads);
    if (call.reduction == Reduction::kForm) flag_bad_points<T>(call, outputs.totals[0]);
    if (outputs.peaked) {
      for (const Term& term : terms) {
        for (const Factor& factor : term.factors) flag_bad_rows<T>(call, factor, *outputs.peaked);
      }
      outputs.peaked->finish(call.batch, call.results[0].width);
    }
    for (Totals& totals : outputs.totals) totals.write<T>();
    return;
  }
  const Array& matrix = call.results[0];
  outputs.overwrite = terms[0].pairs == Pairs::kAll || terms[0].pairs == Pairs::kDistinct;
  if (!outputs.overwrite) std::fill_n(matrix.row<T>(0), call.batch * matrix.rows * matrix.width, T(0));
  for (const Term& term : terms) {  // one at a time, as they write to the same entries
    sweep<T>(call, &term, &term + 1, outputs, threads);
    outputs.overwrite = false;
  }
}
