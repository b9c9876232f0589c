// Reduces with vectors along the last reduced axis. A task takes one part of some slices.
#include "cpu/reduce.h"

constexpr int CHAINS = 4;         // independent accumulators, to hide the latency of combining
constexpr i64 STRETCH = 1 << 20;  // the most that is added at once, to keep positions in 32 bits

// Takes runs in ascending position, and empties its lanes into a total before they lose accuracy.
struct Accumulator {
  Summed total = Summed::identity();
  Running chains[CHAINS];
  i64 start;  // the position from which the lanes count
  int room;   // the terms that each lane may still take

  KS_INLINE void restart(i64 position) {
#pragma GCC unroll 4
    for (int chain = 0; chain < CHAINS; ++chain) chains[chain] = no_terms();
    start = position, room = RUN;
  }

  KS_INLINE void flush() {
    chains[0].merge(chains[1]), chains[2].merge(chains[3]), chains[0].merge(chains[2]);
    total.merge(placed(lane_of_state(merge_lanes<V>(chains[0]), 0), start));
  }

  KS_INLINE void add(const Args& args, Place first, Place stride, i64 position, i64 count) {
    // In a long run each chain takes its own quarter: memory serves four streams faster than one.
    const bool is_long = count * X_BYTES >= CHAINS * 4 * PAGE_BYTES;
    const i64 ahead = is_long ? PREFETCH_BYTES / CHAINS : PREFETCH_BYTES;
    const i64 steps = u64(count) / (CHAINS * LANES);
    const i64 gap = is_long ? steps * LANES : LANES, advance = is_long ? LANES : CHAINS * LANES;
    for (i64 at = 0, left = steps;;) {
      if (room <= 0) flush(), restart(position + at);
      const i64 now = smaller<i64>(left, room);
      Positions positions = lane_numbers<V>() + Integer<V>(position + at - start);
      for (const i64 stop = at + now * advance; at < stop; at += advance) {
#pragma GCC unroll 4
        for (int chain = 0; chain < CHAINS; ++chain) {
          const Place from = first + (at + chain * gap) * stride;
          prefetch(args, from, ahead);
          chains[chain].add(read(args, from, stride), positions + Integer<V>(chain * gap));
        }
        positions += Integer<V>(advance);
      }
      room -= now, left -= now;
      if (left == 0) break;
    }
    for (i64 at = steps * CHAINS * LANES; at < count; at += LANES, --room) {
      const int used = smaller<i64>(count - at, LANES);
      const Positions positions = lane_numbers<V>() + Integer<V>(position + at - start);
      add_first(chains[0], read(args, first + at * stride, stride, used), positions, used);
    }
  }
};

KS_INLINE Summed reduce_part(const Args& args, Place origin, i64 begin, i64 end) {
  const Place stride = args.steps(args.reduced().last().strides);
  Accumulator sum;
  sum.restart(begin);
  args.reduced().each_run(origin, begin, end, [&](auto run, i64 position, i64 count) KS_LAMBDA {
    for (i64 done = 0; done < count; done += STRETCH) {
      sum.add(args, run + done * stride, stride, position + done, smaller(count - done, STRETCH));
    }
  });
  sum.flush();
  return sum.total;
}

extern "C" void kernel(const Args* arguments, i64 task) {
  const Args& args = *arguments;
  task += args.first_block;
  if (args.is_combining) return combine_parts(args, task);
  const i64 part = task % args.parts, first = task / args.parts * args.slices_per_task;
  const i64 begin = part * args.part_length;
  const i64 end = smaller(begin + args.part_length, args.output.count);
  for (i64 slice = first; slice < smaller(first + args.slices_per_task, args.slices); ++slice) {
    const Place origin = args.kept().locate(slice, args.origin());
    write_part(args, slice, part, reduce_part(args, origin, begin, end));
  }
}
