// What the normalization kernels share. Each works in three steps. It stages a block of values in
// a buffer that fits the cache, measures their statistics there, and emits the results. Only the
// first and last steps deal with strides and operands.
//
// Parameters: Norm, X, Y, Acc, Gamma, Beta, Post, HAS_RESIDUAL, HAS_GAMMA, HAS_BETA, HAS_MEAN,
// STREAMING, FLAT (there is one reduced axis), LENGTH (of rows that are a few whole vectors, or
// else 0), SHORT_RUN (the length of a very short last axis among several reduced, or else 0),
// GROUPED, CYCLE, FOLD, FOLDS_WEIGHTS, MATRIX_WIDTH, ADJOINING, and for each operand its step along
// the vectors, as in X_STEP. For quantization: QUANTIZES, GIVEN_SCALE, HAS_SMOOTH and the types
// Smooth, Scale.
#pragma once
#include "common/functions.h"
#include "cpu/axes.h"
#include "cpu/normalize_quantized.h"
#include "parameters.h"

// `sum` uses AT_Y. The two before it take room only in a kernel that quantizes.
enum OperandIndex {
  AT_X, AT_RESIDUAL, AT_GAMMA, AT_BETA,
  AT_SMOOTH = AT_BETA + QUANTIZES, AT_SCALE = AT_SMOOTH + QUANTIZES, AT_Y, OPERANDS
};
using Place = Offsets<OPERANDS>;

// A long slice is shared among tasks, in phases. REPAIR is the first of a repair's phases.
enum Phase { WHOLE_SLICES, MEASURE_PARTS, MERGE_PARTS, EMIT_PARTS, REPAIR };

// Blocks are merged into parts, and parts into the slice, always in the same order. So the result
// has the same bits whether or not the parts are shared among tasks.
constexpr i64 PART = 32768;

// What one task takes: the positions [begin, end) of the slices [first, last).
struct Share {
  i64 first, last, begin, end;
};

struct Args {
  i64 first_block;
  i64 phase, span;  // `span` is how many positions of a slice a task takes
  const X *x, *residual;
  const Gamma* gamma;
  const Beta* beta;
  Y* y;
  X* sum;
  Acc *mean, *inv_std;
  f64 epsilon;
  Post post;
  const Smooth* smooth;
  Scale* scale;
  f64 qmax;
  i64 scale_span, scale_stride;  // every so many positions of a run, `scale` moves on so far
  Summary<f64>* partials;  // [slices][parts]; once they are merged, the first is the total
  f64* repairs;            // see normalize_rescaled.h
  i64 repair_spans;
  i64 length, slices, slices_per_task;
  i64 group_size;  // see normalize_columns.cpp
  i64 kept_rank, reduced_rank;
  Axis<OPERANDS> axes[24];  // the kept axes and then the reduced; the unused ones are not passed

  KS_INLINE i64 parts() const { return divide_up(length, PART); }
  KS_INLINE i64 spans() const { return divide_up(length, span); }

  KS_INLINE Share share(i64 task) const {
    task += first_block;
    const i64 first = task / spans() * slices_per_task, begin = task % spans() * span;
    return {first, smaller(first + slices_per_task, slices), begin, smaller(begin + span, length)};
  }

  KS_INLINE i64 members() const { return GROUPED ? group_size : 1; }
  KS_INLINE Axes<OPERANDS> kept() const { return {axes, kept_rank}; }
  KS_INLINE Axes<OPERANDS> reduced() const { return {axes + kept_rank, reduced_rank}; }
};

constexpr bool MEASURES = !is_same<Norm, NoNorm>;

using V = Vec<Acc>;
constexpr int LANES = lanes<V>, UNROLL = LENGTH > 0 ? 8 : 1;
using Scales = Vec<Choose<is_same<Scale, f64>, f64, Acc>, LANES>;

// Calls `visit(place, position, count)` for each run of a slice's positions [begin, end).
template <class Visit>
KS_INLINE void each_run(const Args& args, Place origin, i64 begin, i64 end, Visit visit) {
  const auto unrolled = [&](Place run, i64 position, i64 count) KS_LAMBDA {
    if (SHORT_RUN > 0 && count == SHORT_RUN) visit(run, position, SHORT_RUN);
    else visit(run, position, count);
  };
  if constexpr (FLAT) visit(origin.moved(args.reduced().first->strides, begin), begin, end - begin);
  else args.reduced().each_run(origin, begin, end, unrolled);
}

template <class T, int STEP, bool IS_PRESENT = true, class To = V>
struct Loader : RunLoader<To, T, STEP, IS_PRESENT> {
  KS_INLINE Loader(const T* tensor, OperandIndex operand, const Place& place, const Place& strides)
      : RunLoader<To, T, STEP, IS_PRESENT>(tensor, IS_PRESENT ? place.of[operand] : 0,
                                           strides.of[operand]) {}
};

// Keeps memory busy during arithmetic, by prefetching input that will be staged soon.
struct Prefetcher {
  const X *x = nullptr, *residual = nullptr;
  i64 pace = 0;  // the elements to fetch for each vector of work

