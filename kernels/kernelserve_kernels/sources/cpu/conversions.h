// Conversions between vectors of the element types. They round as the scalar `convert` does.
#pragma once
#include "cpu/lanes.h"

// A vector as it lies in memory, where the types that are for storage only are just bits.
template <class T, int N> using Stored =
    Vec<Choose<is_half<T>, u16, Choose<is_float8<T> || is_same<T, b8>, u8, T>>, N>;

// An instruction's operand is a whole register, even where only its first bytes are read.
template <class V> KS_INLINE auto in_register(V x) {
  if constexpr (sizeof(V) == 4) return Vec<u32, 4>{bit_cast<u32>(x)};
  else if constexpr (sizeof(V) == 8) return Vec<u64, 2>{bit_cast<u64>(x)};
  else return x;
}

// A `Pick` that brings the low KEPT bytes of each lane together. A lane has SIZE of the BYTES.
template <int KEPT, int SIZE, int BYTES> struct LowBytes {
  static constexpr int source(int byte) { return (byte / KEPT * SIZE + byte % KEPT) % BYTES; }
};

// A C++ cast of each lane.
template <class To, class V> KS_INLINE Vec<To, lanes<V>> cast(V x) {
  using From = Element<V>;
  using Result = Vec<To, lanes<V>>;
  // No instruction converts between floats and small integers, and g++ would go lane by lane.
  if constexpr (is_real<To> != is_real<From> && smaller(sizeof(To), sizeof(From)) < 4) {
    return cast<To>(cast<i32>(x));
  }
#if (defined(__AVX2__) || defined(__aarch64__)) && !defined(__clang__)
  // Before AVX-512, it also narrows lane by lane.
  else if constexpr (sizeof(To) * 4 <= sizeof(From) && VECTOR_BYTES < 64 &&
                     sizeof x == VECTOR_BYTES) {
    const auto bytes = Vec<u8, sizeof x>(x);
    const auto packed = shuffle<LowBytes<sizeof(To), sizeof(From), sizeof x>>(bytes, bytes);
    Result narrow;
    __builtin_memcpy(&narrow, &packed, sizeof narrow);
    return narrow;
  }
#endif
#if defined(__AVX2__) && !defined(__clang__)
  // g++ widens a vector half by half, or lane by lane, where one instruction would do.
  else if constexpr (sizeof(To) > sizeof(From) && sizeof(Result) >= 16 &&
                     sizeof(Result) <= VECTOR_BYTES && sizeof x >= 4) {
    Result wide;
#define KS_WIDEN(instruction) asm(instruction " %1, %0" : "=v"(wide) : "v"(in_register(x)))
#define KS_EXTEND(sizes) \
  { if constexpr (From(-1) < 0) KS_WIDEN("vpmovsx" sizes); else KS_WIDEN("vpmovzx" sizes); }
    if constexpr (is_same<From, f32> && is_real<To>) KS_WIDEN("vcvtps2pd");
    else if constexpr (is_same<From, i32> && is_real<To>) KS_WIDEN("vcvtdq2pd");
    else if constexpr (is_same<From, u32> && is_real<To>)
      wide = cast<To>(cast<i32>(x ^ 1u << 31)) + 0x1p31;
    else if constexpr (is_real<From>) wide = __builtin_convertvector(x, Result);
    else if constexpr (sizeof(From) == 4) KS_EXTEND("dq")
    else if constexpr (sizeof(From) == 2 && sizeof(To) == 4) KS_EXTEND("wd")
    else if constexpr (sizeof(From) == 2) KS_EXTEND("wq")
    else if constexpr (sizeof(To) == 2) KS_EXTEND("bw")
    else if constexpr (sizeof(To) == 4) KS_EXTEND("bd")
    else KS_EXTEND("bq")
#undef KS_EXTEND
#undef KS_WIDEN
    return wide;
  }
#endif
  else return __builtin_convertvector(x, Result);
}

template <int N> KS_INLINE Vec<f32, N> widen_f16(Vec<u16, N> x) {
  using Floats = Vec<f32, N>;
  using Bits = Vec<u32, N>;
  [[maybe_unused]] Floats wide;
#if defined(__F16C__)
  if constexpr (N >= 4) {
    asm("vcvtph2ps %1, %0" : "=v"(wide) : "v"(in_register(x)));
    return wide;
  }
#elif defined(__aarch64__)
  if constexpr (N == 4) {
    asm("fcvtl %0.4s, %1.4h" : "=w"(wide) : "w"(x));
    return wide;
  }
#endif
  const Bits bits = cast<u32>(x), sign = (bits & 0x8000) << 16;
  const auto rest = Vec<i32, N>(bits & 0x7fff);
  const Bits normal = Bits(rest << 13) + (112u << 23);
  const Bits subnormal = Bits(cast<f32>(rest) * 0x1p-24f);
  const Bits beyond = normal | 0x7f800000;
  return Floats(sign | (rest >= 0x7c00 ? beyond : rest >= 0x0400 ? normal : subnormal));
}

