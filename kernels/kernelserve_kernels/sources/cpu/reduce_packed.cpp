// Reduces short rows, as many at a time as a vector has lanes, so that they share the merging of
// lanes and the output. There is one reduced axis, and it fits in a run.
#include "cpu/reduce.h"

constexpr int LONGEST_TRANSPOSED = (INDEXED ? 6 : 2) * LANES;

struct Rows {
  const Args& args;
  i64 length;
  Place starts[LANES];  // from the first row. Lanes that have no row of their own repeat the last.

  KS_INLINE void arrange(int count, Place spacing) {
    for (int row = 0; row < LANES; ++row) starts[row] = smaller(row, count - 1) * spacing;
  }

  // Reduces along each row, and then across its lanes.
  KS_INLINE Running reduce_along(Place first) const {
    const Place stride = args.steps(args.reduced().last().strides);
    Running rows[LANES];
    for (int row = 0; row < LANES; ++row) {
      Place from = first + starts[row];
      Running state = no_terms();
      Positions positions = lane_numbers<V>();
      int left = length;
      for (; left >= LANES; left -= LANES, from += LANES * stride, positions += LANES) {
        prefetch(args, from, PREFETCH_BYTES);
        state.add(read(args, from, stride), positions);
      }
      if (left > 0) add_first(state, read(args, from, stride, left), positions, left);
      rows[row] = state;
    }
    return merge_rows<V>(rows);
  }

  // Gives each row a lane from the start, which is cheaper for the shortest.
  template <class Row> KS_INLINE Running reduce_transposed(Place first) const {
    const Place stride = args.steps(args.reduced().last().strides);
    Running state = no_terms();
    for (int at = 0; at < length; at += LANES, first += LANES * stride) {
      const int used = smaller<int>(length - at, LANES);
      Row square[LANES];
#pragma GCC unroll 16
      for (int row = 0; row < LANES; ++row) {
        if (row % 2 == 0) prefetch(args, first + starts[row], PREFETCH_BYTES);
        square[row] = read(args, first + starts[row], stride, used);
      }
      transpose(square);
      Positions position = splat<Positions>(at);
#pragma GCC unroll 16
      for (int column = 0; column < LANES; ++column, position += 1) {
        if (column == used) break;
        state.add(square[column], position);
      }
    }
    return state;
  }

  template <class Row = Terms> KS_INLINE Running reduce(Place first) const {
    if constexpr (is_same<Row, V>) {
      if (length <= LONGEST_TRANSPOSED) return reduce_transposed<Row>(first);
    }
    return reduce_along(first);
  }
};

extern "C" void kernel(const Args* arguments, i64 task) {
  const Args& args = *arguments;
  task += args.first_block;
  const Place spacing = args.kept().last().strides;
  const i64 begin = task * args.slices_per_task;
  const i64 end = smaller(begin + args.slices_per_task, args.slices);
  Rows rows{args, args.output.count, {}};
  args.kept().each_run(args.origin(), begin, end, [&](Place from, i64 slice, i64 count) KS_LAMBDA {
    for (i64 done = 0; done < count; done += LANES, from += LANES * spacing) {
      const int used = smaller<i64>(count - done, LANES);
      if (done == 0 || used < LANES) rows.arrange(used, spacing);
      write_lanes(args.output, slice + done, rows.reduce(from), used);
    }
  });
}
