// Element types, conversions between them, and the little that kernels need of a standard library.
// hiprtc has no headers, so this uses built-in types alone.
#pragma once

#if defined(__HIP_DEVICE_COMPILE__) || defined(__CUDA_ARCH__)
#define KS_FN __device__ inline __attribute__((always_inline))
#define KS_UNROLL _Pragma("unroll")
#else
#define KS_FN inline
#define KS_UNROLL
#endif

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;

// These are for storage only: arithmetic happens after `convert`.
struct b8 { u8 bits; };  // true if it is not zero, and written as 0 or 1
struct f16 { u16 bits; };
struct bf16 { u16 bits; };

// Codes past LAST are not finite. A format that has none keeps its NaN where -0 would be.
template <int MANTISSA, int BIAS, int LAST> struct Float8 {
  u8 bits;

  static constexpr int LAST_CODE = LAST;
  static constexpr bool HAS_NEGATIVE_ZERO = LAST < 0x7f;
  // In a float32's bits: how far up a code lies, and what its exponent lacks.
  static constexpr int SHIFT = 23 - MANTISSA, REBIAS = (127 - BIAS) << 23;
  static constexpr int LEAST_NORMAL_BITS = REBIAS + (1 << 23);
  static constexpr int LARGEST_BITS = REBIAS + (LAST << SHIFT);
};
using f8_e4m3fn = Float8<3, 7, 0x7e>;
using f8_e4m3fnuz = Float8<3, 8, 0x7f>;
using f8_e5m2 = Float8<2, 15, 0x7b>;
using f8_e5m2fnuz = Float8<2, 16, 0x7f>;

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;
template <class T> constexpr bool is_half = is_same<T, f16> || is_same<T, bf16>;
template <class T> constexpr bool is_float8 = false;
template <int... FORMAT> constexpr bool is_float8<Float8<FORMAT...>> = true;
template <class T> constexpr bool is_narrow_float = is_half<T> || is_float8<T>;
template <class T> constexpr bool is_real = is_same<T, f32> || is_same<T, f64>;

template <bool FIRST, class A, class B> struct Choice { using Type = A; };
template <class A, class B> struct Choice<false, A, B> { using Type = B; };
template <bool FIRST, class A, class B> using Choose = typename Choice<FIRST, A, B>::Type;

template <class To, class From> KS_FN To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From), "bit_cast keeps the size");
  To to;
#ifdef __CUDA_ARCH__
  memcpy(&to, &from, sizeof to);
#else
  __builtin_memcpy(&to, &from, sizeof to);
#endif
  return to;
}

// Not KS_FN, because hiprtc would then refuse them in constants that a file's top level needs.
#define KS_CONSTEXPR __attribute__((always_inline)) constexpr
template <class T> KS_CONSTEXPR T smaller(T a, T b) { return b < a ? b : a; }
template <class T> KS_CONSTEXPR T larger(T a, T b) { return a < b ? b : a; }

template <class T> KS_FN T infinity() { return T(bit_cast<f32>(0x7f800000u)); }
template <class T> KS_FN T not_a_number() { return T(bit_cast<f32>(0x7fc00000u)); }

#ifdef __CUDA_ARCH__
#define KS_LIBM(name) ::name
#else
#define KS_LIBM(name) __builtin_##name
#endif

KS_FN f32 magnitude(f32 x) { return KS_LIBM(fabsf)(x); }
KS_FN f64 magnitude(f64 x) { return KS_LIBM(fabs)(x); }
KS_FN i32 magnitude(i32 x) { return x < 0 ? -x : x; }
// Wrapping integer arithmetic is done in u64, which holds signed values in two's complement.
KS_FN u64 magnitude(u64 x) { return i64(x) < 0 ? 0 - x : x; }

// Both are correctly rounded on every device.
KS_FN f32 square_root(f32 x) { return KS_LIBM(sqrtf)(x); }
KS_FN f64 square_root(f64 x) { return KS_LIBM(sqrt)(x); }
KS_FN f32 multiply_add(f32 a, f32 b, f32 c) { return KS_LIBM(fmaf)(a, b, c); }
KS_FN f64 multiply_add(f64 a, f64 b, f64 c) { return KS_LIBM(fma)(a, b, c); }

KS_FN f32 widen(bf16 x) { return bit_cast<f32>(u32(x.bits) << 16); }

