// Reduces with vectors along the last reduced axis. A task takes one part of some slices.
#include "cpu/reduce.h"

constexpr int CHAINS = 4;  // independent accumulators, to hide the latency of combining
constexpr int STRIDE = CHAINS * LANES, PREFETCH_BYTES = 2048;

// Takes runs in ascending position, and empties its lanes into a total before they lose accuracy.
struct Accumulator {
  Summed total = Summed::identity();
  Running chains[CHAINS];
  i64 start;  // the position from which the lanes count
  int room;   // the terms that each lane may still take

  KS_INLINE void restart(i64 position) {
#pragma GCC unroll 4
    for (int chain = 0; chain < CHAINS; ++chain) chains[chain] = Running::identity();
    start = position, room = RUN;
  }

  KS_INLINE void flush() {
    chains[0].merge(chains[1]), chains[2].merge(chains[3]), chains[0].merge(chains[2]);
    total.merge(placed(lane_of_state(merge_lanes<V>(chains[0]), 0), start));
  }

  // Adds as many of the elements as there is room for, and returns their number.
  KS_INLINE i64 add(const Args& args, const X* from, i64 stride, i64 position, i64 count) {
    count = smaller<i64>(count, i64(room) * STRIDE);
    Positions positions = lane_numbers<V>() + Integer<V>(position - start);
    i64 left = count;
    for (; left >= STRIDE; left -= STRIDE, --room) {
#pragma GCC unroll 4
      for (int chain = 0; chain < CHAINS; ++chain, from += LANES * stride, positions += LANES) {
        if (chain * LANES * sizeof(X) % LINE_BYTES == 0) prefetch(from, PREFETCH_BYTES);
        chains[chain].add(read(args, from, stride), positions);
      }
    }
    for (; left > 0; left -= LANES, --room, from += LANES * stride, positions += LANES) {
      const int used = smaller<i64>(left, LANES);
      add_first(chains[0], read(args, from, stride, used), positions, used);
    }
    return count;
  }
};

KS_INLINE Summed reduce_part(const Args& args, Offsets<1> origin, i64 begin, i64 end) {
  const i64 stride = step_of<STEP>(args.reduced().last().strides.of[0]);
  Accumulator sum;
  sum.restart(begin);
  args.reduced().each_run(origin, begin, end, [&](auto run, i64 position, i64 count) KS_LAMBDA {
    for (i64 done = 0; done < count;) {
      done += sum.add(args, args.x + run.of[0] + done * stride, stride, position + done, count - done);
      if (sum.room <= 0 || position + done == end) sum.flush(), sum.restart(position + done);
    }
  });
  return sum.total;
}

extern "C" void kernel(const Args* arguments, i64 task) {
  const Args& args = *arguments;
  if (args.is_combining) return combine_parts(args, task);
  const i64 part = task % args.parts, first = task / args.parts * args.slices_per_task;
  const i64 begin = part * args.part_length;
  const i64 end = smaller(begin + args.part_length, args.output.count);
  for (i64 slice = first; slice < smaller(first + args.slices_per_task, args.slices); ++slice)
    write_part(args, slice, part, reduce_part(args, args.kept().locate(slice), begin, end));
}
