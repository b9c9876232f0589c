// A block's tile of the tensor, read once into registers.
//
// The threads form an M_CLUSTER by K_CLUSTER grid, and each holds M_SLICE by K_SLICE elements, in
// cells of M_RUN by K_RUN neighbours. Which thread holds an element depends on its position alone,
// never on its address, so alignment changes the width of loads and no bit of a result.
// Parameters: those six, and VECTOR_DIM, along which neighbouring threads lie.
#pragma once
#include "gpu/norm/problem.h"
#include "gpu/team.h"

using Cluster = Team<K_CLUSTER, VECTOR_DIM == ALONG_K ? 1 : M_CLUSTER>;
constexpr int TILE_ROWS = M_CLUSTER * M_SLICE, TILE_LENGTH = K_CLUSTER * K_SLICE;

// Where element (i, j) of this thread's slice lies in the tensor.
struct Window {
  i64 rows, first_row, tile_column;
  int columns_left;

  KS_FN Window(const Problem& problem, i64 row_tile, i64 part)
      : rows(problem.rows),
        first_row(row_tile * TILE_ROWS + Cluster::index() * M_RUN),
        tile_column(part * TILE_LENGTH),
        columns_left(int(smaller<i64>(problem.length - tile_column, TILE_LENGTH)) - lead()) {}

  static KS_FN int lead() { return Cluster::rank() * K_RUN; }
  static KS_FN int step(int j) { return j / K_RUN * K_RUN * K_CLUSTER + j % K_RUN; }

  KS_FN i64 row(int i) const { return first_row + (i / M_RUN * M_RUN * M_CLUSTER + i % M_RUN); }
  KS_FN i64 column(int j) const { return tile_column + lead() + step(j); }
  KS_FN bool has_row(int i) const { return TILE_ROWS == 1 || row(i) < rows; }
  KS_FN bool has_column(int j) const { return step(j) < columns_left; }

  // Rows past the end read the last ones again, which spares their loads a test.
  KS_FN i64 readable_row(int i, int height = 1) const {
    return TILE_ROWS == 1 ? row(i) : smaller(row(i), rows - height);
  }
};

// ROWS by COLUMNS elements of a thread's slice of an operand, as they are stored.
template <class Of, int ROWS, int COLUMNS> struct Fragment {
  static constexpr int HEIGHT = Of::HEIGHT, WIDTH = Of::WIDTH;
  using Vector = Pack<typename Of::Element, Of::LOADED>;
  Vector vectors[ROWS / HEIGHT][COLUMNS / WIDTH];

  // Calls `visit(vector, i, j)`, where (i, j) is the vector's first element.
  template <class Visit> KS_FN void each(Visit visit) {
    KS_UNROLL for (int i = 0; i < ROWS; i += HEIGHT) {
      KS_UNROLL for (int j = 0; j < COLUMNS; j += WIDTH) visit(vectors[i / HEIGHT][j / WIDTH], i, j);
    }
  }

  KS_FN void read(const Of& operand, const Window& window, int top, int left) {
    each([&](Vector& vector, int i, int j) {
      const auto* from = operand.at(window.readable_row(top + i, HEIGHT), window.column(left + j));
      if (window.has_column(left + j)) vector = load<Of::LOADED>(from);
    });
  }

  KS_FN Acc operator()(int i, int j) const {
    return convert<Acc>(vectors[i / HEIGHT][j / WIDTH][(i % HEIGHT + j % WIDTH) % Of::LOADED]);
  }
};

// The vector of an operand that starts at (top, left), from `value(i, j)`.
template <class Of, class Value> KS_FN auto vector_of(int top, int left, Value value) {
  constexpr int SIZE = Of::HEIGHT * Of::WIDTH;
  Array<Acc, SIZE> values;
  KS_UNROLL for (int at = 0; at < SIZE; ++at) {
    values[at] = value(top + at % Of::HEIGHT, left + at % Of::WIDTH);
  }
  return Pack<typename Of::Element, SIZE>::of(values);
}

