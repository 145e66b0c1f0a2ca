// Interprets a formula on the tiles of one block. Each instruction covers a strip of rows, which outweighs its dispatch
// and keeps the registers in L1.

constexpr int kStripRows = 16;

// Rows of a register, `step` apart.
template <class T>
struct RowsOf {
  T* data;
  int step;
};

// One vector from each of a few rows. With kEachY, a row is one number.
template <bool kEachY, class T>
KME_INLINE Wide<T> read_rows(const RowsOf<T>& rows, int row, int lane) {
  if constexpr (kEachY) {
    KME_EACH(splat(rows.data[row + i]));
  } else {
    KME_EACH(load(rows.data + (row + i) * rows.step + lane));
  }
}

template <Operation kOperation, bool kEachY, class T>
void run_operation(const RowsOf<T> target, const RowsOf<T> a, const RowsOf<T> b, const RowsOf<T> c, int rows) {
  for (int row = 0; row < rows; row += Wide<T>::kVectors) {
    for (int lane = 0; lane < kTile; lane += kLanes<T>) {
      Wide<T> result = Operations<T>::template apply<kOperation>(
          read_rows<false>(a, row, lane), read_rows<kEachY>(b, row, lane), read_rows<false>(c, row, lane));
      KME_UNROLL for (int i = 0; i < Wide<T>::kVectors; ++i) {
        store(target.data + (row + i) * target.step + lane, result.part[i]);
      }
    }
  }
}

template <class T>
class FormulaBlock {
 public:
  FormulaBlock(const Formula& formula, const Call& call, const Gradients& gradients, const Block& block,
               Scratch& scratch)
      : formula_(formula), block_(block), registers_(formula.registers.size()), sums_(registers_.size()) {
    for (const Variable& variable : formula.variables) {
      Input& input = inputs_.emplace_back(Input{gradients[variable.slot]});
      const Array& operand = call.operands[variable.slot];
      if (variable.side == Extent::kShared) {
        T* lines = scratch.take<T>(variable.width * kTile);
        for (int k = 0; k < variable.width; ++k) {
          registers_[variable.first_register + k] = lines + k * kTile;
          std::fill_n(lines + k * kTile, kTile, T(operand.row<const double>(block.batch)[k]));
        }
      } else {
        input.points = LazyPanels<T>(scratch, operand, block.batch, span_of(variable));
      }
      if (input.totals) input.sums = zero_panels<T>(scratch, span_of(variable), variable.width);
    }
    allocate(scratch);
    for (const auto& [target, value] : formula.constants) std::fill_n(registers_[target], kTile, T(value));
  }

  bool has_gradients() const { return !formula_.gradients.empty(); }

  void evaluate(int x_tile, int y_tile, int rows, T* values) {
    for (std::size_t index = 0; index < inputs_.size(); ++index) {
      const Variable& variable = formula_.variables[index];
      const Input& input = inputs_[index];
      const int tile = variable.side == Extent::kX ? x_tile : variable.side == Extent::kY ? y_tile : 0;
      T* points = input.points ? const_cast<T*>(input.points[tile]) : nullptr;
      for (int k = 0; k < variable.width; ++k) {
        if (points) registers_[variable.first_register + k] = points + k * kTile;
        if (input.sums) sums_[variable.first_register + k] = input.sums[tile] + k * kTile;
      }
    }
    registers_[0] = values;
    for (const Instruction& instruction : formula_.prelude) run(instruction, 0, 1);
    for (int first = 0; first < rows; first += kStripRows) {
      for (const Instruction& instruction : formula_.value) run(instruction, first, std::min(kStripRows, rows - first));
    }
  }

  // For the tile last evaluated. The weights are the other factors, and `copies` counts a tile's transpose.
  void add_gradients(const T* weights, const Region& region, bool on_y, int copies) {
    registers_[1] = const_cast<T*>(weights);
    for (int first = 0; first < region.rows; first += kStripRows) {
      const int rows = std::min(kStripRows, region.rows - first);
      for (const Instruction& instruction : formula_.gradients) {
        if (instruction.operation < Operation::pull) {
          run(instruction, first, rows);
        } else if (const Extent side = formula_.registers[instruction.target]; on_y || side != Extent::kY) {
          const T gain = (instruction.operation == Operation::pull ? 1 : -1) * (side == Extent::kShared ? copies : 1);
          region.whole_rows() ? pull<false>(instruction, first, rows, gain)
                              : pull<true>(instruction, first, rows, gain);
        }
      }
    }
  }