template <int N> KS_INLINE Vec<u16, N> narrow_to_f16(Vec<f32, N> x) {
  using Bits = Vec<u32, N>;
  [[maybe_unused]] Vec<u16, N> narrow;
#if defined(__F16C__)
  if constexpr (N >= 4) {
    decltype(in_register(narrow)) whole;
    asm("vcvtps2ph $0, %1, %0" : "=v"(whole) : "v"(x));
    if constexpr (N == 4) return bit_cast<Vec<u16, N>>(u64(whole[0]));
    else return whole;
  }
#elif defined(__aarch64__)
  if constexpr (N == 4) {
    asm("fcvtn %0.4h, %1.4s" : "=w"(narrow) : "w"(x));
    return narrow;
  }
#endif
  const Bits sign = Bits(x) >> 16 & 0x8000, rest = Bits(magnitude(x));
  const Bits beyond = x != x ? Bits{} + 0x7e00 : Bits{} + 0x7c00;
  const Bits normal = (rest - (112u << 23) + 0xfff + (rest >> 13 & 1)) >> 13;
  const Bits subnormal = Bits(magnitude(x) + 0.5f) - 0x3f000000;
  return cast<u16>(sign | (rest >= 0x47800000 ? beyond : rest < 0x38800000 ? subnormal : normal));
}

template <int N> KS_INLINE Vec<u16, N> narrow_to_bf16(Vec<f32, N> x) {
  using Bits = Vec<u32, N>;
  // A true comparison has every bit set, which is a NaN.
  const Bits bits = Bits(x), rounded = (bits + 0x7fff + (bits >> 16 & 1)) | Bits(x != x);
#if defined(__AVX2__)
  if constexpr (N == 8) {
    constexpr u64 HIGH_HALVES = 0x0f0e0b0a07060302;
    Vec<u16, 8> narrow;
    asm("vpshufb %2, %1, %t0\n\tvpermq $8, %t0, %t0"
        : "=x"(narrow)
        : "x"(rounded), "x"(Vec<u64, 4>{} + HIGH_HALVES));
    return narrow;
  }
#endif
  return cast<u16>(rounded >> 16);
}

template <int N> KS_INLINE Vec<f32, N> narrow_to_odd(Vec<f64, N> x) {
  const Vec<f32, N> nearest = cast<f32>(x);
  const Vec<f64, N> back = cast<f64>(nearest);
  // A true comparison is -1.
  const auto toward_zero = Vec<i32, N>(nearest) + cast<i32>(magnitude(back) > magnitude(x));
  return Vec<f32, N>(toward_zero | (cast<i32>(back != x) & 1));
}

template <class T, int N> KS_INLINE Vec<f32, N> widen_lanes(Stored<T, N> x) {
  if constexpr (is_same<T, f16>) return widen_f16<N>(x);
  else if constexpr (is_same<T, bf16>) return Vec<f32, N>(cast<u32>(x) << 16);
  else return decode_float8<T, Vec<f32, N>>(cast<i32>(x));
}

template <class To, class From, int N> KS_INLINE Stored<To, N> convert_lanes(Stored<From, N> x) {
  if constexpr (is_same<From, b8>) return convert_lanes<To, i32, N>((cast<i32>(x) != 0) & 1);
  else if constexpr (is_same<To, From>) return x;
  else if constexpr (is_narrow_float<From>)
    return convert_lanes<To, f32, N>(widen_lanes<From, N>(x));
  else if constexpr (is_same<To, b8>) return cast<u8>((x != 0) & 1);
  else if constexpr (!is_narrow_float<To>) return cast<To>(x);
  else if constexpr (is_same<From, f32>) {
    if constexpr (is_same<To, f16>) return narrow_to_f16<N>(x);
    else if constexpr (is_same<To, bf16>) return narrow_to_bf16<N>(x);
    else return cast<u8>(encode_float8<To, Vec<i32, N>>(x));
  } else if constexpr (rounds_through_f32<To, From>) return convert_lanes<To, f32, N>(cast<f32>(x));
  else if constexpr (is_real<From> || sizeof(From) < 8)
    return convert_lanes<To, f32, N>(narrow_to_odd<N>(cast<f64>(x)));
  else return convert_lanes<To, f64, N>(cast<f64>(round_to_53_bits(x)));
}

// A `Pick` that puts the even lanes before the odd ones, within each SPAN lanes.
template <int SPAN> struct EvensFirst {
  static constexpr int source(int lane) {
    return lane / SPAN * SPAN + 2 * lane % SPAN + 2 * lane / SPAN % 2;
  }
};

// Two vectors of float32, as one of T, for AVX2 and AVX-512.
template <class T, class V, int N = lanes<V>> KS_INLINE auto narrow_pair(V first, V second) {
  using Halves = Vec<u16, 2 * N>;
  using Words = Vec<u64, N / 2>;
  const V sum = first + second;  // to find a NaN in either
  if (is_same<T, f16> || __builtin_expect(!all_lanes(sum == sum), 0)) {
    const auto a = convert_lanes<T, f32, N>(first), b = convert_lanes<T, f32, N>(second);
    Halves both;
    if constexpr (N == 8) asm("vinserti128 $1, %2, %t1, %0" : "=x"(both) : "x"(a), "x"(b));
    else asm("vinserti64x4 $1, %2, %g1, %0" : "=v"(both) : "v"(a), "v"(b));
    return both;
  }
  // With no NaN, bf16 is rounded from two registers: one of the high halves, and one of the low.
  const auto a = Words(shuffle<EvensFirst<8>>(Halves(first), Halves{}));
  const auto b = Words(shuffle<EvensFirst<8>>(Halves(second), Halves{}));
  const auto low = Halves(shuffle<Alternate<Words, 1, false>>(a, b));
  const auto high = Halves(shuffle<Alternate<Words, 1, true>>(a, b));
  // The top bit of this average is the carry out of `low + 0x7fff + (high & 1)`.
  Halves average = (high & 1) | 0x7ffe;
  asm("vpavgw %1, %0, %0" : "+v"(average) : "v"(low));
  const auto rounded = Words(high + (average >> 15));
  return Halves(shuffle<EvensFirst<N / 2>>(rounded, rounded));
}
