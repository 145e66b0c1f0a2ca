// A user's formula as straight-line code on scalars. torchkme/_backends/formulas/instructions.py writes it.
#pragma once

#include <utility>
#include <vector>

namespace kme {

// clang-format off
#define KME_OPERATIONS(X)                                                                                        \
  X(copy) X(add) X(subtract) X(multiply) X(maximum) X(less) X(equal) X(add_abs) X(multiply_add) X(where)         \
  X(negate) X(abs) X(sign) X(sqrt) X(rsqrt) X(reciprocal) X(exp) X(log) X(log1p) X(sin) X(cos) X(atan) X(tanh) \
  X(pull) X(pull_negated)
// clang-format on

#define KME_LISTED(name) name,
enum class Operation { KME_OPERATIONS(KME_LISTED) };

// What a register holds: one number for all pairs, for each x or each y of a tile, or for each pair of a few rows or of
// the whole tile. Only the whole tile's lasts from the value to the gradients.
enum class Extent { kShared, kX, kY, kStrip, kTile };

// An operand of the formula, whose columns are consecutive registers.
struct Variable {
  Extent side;
  int slot, first_register, width;
};

// Among inputs for each pair, one for each y may only be `b`. A pull adds `a * b` to the gradient in register `target`,
// which is a variable's.
struct Instruction {
  Operation operation;
  int target, a, b, c;
};

struct Formula {
  // The first two are the tile of values, and that of the weights in the gradients.
  std::vector<Extent> registers;
  std::vector<Variable> variables;
  std::vector<std::pair<int, double>> constants;
  // What depends on one point at most comes first, and runs once for a tile.
  std::vector<Instruction> prelude, value, gradients;
};

}  // namespace kme
