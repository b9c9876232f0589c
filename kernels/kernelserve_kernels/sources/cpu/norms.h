// Each normalization's arithmetic. A lane is a slice: the kernels differ in how slices fill lanes.
//
// `measure` summarizes a block of staged values, `merge` joins two blocks' summaries, `finish`
// turns a whole slice's summary into a transform, and `apply` transforms a value.
#pragma once
#include "cpu/lanes.h"

template <class T> struct Summary {
  T shift;   // near the mean, or the maximum
  T offset;  // from the shift to the mean
  T spread;  // the variance, the mean square, or a sum of exponentials
  T mean;    // only where it is an output
};

template <class V> struct Transform {
  V shift, offset, scale, mean;
  Integers<V> is_accurate;
};

// What a pass over a block gathers. `Term::add` takes a value and the pass's shift.
template <class V, class Term> struct Pass {
  V first, second;

  static KS_INLINE Pass empty() { return {Term::template start<V>(), V{}}; }
  KS_INLINE void add(V& x, V shift) { Term::add(*this, x, shift); }
  KS_INLINE void merge(Pass other) {
    first = Term::combine(first, other.first);
    if constexpr (Term::HAS_SECOND) second += other.second;
  }
};

template <class V, class Term, class Visit>
KS_INLINE void each_field(Pass<V, Term>& a, const Pass<V, Term>& b, Visit visit) {
  visit(a.first, b.first);
  if constexpr (Term::HAS_SECOND) visit(a.second, b.second);
}

// The terms that a pass can add up. A norm's longest pass IS_MAIN, and prefetches as it goes.
struct Differences {
  static constexpr bool HAS_SECOND = false, IS_MAIN = false, REPLACES = false;
  template <class V> static KS_INLINE V start() { return V{}; }
  template <class V> static KS_INLINE V combine(V a, V b) { return a + b; }
  template <class P, class V> static KS_INLINE void add(P& sums, V x, V shift) {
    sums.first += x - shift;
  }
};

struct DifferencesAndSquares : Differences {
  static constexpr bool HAS_SECOND = true, IS_MAIN = true;
  template <class P, class V> static KS_INLINE void add(P& sums, V x, V shift) {
    const V difference = x - shift;
    sums.first += difference, sums.second = multiply_add(difference, difference, sums.second);
  }
};

struct RawSquares : Differences {
  static constexpr bool IS_MAIN = true;
  template <class P, class V> static KS_INLINE void add(P& sums, V x, V) {
    sums.first = multiply_add(x, x, sums.first);
  }
};

// Each exponential takes the place of its value, to be used again.
struct Exponentials : Differences {
  static constexpr bool IS_MAIN = true, REPLACES = true;
  template <class P, class V> static KS_INLINE void add(P& sums, V& x, V shift) {
    x = exp_of_negative(x - shift);
    sums.first += x;
  }
};

// Those of the values below the shift, and a count of the values that reach it.
struct LesserExponentials : Differences {
  static constexpr bool HAS_SECOND = true, IS_MAIN = true;
  template <class P, class V> static KS_INLINE void add(P& sums, V x, V shift) {
    const V distance = x - shift, power = exp_of_negative(distance);
    sums.first = distance == 0 ? sums.first : sums.first + power;
    sums.second = distance == 0 ? sums.second + 1 : sums.second;
  }
};

template <class T> constexpr T LARGEST = is_same<T, f32> ? __FLT_MAX__ : __DBL_MAX__;

// It starts finite, so that a block of -inf has a sum of 0. NaN is left to spoil the sum.
struct Maximum : Differences {
  template <class V> static KS_INLINE V start() { return splat<V>(-LARGEST<Element<V>>); }
  template <class V> static KS_INLINE V combine(V a, V b) { return b > a ? b : a; }
  template <class P, class V> static KS_INLINE void add(P& top, V x, V) {
    top.first = combine(top.first, x);
  }
};

struct LayerNorm {
  static constexpr bool HAS_VARIANCE = true, IS_CENTRED = true, REPLACES = false;

  // To keep the variance accurate when the mean is large, the sums are taken around an estimate of
  // the mean, the shift. The mean of the first few values is nearly always close enough. If it is
  // not, the block is summed again around the mean that the pass found.
  template <class V, class Block> static KS_INLINE Summary<V> measure(const Block& block) {
    constexpr int SAMPLE = 32, RETRIES = 2;
    const Block sample = block.start(SAMPLE);
    const V first = block.first();
    V shift = multiply_add(sample.template pass<Differences>(first).first, sample.share(), first);
    for (int retries = RETRIES;; --retries) {
      const auto sums = block.template pass<DifferencesAndSquares>(shift);
      const V offset = sums.first * block.share();
      const V variance = multiply_add(-offset, offset, sums.second * block.share());
      const auto is_far = offset * offset * 4 > variance;
      if (retries == 0 || all_lanes(~is_far))
        return {shift, offset, variance, refined_mean(block, shift + offset)};
      shift = is_far ? shift + offset : shift;
    }
  }

