// Compiler vector types at the width of the target's registers, and arithmetic on them.
// The intrinsics headers take longer to compile than a whole kernel, so none is included.
#pragma once
#include "common/numbers.h"

#define KS_INLINE inline __attribute__((always_inline))
#define KS_LAMBDA __attribute__((always_inline))
#define KS_OUTLINE __attribute__((noinline))

#if defined(__AVX512F__) && defined(__AVX512BW__) && defined(__AVX512DQ__) && defined(__AVX512VL__)
constexpr int VECTOR_BYTES = 64;
#elif defined(__AVX2__)
constexpr int VECTOR_BYTES = 32;
#else
constexpr int VECTOR_BYTES = 16;
#endif

template <class T, int N> struct VectorOf {
  typedef T Type __attribute__((vector_size(N * sizeof(T))));
};
template <class T, int N = VECTOR_BYTES / sizeof(T)> using Vec = typename VectorOf<T, N>::Type;

template <class V> auto first_lane(V vector) {
  auto lane = vector[0];
  return lane;
}
template <class V> using Element = decltype(first_lane(V{}));
template <class V> constexpr int lanes = sizeof(V) / sizeof(Element<V>);

// The signed integers that are as wide as a vector's lanes.
template <class V> using Integer = Choose<sizeof(Element<V>) == 4, i32, i64>;
template <class V> using Integers = Vec<Integer<V>, lanes<V>>;

// Unlike adding zero, subtracting it keeps the sign of zero, so it compiles to nothing.
template <class V> KS_INLINE V splat(Element<V> x) { return x - V{}; }

template <class V, int... LANE> KS_INLINE Integers<V> lane_numbers() {
  if constexpr (sizeof...(LANE) == lanes<V>) return Integers<V>{LANE...};
  else return lane_numbers<V, LANE..., sizeof...(LANE)>();
}

// Lane `i` of the result is lane `Pick::source(i)` of `a` and `b` laid end to end.
template <class Pick, class V, int... LANE> KS_INLINE V shuffle(V a, V b) {
  if constexpr (sizeof...(LANE) < lanes<V>) return shuffle<Pick, V, LANE..., sizeof...(LANE)>(a, b);
#if defined(__clang__)
  else return __builtin_shufflevector(a, b, Pick::source(LANE)...);
#else  // GCC has Clang's spelling only from version 12
  else return __builtin_shuffle(a, b, decltype(a == b){Pick::source(LANE)...});
#endif
}

template <class V, class Function> KS_INLINE V each_lane(V x, Function function) {
  for (int lane = 0; lane < lanes<V>; ++lane) x[lane] = function(x[lane]);
  return x;
}

template <class Mask> KS_INLINE bool all_lanes(Mask mask) {
#if defined(__AVX2__)
  if constexpr (sizeof mask == 32) return __builtin_ia32_movmskps256(Vec<f32, 8>(mask)) == 0xff;
#endif
#if defined(__AVX512DQ__)
  if constexpr (sizeof mask == 64) return __builtin_ia32_cvtd2mask512(Vec<i32, 16>(mask)) == 0xffff;
#endif
  const auto words = Vec<i64, sizeof(Mask) / 8>(mask);
  i64 all = -1;
  for (int word = 0; word < int(sizeof(Mask) / 8); ++word) all &= words[word];
  return all == -1;
}

template <class V, class = decltype(V{}[0])> KS_INLINE V magnitude(V x) {
  if constexpr (is_real<Element<V>>) return V(Integers<V>(x) & ~Integers<V>(-V{}));
  else return Integers<V>(x) < 0 ? -x : x;
}

template <class V, class = decltype(V{}[0])> KS_INLINE V square_root(V x) {
#if defined(__AVX2__)
  if constexpr (is_same<Element<V>, f32>) asm("vsqrtps %0, %0" : "+v"(x));
  else asm("vsqrtpd %0, %0" : "+v"(x));
  return x;
#else
  return each_lane(x, [](auto lane) { return square_root(lane); });
#endif
}

// Fused where the hardware can. It is spelled out so that rounding is never the optimiser's choice.
template <class V, class = decltype(V{}[0])> KS_INLINE V multiply_add(V a, V b, V c) {
#if defined(__AVX2__) && defined(__FMA__)
  if constexpr (is_same<Element<V>, f32>) asm("vfmadd231ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  else asm("vfmadd231pd %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  return c;
#elif defined(__aarch64__)
  if constexpr (lanes<V> == 4) asm("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b));
  else asm("fmla %0.2d, %1.2d, %2.2d" : "+w"(c) : "w"(a), "w"(b));
  return c;
#else
  return a * b + c;
#endif
}

// exp(x) for x <= 0 or NaN, within a few ulp. Results below the normal range are flushed to zero.
template <class V> KS_INLINE V exp_of_negative(V x) {
  using T = Element<V>;
  using Bits = Vec<Choose<is_same<T, f32>, u32, u64>, lanes<V>>;
  constexpr bool SINGLE = is_same<T, f32>;
  constexpr int MANTISSA = SINGLE ? 23 : 52, DEGREE = SINGLE ? 6 : 12;
  constexpr T LOG2_E = 1.4426950408889634, LOWEST = SINGLE ? -87.3 : -708.3;
  constexpr T LN2_HIGH = SINGLE ? 0.693359375 : 0.6931471803691238;
  constexpr T LN2_LOW = SINGLE ? -2.1219444005469057e-4 : 1.9082149292705877e-10;
  // Adding this rounds to an integer, and leaves it in the last bits with the exponent's bias.
  constexpr T ROUNDER = SINGLE ? 0x1.8p23 + 127 : 0x1.8p52 + 1023;
  constexpr T TAYLOR[] = {
      1.,        1.,         1. / 2,      1. / 6,       1. / 24,       1. / 120,      1. / 720,
      1. / 5040, 1. / 40320, 1. / 362880, 1. / 3628800, 1. / 39916800, 1. / 479001600};

  const V biased = multiply_add(x, splat<V>(LOG2_E), splat<V>(ROUNDER)), power = biased - ROUNDER;
  const V roughly = multiply_add(power, splat<V>(-LN2_HIGH), x);
  const V rest = multiply_add(power, splat<V>(-LN2_LOW), roughly);
  V series = splat<V>(TAYLOR[DEGREE]);
#pragma GCC unroll 12
  for (int term = DEGREE - 1; term >= 0; --term)
    series = multiply_add(series, rest, splat<V>(TAYLOR[term]));
  return x < LOWEST ? V{} : series * V(Bits(biased) << MANTISSA);
}
