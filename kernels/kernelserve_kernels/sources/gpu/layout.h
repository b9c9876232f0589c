// From a flat index over some axes to an offset in memory.
#pragma once
#include "gpu/prelude.h"

// Division by multiplication, for dividends below 2^63. GPUs have no divide instruction.
struct Divisor {
  i64 value;
  u64 multiplier;
  i64 shift;

  KS_FN i64 quotient(i64 dividend) const {
    return i64(multiply_high(u64(dividend) << 1, multiplier) >> int(shift));
  }
};

constexpr int ANY_STEP = -1;

// STEP is the innermost axis's stride where that is known to be 0 or 1, else ANY_STEP.
template <int RANK, int STEP> struct Layout {
  static constexpr int rank = RANK, step = STEP;
  i64 stride;
  Divisor length;
  Layout<RANK - 1, ANY_STEP> outer;

  KS_FN i64 offset(i64 index) const {
    const i64 rest = length.quotient(index);
    return outer.offset(rest) + (index - rest * length.value) * (STEP == ANY_STEP ? stride : STEP);
  }
};

template <int STEP> struct Layout<1, STEP> {
  static constexpr int rank = 1, step = STEP;
  i64 stride;

  KS_FN i64 offset(i64 index) const { return index * (STEP == ANY_STEP ? stride : STEP); }
};
