// The end of every reduction: from a slice's state to its outputs.
// Parameters: Op, Y, Prior, Index, Post, PostValue, INDEXED, SCALED, HAS_PRIOR.
#pragma once
#include "common/statistics.h"
#include "parameters.h"

// y = alpha * post(result) + beta * prior, and the index.
template <class Reducer> struct OutputOf {
  Y* y;
  Index* indices;
  const Prior* prior;
  i64 count;  // of the elements in a slice
  f64 alpha, beta;
  Post post;

  // `post` runs in PostValue even if the total is wider, or a directed root would be rounded twice.
  template <class T> KS_FN auto after_post(T reduced) const {
    if constexpr (Post::length == 0) return reduced;
    else return post(PostValue(reduced));
  }

  template <class State> KS_FN auto reduced(State state) const {
    return after_post(Reducer::finish(state.value, count));
  }

  template <class State> KS_FN Y result(i64 slice, State state) const {
    const auto value = reduced(state);
    if constexpr (HAS_PRIOR) return convert<Y>(alpha * value + beta * convert<f64>(prior[slice]));
    else if constexpr (SCALED) return convert<Y>(alpha * value);
    else return convert<Y>(value);
  }

  template <class State> KS_FN void write(i64 slice, State state) const {
    y[slice] = result(slice, state);
    if constexpr (INDEXED) indices[slice] = Index(state.index);
  }
};

template <bool RANGED> struct OutputOf<Describe<RANGED>> {
  i64 *finite_count, *nan_count, *inf_count;
  f64 *min, *max, *mean, *std;
  i64 count;

  template <class State> KS_FN void write(i64 slice, State state) const {
    const i64 finite = i64(state.count), nans = i64(state.nans);
    finite_count[slice] = finite, nan_count[slice] = nans, inf_count[slice] = count - finite - nans;

    const f64 nan = not_a_number<f64>(), unscale = 1 / state.scale();
    const f64 low = finite ? state.low : nan, high = finite ? state.high : nan;
    const f64 offset = state.sum / state.count;
    const f64 variance = multiply_add(-offset, offset, state.squares / state.count);
    min[slice] = low, max[slice] = high;
    // Rounding could carry these out of the values' range, and at its very top, out of f64's.
    mean[slice] = smaller(larger((state.centre + offset) * unscale, low), high);
    std[slice] = smaller(square_root(larger(variance, 0.0)) * unscale, larger(high, -low));
  }
};

template <bool RANGED> struct OutputOf<Compare<RANGED>> {
  i64 *mismatches, *worst;
  f64 *max_abs_error, *rel_l2_error, *bias;
  i64 count;

  template <class State> KS_FN void write(i64 slice, State state) const {
    mismatches[slice] = i64(state.mismatches);
    worst[slice] = state.mismatches != 0 ? i64(state.index) : -1;
    max_abs_error[slice] = magnitude(state.largest_error);
    const f64 ratio = State::Norm::ratio(state.error_norm.value, state.expected_norm.value);
    const f64 mean = State::Mean::finish(state.errors.value, count - i64(state.skipped));
    rel_l2_error[slice] = state.largest_error != 0 ? ratio : 0;
    bias[slice] = state.largest_error != 0 ? mean : 0;
  }
};

using Output = OutputOf<Op>;
