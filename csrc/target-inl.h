// The whole SIMD core, compiled once for each instruction set. The including file defines:
//   KME_TARGET        the function that returns this target
//   KME_VECTOR_BYTES  the width of a vector
//   KME_X86(name)     on x86, the intrinsic of that width
//   KME_FEATURES      the instruction sets to enable, if any

// Everything shared between targets comes before the pragma, so that the linker can pick any copy of it.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <optional>
#include <type_traits>
#include <utility>

#if defined(KME_X86)
#include <immintrin.h>
#endif

#include "blocks.h"
#include "grid.h"
#include "problem.h"
#include "schedule.h"
#include "tasks.h"

#define KME_PRAGMA_TEXT(text) _Pragma(#text)
#define KME_PRAGMA(text) KME_PRAGMA_TEXT(text)

#if defined(KME_FEATURES) && defined(__clang__)
KME_PRAGMA(clang attribute push(__attribute__((target(KME_FEATURES))), apply_to = function))
#elif defined(KME_FEATURES)
#pragma GCC push_options
KME_PRAGMA(GCC target(KME_FEATURES))
#endif

namespace kme {
namespace {
// clang-format off: each file builds on those before it
#include "simd-inl.h"
#include "functions-inl.h"
#include "profiles-inl.h"
#include "panels-inl.h"
#include "tiles-inl.h"
#include "products-inl.h"
#include "bfloat16-inl.h"
#include "distances-inl.h"
#include "envelope-inl.h"
#include "operations-inl.h"
#include "formula-inl.h"
#include "factor-inl.h"
#include "softmax-inl.h"
#include "sweep-inl.h"
#include "fourier-inl.h"
#include "splines-inl.h"
#include "cells-inl.h"
#include "grid-inl.h"
// clang-format on
}  // namespace
}  // namespace kme

#if defined(KME_FEATURES) && defined(__clang__)
#pragma clang attribute pop
#elif defined(KME_FEATURES)
#pragma GCC pop_options
#endif

kme::Target kme::KME_TARGET() {
  return {{reduce<float>, reduce<double>}, {fourier_sums<float>, fourier_sums<double>}, spread, gather, bounds};
}
