// The slow path, for a row whose squares leave the accumulator's range. It reads the row again,
// scaled by a power of two. Keeping it separate saves the fast path code and registers.
#pragma once
#include "gpu/norm/stream.h"

// A normal power of two that brings `peak` near 1.
KS_FN f32 scale_for(f32 peak) {
  return bit_cast<f32>((254 - smaller(larger(bit_cast<u32>(peak) >> 23, 1u), 253u)) << 23);
}

KS_FN f64 scale_for(f64 peak) {
  return bit_cast<f64>((2046 - smaller(larger(bit_cast<u64>(peak) >> 52, 1ull), 2045ull)) << 52);
}

template <class Readers, class N = Norm>
KS_FN typename N::Transform rescaled_transform(const Problem& problem, i64 row) {
  const Acc peak =
      largest<Readers>(problem.length, [&](i64 at) { return magnitude(problem.input(row, at)); });
  // Scaling up stops where epsilon would overflow in its turn.
  const Acc scale = scale_for(maximum(peak, Acc(smaller(problem.epsilon.root, 1.0))));
  const auto moments = N::moments(summarize_row<Readers>(problem, problem.length, [&](i64 at) {
    return Item{N::of(problem.input(row, at) * scale), Acc(1)};
  }));
  return N::scaled(moments.centre, moments.residue, moments.variance, problem.epsilon, scale);
}

// Writes the row if it is `needed`. Other teams at the same barriers must read their rows too.
template <class Readers, class N = Norm>
KS_FN void rescale_row(const Problem& problem, i64 row, bool needed) {
  if constexpr (N::RESCALES) {
    if (!Readers::any(needed)) return;
    const auto transform = rescaled_transform<Readers, N>(problem, row);
    if (!needed) return;
    if (Readers::rank() == 0) problem.write_statistics(row, transform);
    KS_ROLLED for (i64 at = Readers::rank(); at < problem.length; at += Readers::MEMBERS) {
      const Acc gain = Gamma::PRESENT ? convert<Acc>(*problem.gamma.at(row, at)) : Acc(1);
      const Acc bias = Beta::PRESENT ? convert<Acc>(*problem.beta.at(row, at)) : Acc(0);
      const Acc x = problem.input(row, at);
      *problem.y.at(row, at) = convert<Y::Element>(problem.output(transform(x), gain, bias));
      if constexpr (Sum::PRESENT) *problem.sum.at(row, at) = convert<Sum::Element>(x);
    }
  }
}
