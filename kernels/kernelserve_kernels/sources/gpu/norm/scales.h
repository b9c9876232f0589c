// The scales of a thread's slice: one for each row, or for each of a row's groups.
//
// Unless scales are given, the planner ensures that all the elements under one lie in one tile.
#pragma once
#include "gpu/norm/fragment.h"

struct Scales {
  // A group lies in LANES neighbouring threads, and takes WIDTH columns of each one's slice.
  static constexpr int LANES = GROUP ? smaller(GROUP / K_RUN, K_CLUSTER) : K_CLUSTER;
  static constexpr int WIDTH = GROUP ? GROUP / LANES : K_SLICE, GROUPS = K_SLICE / WIDTH;
  using Holders = Choose<LANES == K_CLUSTER, Cluster, Team<LANES, 1>>;

  const Problem& problem;
  const Window& window;
  Array<Acc, M_SLICE * GROUPS> peaks{};
  Array<Quantizer<Acc>, M_SLICE * GROUPS> quantizers{};
  // Whether every quotient is a number, and so near the range that rounding brings it inside.
  bool is_ordinary = false;

  static KS_FN int place(int i, int j) { return i * GROUPS + j / WIDTH; }

  // Adds `value(i, j)` to the peaks, for the M_RUN by COLUMNS elements from (top, left).
  template <int COLUMNS, class Value> KS_FN void measure(int top, int left, Value value) {
    KS_UNROLL for (int i = top; i < top + M_RUN; ++i) {
      KS_UNROLL for (int vector = left; vector < left + COLUMNS; vector += X::WIDTH) {
        Acc peak = peaks[place(i, vector)];
        KS_UNROLL for (int j = vector; j < vector + X::WIDTH; ++j) {
          peak = greater_magnitude(peak, value(i, j));
        }
        if (window.has_column(vector)) peaks[place(i, vector)] = peak;
      }
    }
  }

  // Reads the scales, or works them out and writes those of the `wanted` rows.
  KS_FN void settle(u64 wanted) {
    if constexpr (!GIVEN_SCALE) {
      Holders::reduce(peaks, [](Acc a, Acc b) { return greater_magnitude(a, b); });
    }
    is_ordinary = !GIVEN_SCALE && problem.is_qmax_representable;
    KS_UNROLL for (int i = 0; i < M_SLICE; ++i) {
      KS_UNROLL for (int j = 0; j < K_SLICE; j += WIDTH) {
        if (!window.has_column(j)) break;
        const bool writes = (wanted >> i & 1) && Holders::rank() == 0;
        quantizers[place(i, j)] =
            problem.quantizer(window.readable_row(i), window.column(j), peaks[place(i, j)], writes);
        is_ordinary &= quantizers[place(i, j)].boost == 1;
      }
    }
  }

  // Calls `write(quantize)`, where `quantize(i, j, value)` is what to store for an element.
  template <class Write> KS_FN void apply(Write write) const {
    if (is_ordinary) {
      write([&](int i, int j, Acc value) {
        return rounded_for<Y::Element>(value * quantizers[place(i, j)].factor);
      });
    } else {
      write([&](int i, int j, Acc value) {
        return quantizers[place(i, j)].quantize<Y::Element>(value, Acc(problem.qmax));
      });
    }
  }
};
