// Normalizes one slice at a time, with vectors along the last reduced axis.
//
// A slice that fits in a block is read once. A longer one is measured block by block, and then read
// again.
#include "cpu/normalize_rescaled.h"

constexpr i64 BLOCK = 512 * LANES;    // so that each lane of a pass's four chains takes 128 terms
constexpr i64 PREFETCH_BYTES = 4096;  // a short slice's neighbour is too near to arrive in time
constexpr i64 EMITTED = QUANTIZES ? PART : BLOCK;  // at a time, since a scale needs a whole slice

// Of each vector of a later slice, this many lanes are fetched while measuring, and the rest
// while emitting. Exponentials make measuring by far the longer of the two.
constexpr int EARLY = !MEASURES ? 0 : Norm::HAS_VARIANCE ? LANES / 2 : LANES;

// A plain row needs no buffer: it stays in the cache itself.
constexpr bool IN_PLACE = FLAT && X_STEP == 1 && !HAS_RESIDUAL && !Norm::REPLACES;
using Value = Choose<IN_PLACE, const X, Acc>;

struct Block : StagedBlock<Block, Value> {
  Prefetcher prefetcher;

  KS_INLINE V first() const { return load<V, 0>(values); }

  template <class Term> KS_INLINE Pass<V, Term> pass(V shift) const {
    const u64 vectors = u64(count) / LANES, tail = u64(count) % LANES;
    return merge_lanes<V>(pass_over<Term, true>(values, LANES, vectors, tail, shift, prefetcher));
  }
};

struct Slice {
  const Args& args;
  Acc* buffer;
  i64 slices_ahead, index;
  Place origin;
  Value* values = nullptr;  // of the block that was staged last

  // These guess that memory goes on evenly. A wrong guess only wastes the prefetch.
  KS_INLINE Prefetcher from(i64 position, i64 pace) const {
    return Prefetcher::at(args, origin.moved(args.reduced().last().strides, position), pace);
  }

  KS_INLINE Prefetcher later_slice(i64 position, i64 pace) const {
    const Place next = origin.moved(args.kept().last().strides, slices_ahead);
    return Prefetcher::at(args, next.moved(args.reduced().last().strides, position), pace);
  }

  KS_INLINE void stage_block(i64 begin, i64 end, bool is_first_time) {
    if (IN_PLACE) values = (Value*)(args.x + origin.of[AT_X] + begin);
    else values = (Value*)buffer, copy_block(begin, end, is_first_time);
  }

  KS_OUTLINE void copy_block(i64 begin, i64 end, bool is_first_time) const {
    each_run(args, origin, begin, end, [&](Place run, i64 at, i64 count) KS_LAMBDA {
      stage(args, run, args.reduced().last().strides, count, buffer + (at - begin), is_first_time);
    });
  }

  KS_OUTLINE Summary<V> measure_block(i64 begin, i64 end) {
    stage_block(begin, end, true);
    const Prefetcher prefetcher = args.length <= BLOCK ? later_slice(0, EARLY) : from(end, LANES);
    return Norm::measure<V>(Block{{values, end - begin}, prefetcher});
  }

  KS_OUTLINE void emit_block(i64 begin, i64 end, const Transform<V>& by) const {
    const V shift = by.shift, offset = by.offset, scale = by.scale;
    // A slice that is read again is still in a near cache, unless it is very long.
    Prefetcher prefetcher = from(end, LANES);
    if (args.length <= BLOCK) prefetcher = later_slice(args.length * EARLY / LANES, LANES - EARLY);
    else if (args.length <= PART) prefetcher = later_slice(begin, LANES);
    each_run(args, origin, begin, end, [&](Place run, i64 at, i64 count) KS_LAMBDA {
      Value* first = values + (at - begin);
      const auto normalized = [&](i64 next, auto used) KS_LAMBDA {
        return Norm::apply(load_staged(first + next, used), shift, offset, scale);
      };
      emit(args, run, args.reduced().last().strides, count, prefetcher, normalized);
    });
  }

  KS_OUTLINE Summary<f64> measure_part(i64 part) {
    const i64 begin = part * PART, end = smaller(begin + PART, args.length);
    Summary<f64> total{};
    for (i64 at = begin; at < end; at += BLOCK) {
      const i64 stop = smaller(at + BLOCK, end);
      const Summary<f64> block = lane_of_summary(measure_block(at, stop), 0);
      total = at == begin ? block : Norm::merge(total, block, f64(stop - at) / f64(stop - begin));
    }
    return total;
  }

  KS_INLINE Summary<V> merge_parts() {
    if constexpr (!MEASURES) return {V{}, V{}, V{}, V{}};
    const i64 parts = args.parts();
    Summary<f64> total{};
    for (i64 part = 0; part < (args.phase > MERGE_PARTS ? 1 : parts); ++part) {
      const i64 begin = part * PART, end = smaller(begin + PART, args.length);
      const auto next = args.partials ? args.partials[index * parts + part] : measure_part(part);
      total = part == 0 ? next : Norm::merge(total, next, f64(end - begin) / f64(end));
    }
    if (args.phase == MERGE_PARTS) args.partials[index * parts] = total;
    const Summary<Acc> narrow = narrowed(total);
    return {splat<V>(narrow.shift), splat<V>(narrow.offset), splat<V>(narrow.spread),
            splat<V>(narrow.mean)};
  }

  // Writes the positions [begin, end), and the statistics if they start the slice.
  KS_INLINE void normalize(i64 begin, i64 end) {
    const bool is_staged = args.length <= BLOCK;
    const auto transform =
        Norm::finish(is_staged ? measure_block(0, args.length) : merge_parts(), args.epsilon);
    if (args.phase == MERGE_PARTS) return;
    if (!transform.is_accurate[0]) return repair(args, index, transform.is_accurate, 1, begin);
    if (args.phase >= REPAIR) return;
    if (begin == 0) write_statistics(args, index, transform, 1);
    for (i64 at = begin; at < end; at += EMITTED) {
      const i64 stop = smaller(at + EMITTED, end);
      if (!is_staged) stage_block(at, stop, false);
      for (i64 next = 0; Norm::REPLACES && !is_staged && next < stop - at; next += LANES)
        store(buffer + next, Norm::as_measured(load<V>(buffer + next), transform.shift));
      emit_block(at, stop, transform);
    }
  }
};

extern "C" void kernel(const Args* arguments, i64 task) {
  const Args& args = *arguments;
  alignas(LINE_BYTES) Acc buffer[EMITTED + LANES];
  const auto [first, last, begin, end] = args.share(task);
  const i64 slices_ahead = divide_up(PREFETCH_BYTES / sizeof(X), args.length);
  for (i64 index = first; index < last; ++index) {
    Slice slice{args, buffer, slices_ahead, index, args.kept().locate(index)};
    if (args.phase != MEASURE_PARTS)
      slice.normalize(begin, end);
    else
      for (i64 part = begin / PART; part * PART < end; ++part)
        args.partials[index * args.parts() + part] = slice.measure_part(part);
  }
  if constexpr (STREAMING) finish_streaming();
}
