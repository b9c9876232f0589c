// A GPU's half of `block.h`.
#pragma once
#include "gpu/prelude.h"

#define KS_KERNEL(run_block)                                                 \
  extern "C" __global__ void __launch_bounds__(THREADS) kernel(Args args) { \
    run_block(args, u32(args.first_block) + blockIdx.x);                     \
  }
#define KS_INLINED KS_INLINE
#define KS_SHARED __shared__
#define KS_BARRIER() __syncthreads()

constexpr int LANES = 1, BATCH = 8;
template <class T> using Group = T;
using Slots = u32;

// Opaque, or AMD's compiler would keep each test of it in scalar registers, and run out of them.
KS_FN int thread() {
  u32 number = threadIdx.x;
  make_opaque(number);
  return number % THREADS;
}

template <class T> KS_FN T splat(T x) { return x; }
template <class Function> KS_FN Value each_lane(Value x, Function function) { return function(x); }
KS_FN Value read_group(const X* from, i64, int) { return convert<Value>(*from); }

// `team` neighbouring threads share the run. Counting is slower than loading single elements, so
// there is nothing to gain from aligned vectors.
template <class SlotsOf>
KS_FN void count_slots(const X* run, int length, int team, u32* counters, u32 limit,
                       SlotsOf slots_of) {
  KS_ROLLED for (int first = thread() & (team - 1); first < length; first += BATCH * team) {
    Value values[BATCH];
    if (first + (BATCH - 1) * team < length) {
      KS_UNROLL for (int i = 0; i < BATCH; ++i) values[i] = convert<Value>(run[first + i * team]);
    } else {
      KS_UNROLL for (int i = 0; i < BATCH; ++i) {
        const Value value = convert<Value>(run[smaller(first + i * team, length - 1)]);
        values[i] = first + i * team < length ? value : not_a_number<Value>();
      }
    }
    Slots slots[BATCH];
    slots_of(values, slots);
    KS_UNROLL for (int i = 0; i < BATCH; ++i) {
      if (slots[i] < limit) atomicAdd(counters + slots[i], 1u);
    }
  }
}

template <class T> KS_FN void sum_in_wave(T own, T& earlier, T& all) {
  earlier = 0, all = own;
  KS_UNROLL for (int distance = 1; distance < WAVE; distance *= 2) {
    const T other = shuffle_xor(all, distance);
    if (thread() & distance) earlier += other;
    all += other;
  }
}
