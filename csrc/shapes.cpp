#include "shapes.h"

#include <algorithm>
#include <stdexcept>
#include <string>

namespace kme {
namespace {

Shape checked_term(const Term& term, const std::vector<Array>& operands) {
  const auto at = [&](int slot) -> const Array& {
    require(0 <= slot && slot < static_cast<int>(operands.size()), "A term lacks one of its operands.");
    return operands[slot];
  };
  require(!term.factors.empty() && term.factors[0].argument != Argument::kMatrix, "A term must begin with points.");
  const std::int64_t n = at(term.factors[0].x).rows, m = at(term.factors[0].y).rows;
  require(!term.symmetric || n == m, "A symmetric term must be square.");
  if (term.gain != kAbsent) require_shape(at(term.gain), 1, 1, "gain");
  for (const Factor& factor : term.factors) {
    if (factor.argument == Argument::kMatrix) {
      require_shape(at(factor.x), n, m, "explicit matrix");
      continue;
    }
    require(factor.formula.has_value() == (factor.argument == Argument::kFormula), "A formula lacks its code.");
    for (std::size_t i = 0; factor.formula && i < factor.formula->variables.size(); ++i) {
      const auto [side, slot, first_register, columns] = factor.formula->variables[i];
      require_shape(at(slot), side == Extent::kX ? n : side == Extent::kY ? m : 1, columns, "formula's operand");
    }
    const std::int64_t width = at(factor.x).width;
    require(width > 0, "Points need at least one column.");
    require_shape(at(factor.x), n, width, "left points");
    require_shape(at(factor.y), m, factor.formula ? at(factor.y).width : width, "right points");
    if (factor.metric != kAbsent)
      require_shape(at(factor.metric), 1, at(factor.metric).width == 1 ? 1 : width, "metric");
    if (factor.argument == Argument::kCross || factor.u != kAbsent || factor.v != kAbsent) {
      require_shape(at(factor.u), n, width, "left directions");
      require_shape(at(factor.v), m, width, "right directions");
    }
    if (factor.x_offset != kAbsent || factor.y_offset != kAbsent) {
      require_shape(at(factor.x_offset), n, 1, "row offsets");
      require_shape(at(factor.y_offset), m, 1, "column offsets");
    }
  }
  for (const Shift& shift : term.shifts) {
    require_shape(at(shift.x), n, 1, "row shifts");
    require_shape(at(shift.y), m, 1, "column shifts");
  }
  return {n, m};
}

}  // namespace

void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

void require_shape(const Array& array, std::int64_t rows, std::int64_t width, const char* role) {
  if (array.rows == rows && array.width == width) return;
  const auto text = [](std::int64_t a, std::int64_t b) { return std::to_string(a) + " x " + std::to_string(b); };
  throw std::invalid_argument(std::string("The ") + role + " of a Gram matrix must have the shape " +
                              text(rows, width) + ", got " + text(array.rows, array.width) + ".");
}

Shape checked_shape(const Program& program, const std::vector<Array>& operands, Reduction reduction) {
  require(!program.terms.empty(), "A reduction needs a term.");
  const Shape first = checked_term(program.terms[0], operands);
  for (std::size_t i = 1; i < program.terms.size(); ++i) {
    const Shape shape = checked_term(program.terms[i], operands);
    require(reduction == Reduction::kForm || (shape.rows == first.rows && shape.columns == first.columns),
            "The terms of a matrix must have one shape.");
  }
  for (const Term& term : program.terms) {
    const auto is_matrix = [](const Factor& factor) { return factor.argument == Argument::kMatrix; };
    require(reduction != Reduction::kSoftmax ||
                !(term.symmetric || std::any_of(term.factors.begin(), term.factors.end(), is_matrix)),
            "A softmax takes neither symmetry nor explicit matrices.");
  }
  return first;
}

}  // namespace kme
