// Quantiles of short slices, which a bitonic network sorts side by side.
// Parameters: GROUPS, the room for keys.
#include "distribution/quantiles.h"

struct Args {
  i64 first_block;
  Slices slices;
  i64 width_bits;  // a position has 2^width_bits groups of keys, with a lane for each slice
  Quantiles quantiles;
};

// Orders each pair of groups whose numbers differ by `mask`, of which `top` is the highest bit.
// The lesser key always goes first, so the groups from `count` on need not exist.
KS_FN void exchange(Keys* keys, int count, int top, int mask) {
  for (int pair = thread(), low; (low = pair + (pair & -top)) < count; pair += THREADS) {
    const int high = low ^ mask;
    if (high >= count) continue;
    const Keys a = keys[low], b = keys[high];
    keys[low] = a < b ? a : b, keys[high] = a < b ? b : a;
  }
  KS_BARRIER();
}

// A sorted slice's keys are `spacing` apart.
KS_FN f64 quantile(const Args& args, const Bits* keys, int spacing, int which) {
  const Slices& slices = args.slices;
  const Quantiles& quantiles = args.quantiles;
  int present = int(slices.length);
  if (present && keys[(present - 1) * spacing] == NAN_KEY) {
    for (int leap = GROUPS; leap; leap /= 2) {
      if (leap <= present && keys[(present - leap) * spacing] == NAN_KEY) present -= leap;
    }
  }
  if (quantiles.are_nan(slices, present)) return not_a_number<f64>();
  const f64 a = value_of(keys[quantiles.rank(slices, present, which, false) * spacing]);
  const f64 b = value_of(keys[quantiles.rank(slices, present, which, true) * spacing]);
  return quantiles.between(a, b, slices, present, which);
}

KS_FN void run_block(const Args& args, u32 block) {
  KS_SHARED Keys keys[GROUPS];
  const Slices& slices = args.slices;
  const Share share(slices, block);
  const int bits = int(args.width_bits), width = 1 << bits, count = share.length << bits;
  const int together = width * LANES;
  for (i64 first = share.first; first < share.end; first += together) {
    const int taken = int(smaller<i64>(together, share.end - first));
    for (int at = thread(); at < count; at += THREADS) {
      const int slice = (at & (width - 1)) * LANES, lanes = smaller(taken - slice, LANES);
      const X* from = slices.x + (first + slice) * slices.stride + (at >> bits) * slices.step;
      keys[at] = lanes > 0 ? keys_of(read_group(from, slices.stride, lanes)) : Keys{};
    }
    KS_BARRIER();
    for (int sorted = width; sorted < count; sorted *= 2) {
      exchange(keys, count, sorted, 2 * sorted - width);
      for (int gap = sorted / 2; gap >= width; gap /= 2) exchange(keys, count, gap, gap);
    }
    for (int at = thread(); at < together * int(args.quantiles.count); at += THREADS) {
      const int slice = at & (together - 1), which = at / LANES >> bits;
      if (slice >= taken) continue;
      const f64 value = quantile(args, reinterpret_cast<Bits*>(keys) + slice, together, which);
      args.quantiles.write(slices, first + slice, which, value);
    }
    KS_BARRIER();
  }
}

KS_KERNEL(run_block)
