// A 16-bit float and its pair in software, with CUDA's functions. `H` and `H2` are the two types.
// Each operation is done in float and rounded once more, which changes no sum, product or quotient.
#pragma once

// Rounds to odd, so that rounding again to 16 bits is as good as rounding once.
KS_DEVICE float ks_to_float(double x) {
  const float near = float(x);
  if (near == x || x != x) return near;
  return __uint_as_float((__float_as_uint(near) - (fabs(double(near)) > fabs(x))) | 1);
}

KS_DEVICE float ks_to_float(float x) { return x; }
template <class T> KS_DEVICE auto ks_to_float(T x) -> decltype(float(x)) {
  return ks_to_float(double(x));
}

#define KS_HALF_TYPES(H, H2, FORMAT)                                                           \
  struct H##_raw { unsigned short x; };                                                        \
  struct H {                                                                                   \
    unsigned short ks_bits;                                                                    \
    H() = default;                                                                             \
    __device__ constexpr H(H##_raw raw) : ks_bits(raw.x) {}                                    \
    template <class T, class = decltype(float(*(T*)nullptr))>                                  \
    __device__ H(T x) : ks_bits(FORMAT::narrow(ks_to_float(x))) {}                             \
    __device__ operator float() const { return FORMAT::widen(ks_bits); }                       \
    __device__ operator H##_raw() const { return {ks_bits}; }                                  \
  };                                                                                           \
  struct alignas(4) H2 {                                                                       \
    H x, y;                                                                                    \
    H2() = default;                                                                            \
    __device__ H2(H x, H y) : x(x), y(y) {}                                                    \
  };

#define KS_HALF_CONVERSIONS(H, H2, NAME)                                                       \
  KS_DEVICE H __float2##NAME(float x) { return x; }                                            \
  KS_DEVICE H __float2##NAME##_rn(float x) { return x; }                                       \
  KS_DEVICE H __double2##NAME(double x) { return x; }                                          \
  KS_DEVICE H __int2##NAME##_rn(int x) { return x; }                                           \
  KS_DEVICE H __uint2##NAME##_rn(unsigned x) { return x; }                                     \
  KS_DEVICE float __##NAME##2float(H x) { return x; }                                          \
  KS_DEVICE int __##NAME##2int_rn(H x) { return __float2int_rn(x); }                           \
  KS_DEVICE int __##NAME##2int_rz(H x) { return __float2int_rz(x); }                           \
  KS_DEVICE short __##NAME##_as_short(H x) { return x.ks_bits; }                               \
  KS_DEVICE unsigned short __##NAME##_as_ushort(H x) { return x.ks_bits; }                     \
  KS_DEVICE H __ushort_as_##NAME(unsigned short bits) { return H##_raw{bits}; }                \
  KS_DEVICE H __short_as_##NAME(short bits) { return __ushort_as_##NAME(bits); }               \
  KS_DEVICE H2 make_##NAME##2(H x, H y) { return {x, y}; }                                     \
  KS_DEVICE H2 __halves2##NAME##2(H x, H y) { return {x, y}; }                                 \
  KS_DEVICE H2 __##NAME##2##NAME##2(H x) { return {x, x}; }                                    \
  KS_DEVICE H2 __float2##NAME##2_rn(float x) { return {x, x}; }                                \
  KS_DEVICE H2 __floats2##NAME##2_rn(float x, float y) { return {x, y}; }                      \
  KS_DEVICE H2 __float22##NAME##2_rn(float2 pair) { return {pair.x, pair.y}; }                 \
  KS_DEVICE float2 __##NAME##22float2(H2 pair) { return make_float2(pair.x, pair.y); }         \
  KS_DEVICE H __low2##NAME(H2 pair) { return pair.x; }                                         \
  KS_DEVICE H __high2##NAME(H2 pair) { return pair.y; }                                        \
  KS_DEVICE H2 __low2##NAME##2(H2 pair) { return {pair.x, pair.x}; }                           \
  KS_DEVICE H2 __high2##NAME##2(H2 pair) { return {pair.y, pair.y}; }                          \
  KS_DEVICE H2 __lowhigh2highlow(H2 pair) { return {pair.y, pair.x}; }                         \
  KS_DEVICE float __low2float(H2 pair) { return pair.x; }                                      \
  KS_DEVICE float __high2float(H2 pair) { return pair.y; }

#define KS_HALF_UNARY(H, H2, ONE, TWO, RESULT)               \
  KS_DEVICE H ONE(H value) { const float x = value; return RESULT; } \
  KS_DEVICE H2 TWO(H2 pair) { return {ONE(pair.x), ONE(pair.y)}; }

#define KS_HALF_BINARY(H, H2, ONE, TWO, RESULT)                      \
  KS_DEVICE H ONE(H a, H b) { const float x = a, y = b; return RESULT; } \
  KS_DEVICE H2 TWO(H2 a, H2 b) { return {ONE(a.x, b.x), ONE(a.y, b.y)}; }

#define KS_HALF_OPERATOR(H, H2, ONE, TWO, SIGN)                              \
  KS_HALF_BINARY(H, H2, ONE, TWO, x SIGN y)                                  \
  KS_DEVICE H operator SIGN(H a, H b) { return ONE(a, b); }                  \
  KS_DEVICE H2 operator SIGN(H2 a, H2 b) { return TWO(a, b); }               \
  KS_DEVICE H& operator SIGN##=(H& a, H b) { return a = ONE(a, b); }         \
  KS_DEVICE H2& operator SIGN##=(H2& a, H2 b) { return a = TWO(a, b); }

#define KS_HALF_COMPARISON(H, H2, NAME, RESULT)                              \
  KS_DEVICE bool NAME(H a, H b) { const float x = a, y = b; return RESULT; } \
  KS_DEVICE H2 NAME##2(H2 a, H2 b) { return {NAME(a.x, b.x), NAME(a.y, b.y)}; }

#define KS_HALF_ARITHMETIC(H, H2)                                                              \
  KS_HALF_OPERATOR(H, H2, __hadd, __hadd2, +)                                                  \
  KS_HALF_OPERATOR(H, H2, __hsub, __hsub2, -)                                                  \
  KS_HALF_OPERATOR(H, H2, __hmul, __hmul2, *)                                                  \
  KS_HALF_OPERATOR(H, H2, __hdiv, __h2div, /)                                                  \
  KS_HALF_BINARY(H, H2, __hmax, __hmax2, fmaxf(x, y))                                          \
  KS_HALF_BINARY(H, H2, __hmin, __hmin2, fminf(x, y))                                          \
  KS_HALF_COMPARISON(H, H2, __heq, x == y)                                                     \
  KS_HALF_COMPARISON(H, H2, __hne, x < y || x > y)                                             \
  KS_HALF_COMPARISON(H, H2, __hlt, x < y)                                                      \
  KS_HALF_COMPARISON(H, H2, __hle, x <= y)                                                     \
  KS_HALF_COMPARISON(H, H2, __hgt, x > y)                                                      \
  KS_HALF_COMPARISON(H, H2, __hge, x >= y)                                                     \
  KS_HALF_UNARY(H, H2, __hneg, __hneg2, -x)                                                    \
  KS_HALF_UNARY(H, H2, __habs, __habs2, fabsf(x))                                              \
  KS_HALF_UNARY(H, H2, hexp, h2exp, expf(x))                                                   \
  KS_HALF_UNARY(H, H2, hexp2, h2exp2, exp2f(x))                                                \
  KS_HALF_UNARY(H, H2, hlog, h2log, logf(x))                                                   \
  KS_HALF_UNARY(H, H2, hlog2, h2log2, log2f(x))                                                \
  KS_HALF_UNARY(H, H2, hsin, h2sin, sinf(x))                                                   \
  KS_HALF_UNARY(H, H2, hcos, h2cos, cosf(x))                                                   \
  KS_HALF_UNARY(H, H2, hsqrt, h2sqrt, sqrtf(x))                                                \
  KS_HALF_UNARY(H, H2, hrsqrt, h2rsqrt, rsqrtf(x))                                             \
  KS_HALF_UNARY(H, H2, hrcp, h2rcp, 1 / x)                                                     \
  KS_HALF_UNARY(H, H2, hfloor, h2floor, floorf(x))                                             \
  KS_HALF_UNARY(H, H2, hceil, h2ceil, ceilf(x))                                                \
  KS_HALF_UNARY(H, H2, hrint, h2rint, rintf(x))                                                \
  KS_HALF_UNARY(H, H2, htrunc, h2trunc, truncf(x))                                             \
  KS_DEVICE H operator-(H x) { return __hneg(x); }                                             \
  KS_DEVICE H2 operator-(H2 pair) { return __hneg2(pair); }                                    \
  KS_DEVICE bool __hisnan(H x) { return isnan(float(x)); }                                     \
  KS_DEVICE int __hisinf(H x) { return isinf(float(x)) ? (float(x) < 0 ? -1 : 1) : 0; }        \
  KS_DEVICE H __hfma(H a, H b, H c) { return double(a) * double(b) + double(c); }              \
  KS_DEVICE H2 __hfma2(H2 a, H2 b, H2 c) { return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)}; }
