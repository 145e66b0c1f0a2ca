// A panel holds kTile points feature by feature, panel[k * kTile + point], so vector lanes run across points.

// The panels of consecutive tiles.
template <class T>
struct Panels {
  T* data = nullptr;
  std::int64_t width = 0;

  T* operator[](std::int64_t tile) const { return data + tile * width * kTile; }
  explicit operator bool() const { return data != nullptr; }
};

template <class T>
Panels<T> zero_panels(Scratch& scratch, const Span& span, std::int64_t width) {
  return {scratch.take_zeros<T>(span.tiles * width * kTile), width};
}

template <class T>
Panels<T> blank_panels(Scratch& scratch, const Span& span, std::int64_t width) {
  return {scratch.take<T>(span.tiles * width * kTile), width};
}

// `count` points, `stride` apart, into a panel, padded with zeros.
template <class T>
void pack_panel(const T* points, int count, std::int64_t width, std::int64_t stride, T* panel) {
  constexpr int kSquare = kLanes<T>;
  if (count < kTile) std::memset(panel, 0, width * kTile * sizeof(T));
  const int squared = width < kSquare ? 0 : count / kSquare * kSquare;
  for (int i = 0; i < squared; i += kSquare) {
    for (std::int64_t next = 0; next < width; next += kSquare) {
      const std::int64_t k = std::min(next, width - kSquare);  // the last square overlaps the one before
      transpose_square(points + i * stride + k, stride, panel + k * kTile + i, kTile);
    }
  }
  for (std::int64_t k = 0; k < width && squared < count; ++k) {
    for (int i = squared; i < count; ++i) panel[k * kTile + i] = points[i * stride + k];
  }
}

// Panels that are packed when first read, so that those never read stay out of the cache.
template <class T>
class LazyPanels {
 public:
  LazyPanels() = default;
  LazyPanels(Scratch& scratch, const Array& array, std::int64_t batch, const Span& span)
      : rows_(array.row<const T>(batch)),
        span_(span),
        panels_(blank_panels<T>(scratch, span, array.width)),
        packed_(scratch.take_zeros<bool>(span.tiles)) {}

  void pack_into(int tile, T* panel) const {
    pack_panel(rows_ + span_.first_point(tile) * panels_.width, span_.count(tile), panels_.width, panels_.width, panel);
  }
  const T* operator[](int tile) const {
    if (!std::exchange(packed_[tile], true)) pack_into(tile, panels_[tile]);
    return panels_[tile];
  }
  explicit operator bool() const { return bool(panels_); }

 private:
  const T* rows_;
  Span span_;
  Panels<T> panels_;
  bool* packed_;
};

// The inverse of pack_panel, rounding to T.
template <class T>
void unpack_panel(const double* panel, int count, std::int64_t width, T* points) {
  constexpr int kSquare = kLanes<T>;
  const int squared = width < kSquare ? 0 : count / kSquare * kSquare;
  for (std::int64_t next = 0; next < width && squared; next += kSquare) {
    const std::int64_t k = std::min(next, width - kSquare);
    T rounded[kSquare * kTile];
    for (int at = 0; at < kSquare * kTile; ++at) rounded[at] = T(panel[k * kTile + at]);
    for (int i = 0; i < squared; i += kSquare) transpose_square(rounded + i, kTile, points + i * width + k, width);
  }
  for (int i = squared; i < count; ++i) {
    for (std::int64_t k = 0; k < width; ++k) points[i * width + k] = T(panel[k * kTile + i]);
  }
}

// Multiplies each point of a panel by its own factor.
template <class T, class Factor>
void scale_points(T* __restrict panel, std::int64_t width, const Factor* __restrict factors) {
  for (std::int64_t k = 0; k < width; ++k, panel += kTile) {
    for (int i = 0; i < kTile; ++i) panel[i] *= T(factors[i]);
  }
}

// The float64 sums behind one result, in panels, so that adding to them needs no transposition.
class Totals {
 public:
  Totals(const Array& result, std::int64_t batches)
      : result_(result),
        batches_(batches),
        tiles_(ceil_div(result.rows, kTile)),
        sums_(batches * tiles_ * result.width * kTile) {}

  double* panel(std::int64_t batch, std::int64_t tile) { return panels(batch)[tile]; }

  // For a result of one row.
  void add(std::int64_t batch, std::int64_t feature, double amount) { panels(batch)[0][feature * kTile] += amount; }

  // Adds scale * weights[feature] * parts; without weights, scale * parts.
  template <class T>
  void add(std::int64_t batch, const Span& span, const Panels<T>& parts, double scale, const T* weights = nullptr) {
    for (int tile = 0; tile < span.tiles; ++tile) {
      double* __restrict sums = panels(batch)[span.first + tile];
      const T* __restrict part = parts[tile];
      for (std::int64_t k = 0; k < parts.width; ++k, sums += kTile, part += kTile) {
        const double factor = weights ? scale * weights[k] : scale;
        for (int i = 0; i < kTile; ++i) sums[i] += factor * part[i];
      }
    }
  }

  template <class T>
  void write() {
    for (std::int64_t batch = 0; batch < batches_; ++batch) {
      for (std::int64_t tile = 0; tile < tiles_; ++tile) {
        const int count = Span{0, result_.rows, 0}.count(tile);
        unpack_panel(panels(batch)[tile], count, result_.width, result_.row<T>(batch, tile * kTile));
      }
    }
  }

 private:
  Panels<double> panels(std::int64_t batch) {
    return {sums_.data() + batch * tiles_ * result_.width * kTile, result_.width};
  }

  Array result_;
  std::int64_t batches_, tiles_;
  std::vector<double> sums_;
};

// Where the gradients of a form go, by slot.
struct Gradients {
  std::vector<Totals*> by_slot;
  Totals* operator[](int slot) const { return slot == kAbsent ? nullptr : by_slot[slot]; }
};
