// Cuts the terms of a call into blocks of tiles, the tasks that threads share.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "problem.h"

namespace kme {

// Points per tile edge. It divides into the register blocks of every target, and three tiles fit in L1.
constexpr int kTile = 48;
constexpr int kTileSize = kTile * kTile;

constexpr std::int64_t ceil_div(std::int64_t a, std::int64_t b) { return (a + b - 1) / b; }

// Consecutive tiles on one side of a matrix with `points` points there.
struct Span {
  std::int64_t first, points;
  int tiles;

  std::int64_t first_point(int tile) const { return (first + tile) * kTile; }
  std::int64_t size() const { return std::min(points, first_point(tiles)) - first_point(0); }
  int count(int tile) const {
    const std::int64_t left = points - first_point(tile);
    return left < kTile ? static_cast<int>(left) : kTile;
  }
};

// One side of a matrix, cut into spans of nearly equal length, at most `longest` tiles each.
struct Axis {
  std::int64_t points, blocks, edge;

  Axis(std::int64_t points, std::int64_t longest);
  Span span(std::int64_t index) const;
};

struct Block {
  std::int64_t batch;
  const Term* term;
  Span x, y;

  bool has_one_side() const { return term->symmetric && x.first == y.first; }
};

// Whether a term reads the pairs of these two tiles. A symmetric term reads one triangle.
inline bool visits(const Term& term, std::int64_t x_tile, std::int64_t y_tile) {
  if (term.symmetric || term.pairs == Pairs::kUpper) return x_tile <= y_tile;
  return term.pairs != Pairs::kLower || x_tile >= y_tile;
}

// The most tiles along a block's edge, for points that have `width` numbers each.
int longest_edge(std::int64_t width);

class BlockCursor {
 public:
  BlockCursor(const Call& call, const Term* first, const Term* last, int max_threads, std::size_t number_bytes);

  int threads() const { return threads_; }
  bool next(Block& block);

 private:
  struct Grid {
    const Term* term;
    Axis x, y;
  };

  std::vector<Grid> grids_;
  std::int64_t batches_, batch_ = 0, cell_ = 0;
  std::size_t grid_ = 0;
  int threads_;
};

}  // namespace kme
