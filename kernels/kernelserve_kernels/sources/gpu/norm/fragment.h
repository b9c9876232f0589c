// A thread's slice of a tile: where it lies in each operand, and its way to and from registers.
//
// The threads form an M_CLUSTER by K_CLUSTER grid, and each holds M_SLICE by K_SLICE elements, in
// cells of M_RUN by K_RUN neighbours. Which thread holds an element depends on its position alone,
// never on its address, so alignment changes the width of loads and no bit of a result.
// Parameters: those six; VECTOR_DIM; LANE_DIM, along which neighbouring threads lie; SURE_COLUMNS,
// how many of its slice's columns every thread is known to have; and TILE_ROWS, which is less than
// the threads could hold if a tile is to end where a matrix does.
#pragma once
#include "gpu/norm/problem.h"
#include "gpu/team.h"

using Cluster = Team<K_CLUSTER, LANE_DIM == ALONG_K ? 1 : M_CLUSTER>;
constexpr int TILE_LENGTH = K_CLUSTER * K_SLICE;
constexpr bool HAS_SPARE_ROWS = TILE_ROWS < M_CLUSTER * M_SLICE;

// Which row and column of the tensor element (i, j) of this thread's slice is.
struct Window {
  i64 rows, first_row, tile_column;
  int columns;  // how many of its slice's this thread has

  Window() = default;
  KS_FN Window(const Problem& problem, i64 row_tile, i64 part)
      : rows(HAS_SPARE_ROWS ? smaller(problem.rows, (row_tile + 1) * TILE_ROWS) : problem.rows),
        first_row(row_tile * TILE_ROWS + Cluster::index() * M_RUN),
        tile_column(part * TILE_LENGTH),
        columns(share_of(int(smaller<i64>(problem.length - tile_column, TILE_LENGTH)))) {}

  static KS_FN int lead() { return Cluster::rank() * K_RUN; }
  static KS_FN int step(int j) { return j / K_RUN * K_RUN * K_CLUSTER + j % K_RUN; }

  // Tests against so small a number need no constants in AMD's scalar registers.
  static KS_FN int share_of(int length) {
    constexpr u32 ROUND = K_RUN * K_CLUSTER;
    const u32 left = larger(length - lead(), 0);
    return left / ROUND * K_RUN + smaller<u32>(left % ROUND, K_RUN);
  }

  KS_FN i64 row(int i) const { return first_row + (i / M_RUN * M_RUN * M_CLUSTER + i % M_RUN); }
  KS_FN i64 column(int j) const { return tile_column + lead() + step(j); }
  KS_FN bool has_row(int i) const { return TILE_ROWS == 1 || row(i) < rows; }
  KS_FN bool has_column(int j) const { return j < SURE_COLUMNS || j < columns; }

  // Rows past the end read the last ones again, which spares their loads a test.
  KS_FN i64 readable_row(int i, int height = 1) const {
    return TILE_ROWS == 1 ? row(i) : smaller(row(i), rows - height);
  }
};

// The addresses of a slice in an operand. Each row's start is worked out once, so that along a
// dense row every access is that start plus a constant. Along a strided row the start moves on with
// each access, since adding a stride costs less than multiplying by one.
template <class Of> struct Cursor {
  using Element = typename Of::Element;
  static constexpr int STARTS = Of::SAME_IN_EVERY_ROW ? 1 : M_SLICE / Of::HEIGHT;
  const Of& operand;
  const Window& window;
  mutable Array<Element*, STARTS> starts;
  mutable Array<int, STARTS> walked{};  // the compiler knows these

  KS_FN Cursor(const Of& operand, const Window& window) : operand(operand), window(window) {
    KS_UNROLL for (int at = 0; at < STARTS * Of::PRESENT; ++at) {
      const i64 row = window.readable_row(at * Of::HEIGHT, Of::HEIGHT);
      starts[at] = computed_once(operand.at(row, Of::LINEAR ? window.column(0) : 0));
    }
  }

  // Call this before `at`, whether or not the element exists.
  KS_FN void move_to(int i, int j) const {
    if constexpr (Of::LINEAR && decltype(operand.columns)::step == ANY_STEP) {
      starts[index(i)] = computed_once(at(i, j));
      walked[index(i)] = Window::step(j);
    }
  }

  KS_FN Element* at(int i, int j) const {
    const i64 column = Of::LINEAR ? Window::step(j) - walked[index(i)] : window.column(j);
    return starts[index(i)] + operand.columns.offset(column);
  }

  static KS_FN int index(int i) { return i / Of::HEIGHT % STARTS; }
};

// ROWS by COLUMNS elements of a slice, as they are stored. They start at element (top, left), which
// is a multiple of their size.
template <class Of, int ROWS, int COLUMNS> struct Fragment {
  static constexpr int HEIGHT = Of::HEIGHT, WIDTH = Of::WIDTH;
  using Vector = Pack<typename Of::Element, Of::LOADED>;
  static constexpr int LOADS = Of::PRESENT ? ROWS / HEIGHT * (COLUMNS / WIDTH) : 0;
  static constexpr int REGISTERS = LOADS * sizeof(Vector) / 4;
  // Whether each access of a wave takes a whole cache line, wherever a row starts.
  static constexpr bool COVERS_LINES =
      WIDTH > 1 ? WIDTH == K_RUN && K_CLUSTER >= 16 && Of::LINEAR
                : HEIGHT == M_RUN && M_CLUSTER >= 16 && LANE_DIM == ALONG_M;
  static constexpr bool STREAMS = COVERS_LINES && STREAMS_COPIES;
  using Vectors = Array<Array<Vector, COLUMNS / WIDTH>, ROWS / HEIGHT>;
  Vectors vectors = unspecified<Vectors>();

  KS_FN auto stored(int i, int j) const {
    return vectors[i % ROWS / HEIGHT][j % COLUMNS / WIDTH][(i % HEIGHT + j % WIDTH) % Of::LOADED];
  }
  KS_FN Acc operator()(int i, int j) const { return convert<Acc>(stored(i, j)); }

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
        cursor.move_to(i, j);
        if (!cursor.window.has_column(j)) return;
        vector = load<Of::LOADED, ONCE && STREAMS>(cursor.at(i, j));
      });
    }
  }

  KS_FN void arrive() {
    if constexpr (Of::PRESENT) wait_for(vectors);
    // Or each would be widened under its load's test, and few loads could be in flight.
    if constexpr (Of::PRESENT && Vector::BYTES < 4) materialize();
  }

  KS_FN void materialize() {
    each(0, 0, [](Vector& vector, int, int) { vector.materialize(); });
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

  // `wanted` has a bit for each row of the slice. A vector is written if any of its rows is wanted.
  KS_FN void write(const Cursor<Of>& cursor, int top, int left, u64 wanted) {
    // Compute every vector first. Otherwise the compiler moves each one's loads into the branch
    // around its store, where they wait for memory one after another.
    materialize();
    each(top, left, [&](Vector& vector, int i, int j) {
      const bool is_wanted = wanted >> i & ((1 << HEIGHT) - 1);
      cursor.move_to(i, j);
      if (cursor.window.has_column(j) & is_wanted) store<STREAMS>(cursor.at(i, j), vector);
    });
  }
};
