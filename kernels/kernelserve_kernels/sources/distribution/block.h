// The kernels of this folder are written once, for a block of threads that each work on a group of
// values at a time. A GPU's block has many threads, and its group is one value. The CPU's block is
// a task with one thread, and its group is a vector.
// Parameters: X; Value, a float type for its elements; THREADS, WAVE.
#pragma once
#include "common/numbers.h"
#include "parameters.h"

using Bits = Choose<is_same<Value, f32>, u32, u64>;

// Each half defines:
//   KS_KERNEL, KS_SHARED, KS_BARRIER, thread()
//   Group<T>, LANES  a group of T, which is as wide as Value
//   Slots            a group of counters' numbers
//   read_group       LANES elements a stride apart, of which only the first `count` need exist
//   count_slots      counts a run's elements: `slots_of` maps BATCH groups to their counters, and
//                    gives `limit` or more for those to skip, which must include NaN
//   sum_in_wave      the sum of a value over the earlier lanes, and over all
#if defined(__HIP_DEVICE_COMPILE__) || defined(__CUDA_ARCH__) || defined(KS_SIM)
#include "distribution/gpu.h"
#else
#include "distribution/cpu.h"
#endif

using Values = Group<Value>;

// A product that is rounded, as NumPy's are. No compiler can fuse it with a later sum.
template <class T> KS_FN T rounded_product(T a, T b) { return multiply_add(a, b, T{}); }

// A matrix with a row for each slice. A block takes some whole slices, or one part of one.
struct Slices {
  const X* x;
  i64 count, stride;
  i64 length, step;
  i64 repeats;  // how many elements of a broadcast tensor each element stands for
  i64 per_block, parts, part_length;
};

// A block's slices, and the part of each that it reads.
struct Share {
  i64 first, end, start;
  int length;

  KS_FN Share(const Slices& slices, u32 block) {
    first = block / u32(slices.parts) * slices.per_block;
    end = smaller(first + slices.per_block, slices.count);
    start = block % u32(slices.parts) * slices.part_length;
    length = int(smaller(slices.part_length, slices.length - start));
  }
};

KS_FN void clear(u32* counters, int count) {
  for (int at = thread(); at < count; at += THREADS) counters[at] = 0;
}

KS_FN void add_to(u64* totals, const u32* counters, int count, u64 weight) {
  for (int at = thread(); at < count; at += THREADS) {
    if (counters[at]) atomicAdd(totals + at, counters[at] * weight);
  }
}
