// One value for each tensor that a formula reads. Their types may differ.
#pragma once
#include "common/numbers.h"

// On a CPU too, since a loop that calls a function is not vectorised.
#define KS_ALWAYS KS_FN __attribute__((always_inline))

template <class First, class... Rest> struct Tuple {
  static constexpr int size = 1 + sizeof...(Rest);
  template <template <class> class Of> using Each = Tuple<Of<First>, Of<Rest>...>;
  First first;
  Tuple<Rest...> rest;
};

template <class Last> struct Tuple<Last> {
  static constexpr int size = 1;
  template <template <class> class Of> using Each = Tuple<Of<Last>>;
  Last first;
};

// Calls `visit` with the first items of the tuples, then with their second items, and so on.
template <class Visit, class T, class... Others>
KS_ALWAYS void for_each(Visit visit, T& tuple, Others&... others) {
  visit(tuple.first, others.first...);
  if constexpr (T::size > 1) for_each(visit, tuple.rest, others.rest...);
}

// Calls `visit(field of a, field of b)` for every field of two states of one kind. A struct has its
// own overload.
template <class A, class B, class Visit> KS_ALWAYS void each_field(A& a, const B& b, Visit visit) {
  visit(a, b);
}

// Calls `function` with the same lane of each vector.
template <class Function, class Vectors, class Index, class... Lanes>
KS_ALWAYS auto call_on_lane(const Function& function, const Vectors& vectors, Index lane,
                            Lanes... earlier) {
  if constexpr (Vectors::size == 1) return function(earlier..., vectors.first[lane]);
  else return call_on_lane(function, vectors.rest, lane, earlier..., vectors.first[lane]);
}
