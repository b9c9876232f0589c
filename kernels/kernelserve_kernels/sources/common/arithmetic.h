// The exact functions of an expression. Each gives NumPy's result, to the bit, on every device.
// Integers wrap around. A CPU's compiler can vectorise them, because they have no branches or calls,
// and no values of under 32 bits: a small integer is carried in an i32.
#pragma once
#include "common/numbers.h"

namespace arithmetic {

template <class T> using Wrapping = Choose<is_real<T>, T, Choose<sizeof(T) == 8, u64, u32>>;

template <class T> KS_FN T add(T a, T b) { return T(Wrapping<T>(a) + Wrapping<T>(b)); }
template <class T> KS_FN T sub(T a, T b) { return T(Wrapping<T>(a) - Wrapping<T>(b)); }
template <class T> KS_FN T div(T a, T b) { return a / b; }

// Never fused with an addition, or a comparison after it could differ between devices.
template <class T> KS_FN T mul(T a, T b) {
#if defined(__CUDA_ARCH__)
  if constexpr (is_real<T>) return is_same<T, f32> ? T(__fmul_rn(a, b)) : T(__dmul_rn(a, b));
#elif defined(__clang__)
#pragma clang fp contract(off)
#elif defined(__FP_FAST_FMA)
  if constexpr (is_real<T>) return multiply_add(a, b, T(-0.0));
#endif
  return T(Wrapping<T>(a) * Wrapping<T>(b));
}

// For integers. A negative power is truncated, as a quotient would be.
template <class T> KS_FN T pow(T base, T exponent) {
  T power = exponent < 0 && base != 1 && base != T(-1) ? 0 : 1;
  for (Wrapping<T> bits = exponent; bits; bits >>= 1, base = mul(base, base)) {
    if (bits & 1) power = mul(power, base);
  }
  return power;
}

template <class T> KS_FN T neg(T x) { return T(-Wrapping<T>(x)); }
template <class T> KS_FN T square(T x) { return mul(x, x); }
template <class T> KS_FN T reciprocal(T x) { return 1 / x; }
template <class T> KS_FN T relu(T x) { return x < 0 ? 0 : x; }
template <class T> KS_FN T sign(T x) { return x != x ? x : x > 0 ? 1 : x < 0 ? -1 : 0; }

template <class T> KS_FN T abs(T x) {
  if constexpr (is_real<T>) return magnitude(x);
  else return x < 0 ? neg(x) : x;
}

#define KS_ROUNDING(name, library) \
  template <class T> KS_FN T name(T x) { \
    if constexpr (is_same<T, f32>) return KS_LIBM(library##f)(x); \
    else if constexpr (is_same<T, f64>) return KS_LIBM(library)(x); \
    else return x; \
  }
KS_ROUNDING(round, rint)
KS_ROUNDING(floor, floor)
KS_ROUNDING(ceil, ceil)
#undef KS_ROUNDING

template <class T> KS_FN T minimum(T a, T b) { return ((a < b) | (a != a)) ? a : b; }
template <class T> KS_FN T maximum(T a, T b) { return ((a > b) | (a != a)) ? a : b; }
template <class T> KS_FN T clamp(T x, T low, T high) { return minimum(maximum(x, low), high); }
template <class T> KS_FN T where(bool condition, T a, T b) { return condition ? a : b; }

template <class T> KS_FN bool is_nan(T x) { return x != x; }
template <class T> KS_FN bool is_inf(T x) { return magnitude(x) == infinity<T>(); }
template <class T> KS_FN bool is_finite(T x) { return magnitude(x) < infinity<T>(); }

template <class T> KS_FN bool lt(T a, T b) { return a < b; }
template <class T> KS_FN bool le(T a, T b) { return a <= b; }
template <class T> KS_FN bool gt(T a, T b) { return a > b; }
template <class T> KS_FN bool ge(T a, T b) { return a >= b; }
template <class T> KS_FN bool eq(T a, T b) { return a == b; }
template <class T> KS_FN bool ne(T a, T b) { return a != b; }

// The sign of a - b, for two types that have no common one.
KS_FN i32 order(i64 a, u64 b) { return ((a < 0) | (u64(a) < b)) ? -1 : u64(a) > b; }
KS_FN i32 order(u64 a, i64 b) { return -order(b, a); }

KS_FN bool negation(bool a) { return !a; }
KS_FN bool both(bool a, bool b) { return a & b; }
KS_FN bool either(bool a, bool b) { return a | b; }

// What is left of a result in the small integer type To.
template <class To> KS_FN i32 wrap(i32 x) {
  constexpr i32 MASK = (1 << 8 * sizeof(To)) - 1, BIAS = To(-1) < 0 ? MASK / 2 + 1 : 0;
  return ((x + BIAS) & MASK) - BIAS;
}

// A float as an integer: truncated and saturated, with NaN as 0.
template <class To, class T> KS_FN auto truncate(T x) {
  using Carrier = Choose<(sizeof(To) < 4), i32, To>;
  constexpr bool IS_SIGNED = To(-1) < 0;
  constexpr u64 HALF = u64(1) << (8 * sizeof(To) - 1);
  constexpr To LOWEST = IS_SIGNED ? To(HALF) : 0, HIGHEST = To(~LOWEST);
  constexpr T END = T(HALF) * (IS_SIGNED ? 1 : 2);
  const T inside = x < END ? larger(x, T(LOWEST)) : 0;
  return x >= END ? Carrier(HIGHEST) : Carrier(inside);
}

// The nearest value of the float type To.
template <class To, class T> KS_FN auto nearest(T x) {
  if constexpr (is_real<To>) {
#if defined(__HIP_DEVICE_COMPILE__) || defined(__CUDA_ARCH__)
    return To(x);
#else
    // Without the test, g++ 12 drops a rounding to f32 of two lanes that are then widened again.
    return is_same<T, f64> && x != x ? not_a_number<To>() : To(x);
  } else if constexpr (is_same<T, f64>) {
    return nearest<To>(round_to_odd(x));
  } else if constexpr (is_same<T, f32> && is_float8<To>) {
    return decode_float8<To, f32>(encode_float8<To, i32>(x));
  } else if constexpr (is_same<T, f32> && is_same<To, bf16>) {
    const u32 bits = bit_cast<u32>(x);
    return x != x ? x : bit_cast<f32>((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
  } else if constexpr (is_same<T, f32>) {
    // The last bit of this power of two is worth one step of a float16, so adding it rounds.
    const f32 rounder = larger(bit_cast<f32>(bit_cast<u32>(x) & 0x7f800000), 0x1p-14f) * 0x1p13f;
    const f32 size = abs(x) >= 65520 ? infinity<f32>() : abs(x) + rounder - rounder;
    return __builtin_copysignf(size, x);
#endif
  } else {
    return widen(convert<To>(x));
  }
}

}  // namespace arithmetic
