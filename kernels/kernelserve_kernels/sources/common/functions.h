// The inexact functions of an expression. Each is within 4 ulp (the gelus 32), or with FAST may be
// the GPU's intrinsic. There are intrinsics for f32 on a GPU only: elsewhere FAST changes nothing.
#pragma once
#include "common/arithmetic.h"
#include "common/tuple.h"

// A GPU's `__builtin_sinf` and its kin are approximations; the plain names are the precise ones.
#if defined(__HIP_DEVICE_COMPILE__) || defined(__CUDA_ARCH__)
#define KS_MATH(name) ::name
#define KS_CALLED __device__ __attribute__((noinline))
#define KS_FLAT KS_FN
#define KS_IF_FAST(intrinsic) if constexpr (FAST && is_same<T, f32>) return intrinsic
#else
#define KS_MATH(name) __builtin_##name
#define KS_CALLED inline
// A CPU's loop over lanes is vectorised only if it calls nothing.
#define KS_FLAT KS_ALWAYS __attribute__((flatten))
#define KS_IF_FAST(intrinsic)
#endif

namespace functions {

template <class T> struct Format;

// Within EXP_SAFE, exp(x) is far from the ends of the range. Beyond EXP_LIMIT, even x * exp(x) is
// zero or infinite. In between, a factor of HEADROOM brings it back. LN2's two parts sum to ln 2.
template <> struct Format<f32> {
  using Bits = u32;
  static constexpr int MANTISSA = 23, EXP_DEGREE = 7;
  static constexpr f32 EXP_SAFE = 80, EXP_LIMIT = 120, HEADROOM = 0x1p64f;
  static constexpr f32 LN2_HIGH = 0x1.62e43p-1f, LN2_LOW = -0x1.05c61p-29f;
};

template <> struct Format<f64> {
  using Bits = u64;
  static constexpr int MANTISSA = 52, EXP_DEGREE = 13;
  static constexpr f64 EXP_SAFE = 700, EXP_LIMIT = 800, HEADROOM = 0x1p256;
  static constexpr f64 LN2_HIGH = 0x1.62e42fefa39efp-1, LN2_LOW = 0x1.abc9e3b39803fp-56;
};

template <int N> constexpr f64 FACTORIAL = N * FACTORIAL<N - 1>;
template <> inline constexpr f64 FACTORIAL<0> = 1;

template <int TERM, class T> KS_FN T exp_series(T r) {
  constexpr T coefficient = T(1 / FACTORIAL<TERM>);
  if constexpr (TERM == Format<T>::EXP_DEGREE) return coefficient;
  else return multiply_add(exp_series<TERM + 1>(r), r, coefficient);
}

template <class T> struct Split { T power, rest; };

// exp(x) * scale = power * exp(rest), where `scale` is a power of two that puts it in the normal
// range. There are no branches or calls, so a CPU's compiler can vectorise it.
template <class T> KS_FN Split<T> split_exponent(T x, T scale) {
  using F = Format<T>;
  using Bits = typename F::Bits;
  // Adding this rounds to an integer, and leaves that integer in the low bits.
  constexpr T ROUNDER = T(Bits(3) << (F::MANTISSA - 1));
  const T shifted = multiply_add(x, T(1.4426950408889634), ROUNDER), k = shifted - ROUNDER;
  const T r = multiply_add(k, -F::LN2_LOW, multiply_add(k, -F::LN2_HIGH, x));
  return {bit_cast<T>((bit_cast<Bits>(shifted) << F::MANTISSA) + bit_cast<Bits>(scale)), r};
}

template <class T> KS_FN T scaled_exponential(T x, T scale) {
  const auto [power, rest] = split_exponent(x, scale);
  return exp_series<0>(rest) * power;
}

template <class T> KS_FN T exponential(T x) {
  constexpr T LIMIT = Format<T>::EXP_LIMIT, UP = Format<T>::HEADROOM, DOWN = 1 / UP;
  const T clamped = smaller(larger(x, -LIMIT), LIMIT);
  return scaled_exponential(clamped, x < 0 ? UP : DOWN) * (x < 0 ? DOWN : UP);
}

// 1 / (1 + exp(-x)), or x times that. Where exp(-x) could overflow it is scaled down, and the 1
// is lost beside it either way.
template <bool TIMES_X, class T> KS_FN T logistic(T x) {
  constexpr T SAFE = Format<T>::EXP_SAFE, DOWN = 1 / Format<T>::HEADROOM;
  const T bounded = larger(x, -Format<T>::EXP_LIMIT), scale = x < -SAFE ? DOWN : 1;
  return (TIMES_X ? bounded : 1) / (1 + scaled_exponential(-smaller(bounded, SAFE), scale)) * scale;
}

// The sign of x - root² tells on which side of the true root the nearest one lies.
template <bool UP, class T> KS_FN T directed_root(T x) {
  using Bits = typename Format<T>::Bits;
  const bool is_tiny = x < T(0x1p-60);  // its residual could underflow
  const T scaled = is_tiny ? x * T(0x1p120) : x;
  const T root = square_root(scaled), residual = multiply_add(-root, root, scaled);
  const Bits bits = bit_cast<Bits>(root);
  const T rounded = bit_cast<T>(UP ? bits + (residual > 0) : bits - (residual < 0));
  return is_tiny ? rounded * T(0x1p-60) : rounded;
}

template <class T> KS_FN T power_of_ten(T x) {
#if defined(__HIP_DEVICE_COMPILE__) || defined(__CUDA_ARCH__)
  return is_same<T, f32> ? T(::exp10f(x)) : T(::exp10(f64(x)));
#else
  return is_same<T, f32> ? T(__builtin_powf(10, x)) : T(__builtin_pow(10, x));  // exp10 is GNU's
#endif
}

// exp(x) - 1, for x up to EXP_SAFE.
template <class T> KS_FN T exponential_less_one(T x) {
  const auto [power, rest] = split_exponent(larger(x, -Format<T>::EXP_SAFE), T(1));
  return x == 0 ? x : multiply_add(exp_series<1>(rest) * rest, power, power - 1);
}

template <class T> KS_FN T hyperbolic_tangent(T x) {
  const T excess = exponential_less_one(-2 * magnitude(x)), size = -excess / (excess + 2);
  return x == 0 ? x : x < 0 ? -size : size;
}

// A value with twice T's digits. An exponential would magnify the rounding of its argument.
template <class T> struct Twofold {
  T high, low;

  static KS_FN Twofold of(f64 high, f64 low) { return {T(high), T(high - T(high) + low)}; }

  KS_FN Twofold operator*(Twofold other) const {
    const T product = arithmetic::mul(high, other.high);
    return {product, multiply_add(high, other.high, -product) + high * other.low + low * other.high};
  }

  KS_FN Twofold operator+(Twofold other) const {
    const T sum = high + other.high, taken = sum - high;
    return {sum, (high - (sum - taken)) + (other.high - taken) + low + other.low};
  }
};

// These give gelu(-a) for a >= 0, with no cancellation. gelu(a) is that plus a.
KS_FN f64 gelu_tail(f64 a) {
  const auto z = Twofold<f64>{a, 0} * Twofold<f64>{0x1.6a09e667f3bcdp-1, -0x1.bdd3413b26456p-55};
  return a * (z.high * z.low - 0.5) * KS_MATH(erfc)(z.high);
}

KS_FN f32 gelu_tail(f32 a) {
  // A polynomial in t, fitted to erfc(a / sqrt(2)) * exp(a * a / 2) / (2 * t) for a up to 15.
  const f32 t = 1 / multiply_add(a, 0.3f, 1);
  const f32 high = 0.155134201f + t * (-0.109176531f + t * (0.010870399f + t * 0.00541779352f));
  const f32 middle = 0.102944501f + t * (0.115662724f + t * (-0.0208684448f + t * high));
  const f32 ratio = t * (0.119650103f + t * (0.120365299f + t * middle));
  const auto square = Twofold<f32>{a, 0} * Twofold<f32>{a, 0};
  return a * (square.low / 2 - 1) * ratio * exponential(square.high / -2);
}

template <class T> KS_FN T gelu_tanh_tail(T a) {
  // z = sqrt(8 / pi) * (a + 0.044715 * a^3)
  const auto linear = Twofold<T>::of(0x1.9884533d43651p+0, -0x1.cbc0d30ebfd15p-54);
  const auto cubic = Twofold<T>::of(0x1.2444f2a4d8b4bp-4, -0x1.6c843a29d1c70p-61);
  const Twofold<T> x{a, 0}, z = x * (linear + cubic * x * x);
  const T power = exponential(-z.high);
  return a * (z.low - 1) / (1 + power) * power;
}

template <class T> KS_FN T tail_of(T x) { return smaller(magnitude(x), T(40)); }

// Powers are taken in f64, because they magnify the rounding of a constant to f32. This takes
// hundreds of instructions, so a GPU kernel has one copy of it.
static KS_CALLED f64 power(f64 base, f64 exponent) { return KS_MATH(pow)(base, exponent); }

#define KS_FUNCTION(Name, parameters, ...) \
  struct Name { \
    template <bool FAST, class T> static KS_FN T apply parameters { __VA_ARGS__; } \
  }

#define KS_UNARY(Name, ...) KS_FUNCTION(Name, (T x), __VA_ARGS__)
#define KS_LIBRARY(name) \
  if constexpr (is_same<T, f32>) return KS_MATH(name##f)(x); else return KS_MATH(name)(x)

KS_UNARY(Exp, KS_IF_FAST(__expf(x)); return exponential(x));
KS_UNARY(Exp10, KS_IF_FAST(__exp10f(x)); return power_of_ten(x));
KS_UNARY(Expm1, return x > Format<T>::EXP_SAFE ? exponential(x) : exponential_less_one(x));
KS_UNARY(Log, KS_IF_FAST(__logf(x)); KS_LIBRARY(log));
KS_UNARY(Log2, KS_IF_FAST(__log2f(x)); KS_LIBRARY(log2));
KS_UNARY(Log10, KS_IF_FAST(__log10f(x)); KS_LIBRARY(log10));
KS_UNARY(Log1p, KS_LIBRARY(log1p));
KS_UNARY(Sin, KS_IF_FAST(__sinf(x)); KS_LIBRARY(sin));
KS_UNARY(Cos, KS_IF_FAST(__cosf(x)); KS_LIBRARY(cos));
KS_UNARY(Tan, KS_IF_FAST(__tanf(x)); KS_LIBRARY(tan));
KS_UNARY(Tanh, return hyperbolic_tangent(x));
KS_UNARY(Erf, KS_LIBRARY(erf));
KS_UNARY(Sqrt, KS_IF_FAST(__fsqrt_rn(x)); return square_root(x));
KS_UNARY(Rsqrt, KS_IF_FAST(rsqrtf(x)); return 1 / square_root(x));
KS_UNARY(SqrtDown, return directed_root<false>(x));
KS_UNARY(SqrtUp, return directed_root<true>(x));
KS_UNARY(Sigmoid, KS_IF_FAST(__fdividef(1, 1 + __expf(-x))); return logistic<false>(x));
KS_UNARY(Swish, KS_IF_FAST(__fdividef(x, 1 + __expf(-x))); return logistic<true>(x));
KS_UNARY(Gelu, return arithmetic::relu(x) + gelu_tail(tail_of(x)));
KS_UNARY(GeluTanh, return arithmetic::relu(x) + gelu_tanh_tail(tail_of(x)));

KS_FUNCTION(Pow, (T x, T exponent), KS_IF_FAST(__powf(x, exponent)); return T(power(x, exponent)));

// A constant is the same in every lane, so these tests cost little, and spare a compile.
KS_FUNCTION(WithExponent, (T x, f64 exponent),
            if (exponent == 2) return arithmetic::square(x);
            KS_IF_FAST(__powf(x, f32(exponent)));
            return T(power(x, exponent)));
KS_FUNCTION(WithBase, (f64 base, T x),
            if (!is_same<T, f32> || !(base > 0 && base != 1 && base < infinity<f64>())) {
              return T(power(base, x));
            }
            KS_IF_FAST(__powf(f32(base), x));
            return T(exponential(x * KS_MATH(log)(base))));

template <class Function, class... T> static KS_CALLED auto call_precise(T... x) {
  return Function::template apply<false>(x...);
}

// A GPU kernel holds a copy of its formula for each element of a thread. With many precise
// functions that would take minutes to compile, so such a formula is OUTLINED, and calls them.
template <class Function, bool FAST, bool OUTLINED, class... T> KS_FN auto call(T... x) {
  if constexpr (OUTLINED && !(FAST && (is_same<T, f32> || ...))) return call_precise<Function>(x...);
  else return Function::template apply<FAST>(x...);
}

#undef KS_CALLED
#undef KS_FUNCTION
#undef KS_UNARY
#undef KS_LIBRARY
#undef KS_IF_FAST
#undef KS_MATH

}  // namespace functions
