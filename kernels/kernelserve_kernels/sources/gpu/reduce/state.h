// What the reduction kernels share: the state that they carry, and where it ends up.
// Parameters: Op, Acc, Position, INDEXED, STATE_BYTES.
#pragma once
// The layouts come first, because the parameters name them.
#include "gpu/layout.h"
#include "common/reduce_output.h"
#include "gpu/team.h"

template <class T> using StateOf = Partial<Op, T, Choose<INDEXED, Position, NoIndex>>;
using State = StateOf<Acc>;
static_assert(sizeof(State) <= STATE_BYTES, "the planner allows this much for each partial");

// Adds `value(0)` to `value(N - 1)`, whose positions are `spacing` apart.
template <int N, class S, class Value>
KS_FN void add_all(S& state, Value value, Position first, int spacing) {
  KS_UNROLL for (int i = 0; i < N; ++i) state.add(value(i), first + i * spacing);
}

// Values are ordinary if the sum of their magnitudes is, so one test serves them all.
template <int N, bool RANGED, class Value>
KS_FN void add_all(Partial<Describe<RANGED>, Acc, NoIndex>& state, Value value, Position, int) {
  Acc size = magnitude(value(0));
  KS_UNROLL for (int i = 1; i < N; ++i) size += magnitude(value(i));
  if (as_usual(state.is_ordinary(size))) {
    KS_UNROLL for (int i = 0; i < N; ++i) state.add_ordinary(value(i));
  } else {
    KS_UNROLL for (int i = 0; i < N; ++i) state.add_any(value(i));
  }
}

// Turns a position among the elements that a state has seen into a position in its slice.
template <class S> KS_FN S relocated(S state, i64 spacing, i64 first) {
  if constexpr (INDEXED) state.index = state.index * Position(spacing) + Position(first);
  return state;
}
