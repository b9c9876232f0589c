// The vector unit's floating-point instructions, which round to nearest and keep subnormals.
#pragma once
#include <cmath>
#include <limits>

#include "opcodes.h"

template <class T> constexpr int FRACTION_BITS = BITS<T> == 16 ? 10 : BITS<T> == 32 ? 23 : 52;
template <class T> constexpr Bits<T> QUIET = Bits<T>(1) << (FRACTION_BITS<T> - 1);
template <class T> constexpr int BIAS = (1 << (BITS<T> - FRACTION_BITS<T> - 2)) - 1;
template <class T> constexpr T BELOW_ONE = 1 - std::numeric_limits<T>::epsilon() / 2;

template <class T> int stored_exponent(T x) {
  return bit_cast<Bits<T>>(x) >> FRACTION_BITS<T> & (2 * BIAS<T> + 1);
}

template <class T> bool is_signalling(T x) { return x != x && !(bit_cast<Bits<T>>(x) & QUIET<T>); }

// These skip a NaN unless it signals, and put -0 below +0.
template <class T> T larger(T a, T b) {
  if (is_signalling(a) || is_signalling(b)) return a + b;
  if (a == b) return bit_cast<T>(Bits<T>(bit_cast<Bits<T>>(a) & bit_cast<Bits<T>>(b)));
  return a > b || b != b ? a : b;
}
template <class T> T smaller(T a, T b) { return -larger<T>(-a, -b); }

// A place in the mask of `v_cmp_class`: the two NaNs, and then from -infinity up to +infinity.
template <class T> int class_of(T x) {
  if (x != x) return !is_signalling(x);
  const int size = stored_exponent(x) > 2 * BIAS<T> ? 3 : stored_exponent(x) ? 2 : x != 0;
  return bit_cast<Bits<T>>(x) >> (BITS<T> - 1) ? 5 - size : 6 + size;
}

template <class To> To saturated(f64 x) {
  using Limits = std::numeric_limits<To>;
  return x != x ? 0 : To(std::clamp<f64>(x, Limits::min(), Limits::max()));
}

