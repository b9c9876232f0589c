// The vector unit's integer and bitwise instructions.
#pragma once
#include "bits.h"
#include "opcodes.h"

inline u64 joined(u32 low, u32 high) { return u64(high) << 32 | low; }

// Each byte of `picks` chooses one of the eight bytes, the sign of an odd one, 0 or 255.
inline u32 permuted(u32 high, u32 low, u32 picks) {
  const u64 bytes = joined(low, high);
  u32 result = 0;
  for (int at : {0, 8, 16, 24}) {
    const u8 pick = picks >> at;
    const u8 byte = pick < 8    ? bytes >> 8 * pick
                    : pick < 12 ? -(bytes >> (16 * (pick - 8) + 15) & 1)
                                : -(pick > 12);
    result |= u32(byte) << at;
  }
  return result;
}

template <class T> T by_truth_table(T a, T b, T c, u32 table) {
  T result = 0;
  for (int row = 0; row < 8; ++row) {
    if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  }
  return result;
}

inline std::pair<u32, bool> with_carry(u64 sum) { return {sum, sum >> 32 & 1}; }

template <class T> void shifts() {
  using Signed = std::make_signed_t<T>;
  vector("lshlrev" + suffix<T>('b'), [](u32 by, T x) { return shifted_left(x, by); });
  vector("lshrrev" + suffix<T>('b'), [](u32 by, T x) { return shifted_right(x, by); });
  vector("ashrrev" + suffix<Signed>(), [](u32 by, Signed x) { return shifted_right(x, by); });
  comparisons<T>(), comparisons<Signed>();
}

template <class T> void unsigned_arithmetic() {
  vector("add" + suffix<T>(), [](T a, T b) -> T { return a + b; });
  vector("sub" + suffix<T>(), [](T a, T b) -> T { return a - b; });
  vector("subrev" + suffix<T>(), [](T a, T b) -> T { return b - a; });
  vector("mul_lo" + suffix<T>(), [](T a, T b) -> T { return u32(a) * b; });
  vector("bitop3" + suffix<T>('b'), by_truth_table<T>);
}

template <class T> void extremes() {
  using std::max, std::min;
  vector("min" + suffix<T>(), [](T a, T b) { return min(a, b); });
  vector("max" + suffix<T>(), [](T a, T b) { return max(a, b); });
  vector("min3" + suffix<T>(), [](T a, T b, T c) { return min(min(a, b), c); });
  vector("max3" + suffix<T>(), [](T a, T b, T c) { return max(max(a, b), c); });
  vector("med3" + suffix<T>(), [](T a, T b, T c) { return max(min(a, b), min(max(a, b), c)); });
}

template <class T, class Wide> void products() {
  const string type = suffix<T>(), of_24_bits = type + type.substr(0, 2) + "24";
  static constexpr auto times = [](T a, T b) { return Wide(field(a, 0, 24)) * field(b, 0, 24); };
  vector("mul_hi" + type, [](T a, T b) -> T { return Wide(a) * b >> 32; });
  vector("mul" + of_24_bits, [](T a, T b) -> T { return times(a, b); });
  vector("mul_hi" + of_24_bits, [](T a, T b) -> T { return times(a, b) >> 32; });
  vector("mad" + of_24_bits, [](T a, T b, T c) -> T { return times(a, b) + c; });
  flagged("mad" + suffix<Wide>() + type, [](T a, T b, Wide c) {
    const __int128 sum = __int128(a) * b + c;
    return std::pair<Wide, bool>(sum, sum >> 64 & 1);
  });
  vector("bfe" + type, [](T x, u32 start, u32 width) { return field(x, start, width % 32); });
}

inline void define_integers() {
  shifts<u16>(), shifts<u32>(), shifts<u64>();
  unsigned_arithmetic<u16>(), unsigned_arithmetic<u32>();
  extremes<u16>(), extremes<i16>(), extremes<u32>(), extremes<i32>();
  products<u32, u64>(), products<i32, i64>();

  flagged("add_co_u32", [](u32 a, u32 b) { return with_carry(u64(a) + b); });
  flagged("sub_co_u32", [](u32 a, u32 b) { return with_carry(u64(a) - b); });
  flagged("subrev_co_u32", [](u32 a, u32 b) { return with_carry(u64(b) - a); });
  flagged("addc_co_u32", [](u32 a, u32 b, Flag c) { return with_carry(u64(a) + b + c.is_set); });
  flagged("subb_co_u32", [](u32 a, u32 b, Flag c) { return with_carry(u64(a) - b - c.is_set); });
  flagged("subbrev_co_u32", [](u32 a, u32 b, Flag c) { return with_carry(u64(b) - a - c.is_set); });
  vector("add3_u32", [](u32 a, u32 b, u32 c) { return a + b + c; });
  vector("xad_u32", [](u32 a, u32 b, u32 c) { return (a ^ b) + c; });
  vector("add_lshl_u32", [](u32 a, u32 b, u32 by) { return shifted_left(a + b, by); });
  vector("lshl_add_u32", [](u32 a, u32 by, u32 b) { return shifted_left(a, by) + b; });
  vector("lshl_add_u64", [](u64 a, u32 by, u64 b) { return (a << by % 8) + b; });
  vector("mad_legacy_u16", [](u16 a, u16 b, u16 c) -> u16 { return u32(a) * b + c; });

  for (string name : {"mov", "accvgpr_read", "accvgpr_write", "accvgpr_mov"}) {
    vector(name + "_b32", [](u32 x) { return x; });
  }
  vector("mov_b64", [](u64 x) { return x; });
  vector("pk_mov_b32", joined);
  // Its sources are floats only in that they can have sign modifiers.
  vector("cndmask_b32", [](f32 a, f32 b, Flag second) { return second.is_set ? b : a; });
  vector("not_b32", [](u32 x) { return ~x; });
  vector("and_b32", [](u32 a, u32 b) { return a & b; });
  vector("or_b32", [](u32 a, u32 b) { return a | b; });
  vector("xor_b32", [](u32 a, u32 b) { return a ^ b; });
  vector("xnor_b32", [](u32 a, u32 b) { return ~(a ^ b); });
  vector("or3_b32", [](u32 a, u32 b, u32 c) { return a | b | c; });
  vector("and_or_b32", [](u32 a, u32 b, u32 c) { return (a & b) | c; });
  vector("lshl_or_b32", [](u32 a, u32 by, u32 b) { return shifted_left(a, by) | b; });
  vector("bfi_b32", [](u32 mask, u32 a, u32 b) { return (mask & a) | (~mask & b); });
  vector("alignbit_b32", [](u32 a, u32 b, u32 by) { return u32(joined(b, a) >> by % 32); });
  vector("perm_b32", permuted);
  vector("bfrev_b32", reversed);
  vector("bcnt_u32_b32", [](u32 a, u32 b) { return u32(std::popcount(a)) + b; });
  vector("ffbh_u32", leading_zeros<u32>);
  vector("ffbh_i32", leading_signs);
  vector("ffbl_b32", trailing_zeros<u32>);
}
