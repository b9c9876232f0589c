// Normalizes short rows, as many at a time as a vector has lanes, so that they share the merging
// of lanes, the square root and the division.
#include "cpu/normalize_rescaled.h"

constexpr int LONGEST = 256;  // as in the planner
constexpr int PREFETCH_BYTES = 2048;

struct Rows : StagedBlock<Rows> {
  i64 spacing;

  KS_INLINE V first() const {
    V firsts = load<V>(values);
#pragma GCC unroll 16
    for (int row = 1; row < LANES; ++row)
      firsts = lane_numbers<V>() == row ? splat<V>(values[row * spacing]) : firsts;
    return firsts;
  }

  template <class Term> KS_INLINE Pass<V, Term> pass(V shifts) const {
    Pass<V, Term> rows[LANES];
    for (int row = 0; row < LANES; ++row)
      rows[row] = pass_over<Term, false>(values + row * spacing, LANES, u64(count) / LANES,
                                         u64(count) % LANES, splat<V>(shifts[row]));
    return merge_rows<V>(rows);
  }
};

extern "C" void kernel(const Args* arguments, i64 task) {
  const Args& args = *arguments;
  const Place along = args.reduced().last().strides, across = args.kept().last().strides;
  const i64 length = LENGTH > 0 ? LENGTH : args.length, spacing = divide_up(length, LANES) * LANES;
  const i64 rows_ahead = larger<i64>(LANES, PREFETCH_BYTES / sizeof(X) / length);
  const Share share = args.share(task);

  alignas(LINE_BYTES) Acc staged[LANES * LONGEST + LANES];
  __builtin_memset(staged, 0, LANES * spacing * sizeof(Acc));  // for lanes that have no row

  const auto normalize = [&](auto origin_of, i64 slice, int rows) KS_LAMBDA {
    for (int row = 0; row < rows; ++row) {
      each_run(args, origin_of(row), 0, length, [&](Place run, i64 at, i64 count) KS_LAMBDA {
        stage(args, run, along, count, staged + row * spacing + at, true);
      });
    }
    const auto by = Norm::finish(Norm::measure<V>(Rows{{staged, length}, spacing}), args.epsilon);
    for (int row = 0; row < rows; ++row) {
      const Place origin = origin_of(row);
      const V shift = splat<V>(by.shift[row]), offset = splat<V>(by.offset[row]);
      const V scale = splat<V>(by.scale[row]);
      Prefetcher prefetcher = Prefetcher::at(args, origin.moved(across, rows_ahead), LANES);
      each_run(args, origin, 0, length, [&](Place run, i64 at, i64 count) KS_LAMBDA {
        emit(args, run, along, count, prefetcher, [&](i64 next, auto) KS_LAMBDA {
          return Norm::apply(load<V>(staged + row * spacing + at + next), shift, offset, scale);
        });
      });
    }
    write_statistics(args, slice, by, rows);
    repair(args, slice, by.is_accurate, rows);
  };

  Place origins[LANES];
  int gathered = 0;
  args.kept().each_run({}, share.first, share.last, [&](Place run, i64 slice, i64 count) KS_LAMBDA {
    if constexpr (X_STEP == 1) {
      const auto origin_of = [&](int row) KS_LAMBDA { return run.moved(across, row); };
      for (; count > 0; count -= LANES, slice += LANES, run = origin_of(LANES))
        normalize(origin_of, slice, smaller<i64>(count, LANES));
    } else {  // The last axis is kept then, and may be short. So several runs fill the lanes.
      for (const i64 end = slice + count; slice++ < end; run += across) {
        origins[gathered++] = run;
        if (gathered < LANES && slice < share.last) continue;
        normalize([&](int row) KS_LAMBDA { return origins[row]; }, slice - gathered, gathered);
        gathered = 0;
      }
    }
  });
  if constexpr (STREAMING) finish_streaming();
}
