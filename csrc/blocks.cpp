#include "blocks.h"

#include <algorithm>
#include <cmath>

#include "schedule.h"

namespace kme {
namespace {

// Longer edges would sum too many terms in float32; shorter ones would spend their time packing.
constexpr int kLongestEdge = 16, kShortestEdge = 3;
constexpr std::int64_t kPanelElements = 1 << 18;
constexpr int kBlocksPerThread = 3;
// Packing and committing a block take a fixed number of passes over its panels, so their share of the time goes as
// 1 / edge whatever the width. A call of so many blocks repays the fresh pages of a longer edge than wide points get.
constexpr int kEdgeOfLongCalls = 8, kBlocksOfLongCalls = 100;
constexpr int kPanelsPerSide = 4;  // at most: the points, two changed copies of them, and their gradient
// Costs count one feature of one tile. A profile costs about 12; waking a thread pays from about 150.
constexpr double kProfileCost = 12, kCostPerThread = 150;

}  // namespace

int longest_edge(std::int64_t width) {
  return std::clamp<std::int64_t>(kPanelElements / (kTile * std::max<std::int64_t>(width, 1)), kShortestEdge,
                                  kLongestEdge);
}

Axis::Axis(std::int64_t points, std::int64_t longest)
    : points(points),
      blocks(ceil_div(ceil_div(points, kTile), longest)),
      edge(blocks ? ceil_div(ceil_div(points, kTile), blocks) : 0) {}

Span Axis::span(std::int64_t index) const {
  return {index * edge, points, static_cast<int>(std::min(edge, ceil_div(points, kTile) - index * edge))};
}

BlockCursor::BlockCursor(const Call& call, const Term* first, const Term* last, int max_threads,
                         std::size_t number_bytes)
    : batches_(call.batch) {
  const auto rows = [&](int slot) { return call.operands[slot].rows; };
  double tiles = 0, cost = 0;
  std::int64_t widest = 0;
  for (const Term* term = first; term != last; ++term) {
    std::int64_t width = call.has_vectors() ? call.operands.back().width : 0;
    for (const Factor& factor : term->factors) {
      width += factor.argument == Argument::kMatrix ? 1 : call.operands[factor.x].width;
    }
    const double share = visits(*term, 0, 1) && visits(*term, 1, 0) ? 1 : 0.5;
    const double count =
        share * batches_ * ceil_div(rows(term->factors[0].x), kTile) * ceil_div(rows(term->factors[0].y), kTile);
    tiles += count;
    cost += count * (width + kProfileCost);
    widest = std::max(widest, width);
  }
  threads_ = std::clamp<double>(cost / kCostPerThread, 1, max_threads);
  const double balanced = threads_ == 1 ? kLongestEdge : std::sqrt(tiles / (kBlocksPerThread * threads_));
  const int repaid = std::min<double>(kEdgeOfLongCalls, std::sqrt(tiles / (kBlocksOfLongCalls * threads_)));
  int edge = std::clamp<double>(balanced, kShortestEdge, std::max(repaid, longest_edge(widest)));
  // Within the limit on scratch, blocks shrink first, and then threads go.
  const double tile_bytes = 2.0 * kPanelsPerSide * kTile * widest * number_bytes;
  while (edge > 1 && affordable_threads(edge * tile_bytes, threads_) < threads_) --edge;
  threads_ = affordable_threads(edge * tile_bytes, threads_);
  for (const Term* term = first; term != last; ++term) {
    grids_.push_back({term, Axis(rows(term->factors[0].x), edge), Axis(rows(term->factors[0].y), edge)});
  }
}

bool BlockCursor::next(Block& block) {
  for (; batch_ < batches_; ++batch_, grid_ = 0) {
    for (; grid_ < grids_.size(); ++grid_, cell_ = 0) {
      const auto& [term, x, y] = grids_[grid_];
      while (cell_ < x.blocks * y.blocks) {
        // Diagonal by diagonal, so that neighbouring tasks are of like size. The half-sized main one comes last.
        const std::int64_t row = cell_ % x.blocks, shift = cell_ / x.blocks + 1;
        ++cell_;
        block = {batch_, term, x.span(row), y.span((row + shift) % y.blocks)};
        const std::int64_t x_last = block.x.first + block.x.tiles - 1, y_last = block.y.first + block.y.tiles - 1;
        if (visits(*term, block.x.first, y_last) || visits(*term, x_last, block.y.first)) return true;
      }
    }
  }
  return false;
}

}  // namespace kme