// A source for `Norm::summarize`.
struct Tile {
  static constexpr int ROWS = M_SLICE;
  const Problem& problem;
  Window window;
  Fragment<X, M_SLICE, K_SLICE> x;
  Array<Acc, ROWS> firsts;

  KS_FN Tile(const Problem& problem, i64 row_tile, i64 part)
      : problem(problem), window(problem, row_tile, part), x{} {
    x.read(problem.x, window, 0, 0);
    KS_UNROLL for (int i = 0; i < ROWS; ++i) {
      firsts[i] = problem.input(window.readable_row(i), window.tile_column);
    }
    if constexpr (Residual::PRESENT) add_residual();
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

  // Writes y, and the sum with the residual, a cell at a time. `skipped` has a bit for each row
  // that is left to someone else.
  KS_FN void write(const Array<Transform, ROWS>& transforms, u64 skipped = 0) {
    keep_packed();
    KS_UNROLL for (int left = 0; left < K_SLICE; left += K_RUN) {
      if (!window.has_column(left)) continue;
      KS_UNROLL for (int top = 0; top < M_SLICE; top += M_RUN) {
        Fragment<Gamma, M_RUN, K_RUN> gains{};
        Fragment<Beta, M_RUN, K_RUN> biases{};
        if constexpr (Gamma::PRESENT) gains.read(problem.gamma, window, top, left);
        if constexpr (Beta::PRESENT) biases.read(problem.beta, window, top, left);
        write_cell(problem.y, top, left, skipped, [&](int i, int j) {
          const Acc gain = Gamma::PRESENT ? gains(i - top, j - left) : Acc(1);
          return problem.output(transforms[i](x(i, j)), gain, biases(i - top, j - left));
        });
        if constexpr (Sum::PRESENT) {
          write_cell(problem.sum, top, left, skipped, [&](int i, int j) { return x(i, j); });
        }
      }
    }
  }

 private:
  KS_FN void keep_packed() {
    x.each([](auto& vector, int, int) { vector.keep_packed(); });
  }

  KS_FN void add_residual() {
    Fragment<Residual, M_SLICE, K_SLICE> residual{};
    residual.read(problem.residual, window, 0, 0);
    x.each([&](auto& vector, int top, int left) {
      vector = vector_of<X>(top, left, [&](int i, int j) { return x(i, j) + residual(i, j); });
    });
  }

  template <class T, class Step, class Combine>
  KS_FN Array<T, ROWS> fold(T identity, Step step, Combine combine) {
    keep_packed();
    Array<T, ROWS> totals;
    KS_UNROLL for (int i = 0; i < ROWS; ++i) {
      totals[i] = identity;
      KS_UNROLL for (int left = 0; left < K_SLICE; left += X::WIDTH) {
        T total = totals[i];
        KS_UNROLL for (int j = left; j < left + X::WIDTH; ++j) {
          total = step(total, i, Norm::of(x(i, j)));
        }
        if (window.has_column(left)) totals[i] = total;
      }
    }
    Cluster::reduce(totals, combine);
    return totals;
  }

  template <class Of, class Value>
  KS_FN void write_cell(const Of& operand, int top, int left, u64 skipped, Value value) const {
    KS_UNROLL for (int i = top; i < top + M_RUN; i += Of::HEIGHT) {
      KS_UNROLL for (int j = left; j < left + K_RUN; j += Of::WIDTH) {
        if (!window.has_row(i) || !window.has_column(j)) continue;
        auto* to = operand.at(window.row(i), window.column(j));
        const auto vector = vector_of<Of>(i, j, value);
        const u64 holes = skipped >> i & ((1u << Of::HEIGHT) - 1);
        if (!holes) {
          store(to, vector);
        } else if constexpr (Of::HEIGHT > 1) {
          KS_UNROLL for (int at = 0; at < Of::HEIGHT; ++at) {
            if (!(holes >> at & 1)) to[at] = vector[at];
          }
        }
      }
    }
  }
};
