// The slow path, for a slice whose variance left the accumulator's range or is not a number.
// It works in f64, one element at a time, on values scaled by a power of two to be near 1.
#pragma once
#include "cpu/normalize.h"

// It is seldom run, so it is compiled for size, which is quicker.
#define KS_SELDOM static __attribute__((noinline, cold))

// Visits the values at [begin, end) of a slice, or of a group with its members side by side.
template <class Visit>
KS_INLINE void each_value(const Args& args, const Place& origin, i64 begin, i64 end, Visit visit) {
  Axis<OPERANDS> along = (GROUPED ? args.kept() : args.reduced()).last();
  // Such weights stay put from group to group, but not from member to member.
  if (CYCLE > 0) along.strides.of[AT_GAMMA] = along.strides.of[AT_BETA] = 1;
  const i64 run = GROUPED ? args.members() : along.length;
  for (i64 at = begin; at < end;) {
    const Place member = origin.moved(along.strides, at % args.members());
    Place place = args.reduced().divide(at / args.members(), member);
    for (const i64 stop = smaller(at - at % run + run, end); at < stop; ++at) {
      f64 x = convert<f64>(args.x[place.of[AT_X]]);
      if constexpr (HAS_RESIDUAL)
        x = convert<f64>(convert<X>(x + convert<f64>(args.residual[place.of[AT_RESIDUAL]])));
      visit(x, place);
      place = place.moved(along.strides, 1);
    }
  }
}

// The sum of `x * scale - shift`, or of its square, taken in halves to keep the error small.
KS_SELDOM f64 sum_of(const Args& args, const Place& origin, i64 begin, i64 end, f64 scale,
                     f64 shift, bool squared) {
  if (const i64 middle = (begin + end) / 2; end - begin > 64)
    return sum_of(args, origin, begin, middle, scale, shift, squared) +
           sum_of(args, origin, middle, end, scale, shift, squared);
  f64 sum = 0;
  each_value(args, origin, begin, end, [&](f64 x, const Place&) KS_LAMBDA {
    const f64 difference = x * scale - shift;
    sum += squared ? difference * difference : difference;
  });
  return sum;
}

// A repair makes up to four passes over its slice, and then writes it. Usually one task does all
// that. With `repairs`, a pass is two phases: tasks leave their results, and one totals them.
struct Passes {
  static constexpr int MOST = 4;
  const Args& args;
  i64 slice, span, pass = 0;

  KS_INLINE i64 begin() const { return args.repairs ? span * args.span * args.members() : 0; }
  KS_INLINE i64 end() const {
    const i64 stop = args.repairs ? smaller((span + 1) * args.span, args.length) : args.length;
    return stop * args.members();
  }
  KS_INLINE bool are_done() const { return !args.repairs || args.phase == REPAIR + 2 * MOST; }

  // The next pass's result for the whole slice. It is 0 until that pass's phases are over.
  template <class Measure, class Combine> KS_INLINE f64 next(Measure measure, Combine combine) {
    if (!args.repairs) return measure();
    f64* results = args.repairs + (slice / args.members() * MOST + pass) * args.repair_spans;
    const i64 phase = REPAIR + 2 * pass++;
    if (args.phase == phase) results[span] = measure();
    for (i64 at = 1; args.phase == phase + 1 && at < args.repair_spans; ++at)
      results[0] = combine(results[0], results[at]);
    return args.phase > phase + 1 ? results[0] : 0;
  }
};

// As `write_quantized` does, with the values that `result(x, place)` gives.
template <class Result>
KS_INLINE void quantize_values(const Args& args, Place origin, i64 begin, i64 end, Result result) {
  const auto value = [&](f64 x, const Place& place) KS_LAMBDA {
    return result(x, place) * (HAS_SMOOTH ? convert<Acc>(args.smooth[place.of[AT_SMOOTH]]) : 1);
  };
  const Acc qmax = Acc(args.qmax);
  for (; begin < end; begin += args.scale_span, origin.of[AT_SCALE] += args.scale_stride) {
    const i64 stop = smaller(begin + args.scale_span, end);
    Scale& scale = args.scale[origin.of[AT_SCALE]];
    if constexpr (!GIVEN_SCALE) {
      Acc peak = 0;
      each_value(args, origin, begin, stop, [&](f64 x, const Place& place) KS_LAMBDA {
        peak = greater_magnitude(peak, value(x, place));
      });
      scale = convert<Scale>(quantization_scale(peak, qmax));
    }
    each_value(args, origin, begin, stop, [&](f64 x, const Place& place) KS_LAMBDA {
      const V y = splat<V>(value(x, place));
      const Scales by = splat<Scales>(convert<Element<Scales>>(scale));
      args.y[place.of[AT_Y]] = convert<Y>(quantized<Y>(y, by, splat<V>(qmax))[0]);
    });
  }
}

