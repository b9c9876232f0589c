// Quantization, a vector at a time.
#pragma once
#include "common/quantization.h"
#include "cpu/memory.h"
#include "cpu/norms.h"

// The norm of plain quantization.
struct NoNorm {
  static constexpr bool HAS_VARIANCE = false, IS_CENTRED = false, REPLACES = false;

  template <class V, class Block> static KS_INLINE Summary<V> measure(const Block&) {
    return {V{}, V{}, V{}, V{}};
  }
  static KS_INLINE Summary<f64> merge(Summary<f64>, Summary<f64>, f64) { return {}; }
  template <class V> static KS_INLINE Transform<V> finish(const Summary<V>&, f64) {
    return {V{}, V{}, V{}, V{}, splat<Integers<V>>(-1)};
  }
  template <class V> static KS_INLINE V as_measured(V x, V) { return x; }
  template <class V> static KS_INLINE V apply(V x, V, V, V) { return x; }
};

// `greater_magnitude`, as the term of a pass.
struct Magnitudes : Differences {
  template <class V> static KS_INLINE V combine(V a, V b) {
    const auto first = Integers<V>(a), second = Integers<V>(b);
    return V(first > second ? first : second);
  }
};

// The greatest magnitude among `count` values, which `vector_at(first, lanes_used)` gives.
template <class V, class Source> KS_INLINE Element<V> peak_of(i64 count, Source vector_at) {
  V peaks{};
  i64 at = 0;
  for (; at + lanes<V> <= count; at += lanes<V>)
    peaks = Magnitudes::combine(peaks, magnitude(vector_at(at, Whole{})));
  if (const int used = count - at) {
    const V last = magnitude(vector_at(at, used));
    peaks = Magnitudes::combine(peaks, lane_numbers<V>() < used ? last : V{});
  }
  return merge_lanes<V>(Pass<V, Magnitudes>{peaks, V{}}).first[0];
}

// What to store as Y. A true division hides behind the memory's time, and suits every scale.
template <class Y, class V> KS_INLINE V quantized(V x, V scale, V qmax) {
  const V quotient = bounded<Y>((x == 0) & (scale == 0) ? x : x / scale, qmax);
  constexpr auto ROUNDER = integer_rounder<Element<V>>();
  return is_same<Y, i8> ? (quotient + ROUNDER) - ROUNDER : quotient;
}

// An f64 scale may lie beyond the range of f32 values. A power of two brings it within.
template <class Y, class V, class Doubles> KS_INLINE V quantized(V x, Doubles scale, V qmax) {
  const V size = magnitude(cast<f32>(scale)), up = splat<V>(0x1p100f), down = 1 / up;
  const V boost = size < down ? up : size <= up ? splat<V>(1) : down;
  return quantized<Y>(x * boost, cast<f32>(scale * cast<f64>(boost)), qmax);
}
