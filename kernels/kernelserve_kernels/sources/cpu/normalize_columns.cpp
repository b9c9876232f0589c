// Normalizes a tile of neighbouring slices at a time, with vectors along the last kept axis.
// Slices that fit in a block are read once. Longer ones are measured block by block and read again.
//
// With GROUPED, what is normalized together is a group of neighbouring slices, such as the channels
// of a channels-last groupnorm. Each is measured alone, and then takes its group's summary.
// CYCLE > 0 is the size of groups that all have the same gamma and beta, whose strides are then 0.
//
// FOLD > 1 lays that many rows of a tall, narrow matrix end to end, to fill the vectors.
// With FOLDS_WEIGHTS, those rows' gamma and beta do not lie so, and are first copied to buffers.
#include "cpu/normalize_rescaled.h"

constexpr int WIDTH = 512 / sizeof(Acc), VECTORS = WIDTH / LANES;
constexpr int SPACING = WIDTH + LANES;  // the gap spreads a column over the cache's sets
constexpr i64 BLOCK = 128;
constexpr int PREFETCH_ROWS = 8;

struct Tile {
  const Args& args;
  Place origin;
  i64 width;
  alignas(LINE_BYTES) Acc staged[BLOCK][SPACING];
  Summary<V> summaries[VECTORS];
  Acc shifts[WIDTH + LANES], offsets[WIDTH + LANES], scales[WIDTH + LANES];
  Acc gammas[WIDTH + LANES], betas[WIDTH + LANES];  // of a line of folded rows

  explicit Tile(const Args& args) : args(args) {}

  // How many of the rows [begin, end) are in the first line.
  static KS_INLINE i64 folded(i64 begin, i64 end) { return smaller<i64>(FOLD, end - begin); }

  KS_OUTLINE void stage_block(i64 begin, i64 end, bool is_first_time) {
    const i64 line_bytes = FOLD * args.reduced().last().strides.of[AT_X] * i64(sizeof(X));
    for (i64 row = begin, line = 0; row < end; row += FOLD, ++line) {
      const Place place = args.reduced().locate(row, origin);
      const i64 count = width * folded(row, end);
      for (i64 byte = 0; X_STEP == 1 && byte < count * i64(sizeof(X)); byte += LINE_BYTES)
        prefetch(args.x + place.of[AT_X], PREFETCH_ROWS * line_bytes + byte);
      stage(args, place, args.kept().last().strides, count, staged[line], is_first_time);
    }
  }

  // Leaves the summaries of the positions [begin, end) in `summaries`. Its lines are all as long.
  KS_OUTLINE void measure_block(i64 begin, i64 end) {
    stage_block(begin, end, true);
    const i64 lines = divide_up(end - begin, FOLD);
    for (i64 at = 0; at * LANES < width * folded(begin, end); ++at)
      summaries[at] = Norm::measure<V>(Columns<SPACING>{{staged[0] + at * LANES, lines}});
  }

  KS_INLINE void share_within_groups(Summary<f64>* totals) const {
    for (Summary<f64>* group = totals; group < totals + width; group += args.members()) {
      for (i64 at = 1; at < args.members(); ++at)
        *group = Norm::merge(*group, group[at], 1 / f64(at + 1));
      for (i64 at = 1; at < args.members(); ++at) group[at] = *group;
    }
  }

  KS_OUTLINE void measure_part(i64 part, Summary<f64>* totals, i64 spacing) {
    const i64 start = part * PART, stop = smaller(start + PART, args.length);
    for (i64 done = start; done < stop;) {
      const i64 folds = folded(done, stop), lines = smaller(BLOCK, (stop - done) / folds);
      measure_block(done, done + lines * folds);
      for (i64 lane = 0; lane < folds * width; done += lines) {
        const f64 weight = f64(lines) / f64(done + lines - start);
        for (i64 at = 0; at < width; ++at, ++lane) {
          const Summary<f64> block = lane_of_summary(summaries[lane / LANES], lane % LANES);
          Summary<f64>& total = totals[at * spacing];
          total = done == start ? block : Norm::merge(total, block, weight);
        }
      }
    }
  }

  KS_INLINE void merge_parts(i64 slice) {
    Summary<f64> measured[WIDTH], totals[WIDTH];
    const i64 parts = args.parts();
    for (i64 part = 0; part < (args.phase > MERGE_PARTS ? 1 : parts); ++part) {
      const i64 begin = part * PART, end = smaller(begin + PART, args.length);
      if (!args.partials) measure_part(part, measured, 1);
      for (i64 at = 0; at < width; ++at) {
        const auto next = args.partials ? args.partials[(slice + at) * parts + part] : measured[at];
        totals[at] = part == 0 ? next : Norm::merge(totals[at], next, f64(end - begin) / f64(end));
      }
    }
    for (i64 at = 0; args.phase == MERGE_PARTS && at < width; ++at)
      args.partials[(slice + at) * parts] = totals[at];
    if constexpr (GROUPED) share_within_groups(totals);
    for (i64 at = 0; at < width * FOLD; ++at) {
      const Summary<Acc> total = narrowed(totals[FOLD > 1 ? at % width : at]);
      Summary<V>& lanes = summaries[at / LANES];
      lanes.shift[at % LANES] = total.shift, lanes.offset[at % LANES] = total.offset;
      lanes.spread[at % LANES] = total.spread, lanes.mean[at % LANES] = total.mean;
    }
  }

