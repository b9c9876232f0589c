// What the training kernels need of a CPU.
#pragma once
#include "common/functions.h"
#include "cpu/axes.h"
#include "cpu/lanes.h"
#include "cpu/memory.h"

// A state stays in registers only if the loops over its fields are unrolled.
#undef KS_UNROLL
#define KS_UNROLL _Pragma("GCC unroll 8")

KS_INLINE f64 exp_of_negative(f64 x) { return __builtin_exp(x); }
KS_INLINE f64 inverse_root(f64 x) { return 1 / square_root(x); }

// STEP is its stride along the vectors, as in `memory.h`.
template <class T, int ALONG, bool IS_PRESENT = true> struct Operand {
  template <class V> using Loader = RunLoader<V, T, ALONG, IS_PRESENT>;
  static constexpr int STEP = ALONG;
  T* data;
};
using Absent = Operand<f32, 0, false>;

#include "training/passes.h"