  void commit(double scale) const {
    for (std::size_t index = 0; index < inputs_.size(); ++index) {
      const Variable& variable = formula_.variables[index];
      const Input& input = inputs_[index];
      if (input.totals && variable.side != Extent::kShared) {  // in a symmetric term, each point is on both sides
        input.totals->add(block_.batch, span_of(variable), input.sums, block_.term->symmetric ? 2 * scale : scale);
      } else if (input.totals) {
        for (int at = 0; at < variable.width * kTile; ++at) {
          input.totals->add(block_.batch, at / kTile, scale * input.sums.data[at]);
        }
      }
    }
  }

 private:
  struct Input {
    Totals* totals;
    LazyPanels<T> points = {};
    Panels<T> sums = {};
  };

  Span span_of(const Variable& variable) const {
    return variable.side == Extent::kX ? block_.x : variable.side == Extent::kY ? block_.y : Span{0, kTile, 1};
  }

  // The registers after the two tiles and the variables.
  void allocate(Scratch& scratch) {
    const std::size_t first =
        formula_.variables.empty() ? 2 : formula_.variables.back().first_register + formula_.variables.back().width;
    const auto size = [&](std::size_t index) {
      const Extent extent = formula_.registers[index];
      return extent == Extent::kTile ? kTileSize : extent == Extent::kStrip ? kStripRows * kTile : kTile;
    };
    std::int64_t total = 0;
    for (std::size_t index = first; index < registers_.size(); ++index) total += size(index);
    T* next = scratch.take<T>(total);
    for (std::size_t index = first; index < registers_.size(); ++index)
      registers_[index] = std::exchange(next, next + size(index));
  }

  KME_INLINE RowsOf<T> rows_of(int index, int first) const {
    const Extent extent = formula_.registers[index];
    const int step = extent >= Extent::kStrip ? kTile : 0;
    return {registers_[index] + (extent == Extent::kTile ? first * kTile : 0), step};
  }

  void run(const Instruction& instruction, int first, int rows) const {
    const auto [operation, target, a, b, c] = instruction;
    const bool each_y = formula_.registers[b] == Extent::kY && formula_.registers[target] >= Extent::kStrip;
    const RowsOf<T> second = each_y ? RowsOf<T>{registers_[b] + first, 1} : rows_of(b, first);
    switch (operation) {
#define KME_CASE(name)                                                                                       \
  case Operation::name:                                                                                      \
    if constexpr (Operation::name < Operation::pull) {                                                       \
      constexpr bool kReadsB = Operation::name < Operation::negate;                                          \
      (each_y ? run_operation<Operation::name, kReadsB, T>                                                   \
              : run_operation<Operation::name, false, T>)(rows_of(target, first), rows_of(a, first), second, \
                                                          rows_of(c, first), rows);                          \
    }                                                                                                        \
    break;
      KME_OPERATIONS(KME_CASE)
    }
  }

  // A formula may be infinite on the pairs that a tile leaves out, so there its share is masked, not multiplied by 0.
  template <bool kMasked>
  void pull(const Instruction& instruction, int first, int rows, T gain) const {
    T* sums = sums_[instruction.target];
    if (!sums) return;
    const RowsOf<T> a = rows_of(instruction.a, first), b = rows_of(instruction.b, first), weights = rows_of(1, first);
    const auto share = [=](int row, int lane) {
      const Vec<T> product = load(a.data + row * a.step + lane) * load(b.data + row * b.step + lane);
      return !kMasked ? product : load(weights.data + row * kTile + lane) != 0 ? product : Vec<T>{};
    };
    if (formula_.registers[instruction.target] != Extent::kY) {
      alignas(64) T partial[kTile] = {};
      add_over_rows(rows, partial, share);
      for (int i = 0; i < kTile; i += kLanes<T>) store(sums + i, load(sums + i) + load(partial + i) * gain);
      return;
    }
    for (int row = 0; row < rows; row += kLanes<T>) {  // a square of partial sums, transposed, adds up along its rows
      alignas(64) T square[kLanes<T> * kLanes<T>];
      KME_UNROLL for (int r = 0; r < kLanes<T>; ++r) {
        Vec<T> total = {};
        for (int lane = 0; lane < kTile && row + r < rows; lane += kLanes<T>) total += share(row + r, lane);
        store(square + r * kLanes<T>, total);
      }
      transpose_square(square, kLanes<T>, square, kLanes<T>);
      Vec<T> total = {};
      KME_UNROLL for (int r = 0; r < kLanes<T>; ++r) total += load(square + r * kLanes<T>);
      store(sums + first + row, load(sums + first + row) + total * gain);
    }
  }

  const Formula& formula_;
  const Block& block_;
  std::vector<Input> inputs_;
  std::vector<T*> registers_, sums_;  // the sums are those of a variable's column on the current tile
};
