// Each pass over a run: a stretch of the axis that the vectors lie along.
// Parameters: STREAMING.
#pragma once
#include "training/cpu/device.h"
#include "training/tensors.h"

enum { AT_X, AT_DY, AT_GAMMA, AT_ADDEND, AT_RESULT, AT_PER_SLICE, AT_SLOT, OPERANDS };
using Place = Offsets<OPERANDS>;

// Vectors go two at a time, so that a sum along a run can have two chains.
constexpr int CHAINS = 2;

template <class V, template <class> class Struct, class T>
KS_INLINE Struct<V> splat_all(Struct<T> one) {
  Struct<V> all;
  each_field(all, one, [](V& to, T from) KS_LAMBDA { to = splat<V>(from); });
  return all;
}

template <template <class> class Struct, class V>
KS_INLINE Struct<Element<V>> lane_of(const Struct<V>& all, int lane) {
  Struct<Element<V>> one;
  each_field(one, all, [&](auto& to, const V& from) KS_LAMBDA { to = from[lane]; });
  return one;
}

template <template <class> class State, class V>
KS_INLINE State<Element<V>> total_of(State<V>* chains) {
  chains[0].merge(chains[1]);
  return lane_of(merge_lanes<V>(chains[0]), 0);
}

// Lets `change` act on only the first `used` lanes of a state.
template <class V, class State, class Count, class Change>
KS_INLINE void update(State& state, Count used, Change change) {
  if constexpr (is_same<Count, Whole>) {
    change(state);
  } else {
    State changed = state;
    change(changed);
    update_first<V>(state, changed, used);
  }
}

template <class V> KS_INLINE Vec<f64> widened_half(V x, int which) {
  return cast<f64>(reinterpret_cast<const Vec<f32, lanes<V> / 2>*>(&x)[which]);
}

// `state_at(at, chain)` gives the state of the vector that starts at element `at` of the run.
struct Run {
  using V = Vec<Acc>;
  static constexpr int LANES = lanes<V>;
  const Tensors& tensors;
  Place place;
  const Place& strides;
  i64 count;
  i64 x_ahead, dy_ahead;  // how many elements further on to prefetch

  template <class StateAt> KS_INLINE void measure(StateAt state_at) const {
    const Inputs inputs(*this);
    const auto add = [&](i64 at, auto used, int chain, auto x, auto g) KS_LAMBDA {
      update<decltype(x)>(state_at(at, chain), used,
                          [&](auto& state) KS_LAMBDA { state.add(x, g); });
    };
    const auto take = [&](i64 at, auto used, int chain) KS_LAMBDA {
      const Elements<V> given = inputs(at, used);
      const auto x = given.x, g = given.dy * given.gamma;
      if constexpr (is_same<Summand, Acc>) {
        add(at, used, chain, x, g);
      } else {
        add(at, used, 0, widened_half(x, 0), widened_half(g, 0));
        add(at + LANES / 2, fewer(used, LANES / 2), 1, widened_half(x, 1), widened_half(g, 1));
      }
    };
    inputs.each(take, [&](i64 at) KS_LAMBDA {
      take(at, Whole{}, 0), take(at + LANES, Whole{}, 1);
    });
  }

  template <class TransformAt, class StateAt>
  KS_INLINE void write(TransformAt transform_at, StateAt state_at) const {
    const Inputs inputs(*this);
    const auto result = [&, post = tensors.post](i64 at, auto used, int chain) KS_LAMBDA {
      V y;
      update<V>(state_at(at, chain), used, [&](WeightSums<V>& sums) KS_LAMBDA {
        y = result_of<V>(inputs(at, used), transform_at(at, used), sums);
      });
      return Post::length > 0 ? each_lane(y, post) : y;
    };
    const auto to = tensors.result.data + place.of[AT_RESULT];
    const i64 step = step_of<Result::STEP>(strides.of[AT_RESULT]);
    const auto single = [&](i64 at, int used, int chain) KS_LAMBDA {
      store_first<Result::STEP>(to + at * step, result(at, used, chain), used, step);
    };
    inputs.each(single, [&](i64 at) KS_LAMBDA {
      if (Result::STEP != 1) return single(at, LANES, 0), single(at + LANES, LANES, 1);
      write_vectors<V, CHAINS * LANES, STREAMING>(to + at, [&](i64 next, Whole all) KS_LAMBDA {
        return result(at + next, all, next > 0);
      });
    });
  }

 private:
  static KS_INLINE Whole fewer(Whole all, int) { return all; }
  static KS_INLINE int fewer(int used, int by) { return used - by; }

  struct Inputs {
    X::Loader<V> x;
    Dy::Loader<V> dy;
    Gamma::Loader<V> gamma;
    Addend::Loader<V> addend;
    i64 count, x_ahead, dy_ahead;

    KS_INLINE Inputs(const Run& run)
        : x(run.tensors.x.data, run.place.of[AT_X], run.strides.of[AT_X]),
          dy(run.tensors.dy.data, run.place.of[AT_DY], run.strides.of[AT_DY]),
          gamma(run.tensors.gamma.data, run.place.of[AT_GAMMA], run.strides.of[AT_GAMMA], 1),
          addend(run.tensors.addend.data, run.place.of[AT_ADDEND], run.strides.of[AT_ADDEND], -0.0),
          count(run.count), x_ahead(run.x_ahead), dy_ahead(run.dy_ahead) {}

    template <class Count> KS_INLINE Elements<V> operator()(i64 at, Count used) const {
      return {x(at, used), dy(at, used), gamma(at, used), addend(at, used)};
    }

    // Calls `pair(at)` for whole pairs of vectors, and `single(at, used, chain)` for the rest.
    template <class Single, class Pair> KS_INLINE void each(Single single, Pair pair) const {
      i64 at = 0;
      for (; at + CHAINS * LANES <= count; at += CHAINS * LANES) {
        KS_UNROLL for (int next = 0; next < CHAINS * LANES; next += LINE_BYTES / sizeof *x.first) {
          if (X::STEP == 1) prefetch(x.first + at + next + x_ahead);
          if (Dy::STEP == 1) prefetch(dy.first + at + next + dy_ahead);
        }
        pair(at);
      }
      for (; at < count; at += LANES) single(at, int(smaller<i64>(count - at, LANES)), 0);
    }
  };
};