KS_SELDOM void normalize_rescaled(const Args& args, i64 slice, i64 span) {
  const Place origin = args.kept().divide(slice, {});
  Passes passes{args, slice, span};
  const i64 begin = passes.begin(), end = passes.end();
  const auto find_top = [&] {
    f64 top = 0;
    each_value(args, origin, begin, end,
               [&](f64 x, const Place&) KS_LAMBDA { top = greater_magnitude(top, x); });
    return top;
  };
  const u64 top = bit_cast<u64>(passes.next(find_top, greater_magnitude<f64>));
  const int exponent = larger(-1000, smaller(int(top >> 52) - 1023, 1000));
  const f64 scale = bit_cast<f64>(u64(1023 - exponent) << 52);
  const auto mean_of = [&](f64 shift, bool squared) {
    const auto sum = [&] { return sum_of(args, origin, begin, end, scale, shift, squared); };
    return passes.next(sum, [](f64 a, f64 b) { return a + b; }) / f64(args.length * args.members());
  };

  f64 shift = 0, offset = 0, mean = 0;
  if constexpr (Norm::IS_CENTRED) {
    const bool is_finite = bit_cast<f64>(top) <= LARGEST<f64>;
    const f64 first = is_finite ? sum_of(args, origin, 0, 1, scale, 0, false) : 0;
    shift = first + mean_of(first, false), offset = mean_of(shift, false);
    mean = (is_finite ? shift + offset : shift) / scale;
  }
  const f64 deviation = square_root(larger(mean_of(shift, true) - offset * offset, 0.0));
  if (!passes.are_done()) return;
  const f64 root_epsilon = square_root(args.epsilon);
  f64 divisor = __builtin_hypot(deviation, root_epsilon * scale), inv_std = scale / divisor;
  // Where epsilon is all that counts, it need not have survived the scaling.
  if (deviation == 0 || root_epsilon * scale > LARGEST<f64>) inv_std = 1 / root_epsilon;
  if (deviation == 0 && args.epsilon > 0) divisor = 1;
  if (HAS_MEAN && begin == 0) args.mean[slice] = Acc(mean);
  if (args.inv_std && begin == 0) args.inv_std[slice] = Acc(inv_std);

  const auto result = [&](f64 x, const Place& place) KS_LAMBDA {
    f64 y = (x * scale - shift - offset) / divisor;
    if constexpr (HAS_GAMMA) y *= convert<f64>(args.gamma[place.of[AT_GAMMA]]);
    if constexpr (HAS_BETA) y += convert<f64>(args.beta[place.of[AT_BETA]]);
    return args.post(Acc(y));
  };
  if constexpr (QUANTIZES) return quantize_values(args, origin, begin, end, result);
  each_value(args, origin, begin, end, [&](f64 x, const Place& place) KS_LAMBDA {
    args.y[place.of[AT_Y]] = convert<Y>(result(x, place));
  });
}

// Of `count` neighbouring slices, recomputes those that the fast path could not do accurately.
KS_INLINE void repair(const Args& args, i64 slice, Integers<V> is_accurate, int count,
                      i64 begin = 0) {
  if constexpr (Norm::HAS_VARIANCE) {
    if (all_lanes(is_accurate) || (args.repairs ? args.phase < REPAIR : begin > 0)) return;
    finish_streaming();
    for (int lane = 0; lane < count; ++lane)
      if (!is_accurate[lane] && (slice + lane) % args.members() == 0)
        normalize_rescaled(args, slice + lane, begin / args.span);
  }
}
