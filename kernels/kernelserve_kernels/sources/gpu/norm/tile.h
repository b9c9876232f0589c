// A block's tile of the tensor, read once into registers.
#pragma once
#include "gpu/norm/fragment.h"

// A slice is worked through in strips of columns. A short row skips the strips that it lacks, and a
// strip's loads of gamma and beta are in flight together.
constexpr int STRIP = K_SLICE % 8 ? (K_SLICE % 4 || K_RUN > 4 ? K_RUN : 4) : 8;

// Layouts of several axes, such as groupnorm's, do not all fit in AMD's scalar registers. So each
// phase of a kernel loads what it needs anew. Every kernel's `Args` starts with its problem.
KS_FN const Problem& reloaded(const Problem& problem) {
  return X::LINEAR && Gamma::LINEAR && Beta::LINEAR ? problem : reload_arguments(problem);
}

// A source for `Norm::summarize`.
struct Tile {
  static constexpr int ROWS = M_SLICE;
  const Problem& problem;
  Window window;
  Fragment<X, M_SLICE, K_SLICE> x;
  Array<Acc, ROWS> firsts;

  explicit KS_FN Tile(const Problem& problem) : problem(problem) {}

  KS_FN void read(i64 row_tile, i64 part) {
    window = Window(problem, row_tile, part);
    x = {};
    x.read({problem.x, window}, 0, 0);
    KS_UNROLL for (int i = 0; i < ROWS; ++i) {
      firsts[i] = problem.input(window.readable_row(i), window.tile_column);
    }
    if constexpr (Residual::PRESENT) {
      Fragment<Residual, M_SLICE, K_SLICE> residual;
      make_opaque(window.columns_left);
      residual.read({problem.residual, window}, 0, 0);
      x.fill(0, 0, [&](int i, int j) { return x(i, j) + residual(i, j); });
    }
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
    const Cursor<Gamma> gamma(problem.gamma, window);
    const Cursor<Beta> beta(problem.beta, window);
    const Cursor<Y> y(problem.y, window);
    const Cursor<Sum> sum(problem.sum, window);

    each_strip([&](int left) KS_INLINE {
      KS_UNROLL for (int top = 0; top < M_SLICE; top += M_RUN) {
        Fragment<Gamma, M_RUN, STRIP> gains;
        Fragment<Beta, M_RUN, STRIP> biases;
        gains.read(gamma, top, left);
        biases.read(beta, top, left);
        Fragment<Y, M_RUN, STRIP> results;
        results.fill(top, left, [&](int i, int j) {
          const Acc gain = Gamma::PRESENT ? gains(i, j) : Acc(1);
          return problem.output(transforms[i](x(i, j)), gain, biases(i, j));
        });
        results.write(y, top, left, wanted);
        if constexpr (Sum::PRESENT) {
          Fragment<Sum, M_RUN, STRIP> sums;
          sums.fill(top, left, [&](int i, int j) { return x(i, j); });
          sums.write(sum, top, left, wanted);
        }
      }
    });
  }

 private:
  template <class Visit> KS_FN void each_strip(Visit visit) {
    // To save registers, make each pass test bounds and unpack 16-bit elements again.
    make_opaque(window.columns_left);
    if constexpr (decltype(x)::Vector::PER_WORD > 1) {
      x.each(0, 0, [](auto& vector, int, int) { vector.materialize(); });
    }
    KS_UNROLL for (int left = 0; left < K_SLICE; left += STRIP) {
      if (!window.has_column(left)) break;
      visit(left);
    }
  }

  template <class T, class Step, class Combine>
  KS_FN Array<T, ROWS> fold(T identity, Step step, Combine combine) {
    Array<T, ROWS> totals;
    KS_UNROLL for (int i = 0; i < ROWS; ++i) totals[i] = identity;
    each_strip([&](int left) KS_INLINE {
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

// A thread's register budget: its slice, a strip of each operand, and each row's statistics.
constexpr int VECTOR_REGISTERS = (sizeof(Pack<X::Element, X::LOADED>) + 3) / 4;
constexpr int SLICE_REGISTERS = M_SLICE * K_SLICE / X::LOADED * VECTOR_REGISTERS;
constexpr int TILE_REGISTERS =
    SLICE_REGISTERS * (1 + Residual::PRESENT) + (8 + M_SLICE - 1) * sizeof(Acc);
#define TILE_KERNEL extern "C" __global__ void KS_BOUNDS(BLOCK, TILE_REGISTERS)

// Prefetches a later block's tile, which must be contiguous. Few tiles fit on a compute unit, so
// memory would otherwise be idle while they are worked on.
KS_FN void prefetch_tile(const Problem& problem, i64 row_tile, i64 part) {
  const i64 row = row_tile * TILE_ROWS, column = part * TILE_LENGTH;
  if (row + TILE_ROWS > problem.rows || column >= problem.length) return;
  const int elements = TILE_ROWS * int(smaller<i64>(problem.length - column, TILE_LENGTH));
  prefetch(problem.x.at(row, column), elements * int(sizeof(X::Element)));
}