inline u32 to_bfloat16(f32 x) {
  const u32 bits = bit_cast<u32>(x);
  return (x != x ? bits | QUIET<f32> : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline u32 side_by_side(f16 low, f16 high) { return bit_cast<u32>(std::array{low, high}); }

template <class T> void arithmetic() {
  const string type = suffix<T>();
  vector("add" + type, [](T a, T b) -> T { return a + b; });
  vector("sub" + type, [](T a, T b) -> T { return a - b; });
  vector("subrev" + type, [](T a, T b) -> T { return b - a; });
  vector("mul" + type, [](T a, T b) -> T { return a * b; });
  vector("min" + type, smaller<T>);
  vector("max" + type, larger<T>);
  comparisons<T>();
  define("v_cmp_class" + type, [](Wave& w) {
    const auto is_among = [](T x, u32 classes) -> bool { return classes >> class_of(x) & 1; };
    w.write_mask(0, evaluate_lanes(is_among, w, 1));
  });
  if constexpr (BITS<T> < 64) {
    vector("min3" + type, [](T a, T b, T c) { return smaller(smaller(a, b), c); });
    vector("max3" + type, [](T a, T b, T c) { return larger(larger(a, b), c); });
    vector("med3" + type, [](T a, T b, T c) {
      if (a != a || b != b || c != c) return smaller(smaller(a, b), c);
      return larger(smaller(a, b), smaller(larger(a, b), c));
    });
    packed("add" + type, [](T a, T b) -> T { return a + b; });
    packed("mul" + type, [](T a, T b) -> T { return a * b; });
  }
}

template <class T> void single_and_double() {
  const string type = suffix<T>();
  for (string name : {"fma", "fmac", "fmaak", "fmamk"}) {
    vector(name + type, [](T a, T b, T c) { return std::fma(a, b, c); });
  }
  vector("trunc" + type, [](T x) { return std::trunc(x); });
  vector("floor" + type, [](T x) { return std::floor(x); });
  vector("ceil" + type, [](T x) { return std::ceil(x); });
  vector("rndne" + type, [](T x) { return std::rint(x); });
  vector("fract" + type, [](T x) { return std::min(x - std::floor(x), BELOW_ONE<T>); });
  vector("ldexp" + type, [](T x, i32 power) { return std::ldexp(x, power); });
  vector("frexp_mant" + type, [](T x) { int power; return std::frexp(x, &power); });
  vector("frexp_exp_i32" + type, [](T x) { return x && std::isfinite(x) ? std::ilogb(x) + 1 : 0; });
  vector("cvt" + type + "_i32", [](i32 x) { return T(x); });
  vector("cvt" + type + "_u32", [](u32 x) { return T(x); });
  vector("cvt_i32" + type, [](T x) { return saturated<i32>(x); });
  vector("cvt_u32" + type, [](T x) { return saturated<u32>(x); });
}

// Each source is a float, or the half of a register that the operand names.
template <class Result> void mixed_fma(const string& name) {
  define("v_fma_" + name, [](Wave& w) {
    const auto source = [&](u32 n) {
      return w[n].width ? evaluate_lanes([](f16 x) { return f32(x); }, w, n) : w.read<f32>(n);
    };
    const auto a = source(1), b = source(2), c = source(3);
    w.write(0, by_lane([&](int lane) { return Result(std::fma(a[lane], b[lane], c[lane])); }));
  });
}

// gfx942 has the formats with no -0 ("fnuz"), and gfx950 the Open Compute Project's. A conversion
// searches the values, so it shares no method with the kernels. What overflow gives depends on a
// mode, so here it is NaN, which no kernel wants.
template <int MANTISSA, bool IS_FNUZ> struct Float8 {
  static constexpr u32 LAST = IS_FNUZ ? 0x7f : MANTISSA == 3 ? 0x7e : 0x7b;

  static f32 size_of(u32 code) {
    const int exponent = code >> MANTISSA, bias = (1 << (6 - MANTISSA)) - !IS_FNUZ;
    const u32 digits = code % (1 << MANTISSA) + (exponent ? 1 << MANTISSA : 0);
    return std::ldexp(f32(digits), std::max(exponent, 1) - bias - MANTISSA);
  }

  static f32 decode(u32 word) {
    const u32 code = word & 0x7f, is_negative = word & 0x80;
    if (IS_FNUZ && is_negative && !code) return NAN;
    const f32 size = code <= LAST ? size_of(code) : code == 0x7c ? INFINITY : NAN;
    return is_negative ? -size : size;
  }

  static u32 encode(f32 x) {
    u32 code = 0;
    for (u32 next = 0x80; next; next /= 2) {
      const f32 tie = (size_of(code + next - 1) + size_of(code + next)) / 2;
      if (std::abs(x) > tie || (std::abs(x) == tie && next > 1)) code += next;
    }
    if (x != x || code > LAST) return IS_FNUZ ? 0x80 : 0x7f;
    return code | (std::signbit(x) && (code || !IS_FNUZ)) << 7;
  }

  static void define(string name) {
    const string family = IS_FNUZ ? "_gfx942" : "_gfx950";
    vector("cvt_f32_" + name + family, decode);
    vector("cvt_pk_" + name + "_f32" + family,
           [](f32 low, f32 high) { return encode(low) | encode(high) << 8; });
  }
};

inline void define_floats() {
  Float8<3, true>::define("fp8"), Float8<3, false>::define("fp8");
  Float8<2, true>::define("bf8"), Float8<2, false>::define("bf8");
  arithmetic<f16>(), arithmetic<f32>(), arithmetic<f64>();
  single_and_double<f32>(), single_and_double<f64>();
  packed("fma_f32", [](f32 a, f32 b, f32 c) { return std::fma(a, b, c); });
  packed("min_f16", smaller<f16>);
  packed("max_f16", larger<f16>);
  mixed_fma<f32>("mix_f32"), mixed_fma<f16>("mixlo_f16"), mixed_fma<f16>("mixhi_f16");

  vector("cvt_f32_f16", [](f16 x) { return f32(x); });
  vector("cvt_f16_f32", [](f32 x) { return f16(x); });
  vector("cvt_f64_f32", [](f32 x) { return f64(x); });
  vector("cvt_f32_f64", [](f64 x) { return f32(x); });
  vector("cvt_f32_bf16", [](u16 x) { return u32(x) << 16; });
  vector("cvt_f32_ubyte0", [](u32 x) { return f32(u8(x)); });
  vector("cvt_f32_ubyte1", [](u32 x) { return f32(u8(x >> 8)); });
  vector("cvt_f32_ubyte2", [](u32 x) { return f32(u8(x >> 16)); });
  vector("cvt_f32_ubyte3", [](u32 x) { return f32(u8(x >> 24)); });
  vector("pack_b32_f16", side_by_side);
  vector("cvt_pk_f16_f32", [](f32 low, f32 high) { return side_by_side(f16(low), f16(high)); });
  vector("cvt_pk_bf16_f32", [](f32 a, f32 b) { return to_bfloat16(a) | to_bfloat16(b) << 16; });
}
