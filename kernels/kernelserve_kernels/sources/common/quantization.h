// The arithmetic of quantization that the GPU and the CPU share.
#pragma once
#include "common/numbers.h"

// As bits, magnitudes keep their order, and NaN is above them all.
template <class T> KS_FN T greater_magnitude(T peak, T x) {
  using Bits = Choose<sizeof(T) == 4, u32, u64>;
  return bit_cast<T>(larger(bit_cast<Bits>(peak), bit_cast<Bits>(magnitude(x))));
}

// The scale of a slice whose greatest magnitude is `peak`.
template <class T> KS_FN f32 quantization_scale(T peak, T qmax) {
  return peak < infinity<T>() ? f32(peak / qmax) : not_a_number<f32>();
}

// These take one value or a CPU's vector. NaN stays NaN.
template <class T> KS_FN T clamped(T x, T limit) {
  const T below = limit < x ? limit : x;
  return -limit > below ? -limit : below;
}

// A quotient that only remains to be rounded to Y.
template <class Y, class T> KS_FN T bounded(T quotient, T qmax) {
  if constexpr (is_same<Y, i8>) quotient = quotient == quotient ? quotient : T{};
  return clamped(quotient, qmax);
}

// Adding this rounds to the nearest even integer, and leaves that integer in the low bits.
template <class T> KS_FN constexpr T integer_rounder() {
  return T(is_same<T, f32> ? 0x1.8p23 : 0x1.8p52);
}
