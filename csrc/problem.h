// What the core computes, as plain data. torchkme/_backends/terms.py and profiles.py define the meaning.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "formula.h"

namespace kme {

enum class Family { kExp, kPower, kMatern };
enum class Argument { kDistance, kCross, kDot, kMatrix, kFormula };
enum class Pairs { kAll, kDistinct, kUpper, kLower };
enum class Reduction { kProduct, kForm, kDense, kSoftmax };

constexpr int kAbsent = -1;
// Below this width, packing features as pairs of bfloat16 costs what their products save.
constexpr int kLeastPairedWidth = 32;

// polynomial(u) exp(-u) / u^pole
struct MaternForm {
  std::vector<double> polynomial;
  int pole;
};

struct Profile {
  Family family;
  double power, offset;
  std::vector<double> weights, rates;
  MaternForm matern, lower_matern;  // of this power, and of the one below, which gives the slope
};

// Operands are slots: positions in Call::operands, or kAbsent.
struct Factor {
  Argument argument;
  Profile profile;
  int x, y, metric, u, v, x_offset, y_offset;
  int repeats;  // how often it stands in its term; it is evaluated once
  bool decays;  // whether an envelope takes over its tail
  std::optional<Formula> formula;
};

// The factor exp(-x_i - y_j).
struct Shift {
  int x, y;
};

struct Term {
  std::vector<Factor> factors;
  int gain;
  double coefficient;
  Pairs pairs;
  int mean;
  bool symmetric;
  std::vector<Shift> shifts;
};

struct Program {
  std::vector<Term> terms;
  std::vector<int> wanted;      // the slots whose gradients a form returns
  std::vector<int> points;      // the slots in the call's dtype
  std::vector<int> parameters;  // those of metrics, gains and shifts, which are float64
};

// A batch of row-major matrices.
struct Array {
  std::uintptr_t address;
  std::int64_t batch_stride, rows, width;

  template <class T>
  T* row(std::int64_t batch, std::int64_t index = 0) const {
    return reinterpret_cast<T*>(address) + batch * batch_stride + index * width;
  }
};

// The signature of torch's stable torch_parallel_for.
using ParallelFor = std::int32_t (*)(std::int64_t, std::int64_t, std::int64_t,
                                     void (*)(std::int64_t, std::int64_t, void*), void*);

struct Threads {
  ParallelFor parallel_for;
  int count;
  std::function<void()> check_interrupt;  // throws to cancel; only the calling thread runs it
};

// Product: the last operand is the vectors.
// Softmax: likewise. The results are the product of the normalised matrix, and the float64 logarithms of the row sums.
// Form: the results are the value, then the wanted gradients.
// Dense: the result is the transposed matrix.
struct Call {
  Reduction reduction;
  const Program& program;
  std::vector<Array> operands, results;
  std::int64_t batch;
  bool may_round = false;  // the points, to bfloat16, in their dot products

  bool has_vectors() const { return reduction == Reduction::kProduct || reduction == Reduction::kSoftmax; }
};

// `totals` is float64 whatever the inputs are: its rows are the sums of cosines and of sines. Weights at address 0
// are 1.
struct FourierCall {
  Array totals, points, origin, frequencies, weights;
};

struct GridCall;
struct BoundsCall;

// The entry points of one instruction set, indexed by "is float64".
struct Target {
  void (*reduce[2])(const Call&, const Threads&);
  void (*fourier_sums[2])(const FourierCall&, const Threads&);
  void (*spread)(const GridCall&, const Threads&);
  void (*gather)(const GridCall&, const Threads&);
  void (*bounds)(const BoundsCall&);
};

Target baseline_target();
#if defined(__x86_64__)
Target avx2_target();
Target avx512_target();
#endif

}  // namespace kme
