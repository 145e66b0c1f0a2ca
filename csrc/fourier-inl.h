// Weighted sums of cos(t.x) and sin(t.x) over points, from one projection that never leaves L1.

// Panels of adjust(value, feature).
template <class T, class Adjust>
Panels<T> pack_adjusted(Scratch& scratch, const Array& array, const Span& span, const Adjust adjust) {
  const Panels<T> panels = blank_panels<T>(scratch, span, array.width);
  for (int tile = 0; tile < span.tiles; ++tile) {
    T* __restrict panel = panels[tile];
    pack_panel(array.row<const T>(0, span.first_point(tile)), span.count(tile), array.width, array.width, panel);
    for (std::int64_t k = 0; k < array.width; ++k) {
      for (int i = 0; i < kTile; ++i) panel[k * kTile + i] = T(adjust(panel[k * kTile + i], k));
    }
  }
  return panels;
}

template <class T>
struct FourierBlock {
  Span frequencies, points;
  // With s and c of the half angle: sin = 2 s c and cos = 1 - 2 s^2.
  Panels<T> squares, products;
  double mass;

  void compute(const FourierCall& call, const Panels<T>& turns, Scratch& scratch) {
    const std::int64_t width = call.points.width;
    const Panels<T> moved = pack_adjusted<T>(
        scratch, call.points, points, [&](T value, std::int64_t k) { return value - call.origin.row<const T>(0)[k]; });
    squares = zero_panels<T>(scratch, frequencies, 1);
    products = zero_panels<T>(scratch, frequencies, 1);
    const std::int64_t count = (points.tiles - 1) * kTile + points.count(points.tiles - 1);
    T* weights = scratch.take<T>(count);
    mass = 0;
    for (std::int64_t r = 0; r < count; ++r) {
      mass += weights[r] = call.weights.address ? call.weights.row<const T>(0)[points.first_point(0) + r] : T(1);
    }
    T *tile = scratch.take<T>(kTileSize), *second = scratch.take<T>(kTileSize);
    for (int i = 0; i < frequencies.tiles; ++i) {
      for (int j = 0; j < points.tiles; ++j) {
        const int rows = points.count(j);
        dot_products(turns[frequencies.first + i], moved[j], width, kTile, rows, tile);
        for (int at = 0; at < rows * kTile; at += Wide<T>::kSize) {
          auto [sine, cosine] = half_angle(Wide<T>::from(tile + at));
          sine.write(tile + at);
          cosine.write(second + at);
        }
        const T* weight = weights + j * kTile;
        const auto weighted_sine = [=](int r, int c) { return load(tile + r * kTile + c) * weight[r]; };
        add_over_rows(rows, squares[i], [=](int r, int c) { return weighted_sine(r, c) * load(tile + r * kTile + c); });
        add_over_rows(rows, products[i],
                      [=](int r, int c) { return weighted_sine(r, c) * load(second + r * kTile + c); });
      }
    }
  }

  void commit(const Array& totals) const {
    const std::int64_t first = frequencies.first_point(0),
                       count = std::min<std::int64_t>(frequencies.tiles * kTile, totals.width - first);
    for (std::int64_t f = 0; f < count; ++f) {
      totals.row<double>(0, 0)[first + f] += mass - 2.0 * squares.data[f];
      totals.row<double>(0, 1)[first + f] += 2.0 * products.data[f];
    }
  }
};

template <class T>
void fourier_sums(const FourierCall& call, const Threads& threads) {
  const std::int64_t width = call.points.width;
  const Span all = {0, call.frequencies.rows, int(ceil_div(call.frequencies.rows, kTile))};
  Scratch shared(kKeptScratchBytes);  // it lasts one call, and fresh pages would cost more than a small batch
  const Panels<T> turns =
      pack_adjusted<T>(shared, call.frequencies, all, [](T value, std::int64_t) { return value / (2 * kPi); });

  const Axis points(call.points.rows, longest_edge(width));
  // With many points a task takes every frequency, so that the points are packed once.
  const Axis frequencies(all.points,
                         points.blocks >= 4 * threads.count ? all.tiles : ceil_div(all.tiles, 2 * threads.count));
  const int count = affordable_threads(1.0 + points.edge * kTile * width * sizeof(T),
                                       std::clamp<std::int64_t>(points.blocks * frequencies.blocks, 1, threads.count));
  std::vector<FourierBlock<T>> workspaces(workspace_count(count));
  std::int64_t cell = 0;
  const auto claim = [&](int workspace) {
    if (cell == points.blocks * frequencies.blocks) return false;
    workspaces[workspace].frequencies = frequencies.span(cell % frequencies.blocks);
    workspaces[workspace].points = points.span(cell++ / frequencies.blocks);
    return true;
  };
  run_in_order({claim, [&](int workspace, Scratch& scratch) { workspaces[workspace].compute(call, turns, scratch); },
                [&](int workspace) { workspaces[workspace].commit(call.totals); }},
               count, threads);
}