  static KS_INLINE Prefetcher at(const Args& args, const Place& place, i64 pace) {
    const i64 residual = HAS_RESIDUAL ? place.of[AT_RESIDUAL] : 0;
    return {args.x + place.of[AT_X], args.residual + residual, pace};
  }

  KS_INLINE void fetch(int vectors) {
    if constexpr (X_STEP == 1) prefetch(x), x += vectors * pace;
    if constexpr (HAS_RESIDUAL && RESIDUAL_STEP == 1)
      prefetch(residual), residual += vectors * pace;
  }
};

template <class T, class Source>
KS_INLINE void write(T* output, const Place& place, const Place& strides, i64 count, Source from) {
  T* to = output + place.of[AT_Y];
  if constexpr (LENGTH > 0) write_vectors<V, LENGTH, STREAMING>(to, from);
  else write_run<V, Y_STEP, STREAMING>(to, strides.of[AT_Y], count, from);
}

// Copies a run of `x + residual` to `staged`, and may overwrite a vector's length after it.
// The first time, it writes `sum` too.
KS_INLINE void stage(const Args& args, Place place, const Place& strides, i64 count, Acc* staged,
                     bool is_first_time) {
  const Loader<X, X_STEP> x(args.x, AT_X, place, strides);
  const Loader<X, RESIDUAL_STEP, HAS_RESIDUAL> residual(args.residual, AT_RESIDUAL, place, strides);
  const auto stage_vector = [&](i64 at, auto used) KS_LAMBDA {
    V value = x(at, used);
    if constexpr (HAS_RESIDUAL)
      value = convert_lanes<Acc, X, LANES>(stored_as<X>(value + residual(at, used)));
    store(staged + at, value);
    return value;
  };
  if constexpr (HAS_RESIDUAL)
    if (is_first_time) return write(args.sum, place, strides, count, stage_vector);
  if constexpr (X_STEP == ANY_STEP && !HAS_RESIDUAL && (is_real<X> || is_same<X, bf16>)) {
    // To gather a vector first would stall, on loading what was just stored in pieces.
#pragma GCC unroll 8
    for (i64 at = 0; at < count; ++at) staged[at] = convert<Acc>(x.first[at * x.stride]);
    return;
  }
  i64 at = 0;
#pragma GCC unroll UNROLL
  for (; at + LANES <= count; at += LANES) stage_vector(at, Whole{});
  if (at < count) stage_vector(at, int(count - at));
}

// Quantizes a run. Unless there is one given scale for each slice, the run must be a whole slice.
template <class Source> KS_INLINE void write_quantized(
    const Args& args, Place place, const Place& strides, i64 count, Prefetcher& prefetcher,
    Source result) {
  const Loader<Smooth, SMOOTH_STEP, HAS_SMOOTH> smooth(args.smooth, AT_SMOOTH, place, strides);
  const V qmax = splat<V>(Acc(args.qmax));
  for (i64 first = 0, span = args.scale_span; first < count; first += span) {
    const i64 size = smaller(span, count - first);
    const auto value = [&](i64 at, auto used) KS_LAMBDA {
      if constexpr (HAS_SMOOTH) return result(first + at, used) * smooth(first + at, used);
      else return result(first + at, used);
    };
    if constexpr (!GIVEN_SCALE) {
      const f32 computed = quantization_scale(peak_of<V>(size, value), qmax[0]);
      args.scale[place.of[AT_SCALE]] = convert<Scale>(computed);
    }
    const Loader<Scale, SCALE_STEP, true, Scales> scale(args.scale, AT_SCALE, place, strides);
    write(args.y, place, strides, size, [&](i64 at, auto used) KS_LAMBDA {
      prefetcher.fetch(1);
      return quantized<Y>(value(at, used), scale(at, used), qmax);
    });
    place.of[AT_Y] += size * strides.of[AT_Y], place.of[AT_SCALE] += args.scale_stride;
  }
}

// Loads the CYCLE weights of a group, over and over.
template <class T, bool IS_PRESENT> struct CyclicLoader {
  static constexpr int PERIOD = larger(CYCLE, 1);  // It must compile where it is not used.
  Acc repeated[LANES + PERIOD];

  KS_INLINE CyclicLoader(const T* tensor, OperandIndex operand, const Place& place, const Place&) {
#pragma GCC unroll 20
    for (int at = 0; IS_PRESENT && at < LANES + PERIOD; ++at)
      repeated[at] = convert<Acc>(tensor[place.of[operand] + at % PERIOD]);
  }

  template <class Count> KS_INLINE V operator()(u64 at, Count) const {
    return load<V>(repeated + at % PERIOD);
  }
};

template <class T, int STEP, bool IS_PRESENT>
using Weights = Choose<CYCLE == 0, Loader<T, STEP, IS_PRESENT>, CyclicLoader<T, IS_PRESENT>>;

