// Each reduction's identity, term, combine and finish, for the GPU and the CPU alike.
//
// `T` is a scalar or, on the CPU, a compiler vector, so conditions use `&`, `|` and `?:` alone.
// The CPU declares `magnitude` and `all_lanes` for its vectors before it includes this file.
#pragma once
#include "common/tuple.h"

template <class T> KS_FN auto lane_of(T vector, int) -> decltype(+vector[0]);
template <class T> KS_FN T lane_of(T scalar, long);
template <class T> using Lane = decltype(lane_of(T{}, 0));

template <class T> KS_ALWAYS auto is_finite(T x) { return magnitude(x) < infinity<Lane<T>>(); }

// Whether a condition holds in every lane, as it nearly always does.
template <class Mask> KS_ALWAYS bool as_usual(Mask mask) {
  if constexpr (sizeof mask <= sizeof(int)) return __builtin_expect(mask != 0, true);
  else return __builtin_expect(all_lanes(mask), true);
}

struct Reducer {
  static constexpr bool FINISHES_LANES = false;   // whether `finish` takes vectors
  static constexpr bool TAKES_LONG_RUNS = false;  // whether a thread adds all its terms to one state
};

struct Add : Reducer {
  static constexpr bool FINISHES_LANES = true;
  template <class T> using Value = T;
  template <class T> static KS_FN T identity() { return T{}; }
  template <class T> static KS_FN T term(T x) { return x; }
  template <class T> static KS_FN T combine(T a, T b) { return a + b; }
  template <class T> static KS_FN T finish(T total, i64) { return total; }
};

struct Average : Add {
  template <class T> static KS_FN T finish(T total, i64 count) { return total / Lane<T>(count); }
};

// The mean of values of type Acc fits that type where their sum may not. So they are also summed
// scaled down. What underflows there is nothing beside a sum that overflowed.
template <class T> struct Sums { T plain, shrunk; };

template <class A, class B, class Visit>
KS_ALWAYS void each_field(Sums<A>& a, const Sums<B>& b, Visit visit) {
  visit(a.plain, b.plain), visit(a.shrunk, b.shrunk);
}

template <class Acc> struct RangedAverage : Add {
  static constexpr Acc DOWN = 0x1p-48;
  static constexpr Acc LARGEST = is_same<Acc, f32> ? 0x1.fffffep127 : 0x1.fffffffffffffp1023;

  template <class T> using Value = Sums<T>;
  template <class T> static KS_FN Sums<T> identity() { return {T{}, T{}}; }
  template <class T> static KS_FN Sums<T> term(T x) { return {x, x * DOWN}; }

  template <class T> static KS_FN Sums<T> combine(Sums<T> a, Sums<T> b) {
    return {a.plain + b.plain, a.shrunk + b.shrunk};
  }

  template <class T> static KS_FN T finish(Sums<T> sums, i64 count) {
    using S = Lane<T>;
    const auto fits = is_finite(sums.plain);
    const T mean = (fits ? sums.plain : sums.shrunk) / S(count);
    if (as_usual(fits)) return mean;
    // Rounding may carry it past the largest value.
    const T grown = mean * S(1 / DOWN), end = mean < 0 ? T{} - S(LARGEST) : T{} + S(LARGEST);
    return fits ? mean : (is_finite(mean) & (magnitude(grown) > S(LARGEST))) ? end : grown;
  }
};

struct Norm1 : Add {
  template <class T> static KS_FN T term(T x) { return magnitude(x); }
};

// For an accumulator that has room for the square of any input.
struct Norm2 : Add {
  template <class T> static KS_FN T term(T x) { return x * x; }
  template <class T> static KS_FN T finish(T total, i64) { return square_root(total); }
  static KS_FN f64 ratio(f64 above, f64 below) { return square_root(above / below); }
};

// No type can hold the square of every f64. So the squares are summed in three ranges, each
// with its own scale (Blue's algorithm).
template <class T> struct Squares { T small, medium, large; };

template <class A, class B, class Visit>
KS_ALWAYS void each_field(Squares<A>& a, const Squares<B>& b, Visit visit) {
  visit(a.small, b.small), visit(a.medium, b.medium), visit(a.large, b.large);
}

struct RangedNorm2 : Reducer {
  static constexpr f64 UP = 0x1p600, DOWN = 0x1p-600;

  template <class T> using Value = Squares<T>;
  template <class T> static KS_FN Squares<T> identity() { return {T{}, T{}, T{}}; }

  template <class T> static KS_FN Squares<T> term(T x) {
    const auto is_small = magnitude(x) < 0x1p-480, is_large = magnitude(x) > 0x1p480;
    const T scaled = x * (is_small ? T{} + UP : is_large ? T{} + DOWN : T{} + 1.0);
    const T square = scaled * scaled;
    return {is_small ? square : T{}, (is_small | is_large) ? T{} : square, is_large ? square : T{}};
  }

