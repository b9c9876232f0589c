// A block's tile of the tensor, read once into registers.
#pragma once
#include "gpu/norm/scales.h"
#include "gpu/norm/weights.h"

// Layouts of several axes, such as groupnorm's, do not all fit in AMD's scalar registers. So each
// phase of a kernel loads what it needs anew. In every `Args`, the problem follows `first_block`.
KS_FN const Problem& reloaded(const Problem& problem) {
  constexpr bool HAS_MORE = Scale::PRESENT || (Residual::PRESENT && VECTOR_DIM == ALONG_M);
  constexpr bool ALL_FIT = X::LINEAR && Gamma::LINEAR && Beta::LINEAR && !HAS_MORE;
  return ALL_FIT ? problem : reload_argument<sizeof(i64)>(problem);
}

// Many 16-bit elements that were loaded one by one are held in pairs, to halve their registers.
constexpr bool PAIRS =
    is_half<X::Element> && X::HEIGHT * X::WIDTH == 1 && M_SLICE * K_SLICE > 32 && K_SLICE % 2 == 0;
using Held = Choose<PAIRS, Operand<X::Element, Layout<1, 1>, Layout<1, 1>, ALONG_K, 2>, X>;

// A source for `Norm::summarize`.
struct Tile {
  static constexpr int ROWS = M_SLICE;
  const Problem& problem;
  Window window;
  Fragment<Held, M_SLICE, K_SLICE> x;
  Array<Acc, ROWS> firsts;
  Weights<SPAN> weights;

  explicit KS_FN Tile(const Problem& problem) : problem(problem) {}

  // ONCE is false if a later pass will read the tile again.
  template <bool ONCE = true> KS_FN void read(i64 row_tile, i64 part) {
    window = Window(problem, row_tile, part);
    // Or ROCm 7 undoes `share_of`, and each load's test takes a scalar register for its constant.
    if constexpr (PAIRS && HAS_SCALAR_REGISTERS) make_opaque(window.columns);
    Fragment<X, M_SLICE, K_SLICE> loaded;
    loaded.read<ONCE>({problem.x, window}, 0, 0);
    if constexpr (LOADS_EARLY) weights.read({problem, window}, 0, 0);
    KS_UNROLL for (int i = 0; i < ROWS; ++i) {
      // The rows of one vector are neighbours, which spares finding each in the layout.
      constexpr int HEIGHT = Residual::PRESENT ? 1 : X::HEIGHT;
      const i64 top = window.readable_row(i - i % HEIGHT, HEIGHT);
      firsts[i] = HEIGHT > 1 ? convert<Acc>(problem.x.at(top, window.tile_column)[i % HEIGHT])
                             : problem.input(top, window.tile_column);
    }
    if constexpr (Residual::PRESENT) {
      Fragment<Residual, M_SLICE, K_SLICE> residual;
      make_opaque(window.columns);
      residual.read<ONCE>({problem.residual, window}, 0, 0);
      loaded.fill(0, 0, [&](int i, int j) { return loaded(i, j) + residual(i, j); });
    }
    loaded.arrive();
    if constexpr (PAIRS) x.fill(0, 0, [&](int i, int j) { return loaded.stored(i, j); });
    else x = bit_cast<decltype(x)>(loaded);
  }

  KS_FN Summary first(int i) const { return Norm::of(firsts[i]); }

  template <class T, class Step> KS_FN Array<T, ROWS> sum(Step step) {
    return fold(T{}, [&](T total, int i, Summary item) { return step(total, i, item, Acc(1)); },
                [](T a, T b) { return a + b; });
  }

  template <class Term> KS_FN Array<Acc, ROWS> max(Term term) {
    return fold(-infinity<Acc>(),
                [&](Acc peak, int, Summary item) { return maximum(peak, term(item)); },
                [](Acc a, Acc b) { return maximum(a, b); });
  }

  // Writes y, and the sum with the residual. `skipped` has a bit for each row that may be left.
  KS_FN void write(const Array<Transform, ROWS>& transforms, u64 skipped = 0) {
    const Problem& problem = reloaded(this->problem);
    u64 wanted = 0;
    KS_UNROLL for (int i = 0; i < ROWS; ++i) wanted |= u64(window.has_row(i)) << i;
    wanted &= ~skipped;
    const Cursor<Y> y(problem.y, window);
    const Cursor<Sum> sum(problem.sum, window);
    const auto write_strip = [&](int top, int left, auto result) KS_INLINE {
      Fragment<Y, M_RUN, STRIP> results;
      results.fill(top, left, result);
      results.write(y, top, left, wanted);
      if constexpr (Sum::PRESENT) {
        Fragment<Sum, M_RUN, STRIP> sums;
        sums.fill(top, left, [&](int i, int j) { return x(i, j); });
        sums.write(sum, top, left, wanted);
      }
    };
    if constexpr (!Scale::PRESENT) {
      each_result(problem, transforms, write_strip);
    } else {
      Scales scales{problem, window};
      if constexpr (!GIVEN_SCALE) {
        each_result(problem, transforms, [&](int top, int left, auto result) KS_INLINE {
          scales.measure<STRIP>(top, left, result);
        });
      }
      scales.settle(wanted);
      scales.apply([&](auto quantize) KS_INLINE {
        each_result(problem, transforms, [&](int top, int left, auto result) KS_INLINE {
          write_strip(top, left, [&](int i, int j) { return quantize(i, j, result(i, j)); });
        });
      });
    }
  }