  // The mean as an output needs one more pass. For y, its error need only be small relative to the
  // spread. The output's bound is relative to the mean magnitude, far smaller in a sparse slice.
  template <class V, class Block> static KS_INLINE V refined_mean(const Block& block, V mean) {
    if constexpr (!Block::REPORTS_MEAN) return V{};
    else return multiply_add(block.template pass<Differences>(mean).first, block.share(), mean);
  }

  // `weight` is b's share of the elements.
  static KS_INLINE Summary<f64> merge(Summary<f64> a, Summary<f64> b, f64 weight) {
    const f64 distance = (b.shift - a.shift) + (b.offset - a.offset);
    const f64 offset = a.offset + distance * weight, shift = a.shift + offset;
    const f64 between = distance * distance * weight * (1 - weight);
    return {shift, (a.shift - shift) + offset, a.spread + (b.spread - a.spread) * weight + between,
            a.mean + (b.mean - a.mean) * weight};
  }

  template <class V> static KS_INLINE Transform<V> finish(Summary<V> summary, f64 epsilon) {
    using T = Element<V>;
    // Below this, squares that underflowed could matter.
    constexpr T SMALLEST = is_same<T, f32> ? 0x1p-100 : 0x1p-960;
    const V variance = summary.spread + T(epsilon);
    const auto is_accurate = (variance >= SMALLEST) & (variance <= LARGEST<T>);
    const V scale = 1 / square_root(variance);
    return {summary.shift, summary.offset, scale, summary.mean, Integers<V>(is_accurate)};
  }

  // `measure` may overwrite the staged values. This does the same to a value that is staged again.
  template <class V> static KS_INLINE V as_measured(V x, V) { return x; }

  template <class V> static KS_INLINE V apply(V x, V shift, V offset, V scale) {
    return multiply_add(x - shift, scale, -offset * scale);
  }
};

struct RmsNorm : LayerNorm {
  static constexpr bool IS_CENTRED = false;

  template <class V, class Block> static KS_INLINE Summary<V> measure(const Block& block) {
    return {V{}, V{}, block.template pass<RawSquares>(V{}).first * block.share(), V{}};
  }

  template <class V> static KS_INLINE V apply(V x, V, V, V scale) { return x * scale; }
};

struct Softmax {
  static constexpr bool HAS_VARIANCE = false, IS_CENTRED = false, REPLACES = true;

  template <class V, class Block> static KS_INLINE Summary<V> measure(const Block& block) {
    const V top = block.template pass<Maximum>(V{}).first;
    return {top, V{}, block.template pass<Exponentials>(top).first, V{}};
  }

  // `omitted` is what each spread lacks of the whole sum.
  static KS_INLINE Summary<f64> merge(Summary<f64> a, Summary<f64> b, f64, f64 omitted = -0.0) {
    const Summary<f64> high = a.shift < b.shift ? b : a, low = a.shift < b.shift ? a : b;
    const f64 factor = __builtin_exp(low.shift - high.shift);
    return {high.shift, 0, high.spread + (low.spread + omitted) * factor, 0};
  }

  template <class V> static KS_INLINE Transform<V> finish(Summary<V> summary, f64) {
    return {summary.shift, V{}, 1 / summary.spread, V{}, splat<Integers<V>>(-1)};
  }

  template <class V> static KS_INLINE V as_measured(V x, V shift) {
    return exp_of_negative(x - shift);
  }

  template <class V> static KS_INLINE V apply(V x, V, V, V scale) { return x * scale; }
};

// A confident class's result is -log(1 + spread), with a spread that adding to 1 would round away.
// So the sum of exponentials leaves out the maximum's own term.
struct LogSoftmax {
  static constexpr bool HAS_VARIANCE = false, IS_CENTRED = false, REPLACES = false;

  template <class V, class Block> static KS_INLINE Summary<V> measure(const Block& block) {
    const V top = block.template pass<Maximum>(V{}).first;
    const auto sums = block.template pass<LesserExponentials>(top);
    return {top, V{}, (sums.second - 1) + sums.first, V{}};
  }

  static KS_INLINE Summary<f64> merge(Summary<f64> a, Summary<f64> b, f64 weight) {
    return Softmax::merge(a, b, weight, 1);
  }

  template <class V> static KS_INLINE Transform<V> finish(Summary<V> summary, f64) {
    const V total = 1 + summary.spread, lost = summary.spread - (total - 1);
    const V rounded = each_lane(total, [](f64 x) { return __builtin_log(x); });
    return {summary.shift, total < 2 ? rounded + lost : rounded, V{}, V{}, splat<Integers<V>>(-1)};
  }

  template <class V> static KS_INLINE V as_measured(V x, V) { return x; }

  template <class V> static KS_INLINE V apply(V x, V shift, V offset, V) {
    return x - shift - offset;
  }
};
