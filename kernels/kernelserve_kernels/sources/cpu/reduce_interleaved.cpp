// Reduces four slices side by side, with vectors along the last reduced axis. They come from
// different quarters of the task, because memory serves four streams faster than one.
#include "cpu/reduce.h"

constexpr int STREAMS = 4;

struct Streams {
  Place origins[STREAMS];
  Summed totals[STREAMS];
  Running running[STREAMS];
  i64 start;  // the position from which the lanes count
  int room;   // the terms that each lane may still take

  KS_INLINE void restart(i64 position) {
#pragma GCC unroll 4
    for (int stream = 0; stream < STREAMS; ++stream) running[stream] = no_terms();
    start = position, room = RUN;
  }

  KS_INLINE void flush() {
#pragma GCC unroll 4
    for (int stream = 0; stream < STREAMS; ++stream)
      totals[stream].merge(placed(lane_of_state(merge_lanes<V>(running[stream]), 0), start));
  }

  // Adds as many of the elements as there is room for, and returns their number.
  KS_INLINE i64 add(const Args& args, Place offset, Place stride, i64 position, i64 count) {
    count = smaller<i64>(count, room * LANES);
    room -= divide_up(count, LANES);
    Positions positions = lane_numbers<V>() + Integer<V>(position - start);
    int left = count;
    for (; left >= LANES; left -= LANES, offset += LANES * stride, positions += LANES) {
#pragma GCC unroll 4
      for (int stream = 0; stream < STREAMS; ++stream) {
        prefetch(args, origins[stream] + offset, PREFETCH_BYTES / STREAMS);
        running[stream].add(read(args, origins[stream] + offset, stride), positions);
      }
    }
    if (left > 0) {
#pragma GCC unroll 4
      for (int stream = 0; stream < STREAMS; ++stream) {
        const Terms x = read(args, origins[stream] + offset, stride, left);
        add_first(running[stream], x, positions, left);
      }
    }
    return count;
  }

  KS_INLINE void reduce(const Args& args) {
    const Place stride = args.steps(args.reduced().last().strides);
    const i64 end = args.output.count;
    restart(0);
    args.reduced().each_run({}, 0, end, [&](auto run, i64 position, i64 count) KS_LAMBDA {
      for (i64 done = 0; done < count;) {
        done += add(args, run + done * stride, stride, position + done, count - done);
        if (room == 0 || position + done == end) flush(), restart(position + done);
      }
    });
  }
};

extern "C" void kernel(const Args* arguments, i64 task) {
  const Args& args = *arguments;
  task += args.first_block;
  const i64 begin = task * args.slices_per_task;
  const i64 end = smaller(begin + args.slices_per_task, args.slices);
  const i64 quarter = divide_up(end - begin, STREAMS);
  for (i64 first = begin; first < begin + quarter; ++first) {
    // A stream that has no slice left repeats the first one's, which is in the cache.
    const auto slice_of = [&](int stream) {
      return first + stream * quarter < end ? first + stream * quarter : first;
    };
    Streams streams;
    for (int stream = 0; stream < STREAMS; ++stream) {
      streams.origins[stream] = args.kept().locate(slice_of(stream), args.origin());
      streams.totals[stream] = Summed::identity();
    }
    streams.reduce(args);
    for (int stream = 0; stream < STREAMS; ++stream)
      args.output.write(slice_of(stream), streams.totals[stream]);
  }
}
