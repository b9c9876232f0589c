// Reduces short rows, as many at a time as a vector has lanes, so that they share the merging of
// lanes and the output. There is one reduced axis, and it fits in a run.
#include "cpu/reduce.h"

constexpr int PREFETCH_BYTES = 2048;

KS_INLINE Running reduce_row(const Args& args, const X* from, i64 stride, i64 length) {
  Running state = Running::identity();
  Positions positions = lane_numbers<V>();
  for (; length >= LANES; length -= LANES, from += LANES * stride, positions += LANES) {
    prefetch(from, PREFETCH_BYTES);
    state.add(read(args, from, stride), positions);
  }
  if (length > 0) add_first(state, read(args, from, stride, length), positions, length);
  return state;
}

extern "C" void kernel(const Args* arguments, i64 task) {
  const Args& args = *arguments;
  const i64 length = args.output.count, stride = step_of<STEP>(args.reduced().last().strides.of[0]);
  const i64 spacing = args.kept().last().strides.of[0];
  const i64 begin = task * args.slices_per_task;
  const i64 end = smaller(begin + args.slices_per_task, args.slices);
  Running rows[LANES] = {};
  args.kept().each_run({}, begin, end, [&](auto run, i64 slice, i64 count) KS_LAMBDA {
    const X* from = args.x + run.of[0];
    for (i64 done = 0; done < count; done += LANES) {
      const int used = smaller<i64>(count - done, LANES);
      for (int row = 0; row < used; ++row, from += spacing)
        rows[row] = reduce_row(args, from, stride, length);
      write_lanes(args.output, slice + done, merge_rows<V>(rows), used);
    }
  });
}
