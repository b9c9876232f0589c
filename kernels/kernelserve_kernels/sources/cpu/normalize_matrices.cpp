// Normalizes the columns of small matrices, which are WIDTH wide. A very short row has width 1.
// It stages as many matrices as a vector has lanes, and then gives each column a lane.
//
// With ADJOINING, the matrices make one run, and every column has the same gamma and beta.
// Without it, WIDTH is 1.
#include "cpu/normalize_rescaled.h"

constexpr int WIDTH = MATRIX_WIDTH;
constexpr int LONGEST = 256;  // as in the planner
constexpr int PREFETCH_BYTES = 2048;

// Normalizes the staged columns that start at `starts`, in place.
KS_INLINE Transform<V> normalize_lanes(const Args& args, Acc* staged, const int* starts) {
  alignas(LINE_BYTES) Acc lines[LONGEST][LANES];
  const auto each_value = [&](auto visit) KS_LAMBDA {
    for (int line = 0; line < args.length; ++line) {
#pragma GCC unroll 16
      for (int lane = 0; lane < LANES; ++lane)
        visit(lines[line][lane], staged[starts[lane] + line * WIDTH]);
    }
  };
  each_value([](Acc& in_lane, Acc in_matrix) KS_LAMBDA { in_lane = in_matrix; });
  const Columns<LANES> columns{{lines[0], args.length}};
  const Transform<V> by = Norm::finish(Norm::measure<V>(columns), args.epsilon);
  for (int line = 0; line < args.length; ++line) {
    V y = Norm::apply(load<V>(lines[line]), by.shift, by.offset, by.scale);
    if constexpr (ADJOINING) y = Affine(args, args.reduced().locate(line), {})(y, 0, Whole{});
    store(lines[line], y);
  }
  each_value([](Acc in_lane, Acc& in_matrix) KS_LAMBDA { in_matrix = in_lane; });
  return by;
}

extern "C" void kernel(const Args* arguments, i64 task) {
  const Args& args = *arguments;
  const Axes<OPERANDS> outer{args.axes, args.kept_rank - (WIDTH > 1)};
  const Place along = args.reduced().last().strides, across = outer.last().strides;
  const Share share = args.share(task);
  const int size = args.length * WIDTH;
  const int ahead = larger<int>(LANES, PREFETCH_BYTES / sizeof(X) / size);

  int starts[WIDTH * LANES];
  for (int at = 0; at < WIDTH * LANES; ++at) starts[at] = at / WIDTH * size + at % WIDTH;
  alignas(LINE_BYTES) Acc staged[LANES * LONGEST * WIDTH + LANES];
  __builtin_memset(staged, 0, LANES * size * sizeof(Acc));  // for lanes that have no column

  const auto normalize = [&](Place origin, i64 slice, int matrices) KS_LAMBDA {
    const int runs = ADJOINING ? 1 : matrices, count = ADJOINING ? matrices * size : size;
    for (int run = 0; run < runs; ++run)
      stage(args, origin.moved(across, run), along, count, staged + run * size, true);
    Integers<V> is_accurate[WIDTH];
    const int slices = matrices * WIDTH;
    for (int at = 0; at < slices; at += LANES) {
      const Transform<V> by = normalize_lanes(args, staged, starts + at);
      write_statistics(args, slice + at, by, smaller(slices - at, LANES));
      is_accurate[at / LANES] = by.is_accurate;
    }
    for (int run = 0; run < runs; ++run) {
      Prefetcher prefetcher = Prefetcher::at(args, origin.moved(across, run + ahead), LANES);
      emit<!ADJOINING>(args, origin.moved(across, run), along, count, prefetcher,
                       [&](i64 at, auto) KS_LAMBDA { return load<V>(staged + run * size + at); });
    }
    for (int at = 0; at < slices; at += LANES)
      repair(args, slice + at, is_accurate[at / LANES], smaller(slices - at, LANES));
  };

  const i64 first = share.first / WIDTH, last = share.last / WIDTH;
  outer.each_run({}, first, last, [&](Place run, i64 matrix, i64 count) KS_LAMBDA {
    for (; count > 0; count -= LANES, matrix += LANES, run += LANES * across)
      normalize(run, matrix * WIDTH, smaller<i64>(count, LANES));
  });
  if constexpr (STREAMING) finish_streaming();
}
