// The end of every reduction: y = alpha * post(result) + beta * prior, and the index.
// Parameters: Op, Y, Prior, Index, Post, PostValue, INDEXED, SCALED, HAS_PRIOR.
#pragma once
#include "common/functions.h"
#include "common/reducers.h"
#include "parameters.h"

struct Output {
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

  template <class State> KS_FN Y result(i64 slice, State state) const {
    const auto reduced = after_post(Op::finish(state.value, count));
    if constexpr (HAS_PRIOR) return convert<Y>(alpha * reduced + beta * convert<f64>(prior[slice]));
    else if constexpr (SCALED) return convert<Y>(alpha * reduced);
    else return convert<Y>(reduced);
  }

  template <class State> KS_FN void write(i64 slice, State state) const {
    y[slice] = result(slice, state);
    if constexpr (INDEXED) indices[slice] = Index(state.index);
  }
};
