// The slow path, for a slice whose variance left the accumulator's range or is not a number.
// It works in f64, one element at a time, on values scaled by a power of two to be near 1.
#pragma once
#include "cpu/normalize.h"

// It is seldom run, so it is compiled for size, which is quicker.
#define KS_SELDOM static __attribute__((noinline, cold))

KS_SELDOM f64 value_at(const Args& args, const Place& origin, i64 position, Place& place) {
  const Place member = origin.moved(args.kept().last().strides, position % args.members());
  place = args.reduced().divide(position / args.members(), member);
  const f64 x = convert<f64>(args.x[place.of[AT_X]]);
  if constexpr (!HAS_RESIDUAL) return x;
  else return convert<f64>(convert<X>(x + convert<f64>(args.residual[place.of[AT_RESIDUAL]])));
}

// The sum of `x * scale - shift`, or of its square, taken in halves to keep the error small.
KS_SELDOM f64 sum_of(const Args& args, const Place& origin, i64 begin, i64 end, f64 scale,
                     f64 shift, bool squared) {
  if (const i64 middle = (begin + end) / 2; end - begin > 64)
    return sum_of(args, origin, begin, middle, scale, shift, squared) +
           sum_of(args, origin, middle, end, scale, shift, squared);
  f64 sum = 0;
  for (Place place; begin < end; ++begin) {
    const f64 difference = value_at(args, origin, begin, place) * scale - shift;
    sum += squared ? difference * difference : difference;
  }
  return sum;
}

KS_SELDOM void normalize_rescaled(const Args& args, i64 slice) {
  const Place origin = args.kept().divide(slice, {});
  Place place;
  const i64 length = args.length * args.members();
  u64 top = 0;  // As bits, magnitudes keep their order, and NaN is above them all.
  for (i64 at = 0; at < length; ++at)
    top = larger(top, bit_cast<u64>(magnitude(value_at(args, origin, at, place))));
  const int exponent = larger(-1000, smaller(int(top >> 52) - 1023, 1000));
  const f64 scale = bit_cast<f64>(u64(1023 - exponent) << 52);
  const auto mean_of = [&](f64 shift, bool squared) {
    return sum_of(args, origin, 0, length, scale, shift, squared) / f64(length);
  };

  f64 shift = 0, offset = 0, mean = 0;
  if constexpr (Norm::IS_CENTRED) {
    const bool is_finite = bit_cast<f64>(top) <= LARGEST<f64>;
    const f64 first = is_finite ? value_at(args, origin, 0, place) * scale : 0;
    shift = first + mean_of(first, false), offset = mean_of(shift, false);
    mean = (is_finite ? shift + offset : shift) / scale;
  }
  const f64 deviation = square_root(larger(mean_of(shift, true) - offset * offset, 0.0));
  const f64 root_epsilon = square_root(args.epsilon);
  f64 divisor = __builtin_hypot(deviation, root_epsilon * scale), inv_std = scale / divisor;
  // Where epsilon is all that counts, it need not have survived the scaling.
  if (deviation == 0 || root_epsilon * scale > LARGEST<f64>) inv_std = 1 / root_epsilon;
  if (deviation == 0 && args.epsilon > 0) divisor = 1;
  if (HAS_MEAN) args.mean[slice] = Acc(mean);
  if (args.inv_std) args.inv_std[slice] = Acc(inv_std);

  for (i64 at = 0; at < length; ++at) {
    f64 y = (value_at(args, origin, at, place) * scale - shift - offset) / divisor;
    if constexpr (HAS_GAMMA) y *= convert<f64>(args.gamma[place.of[AT_GAMMA]]);
    if constexpr (HAS_BETA) y += convert<f64>(args.beta[place.of[AT_BETA]]);
    args.y[place.of[AT_Y]] = convert<Y>(args.post(Acc(y)));
  }
}

// Of `count` neighbouring slices, recomputes those that the fast path could not do accurately.
KS_INLINE void repair(const Args& args, i64 slice, Integers<V> is_accurate, int count) {
  if constexpr (Norm::HAS_VARIANCE) {
    if (all_lanes(is_accurate)) return;
    finish_streaming();
    for (int lane = 0; lane < count; ++lane)
      if (!is_accurate[lane] && (slice + lane) % args.members() == 0)
        normalize_rescaled(args, slice + lane);
  }
}
