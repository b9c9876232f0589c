// The reducers of logsumexp, describe and compare, for the GPU and the CPU alike.
//
// As in reducers.h, `T` is a scalar or a CPU's vector. Each device declares `exponential` before it
// includes this file.
#pragma once
#include "common/functions.h"
#include "common/reducers.h"

// The sum of exp(x - top), where `top` is the largest x so far.
template <class T> struct Exponentials { T top, sum; };

template <class A, class B, class Visit>
KS_ALWAYS void each_field(Exponentials<A>& a, const Exponentials<B>& b, Visit visit) {
  visit(a.top, b.top), visit(a.sum, b.sum);
}

struct LogSumExp : Reducer {
  template <class T> using Value = Exponentials<T>;
  template <class T> static KS_FN Value<T> identity() { return {T{} - infinity<Lane<T>>(), T{}}; }
  template <class T> static KS_FN Value<T> term(T x) { return {x, T{} + 1}; }

  template <class T> static KS_ALWAYS Value<T> combine(Value<T> a, Value<T> b) {
    T factor = a.top == b.top ? T{} : -magnitude(a.top - b.top);  // equal infinities are no NaN
    if constexpr (is_real<T>) factor = exponential(factor);
    else factor = exp_of_negative(factor);
    const auto rises = b.top > a.top;
    const T sum = rises ? multiply_add(a.sum, factor, b.sum) : multiply_add(b.sum, factor, a.sum);
    return {rises ? b.top : a.top, sum};
  }

  template <class T> static KS_FN T finish(Value<T> all, i64) {
    return all.top + functions::Log::apply<false>(all.sum);
  }
};

// Describe and compare sum in f64, which has room for the square of any narrower value. They are
// RANGED if the values are f64 too. They count in `T`, since a block has under 2^24 elements.
struct SumsInF64 : Reducer { static constexpr bool TAKES_LONG_RUNS = true; };
template <bool RANGED> struct Describe : SumsInF64 {};
template <bool RANGED> struct Compare : SumsInF64 {};

template <class Op> constexpr bool compares =
    is_same<Op, Compare<false>> || is_same<Op, Compare<true>>;

template <class T> using Doubles = Choose<is_same<T, f32>, f64, T>;

template <class T, class Mask> KS_ALWAYS T one_if(Mask mask) { return mask ? T{} + 1 : T{}; }

// These ignore a NaN in `x`. An f32 has an instruction for that.
template <class T> KS_ALWAYS T lowered(T low, T x) {
  if constexpr (is_same<T, f32>) return KS_LIBM(fminf)(low, x);
  else return x < low ? x : low;
}

template <class T> KS_ALWAYS T raised(T high, T x) {
  if constexpr (is_same<T, f32>) return KS_LIBM(fmaxf)(high, x);
  else return x > high ? x : high;
}

// So that the variance does not cancel, the sums are of each finite value's distance from a centre.
// That is a run's first value, and after a merge, the mean.
template <bool RANGED, class T> struct Partial<Describe<RANGED>, T, NoIndex> {
  using D = Doubles<T>;
  static constexpr f64 LARGE = 0x1p400, UP = 0x1p600, DOWN = 0x1p-600;

  T count, nans, low, high;
  D centre, sum, squares;  // of values times `scale()`

  static KS_FN Partial identity() {
    const T far = T{} + infinity<Lane<T>>();
    return {T{}, T{}, far, -far, D{}, D{}, D{}};
  }

  // A power of two that keeps the squares in range.
  KS_ALWAYS D scale() const {
    if constexpr (!RANGED) return D{} + 1;
    else {
      const D peak = raised(high, -low);
      return peak >= LARGE ? D{} + DOWN : peak >= LARGE * DOWN ? D{} + 1 : D{} + UP;
    }
  }

  KS_ALWAYS void extend_range(T other_low, T other_high) {
    [[maybe_unused]] const D before = scale();
    low = lowered(low, other_low), high = raised(high, other_high);
    if constexpr (RANGED) {
      const D change = scale() / before;
      centre *= change, sum *= change, squares = squares * change * change;
    }
  }

  KS_ALWAYS auto is_ordinary(T x) const {
    if constexpr (RANGED) return (magnitude(x * scale()) < LARGE) & (count != 0);
    else return is_finite(x) & (count != 0);
  }

  KS_ALWAYS void add_ordinary(T x) {
    add_distance(D(x) * scale() - centre);
    count += 1, low = lowered(low, x), high = raised(high, x);
  }

  template <class Position> KS_ALWAYS void add(T x, Position) {
    if (as_usual(is_ordinary(x))) add_ordinary(x);
    else add_any(x);
  }

  KS_ALWAYS void add_any(T x) {
    const auto is_counted = is_finite(x);
    const T number = is_counted ? x : T{} + not_a_number<Lane<T>>();
    extend_range(number, number);
    const D scaled = D(x) * scale();
    centre = (is_counted & (count == 0)) ? scaled : centre;
    add_distance(is_counted ? scaled - centre : D{});
    count += one_if<T>(is_counted), nans += one_if<T>(x != x);
  }

  KS_ALWAYS void merge(Partial other) {
    extend_range(other.low, other.high), other.extend_range(low, high);
    const T both = count + other.count;
    centre = count == 0 ? other.centre : centre;
    const D moment = sum + other.sum + D(other.count) * (other.centre - centre);
    const D mean = centre + moment / D(raised(both, T{} + 1));
    move_centre(mean), other.move_centre(mean);
    count = both, nans += other.nans, sum += other.sum, squares += other.squares;
  }

 private:
  KS_ALWAYS void add_distance(D distance) {
    sum += distance, squares = multiply_add(distance, distance, squares);
  }

  KS_ALWAYS void move_centre(D to) {
    const D step = centre - to, moved = multiply_add(D(count), step, sum);
    squares = multiply_add(sum + moved, step, squares), sum = moved, centre = to;
  }
};

