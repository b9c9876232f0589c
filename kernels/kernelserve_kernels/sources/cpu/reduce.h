// What the reduction kernels share: their arguments, their states, and how results leave them.
// Parameters: Operands (a tuple of them), Pre and its result Value, Acc, Total, STATE_BYTES, and
// those of common/reduce_output.h.
#pragma once
#include "cpu/axes.h"
#include "cpu/formulas.h"
#include "cpu/lanes.h"

// An argument of `Pre`: its place among them, and its STEP along the vectors.
template <class T, int POSITION, int STEP> struct Operand {
  using Element = T;
  static constexpr int AT = POSITION, step = STEP, SIZE = sizeof(T);
  const T* data;
};

// After the functions that the reducers use.
using functions::exponential;
#include "common/reduce_output.h"

// An address in each operand, or a distance in each. Both count bytes, as the axes' strides do.
using Place = Offsets<Operands::size>;
constexpr i64 X_BYTES = decltype(Operands::first)::SIZE;

struct Args {
  i64 first_block;
  i64 is_combining;  // the second launch of a split plan
  Operands operands;
  Output output;
  Pre pre;
  void* partials;      // [parts][slices], where parts > 1
  i64 slices, slices_per_task;
  i64 parts, part_length;
  i64 fold, inner;     // see reduce_columns.cpp
  i64 kept_rank, reduced_rank;
  Axis<Operands::size> axes[24];  // the kept and then the reduced; the unused ones are not passed

  KS_INLINE Axes<Operands::size> kept() const { return {axes, kept_rank}; }
  KS_INLINE Axes<Operands::size> reduced() const { return {axes + kept_rank, reduced_rank}; }

  KS_INLINE Place origin() const {
    Place place;
    for_each([&](auto x) KS_LAMBDA { place.of[x.AT] = i64(x.data); }, operands);
    return place;
  }

  // The strides of the axis that the vectors run along, with those that the compiler can know.
  KS_INLINE Place steps(Place strides) const {
    const auto settle = [&](auto x) KS_LAMBDA {
      if (x.step != ANY_STEP) strides.of[x.AT] = x.step * x.SIZE;
    };
    for_each(settle, operands);
    return strides;
  }
};

using V = Vec<Acc>;
using Positions = Integers<V>;
constexpr int LANES = lanes<V>;

constexpr int PREFETCH_BYTES = 2048;

// `Running` has a short run in each lane, with indices from the run's start. `Summed` is a total.
using Running = Partial<Op, V, Choose<INDEXED, Positions, NoIndex>>;
using Summed = Partial<Op, Total, Choose<INDEXED, i64, NoIndex>>;
static_assert(sizeof(Summed) <= STATE_BYTES, "the planner allows this much for each partial");

template <class Reducer> constexpr auto selects(int) -> decltype(Reducer::beats(0, 0), true) {
  return true;
}
template <class Reducer> constexpr bool selects(long) { return false; }

// The terms that a lane takes before it is added to a total. Comparing loses no accuracy.
constexpr int RUN = selects<Op>(0) ? 1 << 16 : 128;

// The identity in every lane.
KS_INLINE Running no_terms() {
  Running state;
  each_field(state, Partial<Op, Acc, Choose<INDEXED, Integer<V>, NoIndex>>::identity(),
             [](auto& all, auto one) KS_LAMBDA { all = splat<decltype(+all)>(one); });
  return state;
}

KS_INLINE Summed lane_of_state(const Running& running, int lane) {
  Summed state;
  each_field(state, running, [&](auto& one, const auto& all) KS_LAMBDA { one = all[lane]; });
  return state;
}

// Turns a position within a run into a position within the slice.
template <class State> KS_INLINE State placed(State state, i64 start, i64 spacing = 1) {
  if constexpr (INDEXED) state.index = start + state.index * spacing;
  return state;
}

