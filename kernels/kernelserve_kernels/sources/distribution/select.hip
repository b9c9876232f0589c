// Quantiles of long slices, by radix selection. Each pass counts the next byte of the keys that
// start as a wanted key does, and the counts tell what that key's next byte is.
//
// A block that has whole slices makes all the passes. Split slices take a launch for each pass,
// which adds to `totals`, and one more for the results. Each launch replays the earlier choices.
// Parameters: MOST_RANKS; PASSES, the bytes in which keys of X can differ.
#include "distribution/quantiles.h"

constexpr int DIGITS = 256;

struct Args {
  i64 first_block;
  Slices slices;
  u64* totals;  // by slice, pass, rank and digit
  i64 pass;
  Quantiles quantiles;
};

// The wanted key starts with `prefix`, and has this rank among the keys that do.
struct Search {
  Bits prefix;
  i64 rank;
};

KS_FN int shift_of(int pass) { return KEY_BITS - 8 * (pass + 1); }
KS_FN Bits known_before(int pass) { return pass ? ~Bits(0) << shift_of(pass - 1) : 0; }

// Searches that have one prefix share the counters of the last of them.
KS_FN void count_digits(const X* run, int length, int pass, const Search* searches, int ranks,
                        u32* counters) {
  const int shift = shift_of(pass);
  const Bits known = known_before(pass);
  constexpr u32 NONE = MOST_RANKS * DIGITS;
  count_slots(run, length, THREADS, counters, NONE, [&](const auto& x, auto& slots) KS_INLINED {
    Keys keys[BATCH];
    KS_UNROLL for (int i = 0; i < BATCH; ++i) keys[i] = keys_of(x[i]), slots[i] = Slots{} + NONE;
    for (int at = pass ? 0 : ranks - 1; at < ranks; ++at) {
      const Bits prefix = searches[at].prefix;
      if (at + 1 < ranks && searches[at + 1].prefix == prefix) continue;
      const Slots first = Slots{} + u32(at * DIGITS);
      KS_UNROLL for (int i = 0; i < BATCH; ++i) {
        slots[i] = (keys[i] & known) == prefix ? first : slots[i];
      }
    }
    KS_UNROLL for (int i = 0; i < BATCH; ++i) {
      slots[i] = x[i] == x[i] ? slots[i] + Slots(keys[i] >> shift & (DIGITS - 1)) : ~Slots{};
    }
  });
}

// Extends each search by a byte. A wave takes a search, and each of its lanes some digits.
template <class Count>
KS_FN void choose_digits(const Args& args, const Count* counts, int pass, const Search* searches,
                         Search* extended, i64& present) {
  constexpr int PER_LANE = DIGITS / WAVE;
  const int ranks = 2 * int(args.quantiles.count), first_digit = thread() % WAVE * PER_LANE;
  for (int at = thread() / WAVE; at < ranks; at += THREADS / WAVE) {
    const Bits prefix = searches[at].prefix;
    int holder = ranks - 1;
    while (searches[holder].prefix != prefix) --holder;
    const Count* own = counts + holder * DIGITS + first_digit;
    Count sum = 0, earlier, all;
    for (int digit = 0; digit < PER_LANE; ++digit) sum += own[digit];
    sum_in_wave(sum, earlier, all);

    if (pass == 0 && at == 0 && first_digit == 0) present = all;
    i64 rank = pass ? searches[at].rank : args.quantiles.rank(args.slices, all, at / 2, at % 2);
    if (u64(rank -= earlier) >= sum) continue;
    int digit = 0;
    for (; rank >= i64(own[digit]); ++digit) rank -= own[digit];
    extended[at] = {prefix | Bits(first_digit + digit) << shift_of(pass), rank};
  }
}

KS_FN void write_results(const Args& args, i64 slice, const Search* found, i64 present) {
  const Quantiles& quantiles = args.quantiles;
  for (int which = thread(); which < quantiles.count; which += THREADS) {
    f64 y = not_a_number<f64>();
    if (!quantiles.are_nan(args.slices, present)) {
      const f64 a = value_of(found[2 * which].prefix, known_before(PASSES));
      const f64 b = value_of(found[2 * which + 1].prefix, known_before(PASSES));
      y = quantiles.between(a, b, args.slices, present, which);
    }
    quantiles.write(args.slices, slice, which, y);
  }
}

KS_FN void run_block(const Args& arguments, u32 block) {
  KS_SHARED u32 counters[MOST_RANKS * DIGITS];
  KS_SHARED Search searches[2][MOST_RANKS];  // before and after a pass, in turn
  KS_SHARED i64 present;
  const Share share(arguments.slices, block);
  const int ranks = 2 * int(arguments.quantiles.count), used = ranks * DIGITS;
  for (i64 slice = share.first; slice < share.end; ++slice) {
    for (int at = thread(); at < ranks; at += THREADS) searches[0][at].prefix = 0;
    KS_BARRIER();
    KS_ROLLED for (int pass = 0; pass < PASSES; ++pass) {
      const Args& args = reload_argument<0>(arguments);
      Search *before = searches[pass % 2], *after = searches[1 - pass % 2];
      const i64 place = (slice * PASSES + pass) * used;
      if (pass < args.pass) {
        choose_digits(args, args.totals + place, pass, before, after, present);
      } else {
        clear(counters, used);
        KS_BARRIER();
        const X* run = args.slices.x + slice * args.slices.stride + share.start;
        count_digits(run, share.length, pass, before, ranks, counters);
        KS_BARRIER();
        if (args.totals) return add_to(args.totals + place, counters, used, 1);
        choose_digits(args, counters, pass, before, after, present);
      }
      KS_BARRIER();
      if (args.quantiles.are_nan(args.slices, present)) break;
    }
    if (share.start) return;
    write_results(reload_argument<0>(arguments), slice, searches[PASSES % 2], present);
    KS_BARRIER();
  }
}

KS_KERNEL(run_block)
