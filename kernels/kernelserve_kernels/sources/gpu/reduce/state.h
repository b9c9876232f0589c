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

template <class S> KS_FN S merged(S a, S b) {
  a.merge(b);
  return a;
}

// Turns a position among the elements that a state has seen into a position in its slice.
template <class S> KS_FN S relocated(S state, i64 spacing, i64 first) {
  if constexpr (INDEXED) state.index = state.index * Position(spacing) + Position(first);
  return state;
}
