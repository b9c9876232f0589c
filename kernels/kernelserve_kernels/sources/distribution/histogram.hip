// Counts each slice's elements in bins of equal width. Value is f64.
// Parameters: COUNTERS.
#include "distribution/block.h"

struct Args {
  i64 first_block;
  Slices slices;
  i64 team;     // the threads that share a slice
  i64 windows;  // where there are more bins than counters, neighbouring blocks divide them
  i64 bins;
  f64 low, high;
  const f64 *found_low, *found_high;  // these take precedence
  u64* counts;                        // zeros, if slices are split
  f64* edges;
};

struct Bins {
  int count;
  f64 low, high;
  f64 shrink;  // a half where the range's width would overflow
  f64 width, step, per_unit;

  KS_FN explicit Bins(const Args& args) : count(int(args.bins)) {
    low = args.found_low ? *args.found_low : args.low;
    high = args.found_high ? *args.found_high : args.high;
    if (low != low) low = 0, high = 1;
    if (low == high) low -= 0.5, high += 0.5;
    shrink = high - low < infinity<f64>() ? 1 : 0.5;
    width = high * shrink - low * shrink;
    step = width / count, per_unit = count / width;
  }

  // As `numpy.linspace` rounds it.
  KS_FN f64 edge(int number) const {
    const f64 edge = rounded_product(f64(number), step) + low * shrink;
    return number == count ? high : smaller(shrink == 1 ? edge : 2 * edge, high);
  }

  // Whether rounding moves no edge by as much as a quarter of a bin.
  KS_FN bool are_even() const {
    const f64 reach = larger(larger(magnitude(low), magnitude(high)), 0x1p-900);
    return shrink == 1 && step > 0x1p-48 * reach;
  }

  // Finds the nearest edge, and then which side of it each value is on.
  KS_FN Slots of_even(Values x) const {
    const Values nearest = multiply_add(x - low, splat<Values>(per_unit), splat<Values>(ROUNDER));
    const Values edge = rounded_product(nearest - ROUNDER, splat<Values>(step)) + low;
    const Slots after = x < edge ? integer_of(nearest) - 1 : integer_of(nearest);
    const Slots last = Slots{} + u32(count - 1);
    return after < last ? after : last;
  }

  KS_FN Slots of_uneven(Values x) const {
    return integer_of(each_lane(x, [&](f64 value) {
      int bin = 0;
      for (int leap = 1 << 15; leap; leap /= 2) {
        if (bin + leap < count && edge(bin + leap) <= value) bin += leap;
      }
      return bin + ROUNDER;
    }));
  }

 private:
  // Adding this rounds to an integer, and leaves it in the last bits.
  static constexpr f64 ROUNDER = 0x1p52;
  static KS_FN Slots integer_of(Values x) { return Slots(bit_cast<Group<u64>>(x) & 0xffffffffu); }
};

template <bool ARE_EVEN>
KS_FN void count_bins(const Bins& bins, u32 first_bin, u32 limit, const X* run, int length, int team,
                      u32* counters) {
  count_slots(run, length, team, counters, limit, [&](const auto& x, auto& slots) KS_INLINED {
    KS_UNROLL for (int i = 0; i < BATCH; ++i) {
      const Slots bin = ARE_EVEN ? bins.of_even(x[i]) : bins.of_uneven(x[i]);
      slots[i] = ((x[i] >= bins.low) & (x[i] <= bins.high)) ? bin - first_bin : ~Slots{};
    }
  });
}

KS_FN void run_block(const Args& args, u32 block) {
  KS_SHARED u32 counters[COUNTERS];
  const Slices& slices = args.slices;
  const Bins bins(args);
  if (block == 0) {
    for (int at = thread(); at <= bins.count; at += THREADS) args.edges[at] = bins.edge(at);
  }

  const Share share(slices, block / u32(args.windows));
  const int first_bin = block % u32(args.windows) * COUNTERS;
  const int limit = smaller(bins.count - first_bin, COUNTERS);
  const int team = int(args.team), teams = THREADS / team, own = thread() / team;
  for (i64 first = share.first; first < share.end; first += teams) {
    const int used = int(smaller<i64>(teams, share.end - first)) * limit;
    clear(counters, used);
    KS_BARRIER();
    if (first + own < share.end) {
      const X* run = slices.x + (first + own) * slices.stride + share.start;
      u32* into = counters + own * limit;
      if (bins.are_even()) count_bins<true>(bins, first_bin, limit, run, share.length, team, into);
      else count_bins<false>(bins, first_bin, limit, run, share.length, team, into);
    }
    KS_BARRIER();
    u64* counts = args.counts + first * bins.count + first_bin;
    if (slices.parts > 1) add_to(counts, counters, used, slices.repeats);
    else for (int at = thread(); at < used; at += THREADS) counts[at] = counters[at] * slices.repeats;
  }
}

KS_KERNEL(run_block)
