// What both ways to find quantiles share: the order of values, and from ranks to results.
// Parameters: Y, MOST_QUANTILES.
#pragma once
#include "distribution/block.h"

// Keys are unsigned integers that sort as their values do, with -0 before 0, and NaN last.
using Keys = Group<Bits>;
constexpr int KEY_BITS = 8 * sizeof(Bits);
constexpr Bits SIGN = Bits(1) << (KEY_BITS - 1), NAN_KEY = ~Bits(0);

KS_FN Keys keys_of(Values x) {
  const Keys bits = bit_cast<Keys>(x);
  return x == x ? bits ^ ((0 - (bits >> (KEY_BITS - 1))) | SIGN) : ~Keys{};
}

// The value's bits are zeros outside `known`, whatever the key has there.
KS_FN f64 value_of(Bits key, Bits known = ~Bits(0)) {
  return bit_cast<Value>((key & SIGN ? key ^ SIGN : ~key) & known);
}

// Each quantile lies between the elements of two ranks, which may be the same.
struct Quantiles {
  Y* y;
  i64 propagates_nan;
  i64 rounds_up[2];  // for the first and the second rank
  i64 count;
  f64 shares[MOST_QUANTILES];

  // `present` counts the slice's elements that are not NaN.
  KS_FN bool are_nan(const Slices& slices, i64 present) const {
    return present == 0 || (propagates_nan && present < slices.length);
  }

  KS_FN f64 position(const Slices& slices, i64 present, int which) const {
    return rounded_product(f64(present * slices.repeats - 1), shares[which]);
  }

  KS_FN i64 rank(const Slices& slices, i64 present, int which, bool second) const {
    const f64 exact = position(slices, present, which);
    const i64 rank = i64(exact) + ((second ? rounds_up[1] : rounds_up[0]) && f64(i64(exact)) < exact);
    // Past 2^53 elements, the last position may have been rounded up.
    return slices.repeats == 1 ? rank : smaller(rank / slices.repeats, present - 1);
  }

  // NumPy's formula, unless a value is infinite or the gap overflows.
  KS_FN f64 between(f64 a, f64 b, const Slices& slices, i64 present, int which) const {
    const f64 exact = position(slices, present, which), t = exact - f64(i64(exact)), gap = b - a;
    if (a == b) return a;
    if (gap == infinity<f64>()) return a * (1 - t) + b * t;
    return t < 0.5 ? a + rounded_product(gap, t) : b - rounded_product(gap, 1 - t);
  }

  KS_FN void write(const Slices& slices, i64 slice, int which, f64 value) const {
    y[which * slices.count + slice] = convert<Y>(value);
  }
};
