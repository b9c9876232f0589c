// The scalar unit: arithmetic that a wave does once, and the flow of control.
#pragma once
#include "bits.h"
#include "opcodes.h"

enum Scc { UNCHANGED, IS_NONZERO };

void scalar(const string& name, Scc scc, auto f) {
  define("s_" + name, [=](Wave& w) {
    const auto result = evaluate(f, w, 1);
    w.set_scalar(0, result);
    if (scc == IS_NONZERO) w.scc = result != 0;
  });
}

void scalar_test(const string& name, auto f) {
  define("s_" + name, [=](Wave& w) { w.scc = evaluate(f, w, 0); });
}

// `f(a, b, scc)` works in 64 bits, and SCC says whether its result did not fit.
template <class T> void scalar_sum(const string& name, auto f) {
  define("s_" + name + suffix<T>(), [=](Wave& w) {
    const i64 sum = f(w.scalar<T>(1), w.scalar<T>(2), w.scc);
    w.set_scalar(0, T(sum)), w.scc = sum != T(sum);
  });
}

template <class T> void scalar_logic(const string& name, T (*f)(T, T)) {
  define("s_" + name + suffix<T>('b'), [=](Wave& w) {
    const T result = f(w.scalar<T>(1), w.scalar<T>(2));
    w.set_scalar(0, result), w.scc = result != 0;
  });
  if constexpr (BITS<T> == 64) {
    define("s_" + name + "_saveexec_b64", [=](Wave& w) {
      const u64 before = w.pair(EXEC), after = f(w.scalar<u64>(1), before);
      w.set_scalar(0, before), w.set_pair(EXEC, after), w.scc = after != 0;
    });
  }
}

template <class T> void scalar_bits() {
  using Signed = std::make_signed_t<T>;
  const string b = suffix<T>('b');
  scalar_logic<T>("and", [](T x, T y) { return x & y; });
  scalar_logic<T>("or", [](T x, T y) { return x | y; });
  scalar_logic<T>("xor", [](T x, T y) { return x ^ y; });
  scalar_logic<T>("andn2", [](T x, T y) { return x & ~y; });
  scalar_logic<T>("orn2", [](T x, T y) { return x | ~y; });
  scalar_logic<T>("nand", [](T x, T y) { return ~(x & y); });
  scalar_logic<T>("nor", [](T x, T y) { return ~(x | y); });
  scalar_logic<T>("xnor", [](T x, T y) { return ~(x ^ y); });
  scalar("mov" + b, UNCHANGED, [](T x) { return x; });
  scalar("not" + b, IS_NONZERO, [](T x) { return ~x; });
  scalar("lshl" + b, IS_NONZERO, shifted_left<T>);
  scalar("lshr" + b, IS_NONZERO, shifted_right<T>);
  scalar("ashr" + suffix<Signed>(), IS_NONZERO, shifted_right<Signed>);
  scalar("bcnt1_i32" + b, IS_NONZERO, [](T x) { return std::popcount(x); });
  scalar("flbit_i32" + b, UNCHANGED, leading_zeros<T>);
  scalar("ff1_i32" + b, UNCHANGED, trailing_zeros<T>);
  scalar_test("bitcmp0" + b, [](T x, u32 bit) { return !(shifted_right(x, bit) & 1); });
  scalar_test("bitcmp1" + b, [](T x, u32 bit) { return shifted_right(x, bit) & 1; });
  scalar("bitset0" + b, UNCHANGED, [](T x, u32 bit) { return x & ~shifted_left<T>(1, bit); });
  scalar("bitset1" + b, UNCHANGED, [](T x, u32 bit) { return x | shifted_left<T>(1, bit); });
  define("s_cselect" + b, [](Wave& w) { w.set_scalar(0, w.scalar<T>(w.scc ? 1 : 2)); });
}

