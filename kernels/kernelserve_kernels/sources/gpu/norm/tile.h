// A block's tile of the tensor, read once into registers.
#pragma once
#include "gpu/norm/scales.h"

// A slice is worked through in strips of columns. A short row skips the strips that it lacks.
constexpr int STRIP = K_SLICE % 8 ? (K_SLICE % 4 || K_RUN > 4 ? K_RUN : 4) : 8;

// The weights are loaded ahead, so that several strips and rows share one trip to memory.
constexpr bool ROWS_SHARE_WEIGHTS =
    Gamma::SAME_IN_EVERY_ROW && Beta::SAME_IN_EVERY_ROW && Smooth::SAME_IN_EVERY_ROW;
constexpr bool LOADS_AHEAD = SPARE_REGISTERS > 0 && (M_SLICE == M_RUN || ROWS_SHARE_WEIGHTS);

// The most columns of them that a thread has room for.
constexpr int span() {
  using Gains = Fragment<Gamma, M_RUN, STRIP>;
  using Biases = Fragment<Beta, M_RUN, STRIP>;
  using Factors = Fragment<Smooth, M_RUN, STRIP>;
  // The largest blocks leave each thread fewer registers.
  const int registers = BLOCK > 512 ? SPARE_REGISTERS / 2 : SPARE_REGISTERS;
  const int loads = 16;  // of each, since a bounds test stays in two of AMD's scalar registers
  for (int strips = K_SLICE / STRIP; LOADS_AHEAD && strips > 1; --strips) {
    if (K_SLICE / STRIP % strips == 0 && strips * Gains::LOADS <= loads &&
        strips * Biases::LOADS <= loads && strips * Factors::LOADS <= loads &&
        strips * (Gains::REGISTERS + Biases::REGISTERS + Factors::REGISTERS) <= registers) {
      return strips * STRIP;
    }
  }
  return STRIP;
}
constexpr int SPAN = span();

// Layouts of several axes, such as groupnorm's, do not all fit in AMD's scalar registers. So each
// phase of a kernel loads what it needs anew. In every `Args`, the problem follows `first_block`.
KS_FN const Problem& reloaded(const Problem& problem) {
  constexpr bool ALL_FIT = X::LINEAR && Gamma::LINEAR && Beta::LINEAR && !Scale::PRESENT;
  return ALL_FIT ? problem : reload_argument<sizeof(i64)>(problem);
}

// A source for `Norm::summarize`.
struct Tile {
  static constexpr int ROWS = M_SLICE;
  const Problem& problem;
  Window window;
  Fragment<X, M_SLICE, K_SLICE> x;
  Array<Acc, ROWS> firsts;

  explicit KS_FN Tile(const Problem& problem) : problem(problem) {}

  // ONCE is false if a later pass will read the tile again.
  template <bool ONCE = true> KS_FN void read(i64 row_tile, i64 part) {
    window = Window(problem, row_tile, part);
    x.read<ONCE>({problem.x, window}, 0, 0);
    KS_UNROLL for (int i = 0; i < ROWS; ++i) {
      firsts[i] = problem.input(window.readable_row(i), window.tile_column);
    }
    if constexpr (Residual::PRESENT) {
      Fragment<Residual, M_SLICE, K_SLICE> residual;
      make_opaque(window.columns_left);
      residual.read<ONCE>({problem.residual, window}, 0, 0);
      x.fill(0, 0, [&](int i, int j) { return x(i, j) + residual(i, j); });
    }
    x.arrive();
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

  // Writes y, and the sum with the residual. `skipped` has a bit for each row to leave alone.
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
    const Cursor<Gamma> gamma(problem.gamma, window);
    const Cursor<Beta> beta(problem.beta, window);
    const Cursor<Smooth> smooth(problem.smooth, window);
    start_pass();
    each_piece<SPAN, K_SLICE>(0, [&](int first) KS_INLINE {
      Fragment<Gamma, M_RUN, SPAN> gains;
      Fragment<Beta, M_RUN, SPAN> biases;
      Fragment<Smooth, M_RUN, SPAN> factors;
      const auto read_weights = [&](int top) KS_INLINE {
        gains.read(gamma, top, first);
        biases.read(beta, top, first);
        factors.read(smooth, top, first);
        gains.arrive();
        biases.arrive();
        factors.arrive();
      };
      const auto result = [&](int i, int j) {
        const Acc gain = Gamma::PRESENT ? gains(i, j) : Acc(1);
        const Acc y = problem.output(transforms[i](x(i, j)), gain, biases(i, j));
        return Smooth::PRESENT ? y * factors(i, j) : y;
      };
      if constexpr (LOADS_AHEAD) read_weights(0);
      each_piece<STRIP, SPAN>(first, [&](int left) KS_INLINE {
        KS_UNROLL for (int top = 0; top < M_SLICE; top += M_RUN) {
          if constexpr (!LOADS_AHEAD) read_weights(top);
          visit(top, left, result);
        }
      });
    });
  }

  // To save registers, each pass tests bounds and unpacks 16-bit elements again.
  KS_FN void start_pass() {
    make_opaque(window.columns_left);
    if constexpr (decltype(x)::Vector::PER_WORD > 1) {
      x.each(0, 0, [](auto& vector, int, int) { vector.materialize(); });
    }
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

// A thread's register budget: its slice, a strip of each operand, and the numbers that each row
// or group has.
constexpr int TILE_REGISTERS =
    decltype(Tile::x)::REGISTERS * (1 + Residual::PRESENT) +
    (8 + M_SLICE - 1 + Scales::GROUPS - 1) * sizeof(Acc);
#define TILE_KERNEL extern "C" __global__ void KS_BOUNDS(BLOCK, TILE_REGISTERS)

// Prefetches a later block's tile, which must be contiguous. Few tiles fit on a compute unit, so
// memory would otherwise be idle while they are worked on.
KS_FN void prefetch_tile(const Problem& problem, i64 row_tile, i64 part) {
  const i64 row = row_tile * TILE_ROWS, column = part * TILE_LENGTH;
  if (row + TILE_ROWS > problem.rows || column >= problem.length) return;
  const int elements = TILE_ROWS * int(smaller<i64>(problem.length - column, TILE_LENGTH));
  prefetch(problem.x.at(row, column), elements * int(sizeof(X::Element)));
}