KS_FN f32 widen(f16 x) {
#if defined(__CUDA_ARCH__)
  f32 wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
#elif defined(__HIP_DEVICE_COMPILE__)
  return bit_cast<_Float16>(x.bits);
#else
  const u32 sign = u32(x.bits & 0x8000) << 16, rest = x.bits & 0x7fff;
  if (rest >= 0x7c00) return bit_cast<f32>(sign | 0x7f800000 | rest << 13);
  if (rest >= 0x0400) return bit_cast<f32>(sign | ((rest << 13) + (112u << 23)));
  return bit_cast<f32>(sign | bit_cast<u32>(f32(rest) * 0x1p-24f));
#endif
}

KS_FN bf16 round_to_bf16(f32 x) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  bf16 narrow;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(x));
  return narrow;
#elif defined(__gfx950__)
  return bit_cast<bf16>(__bf16(x));
#else
  const u32 bits = bit_cast<u32>(x);
  return {u16(x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
#endif
}

KS_FN f16 round_to_f16(f32 x) {
#if defined(__CUDA_ARCH__)
  f16 narrow;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(x));
  return narrow;
#elif defined(__HIP_DEVICE_COMPILE__)
  return {bit_cast<u16>(_Float16(x))};
#else
  const u32 sign = bit_cast<u32>(x) >> 16 & 0x8000, rest = bit_cast<u32>(magnitude(x));
  if (rest >= 0x47800000) return {u16(sign | (x != x ? 0x7e00 : 0x7c00))};
  // Below the normal range, adding a half makes the hardware round at 2^-24.
  if (rest < 0x38800000) return {u16(sign | (bit_cast<u32>(magnitude(x) + 0.5f) - 0x3f000000))};
  return {u16(sign | (rest - (112u << 23) + 0xfff + (rest >> 13 & 1)) >> 13)};
#endif
}

// The 8-bit floats' conversions take one value or a CPU's vector. Each code has 32 bits to itself.
template <class T, class Floats, class Ints> KS_FN Floats decode_float8(Ints code) {
  const Ints rest = code & 0x7f;
  // A subnormal code, read as a normal one, is halfway from its value to the least normal value.
  const Floats normal = bit_cast<Floats>((rest << T::SHIFT) + T::REBIAS);
  const Floats subnormal = normal + normal - bit_cast<f32>(T::LEAST_NORMAL_BITS);
  Ints bits = bit_cast<Ints>(subnormal < normal ? subnormal : normal);
  if constexpr (!T::HAS_NEGATIVE_ZERO) bits = code == 0x80 ? 0x7fc00000 : bits;
  else if constexpr (!is_same<T, f8_e5m2>) bits = rest > T::LAST_CODE ? 0x7fc00000 : bits;
  else bits = rest > T::LAST_CODE ? bits | 0x7f800000 : bits;
  return bit_cast<Floats>(bits | (code & 0x80) << 24);
}

template <class T, class Ints, class Floats> KS_FN Ints encode_float8(Floats x) {
  const Ints bits = bit_cast<Ints>(x), rest = bits & 0x7fffffff, sign = bits >> 24 & 0x80;
  const Ints clamped = rest < T::LARGEST_BITS ? rest : T::LARGEST_BITS;
  const Ints power = (rest < T::LEAST_NORMAL_BITS ? T::LEAST_NORMAL_BITS : clamped) & 0x7f800000;
  // The last bit of this power of two is worth one step of T, so adding it rounds and counts steps.
  const Ints rounder = power + (T::SHIFT << 23);
  const Floats sum = bit_cast<Floats>(clamped) + bit_cast<Floats>(rounder);
  const Ints steps = bit_cast<Ints>(sum) - rounder;
  const Ints code = steps + ((power - T::LEAST_NORMAL_BITS) >> T::SHIFT);
  if constexpr (T::HAS_NEGATIVE_ZERO) return x != x ? 0x7f : code | sign;
  else return x != x ? 0x80 : code == 0 ? code : code | sign;
}

// A GPU converts at most one family of 8-bit floats, two at a time. `low` becomes the low byte.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
template <class T> constexpr bool has_instructions = is_same<T, f8_e4m3fn> || is_same<T, f8_e5m2>;