KS_INLINE V weighted(V y, V gamma, V beta) {
  if constexpr (HAS_GAMMA && HAS_BETA) return multiply_add(y, gamma, beta);
  else return HAS_GAMMA ? y * gamma : HAS_BETA ? y + beta : y;
}

// Applies a run's gamma and beta to a vector. As a lambda, it would copy the loaders each run.
struct Affine {
  Weights<Gamma, GAMMA_STEP, HAS_GAMMA> gamma;
  Weights<Beta, BETA_STEP, HAS_BETA> beta;

  KS_INLINE Affine(const Args& args, const Place& place, const Place& strides)
      : gamma(args.gamma, AT_GAMMA, place, strides), beta(args.beta, AT_BETA, place, strides) {}

  template <class Count> KS_INLINE V operator()(V y, i64 at, Count used) const {
    return weighted(y, HAS_GAMMA ? gamma(at, used) : V{}, HAS_BETA ? beta(at, used) : V{});
  }
};

// Writes a run of `y`, from the vectors that `normalized(at, lanes_used)` gives.
template <bool HAS_AFFINE = true, class Normalized>
KS_INLINE void emit(const Args& args, Place place, const Place& strides, i64 count,
                    Prefetcher& prefetcher, Normalized normalized) {
  const Affine affine(args, place, strides);
  const auto result = [&](i64 at, auto used) KS_LAMBDA {
    if constexpr (!QUANTIZES) prefetcher.fetch(1);
    V y = normalized(at, used);
    if constexpr (HAS_AFFINE) y = affine(y, at, used);
    if constexpr (Post::length > 0) y = each_lane(y, args.post);
    return y;
  };
  if constexpr (QUANTIZES) write_quantized(args, place, strides, count, prefetcher, result);
  else write(args.y, place, strides, count, result);
}

// A buffer has room for a whole last vector. Values that are read in place, from x, may not.
template <class... Count> KS_INLINE V load_staged(Acc* buffer, Count...) { return load<V>(buffer); }
template <class... Count> KS_INLINE V load_staged(const X* x, Count... used) {
  return load<V>(x, used...);
}

// What the kernels' blocks have in common: `count` staged values of each slice.
template <class Block, class T = Acc> struct StagedBlock {
  static constexpr bool REPORTS_MEAN = HAS_MEAN;
  T* values;
  i64 count;

  KS_INLINE V share() const { return splat<V>(1 / Acc(count)); }

  KS_INLINE Block start(i64 most) const {
    Block block = static_cast<const Block&>(*this);
    block.count = smaller(count, most);
    return block;
  }
};

// Passes over `count` staged vectors that start `spacing` apart, and `tail` lanes of one more.
template <class Term, bool IS_LONG, class T>
KS_INLINE Pass<V, Term> pass_over(T* values, i64 spacing, i64 count, int tail, V shift,
                                  Prefetcher prefetcher = {}) {
  const auto add_next = [&](Pass<V, Term>& pass, auto... used) KS_LAMBDA {
    V x = load_staged(values, used...);
    pass.add(x, shift);
    if constexpr (Term::REPLACES) store(values, x);
    values += spacing;
  };
  Pass<V, Term> total = Pass<V, Term>::empty();
  if constexpr (IS_LONG) {
    Pass<V, Term> second = total, third = total, fourth = total;
    for (; count >= 4; count -= 4) {
      if constexpr (Term::IS_MAIN) prefetcher.fetch(2), prefetcher.fetch(2);
      add_next(total), add_next(second), add_next(third), add_next(fourth);
    }
    total.merge(second), third.merge(fourth), total.merge(third);
  }
#pragma GCC unroll UNROLL
  for (; count > 0; --count) add_next(total);
  if (tail > 0) {
    Pass<V, Term> changed = total;
    add_next(changed, tail);
    update_first<V>(total, changed, tail);
  }
  return total;
}

// A slice in each lane of vectors that start SPACING apart.
template <int SPACING> struct Columns : StagedBlock<Columns<SPACING>> {
  KS_INLINE V first() const { return load<V>(this->values); }

  template <class Term> KS_INLINE Pass<V, Term> pass(V shift) const {
    return pass_over<Term, true>(this->values, SPACING, this->count, 0, shift);
  }
};

KS_INLINE Summary<f64> lane_of_summary(const Summary<V>& summary, int lane) {
  return {summary.shift[lane], summary.offset[lane], summary.spread[lane], summary.mean[lane]};
}

// Rounds a summary to Acc. The shift's rounding error is added to the offset.
KS_INLINE Summary<Acc> narrowed(Summary<f64> summary) {
  const Acc shift = Acc(summary.shift);
  const Acc offset = Acc((summary.shift - shift) + summary.offset);
  return {shift, offset, Acc(summary.spread), Acc(summary.mean)};
}

KS_INLINE void write_statistics(const Args& args, i64 slice, const Transform<V>& lanes, int count) {
  if (HAS_MEAN) store_first(args.mean + slice, lanes.mean, count);
  if (args.inv_std) store_first(args.inv_std + slice, lanes.scale, count);
}
