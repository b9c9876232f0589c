// The two passes of a training problem. Each gathers a `State` for every cell that it sweeps, and
// `store`s it in a sink. If a sink holds only parts of the totals, a merge then `load`s them.
// Parameters: MEASURED_BYTES, TRANSFORM_BYTES.
#pragma once
#include "training/sums.h"

// The addend is dsum, or in a forward pass, beta. An absent gamma is 1, and an absent addend -0.
template <class T> struct Elements { T x, dy, gamma, addend; };

template <class W> struct AboutOrigin {
  Sums<W> sums;
  W origin;

  KS_ALWAYS void add(W x, W g) { sums.add(x, g, origin); }
  KS_ALWAYS void merge(AboutOrigin other) { sums.merge(other.sums), origin = other.origin; }
};

// The sums of a cell, which is a slice or some of one. A sweep cannot look ahead for the largest x,
// so softmax's origin rises as it goes. Each move rounds the sums, so it overshoots, to be rare.
template <class W> struct Measured : AboutOrigin<W> {
  using AboutOrigin<W>::origin;

  static KS_FN Measured empty() { return {{Sums<W>::empty(), W{} + LOWEST}}; }

  KS_ALWAYS void add(W x, W g) {
    if (!HAS_VARIANCE && !all_lanes(x <= origin)) raise_to(x > origin ? x + 2 : origin);
    AboutOrigin<W>::add(x, g);
  }

  KS_ALWAYS void merge(Measured other) {
    raise_to(larger(origin, other.origin)), other.raise_to(origin);
    AboutOrigin<W>::merge(other);
  }

  KS_ALWAYS void raise_to(W higher) {
    if constexpr (!HAS_VARIANCE) {
      this->sums.scale(exp_of_negative(origin - higher));
      origin = higher;
    }
  }
};

static_assert(sizeof(Measured<Summand>) <= MEASURED_BYTES &&
              sizeof(Transform<Acc>) <= TRANSFORM_BYTES,
              "the planner allots less scratch memory than these take");

template <template <class> class State, class T> KS_ALWAYS State<f64> widened(State<T> state) {
  State<f64> wide;
  each_field(wide, state, [](f64& to, T from) { to = from; });
  return wide;
}

struct Measuring {
  template <class W> using State = Measured<W>;
  using Value = Summand;
};

struct PartsOfSlices : Measuring {
  State<Value>* states;

  KS_FN void store(i64 slot, State<Value> state) const { states[slot] = state; }
  KS_FN State<Value> load(i64 slot) const { return states[slot]; }
};

// It makes each slice's transform. The other tensors are batchnorm's, and may be null.
template <class RunningMean, class RunningVar> struct WholeSlices : Measuring {
  Slices slices;
  Transform<Acc>* transforms;
  const RunningMean* running_mean;
  const RunningVar* running_var;
  f64 momentum;
  Acc *mean, *inv_std, *new_mean, *new_var;

  template <class W> KS_FN void store(i64 slice, Measured<W> state) const {
    const auto total = widened(state);
    if constexpr (HAS_VARIANCE && (FROZEN || !BACKWARD)) {
      transforms[slice] = {of_batchnorm(slice, total.sums.moments(slices, total.origin))};
    } else {
      transforms[slice] = transform_of(total.sums, slices, total.origin);
    }
  }

  KS_FN Standardizer<Acc> of_batchnorm(i64 slice, Moments moments) const {
    const f64 old_mean = running_mean ? convert<f64>(running_mean[slice]) : 0;
    const f64 old_var = running_var ? convert<f64>(running_var[slice]) : 0;
    // In these two cases, nothing was measured.
    if (FROZEN) moments = {1, old_mean, 0, old_var};
    else if (slices.length == 0) moments = {1, not_a_number<f64>(), 0, not_a_number<f64>()};
    const Standardizer<Acc> transform = moments.transform(slices);

    const f64 unit = 1 / moments.scale, average = (moments.centre + moments.residue) * unit;
    if (mean) mean[slice] = Acc(average), inv_std[slice] = transform.factor * transform.scale;
    if (new_mean) {
      const f64 count = f64(slices.length), kept = 1 - momentum;
      const f64 added = moments.variance * count / (count - 1) * momentum * unit * unit;
      new_mean[slice] = Acc(count > 0 ? old_mean * kept + average * momentum : old_mean);
      new_var[slice] = Acc(count > 1 ? old_var * kept + added : old_var);
    }
    return transform;
  }
};

// A cell is an element of gamma, or a part of what that multiplies.
template <class T> struct WeightSums {
  T dgamma, dbeta;

  static KS_FN WeightSums empty() { return {T{}, T{}}; }
  KS_ALWAYS void merge(WeightSums other) { dgamma += other.dgamma, dbeta += other.dbeta; }
};

constexpr bool HAS_DGAMMA = BACKWARD && HAS_VARIANCE, HAS_DBETA = BACKWARD && IS_CENTRED;

// The outputs, or shares of them.
struct Weights {
  template <class T> using State = WeightSums<T>;
  using Value = Acc;
  Acc *dgamma, *dbeta;
  i64 accumulates;  // onto what an earlier batch of slices left

  KS_FN State<Acc> load(i64 slot) const { return {dgamma[slot], HAS_DBETA ? dbeta[slot] : 0}; }
  template <class T> KS_FN void store(i64 slot, WeightSums<T> sums) const {
    if (accumulates) sums.merge({load(slot).dgamma, load(slot).dbeta});
    if (HAS_DGAMMA) dgamma[slot] = Acc(sums.dgamma);
    if (HAS_DBETA) dbeta[slot] = Acc(sums.dbeta);
  }
};

// An element of dx, or of a forward pass's y.
template <class T>
KS_ALWAYS T result_of(Elements<T> given, const Transform<T>& transform, WeightSums<T>& sums) {
  const T h = transform.normalized(given.x);
  if constexpr (!BACKWARD) return multiply_add(h, given.gamma, given.addend);
  if constexpr (HAS_DGAMMA) sums.dgamma = multiply_add(given.dy, h, sums.dgamma);
  if constexpr (HAS_DBETA) sums.dbeta += given.dy;
  return transform.gradient(h, given.dy * given.gamma) + given.addend;
}