  // A row's stores may run past its end, and the next row's then overwrite that.
  KS_INLINE void fold_weights(Place place, i64 line, i64 count) {
    constexpr int WIDEST = WIDTH / FOLD, STORED = smaller(WIDEST, LANES);
    const Place across = args.kept().last().strides, down = args.reduced().last().strides;
    const bool vary = (HAS_GAMMA && down.of[AT_GAMMA]) || (HAS_BETA && down.of[AT_BETA]);
    if (line > 0 && !vary) return;
    for (i64 first = 0, columns = width; first < count; first += columns, place += down) {
      const Affine row(args, place, across);
      for (i64 at = 0; at < (WIDEST <= LANES ? 1 : columns); at += LANES) {
        const int used = smaller<i64>(columns - at, LANES);
        if constexpr (HAS_GAMMA) store_first(gammas + first + at, row.gamma(at, used), STORED);
        if constexpr (HAS_BETA) store_first(betas + first + at, row.beta(at, used), STORED);
      }
    }
  }

  KS_INLINE void emit_block(i64 begin, i64 end, bool is_measured) {
    const Place next_block = is_measured ? Place{}.moved(args.kept().last().strides, WIDTH)
                                         : Place{}.moved(args.reduced().last().strides, BLOCK * FOLD);
    for (i64 row = begin, line = 0; row < end; row += FOLD, ++line) {
      const Place place = args.reduced().locate(row, origin);
      const Acc* from = staged[line];
      const i64 count = width * folded(row, end);
      Prefetcher prefetcher = Prefetcher::at(args, place.moved(next_block, 1), LANES);
      if constexpr (FOLDS_WEIGHTS) fold_weights(place, line, count);
      const auto normalized = [&](i64 at, auto) KS_LAMBDA {
        const V shift = load<V>(shifts + at), x = load<V>(from + at);
        const V y = Norm::apply(is_measured ? x : Norm::as_measured(x, shift), shift,
                                load<V>(offsets + at), load<V>(scales + at));
        return FOLDS_WEIGHTS ? weighted(y, load<V>(gammas + at), load<V>(betas + at)) : y;
      };
      emit<!FOLDS_WEIGHTS>(args, place, args.kept().last().strides, count, prefetcher, normalized);
    }
  }

  KS_INLINE void normalize(i64 slice, i64 begin, i64 end) {
    const bool is_staged = !GROUPED && FOLD == 1 && args.length <= BLOCK;
    if (is_staged) measure_block(0, args.length);
    else if (MEASURES) merge_parts(slice);
    if (args.phase == MERGE_PARTS) return;
    Integers<V> is_accurate[VECTORS];
    for (i64 at = 0; at < width * FOLD; at += LANES) {
      const Transform<V> by = Norm::finish(summaries[at / LANES], args.epsilon);
      store(shifts + at, by.shift), store(offsets + at, by.offset), store(scales + at, by.scale);
      is_accurate[at / LANES] = by.is_accurate;
      if (begin == 0 && args.phase < REPAIR && at < width)
        write_statistics(args, slice + at, by, smaller<i64>(width - at, LANES));
    }
    for (i64 at = begin; at < end && args.phase < REPAIR; at += BLOCK * FOLD) {
      const i64 stop = smaller(at + BLOCK * FOLD, end);
      if (!is_staged) stage_block(at, stop, false);
      emit_block(at, stop, is_staged);
    }
    for (i64 at = 0; at < width; at += LANES)
      repair(args, slice + at, is_accurate[at / LANES], smaller<i64>(width - at, LANES), begin);
  }
};

extern "C" void kernel(const Args* arguments, i64 task) {
  const Args& args = *arguments;
  const Share share = args.share(task);
  const i64 widest = WIDTH - WIDTH % args.members();
  Tile tile(args);
  args.kept().each_run({}, share.first, share.last, [&](Place run, i64 slice, i64 count) KS_LAMBDA {
    for (i64 done = 0; done < count; done += widest) {
      tile.origin = run.moved(args.kept().last().strides, done);
      tile.width = smaller<i64>(count - done, widest);
      if (args.phase != MEASURE_PARTS)
        tile.normalize(slice + done, share.begin, share.end);
      else
        for (i64 part = share.begin / PART, parts = args.parts(); part * PART < share.end; ++part)
          tile.measure_part(part, args.partials + (slice + done) * parts + part, parts);
    }
  });
  if constexpr (STREAMING) finish_streaming();
}