template <class T> void scalar_integers() {
  scalar("bfe" + suffix<T>(), IS_NONZERO, [](T x, u32 at) { return field(x, at, at >> 16 & 127); });
  for (u32 condition = 0; const string& name : conditions<T>()) {
    const string rest = (name == "ne" ? "lg" : name) + suffix<T>();
    define("s_cmp_" + rest, [=](Wave& w) {
      w.scc = satisfies(condition, w.scalar<T>(0), w.scalar<T>(1));
    });
    define("s_cmpk_" + rest, [=](Wave& w) {
      using Short = std::conditional_t<std::is_signed_v<T>, i16, u16>;
      w.scc = satisfies<T>(condition, w.scalar<T>(0), w.scalar<Short>(1));
    });
    ++condition;
  }
  if constexpr (BITS<T> == 32) {
    scalar_sum<T>("add", [](i64 a, i64 b, bool) { return a + b; });
    scalar_sum<T>("sub", [](i64 a, i64 b, bool) { return a - b; });
    scalar("mul_hi" + suffix<T>(), UNCHANGED, [](T a, T b) { return T(i64(a) * b >> 32); });
    for (bool is_min : {true, false}) {  // SCC says whether the first was chosen.
      define((is_min ? "s_min" : "s_max") + suffix<T>(), [=](Wave& w) {
        w.scc = (w.scalar<T>(1) < w.scalar<T>(2)) == is_min;
        w.set_scalar(0, w.scalar<T>(w.scc ? 1 : 2));
      });
    }
  }
}

inline void branch(const string& name, bool (*is_taken)(const Wave&)) {
  define("s_" + name, [=](Wave& w) {
    if (is_taken(w)) w.target = w.address + 4 + 4 * w.scalar<i16>(0);
  });
}

inline void define_control() {
  define("s_nop", [](Wave&) {});
  define("s_waitcnt", [](Wave&) {});  // Every instruction here completes at once.
  define("s_barrier", [](Wave& w) { w.state = Wave::AT_BARRIER; });
  define("s_trap", [](Wave&) { require(false, "the wave traps"); });
  define("s_endpgm", [](Wave& w) { w.state = Wave::ENDED; });
  branch("branch", [](const Wave&) { return true; });
  branch("cbranch_scc0", [](const Wave& w) { return !w.scc; });
  branch("cbranch_scc1", [](const Wave& w) { return w.scc; });
  branch("cbranch_vccz", [](const Wave& w) { return w.pair(VCC) == 0; });
  branch("cbranch_vccnz", [](const Wave& w) { return w.pair(VCC) != 0; });
  branch("cbranch_execz", [](const Wave& w) { return w.pair(EXEC) == 0; });
  branch("cbranch_execnz", [](const Wave& w) { return w.pair(EXEC) != 0; });
  define("s_getpc_b64", [](Wave& w) { w.set_scalar(0, w.address + 4); });
  define("s_setpc_b64", [](Wave& w) { w.target = w.scalar<u64>(0); });
  define("s_swappc_b64", [](Wave& w) {
    w.target = w.scalar<u64>(1);
    w.set_scalar(0, w.address + 4);
  });
}

inline void define_scalar() {
  scalar_bits<u32>(), scalar_bits<u64>();
  scalar_integers<u32>(), scalar_integers<i32>(), scalar_integers<u64>(), scalar_integers<i64>();
  scalar_sum<u32>("addc", [](i64 a, i64 b, bool carry) { return a + b + carry; });
  scalar_sum<u32>("subb", [](i64 a, i64 b, bool borrow) { return a - b - borrow; });
  scalar_sum<i32>("addk", [](i64 a, i64 b, bool) { return a + i16(b); });
  for (int by : {1, 2, 3, 4}) {
    const string name = "lshl" + std::to_string(by) + "_add";
    scalar_sum<u32>(name, [=](i64 a, i64 b, bool) { return (a << by) + b; });
  }
  scalar("movk_i32", UNCHANGED, [](i16 x) -> i32 { return x; });
  scalar("mulk_i32", UNCHANGED, [](i32 a, i16 b) { return a * b; });
  scalar("mul_i32", UNCHANGED, [](i32 a, i32 b) { return a * b; });
  scalar("abs_i32", IS_NONZERO, [](i32 x) { return x < 0 ? -x : x; });
  scalar("bfm_b32", UNCHANGED, [](u32 width, u32 at) { return ~(~0u << width % 32) << at % 32; });
  scalar("brev_b32", UNCHANGED, reversed);
  scalar("flbit_i32", UNCHANGED, leading_signs);
  scalar("sext_i32_i8", UNCHANGED, [](u32 x) -> i32 { return i8(x); });
  scalar("sext_i32_i16", UNCHANGED, [](u32 x) -> i32 { return i16(x); });
  scalar("pack_ll_b32_b16", UNCHANGED, [](u32 low, u32 high) { return u16(low) | high << 16; });
}
