// The arithmetic of each norm, written once for every kernel.
//
// A `Summary` holds the statistics of a run of elements. One element has a summary too, so the same
// `summarize` measures elements and merges parts. It reads from a source of ROWS rows, which has:
//   first(row)   the summary of the row's first item
//   sum<T>(step) for each row, the fold of step(total, row, summary, elements in it) over the items
//   max(term)    for each row, the largest term(summary)
#pragma once
#include "gpu/prelude.h"

struct Epsilon { f64 value, root, inverse_root; };

template <class T> struct Pair {
  T first, second;
  KS_FN Pair operator+(Pair other) const { return {first + other.first, second + other.second}; }
};

// What turns an element into its normalized value: ((x * scale - centre) - residue) * factor.
// `scale` is a power of two, and 1 unless the row had to be rescaled.
template <class T> struct Standardizer {
  T scale, centre, residue, factor, inv_std;

  KS_FN T operator()(T x) const {
    return multiply_add(multiply_add(x, scale, -centre), factor, -residue * factor);
  }
  KS_FN T mean() const { return (centre + residue) / scale; }
};

template <class T> struct Standardizing {
  using Transform = Standardizer<T>;
  static constexpr bool RESCALES = true;

  // False if the squares overflowed, or are so small that their underflow may matter.
  static KS_FN bool in_range(T variance, Epsilon epsilon) {
    const T spread = variance + T(epsilon.value);
    return spread >= T(is_same<T, f32> ? 0x1p-100 : 0x1p-960) && spread < infinity<T>();
  }

  static KS_FN Transform plain(T centre, T residue, T variance, Epsilon epsilon) {
    const T inv_std = inverse_root(variance + T(epsilon.value));
    return {T(1), centre, residue, inv_std, inv_std};
  }

  static KS_FN Transform scaled(T centre, T residue, T variance, Epsilon epsilon, T scale) {
    // A constant row has only epsilon, which need not survive the scaling.
    if (variance == 0 && epsilon.value > 0) {
      return {scale, centre, residue, T(0), T(epsilon.inverse_root)};
    }
    const f64 root = epsilon.root * scale;
    const f64 factor = inverse_root(variance + root * root);
    return {scale, centre, residue, T(factor), T(factor * scale)};
  }
};

// To keep the variance accurate, the mean is held as centre + residue. The centre is the nearest
// representable value to the mean. The residue is then below the standard deviation, so subtracting
// its square loses no digits.
template <class T> struct LayerNorm : Standardizing<T> {
  struct Summary { T centre, residue, variance; };

  // Adding minus zero is the one addition that a compiler may drop.
  static KS_FN Summary of(T x) { return {x, T(-0.0), T(-0.0)}; }

  template <class Source>
  static KS_FN Array<Summary, Source::ROWS> summarize(Source& source, T inverse_count) {
    Array<Summary, Source::ROWS> rows;
    KS_UNROLL for (int i = 0; i < Source::ROWS; ++i) rows[i] = source.first(i);
    const auto shifts = source.template sum<T>([&](T total, int i, Summary item, T count) {
      return multiply_add(item.centre - rows[i].centre, count, total);
    });
    KS_UNROLL for (int i = 0; i < Source::ROWS; ++i) {
      rows[i].centre = multiply_add(shifts[i], inverse_count, rows[i].centre);
    }
    using Sums = Pair<T>;
    const auto sums = source.template sum<Sums>([&](Sums total, int i, Summary item, T count) {
      const T distance = (item.centre - rows[i].centre) + item.residue, weighted = distance * count;
      return Sums{total.first + weighted,
                  multiply_add(weighted, distance, total.second + item.variance * count)};
    });
    KS_UNROLL for (int i = 0; i < Source::ROWS; ++i) {
      const T residue = sums[i].first * inverse_count;
      rows[i].residue = residue;
      rows[i].variance = multiply_add(-residue, residue, sums[i].second * inverse_count);
    }
    return rows;
  }

  static KS_FN Summary moments(Summary summary) { return summary; }
};

