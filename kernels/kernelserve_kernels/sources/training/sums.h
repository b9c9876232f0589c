// What one pass over a slice gathers from x and g = dy * gamma, and the transform that follows.
//
// `W` and `T` are a scalar, or a CPU's vector. Every struct has fields of that one type, and each
// device declares `exp_of_negative`, `inverse_root` and `all_lanes` before it includes this file.
// Parameters: Acc, Norm, BACKWARD, and FROZEN, which says that the statistics do not depend on x.
#pragma once
#include "common/tuple.h"

// The parameters may name these.
struct LayerNorm;
struct RmsNorm;
struct Softmax;
struct LogSoftmax;
struct PartsOfSlices;
struct Weights;
template <class T> struct Transform;
template <class RunningMean, class RunningVar> struct WholeSlices;
#include "parameters.h"

constexpr bool IS_CENTRED = is_same<Norm, LayerNorm>, IS_LOG = is_same<Norm, LogSoftmax>;
constexpr bool HAS_VARIANCE = IS_CENTRED || is_same<Norm, RmsNorm>;

template <template <class> class Struct, class A, class B, class Visit>
KS_ALWAYS void each_field(Struct<A>& a, const Struct<B>& b, Visit visit) {
  KS_UNROLL for (int at = 0; at < int(sizeof a / sizeof(A)); ++at) {
    visit(reinterpret_cast<A*>(&a)[at], reinterpret_cast<const B*>(&b)[at]);
  }
}

struct Slices {
  i64 length;
  f64 share;         // 1 / length
  f64 epsilon_root;  // epsilon itself might not survive scaling
};

// The mean of x * scale is centre + residue. `scale` is a power of two that keeps all in range.
template <class T> struct alignas(larger<int>(16, sizeof(T))) Standardizer {
  T scale, centre, residue, factor, mean_g, mean_gh;

  KS_ALWAYS T normalized(T x) const { return (multiply_add(x, scale, -centre) - residue) * factor; }
  KS_ALWAYS T gradient(T h, T g) const {
    return (FROZEN ? g : multiply_add(h, -mean_gh, g - mean_g)) * factor * scale;
  }
};

// Of x * scale. Those of rmsnorm are about zero, and not about the means.
struct Moments {
  f64 scale, centre, residue, variance, mean_g, covariance;

  // Its scale is 1, unless x - mean could overflow, or inv_std itself.
  KS_FN Standardizer<Acc> transform(Slices slices) const {
    constexpr f64 FAR = is_same<Acc, f32> ? 0x1p100 : 0x1p900;
    const f64 root = slices.epsilon_root * scale, factor = inverse_root(variance + root * root);
    const bool is_huge = factor * scale < 1 / FAR || magnitude(centre) > FAR * scale;
    const bool is_tiny = factor * scale > FAR && magnitude(centre) < 0x1p60 * scale;
    const f64 wanted = is_huge ? 0.25 : is_tiny ? 0x1p64 : 1, by = wanted / scale;
    const f64 back = scale * (is_huge ? 4 : is_tiny ? 0x1p-64 : 1);
    const Acc nearest = Acc((centre + residue) * by);
    return {Acc(wanted), nearest, Acc(centre * by - nearest + residue * by), Acc(factor * back),
            Acc(mean_g), Acc(covariance * factor)};
  }
};

// For float32, plain sums in float64 about the slice's first element, its origin. No square can
// overflow. An origin that is an outlier costs up to log2(length) bits, which float64 can spare.
template <class W> struct ShiftedSums {
  enum { SQUARES, PRODUCTS, DISTANCES, GRADIENTS, COUNT = IS_CENTRED ? 4 : 2 };
  W totals[COUNT];

  static KS_FN ShiftedSums empty() { return {}; }

  KS_ALWAYS void add(W x, W g, W origin) {
    if constexpr (IS_CENTRED) x -= origin, totals[DISTANCES] += x;
    if constexpr (IS_CENTRED && BACKWARD) totals[GRADIENTS] += g;
    if constexpr (BACKWARD) totals[PRODUCTS] = multiply_add(g, x, totals[PRODUCTS]);
    totals[SQUARES] = multiply_add(x, x, totals[SQUARES]);
  }

  KS_ALWAYS void merge(ShiftedSums other) {
    each_field(*this, other, [](W& own, W more) { own += more; });
  }

  KS_FN Moments moments(Slices slices, W origin) const {
    const auto mean = [&](int which) { return which < COUNT ? totals[which] * slices.share : 0; };
    const f64 offset = mean(DISTANCES), variance = larger(mean(SQUARES) - offset * offset, 0.0);
    return {1, IS_CENTRED ? origin : 0, offset, variance, mean(GRADIENTS),
            mean(PRODUCTS) - offset * mean(GRADIENTS)};
  }
};