template <class T> KS_FN u16 encode_by_instruction(f32 low, f32 high) {
  u16 pair;
  if constexpr (is_same<T, f8_e5m2>) {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <class T> KS_FN f32 decode_by_instruction(T x) {
  u32 halves = x.bits << 8;  // e5m2 is the high byte of a float16
  if (is_same<T, f8_e4m3fn>) asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(u16(x.bits)));
  return widen(f16{u16(halves)});
}
#elif defined(__gfx942__) || defined(__gfx950__)
#ifdef __gfx942__
template <class T> constexpr bool has_instructions = !T::HAS_NEGATIVE_ZERO;
#else
template <class T> constexpr bool has_instructions = T::HAS_NEGATIVE_ZERO;
#endif
template <class T> constexpr bool is_e5m2 = is_same<T, f8_e5m2> || is_same<T, f8_e5m2fnuz>;

template <class T> KS_FN u16 encode_by_instruction(f32 low, f32 high) {
  // The instructions do not saturate, and the median would lose a NaN.
  const f32 largest = bit_cast<f32>(T::LARGEST_BITS);
  low = low != low ? low : __builtin_amdgcn_fmed3f(low, largest, -largest);
  high = high != high ? high : __builtin_amdgcn_fmed3f(high, largest, -largest);
  return is_e5m2<T> ? __builtin_amdgcn_cvt_pk_bf8_f32(low, high, 0, false)
                    : __builtin_amdgcn_cvt_pk_fp8_f32(low, high, 0, false);
}

template <class T> KS_FN f32 decode_by_instruction(T x) {
  return is_e5m2<T> ? __builtin_amdgcn_cvt_f32_bf8(x.bits, 0)
                    : __builtin_amdgcn_cvt_f32_fp8(x.bits, 0);
}
#else
template <class T> constexpr bool has_instructions = false;
template <class T> KS_FN u16 encode_by_instruction(f32 low, f32 high);
template <class T> KS_FN f32 decode_by_instruction(T x);
#endif

template <int... FORMAT> KS_FN f32 widen(Float8<FORMAT...> x) {
  if constexpr (has_instructions<decltype(x)>) return decode_by_instruction(x);
  else return decode_float8<decltype(x), f32>(i32(x.bits));
}

template <class T> KS_FN u32 round_pair_to_float8(f32 low, f32 high) {
  if constexpr (has_instructions<T>) {
    return encode_by_instruction<T>(low, high);
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  } else if constexpr (is_same<T, f8_e4m3fnuz>) {
    // Its codes are those of e4m3fn for twice the value, but for three. -0 loses its sign, and the
    // largest value and NaN, which is always positive here, are each one code further on.
    const u32 pair = encode_by_instruction<f8_e4m3fn>(2 * low, 2 * high);
    const u32 without_negative_zero = pair & (((pair & 0x7f7f) + 0x7f7f) | 0x7f7f);
    return without_negative_zero + !(magnitude(low) <= 232) + (magnitude(high) <= 232 ? 0 : 0x100);
#endif
  } else {
    return encode_float8<T, i32>(low) | encode_float8<T, i32>(high) << 8;
  }
}

// An inexact result gets an odd last bit, so that rounding it again is as good as rounding once.
KS_FN f32 round_to_odd(f64 x) {
  const f32 nearest = f32(x);
  const u32 toward_zero = bit_cast<u32>(nearest) - (magnitude(f64(nearest)) > magnitude(x));
  return bit_cast<f32>(toward_zero | (f64(nearest) != x));
}

// The same for 64-bit integers, one or a vector, to the bits that float64 holds.
template <class Longs> KS_FN Longs round_to_53_bits(Longs x) {
  const Longs high = x >> 53, odd = (x | ((x & 0x7ff) + 0x7ff)) & ~0x7ff;
  return ((high + 1) & ~1) == 0 ? x : odd;
}

// Whether a narrow float may be reached through the nearest float32. An integer that this rounds
// is too large for all of them but bfloat16.
template <class To, class From> constexpr bool rounds_through_f32 =
    !is_same<From, f64> && (sizeof(From) < 4 || !is_same<To, bf16>);

// Rounds to nearest even, once. An 8-bit float saturates, and an integer is a C++ cast.
template <class To, class From> KS_FN To convert(From x) {
  if constexpr (is_same<From, b8>) return convert<To>(smaller<u8>(x.bits, 1));
  else if constexpr (is_same<To, From>) return x;
  else if constexpr (is_narrow_float<From>) return convert<To>(widen(x));
  else if constexpr (is_same<To, b8>) return {x != 0};
  else if constexpr (!is_narrow_float<To>) return To(x);
  else if constexpr (is_same<From, f32>) {
    if constexpr (is_same<To, f16>) return round_to_f16(x);
    else if constexpr (is_same<To, bf16>) return round_to_bf16(x);
    else return {u8(round_pair_to_float8<To>(x, 0))};
  } else if constexpr (rounds_through_f32<To, From>) return convert<To>(f32(x));
  else if constexpr (is_real<From> || sizeof(From) < 8) return convert<To>(round_to_odd(f64(x)));
  else return convert<To>(f64(round_to_53_bits(x)));
}
