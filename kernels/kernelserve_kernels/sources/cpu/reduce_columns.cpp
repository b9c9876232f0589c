// Reduces with vectors along the last kept axis. A task takes one part of some tiles of columns.
//
// It adds whole lines to a tile of accumulators, so it reads memory in long runs. A line is
// [fold][slices][inner] elements, and the accumulators of each slice are merged at the end:
//   fold  > 1 lays that many rows end to end, where one is too narrow to fill the vectors;
//   inner > 1 takes in a short reduced axis that follows the kept one, and is not among the axes.
#include "cpu/reduce.h"

constexpr int TILE = 2048;  // the planner's longest line
constexpr int LINES = 4;    // added in registers, between a load and a store of the accumulators
constexpr int NARROW = smaller(LANES, 4);

struct Tile {
  const Args& args;
  i64 width;
  Running running[TILE / LANES];
  Summed totals[TILE];
  i64 start;  // the line from which `running` counts
  bool has_totals;

  explicit Tile(const Args& args) : args(args) {}

  KS_INLINE void restart(i64 line) {
    for (i64 at = 0; at * LANES < width; ++at) running[at] = no_terms();
    start = line;
  }

  // Adds COUNT lines that lie `gap` apart. Each prefetches `ahead` bytes past what it reads,
  // except that short lines that adjoin are fetched as the one stream that they are.
  template <int COUNT> KS_INLINE void add(Place from, Place gap, i64 ahead, i64 line, i64 used) {
    const Positions position = splat<Positions>(line - start);
    const Place step = args.steps(args.kept().last().strides);
    const bool adjoin = INDEXED && gap.of[0] == width * X_BYTES && gap.of[0] < PAGE_BYTES;
    const Place down = adjoin ? LANES * step : gap, along = (adjoin ? COUNT : 1) * LANES * step;
    Place fetching = from;
    Running* state = running;
    for (; used >= LANES; used -= LANES, from += LANES * step, fetching += along, ++state) {
      Running sum = *state;
#pragma GCC unroll 4
      for (int next = 0; next < COUNT; ++next) {
        prefetch(args, fetching + next * down, ahead);
        sum.add(read(args, from + next * gap, step), position + next);
      }
      *state = sum;
    }
    for (int next = 0; used > 0 && next < COUNT; ++next)
      add_first(*state, read(args, from + next * gap, step, int(used)), position + next, used);
  }

  KS_OUTLINE void flush() {
    for (i64 at = 0; at * LANES < width; ++at) {
      Summed* total = totals + at * LANES;
      for (int lane = 0; lane < LANES; ++lane) {
        const Summed run = placed(lane_of_state(running[at], lane), start);
        if (has_totals) total[lane].merge(run);
        else total[lane] = run;
      }
    }
    has_totals = true;
  }

  // Adds the lines [begin, end). Only the very last line of a folded slice can be short.
  KS_INLINE void add_lines(Place origin, i64 begin, i64 end, i64 last_line, i64 last_width) {
    const Place spacing = args.reduced().last().strides;
    const i64 whole_lines = last_line + (last_width == width);
    has_totals = false;
    restart(begin);
    args.reduced().each_run(origin, begin, end, [&](Place first, i64 line, i64 count) KS_LAMBDA {
      // Memory serves four streams faster than one, so each line of a group comes from its own
      // quarter of the run. But ties between indices need the lines in order.
      const i64 groups = u64(smaller(count, whole_lines - line)) / LINES;
      const Place gap = (INDEXED ? 1 : groups) * spacing, advance = (INDEXED ? LINES : 1) * spacing;
      // What is read next is the next group, unless the lines run on or there are few groups.
      const i64 line_bytes = width * X_BYTES;
      const bool runs_on = advance.of[0] == line_bytes || (groups < 8 && line_bytes >= PAGE_BYTES);
      const i64 ahead = runs_on ? PREFETCH_BYTES / LINES : advance.of[0];
      for (i64 done = 0; done < count;) {
        if (line + done - start + LINES > RUN) flush(), restart(line + done);
        if (done < groups * LINES) {
          add<LINES>(first + done / LINES * advance, gap, ahead, line + done, width);
          done += LINES;
        } else {
          const i64 used = line + done == last_line ? last_width : width;
          add<1>(first + done * spacing, {}, ahead, line + done, used);
          done += 1;
        }
      }
    });
  }

  // The same for lines that are not folded, and fit in one vector. That stays in a register.
  KS_INLINE void add_narrow_lines(Place origin, i64 begin, i64 end) {
    const Place spacing = args.reduced().last().strides;
    const Place step = args.steps(args.kept().last().strides);
    Running sum = no_terms();
    i64 from = begin;
    has_totals = false;
    args.reduced().each_run(origin, begin, end, [&](Place at, i64 line, i64 count) KS_LAMBDA {
      for (const i64 stop = line + count; line < stop; ++line, at += spacing) {
        if (line - from == RUN) running[0] = sum, start = from, flush(), sum = no_terms(), from = line;
        sum.add(read(args, at, step, int(width)), splat<Positions>(line - from));
      }
    });
    running[0] = sum, start = from;
  }

  KS_INLINE void write(i64 first, i64 slices, i64 part) {
    if (!has_totals && args.parts == 1 && width == slices) {
      for (i64 at = 0; at < width; at += LANES)
        write_lanes(args.output, first + at, running[at / LANES], smaller<i64>(width - at, LANES));
      return;
    }
    flush();
    const i64 fold = args.fold, inner = args.inner;
    for (i64 slice = 0; slice < slices; ++slice) {
      Summed total = Summed::identity();
      for (i64 row = 0; row < fold; ++row) {
        const Summed* own = totals + (row * slices + slice) * inner;
        for (i64 at = 0; at < inner; ++at)
          total.merge(placed(own[at], row * inner + at, fold * inner));
      }
      write_part(args, first + slice, part, total);
    }
  }
};

extern "C" void kernel(const Args* arguments, i64 task) {
  const Args& args = *arguments;
  task += args.first_block;
  if (args.is_combining) return combine_parts(args, task);
  const i64 part = task % args.parts, first = task / args.parts * args.slices_per_task;
  const i64 rows = args.output.count / args.inner, lines = divide_up(rows, args.fold);
  const i64 begin = part * args.part_length, end = smaller(begin + args.part_length, lines);
  const i64 last = smaller(first + args.slices_per_task, args.slices);
  const i64 most = TILE / (args.fold * args.inner), last_rows = rows - (lines - 1) * args.fold;

  const bool is_narrow = args.fold == 1 && args.kept().last().length * args.inner <= NARROW;

  Tile tile(args);
  args.kept().each_run(args.origin(), first, last, [&](auto run, i64 slice, i64 count) KS_LAMBDA {
    for (i64 done = 0; done < count; done += most) {
      const i64 slices = smaller(count - done, most), row_width = slices * args.inner;
      tile.width = args.fold * row_width;
      const auto origin = run.moved(args.kept().last().strides, done);
      if (is_narrow) tile.add_narrow_lines(origin, begin, end);
      else tile.add_lines(origin, begin, end, lines - 1, last_rows * row_width);
      tile.write(slice + done, slices, part);
    }
  });
}
