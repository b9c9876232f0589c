// Reduces the columns of narrow matrices. Their lines adjoin, and each has WIDTH elements: the last
// kept axis, times a short reduced axis of INNER that may follow it. So a slice is INNER columns.
// A vector reads several lines of a matrix, and then holds the results of as many matrices.
#include "cpu/reduce.h"

constexpr int power_of_two_within(int n) { return n < 2 ? 1 : 2 * power_of_two_within(n / 2); }

constexpr int LINES = power_of_two_within(LANES / WIDTH), USED = LINES * WIDTH;
constexpr int COLUMNS = LANES / INNER * INNER;  // at a time, so that no slice is cut
static_assert(COLUMNS > 0, "the planner keeps a slice's columns within a vector");

// Lines are reduced so many at a time. The planner allows 32 stretches, so no term is rounded more
// often than in a RUN.
constexpr int STRETCH = 64;

// Takes every second line of two vectors.
template <bool ODD> struct AlternateLines {
  static constexpr int source(int lane) {
    const int line = lane / WIDTH % LINES * 2 + ODD;
    return line / LINES * LANES + line % LINES * WIDTH + lane % WIDTH;
  }
};

// Line `i` of the result merges all lines of `matrices[i]`.
template <int COUNT = LINES> KS_INLINE Running merge_lines(const Running* matrices) {
  if constexpr (COUNT == 1) return *matrices;
  else
    return merge_picked<AlternateLines<false>, AlternateLines<true>>(
        merge_lines<COUNT / 2>(matrices), merge_lines<COUNT / 2>(matrices + COUNT / 2));
}

template <int MEMBER> struct OfEachSlice {
  static constexpr int source(int lane) { return (lane * INNER + MEMBER) % LANES; }
};

// Lane `i` of the result merges the first COUNT columns of slice `i`.
template <int COUNT = INNER> KS_INLINE Running merge_members(Running columns) {
  Running last = columns;
  each_field(last, columns, [](auto& x, auto y) KS_LAMBDA {
    x = shuffle<OfEachSlice<COUNT - 1>>(y, y);
  });
  if constexpr (COUNT > 1) last.merge(merge_members<COUNT - 1>(columns));
  return last;
}

struct Matrices {
  const Args& args;
  Place starts[LINES];  // from the first matrix. Those past the last one repeat it.

  KS_INLINE void arrange(int count, Place spacing) {
    for (int at = 0; at < LINES; ++at) starts[at] = smaller(at, count - 1) * spacing;
  }

  // Reduces the lines [begin, end), from `column` on. That is 0 unless a line overflows a vector.
  KS_INLINE Running reduce(Place first, int column, i64 begin, i64 end) const {
    const Place step = args.steps({});
    const i64 ahead = larger<i64>(PREFETCH_BYTES, starts[LINES - 1].of[0] * 2);
    const Positions lane = lane_numbers<V>();
    Running states[LINES];
#pragma GCC unroll 8
    for (Running& state : states) state = no_terms();
    args.reduced().each_run(first, begin, end, [&](Place from, i64 line, i64 count) KS_LAMBDA {
      Positions positions = (lane / WIDTH + Integer<V>(line)) * INNER + lane % INNER;
      int left = count * WIDTH - column;
      from += column * step;
      for (; left >= LANES; left -= USED, from += USED * step, positions += LINES * INNER) {
#pragma GCC unroll 8
        for (int at = 0; at < LINES; ++at) {
          prefetch(args, from + starts[at], ahead);
          states[at].add(read(args, from + starts[at], step), positions);
        }
      }
      for (; left > 0; left -= USED, from += USED * step, positions += LINES * INNER) {
        prefetch(args, from, ahead);
#pragma GCC unroll 8
        for (int at = 0; at < LINES; ++at)
          add_first(states[at], read(args, from + starts[at], step, left), positions, left);
      }
    });
    return merge_lines(states);
  }
};

extern "C" void kernel(const Args* arguments, i64 task) {
  const Args& args = *arguments;
  task += args.first_block;
  const Axes<Operands::size> outer{args.axes, args.kept_rank - 1};
  const Place spacing = outer.last().strides;
  const i64 begin = task * args.slices_per_task, lines = args.output.count / INNER;
  const i64 end = smaller(begin + args.slices_per_task, args.slices);
  Matrices matrices{args, {}};
  const auto reduce_run = [&](Place from, i64 matrix, i64 count) KS_LAMBDA {
    for (i64 done = 0; done < count; done += LINES, from += LINES * spacing) {
      const int used = smaller<i64>(count - done, LINES);
      if (done == 0 || used < LINES) matrices.arrange(used, spacing);
      for (int column = 0; column < WIDTH; column += COLUMNS) {
        Running total = no_terms();
        for (i64 line = 0; line < lines; line += STRETCH)
          total.merge(matrices.reduce(from, column, line, smaller(line + STRETCH, lines)));
        const u64 first = (matrix + done) * WIDTH + column;
        const u32 columns = smaller(used * WIDTH - column, COLUMNS);
        write_lanes(args.output, first / INNER, merge_members(total), columns / INNER);
      }
    }
  };
  outer.each_run(args.origin(), begin * INNER / WIDTH, end * INNER / WIDTH, reduce_run);
}