  template <class T> static KS_FN Squares<T> combine(Squares<T> a, Squares<T> b) {
    return {a.small + b.small, a.medium + b.medium, a.large + b.large};
  }

  struct Scaled { f64 root, scale; };

  static KS_FN Scaled norm(Squares<f64> sums) {
    if (sums.large != 0) return {square_root(sums.large + sums.medium * DOWN * DOWN), UP};
    if (sums.medium != 0) return {square_root(sums.medium + sums.small * DOWN * DOWN), 1};
    return {square_root(sums.small), DOWN};
  }

  static KS_FN f64 finish(Squares<f64> sums, i64) { return norm(sums).root * norm(sums).scale; }

  // Of two norms, which need not fit an f64 themselves.
  static KS_FN f64 ratio(Squares<f64> above, Squares<f64> below) {
    const Scaled a = norm(above), b = norm(below);
    const f64 roots = a.root / b.root;
    return a.scale == b.scale ? roots : roots * a.scale / b.scale;  // UP / DOWN would overflow
  }
};

struct Multiply : Add {
  template <class T> static KS_FN T identity() { return T{} + 1; }
  template <class T> static KS_FN T combine(T a, T b) { return a * b; }
};

struct MultiplyNonZeros : Multiply {
  template <class T> static KS_FN T term(T x) { return x == 0 ? identity<T>() : x; }
};

template <bool LARGEST, bool PROPAGATE_NAN> struct Extreme : Add {
  // Every value beats the identity or equals it, so the identity's index, 0, is right if it stays.
  template <class T> static KS_FN T identity() {
    using S = Lane<T>;
    if constexpr (is_real<S> && !PROPAGATE_NAN) return T{} + not_a_number<S>();
    else if constexpr (is_real<S>) return T{} + (LARGEST ? -infinity<S>() : infinity<S>());
    else if constexpr (S(-1) > 0) return T{} + S(LARGEST ? 0 : -1);
    else return T{} + S((u64(1) << (8 * sizeof(S) - 1)) - (LARGEST ? 0 : 1));
  }

  // Strict, so that a tie goes to the first. NaN beats every number, or loses to every number.
  template <class T> static KS_FN auto beats(T x, T best) {
    const T number = PROPAGATE_NAN ? best : x;
    return !(LARGEST ? x <= best : x >= best) & (number == number);
  }

  template <class T> static KS_FN T combine(T a, T b) {
    if constexpr (PROPAGATE_NAN) return beats(b, a) ? b : a;
    // Both tests involve `a`. A GPU's compiler would test every `b` first, and run out of masks.
    else return ((LARGEST ? b > a : b < a) | (a != a)) ? b : a;
  }
};

template <bool PROPAGATE_NAN> using Min = Extreme<false, PROPAGATE_NAN>;
template <bool PROPAGATE_NAN> using Max = Extreme<true, PROPAGATE_NAN>;

template <bool PROPAGATE_NAN> struct AbsMax : Max<PROPAGATE_NAN> {
  template <class T> static KS_FN T term(T x) { return magnitude(x); }

  // Magnitudes sort as their bits do, with NaN on top, so one integer maximum is enough.
  template <class T> static KS_FN T combine(T a, T b) {
    if constexpr (PROPAGATE_NAN && is_same<T, f32>) {
      return bit_cast<f32>(larger(bit_cast<i32>(a), bit_cast<i32>(b)));
    } else {
      return Max<PROPAGATE_NAN>::combine(a, b);
    }
  }
};

struct NoIndex {};

// The reduction of some of a slice's elements. `add` takes them in ascending position; `merge`
// takes any other part.
template <class Op, class T, class Index> struct Partial {
  T value;
  Index index;

  static KS_FN Partial identity() { return {Op::template identity<T>(), Index{}}; }

  KS_FN void add(T x, Index position) {
    const T term = Op::term(x);
    const auto wins = Op::beats(term, value);
    value = wins ? term : value;
    index = wins ? position : index;
  }

  KS_FN void merge(Partial other) {
    const auto wins =
        Op::beats(other.value, value) | (!Op::beats(value, other.value) & (other.index < index));
    value = wins ? other.value : value;
    index = wins ? other.index : index;
  }
};

template <class Op, class T> struct Partial<Op, T, NoIndex> {
  typename Op::template Value<T> value;

  static KS_FN Partial identity() { return {Op::template identity<T>()}; }
  template <class Position> KS_ALWAYS void add(T x, Position) { merge({Op::term(x)}); }
  KS_ALWAYS void merge(Partial other) { value = Op::combine(value, other.value); }
};

template <class Op, class A, class I, class B, class J, class Visit>
KS_ALWAYS void each_field(Partial<Op, A, I>& a, const Partial<Op, B, J>& b, Visit visit) {
  each_field(a.value, b.value, visit);
  if constexpr (!is_same<I, NoIndex>) visit(a.index, b.index);
}