KS_INLINE void prefetch(const Args& args, const Place& place, i64 bytes_ahead) {
  const auto fetch = [&](auto x) KS_LAMBDA {
    if (x.AT == 0 || x.step != 0) prefetch((const char*)place.of[x.AT], bytes_ahead);
  };
  for_each(fetch, args.operands);
}

// With no functions, the one operand is loaded straight into accumulators.
template <class Of> using Loaded =
    Choose<Pre::length == 0, V, Vec<Wide<typename Of::Element>, LANES>>;

// What is read for a vector of elements.
using Terms = Choose<compares<Op>, Pair<V>, V>;

// One side of compare's formula, since a loop over lanes vectorises best with one result.
template <bool IS_X> struct Side {
  static constexpr int length = Pre::length;
  const Pre& pre;

  template <class... X> KS_FLAT auto operator()(X... x) const {
    if constexpr (IS_X) return pre(x...).x;
    else return pre(x...).expected;
  }
};

template <class Vectors> KS_INLINE auto pairs_of(const Pre& pre, const Vectors& loaded) {
  const auto first = call_on_lane(pre, loaded, 0);
  const auto x = apply<Vec<decltype(first.x), LANES>>(Side<true>{pre}, loaded);
  const auto expected = apply<Vec<decltype(first.expected), LANES>>(Side<false>{pre}, loaded);
  const auto doubles = [](auto vector) KS_LAMBDA { return cast<f64>(vector); };
  return paired(sides(x, expected, first.rtol, first.atol), doubles);
}

template <class Count = Whole, class Vectors = Operands::Each<Loaded>>
KS_INLINE auto read(const Args& args, const Place& from, const Place& steps, Count count = {}) {
  Vectors loaded;
  const auto load_vector = [&](auto& vector, auto x) KS_LAMBDA {
    const auto* first = decltype(x.data)(from.of[x.AT]);
    vector = load<decltype(+vector), x.step>(first, count, steps.of[x.AT] / x.SIZE);
  };
  for_each(load_vector, loaded, args.operands);
  if constexpr (Pre::length == 0) return loaded.first;
  else if constexpr (compares<Op>) return pairs_of(args.pre, loaded);
  else return cast<Acc>(apply<Vec<Value, LANES>>(args.pre, loaded));
}

KS_INLINE void add_first(Running& state, Terms x, Positions positions, int count) {
  Running changed = state;
  changed.add(x, positions);
  update_first<V>(state, changed, count);
}

// Writes the results of `count` neighbouring slices, which are complete in the lanes of `state`.
template <class Out, class State>
KS_INLINE void write_lanes(const Out& output, i64 slice, const State& state, int count) {
  constexpr bool IS_PLAIN = is_real<Acc> && Post::length == 0 && !SCALED && !HAS_PRIOR;
  if constexpr (IS_PLAIN && Op::FINISHES_LANES) {
    store_first(output.y + slice, output.reduced(state), count);
    if constexpr (INDEXED) store_first(output.indices + slice, state.index, count);
  } else {
    for (int lane = 0; lane < count; ++lane) output.write(slice + lane, lane_of_state(state, lane));
  }
}

static KS_OUTLINE void write_part(const Args& args, i64 slice, i64 part, Summed total) {
  if (args.parts == 1) args.output.write(slice, total);
  else static_cast<Summed*>(args.partials)[part * args.slices + slice] = total;
}

// Merges each slice's partials in the order of their parts, whichever thread made them.
KS_INLINE void combine_parts(const Args& args, i64 task) {
  const auto* partials = static_cast<const Summed*>(args.partials);
  const i64 begin = task * args.slices_per_task;
  for (i64 slice = begin; slice < smaller(begin + args.slices_per_task, args.slices); ++slice) {
    Summed total = partials[slice];
    for (i64 part = 1; part < args.parts; ++part) total.merge(partials[part * args.slices + slice]);
    args.output.write(slice, total);
  }
}
