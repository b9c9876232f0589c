// Merging across lanes. A state is a struct of vectors with `merge`, and an `each_field` overload.
#pragma once
#include "common/tuple.h"
#include "cpu/vectors.h"

// Takes the first `count` lanes of `state` from `changed`.
template <class V, class State>
KS_INLINE void update_first(State& state, State changed, int count) {
  const auto is_used = lane_numbers<V>() < count;
  each_field(state, changed, [&](auto& old, auto now) KS_LAMBDA { old = is_used ? now : old; });
}

// Takes every second lane of each row, from two vectors that hold ROWS rows each.
// Shuffles within 16 bytes are the cheapest, so they come first, when there are the most to do.
template <class V, int ROWS, bool ODD> struct Alternate {
  static constexpr int NEAR = 16 / sizeof(Element<V>);
  static constexpr int SPAN = ROWS < NEAR ? NEAR : lanes<V>, UNIT = ROWS < NEAR ? 1 : NEAR;

  // Within each SPAN lanes: alternate groups of UNIT lanes of one vector, then of the other.
  static constexpr int source(int lane) {
    const int vector = lane % SPAN / (SPAN / 2), place = lane % (SPAN / 2);
    return vector * lanes<V> + lane / SPAN * SPAN + (place / UNIT * 2 + ODD) * UNIT + place % UNIT;
  }
};

// Merges two shuffles of the lanes of `a` and `b`.
template <class Even, class Odd, class State> KS_INLINE State merge_picked(State a, State b) {
  State even = a, odd = a;
  each_field(even, b, [](auto& x, auto y) KS_LAMBDA { x = shuffle<Even>(x, y); });
  each_field(odd, b, [](auto& x, auto y) KS_LAMBDA { x = shuffle<Odd>(x, y); });
  even.merge(odd);
  return even;
}

// Each state holds ROWS rows, and the result holds them all, in half as many lanes each.
template <class V, int ROWS, class State> KS_INLINE State interleave(State a, State b) {
  return merge_picked<Alternate<V, ROWS, false>, Alternate<V, ROWS, true>>(a, b);
}

// Lane `i` of the result merges all lanes of `rows[i]`, in an order that does not depend on `i`.
template <class V, int ROWS = lanes<V>, class State> KS_INLINE State merge_rows(const State* rows) {
  if constexpr (ROWS == 1) return *rows;
  else
    return interleave<V, ROWS / 2>(merge_rows<V, ROWS / 2>(rows),
                                   merge_rows<V, ROWS / 2>(rows + ROWS / 2));
}

// Every lane of the result merges all lanes of `state`.
template <class V, int ROWS = 1, class State> KS_INLINE State merge_lanes(State state) {
  if constexpr (ROWS == lanes<V>) return state;
  else return merge_lanes<V, 2 * ROWS>(interleave<V, ROWS>(state, state));
}

// Afterwards, lane `i` of `rows[j]` holds what lane `j` of `rows[i]` held.
template <class V, int ROWS = lanes<V>> KS_INLINE void transpose(V* rows) {
  if constexpr (ROWS > 1) {
    transpose<V, ROWS / 2>(rows), transpose<V, ROWS / 2>(rows + ROWS / 2);
#pragma GCC unroll 8
    for (V* a = rows; a < rows + ROWS / 2; ++a) {
      const V even = shuffle<Alternate<V, ROWS / 2, false>>(*a, a[ROWS / 2]);
      a[ROWS / 2] = shuffle<Alternate<V, ROWS / 2, true>>(*a, a[ROWS / 2]), *a = even;
    }
  }
}