template <bool RANGED, class A, class B, class Visit>
KS_ALWAYS void each_field(Partial<Describe<RANGED>, A, NoIndex>& a,
                          const Partial<Describe<RANGED>, B, NoIndex>& b, Visit visit) {
  visit(a.count, b.count), visit(a.nans, b.nans), visit(a.low, b.low), visit(a.high, b.high);
  visit(a.centre, b.centre), visit(a.sum, b.sum), visit(a.squares, b.squares);
}

// Compare's formula ends with a call of `sides`.
template <class A, class B> struct Sides { A x; B expected; f64 rtol, atol; };

template <class A, class B> KS_FN auto sides(A x, B expected, f64 rtol, f64 atol) {
  return Sides<decltype(+x), decltype(+expected)>{x, expected, rtol, atol};
}

// What compare reduces. `excess` is how far the error is beyond the tolerance.
template <class D> struct Pair { D x, expected, error, excess; };

template <class A, class B, class ToDoubles>
KS_ALWAYS auto paired(Sides<A, B> given, ToDoubles doubles) {
  const auto [a, b, rtol, atol] = given;
  using D = decltype(doubles(a));
  const D x = doubles(a), expected = doubles(b);
  D error = x - expected, share;
  if constexpr (!is_real<Lane<A>> && !is_real<Lane<B>> && sizeof(Lane<A>() + Lane<B>()) == 8) {
    // An f64 cannot tell large integers apart, but it holds their high bits and their low ones.
    const D high = doubles(a - (a & 0xffff)) - doubles(b - (b & 0xffff));
    error = high + (doubles(a & 0xffff) - doubles(b & 0xffff));
  }
  // The product is rounded by itself, so that every device finds the same mismatches.
  if constexpr (is_real<D>) share = arithmetic::mul(rtol, magnitude(expected));
  else share = multiply_add(rtol - D{}, magnitude(expected), D{});
  return Pair<D>{x, expected, error, magnitude(error) - (atol + share)};
}

template <bool RANGED, class T, class Index> struct Partial<Compare<RANGED>, T, Index> {
  using D = Doubles<T>;
  using Mean = Choose<RANGED, RangedAverage<f64>, Average>;
  using Norm = Choose<RANGED, RangedNorm2, Norm2>;

  T mismatches, skipped;  // a pair that is not finite is left out of the errors
  D worst_excess, largest_error;  // the latter may have its sign
  Partial<Mean, D, NoIndex> errors;
  Partial<Norm, D, NoIndex> error_norm, expected_norm;
  Index index;  // of the worst mismatch, if there is one

  static KS_FN Partial identity() { return {}; }

  KS_ALWAYS void add(Pair<D> pair, Index position) {
    auto [x, expected, error, excess] = pair;
    if (!as_usual(excess <= 0)) {
      const auto is_counted = is_finite(x) & is_finite(expected);
      const auto is_alike = (x == expected) | ((x != x) & (expected != expected));
      excess = is_counted ? excess : is_alike ? D{} : D{} + infinity<f64>();
      error = is_counted ? error : D{}, expected = is_counted ? expected : D{};
      mismatches += one_if<T>(excess > 0), skipped += one_if<T>(!is_counted);
      index = excess > worst_excess ? position : index;
      worst_excess = raised(worst_excess, excess);
    }
    largest_error = magnitude(error) > magnitude(largest_error) ? error : largest_error;
    errors.add(error, 0), error_norm.add(error, 0), expected_norm.add(expected, 0);
  }

  KS_ALWAYS void merge(Partial other) {
    const auto is_tie = other.worst_excess == worst_excess;
    const auto wins = (other.worst_excess > worst_excess) | (is_tie & (other.index < index));
    index = wins ? other.index : index;
    worst_excess = raised(worst_excess, other.worst_excess);
    largest_error = raised(magnitude(largest_error), magnitude(other.largest_error));
    mismatches += other.mismatches, skipped += other.skipped, errors.merge(other.errors);
    error_norm.merge(other.error_norm), expected_norm.merge(other.expected_norm);
  }
};

template <bool RANGED, class A, class I, class B, class J, class Visit>
KS_ALWAYS void each_field(Partial<Compare<RANGED>, A, I>& a,
                          const Partial<Compare<RANGED>, B, J>& b, Visit visit) {
  visit(a.mismatches, b.mismatches), visit(a.skipped, b.skipped), visit(a.index, b.index);
  visit(a.worst_excess, b.worst_excess), visit(a.largest_error, b.largest_error);
  each_field(a.errors, b.errors, visit), each_field(a.error_norm, b.error_norm, visit);
  each_field(a.expected_norm, b.expected_norm, visit);
}
