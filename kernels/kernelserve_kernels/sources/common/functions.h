// Device functions, and chains of them. Each is within 4 ulp, or with FAST is the GPU's intrinsic.
// There are intrinsics for f32 on a GPU only: elsewhere FAST changes nothing.
#pragma once
#include "common/numbers.h"

// A GPU's `__builtin_sinf` and its kin are approximations; the plain names are the precise ones.
#if defined(__HIP_DEVICE_COMPILE__) || defined(__CUDA_ARCH__)
#define KS_MATH(name) ::name
#define KS_CALLED __device__ __attribute__((noinline))
#define KS_IF_FAST(intrinsic) if constexpr (FAST && is_same<T, f32>) return intrinsic
#else
#define KS_MATH(name) __builtin_##name
#define KS_CALLED inline
#define KS_IF_FAST(intrinsic)
#endif

namespace functions {

template <class T> struct Format;

// Beyond EXP_LIMIT, x * exp(x) is zero or infinite. The two parts of ln 2 sum to it.
template <> struct Format<f32> {
  using Bits = u32;
  static constexpr int MANTISSA = 23, BIAS = 127, EXP_DEGREE = 7;
  static constexpr f32 EXP_LIMIT = 120, LN2_HIGH = 0x1.62e43p-1f, LN2_LOW = -0x1.05c61p-29f;
};

template <> struct Format<f64> {
  using Bits = u64;
  static constexpr int MANTISSA = 52, BIAS = 1023, EXP_DEGREE = 13;
  static constexpr f64 EXP_LIMIT = 800;
  static constexpr f64 LN2_HIGH = 0x1.62e42fefa39efp-1, LN2_LOW = 0x1.abc9e3b39803fp-56;
};

template <int N> constexpr f64 FACTORIAL = N * FACTORIAL<N - 1>;
template <> inline constexpr f64 FACTORIAL<0> = 1;

// exp(x) as a fraction near 1 and a power of two, so that a product with it underflows only at
// the end. It has no branches or calls, so a CPU's compiler can vectorise it.
template <class T> struct Exponential {
  using F = Format<T>;
  using Bits = typename F::Bits;

  T fraction;
  Bits biased_twice;  // the exponent plus twice the bias

  static KS_FN T clamp(T x) { return smaller(larger(x, -F::EXP_LIMIT), +F::EXP_LIMIT); }

  template <int TERM> static KS_FN T series(T r) {
    constexpr T coefficient = T(1 / FACTORIAL<TERM>);
    if constexpr (TERM == F::EXP_DEGREE) return coefficient;
    else return multiply_add(series<TERM + 1>(r), r, coefficient);
  }

  // `x` is clamped already.
  static KS_FN Exponential of(T x) {
    // Adding this rounds to an integer, and leaves that integer in the low bits.
    constexpr T ROUNDER = T(Bits(3) << (F::MANTISSA - 1));
    const T shifted = multiply_add(x, T(1.4426950408889634), ROUNDER), k = shifted - ROUNDER;
    const T r = multiply_add(k, -F::LN2_LOW, multiply_add(k, -F::LN2_HIGH, x));
    return {series<0>(r), bit_cast<Bits>(shifted) - bit_cast<Bits>(ROUNDER) + 2 * F::BIAS};
  }

  // The power of two may be out of range, but its halves are not.
  KS_FN T scale(T value) const {
    const Bits half = biased_twice / 2, rest = biased_twice - half;
    return value * bit_cast<T>(half << F::MANTISSA) * bit_cast<T>(rest << F::MANTISSA);
  }

  KS_FN T value() const { return scale(fraction); }
};

template <class T> KS_FN T exponential(T x) {
  return Exponential<T>::of(Exponential<T>::clamp(x)).value();
}

// weight / (1 + exp(-x)). Below zero it is weight * exp(x) / (1 + exp(x)), which cannot overflow.
template <class T> KS_FN T logistic(T weight, T x) {
  const auto tail = Exponential<T>::of(-smaller(magnitude(x), +Format<T>::EXP_LIMIT));
  const T quotient = weight * (x < 0 ? tail.fraction : T(1)) / (1 + tail.value());
  return x < 0 ? tail.scale(quotient) : quotient;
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

#define KS_STEP(Name, body) \
  struct Name { \
    template <bool FAST, class T> static KS_FN T apply(T x, [[maybe_unused]] f64 constant) { \
      body; \
    } \
  }

#define KS_LIBRARY_STEP(Name, name) \
  KS_STEP(Name, KS_IF_FAST(__##name##f(x)); \
          if constexpr (is_same<T, f32>) return KS_MATH(name##f)(x); else return KS_MATH(name)(x))

KS_STEP(Abs, return magnitude(x));
KS_STEP(Neg, return -x);
KS_STEP(Square, return x * x);
KS_STEP(Exp, KS_IF_FAST(__expf(x)); return exponential(x));
KS_STEP(Exp10, KS_IF_FAST(__exp10f(x)); return power_of_ten(x));
KS_LIBRARY_STEP(Log, log);
KS_LIBRARY_STEP(Log2, log2);
KS_LIBRARY_STEP(Log10, log10);
KS_LIBRARY_STEP(Sin, sin);
KS_LIBRARY_STEP(Cos, cos);
KS_LIBRARY_STEP(Tan, tan);
KS_STEP(Sqrt, KS_IF_FAST(__fsqrt_rn(x)); return square_root(x));
KS_STEP(Rsqrt, KS_IF_FAST(rsqrtf(x)); return 1 / square_root(x));
KS_STEP(SqrtDown, return directed_root<false>(x));
KS_STEP(SqrtUp, return directed_root<true>(x));
KS_STEP(Sigmoid, KS_IF_FAST(__fdividef(1, 1 + __expf(-x))); return logistic(T(1), x));
KS_STEP(Swish, KS_IF_FAST(__fdividef(x, 1 + __expf(-x)));
        return logistic(larger(x, -Format<T>::EXP_LIMIT), x));

// Powers are taken in f64, because they magnify the rounding of their constant to f32.
KS_STEP(WithExponent, KS_IF_FAST(__powf(x, f32(constant)));
        return T(KS_MATH(pow)(f64(x), constant)));
KS_STEP(WithBase, return T(KS_MATH(pow)(constant, f64(x))));
// The base is positive and not 1, so its logarithm serves for every x, and is taken once.
KS_STEP(WithPositiveBase, KS_IF_FAST(__powf(f32(constant), x));
        if constexpr (is_same<T, f32>) return T(exponential(x * KS_MATH(log)(constant)));
        else return KS_MATH(pow)(constant, x));

// For summaries, which count NaN and leave it out of the mean.
KS_STEP(IsNan, return T(x != x));
KS_STEP(NanToZero, return x != x ? 0 : x);

template <class Step, class T> static KS_CALLED T call_precise(T x, f64 constant) {
  return Step::template apply<false>(x, constant);
}

#undef KS_CALLED
#undef KS_LIBRARY_STEP
#undef KS_STEP
#undef KS_IF_FAST
#undef KS_MATH

}  // namespace functions

// A field of a kernel's `Args`. Each step has one constant, which most ignore.
template <bool FAST, class... Steps> struct Chain {
  static constexpr int length = sizeof...(Steps);
  f64 constants[length + 1];

  template <class T> KS_FN T operator()(T x) const {
    [[maybe_unused]] int step = 0;
    // A GPU kernel holds a copy of the chain for each element of a thread. Long chains of precise
    // functions would take minutes to compile that way, so they call each function instead.
    if constexpr (length > 4 && !(FAST && is_same<T, f32>)) {
      ((x = functions::call_precise<Steps>(x, constants[step++])), ...);
    } else {
      ((x = Steps::template apply<FAST>(x, constants[step++])), ...);
    }
    return x;
  }
};