template <class T> struct RmsNorm : Standardizing<T> {
  struct Summary { T mean_square; };

  // Compilers do not drop the subtractions of a centre and a residue that are zero.
  struct Transform : Standardizer<T> {
    KS_FN Transform(Standardizer<T> general) : Standardizer<T>(general) {}
    Transform() = default;
    KS_FN T operator()(T x) const { return x * this->scale * this->factor; }
  };

  static KS_FN Summary of(T x) { return {x * x}; }

  template <class Source>
  static KS_FN Array<Summary, Source::ROWS> summarize(Source& source, T inverse_count) {
    const auto sums = source.template sum<T>([](T total, int, Summary item, T count) {
      return multiply_add(item.mean_square, count, total);
    });
    Array<Summary, Source::ROWS> rows;
    KS_UNROLL for (int i = 0; i < Source::ROWS; ++i) rows[i] = {sums[i] * inverse_count};
    return rows;
  }

  static KS_FN typename LayerNorm<T>::Summary moments(Summary summary) {
    return {T(0), T(0), summary.mean_square};
  }
};

template <class T> struct Softmax {
  static constexpr bool RESCALES = false;
  struct Summary { T peak, total; };

  struct Transform {
    T shift, factor;
    KS_FN Transform(Summary summary) : shift(shift_for(summary.peak)), factor(1 / summary.total) {}
    Transform() = default;
    KS_FN T operator()(T x) const { return exponential(x - shift) * factor; }
  };

  static KS_FN Summary of(T x) { return {x, T(1)}; }

  // A run that is wholly masked must add up to 0, not to exp(-inf + inf).
  static KS_FN T shift_for(T peak) { return peak == -infinity<T>() ? T(0) : peak; }

  template <class Source> static KS_FN Array<Summary, Source::ROWS> summarize(Source& source, T) {
    const auto peaks = source.max([](Summary item) { return item.peak; });
    const auto totals = source.template sum<T>([&](T total, int i, Summary item, T) {
      return multiply_add(exponential(item.peak - shift_for(peaks[i])), item.total, total);
    });
    Array<Summary, Source::ROWS> rows;
    KS_UNROLL for (int i = 0; i < Source::ROWS; ++i) rows[i] = {peaks[i], totals[i]};
    return rows;
  }
};

// A confident class's result is -log(1 + rest), with a `rest` that adding to 1 would round away.
// So the sum of exponentials leaves out the peak's own term.
template <class T> struct LogSoftmax {
  static constexpr bool RESCALES = false;
  struct Summary { T peak, rest; };

  struct Transform {
    T peak, log_total;
    KS_FN Transform(Summary summary) : peak(summary.peak) {
      const T total = 1 + summary.rest, lost = summary.rest - (total - 1);
      log_total = logarithm(total) + (total < 2 ? lost : T(0));
    }
    Transform() = default;
    KS_FN T operator()(T x) const { return (x - peak) - log_total; }
  };

  static KS_FN Summary of(T x) { return {x, T(-0.0)}; }

  template <class Source> static KS_FN Array<Summary, Source::ROWS> summarize(Source& source, T) {
    const auto peaks = source.max([](Summary item) { return item.peak; });
    using Sums = Pair<T>;  // how many items reach the peak, and all the other terms
    const auto sums = source.template sum<Sums>([&](Sums total, int i, Summary item, T) {
      const T distance = item.peak - Softmax<T>::shift_for(peaks[i]);
      const T others = multiply_add(exponential(distance), 1 + item.rest, total.second);
      const bool is_peak = distance == 0;
      return Sums{total.first + T(is_peak), is_peak ? total.second + item.rest : others};
    });
    Array<Summary, Source::ROWS> rows;
    KS_UNROLL for (int i = 0; i < Source::ROWS; ++i) {
      rows[i] = {peaks[i], (sums[i].first - 1) + sums[i].second};
    }
    return rows;
  }
};