// Float64 has no wider type. So these are running means, in a unit that follows the largest |x|.
template <class W> struct RunningMeans {
  using Bits = Choose<is_real<W>, i64, decltype(W{} < W{})>;
  W count, unit, centre, residue, variance, mean_g, covariance;

  static KS_FN RunningMeans empty() {
    RunningMeans none{};
    none.unit = unit_of(W{});
    return none;
  }

  // A power of two near |x|, whose inverse is a normal number too.
  static KS_ALWAYS W unit_of(W x) {
    const W power = bit_cast<W>(bit_cast<Bits>(x) & 0x7ffll << 52);
    return smaller(larger(power, W{} + 0x1p-1022), W{} + 0x1p1022);
  }
  static KS_ALWAYS W inverse(W unit) { return bit_cast<W>((0x7fell << 52) - bit_cast<Bits>(unit)); }

  KS_ALWAYS void add(W x, W g, W) {
    const W own = unit_of(x), scaled = x * inverse(own), zero = W{}, one = zero + 1;
    if constexpr (IS_CENTRED) merge({one, own, scaled, zero, zero, g, zero});
    else merge({one, own, zero, zero, scaled * scaled, zero, scaled * g});
  }

  KS_ALWAYS void merge(RunningMeans other) {
    const W common = larger(unit, other.unit), total = count + other.count;
    const RunningMeans a = in(common), b = other.in(common);
    const W each = 1 / larger(total, W{} + 1), of_a = a.count * each, of_b = b.count * each;
    const W gap = (b.centre - a.centre) + (b.residue - a.residue), gap_of_g = b.mean_g - a.mean_g;
    // The mean moves from that of the larger side, so that the other's rounding counts for little.
    const auto is_a = a.count >= b.count;
    const W from = is_a ? a.centre : b.centre, step = is_a ? of_b : -of_a;
    const W offset = (is_a ? a.residue : b.residue) + gap * step, between = gap * of_a * of_b;
    *this = {total, common, from + offset, (from - (from + offset)) + offset,
             a.variance * of_a + b.variance * of_b + between * gap,
             (is_a ? a.mean_g : b.mean_g) + gap_of_g * step,
             a.covariance * of_a + b.covariance * of_b + between * gap_of_g};
  }

  KS_ALWAYS RunningMeans in(W other_unit) const {
    const W by = unit * inverse(other_unit);
    return {count, other_unit, centre * by, residue * by, variance * by * by, mean_g,
            covariance * by};
  }

  // Epsilon must not overflow, nor vanish where it is all that a constant slice has.
  KS_FN Moments moments(Slices slices, W) const {
    const f64 least = unit_of(smaller(slices.epsilon_root, 1.0));
    const RunningMeans all = in(variance == 0 ? 1 : larger(unit, least));
    // An infinity that came last has made the residue NaN, and the variance only infinite.
    const f64 spread = residue == residue ? all.variance : residue;
    return {inverse(all.unit), all.centre, all.residue, spread, mean_g, all.covariance};
  }
};

template <class T> struct alignas(larger<int>(16, sizeof(T))) Exponentiator {
  T origin, factor, sum_g;  // For softmax itself, each g is weighted by its y.

  KS_ALWAYS T normalized(T x) const { return exp_of_negative(x - origin) * factor; }
  KS_ALWAYS T gradient(T y, T g) const {
    return IS_LOG ? multiply_add(y, -sum_g, g) : y * (g - sum_g);
  }
};

// No x may exceed the origin, which must be finite so that masked elements add up to 0.
template <class W> struct ExponentialSums {
  W total, sum_g;

  static KS_FN ExponentialSums empty() { return {W{}, W{}}; }

  KS_ALWAYS void add(W x, W g, W origin) {
    const W power = exp_of_negative(x - origin);
    total += power, sum_g = IS_LOG ? sum_g + g : multiply_add(power, g, sum_g);
  }

  KS_ALWAYS void merge(ExponentialSums other) { total += other.total, sum_g += other.sum_g; }
  KS_ALWAYS void scale(W by) { total *= by, sum_g = IS_LOG ? sum_g : sum_g * by; }
};

constexpr Acc LOWEST = is_same<Acc, f32> ? -0x1.fffffep127 : -0x1.fffffffffffffp1023;

// `Summand` is the type in which a thread adds. Partial sums are merged in float64.
using Summand = Choose<HAS_VARIANCE, f64, Acc>;
template <class W> using VarianceSums = Choose<is_same<Acc, f32>, ShiftedSums<W>, RunningMeans<W>>;
template <class W> using Sums = Choose<HAS_VARIANCE, VarianceSums<W>, ExponentialSums<W>>;
template <class T> struct Transform : Choose<HAS_VARIANCE, Standardizer<T>, Exponentiator<T>> {};

template <class W, class T = Acc>
KS_FN Transform<T> transform_of(Sums<W> sums, Slices slices, W origin) {
  if constexpr (HAS_VARIANCE) {
    return {sums.moments(slices, origin).transform(slices)};
  } else {
    const W factor = 1 / sums.total;
    return {{Acc(origin), Acc(factor), Acc(IS_LOG ? sums.sum_g : sums.sum_g * factor)}};
  }
}
