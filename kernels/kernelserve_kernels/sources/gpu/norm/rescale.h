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

// Writes the columns [begin, end) of a row, which share any scale, if they are `needed`.
template <class Writers, class T>
KS_FN void write_columns(const Problem& problem, i64 row, i64 begin, i64 end, T transform,
                         bool needed) {
  const auto result = [&](i64 at) {
    const Acc gain = Gamma::PRESENT ? convert<Acc>(*problem.gamma.at(row, at)) : Acc(1);
    const Acc bias = Beta::PRESENT ? convert<Acc>(*problem.beta.at(row, at)) : Acc(0);
    const Acc y = problem.output(transform(problem.input(row, at)), gain, bias);
    return Smooth::PRESENT ? y * convert<Acc>(*problem.smooth.at(row, at)) : y;
  };
  Array<Acc, 1> peak{};
  if constexpr (Scale::PRESENT && !GIVEN_SCALE) {
    KS_ROLLED for (i64 at = begin + Writers::rank(); at < end; at += Writers::MEMBERS) {
      peak[0] = greater_magnitude(peak[0], result(at));
    }
    Writers::reduce(peak, [](Acc a, Acc b) { return greater_magnitude(a, b); });
  }
  if (!needed) return;
  Quantizer<Acc> quantizer{};
  if (Scale::PRESENT) quantizer = problem.quantizer(row, begin, peak[0], Writers::rank() == 0);
  KS_ROLLED for (i64 at = begin + Writers::rank(); at < end; at += Writers::MEMBERS) {
    using Stored = Y::Element;
    const Acc x = problem.input(row, at), y = result(at), qmax = Acc(problem.qmax);
    *problem.y.at(row, at) =
        Scale::PRESENT ? convert<Stored>(quantizer.quantize<Stored>(y, qmax)) : convert<Stored>(y);
    if constexpr (Sum::PRESENT) *problem.sum.at(row, at) = convert<Sum::Element>(x);
  }
}

// Writes the row if it is `needed`. Other teams at the same barriers must read their rows too.
template <class Readers, class N = Norm>
KS_FN void rescale_row(const Problem& problem, i64 row, bool needed) {
  if constexpr (N::RESCALES) {
    if (!Readers::any(needed)) return;
    const auto transform = rescaled_transform<Readers, N>(problem, row);
    if (needed && Readers::rank() == 0) problem.write_statistics(row, transform);
    const i64 length = problem.length;
    if constexpr (GROUP == 0) {
      write_columns<Readers>(problem, row, 0, length, transform, needed);
    } else if (needed) {  // each thread takes whole groups
      KS_ROLLED for (i64 at = Readers::rank() * GROUP; at < length; at += Readers::MEMBERS * GROUP) {
        write_columns<Team<1, 1>>(problem, row, at, smaller(at + GROUP, length), transform, true);
      }
    }
  }
}
