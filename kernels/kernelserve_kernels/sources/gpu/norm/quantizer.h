// Dividing by a scale, and rounding the quotient to 8 bits.
#pragma once
#include "common/quantization.h"
#include "gpu/prelude.h"

// The norm of plain quantization.
template <class T> struct NoNorm {
  static constexpr bool RESCALES = false;
  struct Summary {
    KS_FN T operator()(T x) const { return x; }
  };
  using Transform = Summary;

  static KS_FN Summary of(T) { return {}; }
  template <class Source> static KS_FN Array<Summary, Source::ROWS> summarize(Source&, T) {
    return {};
  }
};

// A float is rounded as it is packed, but an integer would be truncated.
template <class Y, class T> KS_FN auto rounded_for(T x) {
  if constexpr (!is_same<Y, i8>) return x;
  else return i8(bit_cast<Choose<sizeof(T) == 4, u32, u64>>(x + integer_rounder<T>()));
}

// x / scale is taken as x * boost * factor. `boost` is a power of two that keeps the reciprocal in
// the normal range, and is 1 for any ordinary scale.
template <class T> struct Quantizer {
  T boost, factor;

  template <class Stored> static KS_FN Quantizer of(Stored stored) {
    using Wide = Choose<is_same<Stored, f64>, f64, T>;
    const Wide scale = convert<Wide>(stored), size = magnitude(scale);
    const T up = T(0x1p100), down = T(0x1p-100);
    const T boost = size < down ? up : size <= up ? T(1) : down;
    // A finite factor keeps zeros zero, even under a scale of zero.
    return {boost, clamped(T(1 / (scale * boost)), T(is_same<T, f32> ? 0x1p127 : 0x1p1023))};
  }

  template <class Y> KS_FN auto quantize(T x, T qmax) const {
    return rounded_for<Y>(bounded<Y>(x * boost * factor, qmax));
  }
};