 private:
  // Calls `visit(top, left, result)` for each M_RUN by STRIP elements. `result(i, j)` is unrounded.
  // Quantization works the results out twice. Holding them takes registers, and is no faster.
  template <class Visit> KS_FN void each_result(
      const Problem& problem, const Array<Transform, ROWS>& transforms, Visit visit) {
    const WeightCursors cursors(problem, window);
    const auto read_weights = [&](int top, int left) KS_INLINE {
      if constexpr (!LOADS_EARLY) weights.read(cursors, top, left);
      weights.arrive();
    };
    const auto result = [&](int i, int j) {
      const Acc gain = Gamma::PRESENT ? weights.gains(i, j) : Acc(1);
      const Acc y = problem.output(transforms[i](x(i, j)), gain, weights.biases(i, j));
      return Smooth::PRESENT ? y * weights.factors(i, j) : y;
    };
    start_pass();
    each_piece<SPAN, K_SLICE>(0, [&](int first) KS_INLINE {
      if constexpr (LOADS_EARLY || LOADS_AHEAD) read_weights(0, first);
      each_piece<STRIP, SPAN>(first, [&](int left) KS_INLINE {
        KS_UNROLL for (int top = 0; top < M_SLICE; top += M_RUN) {
          if constexpr (!LOADS_EARLY && !LOADS_AHEAD) read_weights(top, first);
          visit(top, left, result);
        }
      });
    });
  }

  // To save registers, each pass tests bounds and unpacks 16-bit elements again.
  KS_FN void start_pass() {
    make_opaque(window.columns);
    if constexpr (sizeof(X::Element) < 4 && Held::LOADED > 1) x.materialize();
  }

  // Cuts the COLUMNS from `first` into pieces of WIDTH, and visits those that the row has.
  template <int WIDTH, int COLUMNS, class Visit> KS_FN void each_piece(int first, Visit visit) {
    KS_UNROLL for (int at = 0; at < COLUMNS; at += WIDTH) {
      if (!window.has_column(first + at)) break;
      visit(first + at);
    }
  }

  template <class T, class Step, class Combine>
  KS_FN Array<T, ROWS> fold(T identity, Step step, Combine combine) {
    Array<T, ROWS> totals;
    KS_UNROLL for (int i = 0; i < ROWS; ++i) totals[i] = identity;
    start_pass();
    each_piece<STRIP, K_SLICE>(0, [&](int left) KS_INLINE {
      KS_UNROLL for (int i = 0; i < ROWS; ++i) {
        KS_UNROLL for (int vector = left; vector < left + STRIP; vector += X::WIDTH) {
          T total = totals[i];
          KS_UNROLL for (int j = vector; j < vector + X::WIDTH; ++j) {
            total = step(total, i, Norm::of(x(i, j)));
          }
          if (window.has_column(vector)) totals[i] = total;
        }
      }
    });
    Cluster::reduce(totals, combine);
    return totals;
  }
};

// A thread's register budget: its slice and any early weights; a strip of each operand, and the
// numbers that each row or group has; and in a small block, room for loads that are not yet paired.
constexpr int TILE_REGISTERS =
    decltype(Tile::x)::REGISTERS * (1 + Residual::PRESENT) +
    (LOADS_EARLY ? Weights<SPAN>::REGISTERS : 0) +
    (8 + M_SLICE - smaller(M_RUN, 2) + Scales::GROUPS - 1) * sizeof(Acc) +
    (PAIRS && BLOCK <= 256 ? 16 : 0);
#define TILE_KERNEL extern "C" __global__ void KS_BOUNDS(BLOCK, TILE_REGISTERS)

// Prefetches a later block's tile, which must be contiguous. Few tiles fit on a compute unit, so
// memory would otherwise be idle while they are worked on.
KS_FN void prefetch_tile(const Problem& problem, i64 row_tile, i64 part) {
  const i64 row = row_tile * TILE_ROWS, column = part * TILE_LENGTH;
  if (row + TILE_ROWS > problem.rows || column >= problem.length) return;
  const int elements = TILE_ROWS * int(smaller<i64>(problem.length - column, TILE_LENGTH));
  prefetch(problem.x.at(row, column), elements * int(sizeof(X::Element)));
}
