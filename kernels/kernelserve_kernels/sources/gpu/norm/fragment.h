// A thread's slice of a tile: where it lies in each operand, and its way to and from registers.
//
// The threads form an M_CLUSTER by K_CLUSTER grid, and each holds M_SLICE by K_SLICE elements, in
// cells of M_RUN by K_RUN neighbours. Which thread holds an element depends on its position alone,
// never on its address, so alignment changes the width of loads and no bit of a result.
// Parameters: those six; VECTOR_DIM, along which neighbouring threads lie; and SURE_COLUMNS, how
// many of its slice's columns every thread is known to have.
#pragma once
#include "gpu/norm/problem.h"
#include "gpu/team.h"

using Cluster = Team<K_CLUSTER, VECTOR_DIM == ALONG_K ? 1 : M_CLUSTER>;
constexpr int TILE_ROWS = M_CLUSTER * M_SLICE, TILE_LENGTH = K_CLUSTER * K_SLICE;

// Which row and column of the tensor element (i, j) of this thread's slice is.
struct Window {
  i64 rows, first_row, tile_column;
  int columns_left;

  Window() = default;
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
  KS_FN bool has_column(int j) const { return j < SURE_COLUMNS || step(j) < columns_left; }

  // Rows past the end read the last ones again, which spares their loads a test.
  KS_FN i64 readable_row(int i, int height = 1) const {
    return TILE_ROWS == 1 ? row(i) : smaller(row(i), rows - height);
  }
};

// The addresses of a slice in an operand. Each row's start is worked out once, so that along a
// dense row every access is that start plus a constant.
template <class Of> struct Cursor {
  using Element = typename Of::Element;
  static constexpr int STARTS = Of::SAME_IN_EVERY_ROW ? 1 : M_SLICE / Of::HEIGHT;
  const Of& operand;
  const Window& window;
  Array<Element*, STARTS> starts;

  KS_FN Cursor(const Of& operand, const Window& window) : operand(operand), window(window) {
    KS_UNROLL for (int at = 0; at < STARTS * Of::PRESENT; ++at) {
      const i64 row = window.readable_row(at * Of::HEIGHT, Of::HEIGHT);
      starts[at] = computed_once(operand.at(row, Of::LINEAR ? window.column(0) : 0));
    }
  }

  KS_FN Element* at(int i, int j) const {
    const i64 column = Of::LINEAR ? Window::step(j) : window.column(j);
    return starts[i / Of::HEIGHT % STARTS] + operand.columns.offset(column);
  }
};

// ROWS by COLUMNS elements of a slice, as they are stored. They start at element (top, left), which
// is a multiple of their size.
template <class Of, int ROWS, int COLUMNS> struct Fragment {
  static constexpr int HEIGHT = Of::HEIGHT, WIDTH = Of::WIDTH;
  using Vector = Pack<typename Of::Element, Of::LOADED>;
  static constexpr int LOADS = Of::PRESENT ? ROWS / HEIGHT * (COLUMNS / WIDTH) : 0;
  static constexpr int REGISTERS = LOADS * ((sizeof(Vector) + 3) / 4);
  // Whether each access of a wave takes a whole cache line, wherever a row starts.
  static constexpr bool COVERS_LINES =
      WIDTH > 1 ? WIDTH == K_RUN && K_CLUSTER >= 16 && Of::LINEAR
                : HEIGHT == M_RUN && M_CLUSTER >= 16;
  using Vectors = Array<Array<Vector, COLUMNS / WIDTH>, ROWS / HEIGHT>;
  Vectors vectors = unspecified<Vectors>();

  KS_FN Acc operator()(int i, int j) const {
    const Vector& vector = vectors[i % ROWS / HEIGHT][j % COLUMNS / WIDTH];
    return convert<Acc>(vector[(i % HEIGHT + j % WIDTH) % Of::LOADED]);
  }

  // Calls `visit(vector, i, j)`, where (i, j) is the vector's first element.
  template <class Visit> KS_FN void each(int top, int left, Visit visit) {
    KS_UNROLL for (int i = 0; i < ROWS / HEIGHT; ++i) {
      KS_UNROLL for (int j = 0; j < COLUMNS / WIDTH; ++j) {
        visit(vectors[i][j], top + i * HEIGHT, left + j * WIDTH);
      }
    }
  }

  // ONCE says that nothing will read these elements again. Those past a row's end get any value.
  template <bool ONCE = false> KS_FN void read(const Cursor<Of>& cursor, int top, int left) {
    if constexpr (Of::PRESENT) {
      *this = {};
      each(top, left, [&](Vector& vector, int i, int j) {
        constexpr bool STREAM = ONCE && COVERS_LINES && STREAMS_COPIES;
        if (cursor.window.has_column(j)) vector = load<Of::LOADED, STREAM>(cursor.at(i, j));
      });
    }
  }

  KS_FN void arrive() {
    if constexpr (Of::PRESENT) wait_for(vectors);
  }

  // Sets each element to `value(i, j)`, rounded to the operand's type.
  template <class Value> KS_FN void fill(int top, int left, Value value) {
    each(top, left, [&](Vector& vector, int i, int j) {
      Array<decltype(value(i, j)), HEIGHT * WIDTH> values;
      KS_UNROLL for (int at = 0; at < HEIGHT * WIDTH; ++at) {
        values[at] = value(i + at % HEIGHT, j + at % WIDTH);
      }
      vector = Vector::of(values);
    });
  }

  // `wanted` has a bit for each row of the slice.
  KS_FN void write(const Cursor<Of>& cursor, int top, int left, u64 wanted) {
    // Compute every vector first. Otherwise the compiler moves each one's loads into the branch
    // around its store, where they wait for memory one after another.
    each(top, left, [](Vector& vector, int, int) { vector.materialize(); });
    each(top, left, [&](Vector& vector, int i, int j) {
      constexpr u64 ALL = (1 << HEIGHT) - 1;
      const bool exists = cursor.window.has_column(j);
      if (exists & ((wanted >> i & ALL) == ALL)) {
        store<COVERS_LINES>(cursor.at(i, j), vector);
      } else if (HEIGHT > 1 && exists) {
        KS_UNROLL for (int at = 0; at < HEIGHT; ++at) {
          if (wanted >> (i + at) & 1) cursor.at(i, j)[at] = vector[at];
        }
      }
    });
  }
};
