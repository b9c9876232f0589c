// Normalizes short rows, as many at a time as a vector has lanes, so that they share the merging
// of lanes, the square root and the division.
#include "cpu/normalize_rescaled.h"

constexpr int LONGEST = 256;  // as in the planner
constexpr int PREFETCH_BYTES = 2048;

struct Rows : Staged<Rows> {
  i64 spacing;

  KS_INLINE V first() const {
    V firsts;
    for (int row = 0; row < LANES; ++row) firsts[row] = staged[row * spacing][0];
    return firsts;
  }

  template <class Term> KS_INLINE Pass<V, Term> pass(V shifts) const {
    Pass<V, Term> rows[LANES];
    for (int row = 0; row < LANES; ++row)
      rows[row] = pass_over<Term, 1>(staged + row * spacing, 1, u64(count) / LANES,
                                     u64(count) % LANES, splat<V>(shifts[row]));
    return merge_rows<V>(rows);
  }
};

extern "C" void kernel(const Args* arguments, i64 task) {
  const Args& args = *arguments;
  const Place along = args.reduced().last().strides, across = args.kept().last().strides;
  const i64 length = args.length, spacing = divide_up(length, LANES);
  const i64 ahead = larger<i64>(LANES * across.of[AT_X], PREFETCH_BYTES / sizeof(X));
  const i64 begin = task * args.slices_per_task;
  const i64 end = smaller(begin + args.slices_per_task, args.slices);

  V staged[LONGEST + 2];
  for (i64 at = 0; at <= LANES * spacing; ++at) staged[at] = V{};  // for lanes that have no row
  const auto values = [&](int row) { return reinterpret_cast<Acc*>(staged + row * spacing); };
  const Rows rows{{staged, length}, spacing};

  args.kept().each_run({}, begin, end, [&](Place run, i64 slice, i64 count) KS_LAMBDA {
    for (i64 done = 0; done < count; done += LANES) {
      const int used = smaller<i64>(count - done, LANES);
      for (int row = 0; row < used; ++row)
        each_run(args, run.moved(across, done + row), 0, length,
                 [&](Place place, i64 at, i64 count) KS_LAMBDA {
                   stage(args, place, along, count, values(row) + at, true);
                 });
      const Transform<V> by = Norm::finish(Norm::measure<V>(rows), args.epsilon);
      for (int row = 0; row < used; ++row) {
        const V shift = splat<V>(by.shift[row]), offset = splat<V>(by.offset[row]);
        const V scale = splat<V>(by.scale[row]);
        each_run(args, run.moved(across, done + row), 0, length,
                 [&](Place place, i64 at, i64 count) KS_LAMBDA {
                   emit(args, place, along, count, ahead, [&](i64 next) KS_LAMBDA {
                     return Norm::apply(load<V>(values(row) + at + next), shift, offset, scale);
                   });
                 });
      }
      write_statistics(args, slice + done, by, used);
      repair(args, slice + done, by.is_accurate, used);
    }
  });
  if constexpr (STREAMING) finish_streaming();
}
