// Formulas on vectors. A formula is scalar code, and the compiler vectorises the loop over lanes.
#pragma once
#include "common/functions.h"
#include "cpu/memory.h"

// What an element is loaded as, so that every lane has at least 32 bits. It loses nothing.
template <class T> using Wide = Choose<is_narrow_float<T>, f32, Choose<(sizeof(T) < 4), i32, T>>;

template <class V, class Formula, class Vectors>
KS_INLINE V apply_inline(const Formula& formula, const Vectors& arguments) {
  V results;
  for (int lane = 0; lane < lanes<V>; ++lane) results[lane] = call_on_lane(formula, arguments, lane);
#if !defined(__AVX2__) && !defined(__clang__)
  // Where g++ 12 goes on to convert lane by lane, it would take a true comparison as -1.
  if constexpr (is_same<Element<V>, i32>) asm("" : "+m"(results));
#endif
  return results;
}

template <class V, class Formula, class Vectors>
static KS_OUTLINE V apply_outlined(const Formula& formula, const Vectors& arguments) {
  return apply_inline<V>(formula, arguments);
}

// A kernel may apply its formula in dozens of places, so a long one is compiled only once.
template <class V, class Formula, class Vectors>
KS_INLINE V apply(const Formula& formula, const Vectors& arguments) {
  if constexpr (Formula::length > 12) return apply_outlined<V>(formula, arguments);
  else return apply_inline<V>(formula, arguments);
}
