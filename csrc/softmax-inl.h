// Sums along rows that are kept over exp(peak), and rescaled whenever a row's peak rises.

// Those of one block: the sums of the entries, and of the entries times the vectors.
template <class T>
struct PeakedSums {
  Panels<T> peaks, sums, products;

  PeakedSums() = default;
  PeakedSums(Scratch& scratch, const Span& span, const Panels<T>& products)
      : peaks(blank_panels<T>(scratch, span, 1)), sums(zero_panels<T>(scratch, span, 1)), products(products) {
    std::fill_n(peaks.data, span.tiles * kTile, std::numeric_limits<T>::lowest());
  }

  // Brings the sums of a tile from its `earlier` peaks to its present ones.
  void rescale(int tile, const T* earlier) const {
    if (std::equal(earlier, earlier + kTile, peaks[tile])) return;
    alignas(64) T factors[ceil_div(kTile, Wide<T>::kSize) * Wide<T>::kSize] = {};
    for (int i = 0; i < kTile; ++i) factors[i] = peaks[tile][i] - earlier[i];
    for (int at = 0; at < kTile; at += Wide<T>::kSize) Decay<T>(1)(Wide<T>::from(factors + at)).write(factors + at);
    scale_points(sums[tile], 1, factors);
    scale_points(products[tile], products.width, factors);
  }
};

// Those of a whole call, in float64.
class PeakedTotals {
 public:
  PeakedTotals(const Array& log_sums, Totals& products, std::int64_t batches)
      : log_sums_(log_sums),
        products_(products),
        peaks_(batches * log_sums.rows, std::numeric_limits<double>::lowest()),
        sums_(peaks_.size()) {}

  template <class T>
  void add(std::int64_t batch, const Span& span, const PeakedSums<T>& block, double scale) {
    for (int tile = 0; tile < span.tiles && scale != 0; ++tile) {
      double kept[kTile] = {}, added[kTile] = {};
      for (int i = 0; i < span.count(tile); ++i) {
        const std::int64_t row = batch * log_sums_.rows + span.first_point(tile) + i;
        const double sum = block.sums[tile][i], own = sum == 0 ? peaks_[row] : block.peaks[tile][i];
        const double lesser = std::exp(-std::abs(own - peaks_[row]));
        kept[i] = own > peaks_[row] ? lesser : 1;
        added[i] = own > peaks_[row] ? 1 : lesser;
        sums_[row] = kept[i] * sums_[row] + added[i] * scale * sum;
        peaks_[row] = std::max(peaks_[row], own);
      }
      scale_points(products_.panel(batch, span.first + tile), block.products.width, kept);
      scale_points(block.products[tile], block.products.width, added);
    }
    products_.add(batch, span, block.products, scale);
  }

  void set_nan(std::int64_t batch, std::int64_t row) { sums_[batch * log_sums_.rows + row] = std::nan(""); }

  // Writes the logarithms of the sums, and divides the products by the sums. A row of zeros stays so.
  void finish(std::int64_t batches, std::int64_t width) {
    const Span all{0, log_sums_.rows, static_cast<int>(ceil_div(log_sums_.rows, kTile))};
    for (std::int64_t batch = 0, row = 0; batch < batches; ++batch) {
      for (int tile = 0; tile < all.tiles; ++tile) {
        double inverses[kTile] = {};
        for (int i = 0; i < all.count(tile); ++i, ++row) {
          log_sums_.row<double>(0)[row] = peaks_[row] + std::log(sums_[row]);
          inverses[i] = sums_[row] == 0 ? 0 : 1 / sums_[row];
        }
        scale_points(products_.panel(batch, tile), width, inverses);
      }
    }
  }

 private:
  Array log_sums_;
  Totals& products_;
  std::vector<double> peaks_, sums_;
};
